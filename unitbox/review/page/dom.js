// Helpers that the views share.
"use strict";

const COLOURS = { hide: "#f0524f", keep: "#2fbf71", delete: "#98a2b3", doubtful: "#f5a524" };
const DRAG_THRESHOLD = 8; // In CSS pixels. A shorter pointer movement is a click.

const getElement = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const getTrackColour = (track) => COLOURS[isDoubtful(track) && track.status === "hide" ? "doubtful" : track.status];
const hasSelectionModifier = (event) => event.shiftKey || event.ctrlKey || event.metaKey;

/** Strings among `children` become text nodes, so that file names are never parsed as HTML. */
function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function formatTime(seconds, decimals = 2) {
  const rounded = Number(seconds.toFixed(decimals));
  return `${Math.floor(rounded / 60)}:${(rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0")}`;
}

function showMessage(text, isError = false) {
  getElement("message").hidden = !text;
  getElement("message").classList.toggle("error", isError);
  getElement("message-text").textContent = text;
}

/** Call `edit`, and show the message of any `EditError`. */
async function reportEditErrors(edit) {
  try {
    await edit();
  } catch (error) {
    if (!(error instanceof EditError)) throw error;
    showMessage(error.message, true);
  }
}

/** Clear `canvas`, match its resolution to its displayed size, and return a context in CSS pixels. */
function resetCanvas(canvas) {
  const width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
  const height = Math.max(1, Math.round(canvas.clientHeight * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

function getPointerPosition(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/**
 * Turn pointer events on `element` into clicks and drags. `beginGesture(position, event)` returns the handlers of one
 * gesture: `onClick()`, `onDrag(position)`, `onDrop()` and `onCancel()`. Any key but a modifier cancels a gesture.
 */
function listenForGestures(element, beginGesture) {
  element.addEventListener("pointerdown", (downEvent) => {
    if (!downEvent.isPrimary) return;
    const start = getPointerPosition(element, downEvent);
    const handlers = beginGesture(start, downEvent);
    const controller = new AbortController();
    const { signal } = controller;
    let isDragging = false;
    const endGesture = (handler) => {
      controller.abort();
      reportEditErrors(() => handler?.());
    };
    element.setPointerCapture(downEvent.pointerId);
    element.addEventListener(
      "pointermove",
      (event) => {
        const position = getPointerPosition(element, event);
        isDragging ||= Math.hypot(position[0] - start[0], position[1] - start[1]) >= DRAG_THRESHOLD;
        if (isDragging) handlers.onDrag?.(position);
      },
      { signal },
    );
    element.addEventListener("pointerup", () => endGesture(isDragging ? handlers.onDrop : handlers.onClick), {
      signal,
    });
    element.addEventListener("pointercancel", () => endGesture(handlers.onCancel), { signal });
    window.addEventListener(
      "keydown",
      ({ key }) => {
        if (!["Shift", "Control", "Alt", "Meta"].includes(key)) endGesture(handlers.onCancel);
      },
      { signal, capture: true },
    );
  });
}
