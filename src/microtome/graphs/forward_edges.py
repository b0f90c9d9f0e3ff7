"""The forward pass of `edges.py`, for the sources below the split layer. It is the transpose of `backward_edges.py`.

Each source has its own copy of the residual stream, which starts at zero. At each layer, from the first:

1. Pass the streams through attention, and start the sources that write at its output.
2. Take dot products with the gradients of this layer's nodes, which are their incoming edges.
3. Add what the sources write at the MLP's output. A cross-layer feature does so in every later layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core import progress
from microtome.graphs.basis import Basis
from microtome.graphs.edge_endpoints import SiteVectors, Sources, Targets
from microtome.graphs.nodes import Nodes
from microtome.graphs.vector_batches import VectorBlock, add_attention_paths, apply_stream_edits, split_rows
from microtome.model import Site, copy_to_device

# Sources write at two steps in each layer: attention's output, and then the MLP's.
_STEP_COUNT_PER_LAYER = 2


def _get_attention_step(layer: int) -> int:
    return _STEP_COUNT_PER_LAYER * layer


def _get_mlp_step(layer: int) -> int:
    return _STEP_COUNT_PER_LAYER * layer + 1


@dataclass(frozen=True, eq=False)
class SourceSchedule:
    """When and where each source writes. The tokens write at the step before the first layer.

    Attributes
    ----------
    columns, steps, positions
        [source], on the CPU: each source that is not zero, its first step and its position.
    outputs_by_step
        The vectors that are written at each step.
    """

    columns: Tensor
    steps: Tensor
    positions: Tensor
    outputs_by_step: dict[int, list[SiteVectors]]

    @property
    def layers(self) -> Tensor:
        """[source]: the last layer whose attention a source does not pass through."""
        return self.steps // _STEP_COUNT_PER_LAYER


def build_source_schedule(basis: Basis, sources: Sources, nodes: Nodes) -> SourceSchedule:
    """Order the vectors of `sources`, whose first columns are `nodes`, by the step at which they are written."""
    layout = sources.columns
    all_layers = range(layout.layer_count)
    errors, left_out = sources.unexplained.unbind(-1)
    # Each block has its first column, its vectors, [step, position, d_model], and its steps.
    blocks = [
        (layout.tokens.start, sources.token_vectors[None], [_get_mlp_step(basis.first_layer - 1)]),
        (layout.errors.start, errors, list(map(_get_mlp_step, all_layers))),
        (layout.left_out.start, left_out, list(map(_get_mlp_step, all_layers))),
    ]
    if sources.attention_changes is not None:
        blocks.append((layout.attention.start, sources.attention_changes, list(map(_get_attention_step, all_layers))))

    outputs_by_step = {_get_mlp_step(layer): [outputs] for layer, outputs in enumerate(sources.node_outputs)}
    columns = [torch.arange(len(nodes))]
    steps = [_STEP_COUNT_PER_LAYER * nodes.layers.cpu() + _get_mlp_step(0)]
    positions = [nodes.positions.cpu()]
    for first_column, vectors, block_steps in blocks:
        is_source = vectors.any(-1).cpu()  # [step, position]
        is_source[:, : basis.start_position] = False
        for index, step in enumerate(block_steps):
            step_column = first_column + index * layout.sequence_length
            outputs = SiteVectors.from_positions(step_column, vectors[index], is_source[index])
            if len(outputs.indices):
                outputs_by_step.setdefault(step, []).append(outputs)
            columns.append(outputs.indices)
            steps.append(torch.full_like(outputs.indices, step))
            positions.append(outputs.positions)
    return SourceSchedule(torch.cat(columns), torch.cat(steps), torch.cat(positions), outputs_by_step)


class SourceBlock(VectorBlock):
    """What the sources at `indices` of `schedule`, which ascend by step, have added to the residual stream.

    `columns`, [source], is on the model's device.
    """

    def __init__(self, basis: Basis, schedule: SourceSchedule, indices: Tensor, column_count: int) -> None:
        row_positions = schedule.positions[indices]
        super().__init__(basis.linearized, row_positions, slice(int(row_positions.min()), basis.tokens.sequence_length))
        self._outputs_by_step = schedule.outputs_by_step
        self._steps = schedule.steps[indices]
        self.columns = copy_to_device(schedule.columns[indices], basis.model.device)
        self._rows_by_column = torch.full((column_count,), -1)
        self._rows_by_column[schedule.columns[indices]] = torch.arange(len(indices))

    def add_outputs(self, step: int) -> None:
        """Add what the sources write at `step`, which starts those that have not written before."""
        if step not in self._outputs_by_step:
            return
        for outputs in self._outputs_by_step[step]:
            rows = self._rows_by_column[outputs.indices]
            (entries,) = (rows >= 0).nonzero(as_tuple=True)
            if len(entries):
                entries, rows = copy_to_device(torch.stack([entries, rows[entries]]), self.buffer.device)
                self.flat_buffer.index_add_(0, self.own_indices[rows], outputs.vectors.index_select(0, entries))
        self.started_count = int((self._steps <= step).sum())

    def store_node_edges(self, edges: Tensor, targets: SiteVectors) -> None:
        """Store in `edges`, [target, source in this block], the dot products with the gradients of `targets`."""
        start = self.positions.start
        for run in targets.runs:
            if run.position >= start and self.started_count:
                edges[run.nodes, : self.started_count] = run.vectors @ self.vectors[:, run.position - start].T


def propagate_sources(
    basis: Basis, schedule: SourceSchedule, targets: Targets, split_layer: int, edges: Tensor
) -> list[SourceBlock]:
    """Store in `edges` those into the nodes below `split_layer`, and return the sources at that layer's input."""
    if split_layer == basis.first_layer:
        return []
    targets_by_layer = {layer: targets.select_layer(layer) for layer in range(basis.first_layer, split_layer)}
    source_order = schedule.steps.argsort(stable=True)
    source_order = source_order[schedule.layers[source_order] < split_layer]
    position_counts = basis.tokens.sequence_length - schedule.positions[source_order]
    all_blocks = []
    for batch in progress.track_progress(split_rows(source_order, position_counts, edges.device), "Passing sources"):
        blocks = [SourceBlock(basis, schedule, indices, edges.shape[1]) for indices in batch]
        edges_by_block = {block: edges.new_zeros(len(edges), len(block.columns)) for block in blocks}
        for block in blocks:
            block.add_outputs(_get_mlp_step(basis.first_layer - 1))
        for layer, layer_targets in targets_by_layer.items():
            _propagate_layer(basis, layer, layer_targets, edges_by_block)
        for block, block_edges in edges_by_block.items():
            edges.index_copy_(1, block.columns, block_edges)
        all_blocks += blocks
    return all_blocks


