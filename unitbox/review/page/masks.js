// The preview of `unitbox detect --blur`. It follows outputs/anonymisation.py, which supplies `parameters`.
"use strict";

const ALPHA_SPRITE_SIZE = 256;
const SAMPLES_PER_CELL = 8;

/** Return the box that bounds the mask of the face `box`, including its feathered edge. */
function computeMaskBounds(box, { width, height }, parameters) {
  const maxSide = Math.max(box[2] - box[0], box[3] - box[1]);
  const extendedBox = box.map((edge, index) => {
    const isAtBorder = Math.abs(edge - [0, 0, width, height][index]) < parameters.borderDistanceRatio * maxSide;
    return isAtBorder ? edge + maxSide * parameters.borderExtensionRatio * (index < 2 ? -1 : 1) : edge;
  });
  const sides = toRectangle(extendedBox).slice(2);
  const sizes = sides.map((side) => Math.max(side, parameters.minAspectRatio * Math.max(...sides)));
  const [radiusX, radiusY] = sizes.map(
    (size, axis) => (size * parameters.semiAxisRatios[axis] + parameters.marginPixels) * parameters.featherRatio,
  );
  const [x, boxY] = getCentre(extendedBox);
  const y = boxY - sizes[1] * parameters.upwardShiftRatio;
  return [x - radiusX, y - radiusY, x + radiusX, y + radiusY];
}

const roundOutwards = (box) => box.map((edge, index) => (index < 2 ? Math.floor(edge) : Math.ceil(edge)));

function createContext(width, height) {
  return Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
}

/** Paints with compositing operations only, because a page on file:// may not read an image's pixels. */
class MaskPainter {
  #parameters;
  #alphaSprite = createContext(ALPHA_SPRITE_SIZE, ALPHA_SPRITE_SIZE);
  #sprite = createContext(ALPHA_SPRITE_SIZE, ALPHA_SPRITE_SIZE);
  #layer = createContext(1, 1);
  #keptLayer = createContext(1, 1);

  constructor(parameters) {
    this.#parameters = parameters;
    const { exponent, featherRatio } = parameters;
    const terms = Array.from(
      { length: ALPHA_SPRITE_SIZE },
      (_, index) => Math.abs(((2 * index + 1) / ALPHA_SPRITE_SIZE - 1) * featherRatio) ** exponent,
    );
    const image = new ImageData(ALPHA_SPRITE_SIZE, ALPHA_SPRITE_SIZE);
    terms.forEach((yTerm, y) =>
      terms.forEach((xTerm, x) => {
        const sourceWeight = (xTerm + yTerm - 1) / (featherRatio ** exponent - 1);
        image.data[4 * (y * ALPHA_SPRITE_SIZE + x) + 3] = 255 * (1 - sourceWeight);
      }),
    );
    this.#alphaSprite.putImageData(image, 0, 0);
  }

  /**
   * Paint the masks of `faces` on `context`, whose transform maps the source's pixels to the canvas.
   * @param {(context: CanvasRenderingContext2D) => void} drawFrame draws the frame in the source's pixels
   */
  paint(context, faces, frameSize, style, drawFrame) {
    const getBoxes = (status) => faces.filter((face) => face.track.status === status).map((face) => face.box);
    const layer = this.#resetLayer(this.#layer, context);
    for (const box of getBoxes("hide")) {
      const bounds = computeMaskBounds(box, frameSize, this.#parameters);
      const spriteSize = this.#paintSprite(bounds, context.getTransform().d, frameSize, style, drawFrame);
      layer.drawImage(this.#sprite.canvas, 0, 0, spriteSize, spriteSize, ...toRectangle(bounds));
    }
    if (getBoxes("keep").length) {
      const keptLayer = this.#resetLayer(this.#keptLayer, context);
      for (const box of getBoxes("keep")) keptLayer.fillRect(...toRectangle(roundOutwards(box)));
      for (const box of getBoxes("hide")) keptLayer.clearRect(...toRectangle(roundOutwards(box)));
      drawLayer(layer, keptLayer, "destination-out");
    }
    drawLayer(context, layer, "source-over");
  }

  #resetLayer(layer, context) {
    Object.assign(layer.canvas, { width: context.canvas.width, height: context.canvas.height });
    layer.setTransform(context.getTransform());
    return layer;
  }

  /** Paint one mask in the top left of the sprite, at about its size on the screen, and return that size. */
  #paintSprite(bounds, scale, { width, height }, style, drawFrame) {
    const sprite = this.#sprite;
    const size = Math.ceil(clamp((bounds[3] - bounds[1]) * scale, 16, ALPHA_SPRITE_SIZE));
    const { colour, cellCount, isSmooth } = this.#parameters.styles[style];
    sprite.reset();
    sprite.beginPath();
    sprite.rect(0, 0, size, size);
    sprite.clip();
    sprite.save();
    if (colour) {
      sprite.fillStyle = `rgb(${colour})`;
      sprite.fillRect(0, 0, size, size);
    } else {
      const region = intersectBoxes(roundOutwards(bounds), [0, 0, width, height]);
      mapBoxToSquare(sprite, bounds, size);
      sprite.imageSmoothingEnabled = isSmooth;
      sprite.drawImage(computeMeanColours(region, cellCount, drawFrame), ...toRectangle(region));
    }
    sprite.restore();
    sprite.globalCompositeOperation = "destination-in";
    sprite.drawImage(this.#alphaSprite.canvas, 0, 0, size, size);
    return size;
  }
}

function mapBoxToSquare(context, box, size) {
  const [left, top, width, height] = toRectangle(box);
  context.setTransform(size / width, 0, 0, size / height, (-left * size) / width, (-top * size) / height);
}

function drawLayer(context, layer, operation) {
  context.save();
  context.resetTransform();
  context.globalCompositeOperation = operation;
  context.drawImage(layer.canvas, 0, 0);
  context.restore();
}

const squareContexts = new Map();

function getSquareContext(size) {
  if (!squareContexts.has(size)) squareContexts.set(size, createContext(size, size));
  return squareContexts.get(size);
}

/** Return a canvas of `cellCount` by `cellCount` mean colours of `region`. Each bilinear halving is an exact mean. */
function computeMeanColours(region, cellCount, drawFrame) {
  let context = getSquareContext(cellCount * SAMPLES_PER_CELL);
  mapBoxToSquare(context, region, context.canvas.width);
  drawFrame(context);
  for (let size = context.canvas.width / 2; size >= cellCount; size /= 2) {
    const { canvas } = context;
    context = getSquareContext(size);
    context.drawImage(canvas, 0, 0, size, size);
  }
  return context.canvas;
}
