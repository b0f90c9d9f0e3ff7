"""Dividing the vocabulary into chunks, so that the logits of a batch never exist all at once.

On a CPU a chunk's logits fit in the cache, where a fresh buffer for all of them would cost almost as much in page
faults as the matrix multiplication does. An accelerator gets one chunk, which needs the fewest kernel launches.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

_CPU_CHUNK_ELEMENTS = 1 << 19
_MIN_CHUNK_SIZE = 1024


def split_vocabulary(
    vocabulary_size: int, vectors: Tensor, *, min_vector_count: int = 1, min_chunk_size: int = 1
) -> list[slice]:
    """Return the consecutive ranges of token ids in which to unembed `vectors`, [vector, d_model].

    The chunks are sized for at least `min_vector_count` vectors, which bounds a caller's copy of a chunk's weights.
    A caller with much work for each chunk can raise `min_chunk_size`.
    """
    chunk_size = vocabulary_size
    if vectors.is_cpu:
        chunk_size = max(_CPU_CHUNK_ELEMENTS // max(len(vectors), min_vector_count), _MIN_CHUNK_SIZE, min_chunk_size)
    return [slice(start, start + chunk_size) for start in range(0, vocabulary_size, chunk_size)]


@dataclass(frozen=True)
class ChunkedSoftmax:
    """A softmax over the vocabulary, assembled from chunks. A shifted logit is a logit minus its chunk's maximum."""

    exp_sums: Tensor  # [chunk, ...]: the sum of exp(shifted logit)
    max_logits: Tensor  # [...]
    log_sums: Tensor  # [...]: the logsumexp of the logits minus `max_logits`
    offsets: Tensor  # [chunk, ...]: a token's log probability is its shifted logit plus its chunk's offset

    @classmethod
    def from_chunks(cls, maxima: Tensor, exp_sums: Tensor) -> Self:
        """Combine each chunk's maximum logit and its sum of exp(shifted logit), both [chunk, ...]."""
        max_logits = maxima.amax(0)
        relative_maxima = maxima - max_logits
        log_sums = (relative_maxima.exp() * exp_sums).sum(0).log()
        return cls(exp_sums, max_logits, log_sums, relative_maxima - log_sums)

    def compute_mean(self, weighted_sums: Tensor, chunk_constants: Tensor) -> Tensor:
        """Return the expectation, [...], of a value for each token plus a constant for its chunk.

        Both arguments are [chunk, ...]. `weighted_sums` has each chunk's sum of exp(shifted logit) * value.
        """
        return (self.offsets.exp() * (weighted_sums + self.exp_sums * chunk_constants)).sum(0)

    def compute_entropy(self, weighted_logit_sums: Tensor) -> Tensor:
        """Return the entropy, [...], from each chunk's sum of exp(x) * x over its shifted logits x, [chunk, ...]."""
        return -self.compute_mean(weighted_logit_sums, self.offsets)
