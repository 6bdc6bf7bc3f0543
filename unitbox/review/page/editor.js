// The editor's state and its undo history. Nothing here touches the DOM.
"use strict";

/**
 * Dispatches "edit" (with the edited sources as `detail`) when tracks change, and "change" when anything does.
 * @typedef {{source: Source, track: Track}} Item
 */
class Editor extends EventTarget {
  frame = 0;
  /** Increases whenever tracks change. */
  revision = 0;
  /** @type {Map<Source, Set<number>>} Track keys. Replaced, never modified. */
  selection = new Map();
  undoStack = [];
  redoStack = [];
  /** @type {Track | null} The result of a drag in progress, which is drawn but not yet in the history. */
  pendingTrack = null;
  options = { showsPreview: false, style: "blur", showsOnlyDoubtful: false, sortsByScore: false };

  /** @param {Source[]} sources at least one */
  constructor(sources) {
    super();
    this.sources = sources;
    this.source = sources[0];
  }

  get frameSize() {
    return this.source.frames[this.frame];
  }

  /** The current source's tracks, with `pendingTrack` applied. */
  get displayedTracks() {
    const { pendingTrack } = this;
    if (!pendingTrack) return this.source.tracks;
    return [...this.source.tracks.filter((track) => track.key !== pendingTrack.key), pendingTrack];
  }

  /** @returns {Item[]} */
  get selectedItems() {
    return [...this.selection].flatMap(([source, keys]) =>
      source.tracks.filter((track) => keys.has(track.key)).map((track) => ({ source, track })),
    );
  }

  /** The selected track, if there is exactly one and it is in the current source. */
  get activeTrack() {
    const keys = this.selection.get(this.source);
    if (this.selection.size !== 1 || keys?.size !== 1) return undefined;
    return this.source.tracks.find((track) => keys.has(track.key));
  }

  isSelected(source, track) {
    return this.selection.get(source)?.has(track.key) ?? false;
  }

  notify() {
    this.dispatchEvent(new Event("change"));
  }

  setOptions(options) {
    this.options = { ...this.options, ...options };
    this.notify();
  }

  setPendingTrack(track) {
    this.pendingTrack = track;
    this.notify();
  }

  /** Go to `frame` of `source`. Leaving a source clears the selection, so that no key edits an unseen face. */
  navigate(source, frame, selectedItems = source === this.source ? undefined : []) {
    if (source !== this.source) this.pendingTrack = null;
    this.source = source;
    this.frame = clamp(frame, 0, source.frames.length - 1);
    if (selectedItems) this.select(selectedItems);
    else this.notify();
  }

  /** @param {Item[]} items */
  select(items) {
    this.selection = createSelection(items);
    this.notify();
  }

  toggleSelection({ source, track }) {
    const others = this.selectedItems.filter((item) => item.track !== track);
    this.select(this.isSelected(source, track) ? others : [...others, { source, track }]);
  }

  /**
   * Replace the tracks of some sources as one undoable step.
   * @param {Map<Source, Track[]>} changes
   */
  commit(changes, selection = this.selection) {
    const previousTracks = new Map([...changes.keys()].map((source) => [source, source.tracks]));
    const { source, frame } = this;
    const step = {
      before: { tracks: previousTracks, selection: this.selection, source, frame },
      after: { tracks: changes, selection, source, frame },
    };
    this.undoStack.push(step);
    this.redoStack = [];
    this.#apply(step.after);
  }

  /** In the current source, replace `removedTracks` with `addedTracks`, and select the last of those. */
  replaceTracks(removedTracks, addedTracks) {
    const { source } = this;
    const removedKeys = new Set(removedTracks.map((track) => track.key));
    const tracks = [...source.tracks.filter((track) => !removedKeys.has(track.key)), ...addedTracks];
    tracks.sort((a, b) => a.key - b.key);
    this.commit(new Map([[source, tracks]]), createSelection([{ source, track: addedTracks.at(-1) }]));
  }

  /** Add `track` to the current source, replacing the track with its key. An unchanged track adds no undo step. */
  updateTrack(track) {
    if (this.source.tracks.includes(track)) this.setPendingTrack(null);
    else this.replaceTracks([track], [track]);
  }

  /** Set the status of the selected tracks. "hide" and "keep" also accept them. */
  setStatus(status) {
    const isAccepted = status !== "delete";
    const changes = new Map();
    for (const [source, keys] of this.selection) {
      const needsChange = (track) =>
        keys.has(track.key) && (track.status !== status || track.isAccepted !== isAccepted);
      if (!source.tracks.some(needsChange)) continue;
      changes.set(
        source,
        source.tracks.map((track) => (needsChange(track) ? { ...track, status, isAccepted } : track)),
      );
    }
    if (changes.size) this.commit(changes);
  }

  undo() {
    if (!this.undoStack.length) return;
    this.redoStack.push(this.undoStack.pop());
    this.#apply(this.redoStack.at(-1).before);
  }

  redo() {
    if (!this.redoStack.length) return;
    this.undoStack.push(this.redoStack.pop());
    this.#apply(this.undoStack.at(-1).after);
  }

  /** Adopt stored tracks. This clears the history, and dispatches no "edit". */
  restore(changes) {
    for (const [source, tracks] of changes) source.tracks = tracks;
    Object.assign(this, { undoStack: [], redoStack: [], revision: this.revision + 1 });
    this.select([]);
  }

  #apply({ tracks, selection, source, frame }) {
    for (const [editedSource, editedTracks] of tracks) editedSource.tracks = editedTracks;
    Object.assign(this, { selection, source, frame, pendingTrack: null, revision: this.revision + 1 });
    this.dispatchEvent(new CustomEvent("edit", { detail: [...tracks.keys()] }));
    this.notify();
  }
}

function createSelection(items) {
  const selection = new Map();
  for (const { source, track } of items) selection.set(source, (selection.get(source) ?? new Set()).add(track.key));
  return selection;
}
