"""A classifier's accuracy and AUROC on held-out texts, with intervals that treat each cluster as one sample."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import special, stats

from microtome.core.arrays import Array
from microtome.core.statistics import SIGNIFICANCE_LEVEL, Estimate, estimate_mean, estimate_proportion

CHANCE_AUROC = 0.5
# The names of the baselines.
MAJORITY_CLASS = "majority class"
SHUFFLED_LABELS = "shuffled labels"
BAG_OF_TOKENS = "bag of tokens"


@dataclass(frozen=True)
class ClassifierScores:
    """A classifier's scores on the test split.

    Attributes
    ----------
    accuracy
        The fraction of texts whose class it predicts.
    auroc
        The area under the ROC curve. With more than two classes, the mean of each class against the rest.
    """

    accuracy: Estimate
    auroc: Estimate

    @property
    def is_above_chance(self) -> bool:
        """Whether the AUROC's interval is above 0.5. Unlike accuracy, it does not depend on the class frequencies."""
        return self.auroc.low is not None and self.auroc.low > CHANCE_AUROC


@dataclass(frozen=True)
class BaselineScores(ClassifierScores):
    """A baseline's scores on the test split.

    Attributes
    ----------
    probe_advantage
        The probe's accuracy minus this baseline's, with a paired interval. The probe is better if it `is_positive`.
    """

    probe_advantage: Estimate


def score_logits(logits: Array, labels: Array, clusters: Array) -> ClassifierScores:
    """Score `logits`, [text, class], against `labels`, [text], which must have at least two classes."""
    accuracy = estimate_proportion(logits.argmax(1) == labels, source="the accuracy", clusters=clusters)
    return ClassifierScores(accuracy, estimate_auroc(_compute_log_odds(logits), labels, clusters))


def estimate_auroc(scores: Array, labels: Array, clusters: Array) -> Estimate:
    """Estimate the mean one-against-rest AUROC of `scores`, [text, class], over the classes in `labels`, [text].

    The interval covers two Wilson intervals. One uses the variance that the clusters show, from each text's influence
    (DeLong's method). That variance vanishes if a small sample is separated by chance, so the other uses the variance
    of scores that are independent of the labels.
    """
    present_classes = np.unique(labels)
    is_member = labels[:, None] == present_classes  # [text, class]
    scores = scores[:, present_classes]
    ranks = stats.rankdata(scores, axis=0)  # [text, class]
    pseudo_values = np.mean([_compute_pseudo_values(*columns) for columns in zip(ranks.T, is_member.T, strict=True)], 0)
    observed = estimate_proportion(pseudo_values, source="the AUROC", clusters=clusters)
    value = float(np.clip(observed.value, 0, 1))
    if observed.low is None or observed.high is None:
        return Estimate(value, None, None)

    # The number of binary outcomes whose mean has this variance at chance.
    effective_count = CHANCE_AUROC**2 / max(_compute_null_variance(ranks, is_member, clusters), 1e-12)
    shrinkage = special.ndtri(1 - SIGNIFICANCE_LEVEL / 2) ** 2 / effective_count
    center = (value + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = np.clip([min(observed.low, center - margin), max(observed.high, center + margin)], 0, 1)
    return Estimate(value, float(low), float(high))


def estimate_accuracy_difference(first_correct: Array, second_correct: Array, clusters: Array) -> Estimate:
    """Estimate the first classifier's accuracy minus the second's, from their 0/1 outcomes on the same texts.

    The interval includes one extra win for each (Bonett and Price, 2012). Without them it is too narrow where the
    classifiers rarely disagree, and has no width where they never do.
    """
    differences = np.subtract(first_correct, second_correct, dtype=float)
    value = float(differences.mean())
    cluster_count = len(np.unique(clusters))
    if cluster_count < 2:
        return Estimate(value, None, None)
    mean_cluster_size = round(len(clusters) / cluster_count)
    padded_differences = np.append(differences, np.repeat([1, -1], mean_cluster_size))
    extra_clusters = clusters.max() + np.array([1, 2])
    padded_clusters = np.append(clusters, np.repeat(extra_clusters, mean_cluster_size))
    padded = estimate_mean(padded_differences, source="the accuracy difference", clusters=padded_clusters)
    if padded.low is None or padded.high is None:
        return Estimate(value, None, None)
    return Estimate(value, max(padded.low, -1.0), min(padded.high, 1.0))


def _compute_log_odds(logits: Array) -> Array:
    """Return each class's log odds against the rest, [text, class]. Probabilities would round to ties at 0 and 1."""
    other_logits = [special.logsumexp(np.delete(logits, label, axis=1), axis=1) for label in range(logits.shape[1])]
    return np.asarray(logits - np.stack(other_logits, axis=1))


def _compute_pseudo_values(ranks: Array, is_member: Array) -> Array:
    """Return one class's AUROC plus each text's influence on it, [text]."""
    # The fraction of each text's pairs with the other side in which the member ranks higher.
    placements = np.empty(len(ranks))
    placements[is_member] = (ranks[is_member] - stats.rankdata(ranks[is_member])) / (~is_member).sum()
    placements[~is_member] = 1 - (ranks[~is_member] - stats.rankdata(ranks[~is_member])) / is_member.sum()
    auroc = placements[is_member].mean()
    side_fractions = np.where(is_member, is_member.mean(), 1 - is_member.mean())
    return np.asarray(auroc + (placements - auroc) / side_fractions)


def _compute_null_variance(ranks: Array, is_member: Array, clusters: Array) -> float:
    """Return the variance of the mean AUROC if `ranks` are independent of `is_member`. Both are [text, class].

    The mean AUROC is 0.5 plus the sum of `contrasts * centered_ranks`. Its variance is that over permutations of the
    texts, plus a term for the pairs in one cluster, where both the labels and the ranks can be correlated.
    """
    text_count, class_count = ranks.shape
    member_counts = is_member.sum(0)
    contrasts = (is_member - is_member.mean(0)) / (member_counts * (text_count - member_counts) * class_count)
    centered_ranks = ranks - ranks.mean(0)
    _, cluster_indices, cluster_sizes = np.unique(clusters, return_inverse=True, return_counts=True)

    def sum_products(values: Array) -> tuple[Array, Array]:
        """Return the sums of outer products, [class, class], over texts and over pairs of texts in one cluster."""
        cluster_totals = np.zeros((len(cluster_sizes), class_count))
        np.add.at(cluster_totals, cluster_indices, values)
        text_products = values.T @ values
        return text_products, cluster_totals.T @ cluster_totals - text_products

    text_contrasts, pair_contrasts = sum_products(contrasts)
    text_ranks, pair_ranks = sum_products(centered_ranks)
    pair_count = max((cluster_sizes * (cluster_sizes - 1)).sum(), 1)
    permutation_variance = (text_contrasts * text_ranks).sum() / (text_count - 1)
    cluster_variance = max((pair_contrasts * pair_ranks).sum() / pair_count, 0)
    # Centering removes one cluster's share of the variance between clusters.
    return float(permutation_variance + cluster_variance * len(cluster_sizes) / (len(cluster_sizes) - 1))
