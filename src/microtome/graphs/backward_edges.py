"""The backward pass of `edges.py`, for one batch of targets.

At each layer, from the last:

1. Take dot products with the sources that write at this MLP's output (`store_mlp_edges`).
2. Backpropagate to the layer's input, and start the targets that belong to this layer (`_backpropagate_layer`).

It ends with dot products with the tokens or, at a split layer, with the vectors that the forward pass brought there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from microtome.graphs.basis import Basis
from microtome.graphs.edge_endpoints import Sources, Targets
from microtome.graphs.forward_edges import SourceBlock
from microtome.graphs.vector_batches import VectorBlock, add_attention_paths, apply_stream_edits
from microtome.model import Site


class _TargetBlock(VectorBlock):
    """The gradients of `targets`, which descend by layer, and their `edges`, [target, source]."""

    def __init__(self, basis: Basis, sources: Sources, targets: Targets) -> None:
        positions = slice(basis.start_position, int(targets.positions.max()) + 1)
        super().__init__(basis.linearized, targets.positions, positions)
        self._sources = sources
        self._targets = targets
        self.edges = self.buffer.new_zeros(len(self.buffer), sources.columns.column_count)

    def start_targets(self, layer: int) -> None:
        """Add the targets of `layer`, each with its initial gradient at its own position."""
        new_rows = slice(self.started_count, int((self._targets.layers >= layer).sum()))
        self.flat_buffer.index_copy_(0, self.own_indices[new_rows], self._targets.gradients[new_rows])
        self.started_count = new_rows.stop

    def store_mlp_edges(self, layer: int) -> None:
        """Add to `edges` the dot products of the gradients with the sources at the MLP output of `layer`."""
        if not self.started_count:
            return
        gradients = self.vectors
        positions = self.positions
        edges = self.edges[: self.started_count]
        for run in self._sources.node_outputs[layer].runs:
            if run.position < positions.stop:
                # Accumulated, because a cross-layer feature writes to several layers.
                edges[:, run.nodes].addmm_(gradients[:, run.position - positions.start], run.vectors.T)

        columns = self._sources.columns
        # A view, [target, error or left out, layer, position].
        unexplained_edges = edges[:, columns.unexplained].unflatten(1, (2, columns.layer_count, -1))
        products = gradients.transpose(0, 1) @ self._sources.unexplained[layer, positions]  # [position, target, 2]
        unexplained_edges[:, :, layer, positions] = products.permute(1, 2, 0)

    def store_attention_edges(self, layer: int) -> None:
        """Store in `edges` those from any change of attention in `layer`."""
        changes = self._sources.attention_changes
        if changes is None or not self.started_count:
            return
        # A view, [target, layer, position].
        edges = self.edges[: self.started_count, self._sources.columns.attention].unflatten(1, changes.shape[:2])
        edges[:, layer, self.positions] = torch.linalg.vecdot(self.vectors, changes[layer, self.positions])

    def store_token_edges(self) -> None:
        """Store in `edges` those from the tokens."""
        edges = self.edges[:, self._sources.columns.tokens]  # a view, [target, position]
        edges[:, self.positions] = torch.linalg.vecdot(self.vectors, self._sources.token_vectors[self.positions])

    def store_crossing_edges(self, source_blocks: Sequence[SourceBlock]) -> None:
        """Add to `edges` the dot products of the gradients with each source's vectors, over their common positions."""
        for source_block in source_blocks:
            common_count = self.positions.stop - source_block.positions.start
            if common_count > 0:
                gradients = self.vectors[:, -common_count:].flatten(1)  # [target, common position * d_model]
                vectors = source_block.vectors[:, :common_count].flatten(1)
                self.edges.index_add_(1, source_block.columns, gradients @ vectors.T)


def compute_edge_rows(
    basis: Basis, sources: Sources, batch: Sequence[Targets], split_layer: int, source_blocks: Sequence[SourceBlock]
) -> list[Tensor]:
    """Return the edges, [target, source], into each block of `batch`, whose targets descend to `split_layer` at most.

    `source_blocks` have the earlier sources at the input of `split_layer`, unless that is `basis.first_layer`.
    """
    layer_count = basis.model.n_layers
    blocks = [_TargetBlock(basis, sources, targets) for targets in batch]
    for block in blocks:
        block.start_targets(layer_count)  # the logits
    for layer in reversed(range(split_layer, layer_count)):
        apply_stream_edits(basis.linearized, Site("resid_post", layer), blocks, is_backward=True)
        # Here, the gradients are with respect to the sum that `layer` outputs.
        for block in blocks:
            block.store_mlp_edges(layer)
        _backpropagate_layer(basis, layer, blocks)

    for block in blocks:
        if split_layer > basis.first_layer:
            block.store_crossing_edges(source_blocks)
            continue
        if basis.first_layer:
            block.store_mlp_edges(basis.first_layer - 1)
        block.store_token_edges()
    return [block.edges for block in blocks]


def _backpropagate_layer(basis: Basis, layer: int, blocks: Sequence[_TargetBlock]) -> None:
    """Move the gradients from the residual stream after `layer` to the one before it, and start the layer's targets.

    The residual connection is the identity, so each branch's gradient is added in place.
    """
    skip_gradients = [
        basis.backpropagate_skip(layer, block.vectors) if block.started_count else None for block in blocks
    ]
    # In a parallel layer, the MLP and its nodes read the layer's input, so their gradients bypass its attention.
    # In a serial layer they read attention's output too, so their gradients join first and pass through it.
    is_parallel = basis.model.layers[layer].is_parallel
    if is_parallel:
        _backpropagate_attention(basis, layer, blocks)
    for block, gradients in zip(blocks, skip_gradients, strict=True):
        if gradients is not None:
            block.vectors.add_(gradients)
        block.start_targets(layer)
    if not is_parallel:
        apply_stream_edits(basis.linearized, Site("resid_mid", layer), blocks, is_backward=True)
        _backpropagate_attention(basis, layer, blocks)
    apply_stream_edits(basis.linearized, Site("resid_pre", layer), blocks, is_backward=True)


def _backpropagate_attention(basis: Basis, layer: int, blocks: Sequence[_TargetBlock]) -> None:
    for block in blocks:
        block.store_attention_edges(layer)
    add_attention_paths(basis.linearized, layer, blocks, is_backward=True)
