// A photo or video under review, and the conversion of its `--json` lines to tracks.
"use strict";

/**
 * @typedef {object} Source
 * @property {number} index Its position in natural name order.
 * @property {string} path Absolute.
 * @property {string} name Relative to the job's root.
 * @property {string} fingerprint
 * @property {string} digest A hash of its detections.
 * @property {string} directory The URL of its previews and thumbnails.
 * @property {boolean} isVideo
 * @property {{frame?: number, time?: number, width: number, height: number}[]} frames
 * @property {Track[]} initialTracks
 * @property {Track[]} tracks Replaced, never modified, by each edit.
 */

/**
 * Group the faces of `lines` (one for each frame) into tracks. A face without an id is a track of its own.
 * @param {Map<object, {url: string, frame: number}>} thumbnails by face
 * @returns {Track[]}
 */
function buildTracks(lines, thumbnails) {
  const drafts = [];
  const draftsById = new Map();
  lines.forEach(({ faces }, frame) => {
    for (const face of faces) {
      const status = face.hidden === false ? "keep" : "hide";
      const signedId = status === "keep" ? -face.id : face.id;
      let draft = draftsById.get(signedId);
      if (!draft || draft.spans.at(-1)[1] === frame) {
        draft = { id: face.id || undefined, status, spans: [[frame, frame]], keyFrames: [], detections: [] };
        drafts.push(draft);
        if (face.id) draftsById.set(signedId, draft);
      } else if (draft.spans.at(-1)[1] === frame - 1) draft.spans.at(-1)[1] = frame;
      else draft.spans.push([frame, frame]);
      const { box, score = 1, origin } = face;
      if (origin === "key_frame") draft.keyFrames.push({ frame, box });
      else draft.detections.push({ frame, box, score, isConfident: face.confident !== false, origin });
      draft.thumbnail ??= thumbnails.get(face);
    }
  });
  return drafts.map(({ detections, ...draft }, key) => {
    const track = { ...draft, key, isAccepted: false };
    return { ...track, ...packDetections(dropInterpolatedBoxes(track, detections)) };
  });
}

/** Return `detections` without those marked "interpolated", if the remaining boxes of `track` reproduce all of them. */
function dropInterpolatedBoxes(track, detections) {
  const remaining = detections.filter(({ origin }) => origin !== "interpolated");
  if (remaining.length === detections.length || !(remaining.length || track.keyFrames.length)) return detections;
  const sparseTrack = { ...track, ...packDetections(remaining) };
  const isReproduced = ({ frame, box }) =>
    computeFace(sparseTrack, frame).box.every((edge, index) => Math.abs(edge - box[index]) < 0.1);
  return detections.every(isReproduced) ? remaining : detections;
}

/** @returns {Source} from an entry of data.js */
function parseSource({ linesJson, thumbnailFaces, ...properties }) {
  const lines = JSON.parse(linesJson);
  const thumbnails = new Map();
  for (const [frame, index] of thumbnailFaces) {
    thumbnails.set(lines[frame].faces[index], { url: `${properties.directory}/face-${frame}-${index}.jpg`, frame });
  }
  const tracks = buildTracks(lines, thumbnails);
  const frames = lines.map(({ frame, time, width, height }) => ({ frame, time, width, height }));
  return { ...properties, frames, initialTracks: tracks, tracks };
}

const isTimed = (source) => source.frames[0].time !== undefined;

/** Return the mean frame rate, or 1 for a source without timestamps. */
function getFrameRate(source) {
  return Math.round((source.frames.length - 1) / source.frames.at(-1).time) || 1;
}

/** Return the face of `track` in `frame` as it is shown and saved: clipped to the image, or null if outside it. */
function computeClippedFace(source, track, frame) {
  const { width, height } = source.frames[frame];
  const face = computeFace(track, frame);
  const box = intersectBoxes(
    face.box.map((edge) => Math.round(edge * 100) / 100),
    [0, 0, width, height],
  );
  return box && { ...face, box, track };
}

/** Return the faces in `frame` of those `tracks` that cover it, including deleted ones. */
function getFaces(source, frame, tracks = source.tracks) {
  const coveringTracks = tracks.filter((track) => coversFrame(track, frame));
  return coveringTracks.map((track) => computeClippedFace(source, track, frame)).filter(Boolean);
}

/** Return an unused track key and, for a source with timestamps, an unused id. */
function allocateTrackIdentity(source) {
  const getNext = (name) => source.tracks.reduce((max, track) => Math.max(max, track[name] ?? 0), 0) + 1;
  return [source.tracks.length ? getNext("key") : 0, isTimed(source) ? getNext("id") : undefined];
}
