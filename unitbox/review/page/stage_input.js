// Pointer input on the stage: select, draw, move, resize, pan and zoom.
"use strict";

const MIN_DRAWN_SIZE = 4; // In CSS pixels.

/** Return the handle at `position`, [0, 0] for the inside of `stageBox`, or undefined. */
function findHandle(stageBox, position) {
  const innerBox = interpolateBoxes(stageBox, [...getCentre(stageBox), ...getCentre(stageBox)], 0.4);
  const getDistance = (handle) =>
    Math.hypot(...getHandlePosition(stageBox, handle).map((value, axis) => value - position[axis]));
  const nearest = HANDLES.reduce((a, b) => (getDistance(a) <= getDistance(b) ? a : b));
  if (getDistance(nearest) <= HANDLE_SIZE && !containsPoint(innerBox, position)) return nearest;
  return containsPoint(stageBox, position) ? [0, 0] : undefined;
}

function getCursor(handle) {
  if (!handle) return "crosshair";
  const direction = ["n", "", "s"][handle[1] + 1] + ["w", "", "e"][handle[0] + 1];
  return direction ? `${direction}-resize` : "move";
}

function listenForStageInput(editor, player, viewport) {
  const stage = getElement("stage");

  function findActiveHandle(position) {
    const face = getActiveFace(editor);
    return face ? findHandle(viewport.toStage(face.box), position) : undefined;
  }

  /** The smallest box takes precedence, so that a box inside another can be selected. */
  function selectAt(position, event) {
    const { source, frame } = editor;
    const point = viewport.toImage(position);
    const faces = getFaces(source, frame).filter(({ box }) => containsPoint(box, point));
    const track = faces.sort((a, b) => computeArea(a.box) - computeArea(b.box))[0]?.track;
    if (!hasSelectionModifier(event)) editor.select(track ? [{ source, track }] : []);
    else if (track) editor.toggleSelection({ source, track });
  }

  function createPanHandlers(start) {
    let previous = start;
    return {
      onDrag(position) {
        viewport.panBy([position[0] - previous[0], position[1] - previous[1]]);
        previous = position;
      },
    };
  }

  /** Return a function from the pointer's position to the edited track, or to null while a new box is too small. */
  function createTrackEditor(start) {
    const { source, frame, frameSize } = editor;
    const startPoint = viewport.toImage(start);
    const handle = findActiveHandle(start);
    if (handle) {
      const { track, box } = getActiveFace(editor);
      return (position) => {
        const offset = viewport.toImage(position).map((value, axis) => value - startPoint[axis]);
        const isResize = handle.some(Boolean);
        return setKeyFrame(
          track,
          frame,
          isResize ? resizeBox(box, handle, offset, frameSize) : moveBox(box, offset, frameSize),
        );
      };
    }
    return (position) => {
      const draggedBox = createBoxFromCorners(startPoint, viewport.toImage(position));
      const box = intersectBoxes(draggedBox, [0, 0, frameSize.width, frameSize.height]);
      const getMinSide = (corners) => Math.min(...toRectangle(corners).slice(2));
      if (!box || getMinSide(box) < MIN_BOX_SIZE || getMinSide(viewport.toStage(box)) < MIN_DRAWN_SIZE) return null;
      return createDrawnTrack(...allocateTrackIdentity(source), frame, box);
    };
  }

  listenForGestures(stage, (start, event) => {
    if (event.button !== 0 || event.altKey) return createPanHandlers(start);
    player.pause();
    const editTrack = createTrackEditor(start);
    return {
      onClick: () => selectAt(start, event),
      onDrag: (position) => editor.setPendingTrack(editTrack(position)),
      onDrop: () => (editor.pendingTrack ? editor.updateTrack(editor.pendingTrack) : selectAt(start, event)),
      onCancel: () => editor.setPendingTrack(null),
    };
  });
  stage.addEventListener("pointermove", (event) => {
    if (!event.buttons) stage.style.cursor = getCursor(findActiveHandle(getPointerPosition(stage, event)));
  });
  stage.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      viewport.zoomBy(1.002 ** -event.deltaY, getPointerPosition(stage, event));
    },
    { passive: false },
  );
  stage.addEventListener("contextmenu", (event) => event.preventDefault());
}
