"""Generation on the hooked backend, with the model's own cache of keys, values or recurrent states.

Such a cache cannot skip padding in every architecture, so all of its rows must be at the same position:

1. Prompts of similar length form a group with its own cache.
2. The group's first pass ends with its shortest prompt, and each later pass runs one position.
3. At that position, a longer prompt still has its own token, and a finished row has padding. The other rows sample.

If a cached step does not reproduce an uncached pass, which is tested on first use, each step recomputes whole rows
instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from microtome.model.decoder import BaseDecoder
from microtome.model.edits import Edit
from microtome.model.hooked.forward import DecoderState, HookedForwardPass
from microtome.model.hooked.tracing import is_close
from microtome.model.hooked.verification import MODULE_ERRORS
from microtome.model.layout import TokenLayout
from microtome.model.sites import Site
from microtome.model.tokens import Tokens
lazy from microtome.model.hooked.network import HookedNetwork

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # of both the output's field and the argument
_PROBE_STEP_COUNT = 3


class HookedDecoder(BaseDecoder["HookedNetwork"]):
    """A decoder that keeps the model's own cache for each group of rows."""

    def __init__(
        self,
        network: HookedNetwork,
        prompts: Tokens,
        rows: Tensor,
        edits: Sequence[Edit] = (),
        sites: Sequence[Site] = (),
        max_tokens: int = 1,
    ) -> None:
        super().__init__(network, prompts, rows, edits, sites)
        # A group then runs at most twice as many passes as it samples tokens. A row's recordings belong to the step
        # that samples from them, so with `sites` no row can wait.
        length_range = 1 if sites else max_tokens
        self._group_indices = (prompts.lengths - prompts.lengths[rows].min()) // length_range  # [row]
        self._states: dict[int, DecoderState] = {}  # by group index

    def select_ready_rows(self, lengths: Tensor, unfinished_rows: Tensor, /) -> Tensor:
        """Return the shortest of `unfinished_rows` in each group. Without a cache, return all of them."""
        if self._network.cache_mode is None:
            return unfinished_rows
        _, groups = self._group_indices[unfinished_rows].unique(return_inverse=True)
        row_lengths = lengths[unfinished_rows]
        min_lengths = torch.zeros_like(row_lengths).scatter_reduce(0, groups, row_lengths, "amin", include_self=False)
        return unfinished_rows[row_lengths == min_lengths[groups]]

    def compute_next_final(self, token_ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        """Return the final norm's output at the ends of `rows` of `token_ids`, which have `lengths`."""
        if self._network.cache_mode is not None:
            final = self._compute_cached_finals(token_ids, lengths, rows, self._network.cache_mode)
            if final.isfinite().all():  # otherwise the uncached pass names the source
                return final
        return self._compute_uncached_finals(token_ids, lengths, rows)

    def _compute_uncached_finals(self, token_ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        positions = torch.arange(int(lengths[rows].max()))
        layout = TokenLayout(rows, positions < lengths[rows, None], self._network.device)
        return self._run_pass(
            layout,
            lengths,
            HookedForwardPass.compute_final,
            token_ids=token_ids,
            force_finite_check=True,
        )

    def _compute_cached_finals(self, token_ids: Tensor, lengths: Tensor, rows: Tensor, cache_mode: str) -> Tensor:
        finals = torch.empty(
            len(token_ids),
            self._network.unembedding.weight.shape[1],
            dtype=self._network.dtype,
            device=self._network.device,
        )
        # One row of each group gives the group's length.
        lengths_by_group = dict(zip(self._group_indices[rows].tolist(), lengths[rows].tolist(), strict=True))
        for group_index, length in lengths_by_group.items():
            group = self._rows[self._group_indices[self._rows] == group_index]
            state = self._states.setdefault(group_index, DecoderState({"use_cache": True}))
            # A filled cache is verified only for one token at a time.
            for stop in range(state.position + 1 if state.position else length, length + 1):
                final = self._decode_group(token_ids, lengths, group, stop, state, cache_mode)
            finals[group] = final.to(finals.dtype)
        return finals[rows]

    def _decode_group(
        self, token_ids: Tensor, lengths: Tensor, rows: Tensor, length: int, state: DecoderState, mode: str
    ) -> Tensor:
        """Run the uncached positions of `rows` below `length`, and return the last one's final norm output."""
        device = self._network.device
        positions = torch.arange(length).expand(len(rows), -1)
        layout = TokenLayout(rows, positions >= state.position, device)
        if mode == "explicit_positions":
            state.options["position_ids"] = positions[:, state.position :].to(device)
            state.options["attention_mask"] = torch.ones_like(positions, device=device)
        final = self._run_pass(
            layout,
            lengths,
            lambda forward_pass: forward_pass.apply_final_norm(forward_pass.decode_tokens()),
            token_ids=token_ids,
            decoder_state=state,
        )
        state.options |= _extract_cache(state.output)
        state.position = length
        return final

    def is_cache_exact(self, cache_mode: str) -> bool:
        """Return whether running the last tokens of the prompts one at a time equals running them without a cache."""
        token_ids = self._prompts.ids
        rows = self._rows
        try:
            for remaining_count in reversed(range(_PROBE_STEP_COUNT + 1)):
                lengths = self._prompts.lengths - remaining_count
                final = self._compute_cached_finals(token_ids, lengths, rows, cache_mode)
        except MODULE_ERRORS:
            return False
        return is_close(final, self._compute_uncached_finals(token_ids, lengths, rows), self._network.dtype)


def _extract_cache(output: Any) -> dict[str, Any]:
    for name in _CACHE_NAMES:
        if (cache := getattr(output, name, None)) is not None:
            return {name: cache}
    raise LookupError("The model returned no cache.")


def find_cache_mode(network: HookedNetwork) -> str | None:
    """Return whether the model's cache needs "explicit_positions" or "implicit_positions", or None if neither works."""
    row_count, length = network.probe_ids.shape
    prompts = Tokens(network.probe_ids, torch.full((row_count,), length))
    rows = torch.arange(row_count)
    modes = ("implicit_positions", "explicit_positions")
    return next((mode for mode in modes if HookedDecoder(network, prompts, rows).is_cache_exact(mode)), None)
