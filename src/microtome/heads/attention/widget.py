"""The data of the attention viewer, which `static/attention.js` draws."""

import math
from functools import partial

import numpy as np

from microtome.core.arrays import Array
from microtome.core.head_grid import Head
from microtome.heads.attention.encoding import encode_patterns
from microtome.heads.attention.figure import build_pattern_figure
from microtome.heads.attention.result import AttentionPatterns
from microtome.report.widgets import Widget, attach_static_figures, compress_to_base64

_MAX_THUMBNAIL_SIZE = 32
_MAX_TOTAL_THUMBNAIL_PIXELS = 2_000_000
_MAX_THUMBNAIL_SHADE = 255


def build_attention_viewer(
    patterns: AttentionPatterns, initial_head: str, initial_query: int, *, show_thumbnails: bool
) -> Widget:
    """Build a viewer that shows the head that is selected on the page."""
    viewer = {
        "widget": "attention",
        "tokens": patterns.tokens,
        "heads": list(encode_patterns(patterns).items()),
        "maxHeadCount": patterns.weights.shape[1],
        "thumbnails": _build_thumbnails(patterns) if show_thumbnails else None,
        "head": initial_head,
        "query": initial_query,
    }
    heads = [Head.parse(initial_head), *patterns.heads]
    figures = {f"Head {head}": partial(build_pattern_figure, patterns, head) for head in heads}
    return attach_static_figures(viewer, figures)


def _build_thumbnails(patterns: AttentionPatterns) -> dict[str, object]:
    """Downsample every head's pattern, for `renderThumbnails`."""
    heads = patterns.heads
    max_size = min(_MAX_THUMBNAIL_SIZE, math.isqrt(_MAX_TOTAL_THUMBNAIL_PIXELS // len(heads)))
    bin_starts = np.unique(np.arange(max_size) * len(patterns.tokens) // max_size)
    maxima = np.stack([_pool_maximum(patterns.get_head_weights(head), bin_starts) for head in heads])
    shades = np.rint(maxima.clip(0, 1) * _MAX_THUMBNAIL_SHADE).astype(np.uint8)
    return {"size": len(bin_starts), "shades": compress_to_base64(shades)}


def _pool_maximum(weights: Array, bin_starts: Array) -> Array:
    """Max-pool `weights`, [query, key], to float32 [bin, bin]. A bin of negative weights gives any negative one."""
    # The bits of float16 values that are not negative have the values' order, and integer maxima are much faster.
    bits = weights.astype(np.float16, copy=False).view(np.int16)
    pooled_over_keys = np.maximum.reduceat(bits, bin_starts, axis=1)
    return np.maximum.reduceat(pooled_over_keys, bin_starts, axis=0).view(np.float16).astype(np.float32)
