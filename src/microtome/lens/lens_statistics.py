"""Statistics of the lenses' distributions at every row and token, without holding the logits of the vocabulary.

1. For a few tokens, stack the final norm's output at every row of every lens, and last the model's own.
2. Unembed one chunk of the vocabulary at a time, so that the logits stay in a CPU's cache. Keep the chunk's largest
   logits, and the sums that the statistics need, relative to the chunk's maximum.
3. Rescale the chunks' sums to the overall normalizer, and add them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from microtome.lens.layer_logits import compute_lens_final
from microtome.lens.loading import Lens
from microtome.model import ChunkedSoftmax, Model, copy_to_device, reuse_freed_memory, select_top_k, split_vocabulary

# On a CPU, these numbers of vectors and of logits for each keep the matrix multiplication near its peak throughput.
_CPU_VECTOR_COUNT = 512
_CPU_CHUNK_SIZE = 3072
# Translators are applied to this many tokens at once.
_TRANSLATED_TOKEN_COUNT = 256


@dataclass(frozen=True)
class LensStatistics:
    """Statistics of distributions. Each field is [token, row], or [token, row, prediction], on the model's device."""

    top_ids: Tensor  # most likely first
    top_log_probabilities: Tensor
    entropy: Tensor
    kl: Tensor  # the KL divergence from the model's output
    target_log_probabilities: Tensor
    target_ranks: Tensor  # from 1


@dataclass(frozen=True)
class _ChunkSums:
    """Sums over a chunk of the vocabulary, each [token, row]. Logits are shifted by subtracting `maximum`."""

    maximum: Tensor
    exp_sum: Tensor  # of exp(shifted logit)
    self_weighted_sum: Tensor  # of exp(shifted logit) * shifted logit
    model_weighted_sum: Tensor  # of exp(the model's shifted logit) * shifted logit


def list_lens_rows(model: Model, lens: Lens | None) -> list[int]:
    """Return the rows that `lens` reads. The last is the model's output."""
    return [*(row for row in range(model.n_layers) if lens is None or lens.has_translator(row)), model.n_layers]


