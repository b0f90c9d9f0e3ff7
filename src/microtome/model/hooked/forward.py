"""A forward pass that transformers drives, and whose sites are intercepted.

The residual stream passes from layer to layer as a flat token list, as in the fused backend. Each layer gets whole
rows, which combine the recomputed tokens with the cached `resid_pre` of earlier positions, so that a mixer of any kind
sees its true history. A token-wise feed-forward block runs on the recomputed tokens only, and layers below the first
edit are skipped. A model whose layers exchange more than the residual stream runs in full instead.

Only instrumented sites get a handler. It gathers the flat tokens, passes them through `edit_and_record_site`, and
scatters the result back if it has changed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from microtome.core.cancellation import check_cancellation
from microtome.core.errors import InputError
from microtome.model.backend import apply_multiplier
from microtome.model.edits.changes import compute_masked_softmax
from microtome.model.experts import ExpertBlock
from microtome.model.forward import ForwardPass
from microtome.model.hooked.attention import AttentionInterceptor, InputProjection, split_heads
from microtome.model.hooked.interception import (
    Arguments,
    Forward,
    Handler,
    activate_handlers,
    get_main_output,
    replace_main_output,
)
from microtome.model.hooked.rows import PaddedRows
from microtome.model.hooked.stack import StopForward, capture_input
from microtome.model.layout import TokenLayout
from microtome.model.norm import Norm
from microtome.model.sites import Site
from microtome.model.tokens import Tokens
lazy from microtome.model.hooked.network import HookedNetwork

_HEAD_INPUT_SITES = ("q_resid", "k_resid", "v_resid")
# The sites that are computed from the residual stream, up to a branch's input.
_STREAM_SITES = frozendict(attn=("attn_in_scale",), mlp=("mlp_resid", "mlp_in_scale", "mlp_in_unit"))


@dataclass
class DecoderState:
    """What one step of generation leaves for the next."""

    options: dict[str, Any]  # for the model's `forward`, including its cache
    position: int = 0  # of the first token that is not in that cache
    output: Any = None  # the model's latest output
    # That cache has the keys and values before their edits. These are the edited ones, [row, key, head, d_head].
    edited_history: dict[Site, Tensor] = field(default_factory=dict)


class HookedForwardPass(ForwardPass):
    """A `ForwardPass` of a `HookedNetwork`.

    In generation, `token_ids` extends the prompts' ids, and `decoder_state` has the model's own cache.
    """

    def __init__(
        self,
        network: HookedNetwork,
        tokens: Tokens,
        layout: TokenLayout,
        *,
        token_ids: Tensor | None = None,
        decoder_state: DecoderState | None = None,
        **options: Any,
    ) -> None:
        super().__init__(network, tokens, layout, **options)  # type: ignore[arg-type]
        self.hooked_network = network
        self.decoder_state = decoder_state
        self.padded_rows = PaddedRows(layout, decoder_state.position if decoder_state else 0, network.device)
        self.key_count = layout.recompute_mask.shape[1]
        self._token_ids = self.padded_rows.select_token_ids(tokens.ids if token_ids is None else token_ids)
        self._visit_counts = Counter[Site]()

    def embed_tokens(self, token_ids: Tensor | None = None) -> Tensor:
        """Return the input of layer 0, [token, d_model], for `token_ids`, which default to the prompts' ids."""
        if token_ids is not None:
            self._token_ids = self.padded_rows.select_token_ids(token_ids)
        stack = self.hooked_network.stack
        return self._gather_stream(capture_input(stack.layers[0], partial(stack.call_model, self._token_ids)))

    def _gather_stream(self, padded: Tensor) -> Tensor:
        return self.padded_rows.gather_tokens(padded).flatten(1)

    def run_layers(self, resid: Tensor, layers: range | None = None) -> Tensor:
        """Return the residual stream after `layers`, which default to all, given their input `resid`."""
        if layers is None:
            layers = range(self.network.layer_count)
        self._last_run = (resid, layers)
        return self._run_model(resid, layers)

    def decode_tokens(self) -> Tensor:
        """Run the uncached tokens through all layers, which updates `decoder_state`, and return the output."""
        return self._run_model(None, range(self.network.layer_count))

    def _find_reusable_sites(self, first_layer: int) -> set[Site]:
        """Return no sites, because a layer always runs whole."""
        return set()

    def is_site_needed(self, name: str, layer: int) -> bool:
        """Return whether a site exists and must be intercepted. The diagnosis of a NaN needs every site."""
        is_requested = self._checks_every_site or self.is_site_instrumented(name, layer)
        return is_requested and name in self.network.blocks[layer].site_names

    def edit_and_record_site(self, name: str, layer: int, activations: Tensor) -> Tensor:
        """Edit and record a site. An edit's function can call the model's modules, which are then not intercepted."""
        self._visit_counts[Site(name, layer)] += 1
        with activate_handlers({}):
            return super().edit_and_record_site(name, layer, activations)

    def apply_norm(self, name: str, layer: int, norm: Norm | None, inputs: Tensor) -> Tensor:
        """Apply `norm` to flat `inputs` without intercepting it, and visit its sites and then the site `name`."""
        with activate_handlers({}):
            return self._apply_norm(name, layer, norm, inputs)

    def _run_model(self, resid: Tensor | None, layers: range) -> Tensor:
        network = self.hooked_network
        state = self.decoder_state
        self._visit_counts = Counter[Site]()

        def intercept_layer(layer: int, forward: Forward, arguments: Arguments) -> Any:
            nonlocal resid
            if layer < layers.start and network.bound_edits and not network.can_resume:
                # Later layers can depend on more than this one's output, so it needs its bound edits.
                return self._run_hooked_layer(layer, forward, arguments, self._gather_stream(arguments.hidden))[0]
            if layer < layers.start:
                return network.stack.skip_layer(layer, forward, arguments) if network.can_resume else forward(arguments)
            if resid is None:
                resid = self._gather_stream(arguments.hidden)
            output, resid = self._run_hooked_layer(layer, forward, arguments, resid)
            if layer == layers[-1] and state is None:
                raise StopForward
            return output

        handlers: dict[nn.Module, list[Handler]] = {
            module: [partial(intercept_layer, layer)] for layer, module in enumerate(network.stack.layers)
        }
        if state is None:
            network.stack.run_model(self._token_ids, handlers)
        else:
            # The model returns its cache only if it finishes. Its own logits are not used.
            handlers[network.stack.model.get_output_embeddings()] = [
                partial(_skip_unembedding, len(network.unembedding.weight))
            ]
            state.output = network.stack.run_model(self._token_ids, handlers, **state.options)

        assert resid is not None
        self._validate_visits(layers)
        if self._output_indices is not None and layers.stop == network.layer_count:
            resid = resid[self._select_tokens(self._output_indices)]
        return resid

    def _run_hooked_layer(
        self, layer: int, forward: Forward, arguments: Arguments, resid: Tensor
    ) -> tuple[Any, Tensor]:
        """Return the layer's own output, and `resid_post`, [token, d_model]."""
        check_cancellation()
        resid = self.edit_and_record_site("resid_pre", layer, resid)
        if self.hooked_network.can_resume:
            padded = self.padded_rows.combine_tokens(self._cache.get(Site("resid_pre", layer)), resid)
        else:
            padded = self.padded_rows.scatter_tokens(resid, arguments.hidden.flatten(2))
        with activate_handlers(_LayerInterceptor(self, layer, resid).create_handlers()):
            output = forward(arguments.replace_hidden(padded.view_as(arguments.hidden)))
        padded = get_main_output(output)
        resid = self.edit_and_record_site("resid_post", layer, self._gather_stream(padded))
        if not self.hooked_network.can_resume:  # the model may pass this output to other layers too
            output = replace_main_output(
                output, self.padded_rows.scatter_tokens(resid, padded.flatten(2)).view_as(padded)
            )
        return output, resid

    def _validate_visits(self, layers: range) -> None:
        """Raise if the model took another code path than when it was traced, so that an edit could have been missed."""
        for site in (*self._edits, *self._bound_edits, *self._recorded_sites, *self._requested_sites):
            if site.layer in layers and site.name != "final_scale" and self._visit_counts[site] != 1:
                _raise_changed_code_path(site)


