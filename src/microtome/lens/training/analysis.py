"""`microtome.train_lens`: train a tuned or Jacobian lens, and compare it with the logit lens on held-out text.

`trainer.py` describes the tuned lens's algorithm, and `jacobian_trainer.py` the Jacobian lens's.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from microtome.core import distributed, progress
from microtome.core.arrays import Array
from microtome.core.errors import InputError, require_at_least, require_one_of, validate_seed
from microtome.core.statistics import compute_bounds
from microtome.data.corpus import Corpus, PackedRows
from microtome.data.corpus_usage import CorpusUsage
from microtome.data.sources import Texts, convert_to_source
from microtome.lens.jacobian_files import JACOBIAN_LENS_BUNDLE
from microtome.lens.layer_logits import record_residual_streams
from microtome.lens.lens_statistics import compute_lens_statistics, list_lens_rows
from microtome.lens.loading import Lens
from microtome.lens.names import LENS_NAMES, LensMethod
from microtome.lens.training.jacobian_trainer import JacobianTrainer
from microtome.lens.training.result import JacobianConvergence, LensTrainingResult, PerLensValues
from microtome.lens.training.trainer import LensTrainer, LensTrainingConfig
from microtome.lens.tuned import LENS_BUNDLE
from microtome.model import Model, ModelFingerprint, isolate_torch_state, require_memory
from microtome.training.history import History
from microtome.training.loop import run_training_loop
from microtome.training.run_directory import RunDirectory

_BUNDLES = frozendict({"tuned": LENS_BUNDLE, "jacobian": JACOBIAN_LENS_BUNDLE})
_DEFAULT_TUNED_TOKEN_COUNT = 60_000
_DEFAULT_LEARNING_RATE = 3e-4
# A Jacobian lens of these sizes takes a few minutes for gpt2 on two cores.
_DEFAULT_PROMPT_COUNT = 12
_DEFAULT_PROMPT_LENGTH = 32
_MIN_PROMPT_LENGTH = 4
_MIN_PROMPT_POOL_TOKEN_COUNT = 200_000
# The batch size grows with the corpus to keep about this many steps, within the two limits below.
_TARGET_STEP_COUNT = 500
_MIN_ROWS_PER_STEP = 4
_MAX_ROWS_PER_STEP = 16
# A tuned lens has eight float32 matrices per layer: the weights, gradients, Adam's moments and the regression's
# statistics. A Jacobian lens has three: the sum, one prompt's term and a temporary.
_BYTES_PER_LENS_WEIGHT = frozendict({"tuned": 32, "jacobian": 12})
_STEP_RESIDUAL_COPIES = 8
_DEVICE_ADVICE = "Use a larger device."


@dataclass(frozen=True)
class _LensFit:
    """A trained lens, and the record of its training."""

    lens: Lens
    corpus_usage: CorpusUsage
    history: History
    convergence: JacobianConvergence | None = None


@isolate_torch_state()
def train_lens(
    model: Model,
    text: Texts,
    *,
    out: str | Path,
    method: LensMethod = "tuned",
    tokens: int | None = None,
    held_out_tokens: int = 2_000,
    rate: float | None = None,
    prompt_length: int | None = None,
    overwrite: bool = False,
    seed: int = 0,
) -> LensTrainingResult:
    """Train a tuned or Jacobian lens, or resume training it, and compare it with the logit lens.

    Parameters
    ----------
    model
        The model whose layers the lens reads.
    text
        The corpus, for training and for held-out evaluation.
    out
        The output directory. It is locked until the run ends.
    method
        "tuned" learns to predict the model's output from each layer. "jacobian" averages each layer's first-order
        effect on the output, which costs `d_model` backward passes for each prompt.
    tokens
        The number of tokens to train on. By default, 60,000 for a tuned lens, and 12 prompts for a Jacobian lens.
    held_out_tokens
        The number of tokens to evaluate on.
    rate
        The learning rate of a tuned lens. By default, 0.0003.
    prompt_length
        The number of tokens in each prompt of a Jacobian lens. By default, 32.
    overwrite
        Whether to replace a finished or different run in `out`. Files that microtome did not write are never replaced.
    seed
        The seed of the order of the text and of the vocabulary samples.

    Returns
    -------
    LensTrainingResult
        The held-out KL divergence and perplexity of both lenses at each layer, and a Jacobian lens's convergence.

    Raises
    ------
    InputError
        If `text` cannot be read or is too short, `out` is locked or contains another run, an option is out of range
        or is for the other method, the device has too little memory, or training diverges.

    Examples
    --------
    >>> documents = [f"Document {index}: " + "one two three four five six " * 30 for index in range(40)]
    >>> training = microtome.train_lens(model, documents, out="tuned-lens", tokens=1000, held_out_tokens=300)
    >>> result = microtome.show_lens(model, "one two three", tuned="tuned-lens")
    """
    validate_seed(seed)
    require_one_of("method", method, _BUNDLES)
    _validate_method_options(model, method, rate, prompt_length)
    with RunDirectory(out, LensTrainingResult.kind, {".": _BUNDLES[method]}, overwrite=overwrite) as run_directory:
        required_bytes = _estimate_lens_bytes(model, method)
        require_memory(required_bytes, model.device, "This lens", _DEVICE_ADVICE)
        if method == "jacobian":  # its sums are on the host
            require_memory(required_bytes, torch.device("cpu"), "This lens", "Use a machine with more memory.")
        corpus = Corpus(model, convert_to_source(text))
        held_out_rows = corpus.read_held_out_rows(held_out_tokens)
        if method == "jacobian":
            fit = _fit_jacobian_lens(corpus, tokens, prompt_length, seed, run_directory)
        else:
            fit = _fit_tuned_lens(corpus, tokens, rate, seed, run_directory)
        result = _compare_with_logit_lens(model, method, fit, held_out_rows, seed)
        return run_directory.finish_run(result, fit.lens.save)


def _estimate_lens_bytes(model: Model, method: str) -> int:
    return _BYTES_PER_LENS_WEIGHT[method] * model.n_layers * model.d_model**2


def _validate_method_options(model: Model, method: str, rate: float | None, prompt_length: int | None) -> None:
    if method == "jacobian" and model.n_layers < 2:
        raise InputError(f"`method` jacobian needs at least 2 layers, and {model.name} has 1. Pass `method` tuned.")
    if rate is not None:
        if method != "tuned":
            raise InputError(f"`rate`={rate} is unused with `method` {method}, which takes no gradient steps. Omit it.")
        require_at_least("The learning rate `rate`", rate, 0)
    if prompt_length is not None:
        if method != "jacobian":
            raise InputError(f"`prompt_length`={prompt_length} is unused with `method` {method}. Omit it.")
        if not _MIN_PROMPT_LENGTH <= prompt_length <= model.context_length:
            raise InputError(
                f"`prompt_length` must be from {_MIN_PROMPT_LENGTH} to the model's context length, "
                f"{model.context_length}; got {prompt_length}."
            )


def _fit_tuned_lens(
    corpus: Corpus, token_count: int | None, learning_rate: float | None, seed: int, run_directory: RunDirectory
) -> _LensFit:
    """Train from the least-squares initialization, or from the checkpoint in `run_directory`."""
    model = corpus.model
    rows, corpus_usage = corpus.read_training_rows(_DEFAULT_TUNED_TOKEN_COUNT if token_count is None else token_count)
    row_count = math.ceil(corpus_usage.tokens / rows.tokens_per_row)
    config = build_training_config(row_count, learning_rate, seed)
    # One step holds the model's probabilities, and a few copies of every layer's residual stream.
    step_token_count = math.ceil(config.rows_in_a_step / distributed.get_world_size()) * rows.row_length
    step_bytes = 4 * step_token_count * (model.vocabulary_size + _STEP_RESIDUAL_COPIES * model.n_layers * model.d_model)
    require_memory(_estimate_lens_bytes(model, "tuned") + step_bytes, model.device, "This lens", _DEVICE_ADVICE)
    trainer = LensTrainer(model, rows, config)
    settings = _build_input_settings(model, rows) | asdict(config)
    with model.enable_bfloat16_matmul():
        is_resuming = run_directory.register_run_settings(settings)
        if not is_resuming:
            trainer.initialize_translators()
        history = run_training_loop(trainer, config.steps, run_directory, "Training")
    return _LensFit(trainer.export_lens(), corpus_usage, history)


def build_training_config(row_count: int, learning_rate: float | None, seed: int) -> LensTrainingConfig:
    """Return the settings for one pass over `row_count` rows. A `learning_rate` of None selects the default."""
    if learning_rate is None:
        learning_rate = _DEFAULT_LEARNING_RATE
    rows_per_step = min(max(row_count // _TARGET_STEP_COUNT, _MIN_ROWS_PER_STEP), _MAX_ROWS_PER_STEP)
    step_count = math.ceil(row_count / rows_per_step)
    return LensTrainingConfig(steps=step_count, rows_in_a_step=rows_per_step, rate=learning_rate, seed=seed)


def _fit_jacobian_lens(
    corpus: Corpus, token_count: int | None, prompt_length: int | None, seed: int, run_directory: RunDirectory
) -> _LensFit:
    """Average the Jacobians of a random sample of prompts, from the checkpoint in `run_directory` if it has one."""
    model = corpus.model
    prompt_length = prompt_length or min(_DEFAULT_PROMPT_LENGTH, model.context_length)
    if token_count is None:
        token_count = _DEFAULT_PROMPT_COUNT * prompt_length
    require_at_least("`tokens`", token_count, 1)
    prompt_count = math.ceil(token_count / prompt_length)
    # The first few prompts would all come from one document.
    pool = corpus.pack_training_rows(max(_MIN_PROMPT_POOL_TOKEN_COUNT, prompt_count * prompt_length), prompt_length)
    if len(pool) < prompt_count:
        progress.log_warning(f"{corpus.source} has only {len(pool):,} of the {prompt_count:,} prompts to average.")
        prompt_count = len(pool)  # a repeated prompt would only understate the standard error
    trainer = JacobianTrainer(model, pool.get_tokens(pool.get_shuffled_indices(0, prompt_count, seed)))
    settings = {"method": "jacobian", "prompt length": prompt_length, "prompts": prompt_count, "seed": seed}
    settings |= {"processes": distributed.get_world_size()}
    run_directory.register_run_settings(_build_input_settings(model, pool) | settings)
    history = run_training_loop(trainer, trainer.step_count, run_directory, "Averaging Jacobians")
    corpus_usage = CorpusUsage(str(corpus.source), prompt_count * prompt_length, available=pool.ids.size)
    return _LensFit(trainer.export_lens(), corpus_usage, history, trainer.export_convergence())


def _build_input_settings(model: Model, rows: PackedRows) -> dict[str, object]:
    """Return the checkpoint settings that identify the model and the text."""
    fingerprint = ModelFingerprint.from_model(model)
    return {"model": fingerprint.weights, "model weights": fingerprint.digest, "text": rows.compute_digest()}


def _compare_with_logit_lens(
    model: Model, method: LensMethod, fit: _LensFit, rows: PackedRows, seed: int
) -> LensTrainingResult:
    evaluations = dict(zip(("logit", method), evaluate_lenses(model, rows, [None, fit.lens]), strict=True))
    # The last column is the model's own output, so only the perplexity keeps it.
    kl = {name: evaluation.kl[:, :-1] for name, evaluation in evaluations.items()}
    agreement = {name: evaluation.agreement[:, :-1] for name, evaluation in evaluations.items()}
    perplexity = {name: np.exp(evaluation.loss.mean(0)) for name, evaluation in evaluations.items()}
    is_unread = np.array([not fit.lens.has_translator(layer) for layer in range(model.n_layers)])
    compute_layer_bounds = partial(compute_bounds, clusters=rows.documents, missing_mask=is_unread)
    return LensTrainingResult(
        provenance=model.create_provenance(seed),
        held_out_kl=PerLensValues(**{name: values.mean(0) for name, values in kl.items()}),
        perplexity=PerLensValues(**perplexity),
        kl_bounds={
            "logit": compute_bounds(kl["logit"], source="the logit lens's KL divergence", clusters=rows.documents),
            method: compute_layer_bounds(kl[method], source=f"the {LENS_NAMES[method]}'s KL divergence"),
        },
        kl_improvement=compute_layer_bounds(
            kl["logit"] - kl[method], source="the difference in KL divergence", comparisons=int((~is_unread).sum())
        ),
        held_out_tokens=rows.token_count,
        supply=fit.corpus_usage,
        history=fit.history,
        method=method,
        top_agreement=PerLensValues(**{name: values.mean(0) for name, values in agreement.items()}),
        convergence=fit.convergence,
    )


@dataclass(frozen=True)
class LensEvaluation:
    """Means over the tokens of each text row. Each array is [text row, layer + 1], and NaN at an unread layer."""

    kl: Array  # the KL divergence from the model's output
    loss: Array  # the cross-entropy of the actual next token
    agreement: Array  # the fraction of top predictions that equal the model's


@torch.no_grad()
def evaluate_lenses(model: Model, rows: PackedRows, lenses: Sequence[Lens | None]) -> list[LensEvaluation]:
    """Evaluate each of `lenses` over the whole vocabulary. None is the logit lens."""

    def evaluate_row(row_index: int) -> Tensor:
        """Return the mean KL divergence, loss and agreement, stacked as [lens, 3, layer + 1]."""
        tokens = rows.get_tokens(slice(row_index, row_index + 1))
        # The last position has no next token to predict.
        is_scored = rows.compute_content_mask(tokens)[0, :-1]
        next_ids = tokens.ids[0, 1:][is_scored]
        residuals = record_residual_streams(model, tokens)[:, 0, :-1]  # [layer + 1, position, d_model]
        statistics = compute_lens_statistics(model, residuals[:, is_scored], lenses, next_ids, top_count=1)
        means = torch.full((len(lenses), 3, len(residuals)), torch.nan)
        for lens_means, lens, values in zip(means, lenses, statistics, strict=True):
            agreements = (values.top_ids == values.top_ids[:, -1:])[..., 0]  # [token, row]
            quantities = torch.stack([values.kl, -values.target_log_probabilities, agreements.to(values.kl)])
            lens_means[:, list_lens_rows(model, lens)] = quantities.mean(1).float().cpu()
        return means

    row_means = distributed.map_across_ranks(evaluate_row, range(len(rows)), "Evaluating")
    means = torch.stack(row_means, 2).double().numpy()  # [lens, quantity, text row, layer + 1]
    return [LensEvaluation(*lens_means) for lens_means in means]
