"""Generation on the fused backend, with a key-value cache that is written in place.

The first step runs the prompts, in batches that fit the token budget. A batch computes a prefix that several rows
share only once, such as a system prompt or the whole prompt of several samples.

Each later step runs one token per unfinished row. It writes that token's keys and values into the cache, and attention
reads a view of the cache, so a step copies no earlier token. The cache is copied only when it is full, or when rows
finish.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from microtome.model.batching import split_batches
from microtome.model.decoder import BaseDecoder
from microtome.model.devices import copy_to_device
from microtome.model.edits import Edit
from microtome.model.forward import KV_CACHE_SITES
from microtome.model.layout import TokenLayout
from microtome.model.network import Network
from microtome.model.shared_prefixes import can_share_prefixes, find_shared_prefix_rows
from microtome.model.sites import Site
from microtome.model.tokens import Tokens

# Geometric growth makes the total cost of copying linear in the length, and leaves little of the cache unused.
_CACHE_GROWTH_FACTOR = 1.25
_MIN_CACHE_GROWTH = 32


class _CacheWritingLayout(TokenLayout):
    """A layout whose cache is [cache row, head, position, d_head], and receives the keys and values of its tokens.

    `cache_rows` are the ascending rows in the cache. If `is_incremental`, `rows` must be all of them, and earlier
    positions come from the cache. Otherwise `recompute_mask` covers whole rows.
    """

    def __init__(
        self,
        rows: Tensor,
        recompute_mask: Tensor,
        device: torch.device,
        cache_rows: Tensor,
        *,
        is_incremental: bool,
        shared_prefix_sequences: Tensor | None,
    ) -> None:
        super().__init__(rows, recompute_mask, device, shared_prefix_sequences=shared_prefix_sequences)
        self._is_incremental = is_incremental
        sequences, positions = recompute_mask.nonzero(as_tuple=True)
        row_indices = torch.searchsorted(cache_rows, rows[sequences])
        self._cache_index = copy_to_device(torch.stack([row_indices, positions]), device).unbind()
        # A shared token is written to the cache of every row that has it.
        self._written_indices: Tensor | slice = slice(None)
        if shared_prefix_sequences is not None:
            self._written_indices = copy_to_device(self.flat_indices[recompute_mask], device)

    def gather_keys(self, cached: Tensor | None, flat: Tensor) -> Tensor:
        """Write `flat`, [token, head, d_head], into `cached`, and return [sequence, head, key, d_head]."""
        assert cached is not None
        cached.transpose(1, 2)[self._cache_index] = flat[self._written_indices].to(cached.dtype)
        if not self._is_incremental:
            return super().gather_keys(None, flat)
        return cached[:, :, : self.recompute_mask.shape[1]].to(flat.dtype)


class FusedDecoder(BaseDecoder[Network]):
    """A decoder that keeps the keys and values, after their edits, of the unfinished rows."""

    def __init__(
        self, network: Network, prompts: Tokens, rows: Tensor, edits: Sequence[Edit], sites: Sequence[Site]
    ) -> None:
        super().__init__(network, prompts, rows, edits, sites)
        self._cache_rows = rows
        self._cache_capacity = 0  # in positions
        self._cache: dict[Site, Tensor] = {}
        for site in network.filter_sites(*KV_CACHE_SITES):
            head_count, d_head = network.get_site_shape(site, sequence_length=1)
            self._cache[site] = torch.zeros(
                len(rows), head_count, 0, d_head, dtype=network.dtype, device=network.device
            )

    def compute_next_final(self, token_ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        """Run and cache the uncached tokens of `rows`, and return the final norm's output at their ends."""
        # With scaled rope, the cached keys can have been rotated with other frequencies than the row now has.
        is_incremental = self._cache_capacity > 0 and not self._network.rotary.has_frequency_change(lengths[rows])
        self._update_cache_shape(rows, int(lengths[rows].max()))
        if is_incremental:
            return self._run_rows(token_ids, lengths, rows, is_incremental=True)

        batches = split_batches(self._network, lengths[rows])
        finals = [self._run_rows(token_ids, lengths, rows[batch], is_incremental=False) for batch in batches]
        original_order = copy_to_device(torch.cat(batches).argsort(), self._network.device)
        return torch.cat(finals)[original_order]

    def _update_cache_shape(self, rows: Tensor, length: int) -> None:
        """Keep only `rows` in the cache, with a capacity of at least `length` positions."""
        if len(rows) < len(self._cache_rows):
            kept_indices = copy_to_device(torch.searchsorted(self._cache_rows, rows), self._network.device)
            for site, cached in self._cache.items():
                self._cache[site] = cached[kept_indices]
            self._cache_rows = rows
        if length > self._cache_capacity:
            capacity = max(length + _MIN_CACHE_GROWTH, int(self._cache_capacity * _CACHE_GROWTH_FACTOR))
            for site, cached in self._cache.items():
                self._cache[site] = pad(cached, (0, 0, 0, capacity - self._cache_capacity))
            self._cache_capacity = capacity

    def _run_rows(self, token_ids: Tensor, lengths: Tensor, rows: Tensor, *, is_incremental: bool) -> Tensor:
        """Run the last token of each of `rows`, or all its tokens, and return the last one's final norm output."""
        positions = torch.arange(int(lengths[rows].max()))
        last_positions = lengths[rows, None] - 1
        recompute_mask = positions == last_positions if is_incremental else positions <= last_positions
        shared_prefix_sequences = None
        if not is_incremental and len(rows) > 1 and self._can_share_prefixes(len(positions)):
            shared_prefix_sequences = find_shared_prefix_rows(token_ids[rows], recompute_mask)
        layout = _CacheWritingLayout(
            rows,
            recompute_mask,
            self._network.device,
            self._cache_rows,
            is_incremental=is_incremental,
            shared_prefix_sequences=shared_prefix_sequences,
        )
        return self._run_pass(
            layout,
            lengths,
            lambda forward_pass: forward_pass.compute_final(forward_pass.embed_tokens(token_ids)),
            cache=self._cache,
            row_lengths=lengths,
            force_finite_check=True,  # each step synchronizes with the device anyway
        )

    def _can_share_prefixes(self, sequence_length: int) -> bool:
        # A user's function can be random, and must then be independent between the samples of one prompt.
        if any(edit.calls_function for edit in (*self._edits, *self._network.bound_edits.edits)):
            return False
        preserves_prefixes = all(edit.preserves_shared_prefixes for edit in self._edits)
        return preserves_prefixes and can_share_prefixes(self._network, self._prompts, sequence_length)
