// Writes and reads saved faces: the JSON lines that `unitbox detect --faces` takes.
"use strict";

const SAME_FACE_IOU = 0.5;

/** @returns {string[]} a line for each frame of each source */
function serialiseFaces(sources) {
  return sources.flatMap((source) => {
    const { path, fingerprint, frames } = source;
    const lines = frames.map((frame) => ({ source: path, fingerprint, ...frame, faces: [] }));
    for (const track of source.tracks.filter(({ status }) => status !== "delete")) {
      for (const frame of iterateFrames(track.spans)) {
        const face = computeClippedFace(source, track, frame);
        if (!face) continue;
        lines[frame].faces.push({
          box: face.box,
          score: Math.round(face.score * 1e4) / 1e4,
          id: track.id,
          hidden: track.status === "hide",
          confident: face.isConfident,
          origin: face.origin,
        });
      }
    }
    return lines.map((line) => `${JSON.stringify(line)}\n`);
  });
}

/** Return a name that no earlier save has. A browser numbers a repeated name, and the command would read the old file. */
function createSaveName() {
  const now = new Date();
  const localTime = new Date(now - now.getTimezoneOffset() * 60_000).toISOString();
  return `faces-${localTime.slice(0, -1).replaceAll(/[-:]/g, "").replaceAll(/[T.]/g, "-")}.jsonl`;
}

function isValidFace(face) {
  const { box, score = 1, id = 0, hidden = true, confident = true } = face ?? {};
  const isBox =
    Array.isArray(box) && box.length === 4 && box.every(Number.isFinite) && box[0] < box[2] && box[1] < box[3];
  return (
    isBox &&
    [hidden, confident].every((flag) => typeof flag === "boolean") &&
    Number.isFinite(score) &&
    Number.isSafeInteger(id) &&
    id >= 0
  );
}

/** Return the parsed line, or throw an error that starts with `location`. */
function parseLine(text, location) {
  let line;
  try {
    line = JSON.parse(text);
  } catch {
    throw new EditError(`${location}: invalid JSON. Expected UTF-8 text with one object on each line.`);
  }
  if (typeof line?.source !== "string" || !(Array.isArray(line.faces) || line.error)) {
    throw new EditError(`${location}: expected an object with "source" and "faces", as --json prints it.`);
  }
  const invalidIndex = line.faces?.findIndex?.((face) => !isValidFace(face)) ?? -1;
  if (invalidIndex >= 0) {
    const face = JSON.stringify(line.faces[invalidIndex]).slice(0, 100);
    throw new EditError(`${location}: invalid face ${face}; "box" must be [left, top, right, bottom].`);
  }
  return line;
}

/** Return a function that finds the source of a line: by path, else by a unique path suffix, else by fingerprint. */
function createSourceFinder(sources) {
  const normalise = (path) =>
    path
      .replaceAll("\\", "/")
      .replace(/^(\.\.?\/)+/, "")
      .normalize();
  const getBaseName = (path) => normalise(path).split("/").at(-1);
  const sourcesByPath = new Map(sources.map((source) => [source.path, source]));
  const sourcesByBaseName = Map.groupBy(sources, (source) => getBaseName(source.path));
  const sourcesByFingerprint = Map.groupBy(sources, (source) => source.fingerprint);
  const getOnly = (matches) => (matches?.length === 1 ? matches[0] : undefined);
  return ({ source: path, fingerprint }) => {
    const copies = sourcesByFingerprint.get(fingerprint);
    const hasSuffix = (suffix) => (source) => normalise(source.path).endsWith(`/${suffix}`);
    return (
      sourcesByPath.get(path) ??
      getOnly(sourcesByBaseName.get(getBaseName(path))?.filter(hasSuffix(normalise(path)))) ??
      getOnly(copies) ??
      getOnly(copies?.filter((source) => normalise(path).endsWith(`/${source.name.normalize()}`)))
    );
  };
}

/**
 * Parse a saved file. Any mismatch with a source throws an `EditError`, so that a file is never applied in part.
 * As in `unitbox detect --faces`, a face without "confident" is doubtful if its score is 0 or below `threshold`.
 * @returns {{changes: Map<Source, Track[]>, unknownSourceCount: number}}
 */
function parseSavedFaces(text, fileName, sources, threshold) {
  const findSource = createSourceFinder(sources);
  const linesBySource = new Map();
  const unknownPaths = new Set();
  text.split(/\r\n?|\n/).forEach((lineText, index) => {
    if (!lineText.trim()) return;
    const location = `${fileName}, line ${index + 1}`;
    const line = parseLine(lineText, location);
    if (!Array.isArray(line.faces)) return;
    const source = findSource(line);
    if (!source) return void unknownPaths.add(line.source);
    const frame = line.frame ?? 0;
    checkLine(line, source, frame, location);
    for (const face of line.faces) face.confident ??= face.score !== 0 && (face.score ?? 1) >= threshold;
    if (!linesBySource.has(source))
      linesBySource.set(
        source,
        Array.from(source.frames, () => null),
      );
    const lines = linesBySource.get(source);
    if (lines[frame] && JSON.stringify(lines[frame].faces) !== JSON.stringify(line.faces)) {
      throw new EditError(`${location}: an earlier line has different faces for frame ${frame} of ${source.name}.`);
    }
    lines[frame] = line;
  });
  if (!linesBySource.size) throw new EditError(`${fileName} has no line for any file of this review.`);
  const changes = new Map();
  for (const [source, lines] of linesBySource) {
    if (lines.includes(null))
      throw new EditError(`${fileName} has no line for frame ${lines.indexOf(null)} of ${source.name}.`);
    changes.set(source, rebuildTracks(source, lines));
  }
  return { changes, unknownSourceCount: unknownPaths.size };
}

function checkLine(line, source, frame, location) {
  if (line.fingerprint && line.fingerprint !== source.fingerprint) {
    throw new EditError(`${location}: the fingerprint differs from that of ${source.name}, so the file has changed.`);
  }
  if (!Number.isInteger(frame) || !source.frames[frame]) {
    throw new EditError(`${location}: ${source.name} has no frame ${JSON.stringify(frame)}.`);
  }
  const { width, height } = source.frames[frame];
  if ((line.width ?? width) !== width || (line.height ?? height) !== height) {
    throw new EditError(`${location}: ${source.name} is ${width}x${height}, not ${line.width}x${line.height}.`);
  }
  const outside = line.faces.find(({ box }) => !intersectBoxes(box, [0, 0, width, height]));
  if (outside) throw new EditError(`${location}: box [${outside.box}] is outside the ${width}x${height} image.`);
}

/** Return the tracks of `lines`, with the thumbnails of matching initial tracks. The other initial tracks are deleted. */
function rebuildTracks(source, lines) {
  const thumbnails = new Map();
  const deletedTracks = [];
  for (const track of source.initialTracks) {
    const frame = track.thumbnail?.frame ?? getFirstFrame(track);
    const { box } = computeFace(track, frame);
    const match = lines[frame].faces.find(
      (face) => !thumbnails.has(face) && computeIou(face.box, box) >= SAME_FACE_IOU,
    );
    if (match) thumbnails.set(match, track.thumbnail);
    else deletedTracks.push(track);
  }
  const tracks = buildTracks(lines, thumbnails);
  return [
    ...tracks,
    ...deletedTracks.map((track, index) => ({ ...track, key: tracks.length + index, status: "delete" })),
  ];
}
