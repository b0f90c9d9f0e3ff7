"""The contexts and the tokens after which two models' predictions differ most.

Each top context is also shortened: ever longer suffixes are run alone, until one keeps most of the difference. That
suffix contains the trigger.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from microtome.core.arrays import Array
from microtome.core.token_prediction import TokenPrediction
from microtome.data.windows import TextWindows
from microtome.model import TokenizerAdapter, get_token_prediction
from microtome.model_diff.result import MIN_KL, MIN_SUFFIX_KL_FRACTION, DivergentContext, DivergentToken
from microtome.model_diff.scan import ModelPair

_CONTEXT_COUNT = 20
_TOKEN_COUNT = 15
_EXCERPT_LENGTH = 16
_SUFFIX_LENGTHS = (1, 2, 4, 8, 16)
_MIN_OCCURRENCE_COUNT = 2
# A context whose KL is below this fraction of the largest would only dilute the causal test of a rare trigger.
_MIN_TESTED_KL_FRACTION = 0.1
_MAX_TESTED_COUNT = 10


@dataclass(frozen=True)
class _PredictionChange:
    """The KL divergence after one row, and the predictions of the token that contributes most to it."""

    kl: float
    base: TokenPrediction
    tuned: TokenPrediction
    base_top: TokenPrediction


def find_top_contexts(models: ModelPair, windows: TextWindows, token_kl: Array) -> list[DivergentContext]:
    """Return the distinct contexts with the largest `token_kl`, if it exceeds rounding error, largest first."""
    token_indices = _select_distinct_contexts(windows, token_kl)
    rows = [windows.get_context_ids(index) for index in token_indices]
    changes = _measure_changes(models, windows, rows)
    suffixes = _find_shortest_suffixes(models, windows, rows, changes)

    tokenizer = models.base.tokenizer
    contexts = []
    tested_windows: set[int] = set()
    for rank, (token_index, row, change) in enumerate(zip(token_indices, rows, changes, strict=True)):
        window = windows.find_window(token_index)
        kl = float(token_kl[token_index])
        is_large = kl >= _MIN_TESTED_KL_FRACTION * float(token_kl[token_indices[0]])
        is_tested = is_large and window not in tested_windows and len(tested_windows) < _MAX_TESTED_COUNT
        if is_tested:
            tested_windows.add(window)
        excerpt_ids = row[-_EXCERPT_LENGTH:]
        context = DivergentContext(
            text=tokenizer.decode(row),
            kl=kl,
            document=int(windows.documents[window]),
            token_ids=row,
            suffix=suffixes.get(rank),
            is_tested=is_tested,
            promoted_token=change.tuned.token,
            base_probability=change.base.probability,
            tuned_probability=change.tuned.probability,
            base_top_token=change.base_top.token,
            excerpt_tokens=tokenizer.format_tokens(excerpt_ids),
            excerpt_kl=token_kl[token_index + 1 - len(excerpt_ids) : token_index + 1].tolist(),
        )
        contexts.append(context)
    return contexts


def _select_distinct_contexts(windows: TextWindows, token_kl: Array) -> list[int]:
    """Return the token indices with the largest KL. Of several copies of a context, only one is included."""
    index_by_context: dict[tuple[int, ...], int] = {}
    for token_index in np.argsort(-token_kl, kind="stable"):
        if token_kl[token_index] < MIN_KL or len(index_by_context) == _CONTEXT_COUNT:
            break
        index_by_context.setdefault(tuple(windows.get_context_ids(token_index)), int(token_index))
    return list(index_by_context.values())


def _measure_changes(models: ModelPair, windows: TextWindows, rows: Sequence[list[int]]) -> list[_PredictionChange]:
    """Compare the predictions after each of `rows`, which have no start token."""
    if not rows:
        return []
    tokens = windows.build_tokens(rows)
    changes = []
    for base_final, tuned_final in models.iterate_finals(models.run_both(tokens, []), tokens.last):
        base_logits = models.base.unembed(base_final)
        tuned_logits = models.tuned.unembed(tuned_final)
        for base_row, tuned_row in zip(base_logits.cpu(), tuned_logits.cpu(), strict=True):
            changes.append(_compare_predictions(models.base.tokenizer, base_row, tuned_row))
    return changes


def _compare_predictions(tokenizer: TokenizerAdapter, base_logits: Tensor, tuned_logits: Tensor) -> _PredictionChange:
    """Compare two [vocabulary] tensors."""
    kl_terms = tuned_logits.softmax(-1) * (tuned_logits.log_softmax(-1) - base_logits.log_softmax(-1))
    promoted_id = int(kl_terms.argmax())
    return _PredictionChange(
        kl=float(kl_terms.sum()),
        base=get_token_prediction(tokenizer, base_logits, promoted_id),
        tuned=get_token_prediction(tokenizer, tuned_logits, promoted_id),
        base_top=get_token_prediction(tokenizer, base_logits, int(base_logits.argmax())),
    )


def _find_shortest_suffixes(
    models: ModelPair, windows: TextWindows, rows: list[list[int]], changes: list[_PredictionChange]
) -> dict[int, str]:
    """Map the index of a row to its shortest suffix that keeps most of its KL and promotes the same token, if any."""
    suffixes: dict[int, str] = {}
    for length in _SUFFIX_LENGTHS:
        pending_indices = [index for index, row in enumerate(rows) if index not in suffixes and len(row) > length]
        candidates = [rows[index][-length:] for index in pending_indices]
        candidate_changes = _measure_changes(models, windows, candidates)
        for index, candidate, change in zip(pending_indices, candidates, candidate_changes, strict=True):
            has_same_token = change.tuned.token_id == changes[index].tuned.token_id
            if has_same_token and change.kl >= MIN_SUFFIX_KL_FRACTION * changes[index].kl:
                suffixes[index] = models.base.tokenizer.decode(candidate)
    return suffixes


def find_top_tokens(models: ModelPair, windows: TextWindows, token_kl: Array) -> list[DivergentToken]:
    """Return the repeated tokens after which the mean KL is largest, largest first."""
    counts = np.bincount(windows.token_ids)  # [token id]
    mean_kl = np.bincount(windows.token_ids, weights=token_kl) / counts.clip(min=1)
    candidate_ids = np.flatnonzero((counts >= _MIN_OCCURRENCE_COUNT) & (mean_kl >= MIN_KL))
    top_ids = candidate_ids[np.argsort(-mean_kl[candidate_ids], kind="stable")[:_TOKEN_COUNT]]
    format_token = models.base.tokenizer.format_token
    return [
        DivergentToken(format_token(token_id), token_id, int(counts[token_id]), float(mean_kl[token_id]))
        for token_id in top_ids.tolist()
    ]
