"""Whole jobs in a browser, from the review page to the pixels of the copy."""

import itertools
import json
import re
import shutil
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from review.review_page import (
    LEFT_BOX,
    MIDDLE_BOX,
    NOISE,
    RIGHT_BOX,
    create_photo,
    create_video,
    in_both_browsers,
    is_masked,
    write_lines,
)
from support import list_files, make_test_image, read_frames, run_cli_json, save_test_image, write_text

from unitbox import boxes, read_image

STORED_JOB = Path(__file__).parents[1] / "stored" / "version2" / "job"


def get_boxes(line):
    return np.array([face["box"] for face in line["faces"]])


def list_masked_frames(path, box):
    return [frame.frame_index for frame in read_frames(path) if is_masked(frame.pixels, box)]


@in_both_browsers
def test_save_command_never_reads_an_earlier_save(page):
    page.open(create_photo("a.png", LEFT_BOX, RIGHT_BOX))
    assert "unhidden" in page.get_text("#privacy-warning")
    page.click_box(LEFT_BOX)
    page.click("#keep")
    page.save()
    copy_path = page.run_command() / "a.png"
    assert [is_masked(read_image(copy_path), box) for box in (LEFT_BOX, RIGHT_BOX)] == [False, True]
    assert "1 face will stay visible" in page.notes

    page.click("#hide")
    page.save(cancel=True)
    page.run_command(exit_code=1)
    assert re.search(r"faces-[\d-]+\.jsonl", page.result.stderr)

    page.save()
    page.run_command()
    assert is_masked(read_image(copy_path), LEFT_BOX)


@in_both_browsers
def test_reload_restores_edits_of_identical_files_separately(page):
    page.open(create_photo("a.png", LEFT_BOX, RIGHT_BOX) + create_photo("b.png", LEFT_BOX, RIGHT_BOX))
    page.press("ArrowRight", "ArrowDown", "v", "ArrowDown", "Delete")
    page.drag(MIDDLE_BOX)
    page.wait_for_storage()
    page.reload()
    assert page.get_text("#message-text") == "Restored your edits to 1 file."
    lines = page.save()
    output_directory = page.run_command()
    for name, expected in [("a.png", [True, False, True]), ("b.png", [False, True, False])]:
        pixels = read_image(output_directory / name)
        assert [is_masked(pixels, box) for box in (LEFT_BOX, MIDDLE_BOX, RIGHT_BOX)] == expected

    page.click("#reset")
    page.wait_for_storage()
    page.reload()
    assert page.get_text("#summary") == "4 hidden, 0 visible, 0 deleted"
    assert "for 2 of 2 files" in page.open_saved_file(page.saved_path)
    assert page.get_text("#summary") == "3 hidden, 1 visible, 1 deleted"
    assert page.save() == lines


def test_storage_follows_content_and_detections_not_names(page):
    page.open(create_photo("a.png", LEFT_BOX))
    page.press("ArrowDown", "v")
    page.wait_for_storage()
    for lines, expected_summary, expected_message in [
        (create_photo("renamed.png", LEFT_BOX), "0 hidden, 1 visible", "Restored"),
        (create_photo("renamed.png", RIGHT_BOX), "1 hidden, 0 visible", "Stored edits to 1 file were made on other"),
        (create_photo("a.png", LEFT_BOX, pixels=NOISE[::-1]), "1 hidden, 0 visible", ""),
    ]:
        shutil.rmtree("review")
        page.open(lines)
        assert page.get_text("#summary").startswith(expected_summary)
        message = page.get_text("#message-text")
        assert message.startswith(expected_message) and bool(message) == bool(expected_message)


def test_storage_adopts_edits_from_another_tab(page):
    page.open(create_photo("a.png", LEFT_BOX, RIGHT_BOX))
    other_tab = page.driver.page.context.new_page()
    other_tab.goto(page.driver.page.url)
    other_tab.click(".face-row")
    other_tab.click("#keep")
    other_tab.wait_for_function("!application.storage.isWriting")
    other_tab.close()
    page.evaluate("dispatchEvent(new Event('focus'))")  # Headless tabs never lose the focus.
    page.wait_for("getElement('summary').textContent === '1 hidden, 1 visible, 0 deleted'")


def test_storage_failure_is_shown_and_saving_still_works(page):
    page.open(create_photo("a.png", LEFT_BOX))
    page.evaluate("void (IDBObjectStore.prototype.put = () => { throw new DOMException('', 'Quota'); })")
    page.press("ArrowDown", "v")
    page.wait_for("getElement('storage-status').textContent.includes('cannot store edits (Quota)')")
    assert page.save()[0]["faces"][0]["hidden"] is False


