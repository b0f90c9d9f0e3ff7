// The decoding of one head's attention weights. See heads/attention/encoding.py.

import { decompressArray } from "microtome/report/static/arrays.js";

/**
 * Return `getWeight(query, key)`, which takes two positions.
 * @param {object} pattern
 * @param {string} pattern.steps Compressed int16 values, as all low bytes and then all high bytes. They are the rows of
 *   [query, key], which in a causal pattern end at the query.
 * @param {number} pattern.stepsPerUnit The number of steps in a weight of 1.
 * @param {boolean} pattern.isCoarse Whether each weight is only rounded to the nearest step, which changes a row's sum.
 * @param {number} tokenCount
 */
export async function decodePattern({ steps, stepsPerUnit }, tokenCount) {
  const bytes = await decompressArray(steps, Int8Array);
  const stepCount = bytes.length / 2;
  const isCausal = stepCount < tokenCount * tokenCount;
  return (query, key) => {
    if (isCausal && key > query) return 0;
    const index = key + (isCausal ? (query * (query + 1)) / 2 : query * tokenCount);
    return ((bytes[stepCount + index] << 8) | (bytes[index] & 0xff)) / stepsPerUnit;
  };
}
