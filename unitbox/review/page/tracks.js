// Immutable tracks, and the pure functions that edit them. A face in a photo is a track of one frame.
"use strict";

/**
 * @typedef {{frame: number, box: Box}} KeyFrame
 * @typedef {{frame: number, box: Box, score: number, isConfident: boolean}} Detection
 *
 * @typedef {object} Track
 * @property {number} key Unique within its source, and stable across edits.
 * @property {number} [id] The `id` of its saved faces.
 * @property {"hide" | "keep" | "delete"} status
 * @property {boolean} isAccepted Whether the user has confirmed it, which makes all of its boxes confident.
 * @property {number[][]} spans The sorted, disjoint, inclusive frame ranges in which it has a box.
 * @property {KeyFrame[]} keyFrames The user's boxes, sorted. Each overrides the detection of its own frame only.
 * @property {Int32Array} detectionFrames Sorted.
 * @property {Float32Array} detectionValues For each detection: the box, the score, and 1 if it is confident.
 * @property {{url: string, frame: number}} [thumbnail]
 */

const DETECTION_STRIDE = 6;

/** An edit that cannot be applied. Its message is shown to the user. */
class EditError extends Error {}

const getFirstFrame = (track) => track.spans[0][0];
const getLastFrame = (track) => track.spans.at(-1)[1];
const coversFrame = (track, frame) => track.spans.some(([first, last]) => first <= frame && frame <= last);
const hasKeyFrame = (track, frame) => track.keyFrames.some((keyFrame) => keyFrame.frame === frame);
const getTrackName = (track) => (track.id ? `Track ${track.id}` : `Face ${track.key + 1}`);

