"""Recording a model's units and predictions on text: the user's, or text that the model samples.

A sampled row is a random word and a short continuation. Many short rows cover more topics than a few long ones, and
resemble the prompts of graphs. The activations are recorded while sampling, so each token runs once.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from microtome.core import progress
from microtome.data.corpus import PackedRows
from microtome.model import Edit, GenerationTrace, Model, Site, Tokens
from microtome.sae.naming.activity import ActivityRecorder, ActivityTable, UnitSet
from microtome.sae.naming.text import NamingText, Predictions, get_final_site

_SAMPLED_ROW_LENGTH = 25
_TEMPERATURE = 0.9
_SEED = 0
_FIRST_WORD_PATTERN = re.compile(r" [^\W\d_]{3,}")
# GPT-2 reads this many tokens. For a larger model, the count falls with the square root of its parameter count.
_MAX_TOKEN_COUNT = 25_600
# On a CPU it samples a quarter as many, which name nine tenths as many of a graph's neurons, with the same scores.
_CPU_SAMPLED_TOKEN_COUNT = 6400
_REFERENCE_PARAMETER_COUNT = 125e6
_MIN_TOKEN_COUNT = 800
_MIN_PARAMETERS_PER_TOKEN = 200  # so that a toy model takes a fraction of a second
_MAX_BATCH_TOKEN_COUNT = 3200
_MAX_BATCH_ACTIVATION_COUNT = 1 << 28
_SLOW_PARAMETER_COUNT = 1e9
_TASK_LABEL = "Sampling text for names, once for this model"


@dataclass(frozen=True, eq=False)
class RecordedText:
    """A text, with the model's predictions and its units' activity at every token."""

    text: NamingText
    predictions: Predictions
    activity: ActivityTable


def compute_token_count(model: Model, *, is_sampled: bool) -> int:
    """Return the number of tokens to name the units of `model` from: those that it samples, or those of a corpus."""
    reference_count = _CPU_SAMPLED_TOKEN_COUNT if is_sampled and model.device.type == "cpu" else _MAX_TOKEN_COUNT
    large_model_limit = reference_count * math.sqrt(_REFERENCE_PARAMETER_COUNT / model.parameter_count)
    small_model_limit = model.parameter_count / _MIN_PARAMETERS_PER_TOKEN
    return max(_MIN_TOKEN_COUNT, int(min(reference_count, large_model_limit, small_model_limit)))


def record_corpus(model: Model, units: UnitSet, rows: PackedRows) -> RecordedText:
    """Run the model on the user's `rows`."""
    text = NamingText.from_packed_rows(rows)
    final_site = get_final_site(model)
    recorder = ActivityRecorder(units)
    predictions = []
    for batch in progress.track_progress(_split_rows(model, units, *text.ids.shape), "Reading text for names"):
        trace = model.run(rows.get_tokens(batch).mark_auxiliary(), [*units.sites, final_site])
        recorder.add_batch(
            {site: trace[site].flatten(0, 1) for site in units.sites}, text.content_mask[batch].flatten()
        )
        predictions.append(Predictions.from_residuals(model, trace[final_site], text.content_mask[batch]))
    return RecordedText(text, Predictions.from_parts(predictions), recorder.build_table())


def record_sampled_text(model: Model, units: UnitSet) -> RecordedText:
    """Sample text from the model. Every second row is held out."""
    row_length = min(_SAMPLED_ROW_LENGTH, model.context_length)
    row_count = compute_token_count(model, is_sampled=True) // row_length
    prompts = [model.tokenizer.prepend_start_token([token_id]) for token_id in _draw_first_words(model, row_count)]
    special_ids = torch.tensor(model.tokenizer.special_ids, dtype=torch.long)
    recorder = ActivityRecorder(units)
    ids = []
    content_masks = []
    predictions = []

    def record_batch(batch: slice) -> None:
        trace = _sample_rows(model, units, prompts[batch], row_length, seed=_SEED + batch.start)
        content_mask = trace.tokens.content_token_mask & ~torch.isin(trace.tokens.ids, special_ids)
        ids.append(_pad_rows(trace.tokens.ids, row_length))
        content_masks.append(_pad_rows(content_mask, row_length))
        recorder.add_batch(_flatten_recordings(trace, units, row_length), content_masks[-1].flatten())
        predictions.append(_recover_predictions(model, trace, content_masks[-1]))

    if model.device.type == "cpu" and model.parameter_count > _SLOW_PARAMETER_COUNT:
        progress.log_warning(f"{_TASK_LABEL}. This can take minutes on a CPU; --no-check or `check=False` skips it.")
    progress.map_with_progress(record_batch, _split_rows(model, units, row_count, row_length), _TASK_LABEL)
    text = NamingText(torch.cat(ids), torch.cat(content_masks), is_row_held_out=torch.arange(row_count) % 2 == 1)
    return RecordedText(text, Predictions.from_parts(predictions), recorder.build_table())


