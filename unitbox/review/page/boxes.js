// Box geometry.
"use strict";

/** @typedef {number[]} Box [left, top, right, bottom] in the source's pixels */

const MIN_BOX_SIZE = 2;

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const computeArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
const containsPoint = ([left, top, right, bottom], [x, y]) => left <= x && x <= right && top <= y && y <= bottom;
const getCentre = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2];
const toRectangle = ([left, top, right, bottom]) => [left, top, right - left, bottom - top];
const interpolateBoxes = (a, b, fraction) => a.map((edge, index) => edge + fraction * (b[index] - edge));

function createBoxFromCorners([x0, y0], [x1, y1]) {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

function computeEnclosingBox(a, b) {
  return [Math.min(a[0], b[0]), Math.min(a[1], b[1]), Math.max(a[2], b[2]), Math.max(a[3], b[3])];
}

/** @returns {Box | null} null if the intersection has no area */
function intersectBoxes(a, b) {
  const box = [Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])];
  return box[0] < box[2] && box[1] < box[3] ? box : null;
}

function computeIou(a, b) {
  const intersection = intersectBoxes(a, b);
  return intersection ? computeArea(intersection) / (computeArea(a) + computeArea(b) - computeArea(intersection)) : 0;
}

/** Translate `box`. The part that leaves the image is clipped, as the box of a face that leaves the image is. */
function moveBox(box, [dx, dy], { width, height }) {
  dx = clamp(dx, MIN_BOX_SIZE - box[2], width - MIN_BOX_SIZE - box[0]);
  dy = clamp(dy, MIN_BOX_SIZE - box[3], height - MIN_BOX_SIZE - box[1]);
  return intersectBoxes([box[0] + dx, box[1] + dy, box[2] + dx, box[3] + dy], [0, 0, width, height]);
}

/** Move the edges that `handle` selects: -1 for left or top, 1 for right or bottom, 0 for neither. */
function resizeBox(box, handle, offset, { width, height }) {
  const resized = [...box];
  [width, height].forEach((limit, axis) => {
    if (handle[axis] < 0) resized[axis] = clamp(box[axis] + offset[axis], 0, box[axis + 2] - MIN_BOX_SIZE);
    if (handle[axis] > 0) resized[axis + 2] = clamp(box[axis + 2] + offset[axis], box[axis] + MIN_BOX_SIZE, limit);
  });
  return resized;
}
