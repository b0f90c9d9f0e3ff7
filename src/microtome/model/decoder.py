"""What generation needs from a backend: the last output of growing rows, and the activations of new tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from microtome.model.backend import BaseNetwork
from microtome.model.devices import copy_to_device
from microtome.model.edits import Edit
from microtome.model.layout import TokenIndices, TokenLayout
from microtome.model.sites import Site
from microtome.model.tokens import Tokens


@dataclass(frozen=True)
class RecordedTokens:
    """The activations, [token, ...] at each site, of the tokens at `indices`."""

    indices: TokenIndices
    tensors: dict[Site, Tensor]


class BaseDecoder[Network: BaseNetwork](ABC):
    """Runs `rows` of `prompts` as they grow, under resolved `edits`, and records `sites`."""

    def __init__(
        self, network: Network, prompts: Tokens, rows: Tensor, edits: Sequence[Edit], sites: Sequence[Site]
    ) -> None:
        self._network = network
        self._prompts = prompts
        self._rows = rows
        self._edits = edits
        self._sites = sites
        self._recordings: list[RecordedTokens] = []

    @abstractmethod
    def compute_next_final(self, token_ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        """Return the final norm's output, [row, d_model], at the ends of `rows` of `token_ids`, which have `lengths`.

        `rows` come from `select_ready_rows`. Between two calls, each row that ran has finished or grown by one token.
        """

    def select_ready_rows(self, _lengths: Tensor, unfinished_rows: Tensor, /) -> Tensor:
        """Return the ascending rows that the next step runs. A decoder that records sites must return all of them."""
        return unfinished_rows

    def collect_recordings(self) -> list[RecordedTokens]:
        """Return the activations that were recorded since the last call, and release them."""
        recordings = self._recordings
        self._recordings = []
        return recordings

    def _run_pass(self, layout: TokenLayout, lengths: Tensor, run: Callable[[Any], Tensor], **options: Any) -> Tensor:
        """Create a pass with `options`, `run` it, and return the final norm's output at each sequence's last token."""
        output_indices = layout.flat_indices.masked_fill(~layout.recompute_mask, -1).amax(1)  # [sequence]
        forward_pass = self._network.create_forward_pass(
            self._prompts,
            layout,
            variant_edits=[self._edits],
            record=self._sites,
            # A recording of the last layer needs the tokens that `output_indices` would drop.
            output_indices=None if self._sites else output_indices,
            **options,
        )
        final = run(forward_pass)
        if not self._sites:
            return final
        self._record_new_tokens(layout, lengths, forward_pass.recordings)
        return final[copy_to_device(output_indices, final.device)]

    def _record_new_tokens(self, layout: TokenLayout, lengths: Tensor, tensors: dict[Site, Tensor]) -> None:
        """Keep the tokens that are new in this step. A pass can also repeat earlier ones, or extend finished rows."""
        positions = torch.arange(layout.recompute_mask.shape[1])
        row_lengths = lengths[layout.rows, None]  # [sequence, 1]
        is_first_step = row_lengths == self._prompts.lengths[layout.rows, None]
        is_new = (positions == row_lengths - 1) | (is_first_step & (positions < row_lengths))
        is_new &= layout.recompute_mask
        # Each row gets its own copy of a token that it shares with other rows.
        flat_indices = copy_to_device(layout.flat_indices[is_new], self._network.device)
        sequences, new_positions = is_new.nonzero(as_tuple=True)
        indices = TokenIndices(layout.rows[sequences], new_positions, torch.zeros_like(sequences))
        self._recordings.append(RecordedTokens(indices, {site: flat[flat_indices] for site, flat in tensors.items()}))
