"""Charts, as Vega-Lite specifications. static/chart.js adds the theme, the export buttons and selection.

Clicking a mark whose record has a `key` selects that key for the whole page, and every chart outlines it.
static/selection.js defines the keys that name a head, another component or a token.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from microtome.core.arrays import Array
from microtome.core.statistics import Bounds, Estimate
from microtome.report import dense_grid
from microtome.report.theme import build_number_expression
from microtome.report.widgets import Widget

type Spec = dict[str, Any]
type Records = Sequence[Mapping[str, Any]]
# A heatmap axis's title and labels. With None for the labels, it counts from 0.
type HeatmapAxis = tuple[str, Sequence[str] | None]

# The renderer defines the parameter `selectedKey`, and theme.py defines `ink`, `muted`, `warm` and `accent`.
_IS_SELECTED = "isValid(datum.key) && datum.key === selectedKey"
_SELECTION_OUTLINE = {"condition": {"test": _IS_SELECTED, "value": {"expr": "ink"}}, "value": "transparent"}
_COLOR_BY_GROUP = {"field": "group", "title": None, "sort": None, "legend": {"orient": "bottom"}}
_COLOR_BY_SIGN = {"condition": {"test": "datum.value < 0", "value": {"expr": "warm"}}, "value": {"expr": "accent"}}
_INTERVAL_TOOLTIP = {"field": "interval", "title": "95% interval"}
_TOOLTIP_FORMAT = ".4~g"
_MISSING_CELL_SYMBOL = "×"

# A heatmap with more cells is drawn by dense_grid.py.
_MAX_MARK_CELL_COUNT = 2048

# Sizes are in pixels.
_MIN_CELL_SIZE = 9
_MIN_DENSE_CELL_SIZE = 6
_MAX_CELL_SIZE = 28
_MIN_NAMED_ROW_HEIGHT = 13
_MIN_ROTATED_COLUMN_WIDTH = 16
_ROTATED_GRID_WIDTH = 600
_MAX_UNROTATED_LABEL_LENGTH = 3
_BAR_SPACING = 22
_LINE_CHART_HEIGHT = 240
_MAX_EXPLICIT_TICK_COUNT = 19
_MIN_DENSE_SERIES_LENGTH = 30


def build_chart(title: str, records: Records, spec: Spec, width: float, height: float) -> Widget:
    """Plot `records` with the Vega-Lite `spec`, in a plot area of `width` by `height` pixels."""
    complete_spec = {"title": title, "data": {"values": records}, "width": width, "height": height, **spec}
    return {"widget": "chart", "spec": complete_spec}


def concatenate_charts(title: str, panels: Sequence[Widget]) -> Widget:
    """Place charts side by side in one figure, each with its own legend. Heatmaps must have the same axis labels."""
    specs = [dict(panel["spec"]) for panel in panels]
    parameters = {parameter["name"]: parameter for spec in specs for parameter in spec.pop("params", [])}
    spec = {
        "title": title,
        "params": list(parameters.values()),
        "hconcat": specs,
        "resolve": {"scale": {"color": "independent"}},
    }
    return {"widget": "chart", "spec": spec}


def build_heatmap(
    title: str,
    grid: Array,
    *,
    unit: str,
    columns: HeatmapAxis = ("Head", None),
    rows: HeatmapAxis = ("Layer", None),
    bounds: Bounds | None = None,
    max_value: float | None = None,
    signed: bool = False,
    pixel_extent: int = 330,
    format_key: Callable[[int, int], str] | None = None,
    selectable: bool = True,
    missing_label: str = "not measured",
) -> Widget:
    """Plot a matrix as colored cells.

    Parameters
    ----------
    title
        The chart's title.
    grid
        The values, [row, column]. A non-finite cell is missing: it is marked, and has no color.
    unit
        The title of the color legend.
    columns, rows
        Each axis's title and labels.
    bounds
        Confidence intervals with the shape of `grid`, for the tooltips.
    max_value
        The end of the color scale. By default, the largest absolute value.
    signed
        Whether the color scale diverges from 0, or starts at it.
    pixel_extent
        The preferred width and height of the grid.
    format_key
        Returns the selection key of the cell at a row and a column. By default, a row is a layer, and a column is a
        head or the branch that its label names, such as "mlp".
    selectable
        Whether a click selects a cell.
    missing_label
        What a missing cell means. It appears under the title if there is such a cell.
    """
    row_count, column_count = grid.shape
    _, row_labels = rows
    _, column_labels = columns
    format_key = format_key or partial(_format_component_key, column_labels)
    keys = [format_key(*cell) for cell in np.ndindex(grid.shape)] if selectable else None
    is_dense = grid.size > _MAX_MARK_CELL_COUNT

    rotate_labels = any(len(label) > _MAX_UNROTATED_LABEL_LENGTH for label in column_labels or [])
    has_named_rows = any(not label.isdecimal() for label in row_labels or [])
    preferred_width = _ROTATED_GRID_WIDTH if rotate_labels else pixel_extent
    min_cell_size = _MIN_DENSE_CELL_SIZE if is_dense else _MIN_CELL_SIZE
    min_cell_width = _MIN_ROTATED_COLUMN_WIDTH if rotate_labels else min_cell_size
    min_cell_height = _MIN_NAMED_ROW_HEIGHT if has_named_rows else min_cell_size
    cell_width = np.clip(preferred_width / column_count, min_cell_width, _MAX_CELL_SIZE)
    cell_height = np.clip(pixel_extent / row_count, min_cell_height, _MAX_CELL_SIZE)

    max_value = max_value or float(np.abs(np.nan_to_num(grid)).max()) or 1.0
    color_encoding = encode_heatmap_color(unit, max_value, signed=signed)
    position_encoding = {
        "y": encode_heatmap_axis("y", rows, row_count, label_angle=0),
        "x": encode_heatmap_axis("x", columns, column_count, label_angle=-50 if rotate_labels else 0),
    }
    has_missing_cells = not np.isfinite(grid).all()
    if is_dense:
        cell_width, cell_height = cell_size = (int(cell_width), int(cell_height))
        records = []
        labels = {"axes": [rows, columns], "unit": unit, "missingLabel": missing_label}
        layers = [
            {"mark": "rect", "encoding": position_encoding},  # has no records, and supplies the axes
            dense_grid.build_color_layer(grid, cell_size, max_value, color_encoding),
            *([dense_grid.build_missing_layer(grid, cell_size)] if has_missing_cells else []),
            dense_grid.build_pointer_layer(grid, bounds, keys, labels),
        ]
    else:
        records = _list_cell_records(grid, bounds, keys)
        encoding = {**position_encoding, "color": color_encoding}
        layers = [_build_cell_layer(encoding, rows, columns, unit, has_intervals=bool(bounds))]
        if has_missing_cells:
            layers.append(_build_missing_cell_layer(grid, position_encoding, missing_label))

    spec: Spec = {"layer": layers} if len(layers) > 1 else layers[0]
    if has_missing_cells:
        spec["title"] = {"text": title, "subtitle": f"{_MISSING_CELL_SYMBOL} {missing_label}"}
    spec["params"] = [{"name": "xLabels", "value": column_labels}, {"name": "yLabels", "value": row_labels}]
    return build_chart(title, records, spec, cell_width * column_count, cell_height * row_count)


def _list_cell_records(grid: Array, bounds: Bounds | None, keys: list[str] | None) -> list[dict[str, Any]]:
    """Return a record for each finite cell. `keys` is in row-major order."""
    records = []
    for index, ((row, column), value) in enumerate(np.ndenumerate(grid)):
        if not np.isfinite(value):
            continue
        record = {"key": keys[index] if keys else None, "y": row, "x": column, "value": value}
        if bounds:
            record["interval"] = _format_interval(float(bounds.low[row, column]), float(bounds.high[row, column]))
        records.append(record)
    return records


def _build_cell_layer(
    encoding: Spec, rows: HeatmapAxis, columns: HeatmapAxis, unit: str, *, has_intervals: bool
) -> Spec:
    """Draw one mark for each record of `_list_cell_records`."""
    row_title, row_labels = rows
    column_title, column_labels = columns
    tooltip = [{"field": row_title}, {"field": column_title}, _build_value_tooltip(unit)]
    if has_intervals:
        tooltip.append(_INTERVAL_TOOLTIP)
    return {
        # The tooltip shows each cell's labels, as fields that are named after the axes.
        "transform": [
            {"calculate": _build_label_expression("y", "datum.y", row_labels), "as": row_title},
            {"calculate": _build_label_expression("x", "datum.x", column_labels), "as": column_title},
        ],
        "mark": {"type": "rect", "strokeWidth": 2},
        "encoding": {**encoding, "stroke": _SELECTION_OUTLINE, "tooltip": tooltip},
    }


def _format_component_key(column_labels: Sequence[str] | None, layer: int, column: int) -> str:
    label = column_labels[column] if column_labels else str(column)
    return f"{layer}.{label}" if label.isdecimal() else f"{label}.{layer}"


def _build_missing_cell_layer(grid: Array, position_encoding: Spec, label: str) -> Spec:
    records = [{"y": row, "x": column} for row, column in np.argwhere(~np.isfinite(grid)).tolist()]
    return {
        "data": {"values": records},
        "mark": {"type": "text", "text": _MISSING_CELL_SYMBOL, "color": {"expr": "muted"}, "opacity": 0.7},
        "encoding": {**position_encoding, "tooltip": {"value": label}},
    }


def _build_label_expression(channel: str, index_expression: str, labels: Sequence[str] | None) -> str:
    return f"{channel}Labels[{index_expression}]" if labels else index_expression


def encode_heatmap_axis(channel: str, axis: HeatmapAxis, cell_count: int, *, label_angle: int) -> Spec:
    """Encode the cell indices in the field `channel`. Labels need the chart's parameter `xLabels` or `yLabels`."""
    title, labels = axis
    return {
        "field": channel,
        "type": "ordinal",
        "title": title,
        "axis": {
            "labelExpr": _build_label_expression(channel, "datum.value", labels),
            "labelAngle": label_angle,
            "labelOverlap": label_angle == 0,
            "ticks": False,
            "domain": False,
        },
        "scale": {"domain": list(range(cell_count))},
    }