/** Return the first index in [0, length] for which `getValue(index) >= value`. */
function findLowerBound(length, getValue, value) {
  let low = 0;
  for (let high = length; low < high;) {
    const middle = (low + high) >> 1;
    if (getValue(middle) < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Cache a function of one immutable object. */
function memoise(compute) {
  const cache = new WeakMap();
  return (object) => {
    if (!cache.has(object)) cache.set(object, compute(object));
    return cache.get(object);
  };
}

/** @param {Detection[]} detections sorted by frame */
function packDetections(detections) {
  const detectionFrames = new Int32Array(detections.length);
  const detectionValues = new Float32Array(detections.length * DETECTION_STRIDE);
  detections.forEach(({ frame, box, score, isConfident }, index) => {
    detectionFrames[index] = frame;
    detectionValues.set([box[0], box[1], box[2], box[3], score, isConfident], index * DETECTION_STRIDE);
  });
  return { detectionFrames, detectionValues };
}

/** @returns {Detection | undefined} */
function unpackDetection({ detectionFrames, detectionValues: values }, index) {
  if (index < 0 || index >= detectionFrames.length) return undefined;
  const offset = index * DETECTION_STRIDE;
  const box = [values[offset], values[offset + 1], values[offset + 2], values[offset + 3]];
  return { frame: detectionFrames[index], box, score: values[offset + 4], isConfident: values[offset + 5] === 1 };
}

/** @returns {Track} */
function createDrawnTrack(key, id, frame, box) {
  const keyFrames = [{ frame, box }];
  return { key, id, status: "hide", isAccepted: true, spans: [[frame, frame]], keyFrames, ...packDetections([]) };
}

/**
 * Return the face of `track` in `frame`, ignoring its spans. A frame with neither a key frame nor a detection is
 * interpolated between the nearest two, or repeats the nearest one.
 * @returns {{box: Box, score: number, isConfident: boolean, origin?: "key_frame" | "interpolated"}}
 */
function computeFace(track, frame) {
  const { keyFrames, detectionFrames } = track;
  const keyIndex = findLowerBound(keyFrames.length, (index) => keyFrames[index].frame, frame);
  if (keyFrames[keyIndex]?.frame === frame) {
    return { box: keyFrames[keyIndex].box, score: 1, isConfident: true, origin: "key_frame" };
  }
  const detectionIndex = findLowerBound(detectionFrames.length, (index) => detectionFrames[index], frame);
  const detection = unpackDetection(track, detectionIndex);
  if (detection?.frame === frame) {
    return { box: detection.box, score: detection.score, isConfident: detection.isConfident || track.isAccepted };
  }
  const getNearest = (a, b) => (!a || (b && Math.abs(b.frame - frame) < Math.abs(a.frame - frame)) ? b : a);
  const before = getNearest(keyFrames[keyIndex - 1], unpackDetection(track, detectionIndex - 1));
  const after = getNearest(keyFrames[keyIndex], detection);
  const fraction = before && after ? (frame - before.frame) / (after.frame - before.frame) : 0;
  const box = interpolateBoxes((before ?? after).box, (after ?? before).box, fraction);
  return { box, score: 1, isConfident: true, origin: "interpolated" };
}

/** Return the highest detection score within the spans (undefined if there is none) and the frame that has it. */
const summariseTrack = memoise((track) => {
  const summary = { score: undefined, bestFrame: getFirstFrame(track), hasConfidentDetection: false };
  track.detectionFrames.forEach((frame, index) => {
    if (!coversFrame(track, frame)) return;
    const score = track.detectionValues[index * DETECTION_STRIDE + 4];
    if (!(score <= summary.score)) Object.assign(summary, { score, bestFrame: frame });
    summary.hasConfidentDetection ||= track.detectionValues[index * DETECTION_STRIDE + 5] === 1;
  });
  return summary;
});

function isBelowThreshold(track) {
  const { score, hasConfidentDetection } = summariseTrack(track);
  return score !== undefined && !hasConfidentDetection;
}

function isDoubtful(track) {
  return track.status !== "delete" && !track.isAccepted && !track.keyFrames.length && isBelowThreshold(track);
}

/** Return the union of `spans`, with each gap of up to `maxGap` frames closed. */
function joinSpans(spans, maxGap = 0) {
  const joined = [];
  for (const [first, last] of spans.toSorted((a, b) => a[0] - b[0])) {
    const previous = joined.at(-1);
    if (previous && first <= previous[1] + 1 + maxGap) previous[1] = Math.max(previous[1], last);
    else joined.push([first, last]);
  }
  return joined;
}

/** Set the box in `frame`. If no span covers `frame`, the nearest one is extended to it. */
function setKeyFrame(track, frame, box) {
  const keyFrames = [...track.keyFrames.filter((keyFrame) => keyFrame.frame !== frame), { frame, box }];
  keyFrames.sort((a, b) => a.frame - b.frame);
  const nearestFrame = track.spans
    .map(([first, last]) => clamp(frame, first, last))
    .reduce((a, b) => (Math.abs(a - frame) <= Math.abs(b - frame) ? a : b));
  const spans = joinSpans([...track.spans, [Math.min(frame, nearestFrame), Math.max(frame, nearestFrame)]]);
  return { ...track, keyFrames, spans };
}

function removeKeyFrame(track, frame) {
  const keyFrames = track.keyFrames.filter((keyFrame) => keyFrame.frame !== frame);
  if (!keyFrames.length && !track.detectionFrames.length) {
    throw new EditError("A drawn track needs at least one key frame. Delete the track instead.");
  }
  return { ...track, keyFrames };
}

function moveKeyFrame(track, frame, targetFrame) {
  if (!hasKeyFrame(track, frame)) throw new EditError(`${getTrackName(track)} has no key frame at frame ${frame}.`);
  if (targetFrame === frame) return track;
  if (hasKeyFrame(track, targetFrame)) throw new EditError(`Frame ${targetFrame} already has a key frame.`);
  return removeKeyFrame(setKeyFrame(track, targetFrame, computeFace(track, frame).box), frame);
}

/** Trim or extend `track` to the frames `first` to `last`. The boxes in the remaining frames do not change. */
function setFrameRange(track, first, last) {
  const spans = track.spans.filter((span) => span[1] >= first && span[0] <= last).map((span) => [...span]);
  if (!spans.length) spans.push([first, last]);
  // An end that falls in a gap stays at the edge of that gap.
  if (first < getFirstFrame(track) || first > spans[0][0]) spans[0][0] = first;
  if (last > getLastFrame(track) || last < spans.at(-1)[1]) spans.at(-1)[1] = last;
  const keyFrames = track.keyFrames.filter(({ frame }) => first <= frame && frame <= last);
  let result = { ...track, spans, keyFrames };
  for (const [frame, sign] of [
    [spans[0][0], -1],
    [spans.at(-1)[1], 1],
  ]) {
    const { box, origin } = computeFace(track, frame);
    const dropsKeyFrame = track.keyFrames.some((keyFrame) => Math.sign(keyFrame.frame - frame) === sign);
    if (dropsKeyFrame && origin === "interpolated") result = setKeyFrame(result, frame, box);
  }
  return result;
}

/** Return the part of `track` before `frame`, and the rest as a track with `key` and `id`. */
function splitTrack(track, frame, key, id) {
  const [first, last] = [getFirstFrame(track), getLastFrame(track)];
  if (frame <= first || frame > last) {
    throw new EditError(`Cannot split at frame ${frame}: ${getTrackName(track)} spans frames ${first} to ${last}.`);
  }
  return [setFrameRange(track, first, frame - 1), { ...setFrameRange(track, frame, last), key, id }];
}

function* iterateFrames(spans) {
  for (const [first, last] of spans) for (let frame = first; frame <= last; frame++) yield frame;
}

/**
 * Merge `tracks` into the earliest of them, interpolating across gaps of up to `maxGap` frames. No hidden pixel becomes
 * visible: a frame with several boxes gets their enclosing box, and "hide" takes precedence over "keep".
 */
function mergeTracks(tracks, maxGap) {
  const faces = new Map();
  for (const track of tracks) {
    for (const frame of iterateFrames(track.spans)) {
      const face = { ...computeFace(track, frame), frame };
      if (face.origin && track.spans.some((span) => span.includes(frame))) face.origin = "key_frame";
      const other = faces.get(frame);
      if (other) {
        if (!intersectBoxes(face.box, other.box)) {
          throw new EditError(`Cannot merge: the tracks have separate boxes in frame ${frame}.`);
        }
        face.box = computeEnclosingBox(face.box, other.box);
        face.score = Math.max(face.score, other.score);
        face.isConfident ||= other.isConfident;
        face.origin = face.origin || other.origin ? "key_frame" : undefined;
        // The neighbours of an enclosing box must not be interpolated from it.
        face.isOverlap = true;
      }
      faces.set(frame, face);
    }
  }
  const sortedFaces = [...faces.values()].sort((a, b) => a.frame - b.frame);
  const isKeyFrame = ({ frame, origin }) =>
    origin === "key_frame" || (origin && (faces.get(frame - 1)?.isOverlap || faces.get(frame + 1)?.isOverlap));
  return {
    ...tracks.reduce((a, b) => (getFirstFrame(a) <= getFirstFrame(b) ? a : b)),
    status: ["hide", "keep", "delete"].find((status) => tracks.some((track) => track.status === status)),
    isAccepted: false,
    spans: joinSpans(
      tracks.flatMap((track) => track.spans),
      maxGap,
    ),
    keyFrames: sortedFaces.filter(isKeyFrame).map(({ frame, box }) => ({ frame, box })),
    ...packDetections(sortedFaces.filter((face) => !face.origin)),
  };
}

const getOverlapFinder = memoise((track) =>
  memoise((other) => {
    for (const [first, last] of track.spans) {
      const sharedSpans = other.spans.map((span) => [Math.max(first, span[0]), Math.min(last, span[1])]);
      for (const frame of iterateFrames(sharedSpans)) {
        if (intersectBoxes(computeFace(track, frame).box, computeFace(other, frame).box)) return frame;
      }
    }
    return Infinity;
  }),
);

/** Return the first frame in which a hidden track's box overlaps the kept `track`, or undefined. */
function findCoveredFrame(track, tracks) {
  if (track.status !== "keep") return undefined;
  let coveredFrame = Infinity;
  for (const other of tracks) {
    const isConcurrent = getFirstFrame(other) <= getLastFrame(track) && getLastFrame(other) >= getFirstFrame(track);
    if (other.status === "hide" && isConcurrent && getFirstFrame(other) < coveredFrame) {
      coveredFrame = Math.min(coveredFrame, getOverlapFinder(track)(other));
    }
  }
  return coveredFrame === Infinity ? undefined : coveredFrame;
}
