"""The interface between a coder and its variant."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor

from microtome.core import distributed
from microtome.sae.sparse_activations import SparseActivations

# Keeps the initial threshold positive when k is a large fraction of the latents.
_MIN_INITIAL_SPARSITY = 0.6


@dataclass(frozen=True)
class VariantConfig:
    """What a variant needs to know about its coder."""

    k: int  # the target L0, over the latents of all processes
    latent_count: int  # in this process's shard
    target_dim: int  # the number of coordinates that the loss averages over: those of all coders' output sites
    fixed_penalty: float | None
    device: torch.device


@dataclass(frozen=True)
class InferenceActivation:
    """The activation function of the trained coder, as fields of `SparseCoder`. The default is a ReLU."""

    name: str = "threshold"
    k: int = 0
    threshold: Tensor | None = None  # [latent]


class Variant(ABC):
    """An activation function and its sparsity penalty, for one process's shard of a coder's latents.

    Attributes
    ----------
    initial_threshold
        The value that, on average, `k` pre-activations of random unit-norm encoder rows exceed. Starting from it makes
        a run sparse from its first step.
    initial_bias
        The initial encoder bias.
    progress
        The fraction of the run's steps that are complete. The trainer sets it before each step.
    parameters
        The variant's tensors that the optimizer trains, by their names in a checkpoint.
    buffers
        Its other tensors that persist between steps, by their names in a checkpoint.
    """

    has_unit_norm_decoder: ClassVar[bool] = True
    # Adam's step size does not depend on a row's norm, so a shorter row rotates faster.
    initial_encoder_norm: ClassVar[float] = 0.3
    initial_decoder_norm: ClassVar[float] = 1.0  # of an autoencoder
    adam_beta2: ClassVar[float] = 0.999
    rate_multipliers: ClassVar[Mapping[str, float]] = frozendict()  # of the learning rate, by parameter name

    def __init__(self, config: VariantConfig) -> None:
        self.config = config
        total_latent_count = config.latent_count * distributed.get_world_size()
        sparsity = max(1 - config.k / total_latent_count, _MIN_INITIAL_SPARSITY)
        self.initial_threshold = NormalDist().inv_cdf(sparsity)
        self.initial_bias = 0.0
        self.progress = 0.0
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}

    @abstractmethod
    def select_candidates(self, inputs: Tensor, encoder: Tensor, bias: Tensor) -> SparseActivations:
        """Return the entries of `inputs @ encoder.T + bias` that can affect the loss or its gradient."""

    def apply_activation(
        self, preactivations: Tensor, latents: Tensor, decoder: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the candidates' activations, [entry], and the sparsity penalty summed over the batch, if any.

        `preactivations` and `latents` are the candidates' values and latent indices, both [entry].
        """
        return preactivations.relu(), None

    def adjust_sparsity(self, l0: Tensor, bias: Tensor) -> None:  # noqa: B027
        """Correct the sparsity from the last step's `l0`, if there is a penalty. It may change the encoder's `bias`."""

    def export_activation(self) -> InferenceActivation:
        """Return the activation function to use after training."""
        return InferenceActivation()
