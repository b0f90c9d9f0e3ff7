"""A forward pass in which only the edges of a circuit carry the clean prompt, and all others their corrupt values.

*Patching* the edge from a sender to a receiver replaces that sender's term in that receiver's input alone (Conmy et al.
2023, "Towards Automated Circuit Discovery for Mechanistic Interpretability"). When a sender has run, the pass stores
its *change*: its output minus its corrupt output. On its way to a receiver, a change passes through any bound edits.
A receiver's input then has two equal forms:

1. The pass's own residual stream, minus the changes of the receiver's patched edges. Every node must run.
2. The corrupt run's residual stream, plus the changes of its edges in the circuit. Only the senders in the circuit must
   run, so the cost follows the size of the circuit, and not that of the graph.

The second is used unless the two runs differ by more than their senders' outputs: see `_can_start_from_corrupt_stream`.
"""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from microtome.model.devices import copy_to_device
from microtome.model.edge_nodes import HEAD_INPUT_NAMES
from microtome.model.edge_run import EdgeRun
from microtome.model.forward import ForwardPass
from microtome.model.running import compute_row_scores
from microtome.model.sites import EMBEDDING_SITE, Site

# A matrix product does about this many multiplications in the time that a sparse sum reads one element.
_DENSE_SPEEDUP = 16


class EdgePatcher:
    """Runs circuits on the pairs of `edge_run`, with the work that they have in common done once."""

    def __init__(self, edge_run: EdgeRun) -> None:
        self.edge_run = edge_run
        self._corrupt_projections: dict[int, Tensor] = {}  # by layer, [token, column]: filled by the passes
        self._changes = edge_run.allocate_node_vectors(0)  # reused, since fresh memory costs page faults

    @torch.no_grad()
    def run_circuit(self, edges: Tensor) -> Tensor:
        """Return the readout, [row], with all but `edges` patched. `edges` is a set of indices: see `EdgeNodes`."""
        edge_run = self.edge_run
        if self._can_start_from_corrupt_stream:
            senders = edge_run.nodes.decode_edges(edges)[1].unique()
            changes = self._reserve_changes(len(senders))
            forward_pass: _CircuitPass = _SparseCircuitPass(
                edge_run, edges, senders, changes, self._corrupt_projections
            )
        else:
            senders = torch.arange(edge_run.nodes.sender_count)
            forward_pass = _CircuitPass(edge_run, edges, senders, self._reserve_changes(len(senders)))
        return compute_row_scores(forward_pass, edge_run.paired_run.readout)

    def _reserve_changes(self, sender_count: int) -> Tensor:
        if sender_count > len(self._changes):
            del self._changes  # before the larger tensor is allocated
            self._changes = self.edge_run.allocate_node_vectors(sender_count)
        return self._changes[:sender_count]

    @cached_property
    def _can_start_from_corrupt_stream(self) -> bool:
        """Whether every term of a receiver's input that belongs to no sender is the same in all runs."""
        edge_run = self.edge_run
        network = edge_run.network
        bound_edits = network.bound_edits
        edited_sites = {edit.site for edit in bound_edits.layer_edits}
        for layer, block in enumerate(network.blocks):
            has_bias = block.attn_projection.bias is not None or Site("attn_out_raw", layer) in edited_sites
            if block.attn_out_norm and has_bias:  # the norm's scale, which differs between runs, multiplies the bias
                return False
        if bound_edits.list_read_sites() or any(site.name in HEAD_INPUT_NAMES for site in edited_sites):
            return False
        # An edit must select the same tokens on both sides.
        return not bound_edits or (edge_run.has_equal_lengths and bound_edits.can_share_prefixes(edge_run.clean))


