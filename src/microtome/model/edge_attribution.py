"""Edge attribution: the dot product of each sender's output change with the gradient at each receiver's input.

1. Run the model forward and backward at points between the corrupt and the clean embedding, several in each pass.
2. Average each receiver's gradient over the points.
3. Multiply them by the senders' output changes, in one product [receiver, token * d_model] by [token * d_model, sender]
   for each layer's heads, and one for each MLP.

Giving each head its own copy of the residual stream, for autograd to differentiate, would cost more than the rest of a
pass. Instead, the passes take the gradient `g` at the head's projection, which has `d_head` elements. If the input norm
is `gain * unit + bias` with `unit = scale * center(resid)`, and `W` is the head's weight, the gradient at its input is

    scale * center(gain * (g @ W)) - scale * (g . (W @ (gain * unit))) * unit / d_model

The first term is linear in `scale * g`, so it is summed over the points before the product with `W`. In the second,
`W @ (gain * unit)` is the projection's output minus a constant. So each head's gradient in the residual stream is
computed once, however many points there are.
"""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from microtome.model.batching import compute_token_budget
from microtome.model.block import Block
from microtome.model.devices import copy_to_device
from microtome.model.edge_nodes import HEAD_INPUT_NAMES
from microtome.model.edge_run import SHARED_ATTENTION_INPUT_NAMES, EdgeRun
from microtome.model.forward import ForwardPass
from microtome.model.paired_run import PairedOutput
from microtome.model.running import compute_row_scores
from microtome.model.sites import Site


def compute_edge_scores(edge_run: EdgeRun, fractions: Sequence[float]) -> Tensor:
    """Estimate the change in the readout that each edge carries, summed over the rows.

    Parameters
    ----------
    edge_run
        The pairs.
    fractions
        The points over which gradients are averaged: 0 is the corrupt embedding, and 1 the clean one.

    Returns
    -------
    Tensor
        [edge], in float32 on the CPU.
    """
    nodes = edge_run.nodes
    if list(fractions) != [0]:  # the pass for that point is also the corrupt run
        edge_run.run_both_sides()
    gradients = _ReceiverGradients(edge_run, fractions)
    output_changes = edge_run.allocate_node_vectors(nodes.sender_count)  # clean minus corrupt
    for site, senders in nodes.sender_slices.items():
        edge_run.write_output_changes(site, edge_run.clean_output.activations, output_changes[senders])

    propagator = edge_run.create_propagator(nodes.sender_slices)
    scores = torch.empty(nodes.edge_count, device=output_changes.device)
    for site, upstream_count in nodes.upstream_counts.items():
        if site.name in HEAD_INPUT_NAMES[1:]:
            continue  # scored with the queries, whose edges they follow
        propagator.advance_to_receiver(output_changes, site)
        site_gradients = gradients.get_gradient_sums(site)  # [receiver, token, d_model]
        site_scores = site_gradients.flatten(1) @ output_changes[:upstream_count].flatten(1).T
        scores[nodes.get_edge_slice(site).start :][: site_scores.numel()] = site_scores.flatten()
    return scores.div_(len(fractions)).cpu()


