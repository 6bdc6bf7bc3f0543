// Every action, with its keys. The buttons, the keyboard handler and the list of keys all come from this table.
"use strict";

const ZOOM_STEP = 1.5;
const PAN_STEP = 80; // In CSS pixels.
const MAX_MERGE_GAP_SECONDS = 1;
const ARROW_KEYS = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"];
const ARROW_DIRECTIONS = [
  [-1, 0],
  [1, 0],
  [0, -1],
  [0, 1],
];

/**
 * @typedef {object} Action
 * @property {string} id The id of its button, if it has one.
 * @property {string[]} keys
 * @property {string} description
 * @property {(keyIndex: number) => void} run
 * @property {() => unknown} [isEnabled]
 * @property {() => boolean} [isPressed]
 * @returns {Record<string, Action[]>} by heading
 */
function createActions({ editor, player, viewport, timeline, faceList, saveDialog }) {
  const define = (id, keys, description, run, isEnabled, isPressed) => ({
    id,
    keys,
    description,
    run,
    isEnabled,
    isPressed,
  });
  const defineToggle = (id, key, description, name) =>
    define(
      id,
      [key],
      description,
      () => editor.setOptions({ [name]: !editor.options[name] }),
      undefined,
      () => editor.options[name],
    );
  const hasFrames = () => editor.source.frames.length > 1;
  const isVideo = () => editor.source.isVideo;
  const hasSelection = () => editor.selection.size;
  const hasActiveTrack = () => hasFrames() && editor.activeTrack;
  const hasActiveFace = () => getActiveFace(editor);
  const getAdjacentSource = (direction) => editor.sources[editor.source.index + direction];
  const stepSource = (direction) => getAdjacentSource(direction) && editor.navigate(getAdjacentSource(direction), 0);
  const stepFrames = (count) => editor.navigate(editor.source, editor.frame + count);
  const step = (direction) => (hasFrames() ? stepFrames(direction) : stepSource(direction));
  const editActiveTrack = (edit) => editor.updateTrack(edit(editor.activeTrack, editor.frame));
  const editActiveBox = (edit) =>
    editActiveTrack((track, frame) => setKeyFrame(track, frame, edit(getActiveFace(editor).box)));
  const getNudge = (keyIndex) =>
    ARROW_DIRECTIONS[keyIndex].map((sign) => sign * Math.ceil(2 / viewport.getTransform().scale[1]));

  function addBox() {
    const [left, top, width, height] = toRectangle(viewport.getVisibleBox());
    const radius = Math.max(MIN_BOX_SIZE, Math.min(width, height) / 8);
    const [x, y] = [left + width / 2, top + height / 2];
    const box = [x - radius, y - radius, x + radius, y + radius];
    editor.updateTrack(createDrawnTrack(...allocateTrackIdentity(editor.source), editor.frame, box));
  }

  function toggleKeyFrame(track, frame) {
    return hasKeyFrame(track, frame)
      ? removeKeyFrame(track, frame)
      : setKeyFrame(track, frame, computeFace(track, frame).box);
  }

  function goToKeyFrame(isForward) {
    const track = editor.activeTrack;
    const frames = [getFirstFrame(track), ...track.keyFrames.map(({ frame }) => frame), getLastFrame(track)];
    const target = isForward
      ? frames.find((frame) => frame > editor.frame)
      : frames.findLast((frame) => frame < editor.frame);
    editor.navigate(editor.source, target ?? editor.frame);
  }

  function shiftKeyFrame(isForward) {
    const targetFrame = clamp(editor.frame + (isForward ? 1 : -1), 0, editor.source.frames.length - 1);
    editActiveTrack((track, frame) => moveKeyFrame(track, frame, targetFrame));
    editor.navigate(editor.source, targetFrame);
  }

  function splitActiveTrack() {
    const track = editor.activeTrack;
    editor.replaceTracks([track], splitTrack(track, editor.frame, ...allocateTrackIdentity(editor.source)));
  }

  function mergeSelectedTracks() {
    const tracks = editor.selectedItems.map(({ track }) => track);
    editor.replaceTracks(tracks, [mergeTracks(tracks, MAX_MERGE_GAP_SECONDS * getFrameRate(editor.source))]);
  }

  function cycleStyle() {
    const styles = [...getElement("style").options].map((option) => option.value);
    editor.setOptions({
      style: styles[(styles.indexOf(editor.options.style) + 1) % styles.length],
      showsPreview: true,
    });
  }

  function resetEdits() {
    editor.commit(new Map(getEditedSources().map((source) => [source, source.initialTracks])), new Map());
    showMessage("Discarded all edits. Undo restores them.");
  }

  const getEditedSources = () => editor.sources.filter((source) => source.tracks !== source.initialTracks);
  const canMerge = () => hasFrames() && editor.selection.size === 1 && editor.selection.get(editor.source)?.size > 1;
  const selectSource = () => editor.select(faceList.items.filter(({ source }) => source === editor.source));

  return {
    Navigate: [
      define("previous", ["ArrowLeft"], "Previous frame or photo", () => step(-1)),
      define("next", ["ArrowRight"], "Next frame or photo", () => step(1)),
      define(
        "previous-file",
        ["PageUp"],
        "Previous file",
        () => stepSource(-1),
        () => getAdjacentSource(-1),
      ),
      define(
        "next-file",
        ["PageDown"],
        "Next file",
        () => stepSource(1),
        () => getAdjacentSource(1),
      ),
      define(
        "step-second",
        ["J", "L"],
        "One second back, forward",
        (index) => stepFrames((index ? 1 : -1) * getFrameRate(editor.source)),
        hasFrames,
      ),
      define(
        "go-to-end",
        ["Home", "End"],
        "First, last frame",
        (index) => stepFrames(index ? Infinity : -Infinity),
        hasFrames,
      ),
      define("play", ["Space"], "Play or pause", () => player.togglePlayback(), isVideo),
      define(
        "mute",
        ["U"],
        "Mute",
        () => player.toggleMute(),
        isVideo,
        () => player.isMuted,
      ),
    ],
    Select: [
      define("select-adjacent", ["ArrowUp", "ArrowDown"], "Previous, next face", (index) =>
        faceList.selectAdjacent(index ? 1 : -1),
      ),
      define("select-file", ["Ctrl+A"], "All listed faces of this file", selectSource),
      define("select-all", ["Shift+A"], "All listed faces", () => editor.select(faceList.items)),
      define("deselect", ["Escape"], "Clear the selection", () => editor.select([])),
      defineToggle("filter", "Q", "List only doubtful faces", "showsOnlyDoubtful"),
      defineToggle("sort", "O", "List the lowest score first", "sortsByScore"),
    ],
    Edit: [
      define("hide", ["H"], "Hide; accepts a doubtful face", () => editor.setStatus("hide"), hasSelection),
      define("keep", ["V"], "Keep visible", () => editor.setStatus("keep"), hasSelection),
      define("delete", ["Delete", "Backspace"], "Delete: not a face", () => editor.setStatus("delete"), hasSelection),
      define("add-box", ["N"], "New box", addBox),
      define(
        "move-box",
        ARROW_KEYS.map((key) => `Shift+${key}`),
        "Move the box",
        (index) => editActiveBox((box) => moveBox(box, getNudge(index), editor.frameSize)),
        hasActiveFace,
      ),
      define(
        "resize-box",
        ARROW_KEYS.map((key) => `Ctrl+Shift+${key}`),
        "Resize the box",
        (index) => editActiveBox((box) => resizeBox(box, [1, 1], getNudge(index), editor.frameSize)),
        hasActiveFace,
      ),
      define(
        "undo",
        ["Ctrl+Z"],
        "Undo",
        () => editor.undo(),
        () => editor.undoStack.length,
      ),
      define(
        "redo",
        ["Ctrl+Shift+Z", "Ctrl+Y"],
        "Redo",
        () => editor.redo(),
        () => editor.redoStack.length,
      ),
      define("reset", ["Shift+R"], "Discard all edits", resetEdits, () => getEditedSources().length),
    ],
    Tracks: [
      define(
        "set-first",
        ["["],
        "Start at this frame",
        () => editActiveTrack((track, frame) => setFrameRange(track, frame, Math.max(frame, getLastFrame(track)))),
        hasActiveTrack,
      ),
      define(
        "set-last",
        ["]"],
        "End at this frame",
        () => editActiveTrack((track, frame) => setFrameRange(track, Math.min(frame, getFirstFrame(track)), frame)),
        hasActiveTrack,
      ),
      define(
        "key-frame",
        ["F"],
        "Add or remove a key frame",
        () => editActiveTrack(toggleKeyFrame),
        hasActiveTrack,
        () => Boolean(editor.activeTrack) && hasKeyFrame(editor.activeTrack, editor.frame),
      ),
      define("go-to-key-frame", [",", "."], "Previous, next key frame", goToKeyFrame, hasActiveTrack),
      define("shift-key-frame", ["<", ">"], "Move the key frame", shiftKeyFrame, hasActiveTrack),
      define("split", ["X"], "Split at this frame", splitActiveTrack, hasActiveTrack),
      define("merge", ["M"], "Merge the selected tracks", mergeSelectedTracks, canMerge),
      define("timeline-zoom-out", ["Shift+T"], "Zoom the timeline out", () => timeline.zoomBy(1 / 2), hasFrames),
      define("timeline-zoom-in", ["T"], "Zoom the timeline in", () => timeline.zoomBy(2), hasFrames),
    ],
    View: [
      defineToggle("preview", "P", "Preview the result", "showsPreview"),
      define("cycle-style", ["Shift+P"], "Next mask style", cycleStyle),
      define("zoom-in", ["+", "="], "Zoom in", () => viewport.zoomBy(ZOOM_STEP)),
      define("zoom-out", ["-"], "Zoom out", () => viewport.zoomBy(1 / ZOOM_STEP)),
      define("zoom-fit", ["0"], "Fit to the window", () => viewport.zoomBy(0)),
      define(
        "zoom-to-face",
        ["Z"],
        "Zoom to the selected face",
        () => viewport.zoomToBox(computeFace(editor.activeTrack, editor.frame).box),
        () => editor.activeTrack,
      ),
      define("pan", ["A", "D", "W", "S"], "Pan left, right, up, down", (index) =>
        viewport.panBy(ARROW_DIRECTIONS[index].map((sign) => -sign * PAN_STEP)),
      ),
    ],
    File: [
      define("save", ["Ctrl+S"], "Save the faces", () => saveDialog.save()),
      define("open", ["Ctrl+O"], "Open saved faces", () => getElement("open-input").click()),
      define("help", ["?"], "List the keys", () => getElement("help-dialog").showModal()),
    ],
  };
}