class _CircuitPass(ForwardPass):
    """Stores the change of each sender, and subtracts those of the patched edges at each receiver.

    Parameters
    ----------
    edge_run
        The pairs.
    edges
        The circuit.
    senders
        The sorted indices of the senders whose changes are stored. They include every sender of `edges`.
    changes
        [len(senders), token, d_model]: uninitialized memory for those changes.
    """

    def __init__(self, edge_run: EdgeRun, edges: Tensor, senders: Tensor, changes: Tensor) -> None:
        paired_run = edge_run.paired_run
        record = edge_run.recorded_sites
        super().__init__(edge_run.network, edge_run.clean, paired_run.layout, record=record, cache=paired_run.cache)
        self._edge_run = edge_run
        self._nodes = edge_run.nodes
        self._senders = senders
        self._changes = changes
        self._edge_receivers, edge_senders = self._nodes.decode_edges(edges)  # [edge]
        self._edge_changes = torch.searchsorted(senders, edge_senders)  # [edge]: an index into `changes`
        self._edge_slices = _find_site_slices(self._edge_receivers, self._nodes.receiver_slices)
        self._change_slices = _find_site_slices(senders, self._nodes.sender_slices)
        self._propagator = edge_run.create_propagator(self._change_slices)

    def is_site_instrumented(self, name: str, layer: int) -> bool:
        return (name, layer) in self._nodes.receiver_slices or super().is_site_instrumented(name, layer)

    def edit_and_record_site(self, name: str, layer: int, activations: Tensor) -> Tensor:
        site = Site(name, layer)
        if site in self._nodes.receiver_slices:
            self._propagator.advance_to_receiver(self._changes, site)
            corrections = self._compute_corrections(site).transpose(0, 1)  # [token, receiver, d_model]
            return super().edit_and_record_site(name, layer, activations + corrections.reshape(activations.shape))
        activations = super().edit_and_record_site(name, layer, activations)
        # With an output norm, the heads' outputs are known only after its scale.
        if name == ("attn_out_scale" if self.network.blocks[layer].attn_out_norm else "z"):
            self._store_changes(Site("z", layer))
        elif name != "z":
            self._store_changes(site)
        return activations

    def _store_changes(self, site: Site) -> None:
        if site not in self._change_slices:
            return
        site_senders = self._nodes.sender_slices[site]
        heads = self._senders[self._change_slices[site]] - site_senders.start
        has_every_head = len(heads) == site_senders.stop - site_senders.start
        device_heads = None if has_every_head else copy_to_device(heads, self.network.device)
        self._edge_run.write_output_changes(
            site, self.recordings, self._changes[self._change_slices[site]], device_heads
        )

    def _compute_corrections(self, site: Site) -> Tensor:
        """Return what each receiver at `site` adds to the stream that it reads, [receiver, token, d_model]."""
        receivers = self._nodes.receiver_slices[site]
        return self._multiply_changes(self._build_edge_matrix(site, torch.arange(receivers.start, receivers.stop)) - 1)

    def _count_upstream_changes(self, site: Site) -> int:
        return int(torch.searchsorted(self._senders, self._nodes.upstream_counts[site]))

    def _build_edge_matrix(self, site: Site, receivers: Tensor) -> Tensor:
        """Return 1 for each edge of the circuit into `receivers`, which are at `site`: [receiver, upstream change]."""
        edges = self._edge_slices.get(site, slice(0))
        matrix = torch.zeros(len(receivers), self._count_upstream_changes(site), dtype=self.network.dtype)
        matrix[torch.searchsorted(receivers, self._edge_receivers[edges]), self._edge_changes[edges]] = 1
        return matrix

    def _multiply_changes(self, weights: Tensor) -> Tensor:
        """Return the sums of the first changes under `weights`, [receiver, change], as [receiver, token, d_model]."""
        upstream_changes = self._changes[: weights.shape[1]].flatten(1)  # the later ones are still uninitialized
        sums = copy_to_device(weights, self.network.device) @ upstream_changes
        return sums.unflatten(1, self._changes.shape[1:])