def compute_lens_statistics(
    model: Model, residuals: Tensor, lenses: Sequence[Lens | None], target_ids: Tensor, top_count: int
) -> list[LensStatistics]:
    """Decode `residuals`, [layer + 1, token, d_model], with each of `lenses`, at the rows of `list_lens_rows`.

    `target_ids`, [token], are the tokens to rank. Each distribution keeps its `top_count` most likely tokens.
    """
    reuse_freed_memory()
    rows_by_lens = [list_lens_rows(model, lens)[:-1] for lens in lenses]
    sources = [(row, lens) for lens, rows in zip(lenses, rows_by_lens, strict=True) for row in rows]
    sources.append((model.n_layers, None))
    vector_count = _CPU_VECTOR_COUNT if residuals.is_cpu else model.compute_logit_batch_size()
    batch_size = max(vector_count // len(sources), 1)

    batches = []
    target_ids = copy_to_device(target_ids, model.device)
    for start in range(0, max(len(target_ids), 1), _TRANSLATED_TOKEN_COUNT):
        tokens = slice(start, start + _TRANSLATED_TOKEN_COUNT)
        final = torch.stack([compute_lens_final(model, row, residuals[row, tokens], lens) for row, lens in sources], 1)
        for batch_final, batch_ids in zip(final.split(batch_size), target_ids[tokens].split(batch_size), strict=True):
            batches.append(_compute_batch_statistics(model, batch_final, batch_ids, top_count))
    tensors = [torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(LensStatistics)]

    statistics = []
    first_index = 0
    for rows in rows_by_lens:
        own_rows = slice(first_index, first_index + len(rows))
        first_index = own_rows.stop
        statistics.append(LensStatistics(*(torch.cat([tensor[:, own_rows], tensor[:, -1:]], 1) for tensor in tensors)))
    return statistics


def _compute_batch_statistics(model: Model, final: Tensor, target_ids: Tensor, top_count: int) -> LensStatistics:
    """Summarize the distributions of `final`, [token, row, d_model], whose last row is the model's output."""
    shape = final.shape[:2]  # [token, row]
    vectors = final.flatten(0, 1)
    target_ids = target_ids.repeat_interleave(shape[1])[:, None]  # [vector, 1]
    # A rank needs the target's logit before its chunk is reached. That chunk's own value can differ by rounding.
    thresholds = model.unembed_tokens(vectors, target_ids)
    target_logits = torch.zeros_like(thresholds)
    higher_counts = torch.zeros(len(vectors), dtype=torch.long, device=final.device)

    candidate_logits = []
    candidate_ids = []
    chunk_sums = []
    for chunk in split_vocabulary(model.vocabulary_size, vectors, min_chunk_size=_CPU_CHUNK_SIZE):
        logits = model.network.unembed_range(vectors, chunk)  # [vector, chunk token]
        top_logits, top_offsets = select_top_k(logits, min(top_count, logits.shape[1]))
        candidate_logits.append(top_logits)
        candidate_ids.append(top_offsets + chunk.start)

        is_in_chunk = (target_ids >= chunk.start) & (target_ids < chunk.stop)
        target_offsets = torch.where(is_in_chunk, target_ids - chunk.start, 0)
        target_logits = torch.where(is_in_chunk, logits.gather(1, target_offsets), target_logits)
        # Summing floats is several times as fast as counting booleans.
        buffer = torch.gt(logits, torch.where(is_in_chunk, target_logits, thresholds), out=torch.empty_like(logits))
        higher_counts += buffer.sum(1).long()
        chunk_sums.append(_sum_chunk(logits.unflatten(0, shape), top_logits.amax(1).view(shape), buffer))

    top_logits, top_indices = torch.cat(candidate_logits, 1).topk(top_count)
    max_logits = top_logits[:, :1]  # [vector, 1]
    log_sums, entropy, kl = _combine_chunks(chunk_sums)
    log_sums = log_sums.view(-1, 1)
    return LensStatistics(
        top_ids=torch.cat(candidate_ids, 1).gather(1, top_indices).unflatten(0, shape),
        top_log_probabilities=(top_logits - max_logits - log_sums).unflatten(0, shape),
        entropy=entropy,
        kl=kl,
        target_log_probabilities=(target_logits - max_logits - log_sums).view(shape),
        target_ranks=higher_counts.view(shape) + 1,
    )


def _sum_chunk(logits: Tensor, maximum: Tensor, buffer: Tensor) -> _ChunkSums:
    """Sum `logits`, [token, row, chunk token]. This overwrites them and `buffer`, which has as many elements."""
    shifted_logits = logits.sub_(maximum[..., None])
    exponentials = torch.exp(shifted_logits, out=buffer.view_as(shifted_logits))
    model_weighted_sum = (exponentials[:, -1:] @ shifted_logits.mT)[:, 0]
    exp_sum = exponentials.sum(-1)
    self_weighted_sum = exponentials.mul_(shifted_logits).sum(-1)
    return _ChunkSums(maximum, exp_sum, self_weighted_sum, model_weighted_sum)


def _combine_chunks(chunks: list[_ChunkSums]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logsumexp of the logits minus their maximum, the entropy and the KL divergence, each [token, row]."""
    # Each is [chunk, token, row].
    maximum, exp_sum, self_weighted_sum, model_weighted_sum = (
        torch.stack([getattr(chunk, field.name) for chunk in chunks]) for field in fields(_ChunkSums)
    )
    softmax = ChunkedSoftmax.from_chunks(maximum, exp_sum)
    model_softmax = ChunkedSoftmax.from_chunks(maximum[..., -1:], exp_sum[..., -1:])
    cross_entropy = -model_softmax.compute_mean(model_weighted_sum, softmax.offsets)
    kl = (cross_entropy - cross_entropy[:, -1:]).clamp(min=0)
    return softmax.log_sums, softmax.compute_entropy(self_weighted_sum), kl
