"""Where attribution's error comes from.

1. Compare each head's exact ablation effect with three estimates: attribution (the change times the gradient),
   integrated gradients, and relevance patching (RelP).
2. Group attribution's error by depth, and by whether a head's effect is mostly direct.
3. Measure it again under treatments that remove curvature: freezing the attention patterns, the norm scales or the
   MLPs, and shrinking the change.

An estimate or a treatment that the model does not support is omitted, and listed.

Rezaei Jafari et al. (2025), "RelP: Faithful and Efficient Circuit Discovery in Language Models via Relevance Patching".
"""

from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from microtome.core.arrays import Array
from microtome.core.correlation import correlate_ranks
from microtome.core.errors import InputError, NonFiniteError
from microtome.core.head_grid import Head, rank_heads
from microtome.core.statistics import Estimate, estimate_statistic
from microtome.model import (
    FROZEN_SITES,
    Edit,
    Model,
    Site,
    build_freeze_edits,
    compute_midpoints,
    filter_downstream_edits,
)
from microtome.successor_heads.list_task import ListTask
from microtome.successor_heads.question_results import AttributionErrors

_TREATED_HEADS_PER_HALF = 6
_INTEGRATION_STEP_COUNT = 3
_FREEZE_TREATMENTS: dict[str, Collection[str]] = {
    **{f"{kind} frozen": [kind] for kind in FROZEN_SITES},
    "all three frozen": FROZEN_SITES,
}
_SCALE_TREATMENTS = {"half the change": 0.5, "a tenth of the change": 0.1}


def measure_attribution_errors(task: ListTask, mean_name: str) -> AttributionErrors:
    """Compare the estimates with `task.exact_drops[mean_name]`, which must have been measured."""
    exact = task.exact_drops[mean_name]  # [row, head], as is each estimate
    attribution = task.estimate_drops(mean_name)
    integrated_gradients = {site: _integrate_gradients(task, mean_name, site) for site in task.z_sites}
    estimates = {
        "attribution": attribution,
        "integrated gradients": task.estimate_drops(mean_name, integrated_gradients),
    }
    unavailable = []
    if (relp_gradients := _compute_relp_gradients(task)) is None:
        unavailable.append("RelP")
    else:
        estimates["RelP"] = task.estimate_drops(mean_name, relp_gradients)

    first_late_layer = task.model.n_layers // 2
    heads = _select_treated_heads(task.axis.expand_to_grid(exact.mean(0)), first_late_layer)
    treated_attribution = _select_heads(task, attribution, heads)
    treatments = {"as it is": _estimate_relative_error(treated_attribution, _select_heads(task, exact, heads))}
    overflowed = []
    for name, frozen_kinds in _FREEZE_TREATMENTS.items():
        if not _can_freeze(task.model, frozen_kinds):
            unavailable.append(name)
            continue
        try:
            treatments[name] = _measure_frozen_error(task, mean_name, heads, frozen_kinds)
        except NonFiniteError:
            # With its norms frozen, a gated MLP amplifies a change quadratically in every layer.
            overflowed.append(name)
    for name, scale in _SCALE_TREATMENTS.items():
        scaled_drops = _measure_scaled_drops(task, mean_name, heads, scale)
        treatments[name] = _estimate_relative_error(scale * treated_attribution, scaled_drops)

    group_masks = _group_heads(task, mean_name, first_late_layer)
    return AttributionErrors(
        by_layer={method: _estimate_layer_errors(task, drops, exact) for method, drops in estimates.items()},
        by_method={method: _estimate_relative_error(drops, exact) for method, drops in estimates.items()},
        correlations={method: correlate_ranks(drops.mean(0), exact.mean(0)) for method, drops in estimates.items()},
        by_group={
            group: _estimate_relative_error(attribution[:, mask], exact[:, mask]) for group, mask in group_masks.items()
        },
        treatments=treatments,
        overflowed=overflowed,
        treated_heads=list(map(str, heads)),
        unavailable=unavailable,
    )


def _compute_relp_gradients(task: ListTask) -> dict[Site, Tensor] | None:
    """Return the gradients under RelP's rules, or None if the model has a module for which there is no rule."""
    with ExitStack() as stack:
        try:
            stack.enter_context(task.model.enable_relp_gradients())
        except InputError:
            return None
        return task.compute_gradients(task.z_sites)


