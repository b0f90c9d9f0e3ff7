"""Training a tuned lens: a least-squares initialization, then gradient steps on the KL divergence.

1. Estimate the mean and covariance of each layer's input, and whiten it. In whitened coordinates, one learning rate
   suits all layers and directions.
2. Initialize each translator by ridge regression of what the later layers add on that layer's input.
3. Minimize the KL divergence from the model's output with Adam. Each step scores a sample of the vocabulary: the
   likely tokens, and a few others that are weighted up to represent the rest.

Belrose et al. 2023, "Eliciting Latent Predictions from Transformers with the Tuned Lens". The sampling is from Duffield
et al. 2007, "Priority Sampling for Estimation of Arbitrary Subset Sums".
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from microtome.core import distributed, progress
from microtome.data.corpus import PackedRows
from microtome.lens.layer_logits import record_residual_streams
from microtome.lens.tuned import TunedLens
from microtome.model import (
    ChunkedSoftmax,
    Model,
    ModelFingerprint,
    apply_linear,
    copy_to_device,
    find_true_indices,
    reuse_freed_memory,
    select_training_dtype,
    split_vocabulary,
)
from microtome.training.adam import Adam
from microtome.training.loop import compute_learning_rate_factor

# The ridge penalty, as a fraction of the covariance's median eigenvalue.
_RIDGE_FRACTION = 0.05
# For a nearly singular covariance, this fraction of the mean eigenvalue replaces the median.
_MIN_EIGENVALUE_FRACTION = 1e-4
_MAX_REGRESSION_TOKENS_PER_DIMENSION = 24
_REGRESSION_ROWS_PER_BATCH = 8
_VOCABULARY_SAMPLE_SIZE = 3072
# The probability mass that is spread uniformly over the vocabulary, so that any token can be sampled.
_UNIFORM_SAMPLING_MASS = 0.1
# The log gains and offsets are multiplied by this, which raises their effective learning rate.
_GAIN_AND_OFFSET_SCALE = 10


@dataclass(frozen=True)
class LensTrainingConfig:
    """The settings of a run. The field names are keys in checkpoint.json.

    Attributes
    ----------
    steps
        The number of optimizer steps.
    rows_in_a_step
        The batch size, in packed rows of text, over all ranks.
    rate
        The peak learning rate.
    seed
        The seed of the order of the rows and of the vocabulary samples.
    """

    steps: int
    rows_in_a_step: int
    rate: float
    seed: int


@dataclass(frozen=True)
class _ResidualStatistics:
    """Moments of the residual stream. A layer's *update* is the last layer's output minus that layer's input."""

    means: Tensor  # [layer + 1, d_model]
    output_std: Tensor  # [d_model]: of the last layer's output
    covariances: Tensor  # [layer, d_model, d_model]: of each layer's input
    cross_covariances: Tensor  # [layer, d_model, d_model]: of each layer's input with its update


