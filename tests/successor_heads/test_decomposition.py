"""The principal coordinates of many heads equal those of a full singular value decomposition."""

import numpy as np
import pytest
import torch

from microtome.successor_heads import decomposition


@pytest.mark.parametrize("item_count", [2, 12])
def test_blocked_lanczos_coordinates_equal_those_of_an_svd(monkeypatch, item_count):
    monkeypatch.setattr(decomposition, "_MAX_FULL_EIGENDECOMPOSITION_SIZE", 100)
    monkeypatch.setattr(decomposition, "_MAX_BLOCK_ELEMENTS", 1000)
    matrices = torch.randn(300, item_count, item_count, generator=torch.Generator().manual_seed(0))
    vectors = matrices.flatten(1).double().numpy()
    axes, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    expected = (axes * singular_values / singular_values[0])[:, :64]
    # A coordinate's sign is arbitrary.
    np.testing.assert_allclose(abs(decomposition._compute_principal_coordinates(matrices)), abs(expected), atol=1e-7)
