"""The layer loop: the only code that connects a model's modules.

Every activation passes through `ForwardPass.edit_and_record_site`, so no hooks are needed. Activations are flat,
[token, ...]: see `layout.py`. A layer computes these sites, in this order::

    resid_pre -> attn_in -> q, k, v -> pattern -> z -> attn_out_raw -> attn_out
    resid_mid  = resid_pre + attn_out
    mlp_resid -> mlp_in -> neurons -> mlp_out_raw -> mlp_out
    resid_post = resid_mid + mlp_out

A layer with experts has `router_logits -> expert_weights -> expert_out` instead of `neurons`. `mlp_resid` is
`resid_mid`, or `resid_pre` in a parallel layer. Fused kernels are used unless a site inside one is *instrumented*:
edited, recorded, or read by an edit or a metric.

At each site, the network's bound edits apply first. An activation that comes from an earlier pass already has them, so
they skip it.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from microtome.core.cancellation import check_cancellation
from microtome.model.backend import apply_multiplier
from microtome.model.block import Block
from microtome.model.devices import copy_to_device
from microtome.model.edits import Edit
from microtome.model.edits.application import BatchedEdit, ReadCache, group_bound_edits, merge_edits_by_site
from microtome.model.edits.changes import compute_masked_softmax
from microtome.model.experts import call_feed_forward
from microtome.model.finiteness import raise_non_finite_activation, raise_non_finite_edit
from microtome.model.layout import TokenLayout
from microtome.model.network import Network
from microtome.model.norm import Norm
from microtome.model.sites import ATTENTION_INTERIOR, ATTENTION_OUTPUT, MLP_INTERIOR, Site
from microtome.model.tokens import Tokens

# The sites that a cache must contain for later tokens to attend to its tokens.
KV_CACHE_SITES = ("k", "v")
# The sites that a cache must contain for `ForwardPass.resume_from_cache`.
RESUME_SITES = ("resid_pre", *KV_CACHE_SITES, "z", "mlp_out")


class ForwardPass:
    """One run of a flat list of tokens through the layers.

    Parameters
    ----------
    network
        The modules to run.
    tokens
        The prompts, which the rows of `layout` index.
    layout
        The tokens to compute.
    variant_edits
        A list of resolved edits for each variant of `layout`.
    record
        The sites whose activations are stored in `recordings`.
    cache
        The `recordings` of an earlier pass, which the cache indices of `layout` refer to.
    output_indices
        The tokens of the flat list whose output is needed. The others are dropped after the last layer's attention,
        since they can affect no other token from there on.
    row_lengths
        [row]: the lengths that select the rotary tables, if generation has extended `tokens`.
    track_gradients
        Whether to make every recording a node of the autograd graph.
    force_finite_check
        Whether to check the output for NaN and infinity even on an accelerator, where the check synchronizes.
    """

    def __init__(
        self,
        network: Network,
        tokens: Tokens,
        layout: TokenLayout,
        *,
        variant_edits: Sequence[Sequence[Edit]] = (),
        record: Collection[Site] = (),
        cache: Mapping[Site, Tensor] | None = None,
        output_indices: Tensor | None = None,
        row_lengths: Tensor | None = None,
        track_gradients: bool = False,
        force_finite_check: bool = False,
    ) -> None:
        self.network = network
        self.tokens = tokens
        self.token_indices = layout.token_indices  # narrowed to `output_indices` in the last layer
        self.recordings: dict[Site, Tensor] = {}
        self._layout = layout
        self._output_indices = output_indices
        self._recorded_sites = set(record)
        self._track_gradients = track_gradients

        self._edits = merge_edits_by_site(variant_edits)
        self._read_sites = {site for edits in variant_edits for edit in edits if edit.reads for site in edit.read_sites}
        self._bound_edits = group_bound_edits(network.bound_edits.resolve_for_tokens(tokens))
        self._bound_read_sites = set(network.bound_edits.list_read_sites())
        self._requested_sites: Sequence[Site] = ()
        self._read_cache = ReadCache()
        self._preloaded_reads: dict[Site, Tensor] = {}
        self._resumed_site: Site | None = None  # the `resid_pre` that comes from an earlier pass
        self._cache = cache or {}
        self._reused_sites: set[Site] = set()  # copied from the cache, not computed

        # The check is free on a CPU, and float16 overflows often enough to justify it anywhere.
        self._checks_output = force_finite_check or network.device.type == "cpu" or network.dtype == torch.float16
        self._checks_every_site = False
        self._last_run: tuple[Tensor, range] | None = None  # the arguments with which a diagnosis repeats the pass

        if row_lengths is None:
            row_lengths = tokens.lengths
        self._rotations = network.compute_rotations(self.token_indices.positions, row_lengths[self.token_indices.rows])

    def request_activations(self, sites: Sequence[Site]) -> None:
        """Before the pass runs, select the sites that `get_requested_activations` returns."""
        self._requested_sites = self.network.find_sites(sites)

    def get_requested_activations(self) -> list[Tensor]:
        """Return the activations at each requested site, [token, ...], for the same tokens as the pass's output."""
        requested = []
        for site in self._requested_sites:
            activations = self._read_cache.activations[site]
            if site.name == "pattern":  # it gets as many keys as a recording has, however the rows are batched
                activations = pad(activations, (0, self.tokens.sequence_length - activations.shape[-1]))
            requested.append(activations)
        return requested

    def embed_tokens(self, token_ids: Tensor | None = None) -> Tensor:
        """Return the input of layer 0, [token, d_model], for `token_ids`, which default to the prompts' ids."""
        if token_ids is None:
            token_ids = self.tokens.ids
        indices = self.token_indices
        return self.network.embed_tokens(token_ids[indices.rows, indices.positions], indices.positions)

    def run_layers(self, resid: Tensor, layers: range | None = None) -> Tensor:
        """Return the residual stream after `layers`, which default to all, given their input `resid`."""
        if layers is None:
            layers = range(self.network.layer_count)
        self._last_run = (resid, layers)
        for layer in layers:
            check_cancellation()
            resid = self._run_layer(layer, resid)
        return resid

    def compute_final(self, embedding: Tensor | None = None) -> Tensor:
        """Run the whole model from `embedding`, or from the prompts, and return the final norm's output."""
        if embedding is None:
            embedding = self.embed_tokens()
        return self.apply_final_norm(self.run_layers(embedding))

    def resume_layers(self, resid: Tensor, layers: range, reads: Mapping[Site, Tensor]) -> Tensor:
        """Call `run_layers` on `resid`, which is the first layer's `resid_pre` after its bound edits.

        `reads` has the activations, [token, ...], that bound edits read from the parts of the model that are skipped.
        """
        self._resumed_site = Site("resid_pre", layers.start)
        self._preloaded_reads = dict(reads)
        self._read_cache.activations |= reads
        return self.run_layers(resid, layers)

    def resume_from_cache(self, stop: int | None = None) -> Tensor:
        """Run from the first layer that an edit changes or reads, up to layer `stop`, and return the residual stream.

        The cache must contain the sites of `list_resume_sites`, for the same prompts with only the bound edits. It
        must also contain the requested sites, since it supplies those that the pass skips.
        """
        first_layer = min(site.layer for site in (*self._edits, *self._read_sites))
        self._reused_sites = self._find_reusable_sites(first_layer)
        cache_indices = self._layout.flat_cache_indices
        resid = self._cache[Site("resid_pre", first_layer)][cache_indices]
        read_sites = self._bound_read_sites.union(self._requested_sites)
        reads = {site: self._cache[site][cache_indices] for site in read_sites if site.layer <= first_layer}
        return self.resume_layers(resid, range(self.network.layer_count)[first_layer:stop], reads)

    def _find_reusable_sites(self, first_layer: int) -> set[Site]:
        """Return the outputs of the branches of `first_layer` that no edit precedes, which the cache can supply."""
        required_sites = {*self._edits, *self._read_sites}
        site_names = {site.name for site in required_sites if site.layer == first_layer}

        upstream_of_z = {"resid_pre", *ATTENTION_INTERIOR}
        upstream_of_mlp_out = {"resid_pre", *MLP_INTERIOR}
        # A bound edit in the MLP can read the attention of a parallel layer.
        has_bound_reads = any(site.layer == first_layer for site in self._bound_read_sites)
        if has_bound_reads or not self.network.blocks[first_layer].is_parallel:
            upstream_of_mlp_out |= {*ATTENTION_INTERIOR, *ATTENTION_OUTPUT}
        upstream_names = {"z": upstream_of_z, "mlp_out": upstream_of_mlp_out}
        return {Site(name, first_layer) for name, names in upstream_names.items() if site_names.isdisjoint(names)}

    def apply_final_norm(self, resid: Tensor) -> Tensor:
        """Return the final norm's output, which the unembedding reads, after checking that it is finite."""
        final = self._apply_norm("final", self.network.layer_count - 1, self.network.final_norm, resid)
        self.require_finite(final)
        return final

    def require_finite(self, output: Tensor) -> None:
        """If `output` has NaN or infinity, repeat the pass with a check at every site, which raises at the source."""
        if not self._checks_output or self._last_run is None or output.isfinite().all():
            return
        diagnosis = copy.copy(self)
        diagnosis.token_indices = self._layout.token_indices
        diagnosis.recordings = {}
        diagnosis._read_cache = ReadCache()
        diagnosis._read_cache.activations |= self._preloaded_reads
        diagnosis._checks_every_site = True
        with torch.no_grad():
            resid = diagnosis.run_layers(*self._last_run)
            diagnosis._apply_norm("final", self.network.layer_count - 1, self.network.final_norm, resid)

    def is_site_instrumented(self, name: str, layer: int) -> bool:
        """Return whether a site is edited, recorded or read, so that it must be materialized."""
        site = (name, layer)
        return self._is_site_read(site) or site in self._recorded_sites or self._is_site_edited(name, layer)

    def _is_site_read(self, site: tuple[str, int]) -> bool:
        return site in self._read_sites or site in self._bound_read_sites or site in self._requested_sites

    def _is_site_edited(self, name: str, layer: int) -> bool:
        return (name, layer) in self._edits or (name, layer) in self._bound_edits

    def apply_bound_edits(self, site: Site, activations: Tensor) -> Tensor:
        """Return `activations` after the bound edits at `site`, unless an earlier pass has applied those."""
        if site not in self._bound_edits or site == self._resumed_site or site in self._reused_sites:
            return activations
        # Unless the edits are trainable, a bound function's parameters must not start an autograd graph.
        inputs = [activations, *self._read_cache.activations.values()]
        needs_graph = self.network.bound_edits.is_trainable or any(tensor.requires_grad for tensor in inputs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and needs_graph):
            return self._apply_edits(self._bound_edits[site], activations)

    def _apply_edits(self, batched_edits: list[BatchedEdit], activations: Tensor) -> Tensor:
        activations = activations.clone()
        for batched_edit in batched_edits:
            batched_edit.apply_in_place(activations, self.tokens, self.token_indices, self._read_cache)
            if self._checks_every_site and not activations.isfinite().all():
                raise_non_finite_edit(self.network, batched_edit.edit)
        return activations

    def compute_masked_keys(self, layer: int) -> Tensor | None:
        """Return where edits hide a key from a token, [token, head, key], or None if `layer` has no attention mask."""
        site = Site("pattern", layer)
        pattern_edits = (*self._bound_edits.get(site, ()), *self._edits.get(site, ()))
        masks = [batched_edit for batched_edit in pattern_edits if batched_edit.edit.is_attention_mask]
        if not masks:
            return None
        token_shape = self.network.get_site_shape(site, self._layout.recompute_mask.shape[1])
        is_masked = torch.zeros(len(self.token_indices), *token_shape, dtype=torch.bool, device=self.network.device)
        for mask in masks:
            mask.mask_keys_in_place(is_masked, self.tokens, self.token_indices)
        return is_masked

    def edit_and_record_site(self, name: str, layer: int, activations: Tensor) -> Tensor:
        """Apply a site's edits to `activations`, then record and return the result."""
        site = Site(name, layer)
        if self._checks_every_site and not activations.isfinite().all():
            raise_non_finite_activation(self.network, site)
        activations = self.apply_bound_edits(site, activations)
        if site in self._edits:
            activations = self._apply_edits(self._edits[site], activations)
        if site in self._recorded_sites:
            if self._track_gradients:
                activations = _create_autograd_node(activations)
            self.recordings[site] = activations
        if self._is_site_read(site):  # after the node is created, so that its gradient includes the reader's path
            self._read_cache.activations[site] = activations
        return activations

    def _run_layer(self, layer: int, resid: Tensor) -> Tensor:
        """Map `resid_pre` to `resid_post`, both [token, d_model]."""
        block = self.network.blocks[layer]
        cache_indices = self._layout.flat_cache_indices
        resid_pre = self.edit_and_record_site("resid_pre", layer, resid)

        if Site("z", layer) in self._reused_sites:
            z = self._cache[Site("z", layer)][cache_indices]
        else:
            z = self._compute_attention(layer, *self._compute_qkv(layer, resid_pre))

        if self._output_indices is not None and layer == self.network.layer_count - 1:
            output_indices = self._select_tokens(self._output_indices)
            resid_pre = resid_pre[output_indices]
            z = z[output_indices]
            cache_indices = cache_indices[output_indices]

        z = self.edit_and_record_site("z", layer, z)
        attn_out_raw = self.edit_and_record_site("attn_out_raw", layer, block.attn_projection(z.flatten(1)))
        attn_out = self._apply_norm("attn_out", layer, block.attn_out_norm, attn_out_raw, block.attn_multiplier)
        resid_mid = resid_pre + attn_out
        if not block.is_parallel:
            resid_mid = self.edit_and_record_site("resid_mid", layer, resid_mid)

        if Site("mlp_out", layer) in self._reused_sites:
            mlp_out = self.edit_and_record_site("mlp_out", layer, self._cache[Site("mlp_out", layer)][cache_indices])
        else:
            mlp_out = self._compute_mlp(layer, resid_pre if block.is_parallel else resid_mid)
        return self.edit_and_record_site("resid_post", layer, resid_mid + mlp_out)

    def _select_tokens(self, flat_indices: Tensor) -> Tensor:
        """Drop all tokens but those at `flat_indices` from the pass's state, and return the indices on the device."""
        device_indices = copy_to_device(flat_indices, self.network.device)
        self.token_indices = self.token_indices[flat_indices]
        self._read_cache.select_tokens(device_indices)
        return device_indices

    def _compute_qkv(self, layer: int, resid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each [token, head, d_head]."""
        block = self.network.blocks[layer]
        packed_qkv = block.project_qkv(self._apply_norm("attn_in", layer, block.attn_in_norm, resid))
        for role, columns in block.qkv_columns.items():
            if self.is_site_instrumented(f"{role}_resid", layer):
                change = self._compute_head_input_change(layer, role, resid)
                packed_qkv = packed_qkv.index_add(1, columns.flatten(), change.flatten(1))
        return block.unpack_qkv(packed_qkv, self._rotations[layer])

    def _compute_head_input_change(self, layer: int, role: str, resid: Tensor) -> Tensor:
        """Give each head a copy of `resid`, and return how edits to it change `role`, [token, head, d_head].

        Adding this change to the shared projection leaves the unedited heads bit-identical.
        """
        block = self.network.blocks[layer]
        head_count = len(block.qkv_columns[role])
        head_inputs = resid[:, None].expand(-1, head_count, -1)  # [token, head, d_model]
        head_inputs = self.edit_and_record_site(f"{role}_resid", layer, head_inputs)
        norm = block.attn_in_norm or torch.nn.Identity()
        input_change = norm(head_inputs) - norm(resid)[:, None]
        return torch.einsum("thd,hzd->thz", input_change, block.get_input_weight(role))

    def _compute_attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return `z`, [token, head, d_head]."""
        block = self.network.blocks[layer]
        layout = self._layout
        # Each becomes [sequence, head, query or key, d_head].
        q = layout.gather_queries(self.edit_and_record_site("q", layer, q))
        k = layout.gather_keys(self._cache.get(Site("k", layer)), self.edit_and_record_site("k", layer, k))
        v = layout.gather_keys(self._cache.get(Site("v", layer)), self.edit_and_record_site("v", layer, v))

        fused_z = None
        has_plain_softmax = not block.score_softcap and block.sink_scores is None
        if has_plain_softmax and not self._is_site_edited("pattern", layer):
            fused_z = self._compute_fused_attention(block, q, k, v)
            if not self.is_site_instrumented("pattern", layer):
                return layout.flatten_queries(fused_z)

        k, v = _repeat_kv_heads(block, k, v)
        pattern = self._compute_pattern(layer, q, k)
        if fused_z is None:
            z = pattern @ v
        elif pattern.requires_grad:
            z = _replace_gradient(fused_z, pattern @ v)
        else:
            z = fused_z
        return layout.flatten_queries(z)

    def _compute_fused_attention(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return [sequence, head, query, d_head] without materializing the pattern."""
        key_count = k.shape[2]
        window = block.sliding_window
        is_plain_causal = self._layout.is_rectangular and (window is None or window >= key_count)
        mask = None if is_plain_causal else self._layout.get_attention_mask(window)
        # On CUDA, grouped heads with a mask or in float32 would select the kernel that materializes the pattern.
        if q.is_cuda and (mask is not None or q.dtype == torch.float32):
            k, v = _repeat_kv_heads(block, k, v)
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_plain_causal, scale=block.score_scale, enable_gqa=k.shape[1] < q.shape[1]
        )

    def _compute_pattern(self, layer: int, q: Tensor, k: Tensor) -> Tensor:
        """Return the attention pattern after its edits, [sequence, head, query, key]."""
        block = self.network.blocks[layer]
        layout = self._layout
        scores = (q * block.score_scale) @ k.mT
        if block.score_softcap:
            scores = torch.tanh(scores / block.score_softcap) * block.score_softcap
        scores = scores.masked_fill_(~layout.get_attention_mask(block.sliding_window), -torch.inf)
        softmax = partial(_compute_softmax, sink_scores=block.sink_scores)
        if (is_masked := self.compute_masked_keys(layer)) is None:
            pattern = softmax(scores)
        else:
            pattern = compute_masked_softmax(scores, layout.gather_queries(is_masked), softmax)
        if not self.is_site_instrumented("pattern", layer):
            return pattern
        flat_pattern = self.edit_and_record_site("pattern", layer, layout.flatten_queries(pattern))
        # The causal mask is applied again, so that no edit can make a token attend to a later one.
        return layout.gather_queries(flat_pattern) * layout.get_attention_mask(window=None)

    def _compute_mlp(self, layer: int, resid: Tensor) -> Tensor:
        """Return `mlp_out`, [token, d_model]."""
        block = self.network.blocks[layer]
        mlp_resid = self.edit_and_record_site("mlp_resid", layer, resid)
        mlp_in = self._apply_norm("mlp_in", layer, block.mlp_in_norm, mlp_resid)
        if block.feed_forward:
            with block.experts.expose_sites(self, layer) if block.experts else nullcontext():
                mlp_out_raw = call_feed_forward(block.feed_forward, mlp_in)
        else:
            neurons = self.edit_and_record_site("neurons", layer, block.compute_neurons(mlp_in))
            mlp_out_raw = block.require_module(block.mlp_projection, "MLP output projection")(neurons)
        mlp_out_raw = self.edit_and_record_site("mlp_out_raw", layer, mlp_out_raw)
        return self._apply_norm("mlp_out", layer, block.mlp_out_norm, mlp_out_raw, block.mlp_multiplier)

    def _apply_norm(self, name: str, layer: int, norm: Norm | None, inputs: Tensor, multiplier: float = 1.0) -> Tensor:
        """Apply `norm`, if any, and `multiplier`.

        The result is the site `name`, and the norm's interior is `{name}_scale` and `{name}_unit`.
        """
        scale_name = f"{name}_scale"
        unit_name = f"{name}_unit"
        if norm is None:
            outputs = inputs
        elif self.is_site_instrumented(scale_name, layer) or self.is_site_instrumented(unit_name, layer):
            centered = norm.center_input(inputs)
            scale = self.edit_and_record_site(scale_name, layer, norm.compute_scale(inputs))
            unit = self.edit_and_record_site(unit_name, layer, centered * scale)
            outputs = norm.apply_gain_and_bias(unit)
            if not (self._is_site_edited(scale_name, layer) or self._is_site_edited(unit_name, layer)):
                outputs = _replace_gradient(norm(inputs), outputs)
        else:
            outputs = norm(inputs)
        return self.edit_and_record_site(name, layer, apply_multiplier(outputs, multiplier))


def _repeat_kv_heads(block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Give each query head its own copy of the keys and values, [sequence, head, key, d_head]."""
    if block.kv_group_size == 1:
        return k, v
    return k.repeat_interleave(block.kv_group_size, 1), v.repeat_interleave(block.kv_group_size, 1)


def _compute_softmax(scores: Tensor, sink_scores: Tensor | None) -> Tensor:
    """Map `scores`, [sequence, head, query, key], to a pattern, given the scores of any attention sink, [head]."""
    if sink_scores is None:
        return scores.softmax(-1)
    # The sink competes with the keys and has no value, so a row of the pattern sums to less than 1.
    sink_column = sink_scores[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink_column], -1).softmax(-1)[..., :-1]


def _create_autograd_node(activations: Tensor) -> Tensor:
    """Return `activations` as a new node, so that two sites that share one tensor get separate gradients."""
    if activations.requires_grad:
        return activations.view_as(activations)
    return activations.detach().requires_grad_()


def _replace_gradient(fused: Tensor, stepwise: Tensor) -> Tensor:
    """Return exactly `fused`, with the gradient of `stepwise`, which equals it up to rounding.

    Recording a site inside a fused kernel needs a stepwise computation, which rounds differently. Keeping the fused
    values makes the logits independent of what is recorded.
    """
    if not stepwise.requires_grad:
        return fused
    return fused.detach() + (stepwise - stepwise.detach())