def _skip_unembedding(vocabulary_size: int, _forward: Forward, arguments: Arguments) -> Tensor:
    """Return placeholder logits for one token. Computing even those would read the whole unembedding matrix."""
    return arguments.hidden.new_zeros(1, 1, vocabulary_size)


def _apply_to_input(module: nn.Module, forward: Forward, arguments: Arguments) -> Any:
    return forward(arguments.replace_hidden(module(arguments.hidden)))


def _raise_changed_code_path(site: Site) -> NoReturn:
    raise InputError(
        f"For prompts of this length, the model does not compute {site} as it did when it was loaded, so that site "
        "cannot be edited or recorded. Use a site of the residual stream."
    )


class _LayerInterceptor:
    """The handlers of one layer in one pass. `resid_pre` is its input, [token, d_model]."""

    def __init__(self, forward_pass: HookedForwardPass, layer: int, resid_pre: Tensor) -> None:
        self._pass = forward_pass
        self._rows = forward_pass.padded_rows
        self._layer = layer
        self._block = forward_pass.hooked_network.blocks[layer]
        self._resid_pre = resid_pre
        self._mlp_stream = resid_pre  # what the feed-forward block reads
        self._is_flat = False  # whether the running module has the flat token list instead of whole rows
        self._branch_inputs: dict[str, Tensor] = {}
        self._partial_sums: dict[str, Tensor] = {}
        self._head_input_changes: dict[str, Tensor] = {}  # by role: [token, head, d_head]

    def _is_any_needed(self, *names: str) -> bool:
        return any(self._pass.is_site_needed(name, self._layer) for name in names)

    def _visit_site(self, name: str, flat: Tensor) -> Tensor:
        if name not in self._block.site_names:
            return flat
        return self._pass.edit_and_record_site(name, self._layer, flat)

    def create_handlers(self) -> dict[nn.Module, list[Handler]]:
        """Return the handlers that the needed sites require."""
        handlers: dict[nn.Module, list[Handler]] = defaultdict(list)
        for prefix, branch in self._block.branches.items():
            output_sites = [f"{prefix}_out_raw", f"{prefix}_out_scale", f"{prefix}_out"]
            input_sites = [f"{prefix}_in", *_STREAM_SITES[prefix]]
            if prefix == "attn":
                output_sites += ["resid_mid", *_STREAM_SITES["mlp"]]
                input_sites += _HEAD_INPUT_SITES
            if self._is_any_needed(*output_sites):
                for module in branch.multipliers:
                    handlers[module].append(partial(self._intercept_branch_output, prefix, module))
            if self._is_any_needed(*input_sites):
                for module in branch.input_modules:
                    handlers[module].append(partial(self._intercept_branch_input, prefix))
        if attention := self._block.attention:
            if self._is_any_needed("q", "k", "v", "pattern"):
                handlers[attention.module].append(self._intercept_attention)
            for role, projection in attention.input_projections.items():
                if self._is_any_needed(f"{role}_resid"):
                    handlers[projection.module].append(partial(self._add_head_input_change, role, projection.columns))
            if attention.z_module and self._is_any_needed("z"):
                handlers[attention.z_module].append(partial(self._intercept_input, "z"))
        if feed_forward := self._block.branches.get("mlp"):
            if feed_forward.projection_module and self._block.gated_product and torch.is_grad_enabled():
                handlers[feed_forward.projection_module].append(partial(_apply_to_input, self._block.gated_product))
            if feed_forward.projection_module and self._is_any_needed("neurons"):
                handlers[feed_forward.projection_module].append(partial(self._intercept_input, "neurons"))
            for module, experts in self._block.experts.items():
                handlers[module].append(partial(self._intercept_experts, experts))
            # In an additive layer, no mixer can read the feed-forward block's output at the other positions.
            can_skip_tokens = self._pass.hooked_network.can_resume and self._block.is_additive
            if can_skip_tokens and len(self._resid_pre) < self._rows.shape.numel():
                for module in feed_forward.tokenwise_modules:
                    handlers[module].append(self._run_on_flat_tokens)
        return handlers

    # Conversion between a module's tensors and [token, ...].

    def _gather_tokens(self, tensor: Tensor, shape: tuple[int, ...] = (-1,)) -> Tensor:
        if self._is_flat:
            return tensor.reshape(len(self._resid_pre), *shape)
        return self._rows.gather_tokens(tensor.reshape(*self._rows.shape, *shape))

    def _scatter_tokens(self, flat: Tensor, tensor: Tensor) -> Tensor:
        if self._is_flat:
            return flat.to(tensor.dtype, copy=True).reshape(tensor.shape)  # the model could modify it in place
        padded = tensor.reshape(*self._rows.shape, *flat.shape[1:])
        return self._rows.scatter_tokens(flat, padded).reshape(tensor.shape)

    def is_site_instrumented(self, name: str, layer: int, /) -> bool:
        """Return whether a site must be intercepted."""
        return self._pass.is_site_needed(name, layer)

    def edit_and_record_site(self, name: str, _layer: int, tensor: Tensor, /) -> Tensor:
        """Edit and record the site `name`, which is `tensor` in the shape that the model gave it."""
        shape = self._block.get_site_shape(name, self._resid_pre.shape[1], self._pass.key_count)
        flat = self._gather_tokens(tensor, shape)
        edited = self._visit_site(name, flat)
        return tensor if edited is flat else self._scatter_tokens(edited, tensor)

    def _intercept_input(self, name: str, forward: Forward, arguments: Arguments) -> Any:
        return forward(arguments.replace_hidden(self.edit_and_record_site(name, self._layer, arguments.hidden)))

    def _intercept_experts(self, experts: ExpertBlock, forward: Forward, arguments: Arguments) -> Any:
        with experts.expose_sites(self, self._layer):
            return forward(arguments)

    def _run_on_flat_tokens(self, forward: Forward, arguments: Arguments) -> Any:
        """Run a token-wise module on the recomputed tokens. Its output for the others is zero, and is never read."""
        padded = arguments.hidden
        flat = self._gather_tokens(padded)
        self._is_flat = True
        output = forward(arguments.replace_hidden(flat[None] if padded.ndim == 3 else flat))
        self._is_flat = False
        flat_output = get_main_output(output)
        zeros = flat_output.new_zeros(*self._rows.shape, flat.shape[1])
        padded_output = self._rows.scatter_tokens(flat_output.reshape(flat.shape), zeros)
        return replace_main_output(output, padded_output if flat_output.ndim == 3 else padded_output.flatten(0, 1))

    # Branches.

    def _intercept_branch_input(self, prefix: str, forward: Forward, arguments: Arguments) -> Any:
        flat = self._gather_tokens(arguments.hidden)
        if prefix not in self._branch_inputs:  # all modules of a branch share its input
            self._branch_inputs[prefix] = self._compute_branch_input(prefix, flat)
        edited = self._branch_inputs[prefix]
        if edited is not flat:
            arguments = arguments.replace_hidden(self._scatter_tokens(edited, arguments.hidden))
        return forward(arguments)

    def _compute_branch_input(self, prefix: str, flat: Tensor) -> Tensor:
        name = f"{prefix}_in"
        if self._is_any_needed(*_STREAM_SITES[prefix]):
            # The norm is applied again, because both branches of a parallel layer can share one call of it.
            stream = self._resid_pre if prefix == "attn" else self._visit_site("mlp_resid", self._mlp_stream)
            flat = self._pass.apply_norm(
                name, self._layer, self._block.branches[prefix].input_norm, stream.to(flat.dtype)
            )
        else:
            flat = self._visit_site(name, flat)
        if prefix == "attn" and (attention := self._block.attention):
            for role in "qkv":
                if self._is_any_needed(f"{role}_resid"):
                    self._visit_head_inputs(role, attention.input_projections[role])
        return flat

    def _visit_head_inputs(self, role: str, projection: InputProjection) -> None:
        """Give each head a copy of the stream, and store how edits to it change the output of `projection`."""
        weight = projection.linear.weight[projection.columns]  # [head, d_head, d_model]
        stream = self._resid_pre.to(weight.dtype)[:, None]
        head_inputs = self._visit_site(f"{role}_resid", stream.expand(-1, len(weight), -1))
        norm = self._block.attn_in_norm or nn.Identity()
        self._head_input_changes[role] = torch.einsum("thd,hzd->thz", norm(head_inputs) - norm(stream), weight)

    def _add_head_input_change(self, role: str, columns: Tensor, forward: Forward, arguments: Arguments) -> Tensor:
        output = forward(arguments)
        flat = self._gather_tokens(output).index_add(1, columns.flatten(), self._head_input_changes[role].flatten(1))
        return self._scatter_tokens(flat, output)

    def _intercept_branch_output(self, prefix: str, module: nn.Module, forward: Forward, arguments: Arguments) -> Any:
        """Sum the outputs of a branch's modules. The last of them carries any change to the sum."""
        branch = self._block.branches[prefix]
        raw_output = self._gather_tokens(arguments.hidden) if branch.output_norm else None
        output = forward(arguments)
        summand = self._gather_tokens(get_main_output(output))
        multiplier = branch.multipliers[module]
        total = apply_multiplier(summand, multiplier)
        if prefix in self._partial_sums:
            total = self._partial_sums[prefix] + total
        if module is not next(reversed(branch.multipliers)):
            self._partial_sums[prefix] = total
            return output

        is_single = len(branch.multipliers) == 1
        if raw_output is None:
            raw_output = summand if is_single else total
        edited = self._compute_branch_output(prefix, raw_output, total)
        if edited is total:
            return output
        if not is_single or multiplier != 1:
            edited = summand + (edited - total) / multiplier  # exactly `summand` for a token that is not edited
        return replace_main_output(output, self._scatter_tokens(edited, get_main_output(output)))

    def _compute_branch_output(self, prefix: str, raw_output: Tensor, output: Tensor) -> Tensor:
        """Visit the sites from a branch's raw output on, and return what the layer must add to the stream."""
        branch = self._block.branches[prefix]
        edited_raw = self._visit_site(f"{prefix}_out_raw", raw_output)
        if branch.output_norm:
            output = self._pass.apply_norm(f"{prefix}_out", self._layer, branch.output_norm, edited_raw)
        else:
            if edited_raw is not raw_output:
                output = apply_multiplier(edited_raw, branch.multiplier)
            output = self._visit_site(f"{prefix}_out", output)
        if prefix == "mlp" or "resid_mid" not in self._block.site_names:
            return output

        resid_mid = self._resid_pre + output
        self._mlp_stream = self._visit_site("resid_mid", resid_mid)
        return output if self._mlp_stream is resid_mid else output + (self._mlp_stream - resid_mid)

    # Attention.

    def _intercept_attention(self, forward: Forward, arguments: Arguments) -> Any:
        attention = self._block.attention
        assert attention is not None
        editors = {attention.score_index: self._edit_score_factors, attention.value_index: self._edit_value_factors}
        softmax_editors = {}
        if (is_masked := self._pass.compute_masked_keys(self._layer)) is not None:
            if attention.softmax_index is None:
                raise InputError(
                    f"The softmax of layer {self._layer} could not be verified, so `Edit.mask_attention` cannot "
                    "change it. Omit that layer from `layers`."
                )
            softmax_editors[attention.softmax_index] = partial(self._mask_softmax, is_masked, attention.sink_count)
        with AttentionInterceptor(editors, softmax_editors):
            return forward(arguments)

    def _mask_softmax(
        self, is_masked: Tensor, sink_count: int, scores: Tensor, softmax: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `softmax` without the keys in `is_masked`, [token, head, key]. The last scores may be of sinks."""
        padded = split_heads(scores, self._rows.shape[0])  # [sequence, query, head, key or sink]
        keys = self._find_key_range(padded.shape[:2], padded.shape[3] - sink_count)
        flat_mask = pad(is_masked[..., keys], (0, sink_count))
        padded_mask = self._rows.scatter_tokens(flat_mask, torch.zeros_like(padded, dtype=torch.bool))
        return compute_masked_softmax(scores, padded_mask.transpose(1, 2).reshape(scores.shape), softmax)

    def _find_key_range(self, query_shape: tuple[int, ...], key_count: int) -> slice:
        """Return the positions of a pattern's `key_count` keys, after checking its [sequence, query] shape."""
        stop = self._rows.positions.stop
        start = stop - key_count  # a sliding window's cache drops the earliest keys
        if query_shape != self._rows.shape or start < 0:
            _raise_changed_code_path(Site("pattern", self._layer))
        return slice(start, stop)

    def _edit_score_factors(self, q: Tensor, transposed_k: Tensor) -> tuple[Tensor, Tensor]:
        return self._edit_heads("q", q), self._edit_heads("k", transposed_k.mT).mT

    def _edit_value_factors(self, pattern: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        v = self._edit_heads("v", v)
        return self._edit_pattern(pattern), v

    def _edit_heads(self, role: str, operand: Tensor) -> Tensor:
        """Edit the queries, keys or values, whose heads may be repeated, and whose first keys may be from a cache."""
        if not self._is_any_needed(role):
            return operand
        site = Site(role, self._layer)
        sequence_count, position_count = self._rows.shape
        head_count, d_head = self._block.get_site_shape(role, 0, 0)
        repeated = split_heads(operand, sequence_count)  # [sequence, key, repeated head, d_head]
        key_count = repeated.shape[1]
        if repeated.shape[3] != d_head or not position_count <= key_count <= self._rows.positions.stop:
            _raise_changed_code_path(site)
        repeat_count = repeated.shape[2] // head_count
        padded = repeated[:, -position_count:, ::repeat_count]

        flat = self._rows.gather_tokens(padded)
        edited = self._visit_site(role, flat)
        if edited is flat:
            return operand
        padded = self._rows.scatter_tokens(edited, padded)
        if (state := self._pass.decoder_state) and role != "q":
            if site in state.edited_history:
                padded = torch.cat([state.edited_history[site], padded], 1)
            state.edited_history[site] = padded
        return padded[:, -key_count:].repeat_interleave(repeat_count, 2).transpose(1, 2).reshape(operand.shape)

    def _edit_pattern(self, operand: Tensor) -> Tensor:
        if not self._is_any_needed("pattern"):
            return operand
        padded = split_heads(operand, self._rows.shape[0])  # [sequence, query, head, key]
        keys = self._find_key_range(padded.shape[:2], padded.shape[3])
        flat = pad(self._rows.gather_tokens(padded), (keys.start, self._pass.key_count - keys.stop))
        edited = self._visit_site("pattern", flat)
        if edited is flat:
            return operand
        pattern = self._rows.scatter_tokens(edited[..., keys], padded).transpose(1, 2)
        # The causal mask is applied again, so that no edit can make a token attend to a later one.
        return pattern.tril(self._rows.positions.start - keys.start).reshape(operand.shape)
