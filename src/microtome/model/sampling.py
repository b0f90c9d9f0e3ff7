"""Sampling next tokens by inverse transform, from uniform random numbers that depend only on each row's seed."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor
from torch.nn.functional import pad

from microtome.core.errors import InputError
from microtome.model.devices import copy_to_device
from microtome.model.tokens import Tokens

_SEED_RANGE = range(-(2**63), 2**64)  # what `torch.Generator.manual_seed` accepts
_BLOCK_SIZE = 256
_MIN_LOG_WEIGHT = -80  # a lower one would give a subnormal float32, with which arithmetic is slow


def resolve_row_seeds(prompts: Tokens, seed: int | Sequence[int], *, share_draws: bool) -> list[int]:
    """Return each row's seed. Without `share_draws`, it also depends on the prompt and on its earlier copies."""
    seeds = list(seed) if isinstance(seed, list | tuple | range) else [seed] * len(prompts)
    if len(seeds) != len(prompts):
        raise InputError(f"`seed` has {len(seeds)} entries for {len(prompts)} prompts. Pass one for each.")
    copy_counts = Counter[tuple[int, tuple[int, ...]]]()
    row_seeds = []
    for row, value in enumerate(seeds):
        if not isinstance(value, Integral) or int(value) not in _SEED_RANGE:
            raise InputError(f"`seed` must be an integer from -2**63 to 2**64 - 1; got {value!r}.")
        row_seed = int(value)
        if not share_draws:
            prompt = tuple(prompts.get_row(row))
            digest = hashlib.sha256(repr((row_seed, copy_counts[row_seed, prompt], prompt)).encode()).digest()
            copy_counts[row_seed, prompt] += 1
            row_seed = int.from_bytes(digest[:8])
        row_seeds.append(row_seed)
    return row_seeds


def draw_uniforms(row_seeds: list[int], step_count: int) -> Tensor:
    """Return uniform random numbers, [row, step], from a separate generator for each row."""
    generators = [torch.Generator().manual_seed(row_seed) for row_seed in row_seeds]
    return torch.stack([torch.rand(step_count, generator=generator, dtype=torch.float64) for generator in generators])


def sample_tokens(logits: Tensor, temperature: float, uniform_draws: Tensor) -> Tensor:
    """Return the token of each row of `logits` at which the cumulative probability reaches `uniform_draws`, [row].

    A cumulative sum over the vocabulary is sequential, so this finds a block of tokens first, and then a token in it.
    """
    if temperature < torch.finfo(logits.dtype).tiny:
        return logits.argmax(-1)
    weights = pad(logits, (0, -logits.shape[1] % _BLOCK_SIZE), value=-torch.inf)
    weights -= logits.amax(-1, keepdim=True)  # so that a low temperature cannot overflow
    weights.div_(temperature).clamp_(min=_MIN_LOG_WEIGHT).exp_()
    blocks = weights.unflatten(1, (-1, _BLOCK_SIZE))  # [row, block, token]
    quantiles = copy_to_device(uniform_draws.to(logits.dtype), logits.device)[:, None]
    block_indices, quantiles = _find_quantiles(blocks.sum(2), quantiles)
    offsets, _ = _find_quantiles(blocks.take_along_dim(block_indices[:, None], 1)[:, 0], quantiles)
    return (block_indices * _BLOCK_SIZE + offsets)[:, 0]


def _find_quantiles(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index into `weights`, [row, item], of each of `quantiles`, [row, 1], and its quantile in that item."""
    bounds = pad(weights.cumsum(1), (1, 0))  # [row, item + 1]
    thresholds = quantiles * bounds[:, -1:]
    indices = (bounds[:, 1:] < thresholds).sum(1, keepdim=True)
    starts = bounds.gather(1, indices)
    return indices, (thresholds - starts) / (bounds.gather(1, indices + 1) - starts)
