"""The hyperparameters of dictionary training, and their defaults."""

import math
from dataclasses import dataclass

from microtome.core import distributed
from microtome.core.errors import InputError, require_at_least, require_one_of
from microtome.sae.training.variants import VARIANTS

# The default batch size is the power of two that gives about this many steps, within the limits below.
_TARGET_STEP_COUNT = 2000
_MIN_DEFAULT_BATCH_SIZE = 256
_MAX_DEFAULT_BATCH_SIZE = 4096
_MIN_BATCH_SIZE = 16

_BASE_LEARNING_RATE = 0.09
_LEARNING_RATE_REFERENCE_STEPS = 2000
_LEARNING_RATE_EXPONENT = 0.32

_MAX_DEAD_TOKEN_THRESHOLD = 1e7


@dataclass(frozen=True)
class DictionaryTrainingConfig:
    """The hyperparameters of one dictionary. The field names are keys in checkpoint.json.

    Attributes
    ----------
    width
        The number of latents in each coder, summed over all processes.
    k
        The target number of active latents per token, in each coder.
    steps
        The number of optimizer steps.
    batch
        The number of tokens per step.
    variant
        A key of `VARIANTS`.
    rate
        The peak learning rate, or None for the default of `compute_learning_rate`.
    penalty
        A fixed sparsity coefficient, relative to a token's squared error summed over coordinates. If None, the
        coefficient is adjusted until L0 equals `k`.
    seed
        The seed of the initial weights.
    reuse
        The number of steps that train on each activation. It divides `steps`.
    """

    width: int
    k: int
    steps: int
    batch: int
    variant: str = "topk"
    rate: float | None = None
    penalty: float | None = None
    seed: int = 0
    reuse: int = 1

    def __post_init__(self) -> None:
        require_one_of("variant", self.variant, VARIANTS)
        for name in ("width", "k", "batch", "reuse"):
            require_at_least(f"`{name}`", getattr(self, name), 1)
        require_at_least("The learning rate `rate`", self.rate or 0, 0)
        require_at_least("`penalty`", self.penalty or 0, 0)
        world_size = distributed.get_world_size()
        require_at_least(f"With k = {self.k}, the width", self.width, self.k * world_size)
        if self.width % world_size:
            raise InputError(f"`width` must be a multiple of the number of processes, {world_size}; got {self.width}.")
        if self.penalty is not None and not self.has_penalty:
            raise InputError(
                f"The variant {self.variant} has no penalty; got penalty={self.penalty}. "
                "Pass `k` instead, or set `variant` to relu or jumprelu."
            )

    @property
    def has_penalty(self) -> bool:
        """Whether the variant's sparsity comes from a penalty."""
        return "topk" not in self.variant

    @property
    def token_count(self) -> int:
        """The number of tokens that the model runs on."""
        return self.steps // self.reuse * self.batch

    @property
    def dead_token_threshold(self) -> float:
        """The number of tokens without firing after which a latent is dead.

        It is the ten million of Gao et al. (2024), reduced to a fiftieth of a short run, but to no less than the
        tokens in which an average latent fires 50 times.
        """
        fiftieth_of_run = self.steps * self.batch / 50
        tokens_for_fifty_firings = 50 * self.width / self.k
        return min(_MAX_DEAD_TOKEN_THRESHOLD, max(fiftieth_of_run, tokens_for_fifty_firings))

    def compute_learning_rate(self, input_dim: int) -> float:
        """Return the peak learning rate.

        The default scales as a coordinate of a unit vector does, with 1 / sqrt(input_dim), and is lower in a long run.
        """
        long_run_factor = min(1, (_LEARNING_RATE_REFERENCE_STEPS / self.steps) ** _LEARNING_RATE_EXPONENT)
        return self.rate or _BASE_LEARNING_RATE / math.sqrt(input_dim) * long_run_factor


def plan_steps(token_count: int, batch_size: int | None, reuse: int = 1) -> tuple[int, int]:
    """Return the step count and the batch size that use each of `token_count` tokens `reuse` times.

    A short run benefits more from many steps than from large batches.
    """
    require_at_least("The number of tokens", token_count, 1)
    require_at_least("`reuse`", reuse, 1)
    if batch_size is None:
        batch_size = 2 ** round(math.log2(reuse * token_count / _TARGET_STEP_COUNT))
        batch_size = min(max(batch_size, _MIN_DEFAULT_BATCH_SIZE), _MAX_DEFAULT_BATCH_SIZE)
    require_at_least("`batch`", batch_size, _MIN_BATCH_SIZE)
    return reuse * math.ceil(token_count / batch_size), int(batch_size)
