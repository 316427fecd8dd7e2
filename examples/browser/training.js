// Training with a step that `ortgrad convert` wrote. Nothing here knows the model.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const TYPES = { F32: ["float32", Float32Array], I64: ["int64", BigInt64Array] };

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot load ${url}: ${response.statusText}.`);
  return response.arrayBuffer();
}

export async function loadSession(url) {
  return ort.InferenceSession.create(await download(url));
}

/** A safetensors file is the length of a JSON header, the header, and the tensors' bytes. */
export async function loadTensors(url) {
  const file = await download(url);
  const start = 8 + Number(new DataView(file).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(file.slice(8, start)));
  return mapValues(header, ({ dtype, shape, data_offsets: [begin, end] }) => {
    const [type, TypedArray] = TYPES[dtype];
    return new ort.Tensor(type, new TypedArray(file.slice(start + begin, start + end)), shape);
  });
}

/** The rows from `begin` up to `end` of each tensor. */
export function rows(tensors, begin, end) {
  return mapValues(tensors, ({ type, data, dims: [count, ...rest] }) => {
    const width = data.length / count;
    const part = data.subarray(begin * width, end * width);
    return new ort.Tensor(type, part, [part.length / width, ...rest]);
  });
}

/** Each `.next` goes back in as the state. That is all there is to a step. */
export async function trainStep(session, state, batch) {
  const results = await session.run({ ...batch, ...state });
  return { loss: results.loss.data[0], state: mapValues(state, (_, name) => results[`${name}.next`]) };
}

export async function evaluate(session, state, batch) {
  const given = { ...batch, ...state };
  return session.run(Object.fromEntries(session.inputNames.map((name) => [name, given[name]])));
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, x]) => [name, change(x, name)]));
}
