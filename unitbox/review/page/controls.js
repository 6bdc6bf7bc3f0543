// Binds the actions to buttons and keys, and keeps the toolbars in step with the editor.
"use strict";

const KEY_SYMBOLS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };

/** Return the key combination of `event` as `Action.keys` spells it. Command counts as Ctrl. */
function getKeyCombination(event) {
  const key = event.key === " " ? "Space" : event.key.replace(/^[a-z]$/, (letter) => letter.toUpperCase());
  // Keyboard layouts differ in the modifiers that produce a symbol: "[" is AltGr+8 on a German one.
  const isSymbol = /^[^A-Z]$/.test(key);
  if (isSymbol && event.altKey) return key;
  const modifiers = [
    (event.ctrlKey || event.metaKey) && "Ctrl",
    event.altKey && "Alt",
    event.shiftKey && !isSymbol && "Shift",
  ];
  return [...modifiers.filter(Boolean), key].join("+");
}

function formatKeys(keys) {
  if (keys.length === 4 && keys[0].endsWith("ArrowLeft")) return [keys[0].replace("ArrowLeft", "Arrows")];
  return keys.map((key) => KEY_SYMBOLS[key] ?? key);
}

function runAction(action, keyIndex) {
  showMessage("");
  if (!action.isEnabled || action.isEnabled()) reportEditErrors(() => action.run(keyIndex));
}

class Controls {
  #editor;
  #player;
  #viewport;
  #storage;
  #actions;

  constructor({ editor, player, viewport, storage }, actionGroups) {
    this.#editor = editor;
    this.#player = player;
    this.#viewport = viewport;
    this.#storage = storage;
    this.#actions = Object.values(actionGroups).flat();
    this.#bindButtons();
    this.#bindKeys();
    this.#bindFields();
    for (const [heading, actions] of Object.entries(actionGroups)) {
      const rows = actions.map(({ keys, description }) =>
        createElement(
          "li",
          {},
          createElement("span", {}, description),
          ...formatKeys(keys).map((key) => createElement("kbd", {}, key)),
        ),
      );
      getElement("key-list").append(
        createElement("section", {}, createElement("h3", {}, heading), createElement("ul", {}, ...rows)),
      );
    }
  }

  render() {
    const { source, sources, frame, frameSize, options } = this.#editor;
    for (const { id, isEnabled, isPressed } of this.#actions) {
      const button = getElement(id);
      if (button && isEnabled) button.disabled = !isEnabled();
      if (button && isPressed) button.ariaPressed = isPressed();
    }
    setFieldValue("file-number", source.index + 1);
    getElement("file-count").textContent = `of ${sources.length}`;
    Object.assign(getElement("file-name"), { textContent: source.name, title: source.path });
    getElement("zoom-fit").textContent = `${Math.round(100 * this.#viewport.zoom)}%`;
    getElement("style").value = options.style;
    getElement("sequence-panel").hidden = source.frames.length === 1;
    getElement("play").textContent = this.#player.isPlaying ? "Pause" : "Play";
    Object.assign(getElement("position"), { max: source.frames.length - 1, value: frame });
    getElement("frame-label").textContent = `frame ${frame}${isTimed(source) ? `, ${formatTime(frameSize.time)}` : ""}`;
    this.#renderSelection();
    this.renderStorageStatus();
  }

  renderStorageStatus() {
    const { error, isWriting } = this.#storage;
    const status = getElement("storage-status");
    status.classList.toggle("error", Boolean(error));
    if (error) status.textContent = `This browser cannot store edits (${error.name}). Save before you close the page.`;
    else status.textContent = isWriting ? "Storing edits…" : "Edits are stored in this browser";
  }

