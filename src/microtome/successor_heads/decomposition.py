"""Factor all heads' item-to-item matrices into a few components, of which each head is a mixture.

1. Flatten each head's matrix, and reduce the heads to their principal coordinates.
2. Fit independent component analysis (ICA) or sparse dictionary learning. The heads are the samples, since it is the
   loadings that are sparse.
3. Orient each component so that its loadings have positive skewness.
4. Fit again with other seeds and more components, and measure how well each component is reproduced.

This follows Anthropic's replication of successor heads (Circuits Updates, September 2024).
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
lazy from scipy.sparse.linalg import eigsh
lazy from sklearn.decomposition import DictionaryLearning, FastICA

from microtome.core.arrays import Array

DECOMPOSITION_METHODS = ("ica", "dictionary")
_MAX_COORDINATES = 64
_MIN_RELATIVE_VARIANCE = 1e-9
_MAX_BLOCK_ELEMENTS = 2**24
_MAX_FULL_EIGENDECOMPOSITION_SIZE = 1024
_EIGENVALUE_TOLERANCE = 1e-10
# One entry for each fit that tests stability.
_EXTRA_COMPONENT_COUNTS = (0, 0, 0, 2, 4)


@dataclass(frozen=True)
class Decomposition:
    """Fitted components. The head axis runs over all layers.

    Attributes
    ----------
    loadings
        [head, component].
    unmixing
        [component, head]: each component as a weighted sum of the heads' matrices.
    stability
        [component]: the cosine similarity to its best match in another fit, minimized over the other fits.
    """

    loadings: Array
    unmixing: Array
    stability: Array

    def combine_matrices(self, matrices: Tensor, heads: slice = slice(None)) -> Tensor:
        """Map the `matrices` of `heads`, [head, ...], to their contribution to each component, [component, ...]."""
        return torch.tensordot(torch.tensor(self.unmixing[:, heads]).to(matrices), matrices, 1)


def decompose_matrices(matrices: Tensor, component_count: int, method: str, seed: int) -> Decomposition:
    """Decompose `matrices`, [head, input, output], into at most `component_count` components."""
    coordinates = _compute_principal_coordinates(matrices)
    loadings = _fit_loadings(coordinates, component_count, method, seed)
    unmixing = _compute_unmixing(loadings)
    directions = _compute_directions(unmixing, coordinates)

    best_similarities = []  # [other fit, component]
    for seed_offset, extra_count in enumerate(_EXTRA_COMPONENT_COUNTS, 1):
        other_loadings = _fit_loadings(coordinates, component_count + extra_count, method, seed + seed_offset)
        other_directions = _compute_directions(_compute_unmixing(other_loadings), coordinates)
        best_similarities.append(np.abs(directions @ other_directions.T).max(1))
    return Decomposition(loadings, unmixing, stability=np.min(best_similarities, axis=0))


def _compute_principal_coordinates(matrices: Tensor) -> Array:
    """Return [head, coordinate]. Both methods depend only on angles and lengths, which these coordinates preserve."""
    head_count = len(matrices)
    gram = np.zeros((head_count, head_count))
    # In blocks, which avoids a float64 copy of all the matrices.
    for block in matrices.flatten(1).split(max(_MAX_BLOCK_ELEMENTS // head_count, 1), 1):
        vectors = block.double().numpy()  # [head, entry]
        vectors = vectors - vectors.mean(0)
        gram += vectors @ vectors.T
    if head_count <= _MAX_FULL_EIGENDECOMPOSITION_SIZE:
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
    else:
        # Lanczos iteration finds only the largest eigenvalues, in quadratic time. Its tolerance is relative to each of
        # them, so without the shift it would converge slowly on the zeros of a matrix of low rank.
        shift = gram.diagonal().max()
        gram[np.diag_indices(head_count)] += shift
        eigenvalues, eigenvectors = eigsh(gram, _MAX_COORDINATES, which="LA", tol=_EIGENVALUE_TOLERANCE, rng=0)
        eigenvalues -= shift
    variances = eigenvalues[::-1]  # largest first
    axes = eigenvectors[:, ::-1]
    rank = int((variances > _MIN_RELATIVE_VARIANCE * variances[0]).sum())
    coordinate_count = min(rank, _MAX_COORDINATES)
    return axes[:, :coordinate_count] * np.sqrt(variances[:coordinate_count] / variances[0])


def _fit_loadings(coordinates: Array, requested_count: int, method: str, seed: int) -> Array:
    """Return loadings with positive skewness, [head, component]."""
    component_count = max(1, min(requested_count, coordinates.shape[1]))
    if method == "ica":
        estimator = FastICA(component_count, random_state=seed, max_iter=500)
    else:
        penalty = 0.2 * float(np.linalg.norm(coordinates, axis=1).mean())
        estimator = DictionaryLearning(
            component_count, alpha=penalty, max_iter=30, fit_algorithm="cd", random_state=seed
        )
    # A fit that has not converged is reported as low stability.
    with warnings.catch_warnings(action="ignore"):
        loadings = estimator.fit_transform(coordinates)
    third_moments = (loadings**3).sum(0)
    return loadings * np.where(third_moments < 0, -1, 1)


def _compute_unmixing(loadings: Array) -> Array:
    return np.linalg.pinv(loadings - loadings.mean(0))


def _compute_directions(unmixing: Array, coordinates: Array) -> Array:
    """Return each component as a unit vector, [component, coordinate]."""
    vectors = unmixing @ coordinates
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
