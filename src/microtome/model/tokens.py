"""A batch of prompts as token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True, eq=False)
class Tokens:
    """A batch of tokenized prompts, one per row, padded on the right.

    `Model.tokenize` returns this, and the methods of `Model` accept it as `prompts`. `len(tokens)` is the number of
    rows. The tensors stay on the CPU, so that planning a forward pass never synchronizes with a GPU.

    Attributes
    ----------
    ids
        The token ids, [row, position]. The padding id can be a valid token id, so use `non_padding_mask` to find it.
    lengths
        The number of tokens in each row without padding, [row].
    first_content_position
        The first position that edits and means include by default. Position 0 is an attention sink whatever its token,
        so its activations are outliers.
    named_positions
        A boolean mask, [row, position], for each name that an edit's `positions` accepts. `Model.tokenize` creates
        them. The mapping may be lazy: a mask is read only when an edit uses its name. If the rows continue with a
        completion, the name `"last"` marks the last token of each prompt.
    is_auxiliary
        Whether an analysis runs these rows for a purpose of its own, such as a mean over prose. The bound edits that
        refer to the user's prompts, by a name or a recording, skip them.

    Examples
    --------
    >>> tokens = model.tokenize(["The cat sat on the", "A dog"])
    >>> resid = model.run(tokens, record="resid_post.1")["resid_post.1"]  # [row, position, d_model]
    >>> last_resid = resid[tokens.last]  # [row, d_model]
    >>> mean_resid = resid[tokens.content_token_mask].mean(0)  # [d_model]
    """

    ids: Tensor
    lengths: Tensor
    first_content_position: int = 1
    named_positions: Mapping[str, Tensor] = field(default_factory=dict)
    is_auxiliary: bool = False

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        """Pad rows of token ids to one length.

        Parameters
        ----------
        rows
            The token ids of each prompt. Unlike `Model.tokenize`, this does not validate them.

        Returns
        -------
        Tokens
            The batch, padded with id 0.

        Examples
        --------
        >>> from microtome.model import Tokens
        >>> tokens = Tokens.from_rows([[0, 5, 9], [0, 7]])
        """
        lengths = torch.tensor([len(row) for row in rows])
        is_token = torch.arange(int(lengths.max())) < lengths[:, None]  # [row, position]
        ids = torch.zeros(is_token.shape, dtype=torch.long)
        ids[is_token] = torch.tensor(np.fromiter(chain.from_iterable(rows), np.int64))
        return cls(ids, lengths)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"named_positions": {}} | state)  # the field is missing from older pickles

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sequence_length(self) -> int:
        """The number of positions in each row, including padding."""
        return self.ids.shape[1]

    @cached_property
    def non_padding_mask(self) -> Tensor:
        """A [row, position] mask that is true except on padding."""
        return torch.arange(self.sequence_length) < self.lengths[:, None]

    @property
    def content_token_mask(self) -> Tensor:
        """A [row, position] mask that is true except on padding and before `first_content_position`."""
        return self.non_padding_mask & (torch.arange(self.sequence_length) >= self.first_content_position)

    @property
    def last(self) -> Tensor:
        """A [row, position] mask that is true on the last token of each row."""
        return torch.arange(self.sequence_length) == self.lengths[:, None] - 1

    @cached_property
    def prompt_lengths(self) -> Tensor:
        """[row]: `lengths` without any answer that follows the prompt. Negative positions count from here."""
        if "last" not in self.named_positions:
            return self.lengths
        return self.named_positions["last"].long().argmax(1) + 1

    @property
    def prompt_mask(self) -> Tensor:
        """[row, position]: the position `"prompt"`, which is each prompt from `first_content_position` on."""
        return self.content_token_mask & ~self.completion_mask

    @property
    def completion_mask(self) -> Tensor:
        """[row, position]: the position `"completion"`, which is any reply or answer that follows each prompt."""
        return self.non_padding_mask & (torch.arange(self.sequence_length) >= self.prompt_lengths[:, None])

    @property
    def index_grid(self) -> tuple[Tensor, Tensor]:
        """The row index and the position of each token, each [row, position]."""
        rows, positions = torch.meshgrid(torch.arange(len(self)), torch.arange(self.sequence_length), indexing="ij")
        return rows, positions

    def get_row(self, index: int) -> list[int]:
        """Return the token ids of one prompt.

        Parameters
        ----------
        index
            The row index.

        Returns
        -------
        list of int
            The ids, without padding.

        Examples
        --------
        >>> token_ids = model.tokenize(["The cat sat on the", "A dog"]).get_row(1)
        """
        return self.ids[index, : self.lengths[index]].tolist()

    def select_rows(self, rows: Tensor | slice) -> Self:
        """Return a batch with a subset of the prompts.

        Parameters
        ----------
        rows
            Row indices, a boolean mask or a slice that selects at least one row.

        Returns
        -------
        Tokens
            The selected rows, padded only to the longest of them, with their named positions.

        Examples
        --------
        >>> first_two = model.tokenize(["The cat", "A dog", "one two three"]).select_rows(slice(2))
        """
        lengths = self.lengths[rows]
        max_length = int(lengths.max())
        named_positions: Mapping[str, Tensor] = {}
        if self.named_positions:
            named_positions = SelectedMasks(self.named_positions, torch.arange(len(self))[rows], max_length)
        return replace(self, ids=self.ids[rows, :max_length], lengths=lengths, named_positions=named_positions)

    def append_completions(self, completions: Sequence[Sequence[int]]) -> Self:
        """Return each row followed by a completion. Its named positions and `"last"` stay in the prompt.

        Parameters
        ----------
        completions
            The token ids to append to each row. Unlike `Model.tokenize`, this does not validate them.

        Returns
        -------
        Tokens
            The longer rows, with the named positions `"prompt"` and `"completion"`.

        Examples
        --------
        >>> tokens = model.tokenize(["The cat", "A dog"]).append_completions([[5, 9], [7]])
        """
        prompts = [row[:length] for row, length in zip(self.ids.tolist(), self.lengths.tolist(), strict=True)]
        rows = [[*prompt, *completion] for prompt, completion in zip(prompts, completions, strict=True)]
        padded = self.from_rows(rows)
        last_mask = torch.arange(padded.sequence_length) == self.prompt_lengths[:, None] - 1
        tokens = replace(self, ids=padded.ids, lengths=padded.lengths, named_positions={"last": last_mask})
        masks = {"last": last_mask, "prompt": tokens.prompt_mask, "completion": tokens.completion_mask}
        return replace(tokens, named_positions=ExtendedMasks(self.named_positions, masks, padded.sequence_length))

    def append_answer(self, token_ids: Sequence[int]) -> Self:
        """Return this one-row batch followed by `token_ids`: see `append_completions`."""
        return self.append_completions([token_ids])

    def mark_auxiliary(self) -> Self:
        """Return these rows with `is_auxiliary` set."""
        return replace(self, is_auxiliary=True)


@dataclass(frozen=True, eq=False)
class SelectedMasks(Mapping[str, Tensor]):
    """A lazy view of `masks`, restricted to `rows` and to the first `sequence_length` positions."""

    masks: Mapping[str, Tensor]
    rows: Tensor
    sequence_length: int
    _selected_masks: dict[str, Tensor] = field(default_factory=dict)  # a sweep merges edits that share a tensor

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._selected_masks:
            self._selected_masks[name] = self.masks[name][self.rows, : self.sequence_length]
        return self._selected_masks[name]

    def __contains__(self, name: object) -> bool:
        return name in self.masks

    def __iter__(self) -> Iterator[str]:
        return iter(self.masks)

    def __len__(self) -> int:
        return len(self.masks)


@dataclass(frozen=True, eq=False)
class ExtendedMasks(Mapping[str, Tensor]):
    """`added_masks`, and a lazy view of `prompt_masks` that is padded to `sequence_length` positions."""

    prompt_masks: Mapping[str, Tensor]
    added_masks: dict[str, Tensor]
    sequence_length: int
    _padded_masks: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.added_masks:
            return self.added_masks[name]
        if name not in self._padded_masks:
            mask = self.prompt_masks[name]
            self._padded_masks[name] = pad(mask, (0, self.sequence_length - mask.shape[1]))
        return self._padded_masks[name]

    def __contains__(self, name: object) -> bool:
        return name in self.added_masks or name in self.prompt_masks

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.added_masks, *self.prompt_masks]))

    def __len__(self) -> int:
        return len({*self.added_masks, *self.prompt_masks})


torch.serialization.add_safe_globals([ExtendedMasks])
