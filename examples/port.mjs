// Attention and layer norm in JavaScript, run on test vectors: node port.mjs VECTORS OUTPUTS
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const TYPES = { F32: Float32Array, F64: Float64Array, I32: Int32Array, BOOL: Uint8Array };

// A safetensors file is the length of a JSON header, the header, and the tensors' bytes.
function load(path) {
  const file = readFileSync(path);
  const start = 8 + Number(file.readBigUInt64LE(0));
  const header = JSON.parse(file.toString("utf8", 8, start));
  const tensors = Object.entries(header).map(([name, { dtype, shape, data_offsets: [from, to] }]) => {
    const bytes = new Uint8Array(file.subarray(start + from, start + to));
    return [name, { shape, data: new TYPES[dtype](bytes.buffer) }];
  });
  return Object.fromEntries(tensors);
}

function save(path, shape, rows) {
  const data = Buffer.from(Float32Array.from(rows.flat()).buffer);
  const output = { dtype: "F32", shape, data_offsets: [0, data.length] };
  const header = Buffer.from(JSON.stringify({ output }));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(header.length));
  writeFileSync(path, Buffer.concat([length, header, data]));
}

function rowsOf({ shape, data }) {
  const width = shape.at(-1);
  return Array.from({ length: data.length / width }, (_, n) => [...data.slice(n * width, (n + 1) * width)]);
}

const sum = (values) => values.reduce((a, b) => a + b, 0);

function attention(tensors) {
  const [query, key, value] = ["query", "key", "value"].map((name) => rowsOf(tensors[`input.${name}`]));
  const mask = tensors["input.mask"] && rowsOf(tensors["input.mask"]);
  const [batch, heads, queries, dK] = tensors["input.query"].shape;
  const [, , keys, dV] = tensors["input.value"].shape;
  const rows = query.map((q, row) => {
    const head = Math.floor(row / queries);
    const allowed = mask?.[Math.floor(head / heads) * queries + (row % queries)];
    const own = (all) => all.slice(head * keys, (head + 1) * keys);
    const scores = own(key).map((k, j) =>
      allowed?.[j] === 0 ? -Infinity : sum(k.map((x, i) => x * q[i])) / Math.sqrt(dK),
    );
    const powers = scores.map((score) => Math.exp(score - Math.max(...scores)));
    return Array.from({ length: dV }, (_, i) => sum(own(value).map((v, j) => powers[j] * v[i])) / sum(powers));
  });
  return [[batch, heads, queries, dV], rows];
}

function layerNorm(tensors) {
  const [gain, bias] = [tensors["weight.gain"].data, tensors["weight.bias"].data];
  const rows = rowsOf(tensors["input.x"]).map((x) => {
    const mean = sum(x) / x.length;
    const variance = sum(x.map((value) => (value - mean) ** 2)) / x.length;
    return x.map((value, i) => (gain[i] * (value - mean)) / Math.sqrt(variance + 1e-6) + bias[i]);
  });
  return [tensors["input.x"].shape, rows];
}

const PORTED = { attention, layer_norm: layerNorm };
const [vectors, outputs] = process.argv.slice(2);
mkdirSync(outputs, { recursive: true });
for (const { id, component } of JSON.parse(readFileSync(join(vectors, "manifest.json"))).cases) {
  const file = `${id}.safetensors`;
  if (component in PORTED) save(join(outputs, file), ...PORTED[component](load(join(vectors, file))));
}