def _sample_rows(model: Model, units: UnitSet, prompts: list[list[int]], row_length: int, seed: int) -> GenerationTrace:
    """Continue `prompts` to `row_length` tokens, as a task with one step for each position."""
    final_site = get_final_site(model)
    with progress.start_task(_TASK_LABEL, row_length) as report_progress:

        def report_step(residuals: Tensor) -> Tensor:
            report_progress(1)
            return residuals

        return model.generate_trace(
            Tokens.from_rows(prompts).mark_auxiliary(),
            Edit.apply(final_site, report_step),  # `generate_trace` has no callback of its own
            record=[*units.sites, final_site],
            max_tokens=row_length - len(prompts[0]),
            temperature=_TEMPERATURE,
            seed=seed,
        )


def _split_rows(model: Model, units: UnitSet, row_count: int, row_length: int) -> list[slice]:
    """Divide the rows into batches of equal size. They do not depend on the free memory, as the thresholds would."""
    recorded_size = sum(math.prod(model.get_site_shape(site)) for site in units.sites)
    token_limit = min(_MAX_BATCH_TOKEN_COUNT, _MAX_BATCH_ACTIVATION_COUNT // max(recorded_size, *units.counts))
    batch_count = math.ceil(row_count / max(1, token_limit // row_length))
    batch_size = math.ceil(row_count / batch_count)
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]


def _draw_first_words(model: Model, count: int) -> list[int]:
    """Return `count` random tokens that start a word, or any ordinary tokens if the vocabulary has none of those."""
    tokenizer = model.tokenizer
    vocabulary_size = min(model.vocabulary_size, len(tokenizer.backend))
    shuffled_ids = torch.randperm(vocabulary_size, generator=torch.Generator().manual_seed(_SEED)).tolist()
    special_ids = set(tokenizer.special_ids)
    ordinary_ids = [token_id for token_id in shuffled_ids if token_id not in special_ids]
    word_ids: Iterator[int] = (
        token_id for token_id in ordinary_ids if _FIRST_WORD_PATTERN.fullmatch(tokenizer.decode([token_id]))
    )
    return list(islice(cycle(list(islice(word_ids, count)) or ordinary_ids), count))


def _pad_rows(values: Tensor, row_length: int) -> Tensor:
    """Extend `values`, [row, position, ...], with zeros. They are shorter if every row reached an end token."""
    missing_count = row_length - values.shape[1]
    return pad(values, [0, 0] * (values.ndim - 2) + [0, missing_count]) if missing_count else values


def _flatten_recordings(trace: GenerationTrace, units: UnitSet, row_length: int) -> Mapping[Site, Tensor]:
    return {site: _pad_rows(trace[site], row_length).flatten(0, 1) for site in units.sites}


def _recover_predictions(model: Model, trace: GenerationTrace, content_mask: Tensor) -> Predictions:
    """Find each log normalizer as the sampled token's logit minus its log probability, which needs no unembedding."""
    finals = model.final_norm(trace[get_final_site(model)])  # [row, position, d_model]
    rows, positions = trace.tokens.completion_mask.nonzero(as_tuple=True)
    predicting_finals = finals[rows.to(finals.device), (positions - 1).to(finals.device)]
    logits = model.unembed_tokens(predicting_finals, trace.tokens.ids[rows, positions, None])[:, 0]
    log_normalizers = torch.full(content_mask.shape, torch.inf)
    log_normalizers[rows, positions - 1] = (logits.cpu() - torch.cat(trace.log_probs)).float()
    padded_finals = _pad_rows(finals.half().cpu(), content_mask.shape[1])
    return Predictions(padded_finals, log_normalizers.where(content_mask, torch.inf))
