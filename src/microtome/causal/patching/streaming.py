"""`microtome.patch_stream`: exact patching, one layer at a time.

Each sweep costs one more run of both prompts than the single sweep of `patch`. So a layer is a sweep of its own only
in a shallow model. In a deep one, a few consecutive layers share a sweep, and their updates arrive together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched, groupby

import numpy as np

from microtome.causal.effect_grid import Axis, scatter_to_grid
from microtome.causal.metrics import Metric, resolve_metric
from microtome.causal.patching.analysis import build_patch_result
from microtome.causal.patching.patch_grid import PatchGrid
from microtome.causal.patching.patcher import Patcher
from microtome.causal.patching.result import PatchResult
from microtome.core.arrays import Array
from microtome.core.errors import require_one_of
from microtome.core.registry import PATCH_SITE_NAMES
from microtome.data.prompt_lists import TaskSource
from microtome.data.task_examples import read_examples
from microtome.model import Model, isolate_torch_state

_MAX_SWEEP_COUNT = 16


@dataclass(frozen=True, eq=False)
class PatchUpdate:
    """The grid of `patch_stream` after one more layer.

    Attributes
    ----------
    layer
        The layer that has just been patched.
    axes, effect
        As in the result of `patch`. The cells of later layers are NaN.
    result
        In the last update, the result that `patch` returns. Otherwise None.
    """

    layer: int
    axes: list[Axis]
    effect: Array
    result: PatchResult | None


@isolate_torch_state()
def patch_stream(
    model: Model,
    pairs: TaskSource = "ioi",
    *,
    by: str = "head",
    direction: str = "denoise",
    metric: Metric | None = None,
    verbatim: bool = False,
    seed: int = 0,
) -> Iterator[PatchUpdate]:
    """Patch exactly, as `patch` does, and yield the grid after each layer. Leaving the loop stops the sweep.

    Parameters
    ----------
    model, pairs, by, direction, metric, verbatim, seed
        As in `patch`. `by` cannot be "feature".

    Returns
    -------
    iterator of PatchUpdate
        One update for each layer that has the patched site. Each has the `layer`, and the `axes` and `effect` of the
        grid so far. The last also has the whole `result`.

    Raises
    ------
    InputError
        As `patch` does. The arguments are validated by this call, before the iteration starts.

    Examples
    --------
    >>> pairs = [{"clean": "one two three", "corrupt": "one two five", "answer": " four", "wrong": " six"}]
    >>> for update in microtome.patch_stream(model, pairs):
    ...     layer_effects = update.effect[update.layer]
    """
    require_one_of("direction", direction, ("denoise", "noise"))
    require_one_of("`by`", by.replace("_", "-"), PATCH_SITE_NAMES)
    examples = read_examples(model, pairs, paired=True, verbatim=verbatim, seed=seed)
    patcher = Patcher(
        model,
        examples,
        PatchGrid(model, examples, by, position_names=None),
        resolve_metric(metric, examples),
        is_denoising=direction == "denoise",
        receivers=None,
        freeze_routing=False,
        noise=None,
    )
    return _iterate_updates(patcher, seed)


def _iterate_updates(patcher: Patcher, seed: int) -> Iterator[PatchUpdate]:
    grid = patcher.grid
    mean_effects = np.full(len(grid.cells), np.nan)
    sweep_effects = []  # [pair, cell] for each sweep
    token_samples = []  # [pair, token, cell] for each sweep
    cell_count = 0
    cells_by_layer = {layer: list(cells) for layer, cells in groupby(grid.cells, key=lambda cell: cell.site.layer)}
    for layers in batched(cells_by_layer, math.ceil(len(cells_by_layer) / _MAX_SWEEP_COUNT), strict=False):
        cells = [cell for layer in layers for cell in cells_by_layer[layer]]
        result = None
        # The context must not span a `yield`, or it would change PyTorch's settings in the caller's code.
        with isolate_torch_state():
            (effects, *metric_values), token_effects = patcher.patch_examples(cells, f"Patching layer {layers[0]}")
            sweep_effects.append(effects)
            if token_effects:
                token_samples.append(token_effects.samples)
            if cell_count + len(cells) == len(grid.cells):
                if token_effects:
                    token_effects = replace(token_effects, samples=_concatenate_cells(token_samples))
                measurements = [_concatenate_cells(sweep_effects), *metric_values]
                result = build_patch_result(patcher, measurements, token_effects, seed=seed)
        mean_effects[cell_count : cell_count + len(cells)] = effects.mean(0, dtype=float)
        for layer in layers:
            cell_count += len(cells_by_layer[layer])
            partial_effects = np.where(np.arange(len(mean_effects)) < cell_count, mean_effects, np.nan)
            layer_result = result if layer == layers[-1] else None
            yield PatchUpdate(layer, grid.axes, scatter_to_grid(partial_effects, grid.missing_mask), layer_result)


def _concatenate_cells(arrays: list[Array]) -> Array:
    """Join [pair, ..., cell] arrays, for the pairs that all have. A sweep of more cells keeps fewer token effects."""
    pair_count = min(map(len, arrays))
    return np.concatenate([array[:pair_count] for array in arrays], axis=-1)
