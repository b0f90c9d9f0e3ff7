"""ReLU and JumpReLU, whose sparsity comes from a penalty.

Unless the user fixes the sparsity coefficient, a feedback controller holds L0 at k. After each step:

1. Compute the error, log(L0 / k).
2. Raise the logarithm of the coefficient in proportion to the error. This finds the penalty at which L0 is stable.
3. Raise every latent's threshold in proportion to the error; for ReLU, lower its bias. The coefficient acts through the
   optimizer, with a delay, and a threshold at the next step, so this damps the oscillation of L0.
"""

import math
from abc import abstractmethod
from functools import partial
from typing import ClassVar, override

import torch
from torch import Tensor

from microtome.sae.sparse_activations import SparseActivations, compute_sparse_preactivations, select_above_threshold
from microtome.sae.training.variants.base import InferenceActivation, Variant, VariantConfig

_MAX_L0_ERROR = math.log(2)
_COEFFICIENT_GAIN = 0.05


class _PenalizedVariant(Variant):
    """A sparsity coefficient and its controller. See the module's docstring."""

    has_unit_norm_decoder = False
    initial_decoder_norm = 0.5
    # The first gradients are much larger than later ones. A long average of their squares would shorten later steps.
    adam_beta2 = 0.98
    initial_penalty: ClassVar[float]

    def __init__(self, config: VariantConfig) -> None:
        super().__init__(config)
        penalty = self.initial_penalty if config.fixed_penalty is None else config.fixed_penalty
        # `penalty` is relative to a squared error summed over coordinates, and the loss averages over them.
        self.sparsity_coefficient = torch.tensor(penalty / config.target_dim, device=config.device)
        self.buffers["strength"] = self.sparsity_coefficient

    @override
    def adjust_sparsity(self, l0: Tensor, bias: Tensor) -> None:
        if self.config.fixed_penalty is not None:
            return
        l0_error = (l0 / self.config.k).log().clamp(-_MAX_L0_ERROR, _MAX_L0_ERROR)
        self.sparsity_coefficient.mul_((_COEFFICIENT_GAIN * l0_error).exp())
        self._adjust_thresholds(l0_error, bias)

    @abstractmethod
    def _adjust_thresholds(self, l0_error: Tensor, bias: Tensor) -> None:
        """Make every latent less active in proportion to the scalar `l0_error`, which may be negative."""


class Relu(_PenalizedVariant):
    """A ReLU, with a penalty on each latent's contribution: its activation times the norm of its decoder row.

    That product is invariant to rescaling a latent, so the decoder needs no norm constraint.

    An L1 penalty shrinks every activation by the same amount, which adds to the reconstruction error. The penalty here
    is `log(1 + contribution)`. It has the gradient of L1 at zero, where it determines which latents are active, and a
    smaller one for large contributions. A fixed coefficient selects plain L1, for which published ones are stated.

    Templeton et al. (2024), "Scaling Monosemanticity: Extracting Interpretable Features from Claude 3 Sonnet".
    """

    initial_encoder_norm = 1.0
    initial_penalty = 4.0
    _BIAS_GAIN = 0.1

    def __init__(self, config: VariantConfig) -> None:
        super().__init__(config)
        self.initial_bias = -self.initial_threshold * self.initial_encoder_norm

    @override
    def select_candidates(self, inputs: Tensor, encoder: Tensor, bias: Tensor) -> SparseActivations:
        return compute_sparse_preactivations(inputs, encoder, bias, partial(select_above_threshold, threshold=0.0))

    @override
    def apply_activation(
        self, preactivations: Tensor, latents: Tensor, decoder: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        activations = preactivations  # Every candidate is positive.
        penalties = activations * decoder.norm(dim=1).index_select(0, latents)  # [entry]
        if self.config.fixed_penalty is None:
            penalties = penalties.log1p()
        return activations, self.sparsity_coefficient * penalties.sum()

    @override
    def _adjust_thresholds(self, l0_error: Tensor, bias: Tensor) -> None:
        bias.sub_(self._BIAS_GAIN * l0_error)


class JumpRelu(_PenalizedVariant):
    """A learned threshold per latent, with an L0 penalty.

    The Heaviside step has zero gradient, so the backward pass uses a straight-through estimator: a rectangular kernel
    of width `BANDWIDTH` around the threshold. Here the estimator's gradient reaches the pre-activations too.

    The estimator ignores that the squared error is quadratic in a gate. Correcting for that lowers the error by a few
    percent, but with mixtures of features: it recovered three quarters of planted features instead of nearly all.

    Rajamanoharan et al. (2024), "Jumping Ahead: Improving Reconstruction Fidelity with JumpReLU Sparse Autoencoders".
    """

    initial_encoder_norm = 0.5
    initial_penalty = 1.5
    BANDWIDTH = 1.0
    _THRESHOLD_GAIN = 0.05
    _GAIN_DECAY_FRACTION = 0.2  # of the run
    LOG_THRESHOLD_SCALE = 3  # It defines the meaning of `log_threshold` in a checkpoint, so it cannot change.
    rate_multipliers = frozendict(log_threshold=1 / LOG_THRESHOLD_SCALE)

    def __init__(self, config: VariantConfig) -> None:
        super().__init__(config)
        initial_value = math.log(self.initial_encoder_norm) / self.LOG_THRESHOLD_SCALE
        self.log_threshold = torch.full((config.latent_count,), initial_value, device=config.device)
        self.parameters["log_threshold"] = self.log_threshold

    @property
    def threshold(self) -> Tensor:
        """Each latent's threshold, [latent]."""
        return self.initial_threshold * (self.LOG_THRESHOLD_SCALE * self.log_threshold).exp()

    @override
    def select_candidates(self, inputs: Tensor, encoder: Tensor, bias: Tensor) -> SparseActivations:
        # An inactive entry inside the kernel has a gradient, so it is a candidate too.
        kernel_start = (self.threshold - self.BANDWIDTH / 2).to(encoder.dtype)
        selector = partial(select_above_threshold, threshold=kernel_start)
        return compute_sparse_preactivations(inputs, encoder, bias, selector)

    @override
    def apply_activation(
        self, preactivations: Tensor, latents: Tensor, decoder: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        margins = preactivations - self.threshold.index_select(0, latents)  # [entry]
        # The ramp's derivative is the rectangular kernel. The gate has the step's value and the ramp's gradient.
        ramp = (margins / self.BANDWIDTH).clamp(-0.5, 0.5)
        gate = (margins > 0) + (ramp - ramp.detach())
        return preactivations * gate, self.sparsity_coefficient * gate.sum()

    @override
    def export_activation(self) -> InferenceActivation:
        return InferenceActivation(threshold=self.threshold.detach())

    @override
    def _adjust_thresholds(self, l0_error: Tensor, bias: Tensor) -> None:
        # The activation is discontinuous, so a changed threshold can add a large error. The gain therefore falls to
        # zero at the end of the run, where the learning rate is too low to repair one.
        increment = self._THRESHOLD_GAIN * min(1, (1 - self.progress) / self._GAIN_DECAY_FRACTION) * l0_error
        self.log_threshold.detach().add_(increment / self.LOG_THRESHOLD_SCALE)
        # A threshold near zero cannot raise L0 any further, so its latent's bias changes too. Any other latent's must
        # not: the optimizer would oppose it with the threshold, and both would diverge.
        bias_weights = (1 - self.threshold.detach() / self.BANDWIDTH).clamp(min=0)  # [latent]
        bias.sub_(increment * bias_weights)
