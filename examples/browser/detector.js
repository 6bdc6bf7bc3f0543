import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

/** Load a standalone file, and return a function from `ImageData` to an array of `{ box, score, landmarks }`. */
export async function createDetector(modelUrl) {
  // Errors only: the runtime warns of every optional input.
  const session = await ort.InferenceSession.create(modelUrl, { logSeverityLevel: 3 });
  return async ({ data, width, height }) => {
    const pixels = new ort.Tensor("uint8", new Uint8Array(data.buffer), [height, width, 4]);
    const { boxes, scores, landmarks } = await session.run({ pixels });
    return Array.from(scores.data, (score, index) => ({
      box: boxes.data.slice(4 * index, 4 * index + 4), // left, top, right, bottom
      score,
      landmarks: landmarks?.data.slice(10 * index, 10 * index + 10) ?? [], // x and y of five points
    }));
  };
}
