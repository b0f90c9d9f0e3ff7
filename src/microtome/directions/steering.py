"""Generation under a steering edit at several strengths, each with a control. `steer` and `sae steer` share it.

One sample has the unsteered prompt, then a steered row and a control row for each strength. Its rows use the same
random draws, so their replies differ only through the edits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.model import Edit, GenerationTrace, Model, Tokens

UNSTEERED_ROW = 0
STEERED_ROWS = slice(1, None, 2)
CONTROL_ROWS = slice(2, None, 2)

# Maps a strength and a row index to the edits of that row.
type RowEditBuilder = Callable[[float, int], list[Edit]]


@dataclass(frozen=True)
class SteeringBatch:
    """Copies of one prompt and their edits. `UNSTEERED_ROW`, `STEERED_ROWS` and `CONTROL_ROWS` index its rows."""

    prompts: Tokens
    edits: list[Edit]

    def generate_replies(self, model: Model, *, max_tokens: int, temperature: float, seed: int) -> GenerationTrace:
        """Generate one reply in each row, with shared random draws."""
        return model.generate_trace(
            self.prompts, self.edits, max_tokens=max_tokens, temperature=temperature, seed=seed, share_draws=True
        )

    def compute_next_token_divergences(self, model: Model) -> list[float]:
        """Return KL(unsteered ‖ row) of the first new token's distribution, for each row."""
        log_probs = model.run(self.prompts, edits=self.edits).next_logits.log_softmax(-1)  # [row, vocabulary]
        unsteered = log_probs[UNSTEERED_ROW]
        return (unsteered.exp() * (unsteered - log_probs)).sum(-1).tolist()


def build_steering_batch(
    prompt: Tokens, strengths: Sequence[float], build_steered_edits: RowEditBuilder, build_control_edits: RowEditBuilder
) -> SteeringBatch:
    """Return the batch for `prompt`, which has one row, with a steered row and a control for each of `strengths`."""
    rows = range(1 + 2 * len(strengths))
    edits: list[Edit] = []
    for strength, steered_row, control_row in zip(strengths, rows[STEERED_ROWS], rows[CONTROL_ROWS], strict=True):
        edits += build_steered_edits(strength, steered_row)
        edits += build_control_edits(strength, control_row)
    return SteeringBatch(prompt.select_rows(torch.zeros(len(rows), dtype=torch.long)), edits)


def generate_samples(
    model: Model, batches: Sequence[SteeringBatch], seeds: Sequence[int], *, max_tokens: int, temperature: float
) -> GenerationTrace:
    """Return the replies of each of `batches` with its seed, concatenated. The batches have the same prompts.

    A step's time goes mostly to reading the weights, so one batch of all rows is faster than one call for each.
    """
    prompts = batches[0].prompts
    row_indices = torch.arange(len(batches) * len(prompts)).view(len(batches), -1)  # [batch, row]
    edits = [
        replace(edit, rows=batch_rows[edit.rows].tolist())
        for batch, batch_rows in zip(batches, row_indices, strict=True)
        for edit in batch.edits
    ]
    return model.generate_trace(
        prompts.select_rows(row_indices.flatten() % len(prompts)),
        edits,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=[seed for seed in seeds for _ in range(len(prompts))],
        share_draws=True,
    )


def parse_strengths(parameter_name: str, value: float | Iterable[float]) -> list[float]:
    """Return `value` as a list. Raise `InputError` unless it is one or more finite numbers."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    try:
        strengths = list(map(float, values))
    except TypeError, ValueError:
        strengths = []
    if not strengths or not all(map(math.isfinite, strengths)):
        raise InputError(
            f"`{parameter_name}` must be a finite number or a non-empty sequence of finite numbers; got {value!r}."
        )
    return strengths


def sample_gaussian_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Return standard normal values on the CPU, whose direction is uniformly distributed."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(int(seed)))
