"""Tests of a matrix from list items to list items, and the scores that random matrices reach on them."""

from collections import Counter

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor
from torch.nn.functional import one_hot

from microtome.data.ordinals import OrdinalItem, OrdinalVocabulary
from microtome.heads.detection.result import SUCCESSOR_THRESHOLD
from microtome.successor_heads.result import RELATIONS

_FALSE_POSITIVE_RATE = 0.01
_MIN_CATEGORY_THRESHOLD = 0.5


def classify_top_outputs(matrices: Tensor, ordinals: OrdinalVocabulary) -> Tensor:
    """Return the relation of each item's top output to the item, one-hot over `RELATIONS`.

    `matrices` is [..., input token, output token], over `ordinals.tokens`. The result is [item, ..., relation], for
    the items that have a successor.
    """
    index_by_token = {token: index for index, token in enumerate(ordinals.tokens)}
    items = [item for item, _ in ordinals.successor_pairs]
    relation_table = np.full((len(items), len(index_by_token)), len(RELATIONS) - 1)  # [item, output token]
    for row, item in enumerate(items):
        for output in ordinals.items:
            column = index_by_token[output.token]
            relation_index = RELATIONS.index(_get_relation(item, output))
            # A token in two lists counts by its closer relation.
            relation_table[row, column] = min(relation_table[row, column], relation_index)

    item_indices = [index_by_token[item.token] for item in items]
    top_outputs = matrices.argmax(-1)[..., item_indices]  # [..., item]
    relation_indices = torch.from_numpy(relation_table)[torch.arange(len(items)), top_outputs]  # [..., item]
    return one_hot(relation_indices, len(RELATIONS)).movedim(-2, 0).float()


def _get_relation(item: OrdinalItem, output: OrdinalItem) -> str:
    if output.category != item.category:
        return "equivalent item" if output.value == item.value else "other list"
    if output.value == item.value + 1:
        return "successor"
    if output.value == item.value:
        return "same item"
    return "later item" if output.value > item.value else "earlier item"


def compute_test_scores(relations: Tensor) -> dict[str, Tensor]:
    """Return the score on each test, [...], from `relations`, [..., relation]: one-hot, or a mean over items."""
    fractions = dict(zip(RELATIONS, relations.unbind(-1), strict=True))
    return {
        "succession": fractions["successor"],
        "repetition": fractions["same item"],
        "category": 1 - fractions["equivalent item"] - fractions["other list"],
    }


def compute_succession_threshold(ordinals: OrdinalVocabulary, matrix_count: int) -> float:
    """Return the succession score above which a matrix is significant.

    It is at least `SUCCESSOR_THRESHOLD`. The best of `matrix_count` random matrices exceeds it under 1% of the time.
    """
    hit_probability = 1 / len(ordinals.tokens)
    chance_score = _compute_binomial_threshold(len(ordinals.successor_pairs), hit_probability, matrix_count)
    return max(chance_score, SUCCESSOR_THRESHOLD)


def compute_category_threshold(ordinals: OrdinalVocabulary, matrix_count: int) -> float:
    """Return the fraction of top outputs in the item's list above which a matrix passes the category test.

    It is at least one half, and the best of `matrix_count` random matrices exceeds it under 1% of the time.
    """
    list_sizes = Counter(item.category for item in ordinals.items)
    item_count = len(ordinals.successor_pairs)
    mean_list_size = sum(list_sizes[item.category] for item, _ in ordinals.successor_pairs) / item_count
    hit_probability = min(mean_list_size / len(ordinals.tokens), 1.0)
    return max(_compute_binomial_threshold(item_count, hit_probability, matrix_count), _MIN_CATEGORY_THRESHOLD)


def _compute_binomial_threshold(trial_count: int, hit_probability: float, comparison_count: int) -> float:
    """Return the lowest hit rate whose binomial tail, with a Bonferroni correction, is below 1%."""
    hit_count = 0
    while bdtrc(hit_count, trial_count, hit_probability) * comparison_count >= _FALSE_POSITIVE_RATE:
        hit_count += 1
    return hit_count / trial_count