def _propagate_layer(basis: Basis, layer: int, targets: SiteVectors, edges_by_block: dict[SourceBlock, Tensor]) -> None:
    """Move the vectors from the input of `layer` to its output, and store the edges into `targets`."""
    blocks = list(edges_by_block)
    apply_stream_edits(basis.linearized, Site("resid_pre", layer), blocks, is_backward=False)
    # In a parallel layer, the MLP and its nodes read the layer's input. In a serial one, attention's output too.
    is_parallel = basis.model.layers[layer].is_parallel
    if not is_parallel:
        _propagate_attention(basis, layer, blocks)
        apply_stream_edits(basis.linearized, Site("resid_mid", layer), blocks, is_backward=False)
    skip_outputs = []
    for block, edges in edges_by_block.items():
        block.store_node_edges(edges, targets)
        skip_outputs.append(
            basis.propagate_skip(layer, block.vectors, block.positions) if block.started_count else None
        )
    if is_parallel:
        _propagate_attention(basis, layer, blocks)
    for block, output in zip(blocks, skip_outputs, strict=True):
        if output is not None:
            block.buffer[: len(output)].add_(output)
        block.add_outputs(_get_mlp_step(layer))
    apply_stream_edits(basis.linearized, Site("resid_post", layer), blocks, is_backward=False)


def _propagate_attention(basis: Basis, layer: int, blocks: list[SourceBlock]) -> None:
    add_attention_paths(basis.linearized, layer, blocks, is_backward=False)
    for block in blocks:
        block.add_outputs(_get_attention_step(layer))
