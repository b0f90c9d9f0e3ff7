"""The vectors that the passes of `edges.py` carry: one for each source or target, at each position that it needs.

A *row* is a source in the forward pass, and a target in the backward pass. Attention is causal, so a source needs no
earlier positions and a target no later ones. Rows that need about the same positions form a `VectorBlock`, and a
*batch* of blocks passes through each weight matrix in one multiplication.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core.cancellation import check_cancellation
from microtome.model import LinearizedModel, Site, copy_to_device


@dataclass(frozen=True)
class _VectorLimits:
    min_per_block: int  # a smaller block is inefficient, so it also takes rows that need more positions
    max_per_batch: int


_CPU_LIMITS = _VectorLimits(min_per_block=250, max_per_batch=8000)
_GPU_LIMITS = _VectorLimits(min_per_block=32_000, max_per_batch=64_000)


def _get_limits(device: torch.device) -> _VectorLimits:
    return _CPU_LIMITS if device.type == "cpu" else _GPU_LIMITS


def split_rows(rows: Tensor, position_counts: Tensor, device: torch.device) -> list[list[Tensor]]:
    """Divide `rows`, which need `position_counts`, into batches of blocks. Each block keeps the order of `rows`."""
    limits = _get_limits(device)
    sorted_counts, order = position_counts.sort(stable=True)
    counts = sorted_counts.tolist()
    batches: list[list[Tensor]] = []
    free_count = 0  # of vectors, in the last batch
    start = 0
    for stop in range(1, len(counts) + 1):
        if stop < len(counts):
            # A further position lengthens every row of the block, so that is the best point to split.
            limit = limits.min_per_block if counts[stop] > counts[stop - 1] else limits.max_per_batch
            if (stop - start) * counts[stop] <= limit:
                continue
        vector_count = (stop - start) * counts[stop - 1]
        if vector_count > free_count:
            batches.append([])
            free_count = limits.max_per_batch
        batches[-1].append(rows[order[start:stop].sort().values])
        free_count -= vector_count
        start = stop
    return batches


class VectorBlock:
    """The vectors of some rows at `positions`, which start at zero. The rows must be in the order in which they start.

    `row_positions`, [row] on the CPU, has the position of each row's source or target.
    """

    def __init__(self, linearized: LinearizedModel, row_positions: Tensor, positions: slice) -> None:
        model = linearized.model
        row_count = len(row_positions)
        position_range = torch.arange(positions.start, positions.stop)
        self.positions = positions
        self.buffer = torch.zeros(row_count, len(position_range), model.d_model, device=model.device)
        self.started_count = 0
        self.dense_count = 0  # a later row has not passed through attention, so it is zero except at its own position
        self.row_positions = copy_to_device(row_positions, model.device)
        self.flat_positions = copy_to_device(position_range.repeat(row_count), model.device)
        own_indices = torch.arange(row_count) * len(position_range) + row_positions - positions.start
        self.own_indices = copy_to_device(own_indices, model.device)  # [row]: into `flat_buffer`

    @property
    def vectors(self) -> Tensor:
        """[started row, position, d_model]: a view, which a pass updates in place."""
        return self.buffer[: self.started_count]

    @property
    def flat_buffer(self) -> Tensor:
        """[row * position, d_model]: a view of `buffer`."""
        return self.buffer.flatten(0, 1)


def apply_stream_edits(
    linearized: LinearizedModel, site: Site, blocks: Sequence[VectorBlock], *, is_backward: bool
) -> None:
    """Pass the vectors of `blocks` in place through the bound edits at a residual stream `site`."""
    if linearized.has_edits(site):
        apply_edits = linearized.backpropagate_edits if is_backward else linearized.propagate_edits
        for block in blocks:
            block.vectors.copy_(apply_edits(site, block.vectors, block.positions))


def add_attention_paths(
    linearized: LinearizedModel, layer: int, blocks: Sequence[VectorBlock], *, is_backward: bool
) -> None:
    """Add to the vectors of `blocks` their path through the values of `layer`."""
    check_cancellation()
    attention = linearized.get_attention(layer)
    # A row at one position gets a vector for each head.
    local_count = sum(block.started_count - block.dense_count for block in blocks) * attention.head_count
    if attention.has_inner_edits or local_count > _get_limits(linearized.model.device).max_per_batch:
        for block in blocks:
            block.dense_count = block.started_count
    dense_blocks = [block for block in blocks if block.dense_count]
    local_blocks = [block for block in blocks if block.dense_count < block.started_count]
    if is_backward:
        _add_dense_paths(
            dense_blocks,
            attention.backpropagate_to_z,
            attention.apply_transposed_pattern,
            attention.backpropagate_from_values,
        )
        _add_local_paths(local_blocks, attention.backpropagate_local_gradients)
    else:
        _add_dense_paths(
            dense_blocks, attention.propagate_to_values, attention.apply_pattern, attention.propagate_from_z
        )
        _add_local_paths(local_blocks, attention.propagate_local_vectors)
    for block in blocks:
        block.dense_count = block.started_count


def _add_dense_paths(
    blocks: Sequence[VectorBlock],
    project_to_heads: Callable[[Tensor, Tensor], Tensor],
    apply_pattern: Callable[[Tensor, slice], Tensor],
    project_from_heads: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Add the three stages' output to the first `dense_count` rows of each of `blocks`."""
    if not blocks:
        return
    parts = [block.buffer[: block.dense_count].flatten(0, 1) for block in blocks]  # views, [vector, d_model]
    sizes = list(map(len, parts))
    positions = torch.cat([block.flat_positions[:size] for block, size in zip(blocks, sizes, strict=True)])
    head_vectors = project_to_heads(torch.cat(parts), positions)  # [vector, head, d_head]
    for block, flat_part in zip(blocks, head_vectors.split(sizes), strict=True):
        part = flat_part.unflatten(0, (block.dense_count, -1))
        part.copy_(apply_pattern(part, block.positions))
    for part, output in zip(parts, project_from_heads(head_vectors, positions).split(sizes), strict=True):
        part.add_(output)


def _add_local_paths(blocks: Sequence[VectorBlock], apply_attention: Callable[[Tensor, Tensor, slice], Tensor]) -> None:
    """Add attention's output to the started rows after `dense_count`, given their vectors at their own positions."""
    if not blocks:
        return
    block_rows = [(block, slice(block.dense_count, block.started_count)) for block in blocks]
    vectors = torch.cat([block.flat_buffer[block.own_indices[rows]] for block, rows in block_rows])  # [row, d_model]
    row_positions = torch.cat([block.row_positions[rows] for block, rows in block_rows])
    start = min(block.positions.start for block in blocks)
    stop = max(block.positions.stop for block in blocks)
    outputs = apply_attention(vectors, row_positions, slice(start, stop))  # [row, position, d_model]
    row_counts = [rows.stop - rows.start for _, rows in block_rows]
    for (block, rows), output in zip(block_rows, outputs.split(row_counts), strict=True):
        block.buffer[rows].add_(output[:, block.positions.start - start : block.positions.stop - start])