def encode_heatmap_color(unit: str, max_value: float, *, signed: bool) -> Spec:
    """Encode the field `value` as a color, on a scale that ends at `max_value`."""
    scale = {
        "domain": [-max_value, 0, max_value] if signed else [0, max_value],
        "range": "diverging" if signed else "heatmap",
        "clamp": True,
        "interpolate": "rgb",
    }
    # Vega's own ticks can omit zero.
    ticks = [-max_value, 0, max_value] if signed else [0, max_value / 2, max_value]
    legend = {"values": ticks, "labelExpr": build_number_expression(significant_digits=3)}
    return {"field": "value", "type": "quantitative", "title": unit, "scale": scale, "legend": legend}


def build_bar_chart(
    title: str,
    values: Mapping[str, Estimate | float],
    *,
    unit: str,
    axis: str,
    groups: Mapping[str, str] | None = None,
    keys: Mapping[str, str] | None = None,
    domain: tuple[float, float] | None = None,
    width: int = 300,
) -> Widget:
    """Plot horizontal bars.

    Parameters
    ----------
    title
        The chart's title.
    values
        Each bar's value, by name. An `Estimate` is drawn with its confidence interval.
    unit, axis
        The titles of the value axis and of the name axis.
    groups
        Each bar's group, by name, which sets its color. By default, bars are colored by sign.
    keys
        Each selectable bar's selection key, by name.
    domain
        The limits of the value axis.
    width
        The plot area's width in pixels.
    """
    groups = groups or {}
    keys = keys or {}
    records = [
        {"name": name, "group": groups.get(name), "key": keys.get(name), **_build_value_fields(value)}
        for name, value in values.items()
    ]
    value_axis = {
        "type": "quantitative",
        "title": unit,
        "scale": {"domain": domain} if domain else {},
        # With more ticks, Vega hides every second label, which can be zero's.
        "axis": {"tickCount": 3},
    }
    bar_layer = {
        "mark": {"type": "bar", "height": {"band": 0.75}, "strokeWidth": 1.5},
        "encoding": {
            "x": {"field": "value", **value_axis},
            "stroke": _SELECTION_OUTLINE,
            "color": _COLOR_BY_GROUP if groups else _COLOR_BY_SIGN,
        },
    }
    spec = {
        "encoding": {
            "y": {"field": "name", "sort": None, "title": axis, "axis": {"ticks": False, "labelLimit": 260}},
            "tooltip": [{"field": "name", "title": axis}, _build_value_tooltip(unit), _INTERVAL_TOOLTIP],
        },
        "layer": [bar_layer, *_build_interval_layers(records, {"type": "rule"}, "x", value_axis)],
    }
    return {**build_chart(title, records, spec, width, _BAR_SPACING * len(records)), "isResizable": True}


