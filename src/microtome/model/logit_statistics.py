"""The log probabilities of selected tokens, without holding the logits of the whole vocabulary.

1. Unembed one chunk of the vocabulary at a time (see `vocabulary_chunks.py`).
2. Keep each chunk's maximum, its sum of exponentials relative to that maximum, and the logits of any targets in it.
3. Rescale the sums to the overall maximum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.model.devices import copy_to_device
from microtome.model.vocabulary_chunks import ChunkedSoftmax, split_vocabulary
lazy from microtome.model.model import Model

_MIN_MAXIMUM = -1e30
_MIN_SHIFTED_LOGIT = -80  # keeps each term of the entropy finite, and not subnormal


@dataclass(frozen=True)
class LogitStatistics:
    """What the softmax of each vector's logits assigns to its targets."""

    target_logits: Tensor  # [vector, target]
    softmax: ChunkedSoftmax
    entropies: Tensor | None  # [vector], if requested

    @property
    def log_probabilities(self) -> Tensor:
        """[vector, target]. Subtracting the maximum first keeps values near 0 accurate."""
        return self.target_logits - self.softmax.max_logits[:, None] - self.softmax.log_sums[:, None]

    @property
    def log_normalizers(self) -> Tensor:
        """[vector]: the logsumexp of the logits."""
        return self.softmax.max_logits + self.softmax.log_sums

    @property
    def is_top(self) -> Tensor:
        """[vector, target]: whether no token has a higher logit."""
        return self.target_logits == self.softmax.max_logits[:, None]


def compute_logit_statistics(
    model: Model, final: Tensor, target_ids: Tensor | None = None, *, with_entropy: bool = False
) -> LogitStatistics:
    """Unembed the final norm's output, [vector, d_model], and score any `target_ids`, [vector, target]."""
    if target_ids is None:
        target_ids = torch.zeros(len(final), 0, dtype=torch.long)
    target_ids = copy_to_device(target_ids, final.device)

    target_logits = final.new_zeros(target_ids.shape)
    maxima = []
    exp_sums = []
    weighted_logit_sums = []
    for chunk in split_vocabulary(model.vocabulary_size, final):
        logits = model.network.unembed_range(final, chunk)  # [vector, token]
        # A target in a later chunk gets a placeholder, which that chunk overwrites.
        offsets = (target_ids - chunk.start).clamp(0, logits.shape[1] - 1)
        target_logits = torch.where(target_ids >= chunk.start, logits.gather(1, offsets), target_logits)
        # The lower bound avoids NaN in a chunk whose logits a bias sets to minus infinity.
        maxima.append(logits.detach().amax(1).clamp(min=_MIN_MAXIMUM))
        shifted_logits = logits - maxima[-1][:, None]
        if with_entropy:
            shifted_logits = shifted_logits.clamp(min=_MIN_SHIFTED_LOGIT)
            exponentials = shifted_logits.exp()
            weighted_logit_sums.append(torch.linalg.vecdot(exponentials, shifted_logits))
        else:
            exponentials = shifted_logits.exp_()
        exp_sums.append(exponentials.sum(1))

    softmax = ChunkedSoftmax.from_chunks(torch.stack(maxima), torch.stack(exp_sums))
    entropies = softmax.compute_entropy(torch.stack(weighted_logit_sums)) if with_entropy else None
    return LogitStatistics(target_logits, softmax, entropies)
