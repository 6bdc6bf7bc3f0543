// Draws the current frame, with its boxes or with the preview of its masks.
"use strict";

const HANDLES = [
  [-1, -1],
  [1, -1],
  [-1, 1],
  [1, 1],
  [0, -1],
  [0, 1],
  [-1, 0],
  [1, 0],
];
const HANDLE_SIZE = 7;

function getHandlePosition(box, handle) {
  return getCentre(box).map((centre, axis) => [box[axis], centre, box[axis + 2]][handle[axis] + 1]);
}

/** Return the face that has handles. Outside the track's spans, it is the box from which a drag extends the track. */
function getActiveFace(editor) {
  const track = editor.pendingTrack ?? editor.activeTrack;
  return track && track.status !== "delete" ? computeClippedFace(editor.source, track, editor.frame) : null;
}

class Stage {
  #editor;
  #player;
  #viewport;
  #maskPainter;
  #drawnSource = null;
  #frameDependencies = [];

  constructor(editor, player, viewport, maskParameters) {
    this.#editor = editor;
    this.#player = player;
    this.#viewport = viewport;
    this.#maskPainter = new MaskPainter(maskParameters);
  }

  render() {
    const { source, frame, displayedTracks } = this.#editor;
    const { isReady, hasFailed } = this.#player;
    getElement("stage").ariaBusy = !isReady;
    getElement("stage-error").hidden = !hasFailed;
    if (!isReady) {
      // During a seek, the previous frame and its boxes stay, so that boxes are never drawn on the wrong frame.
      if (hasFailed || source !== this.#drawnSource) {
        for (const id of ["frame-canvas", "box-canvas"]) resetCanvas(getElement(id));
      }
      this.#frameDependencies = [];
      return;
    }
    this.#drawnSource = source;
    const faces = getFaces(source, frame, displayedTracks);
    const transform = this.#viewport.getTransform();
    this.#renderFrame(faces, transform);
    this.#renderBoxes(faces, transform);
  }

  #renderFrame(faces, { scale, offset, stageSize }) {
    const { source, frame, frameSize, options, pendingTrack } = this.#editor;
    const maskDependencies = options.showsPreview ? [options.style, source.tracks, pendingTrack] : [null, null, null];
    const dependencies = [source, frame, devicePixelRatio, ...scale, ...offset, ...stageSize, ...maskDependencies];
    if (dependencies.every((value, index) => value === this.#frameDependencies[index])) return;
    this.#frameDependencies = dependencies;
    const context = resetCanvas(getElement("frame-canvas"));
    context.transform(scale[0], 0, 0, scale[1], ...offset);
    context.rect(0, 0, frameSize.width, frameSize.height);
    context.clip();
    this.#player.drawFrame(context);
    if (options.showsPreview) {
      this.#maskPainter.paint(context, faces, frameSize, options.style, (target) => this.#player.drawFrame(target));
    }
  }

  #renderBoxes(faces, transform) {
    const editor = this.#editor;
    const context = resetCanvas(getElement("box-canvas"));
    context.font = "600 11px system-ui, sans-serif";
    for (const { box, track, isConfident } of faces) {
      const isSelected = editor.isSelected(editor.source, track) || track === editor.pendingTrack;
      if (editor.options.showsPreview && !isSelected) continue;
      const stageBox = this.#viewport.toStage(box, transform);
      const colour = COLOURS[track.status === "hide" && !isConfident ? "doubtful" : track.status];
      if (isSelected) strokeBox(context, stageBox, "#fff", 5, []);
      strokeBox(context, stageBox, colour, 2, track.status === "delete" || !isConfident ? [5, 3] : []);
      if (track.id) drawLabel(context, stageBox, String(track.id), colour);
    }
    const activeFace = getActiveFace(editor);
    if (!activeFace) return;
    const stageBox = this.#viewport.toStage(activeFace.box, transform);
    if (!coversFrame(activeFace.track, editor.frame)) strokeBox(context, stageBox, "#fff", 1, [2, 3]);
    const isSmall = Math.min(...toRectangle(stageBox).slice(2)) < 4 * HANDLE_SIZE;
    for (const handle of HANDLES.slice(0, isSmall ? 4 : 8)) {
      const [x, y] = getHandlePosition(stageBox, handle).map((value) => value - HANDLE_SIZE / 2);
      context.fillStyle = "#fff";
      context.fillRect(x, y, HANDLE_SIZE, HANDLE_SIZE);
      strokeBox(context, [x, y, x + HANDLE_SIZE, y + HANDLE_SIZE], "#101828", 1, []);
    }
  }
}

function strokeBox(context, box, colour, lineWidth, dashes) {
  Object.assign(context, { strokeStyle: colour, lineWidth });
  context.setLineDash(dashes);
  context.strokeRect(...toRectangle(box));
}

function drawLabel(context, [left, top], text, colour) {
  const labelTop = Math.max(0, top - 16);
  context.fillStyle = colour;
  context.fillRect(left - 1, labelTop, context.measureText(text).width + 10, 15);
  context.fillStyle = "#101828";
  context.fillText(text, left + 4, labelTop + 11);
}
