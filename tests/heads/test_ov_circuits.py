"""The screened search for copying and suppression equals a search of the whole matrices."""

import pytest
import torch

from microtome.heads.ov_circuits import find_diagonal_extrema


@pytest.mark.parametrize("token_count", [1, 40, 300])
def test_diagonal_extrema_equal_those_of_the_dense_product(token_count):
    generator = torch.Generator().manual_seed(token_count)
    left, noise = torch.randn(2, 5, token_count, 16, generator=generator)
    # The heads copy, copy weakly, are unrelated, suppress, and are zero.
    right = torch.tensor([3, 0.7, 0, -1, 0])[:, None, None] * left + noise
    right[-1] = 0
    matrices = left.double() @ right.double().mT
    is_varying = matrices.amax(-1) > matrices.amin(-1)
    is_maximum, is_minimum = find_diagonal_extrema(left, right)
    assert torch.equal(is_maximum, (matrices.argmax(-1) == torch.arange(token_count)) & is_varying)
    assert torch.equal(is_minimum, (matrices.argmin(-1) == torch.arange(token_count)) & is_varying)
