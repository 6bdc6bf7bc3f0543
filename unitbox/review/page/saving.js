// The Save and Open commands.
"use strict";

class SaveDialog {
  #editor;
  #sourceArguments;

  /** @param {string} sourceArguments the end of the command, which Python has quoted for the shell */
  constructor(editor, sourceArguments) {
    this.#editor = editor;
    this.#sourceArguments = sourceArguments;
    for (const button of document.querySelectorAll("[data-copy]")) {
      button.onclick = async () => {
        const code = getElement(button.dataset.copy);
        getSelection().selectAllChildren(code);
        await navigator.clipboard.writeText(code.textContent);
        button.textContent = "Copied";
      };
    }
  }

  /**
   * Download the faces, and show the commands that read them. The dialog is modal, and each file has its own name, so a
   * command never names a file that lacks an edit. If the user cancels the download, the command finds no file.
   */
  save() {
    const { sources, options } = this.#editor;
    const fileName = createSaveName();
    const url = URL.createObjectURL(new Blob(serialiseFaces(sources), { type: "application/octet-stream" }));
    createElement("a", { href: url, download: fileName }).click();
    const formatCommand = (output) => `unitbox detect --faces ${fileName} ${output} ${this.#sourceArguments}`.trim();
    getElement("saved-name").textContent = fileName;
    getElement("blur-command").textContent = formatCommand(`--blur anonymised --style ${options.style}`);
    getElement("labels-command").textContent = formatCommand("--labels labelled");
    for (const button of document.querySelectorAll("[data-copy]")) button.textContent = "Copy";
    getElement("save-notes").replaceChildren(...this.#getNotes().map((note) => createElement("li", {}, note)));
    getElement("save-dialog").showModal();
  }

  #getNotes() {
    const countTracks = (predicate) =>
      this.#editor.sources.reduce(
        (sum, { tracks }) => sum + tracks.filter((track) => predicate(track, tracks)).length,
        0,
      );
    const keptCount = countTracks((track) => track.status === "keep");
    const coveredCount = countTracks((track, tracks) => findCoveredFrame(track, tracks) !== undefined);
    const doubtfulCount = countTracks(isDoubtful);
    return [
      keptCount && `${formatCount(keptCount, "face")} will stay visible.`,
      coveredCount &&
        `${formatCount(coveredCount, "visible face")} will be partly covered by a hidden neighbour's box.`,
      doubtfulCount && `${formatCount(doubtfulCount, "doubtful face")} will be hidden, but not labelled.`,
    ].filter(Boolean);
  }
}

function listenForOpenedFiles(editor, threshold) {
  getElement("open-input").onchange = async ({ target }) => {
    if (target.files.length) await reportEditErrors(() => openSavedFaces(editor, target.files[0], threshold));
    target.value = ""; // Otherwise, choosing the same file again dispatches no event.
  };
}

/** Replace the tracks of each source that `file` lists, as one undoable step. */
async function openSavedFaces(editor, file, threshold) {
  const { changes, unknownSourceCount } = parseSavedFaces(await file.text(), file.name, editor.sources, threshold);
  editor.commit(changes, new Map());
  const ignored = unknownSourceCount ? ` Ignored ${formatCount(unknownSourceCount, "file")} outside this review.` : "";
  const coverage = `${changes.size} of ${formatCount(editor.sources.length, "file")}`;
  showMessage(`Opened ${file.name} for ${coverage}. Detections that it lacks are marked as deleted.${ignored}`);
}