class _ReceiverGradients:
    """The gradient at every receiver's input, summed over the points `fractions`."""

    def __init__(self, edge_run: EdgeRun, fractions: Sequence[float]) -> None:
        self._edge_run = edge_run
        self._input_gradients: dict[Site, Tensor] = {}  # [token, d_model] or [token, head, d_model]
        blocks = edge_run.network.blocks
        self._head_gradients = [_HeadInputGradients(block) for block in blocks]
        # All layers share one tensor, since fresh memory costs page faults.
        self._head_buffer = edge_run.allocate_node_vectors(
            max(block.n_heads + 2 * block.n_kv_heads for block in blocks)
        )

        paired_run = edge_run.paired_run
        corrupt_embedding = paired_run.embed_tokens(edge_run.corrupt)
        clean_embedding = paired_run.embed_tokens(edge_run.clean)
        token_budget = compute_token_budget(edge_run.network, edge_run.clean.sequence_length, backward=True)
        max_point_count = max(1, token_budget // len(clean_embedding))
        for pass_fractions in batched(fractions, max_point_count, strict=False):
            embeddings = torch.stack([corrupt_embedding.lerp(clean_embedding, fraction) for fraction in pass_fractions])
            self._add_gradients(embeddings, is_corrupt_run=pass_fractions == (0,) and edge_run.has_equal_lengths)

    def _add_gradients(self, embeddings: Tensor, *, is_corrupt_run: bool) -> None:
        """Run one pass from `embeddings`, [point, token, d_model]. If it `is_corrupt_run`, it also serves as that."""
        edge_run = self._edge_run
        point_count = len(embeddings)
        forward_pass = _GradientPass(edge_run, point_count, is_recording=is_corrupt_run)
        with torch.enable_grad():
            embedding = embeddings.flatten(0, 1).requires_grad_()
            values = compute_row_scores(forward_pass, edge_run.paired_run.readout, embedding, variant_count=point_count)
            targets = forward_pass.gradient_targets
            gradients = torch.autograd.grad(values.sum(), list(targets.values()), materialize_grads=True)
        if is_corrupt_run:
            activations = {site: recording.detach() for site, recording in forward_pass.recordings.items()}
            edge_run.corrupt_output = PairedOutput(values.detach(), activations)

        def split_points(flat: Tensor) -> Tensor:
            return flat.detach().unflatten(0, (point_count, -1))

        for (site, target), flat_gradient in zip(targets.items(), gradients, strict=True):
            gradient = split_points(forward_pass.pad_gradient(flat_gradient))
            if site.name == "attn_in":
                resid = forward_pass.attention_inputs[site.layer]
                self._head_gradients[site.layer].add_points(split_points(resid), split_points(target), gradient)
            else:
                self._input_gradients[site] = gradient.sum(0) + self._input_gradients.get(site, 0)

    def get_gradient_sums(self, site: Site) -> Tensor:
        """Return [receiver, token, d_model] at `site`, valid until the next call.

        For `q_resid`, the receivers of `k_resid` and `v_resid` follow.
        """
        if site.name not in HEAD_INPUT_NAMES:
            return self._input_gradients[site][None]
        if site not in self._input_gradients:
            return self._head_gradients[site.layer].compute_input_gradients(self._head_buffer)
        role_gradients = [self._input_gradients[Site(name, site.layer)] for name in HEAD_INPUT_NAMES]
        return torch.cat([gradient.transpose(0, 1) for gradient in role_gradients])


class _HeadInputGradients:
    """The gradients at the inputs of one layer's queries, keys and values, in the factors of the module's formula.

    A *slot* is the `d_head` columns of the packed projection that belong to one receiver.
    """

    def __init__(self, block: Block) -> None:
        self._block = block
        self._scaled_gradients: list[Tensor] = []  # [token, column], for each pass: the sum of `scale * g`
        self._unit_coefficients: list[Tensor] = []  # [point, token, slot], for each pass
        self._units: list[Tensor] = []  # [point, token, d_model], for each pass

    def add_points(self, resid: Tensor, packed_qkv: Tensor, gradient: Tensor) -> None:
        """Add one pass. `resid` is [point, token, d_model]; `packed_qkv` and `gradient` are [point, token, column]."""
        block = self._block
        if norm := block.attn_in_norm:
            scale = norm.compute_scale(resid)  # [point, token, 1]
            gradient = gradient * scale
            constant = block.project_qkv(norm.apply_gain_and_bias(torch.zeros_like(resid[0, :1])).to(resid.dtype))
            products = (packed_qkv - constant).mul_(gradient).unflatten(-1, (-1, block.d_head))
            self._unit_coefficients.append(products.sum(-1))
            self._units.append(norm.center_input(resid) * scale)
        self._scaled_gradients = [sum(self._scaled_gradients, gradient.sum(0))]

    def compute_input_gradients(self, buffer: Tensor) -> Tensor:
        """Return the sum over the points, [receiver, token, d_model], in `buffer`: queries, then keys, then values."""
        block = self._block
        role_slots = {role: columns[:, 0] // block.d_head for role, columns in block.qkv_columns.items()}
        slot_gradients = self._scaled_gradients.pop().unflatten(1, (-1, block.d_head)).transpose(0, 1)
        gradients = buffer[: len(slot_gradients)]
        role_gradients = gradients.split([len(slots) for slots in role_slots.values()])
        for (role, slots), outputs in zip(role_slots.items(), role_gradients, strict=True):
            outputs.baddbmm_(slot_gradients[slots], block.get_input_weight(role), beta=0)
        norm = block.attn_in_norm
        if norm is None:
            return gradients

        gradients *= norm.gain
        if norm.subtracts_mean:
            gradients -= gradients.mean(-1, keepdim=True)
        receiver_slots = torch.cat(list(role_slots.values()))
        slot_coefficients = torch.cat(self._unit_coefficients).permute(1, 2, 0)  # [token, slot, point]
        coefficients = slot_coefficients[:, receiver_slots]
        units = torch.cat(self._units).transpose(0, 1)  # [token, point, d_model]
        gradients.transpose(0, 1).baddbmm_(coefficients, units, alpha=-1 / units.shape[-1])
        return gradients


class _GradientPass(ForwardPass):
    """Runs `point_count` copies of the suffixes, and collects the tensors whose gradients are needed.

    Attributes
    ----------
    gradient_targets
        Each receiver's input, before any bound edit there. In a layer in which no bound edit changes or reads the
        input of attention, `attn_in` has the packed projections instead of the three sites with heads.
    attention_inputs
        The `resid_pre` of each such layer.
    """

    def __init__(self, edge_run: EdgeRun, point_count: int, *, is_recording: bool) -> None:
        paired_run = edge_run.paired_run
        layout = paired_run.repeat_layout(point_count)
        is_scored = paired_run.readout.scored[layout.token_indices.rows, layout.token_indices.positions]
        super().__init__(
            edge_run.network,
            edge_run.corrupt if edge_run.has_equal_lengths else edge_run.clean,
            layout,
            record=edge_run.recorded_sites if is_recording else (),
            cache=paired_run.cache,
            output_indices=None if is_recording else is_scored.nonzero()[:, 0],
        )
        self._receiver_sites = edge_run.nodes.receiver_slices
        self.gradient_targets: dict[Site, Tensor] = {}
        self.attention_inputs: dict[int, Tensor] = {}

    def pad_gradient(self, gradient: Tensor) -> Tensor:
        """Return a target's `gradient` at every token. It is zero at those that the last layer drops."""
        token_count = len(self._layout.token_indices)
        if self._output_indices is None or len(gradient) == token_count:
            return gradient
        padded = gradient.new_zeros(token_count, *gradient.shape[1:])
        return padded.index_copy_(0, copy_to_device(self._output_indices, gradient.device), gradient)

    def _should_copy_head_inputs(self, layer: int) -> bool:
        is_instrumented = super().is_site_instrumented
        return any(is_instrumented(name, layer) for name in (*SHARED_ATTENTION_INPUT_NAMES, *HEAD_INPUT_NAMES))

    def is_site_instrumented(self, name: str, layer: int) -> bool:
        return (
            self._should_copy_head_inputs(layer)
            if name in HEAD_INPUT_NAMES
            else super().is_site_instrumented(name, layer)
        )

    def edit_and_record_site(self, name: str, layer: int, activations: Tensor) -> Tensor:
        if (name, layer) in self._receiver_sites:
            activations = activations.view_as(activations)  # a node that the other readers of the stream bypass
            self.gradient_targets[Site(name, layer)] = activations
        return super().edit_and_record_site(name, layer, activations)

    def _compute_qkv(self, layer: int, resid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self._should_copy_head_inputs(layer):
            return super()._compute_qkv(layer, resid)
        block = self.network.blocks[layer]
        packed_qkv = block.project_qkv(self._apply_norm("attn_in", layer, block.attn_in_norm, resid))
        self.attention_inputs[layer] = resid
        self.gradient_targets[Site("attn_in", layer)] = packed_qkv
        return block.unpack_qkv(packed_qkv, self._rotations[layer])
