"""An edge's paths, summed by the attention head that moves them off the source's position.

After the head loadings of "Tracing Attention Computation Through Feature Interactions" (Transformer Circuits, 2025).
A path can pass through several heads. It is assigned to the first that takes it to another position, so each path
counts once, and the heads sum to all of an edge that leaves the source's position.

1. `_propagate_sources`: follow each source forward at its own position, along the residual stream and through
   attention to that same position. This gives its part of the values in each layer.
2. `_backpropagate_targets`: run the pass of `backward_edges.py`, which gives the targets' gradients at each `z`.
3. A cell of a head's pattern carries `pattern[query, key] * (value[key] · gradient[query])`, for `query > key`.

Sources and targets are sets of nodes, so an edge between two supernodes costs as much as one between two nodes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from microtome.core.cancellation import check_cancellation
from microtome.graphs.basis import Basis
from microtome.graphs.head_loadings import HeadLoading
from microtome.graphs.nodes import Nodes
from microtome.model import Site


@dataclass(frozen=True, eq=False)
class SourceSet:
    """Nodes and input tokens, whose vectors are summed."""

    nodes: Nodes
    token_positions: list[int]

    def list_positions(self) -> list[int]:
        """Return the distinct positions of the members, ascending."""
        return sorted({*self.nodes.positions.tolist(), *self.token_positions})


@dataclass(frozen=True, eq=False)
class TargetSet:
    """The pre-activations of `nodes`, each times its entry of `factors`, plus any weighted sum of logits."""

    nodes: Nodes
    factors: Tensor  # [node]
    logit_weights: Tensor | None = None  # [vocabulary]


def split_edges_by_head(
    basis: Basis, sources: Sequence[SourceSet], targets: Sequence[TargetSet], edges: Sequence[tuple[int, int]]
) -> list[list[HeadLoading]]:
    """Return every nonzero head loading of each of `edges`, which are pairs of indices into `sources` and `targets`."""
    device = basis.model.device
    # An entry is one source at one position.
    source_positions = [source.list_positions() for source in sources]
    entry_keys = [(index, position) for index, positions in enumerate(source_positions) for position in positions]
    entry_positions = torch.tensor([position for _, position in entry_keys])
    entries_by_source = list(starmap(slice, pairwise(accumulate(map(len, source_positions), initial=0))))
    values_by_layer = _propagate_sources(basis, sources, entry_keys)
    first_layers = [0 if source.token_positions else int(source.nodes.layers.min()) + 1 for source in sources]
    query_positions = range(basis.start_position, basis.tokens.sequence_length)
    is_later = (entry_positions[:, None] < torch.tensor(query_positions)).to(device)  # [entry, query]

    loadings: list[list[HeadLoading]] = [[] for _ in edges]
    for layer, z_gradients in _backpropagate_targets(basis, targets):
        pattern = basis.linearized.activations[Site("pattern", layer)][basis.start_position :]  # [query, head, key]
        entry_pattern = pattern.permute(1, 2, 0)[:, entry_positions] * is_later  # [head, entry, query]
        for edge_loadings, (source, target) in zip(loadings, edges, strict=True):
            if layer < first_layers[source] or target not in z_gradients:
                continue
            entries = entries_by_source[source]
            products = values_by_layer[layer][:, entries] @ z_gradients[target]  # [head, entry, query]
            cells = products * entry_pattern[:, entries]
            edge_loadings += _sum_cells(layer, cells, source_positions[source], query_positions)
    return loadings


def _sum_cells(layer: int, cells: Tensor, key_positions: list[int], query_positions: range) -> Iterator[HeadLoading]:
    """Yield each head's sum of `cells`, [head, key, query], with the positions of its largest cell."""
    totals = cells.sum((1, 2))
    top_cells = (cells.flatten(1) * totals.sign()[:, None]).argmax(1)
    for head, (total, top_cell) in enumerate(zip(totals.tolist(), top_cells.tolist(), strict=True)):
        if total:
            key_index, query_index = divmod(top_cell, len(query_positions))
            yield HeadLoading(f"{layer}.{head}", total, query_positions[query_index], key_positions[key_index])


