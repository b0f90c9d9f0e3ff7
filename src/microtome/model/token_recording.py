"""Recording selected tokens of many rows, with only the computation that those tokens depend on.

1. Each row ends at its last selected token, and the model ends at the last layer that has a recorded site.
2. A prefix that all rows share, such as a system prompt, runs once. Later passes read its keys and values from a cache.
3. The rows are sorted by approximate length and then by their token ids, so that rows with a common prefix are
   adjacent. A batch computes such a prefix once (see `layout.py`).
4. After the last layer's attention, only the selected tokens continue.

The hooked backend gives its token mixers padded rows, so it sorts by exact length, and omits steps 2 and 4.
Nothing is approximated, so the activations equal those of `Model.run`, up to rounding.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.model.backend import BaseNetwork
from microtome.model.batching import compute_token_budget
from microtome.model.devices import copy_to_device, get_free_memory
from microtome.model.forward import KV_CACHE_SITES
from microtome.model.hooked.rows import get_padded_budget_fraction
from microtome.model.layout import TokenLayout
from microtome.model.model import Model
from microtome.model.shared_prefixes import can_share_prefixes
from microtome.model.sites import Site
from microtome.model.tokens import Tokens

# A shorter common prefix costs less in each batch than the attention mask that a cache requires.
_MIN_CACHED_PREFIX_LENGTH = 8
# The limits on attention's padded queries and keys in the fused backend, as multiples of the token budget.
_MAX_QUERY_RATIO = 3
_MAX_KEY_RATIO = 16
_RECORDING_MEMORY_FRACTION = 0.1  # of the free memory, for one batch's recordings


@dataclass(frozen=True, eq=False)
class RecordedBatch:
    """The activations of the selected tokens of some rows.

    Attributes
    ----------
    rows
        [row], on the CPU: indices into the caller's `Tokens`, in any order.
    token_indices
        [row, position], on the CPU: each selected token's index in `activations`. Rows with a common prefix share its
        entries. The last position is the last that any of these rows selects.
    activations
        [token, ...] for each site, on the model's device.
    """

    rows: Tensor
    token_indices: Tensor
    activations: dict[Site, Tensor]


def record_selected_tokens(
    model: Model, tokens: Tokens, sites: Sequence[Site], selected_mask: Tensor
) -> Iterator[RecordedBatch]:
    """Yield batches that cover each row in which `selected_mask`, [row, position], is true for some token.

    `sites` must exclude `pattern`, whose shape depends on the batch.
    """
    if selected_mask.any():
        yield from _TokenRecorder(model.network, tokens, sites, selected_mask).record_batches()


class _TokenRecorder:
    """The plan for one call of `record_selected_tokens`."""

    def __init__(self, network: BaseNetwork, tokens: Tokens, sites: Sequence[Site], selected_mask: Tensor) -> None:
        self._tokens = tokens
        self._sites = sites
        self._selected_mask = selected_mask
        self._is_fused = network.backend == "fused"

        # A pass drops the unselected tokens in its network's last layer, so this view ends where the sites do.
        self._last_site = max(sites, key=lambda site: site.execution_order)
        self._network = copy.copy(network)
        self._network.layer_count = self._last_site.layer + (self._last_site.name != "resid_pre")

        # Each of these is [row].
        self._lengths = (selected_mask * torch.arange(1, tokens.sequence_length + 1)).amax(1)
        self._sorted_rows = self._sort_rows()
        self._shared_lengths = self._measure_shared_lengths()

        self._prefix_length = self._find_cached_prefix_length()
        self._cache: dict[Site, Tensor] = {}

    def record_batches(self) -> Iterator[RecordedBatch]:
        """Run the common prefix, and then each batch."""
        if self._prefix_length:
            prefix_mask = torch.ones(1, self._prefix_length, dtype=torch.bool)
            layout = TokenLayout(self._sorted_rows[:1], prefix_mask, self._network.device)
            kv_sites = self._network.filter_sites(*KV_CACHE_SITES)
            self._cache = self._run_pass(layout, [*self._sites, *kv_sites], output_indices=None)
        for batch in self._split_batches():
            yield self._record_batch(batch)

    def _sort_rows(self) -> Tensor:
        """Return the rows that have a selected token, longest first."""
        lengths = self._lengths.tolist()
        token_ids = self._tokens.ids.tolist()

        def compute_sort_key(row: int) -> tuple[int, list[int]]:
            length_class = lengths[row].bit_length() if self._is_fused else lengths[row]
            return -length_class, token_ids[row]

        return torch.tensor(sorted((row for row, length in enumerate(lengths) if length), key=compute_sort_key))

    def _measure_shared_lengths(self) -> Tensor:
        """Return, in sorted order, how many leading tokens have the same activations in the previous row."""
        shared_lengths = torch.zeros_like(self._sorted_rows)
        if can_share_prefixes(self._network, self._tokens, self._tokens.sequence_length):
            token_ids = self._tokens.ids[self._sorted_rows]
            lengths = self._lengths[self._sorted_rows]
            equal_lengths = (token_ids[1:] == token_ids[:-1]).cummin(1).values.sum(1)
            shared_lengths[1:] = equal_lengths.minimum(lengths[1:]).minimum(lengths[:-1])
        return shared_lengths

    def _find_cached_prefix_length(self) -> int:
        """Return the length of the prefix to cache, which leaves each row at least one token, or 0 for no cache."""
        if not self._is_fused or len(self._sorted_rows) == 1:
            return 0
        min_length = int(self._lengths[self._sorted_rows].min())
        prefix_length = min(int(self._shared_lengths[1:].min()), min_length - 1)
        return prefix_length if prefix_length >= _MIN_CACHED_PREFIX_LENGTH else 0

    def _compute_token_budget(self) -> int:
        network = self._network
        recorded_size = sum(math.prod(network.get_site_shape(site, 1)) for site in self._sites)
        recording_bytes = int(_RECORDING_MEMORY_FRACTION * get_free_memory(network.device))
        max_recorded_tokens = recording_bytes // (recorded_size * network.dtype.itemsize)
        return min(compute_token_budget(network, int(self._lengths.max())), max_recorded_tokens)

    def _split_batches(self) -> Iterator[slice]:
        """Divide the sorted rows into the longest slices that fit the token budget."""
        token_budget = self._compute_token_budget()
        query_ratio = _MAX_QUERY_RATIO if self._is_fused else get_padded_budget_fraction(self._network)
        query_budget = query_ratio * token_budget
        lengths = self._lengths[self._sorted_rows].tolist()
        shared_lengths = self._shared_lengths.tolist()
        start = 0
        while start < len(lengths):
            max_length = lengths[start]
            token_count = lengths[start] - self._prefix_length
            stop = start + 1
            while stop < len(lengths):
                max_length = max(max_length, lengths[stop])
                token_count += lengths[stop] - shared_lengths[stop]
                row_count = stop + 1 - start
                query_count = row_count * (max_length - self._prefix_length)
                key_count = row_count * max_length
                if max(token_count, key_count / _MAX_KEY_RATIO) > token_budget or query_count > query_budget:
                    break
                stop += 1
            yield slice(start, stop)
            start = stop

    def _build_layout(self, batch: slice) -> TokenLayout:
        rows = self._sorted_rows[batch]
        lengths = self._lengths[rows]
        positions = torch.arange(int(lengths.max())).expand(len(rows), -1)  # [sequence, position]
        is_cached = positions < self._prefix_length

        # A shared token belongs to the nearest earlier sequence that does not share it. The first sequence shares none.
        is_shared = positions < self._shared_lengths[batch, None]
        shared_prefix_sequences = torch.where(is_shared, 0, torch.arange(len(rows))[:, None]).cummax(0).values
        return TokenLayout(
            rows,
            recompute_mask=~is_cached & (positions < lengths[:, None]),
            device=self._network.device,
            cache_indices=torch.where(is_cached, positions, 0),
            cache_size=self._prefix_length,
            shared_prefix_sequences=shared_prefix_sequences,
        )

    def _record_batch(self, batch: slice) -> RecordedBatch:
        layout = self._build_layout(batch)
        selected_mask = self._selected_mask[layout.rows, : layout.recompute_mask.shape[1]]
        # Indices into the key-value table, whose first entries are the cached prefix.
        table_indices, selected_indices = layout.table_indices[selected_mask].unique(return_inverse=True)
        is_cached = table_indices < self._prefix_length
        output_indices = table_indices[~is_cached] - self._prefix_length
        has_unselected_tokens = len(output_indices) < len(layout.token_indices)
        activations = self._run_pass(layout, self._sites, output_indices if has_unselected_tokens else None)

        device_output_indices = copy_to_device(output_indices, self._network.device)
        device_cache_indices = copy_to_device(table_indices[is_cached], self._network.device)
        for site, recording in activations.items():
            was_recorded_before_dropping = len(recording) > len(output_indices)
            if was_recorded_before_dropping:
                activations[site] = recording.index_select(0, device_output_indices)
            if len(device_cache_indices):
                cached = self._cache[site].index_select(0, device_cache_indices)
                activations[site] = torch.cat([cached, activations[site]])

        token_indices = torch.zeros_like(layout.table_indices).masked_scatter_(selected_mask, selected_indices)
        return RecordedBatch(layout.rows, token_indices, activations)

    @torch.no_grad()
    def _run_pass(
        self, layout: TokenLayout, sites: Sequence[Site], output_indices: Tensor | None
    ) -> dict[Site, Tensor]:
        """Return [token, ...] for each of `sites` that the shortened network computes."""
        forward_pass = self._network.create_forward_pass(
            self._tokens,
            layout,
            record=sites,
            cache=self._cache,
            output_indices=output_indices,
            force_finite_check=True,
        )
        resid = forward_pass.embed_tokens()
        if self._network.layer_count:
            resid = forward_pass.run_layers(resid)
        if self._last_site.name == "final_scale":
            forward_pass.apply_final_norm(resid)
        else:
            forward_pass.require_finite(resid)
        if self._last_site.name == "resid_pre":  # its layer does not run
            forward_pass.edit_and_record_site("resid_pre", self._last_site.layer, resid)
        return forward_pass.recordings
