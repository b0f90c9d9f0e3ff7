"""Linear estimates of patching effects.

The estimates compute `(source activation - base activation) . gradient` for all cells at once. They differ in the
gradient:

- Attribution patching takes it at the base run (Nanda 2023, "Attribution Patching: Activation Patching at Industrial
  Scale").
- Integrated gradients average it along the line between the two prompts' embeddings (Sundararajan et al. 2017,
  "Axiomatic Attribution for Deep Networks").
- Relevance patching, RelP, replaces it with layer-wise relevance propagation (Rezaei Jafari et al. 2025, "RelP:
  Faithful and Efficient Circuit Discovery in Language Models via Relevance Patching").

In a mixture of experts, a gradient follows the routing weights of the selected experts, but not a change of selection.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from microtome.causal.experts import RecordedRouting
from microtome.causal.patching.exact import BatchEffects
from microtome.causal.patching.patch_grid import PatchGrid
from microtome.causal.patching.runs import PatchRun, record_source
from microtome.model import AlignedRows, PairedOutput, PairedRun, Site, copy_to_device


def estimate_cells(
    base: PatchRun,
    source: PatchRun,
    grid: PatchGrid,
    masks: Tensor,
    *,
    method: str,
    point_count: int,
    frozen_routing: RecordedRouting | None,
) -> BatchEffects:
    """Estimate the effect of each cell of `grid` at the tokens of its entry in `masks`, [mask, row, position]."""
    sites = grid.sites
    paired_run = _create_paired_run(base, source)
    source_output = _run_source(paired_run, base, source, sites)
    if method == "integrated":
        base_output = paired_run.run_forward(base.tokens, sites)
        gradients = _integrate_gradients(paired_run, base, source, sites, point_count)
    else:
        with base.model.enable_relp_gradients() if method == "relp" else nullcontext():
            base_output = _compute_base_gradients(paired_run, base, sites, frozen_routing)
        gradients = base_output.gradients

    site_attributions = {}  # each [token, head], with one head at a site that has no such axis
    for site in sites:
        change = source_output.activations[site] - base_output.activations[site]
        site_attributions[site] = (change * gradients[site]).float().sum(-1).view(len(change), -1)
    window_attributions = [
        torch.stack([site_attributions[member] for member in grid.list_window_sites(site)]).sum(0) for site in sites
    ]
    attributions = torch.cat(window_attributions, 1).cpu()  # [token, layer * head]

    padded_attributions = torch.zeros(*masks.shape[1:], attributions.shape[1])  # [row, position, layer * head]
    padded_attributions[paired_run.token_rows, paired_run.token_positions] = attributions
    effects = torch.einsum("rph,mrp->rhm", padded_attributions, masks.float()).flatten(1)  # [row, cell]
    return BatchEffects(effects[:, None], base_output.values[:, None], source_output.values[:, None])


def _create_paired_run(base: PatchRun, source: PatchRun) -> PairedRun:
    aligned_rows = None
    if not base.side.has_equal_lengths:
        aligned_rows = AlignedRows(source.tokens, source.suffix_mask, source.readout, base.side.other_positions)
    return PairedRun(base.model, base.tokens, base.suffix_mask, base.readout, aligned_rows)


def _select_suffixes(paired_run: PairedRun, recordings: dict[Site, Tensor]) -> dict[Site, Tensor]:
    """Convert recordings, [row, position, ...], to the flat list of `paired_run`, [token, ...]."""
    return {site: values[paired_run.token_rows, paired_run.token_positions] for site, values in recordings.items()}


def _run_source(paired_run: PairedRun, base: PatchRun, source: PatchRun, sites: Sequence[Site]) -> PairedOutput:
    """Return the source's metric, and its activations at the counterparts of the base's suffix tokens."""
    if base.side.has_equal_lengths and source.model is base.model:
        return paired_run.run_forward(source.tokens, sites)
    activations, values = record_source(base, source, sites)
    return PairedOutput(values, _select_suffixes(paired_run, activations))


def _integrate_gradients(
    paired_run: PairedRun, base: PatchRun, source: PatchRun, sites: Sequence[Site], point_count: int
) -> dict[Site, Tensor]:
    """Return the mean gradient along the line from the base's embeddings to the source's, including their noise."""
    start = paired_run.embed_tokens(base.tokens)
    end = paired_run.embed_tokens(source.tokens)
    # The base's model adds its own noise at every point, so the end point cancels it.
    for noise, sign in ((base.noise, -1), (source.noise, 1)):
        if noise is not None:
            token_noise = noise[paired_run.token_rows, paired_run.token_positions].to(end.dtype)
            end = end + sign * copy_to_device(token_noise, end.device)
    return paired_run.integrate_gradients(base.tokens, start, end, sites, point_count)


def _compute_base_gradients(
    paired_run: PairedRun, base: PatchRun, sites: Sequence[Site], frozen_routing: RecordedRouting | None
) -> PairedOutput:
    """Return the activations and gradients of the base run. Frozen routing weights are constants in it."""
    if frozen_routing is None:
        return paired_run.compute_gradients(base.tokens, sites)
    output = base.model.gradients(base.tokens, sites, base.readout, frozen_routing.freeze_edits)
    activations = _select_suffixes(paired_run, output.activations.tensors)
    return PairedOutput(output.values, activations, _select_suffixes(paired_run, output.tensors))
