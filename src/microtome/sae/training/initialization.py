"""Initial directions for an autoencoder's latents, taken from activations.

1. Whiten a sample of activations, so that the few directions of high variance do not dominate every one of them.
2. Give each latent the direction of a different whitened activation, with some of its random direction added.

A latent then starts near a feature that occurs, and a short run needs about a quarter fewer tokens.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

MAX_SAMPLE_SIZE = 16_384
MAX_ACTIVATION_DIM = 4096  # The time of the eigendecomposition is cubic in the dimension.

_MIN_VARIANCE = 1e-3  # along one direction. The mean over directions is 1.
_RANDOM_DIRECTION_WEIGHT = 0.5


@dataclass(frozen=True, eq=False)
class WhitenedSample:
    """A sample of normalized activations, on the CPU, from which latents take their directions."""

    directions: Tensor  # [token, dim]: the whitened activations, with unit norm
    covariance: Tensor  # [dim, dim], before whitening

    @classmethod
    def from_activations(cls, activations: Tensor) -> Self:
        """Whiten `activations`, [token, dim], which have zero mean and unit mean variance."""
        activations = activations.cpu()
        covariance = activations.T @ activations / max(len(activations), 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        whitening = (eigenvectors * eigenvalues.clamp(min=_MIN_VARIANCE).rsqrt()) @ eigenvectors.T
        return cls(normalize(activations @ whitening, dim=1), covariance)

    def select_directions(self, random_directions: Tensor, first_latent: int, seed: int) -> Tensor:
        """Return unit vectors, [latent, dim], for the latents from `first_latent` on, given their random ones.

        Latents beyond the size of the sample keep their random directions.
        """
        token_order = np.random.default_rng(seed).permutation(len(self.directions))
        token_indices = token_order[first_latent : first_latent + len(random_directions)]
        directions = _RANDOM_DIRECTION_WEIGHT * random_directions
        directions[: len(token_indices)] += self.directions[torch.from_numpy(token_indices)].to(directions.device)
        return normalize(directions, dim=1)

    def compute_projection_stds(self, directions: Tensor) -> Tensor:
        """Return the activations' standard deviation along each of `directions`, [latent]: about 1 for a random one."""
        variances = (directions @ self.covariance.to(directions.device) * directions).sum(1)
        return variances.clamp(min=_MIN_VARIANCE).sqrt()
