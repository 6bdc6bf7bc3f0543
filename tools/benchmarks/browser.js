// The page side of browser.py. Both detectors go from the same `ImageData` to final boxes.
import { createDetector } from "./detector.js";
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const [WIDTH, HEIGHT] = [640, 480];
const STRIDES = [8, 16, 32];

function computeIou(first, second) {
  const width = Math.max(0, Math.min(first.right, second.right) - Math.max(first.left, second.left));
  const height = Math.max(0, Math.min(first.bottom, second.bottom) - Math.max(first.top, second.top));
  return (width * height) / (first.area + second.area - width * height);
}

async function createYuNet(modelUrl, scoreThreshold, iouThreshold) {
  const session = await ort.InferenceSession.create(modelUrl);
  const outputNames = ["cls", "obj", "bbox"].flatMap((name) => STRIDES.map((stride) => `${name}_${stride}`));
  const pixelCount = WIDTH * HEIGHT;
  const planes = new Float32Array(3 * pixelCount);
  return async ({ data }) => {
    for (let index = 0; index < pixelCount; index++) {
      planes[index] = data[4 * index + 2];
      planes[pixelCount + index] = data[4 * index + 1];
      planes[2 * pixelCount + index] = data[4 * index];
    }
    const outputs = await session.run({ input: new ort.Tensor(planes, [1, 3, HEIGHT, WIDTH]) }, outputNames);
    const candidates = [];
    for (const stride of STRIDES) {
      const [classes, objects, boxes] = ["cls", "obj", "bbox"].map((name) => outputs[`${name}_${stride}`].data);
      for (let cell = 0; cell < classes.length; cell++) {
        const score = classes[cell] * objects[cell];
        if (score < scoreThreshold) continue;
        const [width, height] = [2, 3].map((index) => Math.exp(boxes[4 * cell + index]) * stride);
        const left = ((cell % (WIDTH / stride)) + boxes[4 * cell]) * stride - width / 2;
        const top = (Math.floor(cell / (WIDTH / stride)) + boxes[4 * cell + 1]) * stride - height / 2;
        candidates.push({ left, top, right: left + width, bottom: top + height, area: width * height, score });
      }
    }
    const faces = [];
    for (const candidate of candidates.sort((first, second) => second.score - first.score)) {
      if (faces.every((face) => computeIou(face, candidate) <= iouThreshold)) faces.push(candidate);
    }
    return faces;
  };
}

/** Return `{ faceCount, milliseconds }` by image and detector, YuNet last. The detectors run in turn. */
export async function runBenchmark({ models, images, rounds, scoreThreshold, iouThreshold }) {
  ort.env.wasm.numThreads = 1;
  const detectors = [];
  for (const model of models) detectors.push(await createDetector(model));
  detectors.push(await createYuNet("yunet.onnx", scoreThreshold, iouThreshold));
  const context = new OffscreenCanvas(WIDTH, HEIGHT).getContext("2d", { willReadFrequently: true });
  const results = [];
  for (const image of images) {
    context.drawImage(await createImageBitmap(await (await fetch(image)).blob()), 0, 0);
    const frame = context.getImageData(0, 0, WIDTH, HEIGHT);
    const row = detectors.map(() => ({ milliseconds: [] }));
    for (let round = 0; round < rounds; round++) {
      for (const [index, detectFaces] of detectors.entries()) {
        const startTime = performance.now();
        row[index].faceCount = (await detectFaces(frame)).length;
        row[index].milliseconds.push(performance.now() - startTime);
      }
    }
    results.push(row);
  }
  return results;
}