def _can_freeze(model: Model, kinds: Collection[str]) -> bool:
    """Return whether every layer has the sites that freeze `kinds`."""
    attention_layers = [layer for layer in model.layers if layer.mixer_kind == "attention"]
    feed_forward_layers = [layer for layer in model.layers if layer.feed_forward_kind]
    is_freezable = {
        "patterns": all(layer.has_site("pattern") for layer in attention_layers),
        "norms": model.backend == "fused",  # the hooked backend cannot tell whether it exposes every norm
        "MLPs": bool(feed_forward_layers) and all(layer.has_site("mlp_out") for layer in feed_forward_layers),
    }
    return all(is_freezable[kind] for kind in kinds)


def _integrate_gradients(task: ListTask, mean_name: str, site: Site) -> Tensor:
    """Return the mean gradient at `site` as all its heads move to their means together."""
    z_change = task.compute_z_change(mean_name, site)
    gradients = []
    for fraction in compute_midpoints(_INTEGRATION_STEP_COUNT):
        partial_ablation = Edit.shift(site, fraction * z_change)
        gradients.append(task.compute_gradients([site], [partial_ablation])[site])
    return torch.stack(gradients).mean(0)


def _select_treated_heads(mean_drops: Array, first_late_layer: int) -> list[Head]:
    """Return the strongest heads of each half of the model, which account for most of both effect and error."""
    ranked_heads = rank_heads(np.abs(mean_drops))
    early_heads = [head for head in ranked_heads if head.layer < first_late_layer]
    late_heads = [head for head in ranked_heads if head.layer >= first_late_layer]
    return early_heads[:_TREATED_HEADS_PER_HALF] + late_heads[:_TREATED_HEADS_PER_HALF]


def _select_heads(task: ListTask, drops: Array, heads: list[Head]) -> Array:
    """Index `drops`, [row, head], to give [row, index into `heads`]."""
    return drops[:, [task.axis.heads.index(head) for head in heads]]


def _measure_frozen_error(task: ListTask, mean_name: str, heads: list[Head], frozen_kinds: Collection[str]) -> Estimate:
    """Return attribution's error in `heads`, with `frozen_kinds` frozen in both the estimate and the ablation."""
    freeze_edits = build_freeze_edits(task.model, task.tokens, frozen_kinds)
    interventions = [
        task.build_ablation(mean_name, head) + filter_downstream_edits(freeze_edits, Site("z", head.layer))
        for head in heads
    ]
    gradients = task.compute_gradients(task.z_sites, freeze_edits)
    exact = task.measure_drops(interventions)
    estimated = _select_heads(task, task.estimate_drops(mean_name, gradients), heads)
    return _estimate_relative_error(estimated, exact)


def _measure_scaled_drops(task: ListTask, mean_name: str, heads: list[Head], scale: float) -> Array:
    """Return the drop when each of `heads` moves the fraction `scale` of the way to its mean, [row, head]."""
    interventions = []
    for head in heads:
        site = Site("z", head.layer)
        interventions.append([Edit.shift(site, scale * task.compute_z_change(mean_name, site), heads=head.head)])
    return task.measure_drops(interventions)


def _group_heads(task: ListTask, mean_name: str, first_late_layer: int) -> dict[str, Array]:
    """Return a [head] mask for each group that is not empty. A head without a direct drop is grouped only by depth."""
    total_drops = task.exact_drops[mean_name].mean(0)
    direct_grid = task.direct_axis.expand_to_grid(task.direct_drops[mean_name].mean(0))
    indirect_sizes = np.abs(total_drops - task.axis.select_from_grid(direct_grid))
    half_sizes = np.abs(total_drops) / 2
    is_early = task.axis.layer_indices < first_late_layer
    masks = {
        "early": is_early,
        "late": ~is_early,
        "mostly indirect": indirect_sizes > half_sizes,
        "mostly direct": indirect_sizes <= half_sizes,
    }
    return {group: mask for group, mask in masks.items() if mask.any()}


def _estimate_layer_errors(task: ListTask, estimated: Array, exact: Array) -> list[Estimate]:
    """Return the error in each layer. It is undefined in a layer without heads."""
    layer_masks = [task.axis.layer_indices == layer for layer in range(task.model.n_layers)]
    return [
        _estimate_relative_error(estimated[:, mask], exact[:, mask]) if mask.any() else Estimate(np.nan, None, None)
        for mask in layer_masks
    ]


def _estimate_relative_error(estimated: Array, exact: Array) -> Estimate:
    """Estimate the heads' summed absolute error over their summed absolute effect, after averaging over rows."""

    def compute_ratio(means: Array) -> float:
        error_sum, effect_sum = np.abs(means).reshape(2, -1).sum(1)
        return error_sum / effect_sum if effect_sum else np.nan

    samples = np.stack([estimated - exact, exact], 1)  # [row, 2, ...]
    return estimate_statistic(compute_ratio, samples, source="attribution's error")