def _propagate_sources(
    basis: Basis, sources: Sequence[SourceSet], entry_keys: list[tuple[int, int]]
) -> dict[int, Tensor]:
    """Return each entry's part of the values, [query head, entry, d_head], in each layer."""
    model = basis.model
    linearized = basis.linearized
    entry_indices = {key: entry for entry, key in enumerate(entry_keys)}
    positions = torch.tensor([position for _, position in entry_keys], device=model.device)

    nodes = Nodes.from_parts([source.nodes for source in sources])
    node_keys = [
        (index, position) for index, source in enumerate(sources) for position in source.nodes.positions.tolist()
    ]
    node_entries = torch.tensor([entry_indices[key] for key in node_keys], dtype=torch.long, device=model.device)
    mlp_outputs = torch.zeros(len(entry_keys), model.n_layers, model.d_model, device=model.device)
    for layer, node_indices, layer_nodes in nodes.group_by_layer():
        vectors = basis.compute_output_vectors(layer, layer_nodes)  # [node, output layer, d_model]
        mlp_outputs[:, layer : layer + vectors.shape[1]].index_add_(0, node_entries[node_indices], vectors)

    is_token = [position in sources[index].token_positions for index, position in entry_keys]
    token_vectors = basis.compute_token_vectors()
    stream = token_vectors[positions] * torch.tensor(is_token, device=model.device)[:, None]  # [entry, d_model]
    values_by_layer = {}
    for layer in range(basis.first_layer, model.n_layers):
        stream = linearized.propagate_edits(Site("resid_pre", layer), stream, positions)
        attention = linearized.get_attention(layer)
        values = attention.propagate_to_values(stream, positions)  # [entry, head, d_head]
        values_by_layer[layer] = values.transpose(0, 1)
        self_attention = linearized.activations[Site("pattern", layer)][positions, :, positions]  # [entry, head]
        stream = stream + attention.propagate_from_z(values * self_attention[..., None], positions)
        stream = linearized.propagate_edits(Site("resid_mid", layer), stream, positions)
        stream = linearized.propagate_edits(Site("resid_post", layer), stream + mlp_outputs[:, layer], positions)
    return values_by_layer


def _backpropagate_targets(basis: Basis, targets: Sequence[TargetSet]) -> Iterator[tuple[int, dict[int, Tensor]]]:
    """Yield each layer from the last, with the gradient at its `z`, [head, d_head, query], of each later target.

    The queries begin at `basis.start_position`.
    """
    model = basis.model
    linearized = basis.linearized
    last_layers = [
        int(target.nodes.layers.max()) if target.logit_weights is None else model.n_layers for target in targets
    ]
    # The targets whose backward pass has started are always the first rows.
    target_order = sorted(range(len(targets)), key=lambda index: -last_layers[index])
    start = basis.start_position
    positions = slice(start, None)
    buffer = torch.zeros(len(targets), basis.tokens.sequence_length - start, model.d_model, device=model.device)
    for row, index in enumerate(target_order):
        if (logit_weights := targets[index].logit_weights) is not None:
            buffer[row, -1] = basis.compute_logit_gradients(logit_weights[None])[0]
    nodes = Nodes.from_parts([targets[index].nodes for index in target_order])
    factors = torch.cat([targets[index].factors for index in target_order])
    node_counts = torch.tensor([len(targets[index].nodes) for index in target_order])
    node_rows = torch.repeat_interleave(node_counts).to(model.device)
    node_indices_by_layer = {layer: node_indices for layer, node_indices, _ in nodes.group_by_layer()}

    for layer in reversed(range(basis.first_layer, min(max(last_layers) + 1, model.n_layers))):
        check_cancellation()
        started_count = sum(last_layer >= layer for last_layer in last_layers)
        gradients = linearized.backpropagate_edits(Site("resid_post", layer), buffer[:started_count], positions)
        skip_gradients = basis.backpropagate_skip(layer, gradients)
        mlp_gradients = torch.zeros_like(gradients) if skip_gradients is None else skip_gradients
        if (indices := node_indices_by_layer.get(layer)) is not None:
            node_gradients = basis.compute_input_gradients(layer, nodes[indices]) * factors[indices, None]
            mlp_gradients.index_put_(
                (node_rows[indices], nodes.positions[indices] - start), node_gradients, accumulate=True
            )
        # A parallel layer's MLP reads the layer's input, so its gradients bypass the attention.
        is_parallel = model.layers[layer].is_parallel
        if not is_parallel:
            gradients = linearized.backpropagate_edits(Site("resid_mid", layer), gradients + mlp_gradients, positions)

        attention = linearized.get_attention(layer)
        z_gradients = attention.backpropagate_to_z(gradients, positions)
        yield layer, dict(zip(target_order, z_gradients.permute(0, 2, 3, 1), strict=False))
        value_gradients = attention.apply_transposed_pattern(z_gradients, positions)
        gradients = gradients + attention.backpropagate_from_values(value_gradients, positions)
        if is_parallel:
            gradients += mlp_gradients
        buffer[:started_count] = linearized.backpropagate_edits(Site("resid_pre", layer), gradients, positions)
