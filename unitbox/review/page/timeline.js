// The timeline: a bar for each track of the current source, with its key frames.
"use strict";

const RULER_HEIGHT = 22;
const LANE_HEIGHT = 20;
const TIMELINE_PADDING = 12;
const HIT_RADIUS = 6;
const MIN_VISIBLE_FRAMES = 10;
const INITIAL_VISIBLE_FRAMES = 3000;
const MIN_TICK_SPACING = 70;
const TICK_STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];

/** Assign each track to the first lane that is free at its first frame. @returns {Track[][]} */
const assignLanes = memoise((tracks) => {
  const lanes = [];
  for (const track of tracks.toSorted((a, b) => getFirstFrame(a) - getFirstFrame(b))) {
    const lane = lanes.find((candidate) => getLastFrame(candidate.at(-1)) < getFirstFrame(track));
    if (lane) lane.push(track);
    else lanes.push([track]);
  }
  return lanes;
});

class Timeline {
  #editor;
  #canvas = getElement("timeline-canvas");
  #scroller = getElement("timeline");
  #startFrame = 0;
  #visibleFrameCount = 1;
  #previous = {};

  constructor(editor) {
    this.#editor = editor;
    listenForGestures(this.#canvas, (position, event) => this.#beginGesture(position, event));
    this.#scroller.addEventListener("scroll", () => this.render());
    this.#canvas.addEventListener(
      "wheel",
      (event) => {
        const horizontalDelta = event.deltaX || (event.shiftKey ? event.deltaY : 0);
        if (event.ctrlKey || event.metaKey) {
          this.zoomBy(1.004 ** -event.deltaY, this.#toFrame(getPointerPosition(this.#canvas, event)[0]));
        } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
          this.#startFrame += horizontalDelta / this.#frameWidth;
          this.render();
        } else return;
        event.preventDefault();
      },
      { passive: false },
    );
  }

