// Applies seeded random edits to random tracks, and returns how often each kind of edit was checked.
// It runs in the review page, and throws on the first violated property.
(() => {
  const FRAME_COUNT = 40;
  let state = 1;
  const drawInteger = (limit) => (state = (state * 48271) % 2147483647) % limit;
  const drawBox = () => [drawInteger(30), drawInteger(30), 25 + drawInteger(40) + 6, 25 + drawInteger(40) + 6];
  const assert = (condition, property) => {
    if (!condition) throw new Error(`${property} (random state ${state})`);
  };
  const frames = Array.from({ length: FRAME_COUNT }, (_, frame) => ({
    frame,
    time: frame / 10,
    width: 100,
    height: 100,
  }));
  const encloses = (outer, inner) => inner.every((edge, index) => (index < 2 ? 1 : -1) * (edge - outer[index]) > -0.11);
  const isSameBox = (a, b) => encloses(a, b) && encloses(b, a);
  const getBoxes = (tracks, frame) =>
    tracks.filter((track) => coversFrame(track, frame)).map((track) => computeFace(track, frame).box);
  const assertSameBoxes = (before, after, isCompared, property) => {
    for (const { frame } of frames.filter(({ frame }) => isCompared(frame))) {
      const [expected, actual] = [getBoxes(before, frame), getBoxes(after, frame)];
      assert(
        expected.length === actual.length && expected.every((box) => actual.some((other) => isSameBox(box, other))),
        property,
      );
    }
  };

  const edits = {
    draw(editor, _, frame) {
      editor.updateTrack(createDrawnTrack(...allocateTrackIdentity(editor.source), frame, drawBox()));
    },
    setKeyFrame(editor, track, frame) {
      const box = drawBox();
      editor.updateTrack(setKeyFrame(track, frame, box));
      assert(isSameBox(getBoxes([editor.activeTrack], frame)[0], box), "a key frame sets its box");
      const isOtherDetection = (other) =>
        other !== frame && coversFrame(track, other) && !computeFace(track, other).origin;
      assertSameBoxes([track], [editor.activeTrack], isOtherDetection, "a key frame leaves other detections");
    },
    moveKeyFrame(editor, track, frame) {
      editor.updateTrack(moveKeyFrame(track, track.keyFrames[0]?.frame, frame));
    },
    setFrameRange(editor, track, frame) {
      const last = frame + drawInteger(FRAME_COUNT - frame);
      editor.updateTrack(setFrameRange(track, frame, last));
      assert(
        getFirstFrame(editor.activeTrack) >= frame && getLastFrame(editor.activeTrack) <= last,
        "a range bounds the track",
      );
      const remains = (other) => frame <= other && other <= last && coversFrame(track, other);
      assertSameBoxes([track], [editor.activeTrack], remains, "a range leaves the remaining boxes");
    },
    split(editor, track, frame) {
      const parts = splitTrack(track, frame, ...allocateTrackIdentity(editor.source));
      assertSameBoxes([track], parts, () => true, "a split leaves every box");
      editor.replaceTracks([track], parts);
    },
    merge(editor, track) {
      const other = editor.source.tracks.find((candidate) => candidate !== track);
      if (!other) throw new EditError();
      const merged = mergeTracks([track, other], 5);
      for (const { frame } of frames) {
        const [expected, [actual]] = [getBoxes([track, other], frame), getBoxes([merged], frame)];
        assert(
          !expected.length || isSameBox(actual, expected.reduce(computeEnclosingBox)),
          "a merge encloses its boxes",
        );
      }
      assert(
        (merged.status === "hide") === [track, other].some(({ status }) => status === "hide"),
        "hide takes precedence",
      );
      editor.replaceTracks([track, other], [merged]);
    },
    keep(editor, track) {
      editor.select([{ source: editor.source, track }]);
      editor.setStatus("keep");
    },
  };

  const counts = Object.fromEntries(Object.keys(edits).map((name) => [name, 0]));
  for (let trial = 0; trial < 150; trial++) {
    const drawFaces = () => [1, 2].filter(() => drawInteger(4)).map((id) => ({ box: drawBox(), score: 0.5, id }));
    const tracks = buildTracks(
      frames.map(() => ({ faces: drawFaces() })),
      new Map(),
    );
    const source = { path: "/a.mp4", name: "a.mp4", frames, tracks, initialTracks: tracks };
    const editor = new Editor([source]);
    for (let step = 0; step < 12; step++) {
      const name = Object.keys(edits)[drawInteger(Object.keys(edits).length)];
      try {
        edits[name](editor, source.tracks[drawInteger(source.tracks.length)], drawInteger(FRAME_COUNT));
        counts[name] += 1;
      } catch (error) {
        if (!(error instanceof EditError)) throw error;
      }
    }
    const edited = source.tracks;
    assert(new Set(edited.map(({ key }) => key)).size === edited.length, "keys are unique");
    const reopened = parseSavedFaces(serialiseFaces([source]).join(""), "saved", [source], 0.5).changes.get(source);
    for (const status of ["hide", "keep"]) {
      const select = (candidates) => candidates.filter((track) => track.status === status);
      assertSameBoxes(select(edited), select(reopened), () => true, "a saved file opens with the same boxes");
    }
    while (editor.undoStack.length) editor.undo();
    assert(source.tracks === tracks, "undo restores the initial tracks");
    while (editor.redoStack.length) editor.redo();
    assert(source.tracks === edited, "redo restores the edited tracks");
  }
  return counts;
})();