class _SparseCircuitPass(_CircuitPass):
    """Runs only the branches with a sender in the circuit, on the corrupt stream plus the changes of their edges.

    `corrupt_projections` caches each layer's packed queries, keys and values of the corrupt stream.
    """

    def __init__(
        self, edge_run: EdgeRun, edges: Tensor, senders: Tensor, changes: Tensor, corrupt_projections: dict[int, Tensor]
    ) -> None:
        super().__init__(edge_run, edges, senders, changes)
        self._corrupt = edge_run.corrupt_output.activations
        self._corrupt_projections = corrupt_projections

    def _run_layer(self, layer: int, resid: Tensor) -> Tensor:
        """Return the input of the logits after the last layer, and otherwise `resid`, which only layer 0 reads."""
        block = self.network.blocks[layer]
        if layer == 0:
            self.edit_and_record_site(*EMBEDDING_SITE, resid)
        if Site("z", layer) in self._change_slices:
            qkv = self._compute_qkv(layer, self._corrupt[Site("resid_pre", layer)])
            z = self.edit_and_record_site("z", layer, self._compute_attention(layer, *qkv))
            if block.attn_out_norm:
                scale = block.attn_out_norm.compute_scale(block.attn_projection(z.flatten(1)))
                self.edit_and_record_site("attn_out_scale", layer, scale)

        corrupt_mlp_resid = self._corrupt[Site("resid_pre" if block.is_parallel else "resid_mid", layer)]
        if Site("mlp_out", layer) in self._change_slices:
            self._compute_mlp(layer, corrupt_mlp_resid)
        if layer < self._nodes.logits_site.layer:
            return resid
        # The stream is rebuilt because a recording of `resid_post` would already have its bound edits.
        resid_mid = (
            corrupt_mlp_resid + self._corrupt[Site("attn_out", layer)] if block.is_parallel else corrupt_mlp_resid
        )
        return self.edit_and_record_site("resid_post", layer, resid_mid + self._corrupt[Site("mlp_out", layer)])

    def _compute_qkv(self, layer: int, resid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Project the corrupt stream `resid`, and then correct only the heads that have an edge in the circuit."""
        block = self.network.blocks[layer]
        if layer not in self._corrupt_projections:
            attn_in = self._apply_norm("attn_in", layer, block.attn_in_norm, resid)
            self._corrupt_projections[layer] = block.project_qkv(attn_in)
        packed_qkv = self._corrupt_projections[layer].clone()
        norm = block.attn_in_norm or torch.nn.Identity()
        normalized_resid = norm(resid)
        for role, columns in block.qkv_columns.items():
            site = Site(f"{role}_resid", layer)
            if site not in self._edge_slices:
                continue
            self._propagator.advance_to_receiver(self._changes, site)
            receivers = self._edge_receivers[self._edge_slices[site]].unique_consecutive()
            heads = copy_to_device(receivers - self._nodes.receiver_slices[site].start, self.network.device)
            input_changes = norm(self._sum_changes(site, receivers).add_(resid)).sub_(normalized_resid)
            head_changes = input_changes @ block.get_input_weight(role)[heads].mT  # [head, token, d_head]
            slots = columns[heads, 0] // block.d_head
            packed_qkv.unflatten(1, (-1, block.d_head)).index_add_(1, slots, head_changes.transpose(0, 1))
        return block.unpack_qkv(packed_qkv, self._rotations[layer])

    def _compute_corrections(self, site: Site) -> Tensor:
        return self._sum_changes(site, torch.tensor([self._nodes.receiver_slices[site].start]))

    def _sum_changes(self, site: Site, receivers: Tensor) -> Tensor:
        """Sum the changes on the edges into each of `receivers`, which are at `site`: [receiver, token, d_model]."""
        if site not in self._edge_slices:
            return self._changes.new_zeros(len(receivers), *self._changes.shape[1:])
        edges = self._edge_slices[site]
        dense_cost = self._count_upstream_changes(site) * (1 + len(receivers) / _DENSE_SPEEDUP)
        if dense_cost < edges.stop - edges.start:
            return self._multiply_changes(self._build_edge_matrix(site, receivers))
        device = self.network.device
        offsets = copy_to_device(torch.searchsorted(self._edge_receivers[edges], receivers), device)
        change_indices = copy_to_device(self._edge_changes[edges], device)
        sums = embedding_bag(change_indices, self._changes.flatten(1), offsets, mode="sum")
        return sums.unflatten(1, self._changes.shape[1:])


def _find_site_slices(nodes: Tensor, site_slices: Mapping[Site, slice]) -> dict[Site, slice]:
    """Return the part of the sorted `nodes` that is at each site of `site_slices`, if it is not empty."""
    bounds = torch.tensor([[site_nodes.start, site_nodes.stop] for site_nodes in site_slices.values()])
    site_bounds = zip(site_slices, torch.searchsorted(nodes, bounds).tolist(), strict=True)
    return {site: slice(start, stop) for site, (start, stop) in site_bounds if start < stop}
