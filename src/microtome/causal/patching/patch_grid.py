"""The grid of activations that a patching sweep patches, one cell at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from microtome.causal.effect_grid import Axis
from microtome.causal.grid_memory import require_grid_memory
from microtome.core.errors import InputError
from microtome.core.registry import PATCH_SITE_NAMES, require_analysis
from microtome.data.pair_sides import PairSide
from microtome.data.position_names import parse_position_names
from microtome.data.positions import NamedPositions
from microtome.data.task import TaskBatch
from microtome.data.task_examples import Example
from microtome.model import Model, Site

# The values of `by` that have a position axis even if no position is named.
_POSITION_GRIDS = ("head-position", "mlp-position", "attention-position", "resid")


@dataclass(frozen=True, slots=True)
class PatchCell:
    """The activations that one intervention patches."""

    site: Site
    head: int | None  # or the expert; None if the site has no such axis
    mask_index: int  # into the result of `PatchGrid.build_position_masks`
    window_sites: tuple[Site, ...]  # `site`, and the same site in the other layers of its window


class PatchGrid:
    """A layer axis, a head or expert axis if the site has one, and a position axis if the arguments require one.

    Attributes
    ----------
    by
        The normalized kind of grid.
    sites
        The patched site in each layer that has it.
    axes
        The axes.
    missing_mask
        [*axes]: whether the model lacks each cell.
    cells
        The other cells, in row-major order.
    """

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        by: str,
        position_names: Sequence[str | int] | None,
        *,
        noise_names: Sequence[str] = (),
        layer_window: int = 1,
    ) -> None:
        self.by = by.replace("_", "-")
        require_analysis(model, "patch", by=self.by)
        self.sites = model.find_sites(PATCH_SITE_NAMES[self.by])
        self._layer_window = layer_window
        self.axes = [Axis.from_count("Layer", model.n_layers)]

        site_shapes = [model.get_site_shape(site) for site in self.sites]
        has_head_axis = len(site_shapes[0]) == 2
        head_counts = [shape[0] if has_head_axis else 1 for shape in site_shapes]
        if has_head_axis and layer_window > 1:
            raise InputError(
                f"`layer_window` {layer_window} cannot be used with `by` {self.by}: equal indices in different layers "
                "are unrelated. Pass `by` as resid, mlp, mlp-position, mixer or attention-position."
            )
        if has_head_axis:
            head_axis_name = "Head" if max(head_counts) == model.n_heads else "Key-value head"
            self.axes.append(Axis.from_count("Expert" if self.by == "expert" else head_axis_name, max(head_counts)))

        mask_count = 1
        self._positions: NamedPositions | None = None
        if self.by in _POSITION_GRIDS or parse_position_names(position_names):
            self._positions = NamedPositions(model, examples, position_names, noise_names)
            mask_count = len(self._positions.labels)
            self.axes.append(Axis("Position", self._positions.labels))

        advice = "Pass fewer `pairs` or `positions`, or a `by` with fewer cells."
        require_grid_memory(sum(head_counts) * mask_count, len(examples), advice)
        self.cells: list[PatchCell] = []
        missing_mask = np.ones((model.n_layers, max(head_counts), mask_count), dtype=bool)
        for site, head_count in zip(self.sites, head_counts, strict=True):
            missing_mask[site.layer, :head_count] = False
            window_sites = self.list_window_sites(site)
            for head, mask_index in np.ndindex(head_count, mask_count):
                self.cells.append(PatchCell(site, head if has_head_axis else None, mask_index, window_sites))
        self.missing_mask = missing_mask.reshape([len(axis.labels) for axis in self.axes])

    def list_window_sites(self, site: Site) -> tuple[Site, ...]:
        """Return the sites in the window centered on `site`. A window of even size has one more layer before it."""
        first_layer = site.layer - self._layer_window // 2
        return tuple(member for member in self.sites if first_layer <= member.layer < first_layer + self._layer_window)

    def build_position_masks(self, task: TaskBatch, side: PairSide) -> Tensor:
        """Return the tokens of `side` that each position selects, [mask, row, position]."""
        if self._positions is None:
            return side.tokens.non_padding_mask[None]
        return self._positions.build_masks(task, side)