class LensTrainer:
    """Trains all layers' translators at once.

    With `centered = input - means[layer]`, a translator computes::

        change = centered + (centered @ whiteners @ maps) * output_std
        output = means[-1] + gain * change + offset * output_std

    `maps`, the gains and the offsets are trained. The other tensors are fixed by `initialize_translators`.
    """

    def __init__(self, model: Model, rows: PackedRows, config: LensTrainingConfig) -> None:
        reuse_freed_memory()
        self._model = model
        self._rows = rows
        self._config = config
        self._matmul_dtype = select_training_dtype(model.device, model.d_model)
        self._unembedding_weight = model.unembedding_weight.to(self._matmul_dtype)  # [vocabulary, d_model]
        layer_count = model.n_layers
        d_model = model.d_model
        with model.device:
            self._means = torch.zeros(layer_count + 1, d_model)
            self._output_std = torch.zeros(d_model)
            self._whiteners = torch.zeros(layer_count, d_model, d_model)
            self._maps = torch.zeros(layer_count, d_model, d_model)
            self._offsets = torch.zeros(layer_count, 1, d_model)
            self._log_gains = torch.zeros(layer_count, 1, 1)
        self._parameters = {"maps": self._maps, "offsets": self._offsets, "gains": self._log_gains}
        self._optimizer = Adam(self._parameters, (0.9, 0.99))

    def get_state(self) -> dict[str, Tensor]:
        """Return the live tensors, under their names in a checkpoint."""
        fixed_tensors = {"means": self._means, "spread": self._output_std, "whiteners": self._whiteners}
        return {**fixed_tensors, **self._optimizer.get_state()}

    def _record_residuals(self, start: int, stop: int) -> Tensor:
        """Run this rank's shard of the shuffled rows `start:stop`, and return [layer + 1, token, d_model]."""
        row_indices = self._rows.get_shuffled_indices(start, stop, self._config.seed)
        row_indices = row_indices[distributed.get_rank() :: distributed.get_world_size()]
        if not len(row_indices):
            return self._means.new_zeros(len(self._means), 0, self._model.d_model)
        tokens = self._rows.get_tokens(row_indices)
        content_indices = find_true_indices(self._rows.compute_content_mask(tokens), self._model.device)
        residuals = record_residual_streams(self._model, tokens).flatten(1, 2)
        return residuals.index_select(1, content_indices).float()

    @torch.no_grad()
    def initialize_translators(self) -> None:
        """Whiten each layer's input, and fit its update by ridge regression."""
        statistics = self._estimate_statistics()
        self._means.copy_(statistics.means)
        self._output_std.copy_(statistics.output_std)
        self._whiteners.copy_(_compute_whiteners(statistics.covariances))
        self._maps.copy_(self._whiteners.mT @ statistics.cross_covariances / self._output_std)

    def _estimate_statistics(self) -> _ResidualStatistics:
        max_row_count = _MAX_REGRESSION_TOKENS_PER_DIMENSION * self._model.d_model // self._rows.tokens_per_row
        row_count = max(min(max_row_count, len(self._rows)), 1)
        token_count = torch.zeros((), device=self._model.device)
        origin = torch.zeros_like(self._means)
        sums = torch.zeros_like(self._means)
        output_square_sums = torch.zeros_like(self._output_std)
        input_product_sums = torch.zeros_like(self._maps)
        cross_product_sums = torch.zeros_like(self._maps)

        batch_starts = range(0, row_count, _REGRESSION_ROWS_PER_BATCH)
        for start in progress.track_progress(batch_starts, "Fitting by least squares"):
            residuals = self._record_residuals(start, start + _REGRESSION_ROWS_PER_BATCH)
            if start == 0:  # sums about an approximate mean lose no precision
                origin = distributed.all_reduce_sum(residuals.sum(1)) / _count_global_tokens(residuals)
            residuals = residuals - origin[:, None]
            inputs = residuals[:-1]  # [layer, token, d_model]
            output = residuals[-1]  # [token, d_model]
            token_count += len(output)
            sums += residuals.sum(1)
            output_square_sums += output.square().sum(0)
            input_product_sums.baddbmm_(inputs.mT, inputs)
            cross_product_sums.baddbmm_(inputs.mT, output - inputs)

        token_count = distributed.all_reduce_sum(token_count)

        def average_over_tokens(local_sums: Tensor) -> Tensor:
            return distributed.all_reduce_sum(local_sums) / token_count

        means = average_over_tokens(sums)  # relative to `origin`
        input_means = means[:-1]
        update_means = means[-1] - input_means
        return _ResidualStatistics(
            means=means + origin,
            output_std=(average_over_tokens(output_square_sums) - means[-1].square()).sqrt(),
            covariances=average_over_tokens(input_product_sums) - input_means[:, :, None] * input_means[:, None],
            cross_covariances=average_over_tokens(cross_product_sums) - input_means[:, :, None] * update_means[:, None],
        )

    def train_step(self, step: int) -> dict[str, Tensor]:
        """Take one optimizer step, and return the `loss`: the mean KL divergence over tokens and layers."""
        config = self._config
        residuals = self._record_residuals(step * config.rows_in_a_step, (step + 1) * config.rows_in_a_step)
        token_count = _count_global_tokens(residuals)
        with torch.no_grad():
            output_deviations = self._compute_deviations(residuals[-1])
            mean_probabilities = distributed.all_reduce_sum(self._sum_probabilities(output_deviations)) / token_count
            sampled_ids, log_weights = self._sample_vocabulary(mean_probabilities, step)
            output_logits = self._compute_logits(output_deviations, *self._select_unembedding(sampled_ids))
            # The model's own distribution, [token, sample].
            targets = (output_logits + log_weights).softmax(-1)

        translated = self._translate_inputs(residuals[:-1])  # [layer, token, d_model]
        total_kl = self._backpropagate_kl(translated, targets, sampled_ids, log_weights, token_count)
        for parameter in self._parameters.values():
            assert parameter.grad is not None
            distributed.all_reduce_sum(parameter.grad)
        self._optimizer.apply_gradients(config.rate * compute_learning_rate_factor(step, config.steps))
        return {"loss": distributed.all_reduce_sum(total_kl) / token_count / len(translated)}

    def _translate_inputs(self, inputs: Tensor) -> Tensor:
        """Apply each layer's translator to its input, [layer, token, d_model]."""
        dtype = self._matmul_dtype
        with torch.no_grad():
            centered = inputs - self._means[:-1, None]
            whitened = centered.to(dtype) @ self._whiteners.to(dtype)
        change = centered + (whitened @ self._maps.to(dtype)) * self._output_std
        return self._means[-1] + self._compute_gains() * change + self._compute_offsets()

    def _compute_gains(self) -> Tensor:
        return (_GAIN_AND_OFFSET_SCALE * self._log_gains).exp()

    def _compute_offsets(self) -> Tensor:
        return _GAIN_AND_OFFSET_SCALE * self._offsets * self._output_std

    def _backpropagate_kl(
        self, translated: Tensor, targets: Tensor, sampled_ids: Tensor, log_weights: Tensor, token_count: Tensor
    ) -> Tensor:
        """Accumulate the gradient of the mean KL divergence from `targets`, and return its sum over tokens and layers.

        The logits are computed and differentiated one layer at a time, so that they stay in the CPU's cache.
        """
        unembedding = self._select_unembedding(sampled_ids)
        # The KL divergence is the cross-entropy minus the targets' entropy, which is the same for every layer.
        total_kl = torch.special.xlogy(targets, targets).sum() * len(translated)
        gradients: list[Tensor] = []
        for layer_output in translated.detach().requires_grad_().unbind():
            logits = self._compute_logits(self._compute_deviations(layer_output), *unembedding) + log_weights
            cross_entropy = functional.cross_entropy(logits, targets, reduction="sum")
            gradients += torch.autograd.grad(cross_entropy / token_count, layer_output)
            total_kl += cross_entropy.detach()
        translated.backward(torch.stack(gradients))
        return total_kl

    def _sum_probabilities(self, deviations: Tensor) -> Tensor:
        """Return the sum over tokens of the distributions of `deviations`, [vocabulary].

        The logits are normalized in place, in chunks that stay in a CPU's cache.
        """
        maxima = []
        exp_sums = []
        exponentials = []
        for chunk in split_vocabulary(self._model.vocabulary_size, deviations):
            logits = self._compute_logits(deviations, *self._select_unembedding(chunk))  # [token, chunk token]
            maxima.append(logits.amax(1))
            exponentials.append(logits.sub_(maxima[-1][:, None]).exp_())
            exp_sums.append(exponentials[-1].sum(1))
        softmax = ChunkedSoftmax.from_chunks(torch.stack(maxima), torch.stack(exp_sums))
        scales = softmax.offsets.exp()  # [chunk, token]
        return torch.cat([scale @ values for scale, values in zip(scales, exponentials, strict=True)])

    def _select_unembedding(self, token_ids: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return the last two arguments of `_compute_logits`, for `token_ids`."""
        return self._unembedding_weight[token_ids], self._mean_output_logits[token_ids]

    def _compute_deviations(self, residuals: Tensor) -> Tensor:
        """Return the final norm's output for `residuals`, [token, d_model], minus that for the mean output.

        Most of a logit can be an offset that all tokens share, so only the remainder is multiplied in bfloat16.
        """
        deviations = self._apply_final_norm(residuals).float() - self._apply_final_norm(self._means[-1])
        return deviations.to(self._matmul_dtype)

    def _compute_logits(self, deviations: Tensor, unembedding_weight: Tensor, mean_output_logits: Tensor) -> Tensor:
        """Decode `deviations`, [token, d_model], for the vocabulary entries in the other two arguments."""
        logits = apply_linear(deviations, unembedding_weight) + mean_output_logits
        return self._model.apply_logit_softcap(logits)

    def _apply_final_norm(self, residuals: Tensor) -> Tensor:
        return self._model.final_norm(residuals.to(self._model.dtype))

    @cached_property
    def _mean_output_logits(self) -> Tensor:
        """The float32 logits of the last layer's mean output, before any softcap, [vocabulary]."""
        logits = self._model.unembedding_weight.float() @ self._apply_final_norm(self._means[-1]).float()
        bias = self._model.unembedding_bias
        return logits if bias is None else logits + bias

    def _sample_vocabulary(self, probabilities: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Draw token ids by priority sampling, and return them with the logarithms of their importance weights."""
        vocabulary_size = len(probabilities)
        if vocabulary_size <= _VOCABULARY_SAMPLE_SIZE:
            return torch.arange(vocabulary_size, device=probabilities.device), torch.zeros_like(probabilities)
        generator = torch.Generator().manual_seed(self._config.seed * 2**32 + step)
        uniform_draws = copy_to_device(torch.rand(vocabulary_size, generator=generator), probabilities.device)
        importance = probabilities + _UNIFORM_SAMPLING_MASS / vocabulary_size
        priorities = importance / uniform_draws.clamp(min=1e-9)
        top_priorities, top_ids = priorities.topk(_VOCABULARY_SAMPLE_SIZE + 1)
        sampled_ids = top_ids[:-1]
        # Given the highest excluded priority, a token is sampled with probability min(1, importance / threshold).
        threshold = top_priorities[-1]
        weights = (threshold / importance[sampled_ids]).clamp(min=1)
        return sampled_ids, weights.log()

    @torch.no_grad()
    def export_lens(self) -> TunedLens:
        """Fold the means, whiteners, gains and offsets into one affine map per layer."""
        identity = torch.eye(self._model.d_model, device=self._model.device)
        matrices = self._compute_gains() * (identity + self._whiteners @ self._maps * self._output_std)
        biases = self._means[-1] + self._compute_offsets() - self._means[:-1, None] @ matrices  # [layer, 1, d_model]
        weights = (matrices - identity).mT.contiguous()
        return TunedLens(weights, biases[:, 0], ModelFingerprint.from_model(self._model))


def _count_global_tokens(residuals: Tensor) -> Tensor:
    """Return the number of tokens in every rank's `residuals`, [layer + 1, token, d_model], as a scalar tensor."""
    return distributed.all_reduce_sum(residuals.new_full((), residuals.shape[1]))


def _compute_whiteners(covariances: Tensor) -> Tensor:
    """Return matrices `W` for which `W @ W.T` inverts each covariance plus a ridge, [layer, d_model, d_model]."""
    # MPS does not implement `eigh`.
    decomposition = torch.linalg.eigh(covariances.cpu() if covariances.is_mps else covariances)
    eigenvalues = decomposition.eigenvalues.to(covariances)  # [layer, d_model]
    eigenvectors = decomposition.eigenvectors.to(covariances)
    min_scale = _MIN_EIGENVALUE_FRACTION * eigenvalues.mean(-1, keepdim=True)
    ridge = _RIDGE_FRACTION * eigenvalues.median(-1, keepdim=True).values.clamp(min=min_scale)
    return eigenvectors * (eigenvalues.clamp(min=0) + ridge).rsqrt()[:, None]
