"""The baseline of a neuron graph that has no `baseline_prompt`: the prompt with a word resampled from the model.

The search looks for a minimal pair, such as "The capital of Japan is" and "The capital of Italy is":

1. **Rank** the prompt's words by the norm of the target's gradient at their embeddings, weighted by their surprisal.
2. **Sample** replacements for the top words, with the same number of tokens (see `word_resampling`).
3. **Score** each candidate in the model. A good one makes a similar token likelier than the target, changes that logit
   difference far more than it changes the other logits, and leaves the tokens after the replacement likely.
4. If the target is still the likelier token in the best candidate, **repeat** from that candidate with the next words.
   After the last round, the best candidate is the baseline even so, and the summary says what it predicts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.graphs.baseline import Baseline
from microtome.graphs.records import PREDICTION_COUNT
from microtome.graphs.word_resampling import (
    compute_token_similarities,
    find_words,
    replace_token_ids,
    sample_replacements,
)
from microtome.model import EMBEDDING_SITE, Model, Readout, Tokens, Trace, compute_logit_statistics, get_top_predictions

_WORDS_PER_ROUND = 4
_CANDIDATES_PER_ROUND = 16
_MAX_ROUND_COUNT = 3

# The terms of a candidate's score.
_LOGIT_CHANGE_OFFSET = 0.5  # added to the standard deviation of the logit changes, so that a tiny effect scores low
_ANSWER_SIMILARITY_WEIGHT = 5.0
_CONTEXT_WEIGHT = 0.4
_CONTEXT_TOKEN_COUNT = 2  # the tokens after a replacement whose surprisal is scored
_LAST_WORD_LOSS = 8.0  # almost any last word changes the answer, and no later token shows whether it fits


@dataclass(frozen=True, eq=False)
class _Prompt:
    trace: Trace
    surprisals: Tensor  # [position]
    target_id: int
    versus_id: int | None


@dataclass(frozen=True, eq=False)
class _Candidate:
    token_ids: Tensor  # [position]
    word: range  # the positions that were replaced last
    changes_answer: bool
    score: float


@torch.no_grad()
def choose_baseline(model: Model, tokens: Tokens, target_id: int | None, versus_id: int | None, seed: int) -> Tokens:
    """Return one row of the same length as `tokens`, in which up to `_MAX_ROUND_COUNT` words are replaced.

    `target_id` is by default the prompt's likeliest token, and `versus_id` each candidate's likeliest other token.
    """
    generator = torch.Generator().manual_seed(int(seed))
    prompt_trace = model.run(tokens)
    if target_id is None:
        target_id = int(prompt_trace.next_logits[0].argmax())
    surprisals = _compute_surprisals(model, prompt_trace, tokens.content_token_mask)[0]
    prompt = _Prompt(prompt_trace, surprisals, target_id, versus_id)
    words = _rank_words(model, prompt)

    best: _Candidate | None = None
    trace = prompt_trace
    for _ in range(_MAX_ROUND_COUNT):
        rows, replaced_words = sample_replacements(
            model, trace, words[:_WORDS_PER_ROUND], _CANDIDATES_PER_ROUND, generator
        )
        if not replaced_words:
            break
        candidate_trace = model.run(replace_token_ids(tokens, rows))
        candidates = _score_candidates(model, prompt, candidate_trace, replaced_words)
        best = max(filter(None, [best, *candidates]), key=lambda option: (option.changes_answer, option.score))
        words = [word for word in words if word != best.word]
        if best.changes_answer or not words:
            break
        trace = model.run(replace_token_ids(tokens, best.token_ids[None]))
    if best is None:
        raise InputError("The vocabulary has no replacement for any token of `prompt`. Pass `baseline_prompt`.")
    return replace_token_ids(tokens, best.token_ids[None])


def build_baseline(model: Model, tokens: Tokens, next_logits: Tensor, *, is_automatic: bool) -> Baseline:
    """Describe the baseline `tokens`, given the model's `next_logits`, [vocabulary], after them."""
    token_ids = tokens.get_row(0)
    text_ids = token_ids[1:] if token_ids[0] == model.tokenizer.start_id else token_ids
    return Baseline(
        prompt=model.tokenizer.decode(text_ids),
        token_ids=token_ids,
        tokens=model.tokenizer.format_tokens(token_ids),
        guesses=get_top_predictions(model.tokenizer, next_logits, PREDICTION_COUNT),
        is_automatic=is_automatic,
    )


