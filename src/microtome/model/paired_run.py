"""Runs of clean and corrupt prompts, which compute the prefix that each pair shares only once.

In a causal model, the tokens before a pair's first difference have the same activations in the clean run, the corrupt
run and any mixture of the two. They add nothing to a patching effect, so their keys and values are cached, and every
pass computes only the suffixes. Tokens that the prefixes of several pairs have in common are computed once too.

If the two sides differ in length, the second runs in its own layout. Its activations are then gathered, so that each
token of the first side has the activation of its counterpart.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from microtome.model.devices import copy_to_device
from microtome.model.forward import KV_CACHE_SITES, ForwardPass
from microtome.model.layout import TokenLayout
from microtome.model.model import Model
from microtome.model.readout import Readout
from microtome.model.running import compute_row_scores, compute_site_gradients, list_cached_sites
from microtome.model.shared_prefixes import can_share_prefixes, find_shared_prefix_rows
from microtome.model.sites import Site
from microtome.model.tokens import Tokens


@dataclass(frozen=True)
class PairedOutput:
    """The output of one pass of a `PairedRun`."""

    values: Tensor  # [row]: the readout
    activations: dict[Site, Tensor]  # [token, ...]
    gradients: dict[Site, Tensor] = field(default_factory=dict)  # [token, ...]; empty without a backward pass


@dataclass(frozen=True, eq=False)
class AlignedRows:
    """The second side of a `PairedRun` whose sides differ in length."""

    tokens: Tokens
    suffix_mask: Tensor  # [row, position] of `tokens`
    readout: Readout  # of `tokens`
    counterpart_positions: Tensor  # [row, position] of the first side: a position in `tokens`


class PairedRun:
    """Forward and backward passes over the suffixes of prompt pairs.

    Activations and gradients are flat, [token, ...], over the tokens of the suffixes.

    Parameters
    ----------
    model
        The model to run.
    tokens
        Either side of the pairs. Both sides must have the same lengths, unless the other is `aligned_rows`.
    suffix_mask
        [row, position]: true from each pair's first difference to its end.
    readout
        The quantity to measure. It must give one scalar per scored token.
    aligned_rows
        The other side, if its lengths differ. Gradients are then taken only in the layout of `tokens`.

    Attributes
    ----------
    token_rows, token_positions
        [token], on the CPU: the row and the position of each token of the suffixes.
    """

    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        suffix_mask: Tensor,
        readout: Readout,
        aligned_rows: AlignedRows | None = None,
    ) -> None:
        self.model = model
        self._aligned_rows = aligned_rows
        self.readout = readout
        self.network = model.network
        self.cache: dict[Site, Tensor] = {}
        # A bound edit at a named or negative position can differ between the sides even in their common prefix.
        if self.network.needs_whole_rows or not self.network.bound_edits.can_share_prefixes(tokens):
            suffix_mask = tokens.non_padding_mask
        rows = torch.arange(len(tokens))
        prefix_mask = tokens.non_padding_mask & ~suffix_mask
        if prefix_mask.any():
            shared_rows = None
            if can_share_prefixes(self.network, tokens, tokens.sequence_length):
                shared_rows = find_shared_prefix_rows(tokens.ids, prefix_mask)
            prefix_layout = TokenLayout(rows, prefix_mask, model.device, shared_prefix_sequences=shared_rows)
            self.cache = self._record_prefix(tokens, prefix_layout)
            self.layout = TokenLayout(
                rows,
                suffix_mask,
                model.device,
                cache_indices=prefix_layout.table_indices,
                cache_size=len(prefix_layout.token_indices),
            )
        else:
            self.layout = TokenLayout(rows, suffix_mask, model.device)
        self.token_rows = self.layout.token_indices.rows
        self.token_positions = self.layout.token_indices.positions

    @cached_property
    def _aligned_run(self) -> PairedRun:
        rows = self._aligned_rows
        assert rows is not None
        return PairedRun(self.model, rows.tokens, rows.suffix_mask, rows.readout)

    def _is_aligned_side(self, tokens: Tokens) -> bool:
        return self._aligned_rows is not None and tokens is self._aligned_rows.tokens

    def _gather_counterparts(self, values: Tensor) -> Tensor:
        """Convert `values` from the flat list of the aligned side to this run's, both [token, ...]."""
        assert self._aligned_rows is not None
        positions = self._aligned_rows.counterpart_positions[self.token_rows, self.token_positions]
        flat_indices = self._aligned_run.layout.flat_indices[self.token_rows, positions]
        return values[copy_to_device(flat_indices, values.device)]

    def embed_tokens(self, tokens: Tokens) -> Tensor:
        """Return the input of layer 0 for one side of the pairs, [token, d_model]."""
        if self._is_aligned_side(tokens):
            return self._gather_counterparts(self._aligned_run.embed_tokens(tokens))
        return self._create_forward_pass(tokens).embed_tokens()

    @torch.no_grad()
    def _record_prefix(self, tokens: Tokens, layout: TokenLayout) -> dict[Site, Tensor]:
        forward_pass = self.network.create_forward_pass(
            tokens,
            layout,
            record=list_cached_sites(self.network, KV_CACHE_SITES),
            output_indices=torch.tensor([0]),  # no output is needed, and one token is the minimum
        )
        forward_pass.run_layers(forward_pass.embed_tokens())
        return forward_pass.recordings

    def _create_forward_pass(
        self, tokens: Tokens, sites: Collection[Site] = (), *, track_gradients: bool = False
    ) -> ForwardPass:
        assert not self._is_aligned_side(tokens), "`tokens` do not have the lengths of this run's layout"
        return self.network.create_forward_pass(
            tokens, self.layout, record=sites, cache=self.cache, track_gradients=track_gradients
        )

    @torch.no_grad()
    def run_forward(self, tokens: Tokens, sites: Collection[Site] = ()) -> PairedOutput:
        """Run `tokens`, one side of the pairs, and return each row's value and the activations at `sites`."""
        if self._is_aligned_side(tokens):
            output = self._aligned_run.run_forward(tokens, sites)
            activations = {site: self._gather_counterparts(values) for site, values in output.activations.items()}
            return PairedOutput(output.values, activations)
        forward_pass = self._create_forward_pass(tokens, sites)
        values = compute_row_scores(forward_pass, self.readout)
        return PairedOutput(values, forward_pass.recordings)

    @torch.no_grad()
    def run_sides(self, sides: Sequence[Tokens], sites: Collection[Site]) -> list[PairedOutput]:
        """Return `run_forward` of `sides`, which have equal lengths, from one pass that reads the weights once."""
        layout = self.repeat_layout(len(sides))
        forward_pass = self.network.create_forward_pass(sides[0], layout, record=sites, cache=self.cache)
        embedding = torch.cat([self.embed_tokens(tokens) for tokens in sides])
        side_values = compute_row_scores(forward_pass, self.readout, embedding, variant_count=len(sides))
        recordings = {site: recording.chunk(len(sides)) for site, recording in forward_pass.recordings.items()}
        return [
            PairedOutput(values, {site: chunks[index] for site, chunks in recordings.items()})
            for index, values in enumerate(side_values.chunk(len(sides)))
        ]

    def repeat_layout(self, variant_count: int) -> TokenLayout:
        """Return a layout with a copy of the suffixes for each variant. All attend to the same prefixes."""
        layout = self.layout
        return TokenLayout(
            layout.rows.repeat(variant_count),
            layout.recompute_mask.repeat(variant_count, 1),
            self.network.device,
            cache_indices=layout.table_indices.repeat(variant_count, 1),
            cache_size=len(next(iter(self.cache.values()), ())),
            variants=torch.arange(variant_count).repeat_interleave(len(layout.rows)),
        )

    @torch.enable_grad()
    def compute_gradients(
        self, tokens: Tokens, sites: Collection[Site], embedding: Tensor | None = None
    ) -> PairedOutput:
        """Return what `run_forward` does, with gradients. An `embedding`, [token, d_model], replaces the input."""
        forward_pass = self._create_forward_pass(tokens, sites, track_gradients=True)
        values = compute_row_scores(forward_pass, self.readout, embedding)
        gradients = compute_site_gradients(forward_pass, values)
        activations = {site: recording.detach() for site, recording in forward_pass.recordings.items()}
        return PairedOutput(values.detach(), activations, gradients)

    def integrate_gradients(
        self, tokens: Tokens, start_embedding: Tensor, end_embedding: Tensor, sites: Collection[Site], step_count: int
    ) -> dict[Site, Tensor]:
        """Return the mean gradient at `sites` along the line between two inputs, each [token, d_model].

        The mean is estimated by the midpoint rule with `step_count` steps.
        """
        mean_gradients: dict[Site, Tensor] = {}
        for fraction in compute_midpoints(step_count):
            embedding = start_embedding.lerp(end_embedding, fraction)
            for site, gradient in self.compute_gradients(tokens, sites, embedding).gradients.items():
                if site in mean_gradients:
                    mean_gradients[site].add_(gradient, alpha=1 / step_count)
                else:
                    mean_gradients[site] = gradient / step_count
        return mean_gradients


def compute_midpoints(step_count: int) -> Iterator[float]:
    """Return the midpoints of `step_count` equal subintervals of [0, 1]."""
    return ((step + 0.5) / step_count for step in range(step_count))
