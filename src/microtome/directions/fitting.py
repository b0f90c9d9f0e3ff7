"""`fit_probes`: linear probes at every layer, scored on texts that selected nothing.

1. `splits`: divide the training split into folds of whole groups.
2. `selection`: select each layer's pooling and penalty, and the best layer, on those folds.
3. `classifiers`: fit a logistic regression and a difference of means at each layer, on the training split.
4. `scores`: score them on the test split, and compare the best layer's logistic regression with the `baselines`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from microtome.core import progress
from microtome.core.arrays import Array
from microtome.core.errors import InputError
from microtome.directions.baselines import build_bag_of_tokens, compute_majority_logits, shuffle_labels
from microtome.directions.classifiers import (
    LinearClassifier,
    TrainingSet,
    build_nearest_mean_classifier,
    compute_class_means,
    fit_cross_validated_logistic,
    use_one_blas_thread,
)
from microtome.directions.scores import (
    BAG_OF_TOKENS,
    MAJORITY_CLASS,
    SHUFFLED_LABELS,
    BaselineScores,
    ClassifierScores,
    estimate_accuracy_difference,
    score_logits,
)
from microtome.directions.selection import Candidate, RankedCandidate, rank_candidates, select_final_folds
from microtome.directions.splits import Split, build_folds


@dataclass(frozen=True, eq=False)
class CandidateFit:
    """The classifiers of one layer and pooling, which are fitted on the training split and scored on the test split."""

    layer: int
    pooling: str
    penalty: float
    validation_accuracy: float  # cross-validated within the training split
    logistic: LinearClassifier
    class_means: Array  # [class, d_model]
    test_logits: Array  # [test text, class], of `logistic`
    logistic_scores: ClassifierScores
    mean_difference_scores: ClassifierScores


@dataclass(frozen=True, eq=False)
class ProbeFit:
    """The classifiers of every layer and pooling, as the training split ranks them, and the first one's baselines."""

    candidates: list[CandidateFit]
    baselines: dict[str, BaselineScores]

    @property
    def best(self) -> CandidateFit:
        """The selected layer and pooling."""
        return self.candidates[0]

    @property
    def layers(self) -> list[CandidateFit]:
        """Each layer with its selected pooling, in ascending order."""
        fits_by_layer = {fit.layer: fit for fit in reversed(self.candidates)}
        return [fits_by_layer[layer] for layer in sorted(fits_by_layer)]

    @property
    def is_decodable(self) -> bool:
        """Whether the selected probe is above chance on the test split. No other layer's scores support a claim."""
        return self.best.logistic_scores.is_above_chance


@use_one_blas_thread()
def fit_probes(
    activations: Mapping[Candidate, Array], token_ids: Sequence[Sequence[Hashable]], split: Split, seed: int = 0
) -> ProbeFit:
    """Fit and score a probe at each layer.

    Parameters
    ----------
    activations
        [text, d_model] for each (layer, pooling).
    token_ids
        Each text's tokens, for the bag-of-tokens baseline.
    split
        The labels and the test split, from `split_texts`.
    seed
        The seed of the folds and of the shuffled labels.

    Raises
    ------
    InputError
        If an activation is not finite.
    """
    _validate_activations(activations)
    is_test = split.is_test
    folds = build_folds(split, seed)
    ranking = rank_candidates(activations, split, folds)
    fits = [
        _fit_candidate(activations[candidate.layer, candidate.pooling], split, candidate)
        for candidate in progress.track_progress(ranking, "Fitting probes")
    ]
    best = fits[0]
    best_activations = activations[best.layer, best.pooling]
    is_probe_correct = best.test_logits.argmax(1) == split.test_labels

    def score_baseline(logits: Array, labels: Array) -> BaselineScores:
        scores = score_logits(logits, labels, split.test_clusters)
        is_correct = logits.argmax(1) == labels
        probe_advantage = estimate_accuracy_difference(is_probe_correct, is_correct, split.test_clusters)
        return BaselineScores(scores.accuracy, scores.auroc, probe_advantage)

    bag = build_bag_of_tokens(token_ids, is_test)
    bag_classifier = fit_cross_validated_logistic(bag[~is_test], split.training_labels, select_final_folds(folds))
    shuffled_labels = shuffle_labels(split.labels, is_test, seed)
    shuffled_set = TrainingSet.from_inputs(best_activations[~is_test], shuffled_labels[~is_test])
    shuffled_logits = shuffled_set.fit_logistic(best.penalty).compute_logits(best_activations[is_test])
    baselines = {
        MAJORITY_CLASS: score_baseline(compute_majority_logits(split.labels, is_test), split.test_labels),
        SHUFFLED_LABELS: score_baseline(shuffled_logits, shuffled_labels[is_test]),
        BAG_OF_TOKENS: score_baseline(bag_classifier.compute_logits(bag[is_test]), split.test_labels),
    }
    return ProbeFit(fits, baselines)


def _validate_activations(activations: Mapping[Candidate, Array]) -> None:
    for (layer, pooling), values in activations.items():
        is_finite = np.isfinite(values).all(1)  # [text]
        if not is_finite.all():
            raise InputError(
                f"The activation of row {is_finite.argmin() + 1:,} at layer {layer}, with the pooling {pooling!r}, is "
                "not finite. Check that the weights are finite, and use dtype float32 if half precision overflows."
            )


def _fit_candidate(activations: Array, split: Split, candidate: RankedCandidate) -> CandidateFit:
    training_activations = activations[~split.is_test]
    penalty = candidate.validation.penalty
    logistic = TrainingSet.from_inputs(training_activations, split.training_labels).fit_logistic(penalty)
    class_means = compute_class_means(training_activations, split.training_labels)

    test_activations = activations[split.is_test]
    logistic_logits = logistic.compute_logits(test_activations)
    mean_difference_logits = build_nearest_mean_classifier(class_means).compute_logits(test_activations)
    return CandidateFit(
        layer=candidate.layer,
        pooling=candidate.pooling,
        penalty=penalty,
        validation_accuracy=candidate.validation.accuracy,
        logistic=logistic,
        class_means=class_means,
        test_logits=logistic_logits,
        logistic_scores=score_logits(logistic_logits, split.test_labels, split.test_clusters),
        mean_difference_scores=score_logits(mean_difference_logits, split.test_labels, split.test_clusters),
    )