  zoomBy(factor, frame = this.#editor.frame) {
    const frameCount = this.#editor.source.frames.length;
    const count = Math.min(frameCount, Math.max(MIN_VISIBLE_FRAMES, this.#visibleFrameCount / factor));
    this.#startFrame = frame - ((frame - this.#startFrame) * count) / this.#visibleFrameCount;
    this.#visibleFrameCount = count;
    this.render();
  }

  render() {
    const { source, frame, pendingTrack } = this.#editor;
    if (source.frames.length === 1) return;
    const lanes = assignLanes(source.tracks);
    getElement("timeline-content").style.height = `${RULER_HEIGHT + lanes.length * LANE_HEIGHT + 4}px`;
    this.#followEditor(lanes);
    const context = resetCanvas(this.#canvas);
    context.font = "11px system-ui, sans-serif";
    const [firstFrame, lastFrame] = [this.#toFrame(0), this.#toFrame(this.#canvas.clientWidth)];
    const { scrollTop, clientHeight } = this.#scroller;
    lanes.forEach((lane, index) => {
      const y = RULER_HEIGHT + (index + 0.5) * LANE_HEIGHT - scrollTop;
      if (y < 0 || y > clientHeight + LANE_HEIGHT) return;
      for (const track of lane) {
        if (getLastFrame(track) < firstFrame || getFirstFrame(track) > lastFrame) continue;
        this.#drawTrack(context, track.key === pendingTrack?.key ? pendingTrack : track, y);
      }
    });
    this.#drawRuler(context, firstFrame, lastFrame);
    context.fillStyle = "#175cd3";
    context.fillRect(this.#toX(frame + 0.5) - 1, 0, 2, clientHeight);
  }

  get #frameWidth() {
    return (this.#canvas.clientWidth - 2 * TIMELINE_PADDING) / this.#visibleFrameCount;
  }

  #toX(frame) {
    return TIMELINE_PADDING + (frame - this.#startFrame) * this.#frameWidth;
  }

  #toFrame(x) {
    const frame = Math.floor(this.#startFrame + (x - TIMELINE_PADDING) / this.#frameWidth);
    return clamp(frame, 0, this.#editor.source.frames.length - 1);
  }

  /** Scroll to the current frame and to the selected track, when either has changed. */
  #followEditor(lanes) {
    const { source, frame, activeTrack } = this.#editor;
    const previous = this.#previous;
    if (source !== previous.source) this.#visibleFrameCount = Math.min(source.frames.length, INITIAL_VISIBLE_FRAMES);
    const hasMoved = source !== previous.source || frame !== previous.frame;
    if (hasMoved && (frame < this.#startFrame || frame + 1 > this.#startFrame + this.#visibleFrameCount)) {
      this.#startFrame = frame - this.#visibleFrameCount / 4;
    }
    this.#startFrame = clamp(this.#startFrame, 0, source.frames.length - this.#visibleFrameCount);
    if (activeTrack && activeTrack !== previous.activeTrack) {
      const top = lanes.findIndex((lane) => lane.includes(activeTrack)) * LANE_HEIGHT;
      const { scrollTop, clientHeight } = this.#scroller;
      this.#scroller.scrollTop = clamp(scrollTop, top + RULER_HEIGHT + LANE_HEIGHT - clientHeight, top);
    }
    this.#previous = { source, frame, activeTrack };
  }

  #drawTrack(context, track, y) {
    const isSelected = this.#editor.isSelected(this.#editor.source, track);
    const colour = getTrackColour(track);
    const [left, right] = [this.#toX(getFirstFrame(track)), this.#toX(getLastFrame(track) + 1)];
    context.fillStyle = isSelected ? colour : `${colour}80`;
    if (track.spans.length > 1) context.fillRect(left, y - 0.5, right - left, 1);
    for (const [first, last] of track.spans) {
      const box = [this.#toX(first), y - 7, Math.max(this.#toX(first) + 2, this.#toX(last + 1) - 1), y + 7];
      context.fillRect(...toRectangle(box));
      if (isSelected) strokeBox(context, box, "#101828", 1.5, []);
    }
    const labelX = Math.max(left, 0) + 14;
    context.fillStyle = "#101828";
    const hasRoom =
      right - labelX > 30 && track.keyFrames.every(({ frame }) => Math.abs(this.#toX(frame) - labelX - 12) > 16);
    if (track.id && hasRoom) context.fillText(track.id, labelX, y + 4);
    Object.assign(context, { fillStyle: "#fff", strokeStyle: "#101828", lineWidth: 1.2 });
    for (const { frame } of track.keyFrames) {
      const x = this.#toX(frame + 0.5);
      const diamond = new Path2D(`M ${x} ${y - 5} l 5 5 l -5 5 l -5 -5 z`);
      context.fill(diamond);
      context.stroke(diamond);
    }
  }

  /** Ticks are in seconds, or in frames for a source without timestamps. */
  #drawRuler(context, firstFrame, lastFrame) {
    const { source } = this.#editor;
    const getValue = (frame) => source.frames[frame].time ?? frame;
    const minStep = ((getValue(lastFrame) - getValue(firstFrame)) * MIN_TICK_SPACING) / this.#canvas.clientWidth;
    const step = TICK_STEPS.find((candidate) => candidate >= minStep) ?? Math.ceil(minStep);
    context.fillStyle = "#f2f4f7";
    context.fillRect(0, 0, this.#canvas.clientWidth, RULER_HEIGHT - 2);
    context.fillStyle = "#667085";
    for (let value = Math.ceil(getValue(firstFrame) / step) * step; value <= getValue(lastFrame); value += step) {
      const x = this.#toX(findLowerBound(source.frames.length, getValue, value));
      context.fillRect(x, 4, 1, RULER_HEIGHT - 6);
      context.fillText(isTimed(source) ? formatTime(value, 0) : value, x + 4, 14);
    }
  }

  #beginGesture([x, y], event) {
    const editor = this.#editor;
    const { source } = editor;
    const scrub = ([pointerX]) => editor.navigate(source, this.#toFrame(pointerX));
    const laneIndex = y < RULER_HEIGHT ? -1 : Math.floor((y - RULER_HEIGHT + this.#scroller.scrollTop) / LANE_HEIGHT);
    const getDistance = (track) =>
      Math.max(this.#toX(getFirstFrame(track)) - x, x - this.#toX(getLastFrame(track) + 1));
    const [track] = (assignLanes(source.tracks)[laneIndex] ?? []).toSorted((a, b) => getDistance(a) - getDistance(b));
    if (!track || getDistance(track) > HIT_RADIUS) return { onClick: () => scrub([x]), onDrag: scrub };

    const getKeyDistance = ({ frame }) => Math.abs(this.#toX(frame + 0.5) - x);
    const [keyFrame] = track.keyFrames
      .filter((candidate) => getKeyDistance(candidate) <= HIT_RADIUS)
      .sort((a, b) => getKeyDistance(a) - getKeyDistance(b));
    const onClick = () => {
      if (hasSelectionModifier(event)) return editor.toggleSelection({ source, track });
      const frame = keyFrame?.frame ?? clamp(this.#toFrame(x), getFirstFrame(track), getLastFrame(track));
      editor.navigate(source, frame, [{ source, track }]);
    };
    const editTrack = this.#createTrackEditor(track, keyFrame, x);
    if (!editTrack) return { onClick, onDrag: scrub };
    return {
      onClick,
      onDrag: (position) => {
        editor.pendingTrack = editTrack(this.#toFrame(position[0]));
        scrub(position);
      },
      onDrop: () => editor.updateTrack(editor.pendingTrack),
      onCancel: () => editor.setPendingTrack(null),
    };
  }

  /** Return a function from a frame to `track` with the dragged key frame or end there, or undefined to scrub. */
  #createTrackEditor(track, keyFrame, x) {
    const [first, last] = [getFirstFrame(track), getLastFrame(track)];
    if (keyFrame) return (frame) => (hasKeyFrame(track, frame) ? track : moveKeyFrame(track, keyFrame.frame, frame));
    if (track !== this.#editor.activeTrack) return undefined;
    if (Math.abs(x - this.#toX(last + 1)) <= HIT_RADIUS)
      return (frame) => setFrameRange(track, first, Math.max(first, frame));
    if (Math.abs(x - this.#toX(first)) <= HIT_RADIUS)
      return (frame) => setFrameRange(track, Math.min(frame, last), last);
    return undefined;
  }
}