def build_line_chart(
    title: str,
    series: Mapping[str, Sequence[tuple[float | str, Estimate | float]]],
    *,
    x: str,
    y: str,
    x_scale: str = "linear",
    y_scale: str = "linear",
    zero: bool = True,
    width: int = 380,
) -> Widget:
    """Plot a line for each series.

    Parameters
    ----------
    title
        The chart's title.
    series
        Each line's (x, y) points, by name. String x values keep their order, and an `Estimate` y adds a band for
        its confidence interval.
    x, y
        The axis titles.
    x_scale, y_scale
        "linear" or "log". `x_scale` can also be another Vega-Lite scale type, such as "symlog".
    zero
        Whether a linear y axis includes 0.
    width
        The plot area's width in pixels.
    """
    records = []
    for name, points in series.items():
        for x_value, y_value in points:
            records.append({"series": name, "x": x_value, **_build_value_fields(y_value)})
    x_axis = _encode_line_x_axis([record["x"] for record in records], x_scale)
    y_axis = {"type": "quantitative", "title": y, "scale": {"type": "log"} if y_scale == "log" else {"zero": zero}}
    legend = {"orient": "bottom", "columns": 3, "symbolOpacity": 1} if len(series) > 1 else None
    is_dense = len(records) >= _MIN_DENSE_SERIES_LENGTH * len(series)
    line_layer = {
        "mark": {"type": "line", "point": {"size": 4 if is_dense else 36}},
        "encoding": {
            "y": {"field": "value", **y_axis},
            "tooltip": [{"field": "series"}, {"field": "x", "title": x}, _build_value_tooltip(y), _INTERVAL_TOOLTIP],
        },
    }
    spec = {
        "encoding": {
            "x": {"field": "x", "title": x, **x_axis},
            "color": {"field": "series", "title": None, "sort": None, "legend": legend},
        },
        "layer": [*_build_interval_layers(records, {"type": "area", "opacity": 0.18}, "y", y_axis), line_layer],
    }
    return {**build_chart(title, records, spec, width, _LINE_CHART_HEIGHT), "isResizable": True}


