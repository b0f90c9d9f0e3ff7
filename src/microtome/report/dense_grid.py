"""The layers of a heatmap that has too many cells for one mark each.

1. Round each value to one of the color scale's levels, and draw all cells of a level as one SVG path.
2. Cover the grid with one transparent mark, whose record has the unrounded values and the selection keys, compressed.
   From that record, static/dense_grid.js provides each cell's tooltip and selection.

The chart has a few hundred marks for any number of cells, and it remains a vector graphic in the page's theme.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from microtome.core.arrays import Array
from microtome.core.statistics import Bounds
from microtome.report.widgets import compress_to_base64, serialize_json

type _Layer = dict[str, Any]

_LEVELS_PER_SIGN = 64
# Vega scales a symbol's path by the square root of its size, halved, so this size keeps the path's pixels.
_PATH_MARK = {"type": "point", "size": 4, "x": 0, "y": 0, "aria": False}
_PATH_ENCODING = {"shape": {"field": "path", "type": "nominal", "scale": None}}


def build_color_layer(grid: Array, cell_size: tuple[int, int], max_value: float, color_encoding: _Layer) -> _Layer:
    """Draw the finite cells of `grid`, [row, column]. `cell_size` is a cell's width and height in pixels."""
    width, height = cell_size
    levels = np.rint(np.clip(grid / max_value, -1, 1) * _LEVELS_PER_SIGN)
    is_present = np.isfinite(grid)
    records = [
        {
            "value": max_value * level / _LEVELS_PER_SIGN,
            "path": _build_path(is_present & (levels == level), cell_size, f"h{width}v{height}h-{width}z"),
        }
        for level in np.unique(levels[is_present]).tolist()
    ]
    mark = {**_PATH_MARK, "filled": True, "opacity": 1}
    return {"data": {"values": records}, "mark": mark, "encoding": {**_PATH_ENCODING, "color": color_encoding}}


def build_missing_layer(grid: Array, cell_size: tuple[int, int]) -> _Layer:
    """Draw a cross in each cell of `grid` that is not finite."""
    width, height = cell_size
    cross = f"m{width / 2 - 2:g},{height / 2 - 2:g}l4,4m-4,0l4,-4"
    records = [{"path": _build_path(~np.isfinite(grid), cell_size, cross)}]
    mark = {**_PATH_MARK, "stroke": {"expr": "muted"}, "strokeWidth": 0.6, "opacity": 0.7}
    return {"data": {"values": records}, "mark": mark, "encoding": _PATH_ENCODING}


def build_pointer_layer(
    grid: Array, bounds: Bounds | None, keys: list[str] | None, labels: Mapping[str, object]
) -> _Layer:
    """Cover the plot with the mark that `activateDenseGrid` receives, which documents `labels`.

    `keys` has the selection key of each cell of `grid` in row-major order, or is None if no cell is selectable.
    """
    arrays = [grid, bounds.low, bounds.high] if bounds else [grid]
    cells = {
        "shape": grid.shape,
        "values": compress_to_base64(np.stack(arrays).astype("<f4")),
        "keys": compress_to_base64(serialize_json(keys or []).encode()),
        **labels,
    }
    return {"data": {"values": [{"cells": cells}]}, "mark": {"type": "rect", "fill": "transparent", "aria": False}}


def _build_path(mask: Array, cell_size: tuple[int, int], cell_path: str) -> str:
    """Repeat `cell_path`, which is relative to a cell's top left corner, at each true cell of `mask`."""
    width, height = cell_size
    return "".join(f"M{column * width},{row * height}{cell_path}" for row, column in np.argwhere(mask).tolist())
