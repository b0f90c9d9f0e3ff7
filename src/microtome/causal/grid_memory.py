"""The host memory that a grid of effects needs, which is checked before the model runs."""

import torch

from microtome.model import require_memory

# A cell's edit, and its mean and bounds as they are saved.
_BYTES_PER_CELL = 1000
# A float32 effect, its copies while batches are joined, and the float64 temporaries of its confidence interval.
_BYTES_PER_SAMPLE = 48


def require_grid_memory(cell_count: int, prompt_count: int, advice: str) -> None:
    """Raise `InputError` with `advice` unless the effects of `cell_count` cells on every prompt fit in host memory."""
    required_bytes = cell_count * (_BYTES_PER_CELL + prompt_count * _BYTES_PER_SAMPLE)
    description = f"A grid of {cell_count:,} cells on {prompt_count:,} prompts"
    require_memory(required_bytes, torch.device("cpu"), description, advice)
