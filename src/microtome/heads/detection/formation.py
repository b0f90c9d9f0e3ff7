"""`microtome.heads_over_training`: find when the induction heads form.

1. Order the checkpoints by training step.
2. In each, score the attention patterns and measure the gain from context, on the same repeated random words.
3. Run `find_heads` on the last.

Olsson et al. (2022), "In-context Learning and Induction Heads".
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from microtome.core import progress
from microtome.core.errors import InputError, require_at_least, validate_seed
from microtome.core.registry import require_analysis
from microtome.core.statistics import estimate_mean
from microtome.data.repeated_words import WORD_COUNT, build_copy_mask, sample_repeated_words
from microtome.data.sources import Texts
from microtome.heads.coverage import build_pattern_axis
from microtome.heads.detection.analysis import find_heads
from microtome.heads.detection.result import CheckpointScores, HeadsResult
from microtome.heads.patterns import compute_pattern_scores
from microtome.model import Model, Readout, Tokens, WeightSummary, compute_logit_statistics, isolate_torch_state, sweep

# A number after a keyword, as in "checkpoint-512", or a number that is the last component of a path.
_STEP_PATTERN = re.compile(r"(?:step|checkpoint|ckpt|iter)\D?(\d+)|(?:^|[/\\])(\d+)[/\\]*$", re.IGNORECASE)


@isolate_torch_state()
def heads_over_training(
    checkpoints: Mapping[str, Callable[[], Model]], *, text: Texts | None = None, samples: int = 32, seed: int = 0
) -> HeadsResult:
    """Track the induction scores over training, and run `find_heads` on the last checkpoint.

    Parameters
    ----------
    checkpoints
        A function that loads each checkpoint, by name. Only one checkpoint is in memory at a time. If every name
        contains a different step (`step512`, `checkpoint-512`), they are sorted by it. Otherwise their order is kept.
    text
        The text over which an ablated head's mean is taken, as in `find_heads`.
    samples
        The number of sequences of repeated random words to score.
    seed
        The seed for the random words and the control heads.

    Returns
    -------
    HeadsResult
        The result for the last checkpoint. Its `training` field has every checkpoint's pattern scores and gain from
        context.

    Raises
    ------
    InputError
        If there are fewer than two checkpoints, if they differ in shape or vocabulary, or as in `find_heads`.

    Examples
    --------
    In practice, each function calls `microtome.load` with another `revision`.

    >>> checkpoints = {"step0": lambda: model, "step1000": lambda: model}
    >>> result = microtome.heads_over_training(checkpoints, samples=2)
    >>> gains = [checkpoint.context_gain.value for checkpoint in result.training]
    """
    validate_seed(seed)
    require_at_least("The number of checkpoints", len(checkpoints), 2)
    steps = _parse_steps(checkpoints)
    names = sorted(steps, key=lambda name: steps[name] or 0)

    training: list[CheckpointScores] = []
    signatures = set()
    first_name_by_weights: dict[WeightSummary, str] = {}
    for name in progress.track_progress(names, "Scoring checkpoints"):
        model = checkpoints[name]()
        require_analysis(model, "heads")
        tokens = sample_repeated_words(model, samples, seed)
        # Equal vocabularies give the same random words.
        signatures.add((model.n_layers, model.d_model, tuple(model.all_heads()), *tokens.get_row(0)))
        if len(signatures) > 1:
            raise InputError(f"{name} and {names[0]} differ in shape or vocabulary. Pass checkpoints of one model.")

        checkpoint = _score_checkpoint(model, tokens, name, steps[name])
        first_name = first_name_by_weights.setdefault(model.summarize_weights(), name)
        if first_name != name:
            checkpoint = replace(checkpoint, same_weights_as=first_name)
        training.append(checkpoint)
        if name != names[-1]:
            del model  # before the next one loads
    return replace(find_heads(model, text=text, samples=samples, seed=seed), training=tuple(training))


def _parse_steps(names: Iterable[str]) -> dict[str, int | None]:
    """Return the training step in each name, or None for all names unless each has a different step."""
    steps = {name: _parse_step(name) for name in names}
    distinct_steps = set(steps.values()) - {None}
    return steps if len(distinct_steps) == len(steps) else dict.fromkeys(steps)


def _parse_step(name: str) -> int | None:
    match = _STEP_PATTERN.search(name)
    return int(match[1] or match[2]) if match else None


def _score_checkpoint(model: Model, tokens: Tokens, name: str, step: int | None) -> CheckpointScores:
    axis = build_pattern_axis(model)
    pattern_scores = compute_pattern_scores(model, tokens)  # each [sequence, head]
    gains = sweep(model, tokens, [], _build_context_gain_readout(model, tokens)).baseline  # [sequence]
    return CheckpointScores(
        name=name,
        step=step,
        induction=axis.expand_to_grid(pattern_scores["induction"].mean(0).numpy()),
        previous_token=axis.expand_to_grid(pattern_scores["previous_token"].mean(0).numpy()),
        context_gain=estimate_mean(gains.numpy(), source=f"the gain from context of {name}"),
    )


def _build_context_gain_readout(model: Model, tokens: Tokens) -> Readout:
    """Build a readout of each row's mean loss on the first copy minus its mean loss on the second."""
    in_first_copy = build_copy_mask(tokens, 0)  # [row, position]
    in_second_copy = build_copy_mask(tokens, 1)
    weights = (in_first_copy.float() - in_second_copy.float()) / (WORD_COUNT - 1)

    def compute_weighted_losses(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        next_token_ids = tokens.ids[rows, positions + 1, None]
        losses = -compute_logit_statistics(model, final, next_token_ids).log_probabilities[:, 0]
        return losses * weights[rows, positions].to(losses)

    return Readout(in_first_copy | in_second_copy, compute_weighted_losses)
