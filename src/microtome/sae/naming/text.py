"""The text on which names are selected and scored, and the model's predictions on it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from microtome.data.corpus import PackedRows
from microtome.model import Model, Site, compute_logit_statistics

_MIN_SPLIT_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class NamingText:
    """Rows of tokens, on the CPU. A token index counts through the flattened rows.

    Attributes
    ----------
    ids
        [row, position].
    content_mask
        [row, position]: false at position 0, at special tokens and on padding.
    is_row_held_out
        [row]: whether a row scores names. The other rows select them.
    """

    ids: Tensor
    content_mask: Tensor
    is_row_held_out: Tensor

    @classmethod
    def from_packed_rows(cls, rows: PackedRows) -> Self:
        """Hold out every second document, or the second half of the rows if that split is too uneven."""
        tokens = rows.get_tokens(slice(None))
        is_row_held_out = torch.from_numpy(rows.documents % 2 == 1)
        if not _MIN_SPLIT_FRACTION <= is_row_held_out.float().mean() <= 1 - _MIN_SPLIT_FRACTION:
            is_row_held_out = torch.arange(len(rows)) >= len(rows) / 2
        return cls(tokens.ids, rows.compute_content_mask(tokens), is_row_held_out)

    @property
    def row_length(self) -> int:
        """The number of positions in a row."""
        return self.ids.shape[1]

    @property
    def selection_mask(self) -> Tensor:
        """[token]: the content tokens that are not held out."""
        return (self.content_mask & ~self.is_row_held_out[:, None]).flatten()

    @property
    def held_out_mask(self) -> Tensor:
        """[token]: the held-out content tokens."""
        return (self.content_mask & self.is_row_held_out[:, None]).flatten()


@dataclass(frozen=True, eq=False)
class Predictions:
    """What gives any token's log probability in the first rows of a text, without running the model again.

    Attributes
    ----------
    finals
        [row, position, d_model], on the CPU: the final norm's output.
    log_normalizers
        [row, position], on the CPU: the log-sum-exp of the logits. Infinite at a position that is not to be used.
    """

    finals: Tensor
    log_normalizers: Tensor

    @classmethod
    def from_residuals(cls, model: Model, residuals: Tensor, content_mask: Tensor) -> Self:
        """Unembed `residuals`, [row, position, d_model] at `get_final_site(model)`."""
        finals = model.final_norm(residuals)
        batches = finals.flatten(0, 1).split(model.compute_logit_batch_size())
        batch_normalizers = [compute_logit_statistics(model, batch).log_normalizers for batch in batches]
        log_normalizers = torch.cat(batch_normalizers).float().cpu()
        return cls(finals.half().cpu(), log_normalizers.view(content_mask.shape).where(content_mask, torch.inf))

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        """Concatenate the rows of `parts`."""
        return cls(torch.cat([part.finals for part in parts]), torch.cat([part.log_normalizers for part in parts]))


def get_final_site(model: Model) -> Site:
    """Return the site that the final norm reads."""
    return Site("resid_post", model.n_layers - 1)
