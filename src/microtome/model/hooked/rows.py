"""Conversion between a pass's flat token list and the right-padded rows that transformers' modules need."""

import torch
from torch import Tensor

from microtome.model.backend import BaseNetwork
from microtome.model.devices import copy_to_device
from microtome.model.layout import TokenLayout

# About 400 tokens, from which a CPU's matrix multiplication is at its peak.
_CPU_BUDGET_FRACTION = 0.4


def get_padded_budget_fraction(network: BaseNetwork) -> float:
    """Return the fraction of the token budget for a batch of rows that are sorted by length.

    The hooked backend computes the padding, of which a smaller batch has less. An expert gets only a part of a batch,
    so a model with experts keeps the whole budget.
    """
    has_experts = any(block.expert_count for block in network.blocks)
    is_padding_costly = network.backend == "hooked" and network.device.type == "cpu" and not has_experts
    return _CPU_BUDGET_FRACTION if is_padding_costly else 1


class PaddedRows:
    """The sequences of `layout` that have a token in the flat list, from `first_position` to their last such token.

    Attributes
    ----------
    shape
        The numbers of sequences and of positions.
    positions
        The positions that are included.
    """

    def __init__(self, layout: TokenLayout, first_position: int, device: torch.device) -> None:
        # A token of a shared prefix is in the flat list once, for the first sequence that has it.
        sequences, positions = layout.recompute_mask.nonzero(as_tuple=True)
        flat_indices = layout.flat_indices[sequences, positions]
        first_sequences = torch.zeros_like(layout.token_indices.rows)
        first_sequences.scatter_reduce_(0, flat_indices, sequences, "amin", include_self=False)
        kept_sequences, token_sequences = first_sequences.unique(return_inverse=True)
        self.positions = slice(first_position, int(positions.max()) + 1)
        self._rows = layout.rows[kept_sequences]
        self._device = device

        recompute_mask = layout.recompute_mask[kept_sequences, self.positions]
        self.shape = recompute_mask.shape
        token_index = torch.stack([token_sequences, layout.token_indices.positions - first_position])
        self._token_index = copy_to_device(token_index, device).unbind()
        self._recompute_index = copy_to_device(recompute_mask.nonzero().T, device).unbind()
        recomputed_tokens = layout.flat_indices[kept_sequences, self.positions][recompute_mask]
        self._recomputed_tokens = copy_to_device(recomputed_tokens, device)
        self._table_indices = copy_to_device(layout.table_indices[kept_sequences, self.positions], device)

    def select_token_ids(self, token_ids: Tensor) -> Tensor:
        """Convert the ids of all prompts, [row, position], to those of these sequences, on the device."""
        return copy_to_device(token_ids[self._rows, self.positions], self._device)

    def gather_tokens(self, padded: Tensor) -> Tensor:
        """Convert [sequence, position, ...] to [token, ...]."""
        return padded[self._token_index]

    def scatter_tokens(self, flat: Tensor, padded: Tensor) -> Tensor:
        """Return a copy of `padded` in which every recomputed token has its value in `flat`."""
        return padded.index_put(self._recompute_index, flat[self._recomputed_tokens].to(padded.dtype))

    def combine_tokens(self, cached: Tensor | None, flat: Tensor) -> Tensor:
        """Build [sequence, position, ...] from `cached` and recomputed tokens. Padding repeats an arbitrary token."""
        return (flat if cached is None else torch.cat([cached.to(flat.dtype), flat]))[self._table_indices]
