"""`Model.run` and `Model.gradients`: forward and backward passes over whole prompts, in batches that fit in memory."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.model.backend import BaseNetwork
from microtome.model.batching import split_batches
from microtome.model.call_scope import is_outermost_call
from microtome.model.devices import copy_to_device, require_memory, select_by_mask
from microtome.model.edits import Edit
from microtome.model.edits.resolution import resolve_edits
from microtome.model.forward import RESUME_SITES, ForwardPass
from microtome.model.hooked.rows import get_padded_budget_fraction
from microtome.model.inference_tensors import CloneInferenceTensors
from microtome.model.layout import TokenLayout
from microtome.model.readout import LogitReadout, Readout, score_tokens
from microtome.model.sites import Site
from microtome.model.tokens import Tokens
from microtome.model.trace import Gradients, Recordings, Trace


def list_cached_sites(network: BaseNetwork, fused_site_names: Sequence[str]) -> list[Site]:
    """Return the sites to cache for a later pass. The hooked backend rebuilds its rows from `resid_pre` alone."""
    return network.filter_sites(*fused_site_names) if network.backend == "fused" else network.filter_sites("resid_pre")


def list_resume_sites(network: BaseNetwork) -> list[Site]:
    """Return the sites that a cache must contain for `ForwardPass.resume_from_cache`."""
    return [*list_cached_sites(network, RESUME_SITES), *network.bound_edits.list_read_sites()]


def record_trace(
    network: BaseNetwork, tokens: Tokens, sites: list[Site], edits: Sequence[Edit], layers: range, resid: Tensor | None
) -> Trace:
    """Run `layers` from `resid`, or from the embedding if that is None, and record `sites`.

    The weights are frozen, so an autograd graph is built only if `resid` or an edit's tensor requires grad. Bound
    edits count only in the user's own call: the runs inside an analysis treat them as part of the frozen model.

    `resid`, and the output of a run that stops early, are a layer's `resid_pre` after its bound edits. Those edits
    therefore apply once, whether a run resumes from such an output or from a recording.
    """
    if network.bound_edits and torch.is_grad_enabled() and is_outermost_call():
        network = network.create_edited_view(network.bound_edits, is_trainable=True)
    edits = resolve_edits(network, tokens, edits, layers=layers)
    _validate_site_layers(sites, edits, layers)
    recordings = _allocate_recordings(network, tokens, sites)
    output_site = Site("resid_post", layers[-1])
    output = _allocate_recordings(network, tokens, [output_site])[output_site]
    final_shape = (*tokens.ids.shape, network.unembedding.weight.shape[1])  # an output head can change the dimension
    final = output.new_zeros(final_shape) if layers.stop == network.layer_count else None

    for rows in split_batches(network, tokens.lengths, budget_fraction=get_padded_budget_fraction(network)):
        layout = TokenLayout.from_full_rows(tokens, rows, network.device)
        forward_pass = network.create_forward_pass(
            tokens,
            layout,
            variant_edits=[edits],
            record=sites,
            force_finite_check=bool(edits or network.bound_edits) or resid is not None,
        )
        padded_index = forward_pass.token_indices.to_padded_index(network.device)
        if resid is None:
            flat_output = forward_pass.run_layers(forward_pass.embed_tokens(), layers)
        else:
            flat_input = resid[forward_pass.token_indices.to_padded_index(resid.device)].to(output)
            skipped_reads = _record_skipped_reads(network, tokens, layout, layers.start)
            flat_output = forward_pass.resume_layers(flat_input, layers, skipped_reads)
        flat_output = forward_pass.apply_bound_edits(Site("resid_pre", layers.stop), flat_output)

        _scatter_to_padded(flat_output, padded_index, output)
        if final is None:
            forward_pass.require_finite(flat_output)
        else:
            _scatter_to_padded(forward_pass.apply_final_norm(flat_output), padded_index, final)
        for site, padded in recordings.items():
            _scatter_to_padded(forward_pass.recordings[site], padded_index, padded)
    return Trace(network, tokens, recordings, output, final)


def _record_skipped_reads(network: BaseNetwork, tokens: Tokens, layout: TokenLayout, start: int) -> dict[Site, Tensor]:
    """Return the activations, [token, ...], that bound edits read before layer `start`, by running those layers."""
    sites = [site for site in network.bound_edits.list_read_sites() if site.layer < start]
    if not sites:
        return {}
    forward_pass = network.create_forward_pass(tokens, layout, record=sites)
    forward_pass.run_layers(forward_pass.embed_tokens(), range(start))
    return forward_pass.recordings


def _validate_site_layers(sites: list[Site], edits: Sequence[Edit], layers: range) -> None:
    used_sites = list(sites)
    for edit in edits:
        used_sites += [edit.site, *edit.read_sites]
    for site in used_sites:
        if site.layer not in layers:
            raise InputError(
                f"{site} lies outside the layers that run, {layers[0]} to {layers[-1]}. Change `start` or `stop`."
            )


@torch.enable_grad()
def record_gradients(
    network: BaseNetwork, tokens: Tokens, sites: list[Site], edits: Sequence[Edit], readout: Readout
) -> Gradients:
    """Record the activations at `sites`, and the gradient of each row's `readout` with respect to them."""
    edits = resolve_edits(network, tokens, edits)
    batches = split_batches(network, tokens.lengths, backward=True)
    if isinstance(readout, LogitReadout) and len(batches) > 1:
        readout = _linearize_readout(network, tokens, edits, readout)
    activations = _allocate_recordings(network, tokens, sites)
    gradients = _allocate_recordings(network, tokens, sites)
    values = torch.zeros(len(tokens), dtype=torch.promote_types(network.dtype, torch.float32), device=network.device)

    for rows in batches:
        forward_pass = network.create_forward_pass(
            tokens,
            TokenLayout.from_full_rows(tokens, rows, network.device),
            variant_edits=[edits],
            record=sites,
            track_gradients=True,
            force_finite_check=True,
        )
        padded_index = forward_pass.token_indices.to_padded_index(network.device)
        batch_values = compute_row_scores(forward_pass, readout)  # zero in the rows of other batches
        values += batch_values.detach()
        for site, gradient in compute_site_gradients(forward_pass, batch_values).items():
            _scatter_to_padded(forward_pass.recordings[site].detach(), padded_index, activations[site])
            _scatter_to_padded(gradient, padded_index, gradients[site])
    return Gradients(network, tokens, gradients, Recordings(network, tokens, activations), values)