def _rank_words(model: Model, prompt: _Prompt) -> list[range]:
    """Return the positions of each replaceable word, the most promising first."""
    tokens = prompt.trace.tokens
    words = find_words(model.tokenizer, tokens)
    if len(words) <= _WORDS_PER_ROUND:
        return words

    def compute_target(logits: Tensor) -> Tensor:
        reference = logits.mean(-1) if prompt.versus_id is None else logits[:, prompt.versus_id]
        return logits[:, prompt.target_id] - reference

    gradients = model.gradients(tokens, EMBEDDING_SITE, compute_target)[EMBEDDING_SITE][0]  # [position, d_model]
    # A token that its context predicts, such as most function words, has few plausible replacements.
    priorities = (gradients.float().norm(dim=-1).cpu() * (1 + prompt.surprisals)).tolist()
    return sorted(words, key=lambda word: -max(priorities[position] for position in word))


def _score_candidates(model: Model, prompt: _Prompt, trace: Trace, words: list[range]) -> list[_Candidate]:
    """Score each row of `trace`, in which the corresponding entry of `words` was replaced."""
    target_id = prompt.target_id
    logits = trace.next_logits.cpu()  # [candidate, vocabulary]
    rows = torch.arange(len(logits))
    if prompt.versus_id is None:
        versus_ids = logits.index_fill(1, torch.tensor(target_id), -torch.inf).argmax(-1)
    else:
        versus_ids = torch.full_like(rows, prompt.versus_id)
    changes_answer = logits[rows, versus_ids] > logits[:, target_id]

    logit_changes = logits - prompt.trace.next_logits.cpu()
    effects = logit_changes[rows, versus_ids] - logit_changes[:, target_id]
    specificities = effects / (logit_changes.std(-1) + _LOGIT_CHANGE_OFFSET)
    answer_similarities = compute_token_similarities(model, target_id, versus_ids)
    context_losses = _compute_context_losses(model, prompt, trace, words)
    scores = specificities + _ANSWER_SIMILARITY_WEIGHT * answer_similarities - _CONTEXT_WEIGHT * context_losses
    return list(map(_Candidate, trace.tokens.ids, words, changes_answer.tolist(), scores.tolist(), strict=True))


def _compute_context_losses(model: Model, prompt: _Prompt, trace: Trace, words: list[range]) -> Tensor:
    """Return the increase in the surprisal of the tokens after each replacement, [candidate], in nats."""
    sequence_length = trace.tokens.sequence_length
    word_stops = torch.tensor([word.stop for word in words])
    offsets = torch.arange(sequence_length) - word_stops[:, None]  # [candidate, position]
    is_context = (offsets >= 0) & (offsets < _CONTEXT_TOKEN_COUNT)
    increases = (_compute_surprisals(model, trace, is_context) - prompt.surprisals).clamp(min=0)
    return increases.sum(1).masked_fill(word_stops == sequence_length, _LAST_WORD_LOSS)


def _compute_surprisals(model: Model, trace: Trace, mask: Tensor) -> Tensor:
    """Return the negative log-probability of each token in `mask`, [row, position], and zero elsewhere."""

    def score_next_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        next_ids = trace.tokens.ids[rows, positions + 1, None]
        return -compute_logit_statistics(model, final, next_ids).log_probabilities[:, 0]

    surprisals = torch.zeros(mask.shape)
    if mask.any():
        readout = Readout(mask.roll(-1, dims=1), score_next_tokens)  # position 0 is never in `mask`
        surprisals[mask] = readout.compute_token_scores(model, trace.final).float()
    return surprisals
