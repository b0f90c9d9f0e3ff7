"""Measures of the difference between two outputs: the KL divergence, and a test that ignores rounding error.

The KL divergence is accumulated over chunks of the vocabulary. Each chunk's sums are relative to its own largest
logits, and are rescaled to the overall largest at the end.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from microtome.model import ChunkedSoftmax, Model, Readout, copy_to_device, split_vocabulary

# A relative difference below this is rounding error, as between the two backends.
_CHANGE_TOLERANCE = 1e-5


def compute_kl(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(reference_logits) || softmax(logits)), [token], from two [token, vocabulary] tensors."""
    return accumulate_kl([(reference_logits, logits)])


def accumulate_kl(logit_chunks: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Return `compute_kl` of a reference's and another's logits, given as pairs of [token, vocabulary chunk]."""
    chunk_statistics = []
    for reference_logits, logits in logit_chunks:
        reference_max = reference_logits.detach().amax(1)
        other_max = logits.detach().amax(1)
        reference_shifted = reference_logits - reference_max[:, None]
        other_shifted = logits - other_max[:, None]
        differences = reference_shifted - other_shifted
        reference_weights = reference_shifted.exp_()
        sums = (reference_weights.sum(1), other_shifted.exp_().sum(1), (differences * reference_weights).sum(1))
        chunk_statistics.append(torch.stack([reference_max, other_max, *sums]))

    # Each is [chunk, token].
    reference_maxima, other_maxima, reference_sums, other_sums, difference_sums = torch.stack(chunk_statistics, 1)
    reference = ChunkedSoftmax.from_chunks(reference_maxima, reference_sums)
    other = ChunkedSoftmax.from_chunks(other_maxima, other_sums)
    return reference.compute_mean(difference_sums, reference.offsets - other.offsets)


def iterate_logit_chunks(model: Model, final: Tensor) -> Iterator[Tensor]:
    """Yield the logits of `final`, [token, d_model], as [token, vocabulary chunk]."""
    for token_ids in split_vocabulary(model.vocabulary_size, final):
        yield model.network.unembed_range(final, token_ids)


def build_kl_readout(model: Model, scored: Tensor, reference_logits: Tensor) -> Readout:
    """Build a readout of `model` at `scored`, [row, position]. The reference is [scored token, vocabulary]."""
    scored_token_indices = scored.flatten().cumsum(0).view_as(scored) - 1  # [row, position]

    def score_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        indices = copy_to_device(scored_token_indices[rows, positions], final.device)
        chunks = split_vocabulary(model.vocabulary_size, final)
        reference_chunks = (reference_logits[:, token_ids].index_select(0, indices) for token_ids in chunks)
        return accumulate_kl(zip(reference_chunks, iterate_logit_chunks(model, final), strict=True))

    return Readout(scored, score_tokens)


def has_changed(base_values: Tensor, tuned_values: Tensor) -> bool:
    """Return whether any vector on the last axis differs by more than rounding error, relative to its own norm."""
    base_values = base_values.float()
    distances = (tuned_values.float() - base_values).norm(dim=-1)
    return bool((distances > _CHANGE_TOLERANCE * base_values.norm(dim=-1)).any())
