"""Whether a generated reply is fluent, judged by the model without the edits that produced it.

Loss alone cannot decide this. A repetition loop has a very low loss, and fluent text in a language that the model
knows less well has a high one. So there are two measures:

- Repetition: the fraction of token trigrams that already occurred shortly before.
- Excess loss: the loss minus the entropy of the model's own predictions. The entropy is the loss that the model
  expects, so the difference is near zero for well-formed text, whatever its language or topic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

lazy import torch
lazy from torch import Tensor

lazy from microtome.model import Model, compute_logit_statistics

type FluencyFailure = Literal["empty", "repetition", "high loss"]

MAX_REPETITION = 0.3
# Losses are in nats per token. Gibberish also raises the entropy, so above `HIGH_LOSS` a smaller excess suffices.
MAX_EXCESS_LOSS = 1.0
HIGH_LOSS = 4.5
MAX_EXCESS_AT_HIGH_LOSS = 0.25

# The model does not expect a reply to start in another language or on another topic, but adapts within a few tokens.
_UNSCORED_TOKEN_COUNT = 3
_NGRAM_LENGTH = 3
# Any long text repeats some trigrams, so only a recent occurrence counts.
_REPETITION_WINDOW = 64


@dataclass(frozen=True)
class Fluency:
    """The measures of one reply.

    Attributes
    ----------
    repetition
        The fraction of its token trigrams that also occur within the previous 64 tokens.
    loss, excess_loss
        Its mean loss after the first three tokens, and that loss minus the mean entropy. None for a shorter reply.
    failure
        Why it is not fluent, or None if it is.
    """

    repetition: float
    loss: float | None
    excess_loss: float | None
    failure: FluencyFailure | None


def measure_fluency(model: Model, token_ids: Sequence[int], final: Tensor) -> Fluency:
    """Measure the reply `token_ids`. `final`, [token, d_model], is `Trace.final` where each token is predicted."""
    repetition = compute_repetition(token_ids)
    loss = None
    excess_loss = None
    if len(token_ids) > _UNSCORED_TOKEN_COUNT:
        loss, entropy = _compute_loss_and_entropy(
            model, token_ids[_UNSCORED_TOKEN_COUNT:], final[_UNSCORED_TOKEN_COUNT:]
        )
        excess_loss = loss - entropy

    failure: FluencyFailure | None = None
    if not model.tokenizer.decode(list(token_ids)).strip():
        failure = "empty"
    elif repetition > MAX_REPETITION:
        failure = "repetition"
    elif loss is not None and excess_loss is not None and is_loss_excessive(loss, excess_loss):
        failure = "high loss"
    return Fluency(repetition, loss, excess_loss, failure)


def is_loss_excessive(loss: float, excess_loss: float) -> bool:
    """Return whether a reply with these means fails the check for high loss."""
    return excess_loss > (MAX_EXCESS_AT_HIGH_LOSS if loss > HIGH_LOSS else MAX_EXCESS_LOSS)


def compute_repetition(token_ids: Sequence[int]) -> float:
    """Return `Fluency.repetition` of `token_ids`."""
    starts = range(len(token_ids) - _NGRAM_LENGTH + 1)
    previous_starts: dict[tuple[int, ...], int] = {}
    repeat_count = 0
    for start in starts:
        ngram = tuple(token_ids[start : start + _NGRAM_LENGTH])
        repeat_count += ngram in previous_starts and start - previous_starts[ngram] <= _REPETITION_WINDOW
        previous_starts[ngram] = start
    return repeat_count / max(len(starts), 1)


def _compute_loss_and_entropy(model: Model, token_ids: Sequence[int], final: Tensor) -> tuple[float, float]:
    """Return the two means over `token_ids`, in nats. The logits are computed in chunks of bounded size."""
    chunk_size = model.compute_logit_batch_size()
    target_ids = torch.tensor(token_ids)[:, None]
    chunk_values = []
    for chunk_final, chunk_ids in zip(final.split(chunk_size), target_ids.split(chunk_size), strict=True):
        statistics = compute_logit_statistics(model, chunk_final, chunk_ids, with_entropy=True)
        assert statistics.entropies is not None
        chunk_values.append(torch.stack([-statistics.log_probabilities[:, 0], statistics.entropies], dim=1))
    loss, entropy = torch.cat(chunk_values).mean(0).tolist()
    return loss, entropy
