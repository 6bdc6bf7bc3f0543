// Start-up. data.js, which Python writes, defines REVIEW_DATA.
"use strict";

function showFailures(failures) {
  getElement("failures").hidden = !failures.length;
  getElement("failure-count").textContent = `${formatCount(failures.length, "file")} could not be reviewed`;
  for (const { source, reason } of failures) {
    getElement("failure-list").append(createElement("li", {}, createElement("strong", {}, source), `: ${reason}`));
  }
}

async function restoreEdits(storage) {
  const { restoredCount, outdatedCount } = await storage.load();
  const messages = [
    restoredCount && `Restored your edits to ${formatCount(restoredCount, "file")}.`,
    outdatedCount &&
      `Stored edits to ${formatCount(outdatedCount, "file")} were made on other detections, and were not applied. Open their saved file to apply them.`,
  ].filter(Boolean);
  if (messages.length) showMessage(messages.join(" "));
}

async function startEditor({ sources: entries, maskParameters, style, threshold, sourceArguments }) {
  const collator = new Intl.Collator("en", { numeric: true });
  const sources = entries
    .sort((a, b) => collator.compare(a.name, b.name))
    .map((entry, index) => parseSource({ ...entry, index }));
  const editor = new Editor(sources);
  editor.setOptions({ style });
  const storage = new EditStorage(editor);
  await restoreEdits(storage);

  getElement("style").append(...Object.keys(maskParameters.styles).map((name) => new Option(name)));
  for (const id of ["workspace", "file-actions"]) getElement(id).hidden = false;
  const player = new Player(editor, getElement("video"));
  const viewport = new Viewport(getElement("stage"), editor, player);
  const stage = new Stage(editor, player, viewport, maskParameters);
  const timeline = new Timeline(editor);
  const faceList = new FaceList(editor, viewport);
  const saveDialog = new SaveDialog(editor, sourceArguments);
  const components = { editor, storage, player, viewport, timeline, faceList, saveDialog };
  const controls = new Controls(components, createActions(components));
  listenForStageInput(editor, player, viewport);
  listenForOpenedFiles(editor, threshold);

  const render = () => [controls, stage, timeline, faceList].forEach((view) => view.render());
  for (const target of [editor, player, viewport]) target.addEventListener("change", render);
  storage.addEventListener("change", () => controls.renderStorageStatus());
  new ResizeObserver(render).observe(getElement("stage"));
  render();
  // Another tab may have stored edits, which this tab's next edit would overwrite.
  window.addEventListener("focus", () => restoreEdits(storage));
  window.addEventListener("beforeunload", (event) => {
    if (storage.isWriting || (storage.error && editor.undoStack.length)) event.preventDefault();
  });
  return components;
}

/** The page's components, for tests and benchmarks. */
let application = null;

async function startPage() {
  const data = globalThis.REVIEW_DATA;
  if (data) showFailures(data.failures);
  if (data?.sources.length) {
    application = await startEditor(data);
    delete globalThis.REVIEW_DATA; // Frees the JSON text.
  } else {
    getElement("failures").open = true;
    getElement("empty").hidden = false;
  }
  getElement("loading").hidden = true;
  document.body.dataset.ready = "";
}

startPage();