def _encode_line_x_axis(x_values: Sequence[Any], scale_type: str) -> Spec:
    """Encode an ordinal axis for strings. A nonlinear axis has a tick at each x value, if there are few enough."""
    if any(isinstance(value, str) for value in x_values):
        return {"type": "ordinal", "sort": None, "axis": {"labelAngle": -30}}
    encoding: Spec = {"type": "quantitative", "scale": {"type": scale_type, "nice": False}}
    ticks = sorted(set(x_values))
    if scale_type != "linear" and len(ticks) <= _MAX_EXPLICIT_TICK_COUNT:
        # The SI format would show 0.01 as "10m".
        tick_format = "~g" if 0 < ticks[0] < 1 else "~s"
        # An axis's own `format` would give all ticks one SI prefix.
        label_expression = f"format(datum.value, '{tick_format}')"
        encoding["axis"] = {"values": ticks, "labelOverlap": True, "labelExpr": label_expression}
    return encoding


def build_scatter_plot(
    title: str, points: Records, *, x: str, y: str, diagonal: bool = False, size: int = 260
) -> Widget:
    """Plot points in a square.

    Parameters
    ----------
    title
        The chart's title.
    points
        Records with a `name`, `x` and `y`, and optionally a `group` for the color and a selection `key`.
    x, y
        The axis titles.
    diagonal
        Whether to draw the line y = x.
    size
        The plot area's width and height in pixels.
    """
    x_axis = {"field": "x", "type": "quantitative", "title": x}
    y_axis = {"field": "y", "type": "quantitative", "title": y}
    encoding: Spec = {
        "x": {**x_axis, "axis": {"tickCount": 5}},
        "y": {**y_axis, "axis": {"tickCount": 5}},
        "stroke": _SELECTION_OUTLINE,
        "size": {"condition": {"test": _IS_SELECTED, "value": 150}, "value": 45},
        "tooltip": [{"field": "name"}, {**x_axis, "format": _TOOLTIP_FORMAT}, {**y_axis, "format": _TOOLTIP_FORMAT}],
    }
    if points and "group" in points[0]:
        encoding["color"] = _COLOR_BY_GROUP
    point_layer = {"mark": {"type": "circle", "opacity": 0.8, "strokeWidth": 2}, "encoding": encoding}
    layers = [_build_diagonal_layer(points, x_axis, y_axis), point_layer] if diagonal else [point_layer]
    return {**build_chart(title, points, {"layer": layers}, size, size), "isResizable": True}


def _build_diagonal_layer(points: Records, x_axis: Spec, y_axis: Spec) -> Spec:
    coordinates = [float(point[channel]) for point in points for channel in ("x", "y")]
    limits = (min(coordinates, default=0.0), max(coordinates, default=0.0))
    return {
        "data": {"values": [{"x": limit, "y": limit} for limit in limits]},
        "mark": {"type": "line", "strokeDash": [4, 4], "strokeWidth": 1, "color": "gray"},
        "encoding": {"x": x_axis, "y": y_axis},
    }


def _build_value_fields(value: Estimate | float) -> dict[str, Any]:
    """Return a record's `value`, its interval's `low` and `high`, and the `interval` text for its tooltip."""
    if isinstance(value, Estimate):
        return {**vars(value), "interval": _format_interval(value.low, value.high)}
    return {"value": value, "low": None, "high": None, "interval": "none"}


def _build_interval_layers(records: Records, mark: Spec, channel: str, axis: Spec) -> list[Spec]:
    """Return the one layer that draws the confidence intervals, or no layer if `records` have none."""
    if all(record["low"] is None for record in records):
        return []
    return [{"mark": mark, "encoding": {channel: {"field": "low", **axis}, f"{channel}2": {"field": "high"}}}]


def _format_interval(low: float | None, high: float | None) -> str:
    return "none" if low is None or np.isnan(low) else f"{low:.3g} to {high:.3g}"


def _build_value_tooltip(unit: str) -> Spec:
    return {"field": "value", "type": "quantitative", "title": unit, "format": _TOOLTIP_FORMAT}
