"""The model's next-token loss when a dictionary's output replaces its activations.

Two baselines give that loss a scale: the unedited model, and the model with those activations set to their mean.
Special tokens and outliers keep their own activations in every run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from microtome.core import distributed
from microtome.core.arrays import Array
from microtome.data.activations import ActivationScale, find_outliers
from microtome.data.corpus import PackedRows
from microtome.model import Edit, Model, Site
from microtome.sae.dictionary import Dictionary
from microtome.sae.evaluation.quality_intervals import SplicedSums

# Splicing costs ten times as much per token as reconstruction, and its metrics converge sooner, so it skips rows.
_MAX_ROW_STRIDE = 12
_MIN_SPLICED_ROWS = 16
_ROWS_PER_BATCH = 4
# Logits are computed for a chunk of tokens at a time. glibc maps a block of over 32 MB anew on every allocation.
_MAX_CHUNK_LOGIT_COUNT = 7_000_000
_MIN_CHUNK_TOKEN_COUNT = 64


@dataclass(frozen=True)
class _TokenScores:
    """One run's predictions at the scored tokens. Each field is [token]."""

    losses: Tensor
    kl: Tensor  # KL(clean || this run)
    top_token_ids: Tensor


def select_spliced_rows(row_count: int) -> Array:
    """Return the indices of an evenly spaced subset of the rows."""
    stride = max(1, min(_MAX_ROW_STRIDE, row_count // _MIN_SPLICED_ROWS))
    return np.arange(0, row_count, stride)


def measure_splicing(
    model: Model,
    dictionaries: Sequence[Dictionary],
    rows: PackedRows,
    scales: Mapping[Site, ActivationScale],
    row_indices: Array,
) -> list[SplicedSums]:
    """Return each dictionary's sums for the rows at `row_indices`."""
    batches = [row_indices[start : start + _ROWS_PER_BATCH] for start in range(0, len(row_indices), _ROWS_PER_BATCH)]
    measure_batch = partial(_measure_batch, model, dictionaries, rows, scales)
    sums_by_batch = distributed.map_across_ranks(measure_batch, batches, "Splicing")
    return [SplicedSums.concatenate_rows(dictionary_sums) for dictionary_sums in zip(*sums_by_batch, strict=True)]


def _measure_batch(
    model: Model,
    dictionaries: Sequence[Dictionary],
    rows: PackedRows,
    scales: Mapping[Site, ActivationScale],
    row_indices: Array,
) -> list[SplicedSums]:
    tokens = rows.get_tokens(row_indices)
    # No edit affects the layers before the first site, so the edited runs start there.
    start_site = Site("resid_pre", min(site.layer for site in scales))
    clean_trace = model.run(tokens, [*scales, start_site])

    content_mask = rows.compute_content_mask(tokens)  # [row, position], as are the other masks
    is_outlier = find_outliers({site: clean_trace[site].flatten(2).float() for site in scales}, scales).cpu()
    edit_mask = content_mask & ~is_outlier
    score_mask = content_mask.clone()
    score_mask[:, -1] = False  # The last position has no next token.
    scored_rows = score_mask.nonzero()[:, 0]  # [token]
    next_token_ids = tokens.ids.roll(-1, 1)[score_mask].to(model.device)  # [token]

    def compute_final(edits: list[Edit]) -> Tensor:
        return model.run(tokens, edits=edits, start=start_site.layer, resid=clean_trace[start_site]).final[score_mask]

    def sum_by_row(token_values: Tensor) -> Array:
        row_sums = torch.zeros(len(row_indices)).index_add_(0, scored_rows, token_values.float().cpu())
        return row_sums.double().numpy()

    mean_ablation_edits = [
        Edit.set(site, scales[site].mean.view(model.get_site_shape(site)), positions=edit_mask)
        for site in dictionaries[0].output_sites
    ]
    finals = [clean_trace.final[score_mask], compute_final(mean_ablation_edits)]
    finals += [compute_final(dictionary.splice(edit_mask)) for dictionary in dictionaries]
    clean, mean_ablated, *spliced_runs = _score_runs(model, finals, next_token_ids)
    return [
        SplicedSums(
            token_counts=sum_by_row(torch.ones(len(scored_rows))),
            clean_loss=sum_by_row(clean.losses),
            mean_ablated_loss=sum_by_row(mean_ablated.losses),
            spliced_loss=sum_by_row(spliced.losses),
            kl=sum_by_row(spliced.kl),
            same_top_token_counts=sum_by_row(spliced.top_token_ids == clean.top_token_ids),
        )
        for spliced in spliced_runs
    ]


def _score_runs(model: Model, finals: Sequence[Tensor], next_token_ids: Tensor) -> list[_TokenScores]:
    """Score each run's output of the final norm, [token, d_model]. The first run is the clean one."""
    token_count = len(next_token_ids)
    losses, kl = torch.zeros(2, len(finals), token_count, device=next_token_ids.device)  # [run, token]
    top_token_ids = next_token_ids.new_zeros(len(finals), token_count)
    chunk_size = max(_MAX_CHUNK_LOGIT_COUNT // model.vocabulary_size, _MIN_CHUNK_TOKEN_COUNT)
    for start in range(0, token_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        for run_index, final in enumerate(finals):
            log_probabilities = model.unembed(final[chunk]).log_softmax(-1)  # [token, vocabulary]
            losses[run_index, chunk] = -log_probabilities.gather(1, next_token_ids[chunk, None])[:, 0]
            top_token_ids[run_index, chunk] = log_probabilities.argmax(-1)
            if run_index == 0:
                clean_log_probabilities = log_probabilities
                clean_probabilities = log_probabilities.exp()
            else:
                log_ratios = log_probabilities.sub_(clean_log_probabilities)
                kl[run_index, chunk] = -log_ratios.mul_(clean_probabilities).sum(-1)
    return [_TokenScores(*run_scores) for run_scores in zip(losses, kl, top_token_ids, strict=True)]
