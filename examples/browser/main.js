import { createDetector } from "./detector.js";

const canvas = document.querySelector("canvas");
const context = canvas.getContext("2d", { willReadFrequently: true });
const [chooseButton, cameraButton, fileInput, statusLine] = ["choose", "camera", "file", "status"].map((id) =>
  document.getElementById(id),
);
const video = Object.assign(document.createElement("video"), { muted: true, playsInline: true });

const detectFaces = await createDetector("faces.onnx").catch((error) => {
  statusLine.textContent = "Cannot load faces.onnx. Create it with: unitbox export lite --standalone --out faces.onnx";
  throw error;
});

async function detectAndDraw(source, width, height) {
  Object.assign(canvas, { width, height });
  context.drawImage(source, 0, 0);
  const startTime = performance.now();
  const faces = await detectFaces(context.getImageData(0, 0, width, height));
  const milliseconds = Math.round(performance.now() - startTime);
  const lineWidth = Math.max(2, Math.max(width, height) / 400);
  Object.assign(context, { lineWidth, strokeStyle: "#00e676", fillStyle: "#ffea00" });
  for (const { box, landmarks } of faces) {
    const [left, top, right, bottom] = box;
    context.strokeRect(left, top, right - left, bottom - top);
    const size = Math.max(lineWidth, (right - left) / 25);
    for (let index = 0; index < landmarks.length; index += 2) {
      context.fillRect(landmarks[index] - size / 2, landmarks[index + 1] - size / 2, size, size);
    }
  }
  const faceCount = `${faces.length} ${faces.length === 1 ? "face" : "faces"}`;
  statusLine.textContent = `${faceCount} in ${width}×${height} pixels, ${milliseconds} ms`;
}

async function showPhoto(file) {
  if (!file) return;
  stopCamera();
  try {
    const bitmap = await createImageBitmap(file);
    await detectAndDraw(bitmap, bitmap.width, bitmap.height);
    bitmap.close();
  } catch (error) {
    statusLine.textContent = `${file.name}: ${error.message ?? error}`;
  }
}

async function runCamera() {
  try {
    cameraButton.disabled = true;
    const stream = await navigator.mediaDevices
      .getUserMedia({ video: { width: 640, height: 480 } })
      .finally(() => (cameraButton.disabled = false));
    video.srcObject = stream;
    cameraButton.textContent = "Stop the camera";
    await video.play();
    while (stream.active) {
      await detectAndDraw(video, video.videoWidth, video.videoHeight);
      await new Promise(requestAnimationFrame);
    }
  } catch (error) {
    stopCamera();
    statusLine.textContent = `Camera: ${error.message ?? error}`;
  }
}

function stopCamera() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
  cameraButton.textContent = "Start the camera";
}

chooseButton.addEventListener("click", () => fileInput.click());
fileInput.addEventListener("change", () => {
  showPhoto(fileInput.files[0]);
  fileInput.value = ""; // So that choosing the same file again is a change.
});
cameraButton.addEventListener("click", () => (video.srcObject ? stopCamera() : runCamera()));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  showPhoto(event.dataTransfer.files[0]);
});
chooseButton.disabled = cameraButton.disabled = false;
statusLine.textContent = "Ready.";