  #renderSelection() {
    const { source, frame, selection, activeTrack, pendingTrack } = this.#editor;
    const count = [...selection.values()].reduce((sum, keys) => sum + keys.size, 0);
    getElement("selection-label").textContent = activeTrack
      ? getTrackName(activeTrack)
      : `${count || "Nothing"} selected`;
    const track = activeTrack && (pendingTrack ?? activeTrack);
    for (const [id, getFrame] of [
      ["first-frame", getFirstFrame],
      ["last-frame", getLastFrame],
    ]) {
      getElement(id).disabled = !track;
      setFieldValue(id, track ? getFrame(track) : "");
    }
    const coveredFrame = activeTrack && findCoveredFrame(activeTrack, source.tracks);
    let hint = "Click a box to select it, or drag over a missed face. Scroll to zoom, and right-drag to pan.";
    if (coveredFrame !== undefined) {
      const position = source.frames.length > 1 ? `, first in frame ${coveredFrame}` : "";
      hint = `A hidden face's box overlaps this one${position}. The copy covers the overlap; Preview shows it.`;
    } else if (activeTrack && !coversFrame(activeTrack, frame)) {
      hint = "The track has no box in this frame. Drag the dotted box, or press [ or ], to extend the track.";
    } else if (activeTrack && isDoubtful(activeTrack)) {
      hint = "This face scored below the threshold. It is hidden, and becomes a label only if you press Hide or Keep.";
    } else if (activeTrack && source.frames.length > 1) {
      hint = "Moving or resizing the box sets a key frame. Go to another frame to extend the track.";
    }
    Object.assign(getElement("hint"), {
      textContent: hint,
      title: hint,
      className: coveredFrame === undefined ? "" : "warning",
    });
  }

  #bindButtons() {
    for (const action of this.#actions) {
      const button = getElement(action.id);
      if (!button) continue;
      button.title = `${action.description} (${formatKeys(action.keys)[0]})`;
      if (!/\w/.test(button.textContent)) button.ariaLabel = action.description;
      button.onclick = () => runAction(action, 0);
    }
    getElement("message-close").onclick = () => showMessage("");
  }

  #bindKeys() {
    document.addEventListener("keydown", (event) => {
      const combination = getKeyCombination(event);
      const action = this.#actions.find(({ keys }) => keys.includes(combination));
      const isTyping =
        event.target.matches("input[type=number]") && !["Space", "Ctrl+S", "Ctrl+O"].includes(combination);
      if (!action || isTyping || document.querySelector("dialog[open]")) return;
      event.preventDefault();
      // A focused button would be activated when Space is released, and a field commits its text on blur.
      document.activeElement.blur();
      runAction(action, action.keys.indexOf(combination));
    });
  }

  #bindFields() {
    const editor = this.#editor;
    const setRange = (getRange) => (frame) => {
      const track = editor.activeTrack;
      const range = getRange(
        clamp(frame, 0, editor.source.frames.length - 1),
        getFirstFrame(track),
        getLastFrame(track),
      );
      editor.updateTrack(setFrameRange(track, ...range));
    };
    bindNumberField("file-number", (number) =>
      editor.navigate(editor.sources[clamp(number, 1, editor.sources.length) - 1], 0),
    );
    bindNumberField(
      "first-frame",
      setRange((frame, _, last) => [frame, Math.max(frame, last)]),
    );
    bindNumberField(
      "last-frame",
      setRange((frame, first) => [Math.min(frame, first), frame]),
    );
    getElement("position").oninput = ({ target }) => editor.navigate(editor.source, target.valueAsNumber);
    getElement("style").onchange = ({ target }) => editor.setOptions({ style: target.value, showsPreview: true });
    // A field must commit its text before a click changes the selection that the text applies to.
    window.addEventListener(
      "pointerdown",
      ({ target }) => {
        if (target !== document.activeElement && document.activeElement.matches("input")) document.activeElement.blur();
      },
      { capture: true },
    );
  }
}

/** Show `value` in a number field. An unchanged value leaves any text that is being typed. */
function setFieldValue(id, value) {
  const field = getElement(id);
  if (field.dataset.value !== String(value)) field.value = field.dataset.value = value;
}

/** Call `onChange` with each whole number entered. The field then shows the editor's value, which may differ. */
function bindNumberField(id, onChange) {
  const field = getElement(id);
  field.onchange = () => {
    if (Number.isFinite(field.valueAsNumber) && field.value !== field.dataset.value)
      onChange(Math.round(field.valueAsNumber));
    field.value = field.dataset.value;
  };
  field.onkeydown = ({ key }) => {
    if (key === "Escape") field.value = field.dataset.value;
    if (key === "Enter" || key === "Escape") field.blur();
  };
}
