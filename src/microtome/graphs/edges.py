"""The edges of an attribution graph: the direct effect of every source on every target.

After Ameisen et al. (2025), "Circuit Tracing: Revealing Computational Graphs in Language Models".

A *source* adds a vector to the residual stream: a node, an MLP's reconstruction error, the sum of the untraced nodes,
or a token's embedding. A *target* is a linear function of the residual stream at one layer and position: a node's
pre-activation, or a logit. With attention patterns and norm scales frozen, and every node's activation held constant,
the residual stream is linear in the sources. So

    edge[target, source] = (gradient of the target, where the source writes) · (the source's vector)

summed over layers for a cross-layer feature, which writes in several. A target's edges add up to its value, apart from
biases. Gradients flow through the residual connection, attention's value path and a transcoder's skip connection, but
never through an MLP: a path through another node is that node's own edges. They also pass through the model's
bound edits, whose constant parts are biases. In a contrastive graph, sources and targets are differences from a
baseline prompt, in which the biases cancel: see `contrastive_basis`.

An edge is the same dot product at any layer between its ends, with the source's vector passed forward to that layer
and the target's gradient passed backward to it. `compute_attribution_matrix` meets in the middle, which halves the
number of layers that a vector passes through:

1. `select_nodes`: choose the nodes to trace. Each is both a source (a column) and a target (a row).
2. `edge_endpoints`: compute every source's vector, and each target's gradient at its own layer and position.
3. `_select_split_layer`: find the layer at which the two passes need the fewest multiplications.
4. `forward_edges`: pass the sources below that layer up to it. This gives the edges into the nodes below it.
5. `backward_edges`: pass the other targets down to it. This gives their edges from the sources above it, and then,
   as dot products with the result of step 4, from those below.

The passes are a few explicit matrix multiplications, so they need no autograd graph and no copies of the prompt.
"""

import torch
from torch import Tensor

from microtome.core import progress
from microtome.core.errors import InputError
from microtome.graphs.backward_edges import compute_edge_rows
from microtome.graphs.basis import Basis
from microtome.graphs.edge_endpoints import Sources, Targets
from microtome.graphs.forward_edges import SourceSchedule, build_source_schedule, propagate_sources
from microtome.graphs.matrix import AttributionMatrix, ColumnLayout
from microtome.graphs.node_selection import select_nodes
from microtome.graphs.targets import LogitTargets
from microtome.graphs.transcoder_basis import TranscoderBasis
from microtome.graphs.vector_batches import split_rows
from microtome.model import copy_to_device, require_memory

# The float32 matrix, and the temporaries of pruning.
_BYTES_PER_EDGE = 16
# The forward pass's vectors are kept during the backward pass. This limits them to about 256 MB.
_MAX_FORWARD_ELEMENT_COUNT = 1 << 26


@torch.no_grad()
def compute_attribution_matrix(basis: Basis, logit_targets: LogitTargets, max_nodes: int) -> AttributionMatrix:
    """Compute the edges into at most `max_nodes` nodes, and into `logit_targets`."""
    model = basis.model
    nodes, active_node_count = select_nodes(basis, logit_targets, max_nodes)
    position_major_keys = nodes.positions * model.n_layers + nodes.layers
    nodes = nodes[position_major_keys.argsort(stable=True)]
    is_contrastive = basis.baseline_logits is not None
    columns = ColumnLayout(len(nodes), model.n_layers, basis.tokens.sequence_length, has_attention_block=is_contrastive)
    row_count = len(nodes) + len(logit_targets.token_ids)
    require_memory(_BYTES_PER_EDGE * row_count * columns.column_count, model.device, "This graph", "Lower `max_nodes`.")

    sources = Sources.from_nodes(basis, nodes, columns)
    targets = Targets.from_nodes(basis, nodes, logit_targets.weights)
    schedule = build_source_schedule(basis, sources, nodes)
    split_layer = _select_split_layer(basis, schedule, targets)
    edges = targets.gradients.new_zeros(row_count, columns.column_count)  # [target, source]
    source_blocks = propagate_sources(basis, schedule, targets, split_layer, edges)

    later_rows = targets.layers.argsort(descending=True, stable=True)[: int((targets.layers >= split_layer).sum())]
    position_counts = targets.positions[later_rows] - basis.start_position + 1
    for batch in progress.track_progress(split_rows(later_rows, position_counts, model.device), "Computing edges"):
        batch_edges = compute_edge_rows(
            basis, sources, list(map(targets.select_rows, batch)), split_layer, source_blocks
        )
        for rows, block_edges in zip(batch, batch_edges, strict=True):
            edges.index_copy_(0, copy_to_device(rows, model.device), block_edges)
    _require_finite_edges(basis, edges)
    return AttributionMatrix(edges, columns, nodes, logit_targets, active_node_count)


def compute_logit_edges(basis: Basis, matrix: AttributionMatrix, logit_weights: Tensor) -> Tensor:
    """Return the edges, [target, node], from the nodes of `matrix` to other `logit_weights`, [target, vocabulary]."""
    sources = Sources.from_nodes(basis, matrix.nodes, matrix.columns)
    (edges,) = compute_edge_rows(basis, sources, [Targets.from_logits(basis, logit_weights)], basis.first_layer, [])
    return edges[:, matrix.columns.nodes]


def _select_split_layer(basis: Basis, schedule: SourceSchedule, targets: Targets) -> int:
    """Return the layer at whose input the passes meet. At `basis.first_layer`, there is no forward pass.

    The unit of cost is one vector's pass through one attention layer, or `2 * d_model` dot products of vectors.
    """
    model = basis.model
    length = basis.tokens.sequence_length
    source_layers = schedule.layers
    source_position_counts = length - schedule.positions
    target_position_counts = targets.positions - basis.start_position + 1

    def estimate_cost(split_layer: int) -> float:
        is_earlier = (source_layers < split_layer) & (split_layer > basis.first_layer)  # [source]
        is_later = targets.layers >= split_layer  # [target]
        if int(source_position_counts[is_earlier].sum()) * model.d_model > _MAX_FORWARD_ELEMENT_COUNT:
            return torch.inf
        # A vector is at one position in its first layer.
        forward_costs = (split_layer - 2 - source_layers).clamp(min=0) * source_position_counts
        backward_costs = (targets.layers.clamp(max=model.n_layers - 1) - split_layer) * target_position_counts
        # [position]: the number of sources, and of targets, that have a vector there
        source_counts = schedule.positions[is_earlier].bincount(minlength=length).cumsum(0)
        target_counts = targets.positions[is_later].bincount(minlength=length).flip(0).cumsum(0).flip(0)
        crossing_cost = int(source_counts @ target_counts) / (2 * model.d_model)
        return int(forward_costs[is_earlier].sum() + backward_costs[is_later].sum()) + crossing_cost

    return min(range(basis.first_layer, model.n_layers), key=estimate_cost)


def _require_finite_edges(basis: Basis, edges: Tensor) -> None:
    # NaN propagates to the extrema, and they need no mask as large as the matrix.
    if torch.stack(edges.aminmax()).isfinite().all():
        return
    transcoder = f"the transcoder {basis.dictionary.name} or " if isinstance(basis, TranscoderBasis) else ""
    raise InputError(
        f"The graph's edges contain NaN or infinity. Check {transcoder}the model {basis.model.name} for non-finite "
        "weights, and use dtype float32 if half precision overflows."
    )
