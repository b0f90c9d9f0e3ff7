"""The two ends of a graph's edges: the vector that each source writes, and the gradient that each target reads."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from microtome.graphs.basis import Basis
from microtome.graphs.matrix import ColumnLayout
from microtome.graphs.nodes import Nodes
from microtome.model import copy_to_device, find_true_indices


@dataclass(frozen=True, eq=False)
class NodeRun:
    """The vectors of consecutive nodes at one position."""

    position: int
    nodes: slice  # of the matrix's rows or columns; contiguous, because nodes are sorted by position and then by layer
    vectors: Tensor  # [node, d_model]


@dataclass(frozen=True, eq=False)
class SiteVectors:
    """The vectors that some sources write, or some targets read, at one site. The indices are on the CPU."""

    indices: Tensor  # [vector], ascending: the columns of sources, or the rows of targets
    positions: Tensor  # [vector]
    vectors: Tensor  # [vector, d_model]

    @classmethod
    def from_positions(cls, first_column: int, vectors: Tensor, is_source: Tensor) -> Self:
        """Select from `vectors`, [position, d_model], whose columns are consecutive, those of the mask `is_source`."""
        (positions,) = is_source.nonzero(as_tuple=True)
        return cls(first_column + positions, positions, vectors[copy_to_device(positions, vectors.device)])

    @cached_property
    def runs(self) -> list[NodeRun]:
        """The vectors by position. They must be those of nodes."""
        indices = self.indices.tolist()
        runs = []
        start = 0
        for position, group in groupby(self.positions.tolist()):
            stop = start + len(list(group))
            runs.append(NodeRun(position, slice(indices[start], indices[stop - 1] + 1), self.vectors[start:stop]))
            start = stop
        return runs


@dataclass(frozen=True, eq=False)
class Sources:
    """The vector that each column of the matrix adds to the residual stream."""

    columns: ColumnLayout
    node_outputs: list[SiteVectors]  # for each layer, the nodes that write to its MLP output
    unexplained: Tensor  # [layer, position, d_model, 2]: the error, and the sum of the untraced nodes
    attention_changes: Tensor | None  # [layer, position, d_model], in a contrastive graph
    token_vectors: Tensor  # [position, d_model]

    @classmethod
    def from_nodes(cls, basis: Basis, nodes: Nodes, columns: ColumnLayout) -> Self:
        """Compute every source's vector. `nodes` must be sorted by position and then by layer."""
        decomposition = basis.decompose_mlp_outputs()
        node_outputs = _compute_node_outputs(basis, nodes)
        # What the untraced nodes write is the sum over all active nodes, minus the traced ones.
        left_out = decomposition.node_sum  # [layer, position, d_model]
        if basis.baseline_logits is None and len(nodes) == basis.count_active_nodes():
            left_out.zero_()  # every node is traced, so only rounding error would remain
        else:
            for layer_left_out, outputs in zip(left_out, node_outputs, strict=True):
                positions = copy_to_device(outputs.positions, left_out.device)
                layer_left_out.index_add_(0, positions, outputs.vectors, alpha=-1)
        return cls(
            columns=columns,
            node_outputs=node_outputs,
            unexplained=torch.stack([decomposition.error, left_out], -1),
            attention_changes=basis.compute_attention_changes(),
            token_vectors=basis.compute_token_vectors(),
        )


def _compute_node_outputs(basis: Basis, nodes: Nodes) -> list[SiteVectors]:
    """Return, for each layer, what `nodes` write to its MLP output."""
    model = basis.model
    layers = nodes.layers.cpu()
    positions = nodes.positions.cpu()
    output_layers = torch.arange(model.n_layers)[:, None]
    # [output layer, node]
    is_writing = layers <= output_layers if basis.is_cross_layer else layers == output_layers
    ranks = copy_to_device(is_writing.cumsum(1) - 1, model.device)  # among the nodes that write to the layer
    outputs = []
    for layer_mask in is_writing:
        (columns,) = layer_mask.nonzero(as_tuple=True)
        vectors = torch.empty(len(columns), model.d_model, device=model.device)
        outputs.append(SiteVectors(columns, positions[columns], vectors))
    for layer, columns, layer_nodes in nodes.group_by_layer():
        output_vectors = basis.compute_output_vectors(layer, layer_nodes)  # [node, output layer, d_model]
        for output_layer, vectors in enumerate(output_vectors.unbind(1), start=layer):
            outputs[output_layer].vectors.index_copy_(0, ranks[output_layer, columns], vectors)
    return outputs


@dataclass(frozen=True, eq=False)
class Targets:
    """Rows of the matrix, with the layer and the position at which each one reads the residual stream."""

    layers: Tensor  # [target], on the CPU; a logit's layer is `n_layers`
    positions: Tensor  # [target], on the CPU
    gradients: Tensor  # [target, d_model]: with respect to the residual stream that the target reads

    @classmethod
    def from_logits(cls, basis: Basis, logit_weights: Tensor) -> Self:
        """Return a target after the last layer, at the last position, for each of `logit_weights`."""
        target_count = len(logit_weights)
        return cls(
            layers=torch.full((target_count,), basis.model.n_layers),
            positions=torch.full((target_count,), basis.tokens.sequence_length - 1),
            gradients=basis.compute_logit_gradients(logit_weights),
        )

    @classmethod
    def from_nodes(cls, basis: Basis, nodes: Nodes, logit_weights: Tensor) -> Self:
        """Return every row of the matrix: `nodes`, followed by `logit_weights`, [target, vocabulary]."""
        node_gradients = torch.zeros(len(nodes), basis.model.d_model, device=basis.model.device)
        for layer, rows, layer_nodes in nodes.group_by_layer():
            node_gradients[rows] = basis.compute_input_gradients(layer, layer_nodes)
        logits = cls.from_logits(basis, logit_weights)
        return cls(
            layers=torch.cat([nodes.layers.cpu(), logits.layers]),
            positions=torch.cat([nodes.positions.cpu(), logits.positions]),
            gradients=torch.cat([node_gradients, logits.gradients]),
        )

    def select_rows(self, rows: Tensor) -> Self:
        """Return the targets at `rows`, which are on the CPU."""
        gradients = self.gradients[copy_to_device(rows, self.gradients.device)]
        return type(self)(self.layers[rows], self.positions[rows], gradients)

    def select_layer(self, layer: int) -> SiteVectors:
        """Return the gradients of the targets in `layer`."""
        is_in_layer = self.layers == layer
        gradients = self.gradients[find_true_indices(is_in_layer, self.gradients.device)]
        return SiteVectors(is_in_layer.nonzero()[:, 0], self.positions[is_in_layer], gradients)
