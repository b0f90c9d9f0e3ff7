"""One prompt's forward pass with its attention patterns and norm scales frozen.

With those frozen, attention, the norms and the unembedding are linear in the residual stream (Ameisen et al. 2025,
"Circuit Tracing: Revealing Computational Graphs in Language Models"). Each `backpropagate_*` method applies the
transpose of one such linear map in closed form: it converts gradients at the map's output to gradients at its input,
for many targets at once and without autograd. Each `propagate_*` method applies the map itself, without its biases.
The MLPs stay nonlinear, and the caller supplies a replacement for them.

The maps include the model's bound edits (see `edits/linearization.py`). A site's activation, and a gradient at it, are
those after its edits.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.model.backend import apply_multiplier
from microtome.model.devices import copy_to_device, select_by_mask
from microtome.model.edits import Edit
from microtome.model.edits.linearization import EditLinearization
from microtome.model.forward import KV_CACHE_SITES, ForwardPass
from microtome.model.freezing import FROZEN_SITES
from microtome.model.layout import TokenLayout
from microtome.model.linearized_attention import LinearizedAttention
from microtome.model.model import Model
from microtome.model.network import require_fused_network
from microtome.model.sites import Site
from microtome.model.skipped_mlps import SkippedMlpPass
from microtome.model.tokens import Tokens


@dataclass(frozen=True)
class SuffixRun:
    """The output of `LinearizedModel.run_suffixes`.

    `activations[site][token_indices[row, position]]` is the activation of one copy of the prompt at one position.
    """

    next_logits: Tensor  # [row, vocabulary], in float32
    activations: dict[Site, Tensor]  # [token, ...]: the unedited prompt, followed by the recomputed tokens
    token_indices: Tensor  # [row, position], on the model's device


@dataclass(frozen=True, eq=False)
class CopiesRun:
    """The output of `LinearizedModel.run_copies`."""

    last_final: Tensor  # [row, d_model]: the final norm's output at the last position
    _recordings: dict[Site, Tensor]  # [row * recomputed position, ...]

    @property
    def activations(self) -> dict[Site, Tensor]:
        """The recording of each site, [row, recomputed position, ...]."""
        return {site: self._split_rows(recording) for site, recording in self._recordings.items()}

    def compute_gradients(self, values: Tensor) -> dict[Site, Tensor]:
        """Return the gradient of `values.sum()` with respect to each of `activations`."""
        gradients = torch.autograd.grad(values.sum(), list(self._recordings.values()), materialize_grads=True)
        return dict(zip(self._recordings, map(self._split_rows, gradients), strict=True))

    def _split_rows(self, flat: Tensor) -> Tensor:
        return flat.unflatten(0, (len(self.last_final), -1))


class LinearizedModel:
    """A model, linearized around one prompt.

    Parameters
    ----------
    model
        The model to run.
    tokens
        One prompt.
    sites
        The sites to record, in addition to `mlp_out`, the patterns and the norm scales.

    Attributes
    ----------
    activations
        The recording of each site, [position, ...], in float32.
    next_logits
        [vocabulary], in float32.
    """

    def __init__(self, model: Model, tokens: Tokens, sites: Iterable[Site]) -> None:
        self.model = model
        self.tokens = tokens
        self._network = require_fused_network(model.network, "Linearizing a model")
        frozen_sites = model.filter_sites("mlp_out", *FROZEN_SITES["patterns"], *FROZEN_SITES["norms"])
        cached_sites = model.filter_sites(*KV_CACHE_SITES)
        trace = model.run(tokens, {*frozen_sites, *cached_sites, *sites})
        self._kv_cache = {site: trace.tensors.pop(site)[0] for site in cached_sites}
        self.activations = {site: recording[0].float() for site, recording in trace.tensors.items()}
        self.next_logits = trace.next_logits[0].float()
        self._last_final = trace.final[0, -1].float()
        self._value_weights: dict[int, Tensor] = {}
        self._edits = EditLinearization(model, tokens, purpose="An attribution graph")

    def has_edits(self, site: Site) -> bool:
        """Return whether a bound edit changes `site`."""
        return self._edits.has_edits(site)

    def backpropagate_edits(self, site: Site, gradient: Tensor, positions: Tensor | slice) -> Tensor:
        """Map a `gradient` at `positions` from after the bound edits at `site` to before them."""
        if not self.has_edits(site):
            return gradient
        return self._edits.backpropagate_gradients(site, gradient, 0, self._list_positions(positions))

    def propagate_edits(self, site: Site, vectors: Tensor, positions: Tensor | slice) -> Tensor:
        """Map `vectors` at `positions` from before the bound edits at `site` to after them, without any offset."""
        if not self.has_edits(site):
            return vectors
        return self._edits.propagate_vectors(site, vectors, 0, self._list_positions(positions))

    def _list_positions(self, positions: Tensor | slice) -> Tensor:
        return torch.arange(self.tokens.sequence_length)[positions] if isinstance(positions, slice) else positions

    @cached_property
    def unembedding_sum(self) -> Tensor:
        """[d_model]: the sum of the unembedding over the vocabulary, in float32."""
        return self._network.unembedding.weight.sum(0, dtype=torch.float32)

    def compute_uncapped_logits(self, token_ids: Tensor) -> Tensor:
        """Return the next-token logits of `token_ids` before any softcap."""
        unembedding = self._network.unembedding
        logits = unembedding.weight[token_ids].float() @ self._last_final
        if unembedding.bias is not None:
            logits = logits + unembedding.bias[token_ids]
        return apply_multiplier(logits, self._network.logit_multiplier)

    def backpropagate_logits(self, logit_weights: Tensor) -> Tensor:
        """Map weights on the uncapped next-token logits, [target, vocabulary], to the last position's residual stream.

        The result is [target, d_model].
        """
        unembedding = self._network.unembedding.weight
        # The weight that most tokens share is applied separately, since a sum over the vocabulary would round it away.
        common_weight = logit_weights.median(1, keepdim=True).values  # [target, 1]
        specific_weights = logit_weights - common_weight
        (token_ids,) = specific_weights.any(0).nonzero(as_tuple=True)  # usually only the targets' own tokens
        if 2 * len(token_ids) < len(unembedding):
            specific_weights = specific_weights[:, token_ids]
            unembedding = unembedding[token_ids.to(unembedding.device)]
        specific_gradient = (specific_weights.to(unembedding) @ unembedding).float()
        common_gradient = common_weight * self.unembedding_sum
        final_scale = self.activations[Site("final_scale", self.model.n_layers - 1)][-1]
        gradient = apply_multiplier(specific_gradient + common_gradient, self._network.logit_multiplier)
        return self._network.final_norm.fold_into_weight(gradient) * final_scale

    def get_attention(self, layer: int) -> LinearizedAttention:
        """Return the linear map of the layer's attention."""
        return LinearizedAttention(self, self._network.blocks[layer], layer, self._value_weights)

    def get_norm_scale(self, site: Site, positions: Tensor | slice) -> Tensor:
        """Return the frozen scale, [position, 1], of the norm whose output is `site`."""
        return self.activations[Site(f"{site.name}_scale", site.layer)][positions]

    def propagate_mlp_input(self, site: Site, vectors: Tensor, positions: slice) -> Tensor:
        """Map `vectors` at `positions` from the residual stream before an MLP's norm to `site`, one of its inputs."""
        if site.name == "resid_mid":
            return vectors
        layer = site.layer
        norm = self._network.blocks[layer].mlp_in_norm
        vectors = self.propagate_edits(Site("mlp_resid", layer), vectors, positions)
        if norm and site.name != "mlp_resid":
            unit_vectors = norm.center_input(vectors) * self.get_norm_scale(Site("mlp_in", layer), positions)
            unit_vectors = self.propagate_edits(Site("mlp_in_unit", layer), unit_vectors, positions)
            vectors = unit_vectors * norm.gain.to(vectors) if site.name == "mlp_in" else unit_vectors
        return self.propagate_edits(site, vectors, positions) if site.name == "mlp_in" else vectors

    def backpropagate_mlp_input(self, site: Site, gradient: Tensor, positions: Tensor | slice) -> Tensor:
        """Map a `gradient` at `positions` from `site`, an input of an MLP, to the residual stream before its norm."""
        if site.name == "resid_mid":
            return gradient
        layer = site.layer
        norm = self._network.blocks[layer].mlp_in_norm
        if site.name == "mlp_in":
            gradient = self.backpropagate_edits(site, gradient, positions)
        if norm and site.name != "mlp_resid":
            unit_site = Site("mlp_in_unit", layer)
            # `mlp_in_unit` follows the centering and the scale, and precedes the gain.
            unit_gradient = gradient * norm.gain.to(gradient) if site.name == "mlp_in" else gradient
            unit_gradient = self.backpropagate_edits(unit_site, unit_gradient, positions)
            gradient = norm.center_input(unit_gradient) * self.get_norm_scale(Site("mlp_in", layer), positions)
        return self.backpropagate_edits(Site("mlp_resid", layer), gradient, positions)

    def backpropagate_mlp_output(self, site: Site, gradient: Tensor, positions: slice) -> Tensor:
        """Map a `gradient` at `positions` from the residual stream to `site`, an output of an MLP."""
        if site.name != "mlp_out_raw":
            return gradient
        block = self._network.blocks[site.layer]
        gradient = self.backpropagate_edits(Site("mlp_out", site.layer), gradient, positions)
        gradient = apply_multiplier(gradient, block.mlp_multiplier)
        norm = block.mlp_out_norm
        if not norm:
            return gradient
        return norm.fold_into_weight(gradient) * self.get_norm_scale(Site("mlp_out", site.layer), positions)

    def propagate_mlp_output(self, site: Site, vectors: Tensor, positions: Tensor | slice) -> Tensor:
        """Return what `vectors` at `positions` of `site`, an output of an MLP, add to the residual stream."""
        if site.name == "mlp_out":
            return vectors
        block = self._network.blocks[site.layer]
        vectors = apply_multiplier(vectors, block.mlp_multiplier)
        if norm := block.mlp_out_norm:
            vectors = norm.apply_without_bias(vectors, self.get_norm_scale(Site("mlp_out", site.layer), positions))
        return self.propagate_edits(Site("mlp_out", site.layer), vectors, positions)

    def run_suffixes(self, start_positions: Tensor, edits: Sequence[Edit], sites: Collection[Site]) -> SuffixRun:
        """Run the original, nonlinear model on edited copies of the prompt, reusing the unedited prefix of each.

        Parameters
        ----------
        start_positions
            [row]: the first position to recompute in each copy. No edit may change an earlier one.
        edits
            The edits, whose rows index the copies.
        sites
            The sites to record. Each must be in `activations`.
        """
        network = self._network
        copies, layout = self._build_copies_layout(start_positions)
        forward_pass = ForwardPass(network, copies, layout, variant_edits=[edits], record=sites, cache=self._kv_cache)
        last_final = select_by_mask(forward_pass.compute_final(), copies.last[layout.recompute_mask])
        return SuffixRun(
            next_logits=network.unembed_all(last_final).float(),
            activations={
                site: torch.cat([self.activations[site], recording])
                for site, recording in forward_pass.recordings.items()
            },
            token_indices=copy_to_device(layout.table_indices, network.device),
        )

    def run_copies(
        self,
        row_count: int,
        start_position: int,
        start_layer: int,
        edits: Sequence[Edit],
        sites: Collection[Site] = (),
        *,
        skip_mlps: bool = False,
    ) -> CopiesRun:
        """Run the nonlinear model on edited copies of the prompt, from one position and one layer on.

        The result is differentiable with respect to the edits' tensors and the recordings.

        Parameters
        ----------
        row_count
            The number of copies, which the rows of `edits` index.
        start_position, start_layer
            The first position and layer to recompute. `activations` must have that layer's `resid_pre`.
        edits
            The edits. Those in earlier layers are ignored.
        sites
            The sites to record. Those in earlier layers are ignored.
        skip_mlps
            Compute only the inputs of the MLPs, whose outputs are then zero unless `edits` replace them.
        """
        network = self._network
        if read_sites := network.bound_edits.list_read_sites():
            raise InputError(
                f"A contrastive graph cannot pass through a bound edit that reads {read_sites[0]}. Bind one without "
                "`reads`, or measure effects with `patch` or `ablate`."
            )
        copies, layout = self._build_copies_layout(torch.full((row_count,), start_position))
        forward_pass = (SkippedMlpPass if skip_mlps else ForwardPass)(
            network,
            copies,
            layout,
            variant_edits=[edits],
            record=sites,
            cache=self._kv_cache,
            track_gradients=torch.is_grad_enabled(),
        )
        resid = self.activations[Site("resid_pre", start_layer)][start_position:].to(network.dtype)
        resid = forward_pass.resume_layers(resid.repeat(row_count, 1), range(start_layer, network.layer_count), {})
        last_final = select_by_mask(forward_pass.apply_final_norm(resid), copies.last[layout.recompute_mask])
        return CopiesRun(last_final, forward_pass.recordings)

    def _build_copies_layout(self, start_positions: Tensor) -> tuple[Tokens, TokenLayout]:
        """Return copies of the prompt, and a layout that recomputes each from its entry of `start_positions`, [row]."""
        positions = torch.arange(self.tokens.sequence_length)
        recompute_mask = positions >= start_positions[:, None]  # [row, position]
        layout = TokenLayout(
            torch.arange(len(start_positions)),
            recompute_mask,
            self._network.device,
            cache_indices=positions.expand_as(recompute_mask),
            cache_size=len(positions),
        )
        return self.tokens.select_rows(torch.zeros_like(start_positions)), layout
