"""The sweep of one batch of rows, in four steps.

1. **Cache.** Run the rows once without edits. Store `RESUME_SITES` in every layer, and each scored token's score.
2. **Plan.** For each intervention, find the tokens to recompute (see `_RecomputePlan`). In a causal model, these are
   the positions from its first edited one to the last scored one. If several rows share a prefix and the intervention
   edits them alike, that prefix is computed once.
3. **Pack.** Sort the interventions by their first layer, latest first, and pack neighbors into one forward pass up
   to the token budget. Each is one *variant* of the pass: a copy of the rows with its own edits (see `layout.py`).
4. **Resume.** Start the pass at that layer, from the cached residual stream. Keys and values of earlier positions come
   from the cache, and so does the output of a branch of the first layer that no edit precedes. After the last
   attention, only the scored tokens continue. Their scores replace the cached ones, and are summed by row. Variants
   with the same edits in their first layers compute those layers once (see `shared_edits.py`).

The hooked backend caches only `resid_pre`, and gives a token mixer whole rows (see `hooked/forward.py`).
A model's bound edits are part of every step, including the first.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core import progress
from microtome.model.backend import BaseNetwork
from microtome.model.batching import (
    compute_min_efficient_tokens,
    compute_token_budget,
)
from microtome.model.devices import copy_to_device, find_true_indices, select_by_mask
from microtome.model.edits import Edit
from microtome.model.forward import ForwardPass
from microtome.model.layout import TokenLayout
from microtome.model.readout import (
    Readout,
    score_tokens,
    sum_scores_by_row,
)
from microtome.model.running import list_resume_sites
from microtome.model.shared_edits import EditPath, Segment, compute_edit_paths, split_segments
from microtome.model.shared_prefixes import can_share_prefixes, find_shared_prefix_rows
from microtome.model.sites import Site
from microtome.model.tokens import Tokens

# Gathering the keys and values of this many positions costs about as much as computing one token.
_KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class SweepConfig:
    """The arguments that all batches of a sweep share."""

    network: BaseNetwork
    tokens: Tokens
    readout: Readout
    label: str
    per_token: bool  # whether the values have a scored token in place of each row
    force_finite_check: bool = False


@dataclass(frozen=True)
class _RecomputePlan:
    """The tokens that an intervention recomputes in one batch of rows."""

    recompute_mask: Tensor  # [row, position]: the tokens that it can change, and that a scored token depends on
    shared_prefix_rows: Tensor  # [row, position]: the first row in which the token has the same activations
    token_cost: int  # its part of a pass's token budget; 0 if it changes no score


@dataclass(frozen=True)
class _Variant:
    """One intervention within a forward pass."""

    intervention_index: int
    edits: list[Edit]
    path: EditPath
    plan: _RecomputePlan
    remaining_layer_count: int  # from the first layer that the edits need to the end of the model


class BatchSweep:
    """The sweep of one batch of `rows`. Constructing it runs them without edits, and caches that run."""

    def __init__(self, config: SweepConfig, rows: Tensor) -> None:
        self._config = config
        self._network = config.network
        self._rows = rows
        self._cache_layout = TokenLayout.from_full_rows(config.tokens, rows, config.network.device)
        self._sequence_length = self._cache_layout.recompute_mask.shape[1]

        # Each of these is [row, position], and numbers the rows within the batch.
        self._scored_mask = config.readout.scored[rows, : self._sequence_length]
        self._required_mask = self._scored_mask.flip(1).cumsum(1).flip(1) > 0  # up to the last scored position
        self._unshared_rows = torch.arange(len(rows))[:, None].expand(-1, self._sequence_length)
        self._shared_prefix_rows = self._find_shared_prefix_rows()

        self._plans: dict[Hashable, _RecomputePlan] = {}
        self._cache: dict[Site, Tensor] = {}
        self._baseline_scores = self._run_baseline()  # [scored token, ...]

    def measure_interventions(self, edit_lists: list[list[Edit]]) -> Tensor:
        """Return [intervention + 1, row, ...]. The last entry is the baseline."""
        # Every entry starts as the baseline, which is also the value of an intervention that changes no score.
        baseline = self._reduce_scores(self._baseline_scores[None])[0]
        values = baseline.expand(len(edit_lists) + 1, *baseline.shape).clone()
        remaining_layer_counts = [self._count_layers_to_run(edits) for edits in edit_lists]
        with progress.start_task(self._config.label, sum(remaining_layer_counts)) as advance_progress:
            for variants in self._pack_variants(edit_lists, remaining_layer_counts):
                indices = torch.tensor([variant.intervention_index for variant in variants])
                values[copy_to_device(indices, values.device)] = self._measure_variants(variants)
                advance_progress(sum(variant.remaining_layer_count for variant in variants))
        return values

    # Step 1: cache.

    def _run_baseline(self) -> Tensor:
        """Run the rows without edits, fill the cache, and return the score of each scored token."""
        readout = self._config.readout
        forward_pass = self._network.create_forward_pass(
            self._config.tokens,
            self._cache_layout,
            record=[*list_resume_sites(self._network), *readout.read_sites],
            force_finite_check=self._config.force_finite_check,
        )
        forward_pass.request_activations(readout.read_sites)
        is_scored = self._scored_mask[self._cache_layout.recompute_mask]  # [token]
        final = select_by_mask(forward_pass.compute_final(), is_scored)
        activations = [select_by_mask(flat, is_scored) for flat in forward_pass.get_requested_activations()]
        self._cache = {site: recording.contiguous() for site, recording in forward_pass.recordings.items()}
        batch_rows, positions = self._scored_mask.nonzero(as_tuple=True)
        return score_tokens(self._network, readout, final, self._rows[batch_rows], positions, activations)

    # Step 2: plan.

    def _find_shared_prefix_rows(self) -> Tensor:
        """Return [row, position]: the first row that has the same token ids up to and including that position."""
        if not can_share_prefixes(self._network, self._config.tokens, self._sequence_length):
            return self._unshared_rows
        return find_shared_prefix_rows(self._config.tokens.ids[self._rows], self._required_mask)

    def _get_plan(self, edits: list[Edit]) -> _RecomputePlan:
        """Return the plan for `edits`. Interventions that select the same tokens, such as all heads, share one."""
        key = frozenset(edit.selection_key for edit in edits)
        if key not in self._plans:
            self._plans[key] = self._build_plan(edits)
        return self._plans[key]

    def _build_plan(self, edits: list[Edit]) -> _RecomputePlan:
        positions = torch.arange(self._sequence_length)
        edited_mask = torch.zeros_like(self._required_mask)
        for edit in edits:
            edited_mask |= edit.compute_token_mask(self._config.tokens, self._rows[:, None], positions)
        affected_mask = edited_mask.cumsum(1) > 0  # from the first edited position on
        recompute_mask = affected_mask & self._required_mask
        if self._network.needs_whole_rows:
            recompute_mask = recompute_mask.any(1, keepdim=True) & self._required_mask

        preserves_prefixes = all(edit.preserves_shared_prefixes for edit in edits)
        shared_prefix_rows = self._shared_prefix_rows if preserves_prefixes else self._unshared_rows
        unique_mask = recompute_mask & (shared_prefix_rows == self._unshared_rows)

        # However few tokens a row recomputes, attention gathers the keys and values of all its positions.
        token_count = int(unique_mask.sum())
        key_count = int(unique_mask.any(1).sum()) * self._sequence_length
        return _RecomputePlan(recompute_mask, shared_prefix_rows, max(token_count, key_count // _KEYS_PER_TOKEN))

    # Step 3: pack.

    def _count_layers_to_run(self, edits: list[Edit]) -> int:
        layer_count = self._network.layer_count
        return layer_count - min((edit.first_layer for edit in edits), default=layer_count)

    def _pack_variants(
        self, edit_lists: list[list[Edit]], remaining_layer_counts: list[int]
    ) -> Iterator[list[_Variant]]:
        """Yield the variants of each forward pass, omitting the interventions that change no score.

        A pass starts at the earliest layer that any of its variants needs. Variants with different first layers
        therefore share a pass only while it is too small to saturate the device.
        """
        token_budget = compute_token_budget(self._network, self._sequence_length)
        min_efficient_tokens = compute_min_efficient_tokens(self._network)
        variants: list[_Variant] = []
        token_count = 0
        paths = compute_edit_paths(edit_lists)
        for index in sorted(range(len(edit_lists)), key=lambda index: (remaining_layer_counts[index], paths[index])):
            plan = self._get_plan(edit_lists[index])
            if variants:
                exceeds_budget = token_count + plan.token_cost > token_budget
                starts_earlier = remaining_layer_counts[index] > variants[-1].remaining_layer_count
                if exceeds_budget or (starts_earlier and token_count >= min_efficient_tokens):
                    yield variants
                    variants = []
                    token_count = 0
            if plan.token_cost:
                variants.append(_Variant(index, edit_lists[index], paths[index], plan, remaining_layer_counts[index]))
                token_count += plan.token_cost
        if variants:
            yield variants

    # Step 4: resume.

    def _measure_variants(self, variants: list[_Variant]) -> Tensor:
        """Run `variants` in one forward pass, and return their values, [variant, row, ...]."""
        layout = self._build_variant_layout(variants)
        scored_mask = self._scored_mask.repeat(len(variants), 1)  # [sequence, position]
        rescored_mask = scored_mask & layout.recompute_mask
        forward_pass = self._create_pass(variants, layout, output_indices=layout.flat_indices[rescored_mask])
        readout = self._config.readout
        forward_pass.request_activations(readout.read_sites)
        if len(segments := self._split_segments(variants)) > 1:
            resid = forward_pass.resume_layers(self._run_shared_segments(variants, segments), segments[-1].layers, {})
        else:
            resid = forward_pass.resume_from_cache()
        final = forward_pass.apply_final_norm(resid)  # [rescored token, d_model]
        activations = forward_pass.get_requested_activations()
        sequences, positions = rescored_mask.nonzero(as_tuple=True)
        new_scores = score_tokens(self._network, readout, final, layout.rows[sequences], positions, activations)

        # A scored token before the first edit keeps its baseline score.
        scores = torch.cat([self._baseline_scores] * len(variants))  # [variant * scored token, ...]
        scores[find_true_indices(rescored_mask[scored_mask], scores.device)] = new_scores
        return self._reduce_scores(scores.unflatten(0, (len(variants), -1)))

    def _split_segments(self, variants: list[_Variant]) -> list[Segment]:
        """Return the segments of a pass, or none if it must run as a whole."""
        network = self._network
        # A later segment lacks the activations of earlier ones, and a function may be random.
        has_reads = bool(self._config.readout.reads or network.bound_edits.list_read_sites())
        calls_function = any(edit.calls_function for variant in variants for edit in variant.edits)
        # Different first layers mean that the pass is bound by fixed costs, which segments would add to.
        is_small = variants[0].remaining_layer_count != variants[-1].remaining_layer_count
        if has_reads or calls_function or is_small or not network.can_resume:
            return []
        paths = [variant.path for variant in variants]
        return split_segments(paths, [id(variant.plan) for variant in variants], network.layer_count)

    def _run_shared_segments(self, variants: list[_Variant], segments: list[Segment]) -> Tensor:
        """Run all segments but the last, and return its input for every variant, [token, d_model]."""
        variant_resids: list[Tensor] = []  # each is [token, d_model], and a group shares one tensor
        for segment in segments[:-1]:
            representatives = [variants[index] for index in segment.representatives]
            forward_pass = self._create_pass(representatives, self._build_variant_layout(representatives))
            if variant_resids:
                inputs = torch.cat([variant_resids[index] for index in segment.representatives])
                resid = forward_pass.resume_layers(inputs, segment.layers, {})
            else:
                resid = forward_pass.resume_from_cache(segment.layers.stop)
            forward_pass.require_finite(resid)
            resid = forward_pass.apply_bound_edits(Site("resid_pre", segment.layers.stop), resid)
            group_resids = resid.split(forward_pass.token_indices.variants.bincount().tolist())
            variant_resids = [group_resids[group] for group in segment.group_indices]
        return torch.cat(variant_resids)

    def _create_pass(
        self, variants: list[_Variant], layout: TokenLayout, output_indices: Tensor | None = None
    ) -> ForwardPass:
        return self._network.create_forward_pass(
            self._config.tokens,
            layout,
            variant_edits=[variant.edits for variant in variants],
            cache=self._cache,
            output_indices=output_indices,
            force_finite_check=self._config.force_finite_check,
        )

    def _build_variant_layout(self, variants: list[_Variant]) -> TokenLayout:
        """Lay out one copy of the batch per variant: sequence `variant * row_count + row`."""
        variant_count = len(variants)
        row_count = len(self._rows)
        sequence_variants = torch.arange(variant_count).repeat_interleave(row_count)  # [sequence]
        shared_prefix_rows = torch.cat([variant.plan.shared_prefix_rows for variant in variants])
        return TokenLayout(
            rows=self._rows.repeat(variant_count),
            recompute_mask=torch.cat([variant.plan.recompute_mask for variant in variants]),
            device=self._network.device,
            cache_indices=self._cache_layout.table_indices.repeat(variant_count, 1),
            cache_size=len(self._cache_layout.token_indices),
            variants=sequence_variants,
            shared_prefix_sequences=sequence_variants[:, None] * row_count + shared_prefix_rows,
        )

    def _reduce_scores(self, scores: Tensor) -> Tensor:
        """Reduce [variant, scored token, ...] to [variant, row, ...], unless the sweep is per token."""
        return scores if self._config.per_token else sum_scores_by_row(scores, self._scored_mask, token_axis=1)
