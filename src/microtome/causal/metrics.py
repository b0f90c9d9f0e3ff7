"""The metrics that an experiment measures on each example, as `Readout` values for the engine.

Each `score_tokens` function takes the final norm's output at the scored tokens, [token, d_model], with the row and the
position of each token, and returns one number per token. The engine sums those over each row.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from microtome.causal.baseline import METRIC_NAMES
from microtome.causal.model_differences import build_kl_readout
from microtome.core.errors import InputError, require_one_of
from microtome.data.task import TaskBatch, WeightedTargetTokens
from microtome.data.task_examples import Example, has_multiple_tokens
from microtome.model import (
    ActivationMetric,
    Model,
    Readout,
    Tokens,
    compute_logit_statistics,
    copy_to_device,
    find_true_indices,
)

# Maps next-token logits, [n, vocabulary], and the indices of their examples, [n], to one number each, [n]. It is
# evaluated at every token of the answer, and summed. An `ActivationMetric` is such a function with further arguments.
type MetricFunction = Callable[[Tensor, Tensor], Tensor]
type Metric = str | MetricFunction

_WEIGHT_SUM_TOLERANCE = 1e-5


def resolve_metric(metric: Metric | None, examples: Sequence[Example]) -> Metric:
    """Return `metric`, normalized and validated against `examples`, or their default metric if it is None."""
    if metric is None:
        return get_default_metric(examples)
    if callable(metric):
        return metric
    metric = str(metric).replace("-", "_")
    require_one_of("metric", metric, METRIC_NAMES)
    if metric in ("logit_diff", "prob_diff") and not examples[0].wrong:
        raise InputError(
            f"`metric` {metric}, the {METRIC_NAMES[metric]}, needs a `wrong` answer in every row. Add one, or use "
            "log_prob."
        )
    if metric == "prob_diff":
        long_example = next(filter(has_multiple_tokens, examples), None)
        if long_example:
            raise InputError(
                f"{long_example.row.location} has an answer of several tokens, and `metric` prob_diff needs single "
                "tokens. Use logit_diff."
            )
    return metric


def get_default_metric(examples: Sequence[Example]) -> str:
    """Return log_prob if there are no wrong answers, prob_diff for sets of answers, and otherwise logit_diff."""
    if not examples[0].wrong:
        return "log_prob"
    return "prob_diff" if examples[0].sets else "logit_diff"


def build_readout(task: TaskBatch, metric: Metric) -> Readout:
    """Build the readout of `metric`, which `resolve_metric` returned, for the rows of `task`."""
    match metric:
        case "logit_diff":
            return build_log_probability_readout(task.model, task.difference)
        case "prob_diff":
            return _build_probability_difference_readout(task.model, task.difference)
        case "log_prob" if task.has_sets:
            return _build_set_log_probability_readout(task.model, task.answer)
        case "log_prob":
            return build_log_probability_readout(task.model, task.answer)
        case "kl":
            return _build_kl_readout(task)
    assert callable(metric)
    return _build_custom_readout(task, metric)


def evaluate_readout(model: Model, tokens: Tokens, readout: Readout) -> Tensor:
    """Run `tokens` without edits, and return each row's value, [row]."""
    return readout.compute_row_totals(model, model.run(tokens, readout.reads))


def build_log_probability_readout(model: Model, targets: WeightedTargetTokens) -> Readout:
    """Build a readout of the weighted sum of the target tokens' log probabilities.

    Where a position's weights sum to zero, the softmax's denominator cancels, and only the targets' logits are needed.
    """
    needs_denominator = targets.weights.sum(-1).abs() > _WEIGHT_SUM_TOLERANCE  # [row, position]

    def score_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        target_ids = targets.tokens[rows, positions]  # [token, term]
        # Gathering each term's unembedding vector takes more memory than all the logits, once there are many terms.
        if target_ids.shape[1] * model.d_model > model.vocabulary_size:
            logits = compute_logit_statistics(model, final, target_ids).target_logits
        else:
            logits = model.unembed_tokens(final, target_ids)
        weights = copy_to_device(targets.weights[rows, positions], final.device)
        scores = (logits * weights).sum(-1)
        indices = find_true_indices(needs_denominator[rows, positions], final.device)
        if len(indices):
            log_denominators = compute_logit_statistics(model, final[indices]).log_normalizers
            scores[indices] -= log_denominators * weights[indices].sum(-1)
        return scores

    return Readout(targets.scored, score_tokens)


def _build_probability_difference_readout(model: Model, targets: WeightedTargetTokens) -> Readout:
    """Read the total probability of the tokens with a positive weight, minus that of those with a negative weight."""

    def score_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        target_ids = targets.tokens[rows, positions]  # [token, term]
        signs = copy_to_device(targets.weights[rows, positions].sign(), final.device)
        probabilities = compute_logit_statistics(model, final, target_ids).log_probabilities.exp()
        return (probabilities * signs).sum(-1)

    return Readout(targets.scored, score_tokens)


def _build_set_log_probability_readout(model: Model, targets: WeightedTargetTokens) -> Readout:
    """Read the logarithm of the total probability of the tokens with a nonzero weight."""

    def score_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        target_ids = targets.tokens[rows, positions]  # [token, term]
        is_unused = copy_to_device(targets.weights[rows, positions] == 0, final.device)
        log_probabilities = compute_logit_statistics(model, final, target_ids).log_probabilities
        return log_probabilities.masked_fill(is_unused, -torch.inf).logsumexp(-1)

    return Readout(targets.scored, score_tokens)


def _build_kl_readout(task: TaskBatch) -> Readout:
    """Read the KL divergence from the unedited clean run."""
    model = task.model
    scored = task.answer.scored  # [row, position]
    clean_final = model.run(task.clean).final[scored]
    return build_kl_readout(model, scored, model.unembed(clean_final))


def _build_custom_readout(task: TaskBatch, metric: MetricFunction) -> Readout:
    def score_tokens(final: Tensor, rows: Tensor, _positions: Tensor, *activations: Tensor) -> Tensor:
        example_indices = task.example_indices[task.row_to_example[rows]]
        scores = metric(task.model.unembed(final), example_indices, *activations)
        if not isinstance(scores, Tensor) or scores.shape != rows.shape:
            actual = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(
                f"The function passed as `metric` returned {actual}; expected a tensor of shape ({len(rows)},), "
                "with one number for each row of logits."
            )
        return scores

    return Readout(task.answer.scored, score_tokens, reads=metric.reads if isinstance(metric, ActivationMetric) else ())


def build_per_token_readout(task: TaskBatch) -> Readout:
    """Build a readout of the mean log probability of the answer's tokens, minus that of the wrong answer's."""
    weights = task.difference.weights  # [row, position, term]
    token_counts = weights.abs().sum(1, keepdim=True).clamp(min=1)
    targets = WeightedTargetTokens(task.difference.tokens, weights / token_counts)
    return build_log_probability_readout(task.model, targets)


def build_top_token_readout(task: TaskBatch) -> Readout:
    """Build a readout of the fraction of an answer's positions at which the top prediction is correct."""
    targets = task.answer
    token_counts = targets.scored.sum(1)  # [row]

    def score_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        target_ids = targets.tokens[rows, positions]  # [token, term]
        is_top = compute_logit_statistics(task.model, final, target_ids).is_top.cpu()
        is_answer = targets.weights[rows, positions] > 0
        return (is_top & is_answer).any(-1) / token_counts[rows]

    return Readout(targets.scored, score_tokens)
