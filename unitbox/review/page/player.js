// Keeps a photo or video element on the editor's current frame, and advances that frame during playback.
"use strict";

/** Dispatches "change" when the frame has loaded or failed, and when playback starts or stops. */
class Player extends EventTarget {
  hasFailed = false;
  #editor;
  #video;
  #image = new Image();
  #nextImage = new Image();
  #source = null;
  #frame = 0;
  #hasSeeked = false;

  constructor(editor, video) {
    super();
    this.#editor = editor;
    this.#video = video;
    const notify = () => this.#notify();
    video.onseeked = () => {
      this.#hasSeeked = true;
      notify();
    };
    // Media keys play and pause the element without calling this class.
    for (const type of ["play", "pause"]) video.addEventListener(type, notify);
    video.onplay = () => this.#followVideo();
    this.#image.onload = notify;
    this.#image.onerror = video.onerror = () => {
      this.hasFailed = true;
      notify();
    };
    video.onloadeddata = () => this.#seek();
    video.onended = () => this.#source.isVideo && editor.navigate(this.#source, Infinity);
    editor.addEventListener("change", () => this.#followEditor());
    this.#followEditor();
  }

  get isPlaying() {
    return !this.#video.paused;
  }

  get isMuted() {
    return this.#video.muted;
  }

  /** Whether `drawFrame` would draw the editor's current frame. */
  get isReady() {
    if (!this.#source.isVideo) return this.#image.complete && this.#image.naturalWidth > 0;
    return this.#hasSeeked && !this.#video.seeking;
  }

  /** The displayed width of a source pixel divided by its height. */
  get pixelAspectRatio() {
    const { videoWidth, videoHeight } = this.#video;
    const { width, height } = this.#source.frames[0];
    return this.#source.isVideo && videoWidth ? videoWidth / videoHeight / (width / height) : 1;
  }

  /** Draw the current frame on `context`, in the source's pixel coordinates. */
  drawFrame(context) {
    const { width, height } = this.#editor.frameSize;
    if (!this.#source.isVideo) return context.drawImage(this.#image, 0, 0, width, height);
    // The preview has the first frame's shape, and letterboxes any other.
    const first = this.#source.frames[0];
    const scale = Math.max(width / first.width, height / first.height);
    const [outerWidth, outerHeight] = [first.width * scale, first.height * scale];
    context.drawImage(this.#video, (width - outerWidth) / 2, (height - outerHeight) / 2, outerWidth, outerHeight);
  }

  togglePlayback() {
    if (this.isPlaying) return this.pause();
    if (this.#frame === this.#source.frames.length - 1) this.#editor.navigate(this.#source, 0);
    // A pause rejects a pending play request, and the "error" event reports real failures.
    this.#video.play().catch(() => {});
    this.#notify();
  }

  pause() {
    if (!this.isPlaying) return;
    this.#video.pause();
    this.#seek();
    this.#notify();
  }

  toggleMute() {
    this.#video.muted = !this.#video.muted;
    this.#notify();
  }

  /** Each command calls this itself: the element changes state at once, but queues its events. */
  #notify() {
    this.dispatchEvent(new Event("change"));
  }

  #followEditor() {
    const { source, frame, sources } = this.#editor;
    if (source === this.#source && frame === this.#frame) return;
    const isNewSource = source !== this.#source;
    this.#source = source;
    this.#frame = frame;
    this.#video.pause();
    if (source.isVideo && !isNewSource) return this.#seek();
    this.hasFailed = false;
    this.#hasSeeked = false;
    if (source.isVideo) this.#video.src = `${source.directory}/preview.mp4`;
    else this.#image.src = `${source.directory}/${frame}.jpg`;
    const nextSource = sources[source.index + 1];
    if (nextSource && !nextSource.isVideo) this.#nextImage.src = `${nextSource.directory}/0.jpg`;
  }

  /** Seek to the middle of the current frame, where rounding cannot select a neighbour. */
  #seek() {
    const { frames, isVideo } = this.#source;
    if (!isVideo || this.#video.readyState === HTMLMediaElement.HAVE_NOTHING) return;
    const { time } = frames[this.#frame];
    const endTime = frames[this.#frame + 1]?.time ?? time + 0.01;
    this.#video.currentTime = (time + endTime) / 2;
  }

  #followVideo() {
    const { frames, isVideo } = this.#source;
    if (!isVideo) return;
    const nextFrame = findLowerBound(frames.length, (index) => frames[index].time, this.#video.currentTime);
    if (nextFrame - 1 > this.#frame) {
      this.#frame = nextFrame - 1;
      this.#editor.navigate(this.#source, this.#frame);
    }
    if (this.isPlaying) requestAnimationFrame(() => this.#followVideo());
  }
}
