// The list of files and faces. Only the visible rows are in the DOM.
"use strict";

const ROW_HEIGHT = 52;
const STATUS_LABELS = { hide: "Hidden", keep: "Visible", delete: "Deleted" };

class FaceList {
  /** @type {{source: Source, track?: Track}[]} A row without a track is a file's heading. */
  #rows = [];
  #editor;
  #viewport;
  #scroller = getElement("list");
  #previous = {};
  /** The row from which the arrow keys and a shift-click continue. */
  #cursor = null;

  constructor(editor, viewport) {
    this.#editor = editor;
    this.#viewport = viewport;
    this.#scroller.addEventListener("scroll", () => this.#renderRows());
    new ResizeObserver(() => this.#renderRows()).observe(this.#scroller);
  }

  /** @returns {Item[]} */
  get items() {
    return this.#rows.filter((row) => row.track);
  }

  /** Select the next (1) or previous (-1) face. */
  selectAdjacent(direction) {
    const { source, activeTrack } = this.#editor;
    let index = this.#findRow(source, activeTrack);
    if (index < 0) index = this.#findSourceRow(source) - (direction > 0 ? 1 : 0);
    do index += direction;
    while (this.#rows[index] && !this.#rows[index].track);
    if (this.#rows[index]) this.#showRow(this.#rows[index], [this.#rows[index]]);
  }

  render() {
    const { source, revision, selection, options, activeTrack } = this.#editor;
    const previous = this.#previous;
    const current = { source, revision, selection, options };
    if (Object.keys(current).every((name) => current[name] === previous[name])) return;
    this.#previous = current;
    if (revision !== previous.revision || options !== previous.options) this.#buildRows();
    const activeIndex = selection === previous.selection ? -1 : this.#findRow(source, activeTrack);
    if (activeIndex >= 0) {
      this.#cursor = this.#rows[activeIndex];
      const top = activeIndex * ROW_HEIGHT;
      this.#scroller.scrollTop = clamp(this.#scroller.scrollTop, top + ROW_HEIGHT - this.#scroller.clientHeight, top);
    } else if (options.sortsByScore !== previous.options?.sortsByScore && options.sortsByScore) {
      this.#scroller.scrollTop = 0;
    } else if (
      !options.sortsByScore &&
      !selection.size &&
      (source !== previous.source || options !== previous.options)
    ) {
      this.#scroller.scrollTop = this.#findSourceRow(source) * ROW_HEIGHT;
    }
    this.#renderRows();
  }

  #buildRows() {
    const { sources, options } = this.#editor;
    const rows = [];
    const counts = { hide: 0, keep: 0, delete: 0, doubtful: 0 };
    for (const source of sources) {
      for (const track of source.tracks) {
        counts[track.status] += 1;
        counts.doubtful += isDoubtful(track);
      }
      // An accepted face stays listed, so that the rows do not shift under the pointer.
      const tracks = options.showsOnlyDoubtful ? source.tracks.filter(isBelowThreshold) : source.tracks;
      if (!options.sortsByScore && (tracks.length || !options.showsOnlyDoubtful)) rows.push({ source });
      for (const track of tracks) rows.push({ source, track, score: summariseTrack(track).score ?? 1 });
    }
    this.#rows = options.sortsByScore ? rows.sort((a, b) => a.score - b.score) : rows;
    getElement("list-content").style.height = `${rows.length * ROW_HEIGHT}px`;
    getElement("list-empty").hidden = rows.length > 0;
    getElement("summary").textContent = `${counts.hide} hidden, ${counts.keep} visible, ${counts.delete} deleted`;
    getElement("filter").textContent = `Doubtful (${counts.doubtful})`;
  }

  #findRow(source, track) {
    return track ? this.#rows.findIndex((row) => row.source === source && row.track?.key === track.key) : -1;
  }

  /** Return the first row of `source`, or of the next source that the filter leaves. */
  #findSourceRow(source) {
    if (this.#editor.options.sortsByScore) return 0;
    return findLowerBound(this.#rows.length, (index) => this.#rows[index].source.index, source.index);
  }

  #showRow({ source, track }, selectedItems) {
    const frame = track ? summariseTrack(track).bestFrame : 0;
    this.#editor.navigate(source, frame, selectedItems);
    if (track) this.#viewport.revealBox(computeFace(track, frame).box);
  }

  #handleClick(index, event) {
    const row = this.#rows[index];
    const cursorIndex = this.#findRow(this.#cursor?.source, this.#cursor?.track);
    if (!row.track) this.#showRow(row, []);
    else if (event.shiftKey && cursorIndex >= 0) {
      const range = this.#rows.slice(Math.min(index, cursorIndex), Math.max(index, cursorIndex) + 1);
      this.#showRow(
        row,
        range.filter(({ track }) => track),
      );
    } else if (hasSelectionModifier(event)) this.#editor.toggleSelection(row);
    else this.#showRow(row, [row]);
  }

  #renderRows() {
    const { scrollTop, clientHeight } = this.#scroller;
    const firstIndex = Math.floor(scrollTop / ROW_HEIGHT);
    const rows = this.#rows.slice(firstIndex, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT));
    getElement("list-content").replaceChildren(
      ...rows.map((row, offset) => {
        const element = row.track ? this.#createFaceRow(row) : this.#createFileRow(row);
        element.style.cssText = `top: ${(firstIndex + offset) * ROW_HEIGHT}px; height: ${ROW_HEIGHT}px`;
        element.onclick = (event) => this.#handleClick(firstIndex + offset, event);
        return element;
      }),
    );
  }

  #createFileRow({ source }) {
    const count = source.tracks.filter(({ status }) => status !== "delete").length;
    const className = `file-row${source === this.#editor.source ? " current" : ""}`;
    const details = formatCount(count, isTimed(source) ? "track" : "face");
    return createElement("li", { className, role: "option", title: source.path }, createRowText(source.name, details));
  }

  #createFaceRow({ source, track }) {
    const { score } = summariseTrack(track);
    const details = [score === undefined ? "drawn" : `score ${score.toFixed(2)}`];
    if (source.frames.length > 1) details.push(`frames ${getFirstFrame(track)}–${getLastFrame(track)}`);
    if (this.#editor.options.sortsByScore) details.push(source.name);
    // After a split, the thumbnail may show the other part's face.
    const thumbnail =
      track.thumbnail && coversFrame(track, track.thumbnail.frame)
        ? createElement("img", { className: "thumbnail", src: track.thumbnail.url, alt: "", draggable: false })
        : createElement("span", { className: "thumbnail" });
    let [badgeClass, label] = [track.status, STATUS_LABELS[track.status]];
    if (isDoubtful(track) && track.status === "hide") [badgeClass, label] = ["doubtful", "Doubtful"];
    if (findCoveredFrame(track, source.tracks) !== undefined) [badgeClass, label] = ["doubtful", "Partly covered"];
    return createElement(
      "li",
      { className: "face-row", role: "option", ariaSelected: this.#editor.isSelected(source, track) },
      thumbnail,
      createRowText(getTrackName(track), details.join(", ")),
      createElement("span", { className: `badge ${badgeClass}` }, label),
    );
  }
}

function createRowText(title, details) {
  return createElement("div", {}, createElement("strong", {}, title), createElement("small", {}, details));
}