@in_both_browsers
def test_drawing_twice_in_video_makes_two_tracks(page):
    page.open(create_video("a.mp4", 12, [(LEFT_BOX, range(12))], audio=True))
    page.press("ArrowRight", "ArrowRight")
    page.drag(MIDDLE_BOX)
    page.enter_number("#last-frame", 5)
    page.drag(RIGHT_BOX)
    page.press("ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "]")
    assert page.get_frame_range() == [2, 7]
    assert page.get_texts(".face-row strong") == ["Track 1", "Track 2", "Track 3"]

    page.press("Space")
    page.wait_for("getElement('frame-label').textContent === 'frame 11, 0:00.92' && getElement('video').paused")
    assert page.evaluate(
        "(({muted, mozHasAudio: a, webkitAudioDecodedByteCount: b}) => !muted && (a || b > 0))(getElement('video'))"
    )
    page.save()
    copy_path = page.run_command() / "a.mp4"
    masked_frames = [list_masked_frames(copy_path, box) for box in (LEFT_BOX, MIDDLE_BOX, RIGHT_BOX)]
    assert masked_frames == [list(range(12)), [2, 3, 4, 5], [2, 3, 4, 5, 6, 7]]


def test_key_frames_are_added_moved_and_removed(page):
    def get_left_edges():
        return [round(line["faces"][0]["box"][0] / 10) * 10 if line["faces"] else None for line in page.save()]

    page.open(create_video("a.mp4", 6))
    page.drag(LEFT_BOX)
    page.press("End")
    page.drag([50, 75, 150, 75])
    assert get_left_edges() == [30, 50, 70, 90, 110, 130]
    page.drag_timeline(0, 5.5, 2.5)
    assert get_left_edges() == [30, 80, 130, 130, 130, 130]
    page.drag_timeline(0, 6, 3.5)
    assert page.get_frame_range() == [0, 3]
    page.save()
    page.open_saved_file(page.saved_path)
    page.press("ArrowDown", ".", "<")
    assert get_left_edges() == [30, 130, 130, 130, None, None]
    page.click("#key-frame")
    assert get_left_edges() == [30, 30, 30, 30, None, None]
    page.press("Home", "f")
    assert "at least one key frame" in page.get_text("#message-text")


def test_split_and_merge_change_the_masked_frames(page):
    page.open(create_video("a.mp4", 12, [(LEFT_BOX, range(12)), (RIGHT_BOX, range(3)), (RIGHT_BOX, range(7, 10))]))
    page.drag_timeline(0, 8.5, 8.5)
    page.click("#split")
    assert page.get_frame_range() == [8, 11]
    page.press("v", "Control+a", "m")
    assert "separate boxes in frame 0" in page.get_text("#message-text")
    page.click(".face-row:nth-child(3)")
    page.driver.page.click(".face-row:nth-child(4)", modifiers=["Shift"])
    page.click("#merge")
    assert page.get_frame_range() == [0, 9]
    page.save()
    copy_path = page.run_command() / "a.mp4"
    assert [list_masked_frames(copy_path, box) for box in (LEFT_BOX, RIGHT_BOX)] == [list(range(8)), list(range(10))]


def test_random_edits_preserve_boxes_and_round_trip(page):
    page.open(create_photo("a.png"))
    check_counts = page.evaluate(Path(__file__).with_name("track_properties.js").read_text("utf-8"))
    assert len(check_counts) == 7 and min(check_counts.values()) > 50


@in_both_browsers
def test_keys_and_range_fields_follow_the_track_after_button_clicks(page):
    page.open(create_video("a.mp4", 36, [(LEFT_BOX, range(3, 9))]))
    page.click("#next")
    page.press("ArrowRight")
    assert page.get_text("#frame-label") == "frame 2, 0:00.17"
    page.click("#add-box")
    page.evaluate("getElement('video').loop = true")  # On a slow machine, the video could end between the two keys.
    page.press("Space")
    page.wait_for("getElement('video').played.length")
    page.press("Space")
    assert page.get_text("#play") == "Play" and page.get_text("#summary").startswith("2 hidden")

    page.click(".face-row")
    assert page.get_frame_range() == [3, 8]
    for selector, number, expected in [
        ("#last-frame", 999, [3, 35]),
        ("#last-frame", 1, [1, 1]),
        ("#first-frame", 0, [0, 1]),
    ]:
        page.enter_number(selector, number)
        assert page.get_frame_range() == expected
    page.press("Control+z", "Control+z")
    assert page.get_frame_range() == [3, 35]


