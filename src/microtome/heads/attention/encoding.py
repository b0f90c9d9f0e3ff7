"""The encoding of attention patterns in a report, within a size limit. `static/pattern_decoding.js` reverses it.

1. Give each head an equal part of the remaining limit.
2. Round the head's weights to integer steps of 0.0001, and compress them, without the masked keys of a causal pattern.
3. While that exceeds the head's part, round to coarser steps. Small weights become zeros, which take almost no space.

Each head is compressed separately, so that a page decompresses only the head that it shows.
"""

from collections.abc import Iterator
from itertools import count
from typing import TypedDict

import numpy as np

from microtome.core.arrays import Array
from microtome.heads.attention.result import AttentionPatterns
from microtome.report.widgets import compress_to_base64

MAX_PATTERN_BYTES = 10_000_000
_FINE_STEPS_PER_UNIT = 10_000
_MAX_STEP = np.iinfo(np.int16).max - 1
# An encoding with more nonzero steps for each byte of the limit is not attempted, since it hardly ever fits.
_MAX_NONZERO_STEPS_PER_BYTE = 2


class EncodedPattern(TypedDict):
    """One head's weights, as `static/pattern_decoding.js` documents them."""

    steps: str
    stepsPerUnit: float
    isCoarse: bool


def encode_patterns(patterns: AttentionPatterns) -> dict[str, EncodedPattern]:
    """Encode every head, by name, in at most `MAX_PATTERN_BYTES` in total."""
    heads = patterns.heads
    causal_mask = np.tri(len(patterns.tokens), dtype=bool)
    remaining_bytes = MAX_PATTERN_BYTES
    encoded_patterns = {}
    for index, head in enumerate(heads):
        encoded = _encode_head(patterns.get_head_weights(head), causal_mask, remaining_bytes // (len(heads) - index))
        remaining_bytes -= len(encoded["steps"])
        encoded_patterns[str(head)] = encoded
    return encoded_patterns


def _encode_head(weights: Array, causal_mask: Array, max_bytes: int) -> EncodedPattern:
    """Return the finest encoding of `weights`, [query, key], that takes at most `max_bytes`, or else only zeros."""
    stored_mask = np.ones_like(causal_mask) if np.any(weights, where=~causal_mask) else causal_mask
    values = weights[stored_mask].astype(np.float32)
    magnitudes = np.abs(values)
    max_magnitude = float(magnitudes.max())

    for max_steps_per_unit in _iterate_resolutions():
        steps_per_unit = _compute_steps_per_unit(max_steps_per_unit, max_magnitude)
        nonzero_count = np.count_nonzero(magnitudes > 0.5 / steps_per_unit)
        if nonzero_count > _MAX_NONZERO_STEPS_PER_BYTE * max(max_bytes, 0):
            continue
        is_coarse = max_steps_per_unit < _FINE_STEPS_PER_UNIT
        if is_coarse:
            # Preserving a row's sum would move whole steps to keys that have almost no attention.
            steps = np.rint(values * steps_per_unit).astype(np.int16)
        else:
            steps = quantize_weights(weights, max_steps_per_unit)[0][stored_mask]
        byte_planes = np.stack([steps.astype(np.uint8), (steps >> 8).astype(np.uint8)])
        text = compress_to_base64(byte_planes, level=1)
        if len(text) <= max_bytes or (is_coarse and not nonzero_count):
            break
    return {"steps": text, "stepsPerUnit": steps_per_unit, "isCoarse": is_coarse}


def _iterate_resolutions() -> Iterator[float]:
    """Yield ever fewer steps per unit: the fine resolution, then 1000, 250, 100, 25, 10 and so on."""
    yield _FINE_STEPS_PER_UNIT
    for exponent in count(3, -1):
        yield from (10.0**exponent, 10.0**exponent / 4)


def _compute_steps_per_unit(max_steps_per_unit: float, max_magnitude: float) -> float:
    """Return the steps per unit. An edited pattern can have weights that would overflow int16 at the maximum."""
    return min(max_steps_per_unit, _MAX_STEP / max(max_magnitude, 1))


def quantize_weights(weights: Array, max_steps_per_unit: float) -> tuple[Array, float]:
    """Return `weights`, [query, key], as int16 steps, and the number of steps in a weight of 1.

    The cumulative sum of each row is rounded, and then differenced. So the error of each weight and of each row's sum
    is at most one step, whatever the row's length, and a zero stays zero. Steps compress better than float16.
    """
    weights = weights.astype(float)
    steps_per_unit = _compute_steps_per_unit(max_steps_per_unit, float(np.abs(weights).max()))
    cumulative_steps = np.rint(weights.cumsum(-1) * steps_per_unit)
    return np.diff(cumulative_steps, prepend=0).astype(np.int16), steps_per_unit
