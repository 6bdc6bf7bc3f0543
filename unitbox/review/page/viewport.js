// Zoom and pan: the mapping between the source's pixels and the stage's CSS pixels.
"use strict";

const MAX_PIXEL_SIZE = 32;

/** Dispatches "change" on zoom and pan. */
class Viewport extends EventTarget {
  /** 1 fits the frame to the stage. */
  zoom = 1;
  /** The point at the stage's centre, as fractions of the frame's width and height. */
  #centre = [0.5, 0.5];
  #element;
  #editor;
  #player;

  constructor(element, editor, player) {
    super();
    this.#element = element;
    this.#editor = editor;
    this.#player = player;
    let { source } = editor;
    editor.addEventListener("change", () => {
      if (source !== editor.source) this.zoom = 1;
      source = editor.source;
    });
  }

  /** Return `scale` and `offset` for each axis, such that `stage = image * scale + offset`. */
  getTransform() {
    const stageSize = [this.#element.clientWidth, this.#element.clientHeight];
    const { width, height } = this.#editor.frameSize;
    const aspectRatio = this.#player.pixelAspectRatio;
    const scaleY = this.zoom * Math.min(stageSize[0] / (width * aspectRatio), stageSize[1] / height);
    const scale = [scaleY * aspectRatio, scaleY];
    const size = [width * scale[0], height * scale[1]];
    const offset = size.map((length, axis) => {
      const slack = stageSize[axis] - length;
      return slack >= 0 ? slack / 2 : clamp(stageSize[axis] / 2 - this.#centre[axis] * length, slack, 0);
    });
    return { scale, offset, size, stageSize };
  }

  /** Convert a point or a box. */
  toStage(coordinates, { scale, offset } = this.getTransform()) {
    return coordinates.map((value, index) => value * scale[index % 2] + offset[index % 2]);
  }

  toImage(coordinates, { scale, offset } = this.getTransform()) {
    return coordinates.map((value, index) => (value - offset[index % 2]) / scale[index % 2]);
  }

  getVisibleBox() {
    const { width, height } = this.#editor.frameSize;
    return intersectBoxes(this.toImage([0, 0, ...this.getTransform().stageSize]), [0, 0, width, height]);
  }

  /** Multiply the zoom by `factor`, keeping the image point under `position` stationary. */
  zoomBy(factor, position = this.#getStageCentre()) {
    this.#setView(this.zoom * factor, this.toImage(position), position);
  }

  panBy(offset) {
    const position = this.#getStageCentre();
    this.#setView(
      this.zoom,
      this.toImage(position),
      position.map((value, axis) => value + offset[axis]),
    );
  }

  /** Centre `box`, at a quarter of the stage's size. */
  zoomToBox(box) {
    const [, , width, height] = toRectangle(this.toStage(box));
    const { stageSize } = this.getTransform();
    const factor = Math.min(stageSize[0] / width, stageSize[1] / height) / 4;
    this.#setView(this.zoom * factor, getCentre(box), this.#getStageCentre());
  }

  /** Centre `box` if it is not visible. */
  revealBox(box) {
    if (!containsPoint(this.getVisibleBox(), getCentre(box)))
      this.#setView(this.zoom, getCentre(box), this.#getStageCentre());
  }

  #getStageCentre() {
    return this.getTransform().stageSize.map((length) => length / 2);
  }

  #setView(zoom, imagePoint, position) {
    this.zoom = clamp(zoom, 1, (this.zoom * MAX_PIXEL_SIZE) / this.getTransform().scale[1]);
    const { scale, size, stageSize } = this.getTransform();
    this.#centre = size.map(
      (length, axis) => (imagePoint[axis] * scale[axis] + stageSize[axis] / 2 - position[axis]) / length,
    );
    this.dispatchEvent(new Event("change"));
  }
}
