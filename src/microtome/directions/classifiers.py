"""Linear classifiers: a logistic regression with a cross-validated penalty, and a difference of means.

A logistic regression is fitted to normalized inputs, so that one list of penalties suits every layer and model. Its
weights are then converted back, to apply to the raw inputs. Cross-validation goes from the strongest penalty to the
weakest, starts each fit from the previous weights, and stops once the validation loss has clearly risen.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from scipy import sparse, special
lazy from threadpoolctl import ThreadpoolController

from microtome.core.arrays import Array
from microtome.directions.logistic_regression import LogisticRegression, Matrix
from microtome.directions.splits import Fold

# For inputs whose rows have unit mean square norm.
_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003)
_DEFAULT_PENALTY = 1.0
_STOPPING_LOSS_INCREASE = 0.01  # in nats per text
_VALIDATION_TOLERANCE = 1e-4
_FINAL_TOLERANCE = 1e-5
# A column whose standard deviation is a smaller fraction of its mean varies only by float32 rounding.
_MIN_RELATIVE_DEVIATION = 1e-5


@dataclass(frozen=True, eq=False)
class LinearClassifier:
    """A softmax over `inputs @ weights.T + biases`. With two classes, the two rows are opposite."""

    weights: Array  # [class, dim]
    biases: Array  # [class]

    def compute_logits(self, inputs: Matrix) -> Array:
        """Map `inputs`, [text, dim], to [text, class]."""
        return np.asarray(inputs @ self.weights.T + self.biases)


@dataclass(frozen=True)
class Validation:
    """A penalty and its cross-validated scores. `loss` is the cross-entropy in nats per text."""

    penalty: float
    loss: float
    error_count: int
    text_count: int

    @property
    def accuracy(self) -> float:
        """The fraction of validation texts that are classified correctly."""
        return 1 - self.error_count / self.text_count if self.text_count else np.nan


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Labelled inputs, normalized as `(raw_inputs - offsets) * scales`. Every class must occur in `labels`."""

    inputs: Matrix
    labels: Array  # [text]
    offsets: Array  # [dim]
    scales: Array  # [dim]

    @classmethod
    def from_inputs(cls, raw_inputs: Matrix, labels: Array) -> Self:
        """Scale the rows to unit mean square norm. A dense array is standardized by column first."""
        text_count, width = raw_inputs.shape
        if isinstance(raw_inputs, sparse.csr_array):
            mean_square_norm = np.square(raw_inputs.data, dtype=np.float64).sum() / text_count
            scale = float(mean_square_norm or 1) ** -0.5
            return cls(raw_inputs.astype(np.float32) * scale, labels, np.zeros(width), np.full(width, scale))

        offsets = raw_inputs.mean(0, dtype=np.float64).astype(np.float32)
        inputs = np.subtract(raw_inputs, offsets, dtype=np.float32)
        deviations = np.sqrt(np.einsum("td,td->d", inputs, inputs, dtype=np.float64) / text_count)
        is_varying = deviations > _MIN_RELATIVE_DEVIATION * np.abs(offsets)
        scales = np.divide(1, deviations * is_varying.sum() ** 0.5, out=np.zeros(width), where=is_varying)
        inputs *= scales.astype(np.float32)
        return cls(inputs, labels, offsets, scales)

    def select_penalty(self, folds: Sequence[Fold]) -> Validation:
        """Return the penalty with the lowest loss on `folds`, or a default if there is no fold."""
        best = Validation(_DEFAULT_PENALTY, loss=np.inf, error_count=0, text_count=0)
        if not folds:
            return best
        regressions = [
            LogisticRegression(self.inputs[fold.fitting_indices], self.labels[fold.fitting_indices]) for fold in folds
        ]
        validation_inputs = [self.inputs[fold.validation_indices] for fold in folds]
        labels = np.concatenate([self.labels[fold.validation_indices] for fold in folds])
        for penalty in _PENALTIES:
            fold_logits = [
                _fit_classifier(regression, penalty, _VALIDATION_TOLERANCE).compute_logits(inputs)
                for regression, inputs in zip(regressions, validation_inputs, strict=True)
            ]
            log_probabilities = special.log_softmax(np.concatenate(fold_logits), axis=1)  # [text, class]
            loss = -float(log_probabilities[np.arange(len(labels)), labels].mean())
            if loss < best.loss:
                best = Validation(penalty, loss, int((log_probabilities.argmax(1) != labels).sum()), len(labels))
            elif loss > best.loss + _STOPPING_LOSS_INCREASE:
                break
        return best

    def fit_logistic(self, penalty: float) -> LinearClassifier:
        """Fit a logistic regression to all texts, and return it as a classifier of raw inputs."""
        normalized = _fit_classifier(LogisticRegression(self.inputs, self.labels), penalty, _FINAL_TOLERANCE)
        weights = normalized.weights * self.scales
        return LinearClassifier(weights, normalized.biases - weights @ self.offsets)


def fit_cross_validated_logistic(inputs: Matrix, labels: Array, folds: Sequence[Fold]) -> LinearClassifier:
    """Fit a logistic regression to `inputs`, [text, dim], with the penalty that `folds` select."""
    training_set = TrainingSet.from_inputs(inputs, labels)
    with use_one_blas_thread():
        return training_set.fit_logistic(training_set.select_penalty(folds).penalty)


def compute_class_means(inputs: Array, labels: Array) -> Array:
    """Return the mean of `inputs`, [text, dim], in each class, [class, dim]."""
    return np.stack([inputs[labels == label].mean(0, dtype=np.float64) for label in range(labels.max() + 1)])


def compute_d_prime(inputs: Array, labels: Array) -> float:
    """Return the distance between the class means, in within-class standard deviations along their difference.

    With more than two classes, it is the mean over classes of that between a class and the mean of the other classes.
    """
    class_means = compute_class_means(inputs, labels)
    class_count = len(class_means)
    differences = (class_means - class_means.mean(0)) * class_count / (class_count - 1)  # [class, dim]
    residuals = inputs - class_means.astype(np.float32)[labels]
    deviations = (residuals @ differences.astype(np.float32).T).std(0, dtype=np.float64)  # [class]
    squared_distances = np.square(differences).sum(1)
    return float(np.mean(squared_distances / deviations.clip(np.finfo(np.float32).tiny)))


def build_nearest_mean_classifier(class_means: Array) -> LinearClassifier:
    """Return the classifier that predicts the nearest of `class_means`, [class, dim].

    With two classes, it projects onto the difference of the means, and its threshold is their midpoint.
    """
    center = class_means.mean(0)
    weights = class_means - center
    return LinearClassifier(weights, -weights @ center - np.square(weights).sum(1) / 2)


@cache
def _find_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Use one BLAS thread in a block or a decorated function.

    L-BFGS alternates between NumPy's and SciPy's BLAS, whose idle threads would spin on the other cores.
    """
    with _find_blas_libraries().limit(limits=1):
        yield


def _fit_classifier(regression: LogisticRegression, penalty: float, tolerance: float) -> LinearClassifier:
    regression.fit_parameters(penalty, tolerance)
    parameters = regression.parameters
    if len(parameters) == 1:  # two classes have one row, the log odds of the second
        parameters = np.concatenate([-parameters, parameters]) / 2
    return LinearClassifier(parameters[:, :-1], parameters[:, -1])
