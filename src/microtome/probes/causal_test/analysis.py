"""`run_causal_test`: add and ablate a probe's direction, and measure the model's output.

1. Build trials: two answers of different classes (see `trials.py`), or read the user's (see `behavior.py`). The
   *preference* is the log probability of the first answer minus that of the second.
2. Add and subtract the first answer's class direction, and take half the difference of the preferences. Damage that
   does not depend on the sign cancels, and so does damage that affects both classes alike.
3. Ablate the directions, and take the fall in the preference.
4. Repeat both with random directions (see `interventions.py`), and measure the loss of each edit on ordinary text.

The probe's own score is never read, because any edit along its direction changes that score by construction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from microtome.core.arrays import Array
from microtome.core.errors import InputError
from microtome.core.statistics import compare_with_controls, estimate_control, estimate_mean
from microtome.data.labelled import LabelledData
from microtome.data.likelihood import Continuation
from microtome.data.prose import tokenize_prose
from microtome.data.sources import Texts
from microtome.model import (
    Edit,
    Model,
    Readout,
    Site,
    Tokens,
    compute_logit_statistics,
    isolate_torch_state,
    record_selected_tokens,
    sweep,
)
from microtome.probes.causal_test.interventions import RANDOM_DIRECTION_COUNT, Interventions
from microtome.probes.causal_test.result import BehaviorKind, CausalTest, InterventionEffect
from microtome.probes.causal_test.trials import MIN_CLUSTER_COUNT, Trial, build_held_out_trials
from microtome.probes.probe import Probe

_PASSAGE_COUNT = 8
_PASSAGE_LENGTH = 16
_MAX_RECORDED_TRIALS = 64
_MAX_RECORDED_TOKENS_PER_ROW = 32
_PREFERENCE_SOURCE = "the answers' log probabilities"
_LOSS_SOURCE = "the loss on ordinary text"


@isolate_torch_state()
@torch.no_grad()
def run_causal_test(
    model: Model,
    probe: Probe,
    data: LabelledData,
    held_out_indices: Array,
    *,
    is_decodable: bool,
    behavior: Sequence[Trial] | None = None,
    text: Texts | None = None,
    seed: int = 0,
) -> CausalTest:
    """Test whether the output of `model` depends on the directions of `probe`.

    Parameters
    ----------
    model, probe
        The model, and a probe that was trained on it.
    data, held_out_indices
        The labelled texts, and the indices of those that the probe's training did not see.
    is_decodable
        Whether the probe predicts the held-out labels.
    behavior
        Trials from `read_behavior`, to use in place of the held-out texts.
    text
        Ordinary text, for the loss. By default, a bundled page of English.
    seed
        The seed for the pairs and the random directions.

    Returns
    -------
    CausalTest
        If the inputs do not allow the test, it has a `skip_reason`. No error is raised, which would lose the probe.
    """
    kind: BehaviorKind = "supplied" if behavior else "contrast_pairs" if data.has_contrast_pairs else "texts"
    try:
        trial_lists = (behavior, behavior) if behavior else build_held_out_trials(model, data, held_out_indices, seed)
        addition_trials, ablation_trials = trial_lists
        sample_tokens = _tokenize_continuations(model, _list_continuations(addition_trials[:_MAX_RECORDED_TRIALS]))
        class_vectors = probe.directions * probe.separations[:, None]  # [class, d_model]
        activations = _record_activations(model, sample_tokens, probe.site)
        interventions = Interventions.sample_controls(probe.site, class_vectors, activations, seed)
        passages = _select_passages(model, tokenize_prose(model, text, fallback=sample_tokens))
        addition = _measure_addition(model, interventions, addition_trials, passages)
        ablation = None
        baseline_preference = None
        if len({trial.cluster for trial in ablation_trials}) >= MIN_CLUSTER_COUNT:
            ablation, preferences = _measure_ablation(model, interventions, ablation_trials, passages)
            baseline_preference = estimate_mean(preferences, source=_PREFERENCE_SOURCE, clusters=ablation.clusters)

        labels = np.array([trial.label for trial in addition_trials])
        addition_by_class = {
            probe.classes[label]: estimate_mean(
                addition.effects[labels == label, 0],
                source=_PREFERENCE_SOURCE,
                clusters=addition.clusters[labels == label],
            )
            for label in np.unique(labels).tolist()
        }
        return CausalTest(
            behavior=kind,
            is_decodable=is_decodable,
            random_direction_count=RANDOM_DIRECTION_COUNT,
            addition=addition.estimate_effect(),
            ablation=None if ablation is None else ablation.estimate_effect(),
            addition_by_class=addition_by_class,
            baseline_preference=baseline_preference,
        )
    except InputError as error:
        return CausalTest(behavior=kind, is_decodable=is_decodable, skip_reason=str(error))


@dataclass(frozen=True)
class _Measurements:
    """The samples of one intervention. On each `draw` axis, index 0 is the probe's direction."""

    effects: Array  # [trial, draw]
    clusters: Array  # [trial]
    added_losses: Array  # [passage, draw]

    def estimate_effect(self) -> InterventionEffect:
        observed = self.effects[:, 0]
        controls = self.effects[:, 1:]
        return InterventionEffect(
            effect=estimate_mean(observed, source=_PREFERENCE_SOURCE, clusters=self.clusters),
            random_effect=estimate_control(controls, source=_PREFERENCE_SOURCE, clusters=self.clusters),
            excess_effect=compare_with_controls(observed, controls, source=_PREFERENCE_SOURCE, clusters=self.clusters),
            added_loss=estimate_mean(self.added_losses[:, 0], source=_LOSS_SOURCE),
            random_added_loss=estimate_control(self.added_losses[:, 1:], source=_LOSS_SOURCE),
            trial_count=len(observed),
        )


