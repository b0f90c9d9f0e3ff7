"""The causal test of the induction heads.

1. Draw several control groups: as many random heads, from the same layers.
2. Mean-ablate every subset of the induction heads, and every control group.
3. Measure the accuracy on the second copy of repeated random words, and compare the full set with the controls.

Olsson et al. (2022), "In-context Learning and Induction Heads".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from torch import Tensor

from microtome.causal.means import build_mean_ablation_edits, sample_layer_matched_controls
from microtome.core.arrays import Array
from microtome.core.head_grid import Head
from microtome.core.statistics import Estimate, compare_with_controls, estimate_control, estimate_proportion
from microtome.data.repeated_words import WORD_COUNT, build_copy_mask
from microtome.heads.coverage import build_pattern_axis
from microtome.heads.detection.result import CopyingPerformance, Knockout
from microtome.model import Model, Readout, Site, Tokens, compute_logit_statistics, sweep

type _HeadGroup = tuple[Head, ...]

CONTROL_DRAW_COUNT = 5
# The 56 subsets between one head and all six appear only in the report's switches, and would take most of the time.
# They are measured on this fraction of the sequences.
_PARTIAL_SUBSET_FRACTION = 1 / 8
_MIN_PARTIAL_SUBSET_SEQUENCE_COUNT = 4
_PREDICTABLE_WORD_COUNT = WORD_COUNT - 1
_SAMPLE_SOURCE = "the predictions of repeated words"


@dataclass(frozen=True)
class _CopyingSamples:
    """The metrics under one ablation, [sequence], or under all control draws, [sequence, draw]."""

    accuracies: Array
    probabilities: Array


def run_knockout(model: Model, tokens: Tokens, heads: list[Head], means: Mapping[Site, Tensor], seed: int) -> Knockout:
    """Set each subset of `heads` to `means`, and measure the predictions of the repeated words in `tokens`."""
    random = Random(seed)
    scored_heads = build_pattern_axis(model).heads
    controls = [tuple(sample_layer_matched_controls(heads, scored_heads, random)) for _ in range(CONTROL_DRAW_COUNT)]
    subsets = [_select_subset(heads, bitmask) for bitmask in range(2 ** len(heads))]
    partial_subsets = [subset for subset in subsets if 1 < len(subset) < len(heads)]
    main_groups = [group for group in subsets + controls if group not in partial_subsets]

    samples = _measure_ablations(model, tokens, main_groups, means, "Ablating heads")
    sequence_count = max(int(len(tokens) * _PARTIAL_SUBSET_FRACTION), _MIN_PARTIAL_SUBSET_SEQUENCE_COUNT)
    first_sequences = tokens.select_rows(slice(sequence_count))
    samples |= _measure_ablations(model, first_sequences, partial_subsets, means, "Ablating their subsets")

    subset_performances = [_summarize_samples(samples[subset]) for subset in subsets]
    knockout_accuracies = samples[tuple(heads)].accuracies
    control_samples = _CopyingSamples(
        accuracies=np.stack([samples[group].accuracies for group in controls], 1),
        probabilities=np.stack([samples[group].probabilities for group in controls], 1),
    )
    accuracy_gaps = control_samples.accuracies - knockout_accuracies[:, None]  # [sequence, draw]
    return Knockout(
        heads=list(map(str, heads)),
        before=subset_performances[0],
        after=subset_performances[-1],
        subsets=subset_performances,
        control=_summarize_samples(control_samples),
        control_heads=[list(map(str, group)) for group in controls],
        accuracy_gap=estimate_control(accuracy_gaps, source=_SAMPLE_SOURCE),
        harm_beyond_controls=compare_with_controls(
            -knockout_accuracies, -control_samples.accuracies, source=_SAMPLE_SOURCE
        ),
    )


def _select_subset(heads: list[Head], bitmask: int) -> _HeadGroup:
    return tuple(head for bit, head in enumerate(heads) if bitmask & (1 << bit))


def _measure_ablations(
    model: Model, tokens: Tokens, groups: list[_HeadGroup], means: Mapping[Site, Tensor], progress_label: str
) -> dict[_HeadGroup, _CopyingSamples]:
    """Mean-ablate each of `groups`, in one sweep."""
    interventions = [build_mean_ablation_edits(group, means) for group in groups]
    readout = _build_copying_readout(model, tokens)
    values = sweep(model, tokens, interventions, readout, label=progress_label).values.numpy()  # [group, sequence, 2]
    accuracies, probabilities = np.moveaxis(values, -1, 0)
    # Accuracy is a count of words, and a sum of float32 fractions would leave a perfect score just short of 1.
    accuracies = np.round(accuracies * _PREDICTABLE_WORD_COUNT) / _PREDICTABLE_WORD_COUNT
    return {group: _CopyingSamples(accuracies[index], probabilities[index]) for index, group in enumerate(groups)}


def _build_copying_readout(model: Model, tokens: Tokens) -> Readout:
    """Build a readout of each row's top-1 accuracy and mean probability on the words that its first copy determines."""

    def compute_metrics(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        statistics = compute_logit_statistics(model, final, tokens.ids[rows, positions + 1, None])
        probabilities = statistics.log_probabilities.exp()  # [token, 1]
        metrics = torch.cat([statistics.is_top.to(probabilities), probabilities], -1)  # [token, 2]
        return metrics / _PREDICTABLE_WORD_COUNT

    return Readout(build_copy_mask(tokens, 1), compute_metrics)


def _summarize_samples(samples: _CopyingSamples) -> CopyingPerformance:
    accuracy = _estimate_metric(samples.accuracies)
    probability = _estimate_metric(samples.probabilities)
    return CopyingPerformance(
        accuracy=accuracy.value,
        probability=probability.value,
        intervals={"accuracy": accuracy, "probability": probability},
        sequences=len(samples.accuracies),
    )


def _estimate_metric(values: Array) -> Estimate:
    """Estimate the mean of `values`, [sequence] or [sequence, draw].

    The interval lies within [0, 1], and has a nonzero width even if all values are 0 or 1.
    """
    if values.ndim == 1:
        return estimate_proportion(values, source=_SAMPLE_SOURCE)
    over_draws = estimate_control(values, source=_SAMPLE_SOURCE)
    if not over_draws.has_interval:
        return over_draws
    over_sequences = estimate_proportion(values.mean(1), source=_SAMPLE_SOURCE)
    endpoints = np.array([over_draws.low, over_draws.high, over_sequences.low, over_sequences.high]).clip(0, 1)
    return Estimate(over_draws.value, float(endpoints.min()), float(endpoints.max()))