@in_both_browsers
def test_playback_buttons_update_before_media_events(page):
    page.open(create_video("a.mp4", 36))
    # One task makes every click, so no media event is dispatched between them.
    states = page.evaluate("""['play', 'mute', 'play', 'mute'].map((id) => {
        getElement(id).click();
        return [getElement('play').textContent, getElement('mute').ariaPressed, getElement('stage').ariaBusy];
    })""")
    assert states == [
        ["Pause", "false", "false"],
        ["Pause", "true", "false"],
        ["Play", "true", "true"],
        ["Play", "false", "true"],
    ]


def test_frame_follows_playback_started_by_media_key(page):
    page.open(create_video("a.mp4", 36))
    page.click("#next")  # A browser plays only after a user gesture.
    # A media key calls the element directly. A background tab runs no animation frame between these calls.
    page.evaluate("""async () => {
        const video = getElement('video');
        await video.play();
        video.currentTime = 24.5 / 12;
        video.pause();
    }""")
    page.wait_for("getElement('frame-label').textContent === 'frame 24, 0:02.00'")
    assert page.get_text("#play") == "Play"


@in_both_browsers
def test_anamorphic_video_shows_each_frame_in_its_display_shape(page):
    with av.open("wide.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=25, width=160, height=160, time_base=Fraction(1, 1000))
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, milliseconds in enumerate([0, 40, 400, 440]):
            frame = av.VideoFrame.from_ndarray(np.full((160, 160, 3), 60 * (index + 1), np.uint8), format="rgb24")
            frame.pts, frame.time_base = milliseconds, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    page.open([{"source": "wide.mp4", "frame": frame, "faces": []} for frame in range(4)])
    for index in range(4):
        pixels = page.capture_frame()
        assert pixels.shape[1] / pixels.shape[0] == pytest.approx(2, abs=0.02)
        assert np.percentile(pixels, [2, 98]) == pytest.approx([60 * (index + 1)] * 2, abs=15)
        page.press("ArrowRight")


def test_click_selects_inner_box_and_tolerates_slip(page):
    inner_box, outer_box = [140, 60, 170, 100], [100, 20, 220, 140]
    page.open(create_photo("a.png", inner_box, outer_box))
    for box, expected in [(inner_box, "Face 1"), ([100, 20, 130, 50], "Face 2"), (inner_box, "Face 1")]:
        page.click_box(box, slip=(5, 5))
        assert page.get_text("#selection-label") == expected
    assert get_boxes(page.save()[0]).tolist() == [inner_box, outer_box]


def test_handles_edit_zoomed_box_and_every_edit_is_undone(page):
    page.open(create_photo("a.png", [200, 100, 208, 110]))
    states = [page.save()]
    page.press("ArrowDown", "z")
    assert np.diff(page.to_window([200, 100, 208, 110])[1::2]) > 100
    position_before_pan = page.to_window([200, 100])
    page.press("a")
    assert np.subtract(page.to_window([200, 100]), position_before_pan) == pytest.approx([80, 0])
    for drag, expected in [([208, 110, 211, 114], [200, 100, 211, 114]), ([205, 107, 202, 105], [197, 98, 208, 112])]:
        page.drag(drag)
        states.append(page.save())
        assert get_boxes(states[-1][0])[0] == pytest.approx(expected, abs=0.2)
    for key in ("Shift+ArrowLeft", "v", "Delete", "n"):
        page.press(key)
        states.append(page.save())
    assert all(before != after for before, after in itertools.pairwise(states))
    page.press(*["Control+z"] * 4)
    assert page.save() == states[2]
    page.press("Control+z", "Control+z")
    assert page.save() == states[0]
    page.press(*["Control+Shift+z"] * 6)
    assert page.save() == states[-1]


@in_both_browsers
def test_preview_matches_copy_and_covered_kept_face_is_reported(page):
    # Smooth, colourful and unlike the solid style, so that both a mask's outline and its fill show.
    pixels = cv2.resize(np.random.default_rng(1).integers(90, 256, (8, 16, 3), np.uint8), (640, 320), None, 0, 0, 2)
    kept_box = [280, 100, 380, 220]
    page.open(
        create_photo("a.png", kept_box, [360, 140, 440, 240], [0, 0, 90, 110], [560, 90, 590, 200], pixels=pixels)
    )
    page.click_box(kept_box)
    page.press("v")
    assert "overlaps this one" in page.get_text("#hint") and "Partly covered" in page.get_texts(".badge")
    page.press("Escape", "p")
    for style in ("blur", "pixels", "solid"):
        preview = cv2.resize(page.capture_frame(), (640, 320), interpolation=cv2.INTER_AREA)
        page.save()
        assert f"--style {style}" in page.commands["blur"] and "1 visible face will be partly covered" in page.notes
        copy = read_image(page.run_command() / "a.png")
        is_painted = cv2.absdiff(copy, pixels).max(axis=2) > 20
        is_different = cv2.absdiff(copy, preview).max(axis=2) > 20
        # An edge may lie one pixel away, which erosion removes.
        assert is_painted.mean() > 0.1 and not cv2.erode(is_different.astype(np.uint8), np.ones((3, 3))).any()
        page.press("Shift+P")


def test_labels_are_the_boxes_shown_as_accepted(page):
    pixels, head_boxes = make_test_image(480, 240, [(80, 20, 20), (24, 300, 40)])
    for name in ("accepted", "deleted", "untouched"):
        save_test_image(Path(f"photos/{name}.png"), pixels)
    scores = [face["score"] for face in run_cli_json("detect", "photos/accepted.png", "--blur", "probe")[0]["faces"]]
    page.open(None, "photos", "--threshold", np.mean(scores))
    assert page.get_texts(".badge") == ["Hidden", "Doubtful"] * 3
    page.press("q", "ArrowDown", "h", "ArrowDown", "Delete")
    assert page.get_texts(".badge") == ["Hidden", "Deleted", "Doubtful"]
    page.drag([400, 150, 450, 210])
    lines = page.save()
    assert "1 doubtful face will be hidden, but not labelled" in page.notes

    strong_box, weak_box = get_boxes(lines[0])
    assert boxes.compute_iou(np.array([strong_box, weak_box])[:, None], head_boxes).max(axis=1).min() > 0.4
    expected = {
        "accepted": [strong_box, weak_box],
        "deleted": [strong_box, get_boxes(lines[1])[1]],
        "untouched": [strong_box],
    }
    label_paths = sorted((page.run_command("labels") / "labels").rglob("*.txt"), key=lambda path: path.name)
    assert [path.stem for path in label_paths] == list(expected)
    for path in label_paths:
        cxcywh = np.loadtxt(path, ndmin=2)[:, 1:] * [480, 240, 480, 240]
        assert boxes.cxcywh_to_xyxy(cxcywh[:, :2], cxcywh[:, 2:]) == pytest.approx(
            np.array(expected[path.stem]), abs=0.02
        )
    left, top, right, bottom = weak_box.astype(int)
    assert (read_image(page.run_command() / "untouched.png") != pixels)[top:bottom, left:right].mean() > 0.9


def test_command_names_both_directories_and_names_stay_text(page):
    names = ["day 1/<img src=x onerror=throw(1)> '&amp; #é.png", "$(echo it's) `x`;/</script>.png"]
    lines = [line for name in names for line in create_photo(name, LEFT_BOX)]
    write_text(Path("day 1/<b>broken.jpg"), "not an image")
    page.open(lines, "day 1", "$(echo it's) `x`;", exit_code=1)
    assert sorted(page.get_texts(".file-row strong")) == sorted(names)
    page.click("#failure-count")
    assert page.get_text("#failure-count") == "1 file could not be reviewed"
    assert page.get_text("#failure-list li").startswith("day 1/<b>broken.jpg: ")
    page.save()
    assert str(Path("day 1").absolute()) in page.commands["blur"] and "`x`" in page.commands["blur"]
    output_directory = page.run_command(exit_code=1)
    assert "broken.jpg" in page.result.stderr and list_files(output_directory) == sorted(names)
    assert all(is_masked(read_image(output_directory / name), LEFT_BOX) for name in names)


def test_review_without_readable_files_shows_message(page):
    page.open(None, write_text(Path("broken.jpg"), "not an image"), exit_code=1)
    assert "no files to review" in page.get_text("#empty") and "broken.jpg" in page.get_text("#failure-list")
    assert not page.get_texts("#save")


def test_photo_list_is_in_natural_order_and_follows_current_photo(page):
    small_boxes = [[2, 2, 10, 10], [20, 2, 28, 10]]
    lines = [line for n in range(1, 41) for line in create_photo(f"set/{n}.png", *small_boxes, pixels=NOISE[:16, :32])]
    page.open(lines, "set")
    page.press(*["ArrowRight"] * 11)
    assert page.get_texts("#file-number, #file-count, #file-name") == ["12", "of 40", "12.png"]
    assert page.get_texts(".file-row strong")[:2] == ["12.png", "13.png"]
    page.wait_for("[...document.querySelectorAll('#list img')].every((image) => image.naturalWidth)")
    page.press("Control+a", "v", "ArrowRight", "Delete")  # The selection does not outlast its photo.
    assert page.get_text("#summary") == "78 hidden, 2 visible, 0 deleted"
    page.enter_number("#file-number", 40)
    assert page.get_text(".file-row.current strong") == "40.png"
    page.press("Shift+A", "Delete")
    assert page.get_text("#summary") == "0 hidden, 0 visible, 80 deleted"


def test_saved_faces_of_release_2_open(page):
    shutil.copytree(STORED_JOB / "sources", "sources")
    saved_lines = [json.loads(line) for line in (STORED_JOB / "faces.jsonl").read_text("utf-8").splitlines()]
    page.open([line | {"faces": []} for line in saved_lines])
    assert "for 2 of 2 files" in page.open_saved_file(STORED_JOB / "faces.jsonl")

    def index_faces(lines):
        return {
            (Path(line["source"]).name, line.get("frame")): sorted(
                (face["box"], face["score"], face.get("id"), face.get("hidden", True)) for face in line["faces"]
            )
            for line in lines
        }

    assert any(index_faces(saved_lines).values()) and index_faces(page.save()) == index_faces(saved_lines)


def test_open_rejects_mismatched_file_and_changes_nothing(page):
    lines = create_video("a.mp4", 3, [(LEFT_BOX, range(3))])
    page.open(lines)
    empty_lines = [line | {"faces": []} for line in lines]
    for last_line, expected in [
        ("text", 'line 3: expected an object with "source"'),
        (lines[2] | {"frame": 3}, "line 3: a.mp4 has no frame 3"),
        (lines[2] | {"width": 10}, "is 320x160, not 10x"),
        (lines[2] | {"fingerprint": "f0"}, "fingerprint differs"),
        (lines[2] | {"faces": [{"box": [5, 5, 1, 1]}]}, "line 3: invalid face"),
        (lines[2] | {"faces": [{"box": [400, 5, 410, 15]}]}, "outside the 320x160 image"),
        (lines[2] | {"source": "b.mp4"}, "no line for frame 2 of a.mp4"),
        (lines[1], "an earlier line has different faces"),
    ]:
        assert expected in page.open_saved_file(write_lines("bad.jsonl", [*empty_lines[:2], last_line]))
        assert page.get_text("#summary") == "1 hidden, 0 visible, 0 deleted"
    windows_text = "\ufeff" + "\r\n\r\n".join(json.dumps(line | {"source": ".\\a.mp4"}) for line in empty_lines)
    page.open_saved_file(write_text(Path("windows.jsonl").absolute(), windows_text))
    assert page.get_text("#summary") == "0 hidden, 0 visible, 1 deleted"


def test_every_button_has_listed_key_and_fits_narrow_window(page):
    page.open(create_video(f"{'long name ' * 20}.mp4", 3, [(LEFT_BOX, range(3))]))
    page.press("?")
    listed_keys = page.get_texts("#key-list kbd")
    assert len(listed_keys) == len(set(listed_keys))
    page.press("Escape")
    titles = page.evaluate("[...document.querySelectorAll('.toolbar button')].map((button) => button.title)")
    assert len(titles) > 25 and all(re.search(r"\((\S+)\)$", title)[1] in listed_keys for title in titles)
    for width, height in [(340, 600), (830, 400)]:
        page.driver.page.set_viewport_size({"width": width, "height": height})
        unreachable_ids = page.evaluate("""
            [...document.querySelectorAll('.toolbar :is(button, input, select), .face-row, #stage')]
            .filter((element) => {
                if (element.hidden) return false;
                element.scrollIntoView({block: 'center'});
                const {left, right, top, bottom} = element.getBoundingClientRect();
                const hitElement = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
                return left < 0 || right > innerWidth || scrollX > 0 || !element.contains(hitElement);
            }).map((element) => element.id)""")
        assert not unreachable_ids
