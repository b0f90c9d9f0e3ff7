"""The logistic objective and its fits, against scikit-learn."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model

from microtome.directions.logistic_regression import LogisticRegression


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("separation", [0.1, 3])  # the second is linearly separable
def test_each_fit_along_the_penalties_equals_scikit_learn(class_count, convert, separation):
    generator = np.random.default_rng(class_count)
    labels = generator.integers(-6, class_count, 120).clip(0)  # unbalanced, so that the bias matters
    class_means = separation * generator.standard_normal((class_count, 30))
    inputs = (class_means[labels] + generator.standard_normal((120, 30))).astype(np.float32) / 5
    regression = LogisticRegression(convert(inputs), labels)
    for penalty in (10, 0.3, 0.01):
        regression.fit_parameters(penalty, tolerance=1e-7)
        expected = linear_model.LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-10)
        expected.fit(inputs.astype(np.float64), labels)
        np.testing.assert_allclose(regression.parameters, np.c_[expected.coef_, expected.intercept_], atol=0.01)


def test_constant_inputs_give_the_log_odds_of_the_classes():
    regression = LogisticRegression(np.zeros((10, 3), np.float32), np.arange(10) // 8)
    regression.fit_parameters(1, tolerance=0)
    np.testing.assert_allclose(regression.parameters, [[0, 0, 0, np.log(2 / 8)]], atol=1e-6)