def _measure_addition(
    model: Model, interventions: Interventions, trials: Sequence[Trial], passages: list[Continuation]
) -> _Measurements:
    """Measure each trial under its own class's edits. The classes take turns on the passages."""
    labels = np.array([trial.label for trial in trials])
    tested_labels = np.unique(labels)
    passage_labels = np.resize(tested_labels, len(passages))
    effects = np.zeros((len(trials), 1 + RANDOM_DIRECTION_COUNT))
    added_losses = np.zeros((len(passages), 1 + RANDOM_DIRECTION_COUNT))
    for label in tested_labels.tolist():
        trial_indices = np.flatnonzero(labels == label)
        passage_indices = np.flatnonzero(passage_labels == label)
        _, preference_changes, loss_changes = _measure_edits(
            model,
            interventions.build_addition_edits(label),
            [trials[index] for index in trial_indices.tolist()],
            [passages[index] for index in passage_indices],
        )
        added, subtracted = np.split(preference_changes, 2, axis=1)
        effects[trial_indices] = (added - subtracted) / 2
        added_losses[passage_indices] = np.mean(np.split(loss_changes, 2, axis=1), axis=0)
    return _Measurements(effects, np.array([trial.cluster for trial in trials]), added_losses)


def _measure_ablation(
    model: Model, interventions: Interventions, trials: Sequence[Trial], passages: list[Continuation]
) -> tuple[_Measurements, Array]:
    """Return the ablation's samples, and the unedited preferences, [trial]."""
    edits = interventions.build_ablation_edits(model.device)
    preferences, preference_changes, added_losses = _measure_edits(model, edits, trials, passages)
    return _Measurements(-preference_changes, np.array([trial.cluster for trial in trials]), added_losses), preferences


def _measure_edits(
    model: Model, edits: list[Edit], trials: Sequence[Trial], passages: list[Continuation]
) -> tuple[Array, Array, Array]:
    """Return the unedited preferences, [trial], their changes, [trial, edit], and the added losses, [passage, edit]."""
    continuations = [*_list_continuations(trials), *passages]
    tokens = _tokenize_continuations(model, continuations)
    target_ids = torch.full_like(tokens.ids, -1)  # [row, position]
    for row, (prompt_ids, answer_ids) in enumerate(continuations):
        target_ids[row, len(prompt_ids) - 1 : tokens.lengths[row]] = torch.tensor(answer_ids)

    def score_targets(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        return compute_logit_statistics(model, final, target_ids[rows, positions, None]).log_probabilities[:, 0]

    result = sweep(model, tokens, edits, Readout(target_ids >= 0, score_targets), label="Testing the direction")
    baseline = result.baseline.double().numpy()  # [row]
    changes = result.effects.double().numpy().T  # [row, edit]
    answer_rows = slice(len(trials))
    wrong_rows = slice(len(trials), 2 * len(trials))
    passage_lengths = np.array([len(answer_ids) for _, answer_ids in passages])
    added_losses = -changes[2 * len(trials) :] / passage_lengths[:, None]
    return baseline[answer_rows] - baseline[wrong_rows], changes[answer_rows] - changes[wrong_rows], added_losses


def _list_continuations(trials: Sequence[Trial]) -> list[Continuation]:
    return [trial.answer for trial in trials] + [trial.wrong for trial in trials]


def _tokenize_continuations(model: Model, continuations: list[Continuation]) -> Tokens:
    """Return the inputs that predict every token of each answer."""
    return model.tokenize(
        [[*prompt_ids, *answer_ids[:-1]] for prompt_ids, answer_ids in continuations]
    ).mark_auxiliary()


def _record_activations(model: Model, tokens: Tokens, site: Site) -> Tensor:
    """Return [token, d_model] for the last tokens of each row, in row order, in float32 on the CPU."""
    _, positions = tokens.index_grid
    mask = tokens.content_token_mask & (positions >= tokens.lengths[:, None] - _MAX_RECORDED_TOKENS_PER_ROW)
    if not mask.any():
        raise InputError("Every prompt has one token, and edits skip position 0. Pass longer prompts.")
    activations_by_row = {}
    for batch in record_selected_tokens(model, tokens, [site], mask):
        recording = batch.activations[site].cpu().float()
        for row, token_indices in zip(batch.rows.tolist(), batch.token_indices, strict=True):
            activations_by_row[row] = recording[token_indices[mask[row, : len(token_indices)]]]
    return torch.cat([activations_by_row[row] for row in sorted(activations_by_row)])


def _select_passages(model: Model, prose: Tokens) -> list[Continuation]:
    """Return short, disjoint passages that are spread evenly over `prose`."""
    token_ids = prose.ids[prose.content_token_mask].tolist()
    stride = max(len(token_ids) // _PASSAGE_COUNT, 3)
    length = min(_PASSAGE_LENGTH, stride, model.context_length - 1)
    starts = range(0, len(token_ids) - length + 1, stride)[:_PASSAGE_COUNT]
    rows = [model.tokenizer.prepend_start_token(token_ids[start : start + length]) for start in starts]
    return [(row[:2], row[2:]) for row in rows]  # no edit reaches the prediction at position 0
