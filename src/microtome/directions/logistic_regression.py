"""L2-regularized logistic regression, as an objective for SciPy's L-BFGS.

The objective is scikit-learn's: the summed cross-entropy plus `penalty / 2` times the squared norm of the weights. Two
classes have one logit, the log odds of the second. Cross-validation makes hundreds of small fits, for which that
library's validation and dispatch take longer than the arithmetic.
"""

import numpy as np
from scipy import optimize, sparse

from microtome.core.arrays import Array

type Matrix = Array | sparse.csr_array  # [text, dim]

_MAX_ITERATIONS = 500


class LogisticRegression:
    """The fits to float32 `inputs`, [text, dim], and `labels`, [text]. Each fit starts from the previous one.

    Attributes
    ----------
    parameters
        [logit, dim + 1]: the weights, and then the bias.
    """

    def __init__(self, inputs: Matrix, labels: Array) -> None:
        self._inputs = inputs
        self._transposed_inputs = inputs.T
        class_count = int(labels.max()) + 1
        first_class = 1 if class_count == 2 else 0
        self._targets = (np.arange(first_class, class_count)[:, None] == labels).astype(np.float64)  # [logit, text]
        self.parameters = np.zeros((len(self._targets), inputs.shape[1] + 1))

    def fit_parameters(self, penalty: float, tolerance: float) -> None:
        """Iterate until no element of the gradient, divided by the number of texts, exceeds `tolerance`.

        An unconverged fit is still a classifier, and its accuracy is measured like any other's.
        """
        options = {"gtol": tolerance, "ftol": 0, "maxiter": _MAX_ITERATIONS}
        solution = optimize.minimize(
            self._evaluate_objective, self.parameters.ravel(), (penalty,), method="L-BFGS-B", jac=True, options=options
        )
        self.parameters = solution.x.reshape(self.parameters.shape)

    def _evaluate_objective(self, flat_parameters: Array, penalty: float) -> tuple[float, Array]:
        """Return the objective and its flat gradient, both divided by the number of texts."""
        parameters = flat_parameters.reshape(self.parameters.shape)
        weights = parameters[:, :-1]
        logits = (self._inputs @ weights.T.astype(np.float32)).T + parameters[:, -1:]  # [logit, text]
        log_normalizers = _compute_log_normalizers(logits)
        objective = log_normalizers.sum() - np.vdot(self._targets, logits) + penalty * np.square(weights).sum() / 2

        residuals = np.exp(logits - log_normalizers) - self._targets  # [logit, text]
        weight_gradient = (self._transposed_inputs @ residuals.T.astype(np.float32)).T + penalty * weights
        gradient = np.concatenate([weight_gradient, residuals.sum(1, keepdims=True)], axis=1)
        text_count = logits.shape[1]
        return objective / text_count, gradient.ravel() / text_count


def _compute_log_normalizers(logits: Array) -> Array:
    """Map [logit, text] to the log of each text's softmax denominator. A single logit competes with zero."""
    if len(logits) == 1:
        return np.asarray(np.maximum(logits[0], 0) + np.log1p(np.exp(-np.abs(logits[0]))))
    max_logits = logits.max(0)
    return np.asarray(max_logits + np.log(np.exp(logits - max_logits).sum(0)))
