// Stores each edit in IndexedDB as it is made. A record holds the tracks of one source.
"use strict";

const STORE_NAME = "tracks";
const WRITE_TOKEN_KEY = "last write";
const WRITE_BATCH_SIZE = 100; // Serialising more sources in one task would delay the next input event.

function waitForRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Dispatches "change" when `isWriting` or `error` changes. */
class EditStorage extends EventTarget {
  isWriting = false;
  error = null;
  #database;
  #editor;
  #keys = new Map();
  #pendingSources = new Set();
  /** The write token of the record that each source's tracks match. */
  #versions = new Map();
  #writeToken;

  constructor(editor) {
    super();
    this.#editor = editor;
    // Edits refer to particular detections, and identical files have separate edits.
    const counts = new Map();
    for (const source of editor.sources) {
      const prefix = `${source.fingerprint}/${source.digest}`;
      counts.set(prefix, (counts.get(prefix) ?? 0) + 1);
      this.#keys.set(source, `${prefix}/${counts.get(prefix)}`);
    }
    editor.addEventListener("edit", ({ detail: sources }) => {
      for (const source of sources) this.#pendingSources.add(source);
      this.#writePendingSources();
    });
  }

  /**
   * Load the stored edits into the editor, if another tab or an earlier visit has written since the last call.
   * @returns the numbers of sources with restored edits, and with edits only for other detections
   */
  async load() {
    const counts = { restoredCount: 0, outdatedCount: 0 };
    try {
      this.#database ??= await this.#openDatabase();
      if (this.isWriting || this.#pendingSources.size) return counts;
      const { revision, sources } = this.#editor;
      const store = this.#database.transaction(STORE_NAME).objectStore(STORE_NAME);
      const writeToken = await waitForRequest(store.get(WRITE_TOKEN_KEY));
      if (writeToken === this.#writeToken) return counts;
      const storedKeys = new Set(await waitForRequest(store.getAllKeys()));
      const getPrefixes = (length) => new Set([...storedKeys].map((key) => key.split("/", length).join("/")));
      const [fingerprints, digests] = [getPrefixes(1), getPrefixes(2)];
      const editedSources = sources.filter((source) => storedKeys.has(this.#keys.get(source)));
      const records = await Promise.all(
        editedSources.map((source) => waitForRequest(store.get(this.#keys.get(source)))),
      );
      if (revision !== this.#editor.revision) return counts;
      const changes = new Map();
      editedSources.forEach((source, index) => {
        const { version, tracks } = records[index];
        if (version !== this.#versions.get(source))
          changes.set(
            source,
            tracks.map((track) => decodeTrack(source, track)),
          );
        this.#versions.set(source, version);
      });
      if (changes.size) this.#editor.restore(changes);
      counts.restoredCount = changes.size;
      if (this.#writeToken === undefined) {
        const isOutdated = ({ fingerprint, digest }) =>
          fingerprints.has(fingerprint) && !digests.has(`${fingerprint}/${digest}`);
        counts.outdatedCount = sources.filter(isOutdated).length;
      }
      this.#writeToken = writeToken;
    } catch (error) {
      this.#setState(false, error);
    }
    return counts;
  }

  #openDatabase() {
    const request = indexedDB.open("unitbox-review", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
    return waitForRequest(request);
  }

  async #writePendingSources() {
    if (this.isWriting || !this.#database) return;
    this.#setState(true, null);
    let batch = [];
    try {
      while (this.#pendingSources.size) {
        batch = [...this.#pendingSources].slice(0, WRITE_BATCH_SIZE);
        for (const source of batch) this.#pendingSources.delete(source);
        await this.#writeSources(batch);
      }
      this.#setState(false, null);
    } catch (error) {
      for (const source of batch) this.#pendingSources.add(source);
      this.#setState(false, error);
    }
  }

  #writeSources(sources) {
    const transaction = this.#database.transaction(STORE_NAME, "readwrite");
    const store = transaction.objectStore(STORE_NAME);
    const version = (this.#writeToken = Math.random());
    for (const source of sources) {
      this.#versions.set(source, version);
      const tracks = source.tracks.map((track) => encodeTrack(source, track));
      if (source.tracks === source.initialTracks) store.delete(this.#keys.get(source));
      else store.put({ version, tracks }, this.#keys.get(source));
    }
    store.put(version, WRITE_TOKEN_KEY);
    transaction.commit();
    return new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  }

  #setState(isWriting, error) {
    Object.assign(this, { isWriting, error });
    this.dispatchEvent(new Event("change"));
  }
}

/** An unedited track is stored as its key, which is its index in `initialTracks`. */
const encodeTrack = (source, track) => (source.initialTracks[track.key] === track ? track.key : track);
const decodeTrack = (source, stored) => (typeof stored === "number" ? source.initialTracks[stored] : stored);