def _linearize_readout(network: BaseNetwork, tokens: Tokens, edits: Sequence[Edit], readout: LogitReadout) -> Readout:
    """Return a readout with the same values and gradients as `readout`, which can score any subset of the rows."""
    with torch.no_grad():
        trace = record_trace(network, tokens, [], edits, range(network.layer_count), resid=None)
    last_final = select_by_mask(trace.final, tokens.last).requires_grad_()  # [row, d_model]
    values = _compute_scalar_scores(network, readout, last_final, torch.arange(len(tokens)), tokens.lengths - 1)
    (gradient,) = torch.autograd.grad(values.sum(), last_final)

    def score_linearized(final: Tensor, rows: Tensor, _positions: Tensor) -> Tensor:
        rows = copy_to_device(rows, final.device)
        return values.detach()[rows] + torch.linalg.vecdot(final - final.detach(), gradient[rows])

    return Readout(tokens.last, score_linearized)


def compute_row_scores(
    forward_pass: ForwardPass, readout: Readout, embedding: Tensor | None = None, *, variant_count: int = 1
) -> Tensor:
    """Run `forward_pass` from `embedding`, or from its prompts, and sum the scores of each row: [variant * row]."""
    forward_pass.request_activations(readout.read_sites)
    all_finals = forward_pass.compute_final(embedding)
    token_indices = forward_pass.token_indices  # the pass may have dropped tokens
    is_scored = readout.scored[token_indices.rows, token_indices.positions]
    rows = token_indices.rows[is_scored]
    positions = token_indices.positions[is_scored]
    final = select_by_mask(all_finals, is_scored)
    activations = [select_by_mask(flat, is_scored) for flat in forward_pass.get_requested_activations()]
    if final.requires_grad:
        # A metric that reads only a site before the tracked ones then has zero gradients, and is still differentiable.
        activations = [tensor.requires_grad_() for tensor in activations]
    scores = _compute_scalar_scores(forward_pass.network, readout, final, rows, positions, activations)
    row_count = len(forward_pass.tokens)
    total_indices = token_indices.variants[is_scored] * row_count + rows
    totals = scores.new_zeros(variant_count * row_count)
    return totals.index_add(0, copy_to_device(total_indices, scores.device), scores)


def compute_site_gradients(forward_pass: ForwardPass, values: Tensor) -> dict[Site, Tensor]:
    """Return the gradient of `values.sum()` at every site that `forward_pass` recorded, each [token, ...]."""
    recordings = forward_pass.recordings
    gradients = torch.autograd.grad(values.sum(), list(recordings.values()), materialize_grads=True)
    return dict(zip(recordings, gradients, strict=True))


def _compute_scalar_scores(
    network: BaseNetwork,
    readout: Readout,
    final: Tensor,
    rows: Tensor,
    positions: Tensor,
    activations: Sequence[Tensor] = (),
) -> Tensor:
    """Score tokens, and validate that the result is one differentiable scalar per token."""
    with CloneInferenceTensors() if final.requires_grad else nullcontext():
        scores = score_tokens(network, readout, final, rows, positions, activations)
    if scores.shape != final.shape[:1]:
        raise InputError(
            f"The function passed as `of` or `metric` returned shape {tuple(scores.shape)}; "
            f"expected ({len(final)},), one number for each row of logits."
        )
    if final.requires_grad and not scores.requires_grad:
        raise InputError(
            "The function passed as `of` or `metric` is not differentiable. Compute it from the logits with PyTorch "
            "operations, without `argmax`, comparisons or `detach`."
        )
    return scores


def _allocate_recordings(network: BaseNetwork, tokens: Tokens, sites: list[Site]) -> dict[Site, Tensor]:
    """Allocate zeros, [row, position, ...], for each site, after checking that they fit in memory."""
    shapes = {site: (*tokens.ids.shape, *network.get_site_shape(site, tokens.sequence_length)) for site in sites}
    required_bytes = sum(map(math.prod, shapes.values())) * network.dtype.itemsize
    require_memory(
        required_bytes, network.device, "Recording these sites", "Record fewer sites, or fewer prompts at a time."
    )
    return {site: torch.zeros(shape, dtype=network.dtype, device=network.device) for site, shape in shapes.items()}


def _scatter_to_padded(flat: Tensor, padded_index: tuple[Tensor, ...], padded: Tensor) -> None:
    """Write `flat`, [token, ...], into `padded`, [row, position, ...]."""
    last_axis_size = flat.shape[-1]  # smaller than that of `padded` for the pattern of a batch of short rows
    padded[..., :last_axis_size][padded_index] = flat.to(padded.dtype)
