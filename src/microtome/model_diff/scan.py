"""One pass of both models over a text, which keeps each token's KL divergence and sums of activation differences.

Activations and logits exist for one batch at a time. What grows with the text is one id and one float per token.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from microtome.causal.model_differences import accumulate_kl, iterate_logit_chunks
from microtome.core import distributed
from microtome.core.arrays import Array
from microtome.core.statistics import require_finite
from microtome.data.windows import TextWindows
from microtome.model import Model, Site, Tokens, Trace, select_by_mask
from microtome.model_diff.activations import ActivationSums


@dataclass(frozen=True, eq=False)
class ModelPair:
    """Two models that `require_comparable_models` has accepted."""

    base: Model
    tuned: Model

    def split_batches(self, lengths: Tensor, *, across_ranks: bool = False) -> list[Tensor]:
        """Group rows of `lengths` tokens into batches for which both models' activations fit in memory."""
        return self.base.split_batches(lengths, budget_fraction=0.5, across_ranks=across_ranks)

    def run_both(self, tokens: Tokens, sites: list[Site]) -> tuple[Trace, Trace]:
        """Return the base and the tuned model's traces, with `sites` recorded."""
        return self.base.run(tokens, sites), self.tuned.run(tokens, sites)

    def iterate_finals(self, traces: tuple[Trace, Trace], mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the base and the tuned `final`, [token, d_model], for batches of `mask` whose logits fit in memory."""
        batch_size = self.base.compute_logit_batch_size()
        if self.base.device.type != "cpu":  # both models' logits then exist whole, and not in vocabulary chunks
            batch_size = max(1, batch_size // 2)
        base_batches, tuned_batches = (select_by_mask(trace.final, mask).split(batch_size) for trace in traces)
        return zip(base_batches, tuned_batches, strict=True)

    def compute_kl(self, base_final: Tensor, tuned_final: Tensor) -> Tensor:
        """Return KL(tuned || base), [token], from each model's `final`, [token, d_model]."""
        tuned_chunks = iterate_logit_chunks(self.tuned, tuned_final)
        base_chunks = iterate_logit_chunks(self.base, base_final)
        return accumulate_kl(zip(tuned_chunks, base_chunks, strict=True))


def scan_text(models: ModelPair, windows: TextWindows, sums: ActivationSums) -> Array:
    """Return KL(tuned || base) after each token of `windows`, [token], and add their activations to `sums`."""
    token_kl = np.zeros(len(windows.token_ids), dtype=np.float32)
    batches = models.split_batches(windows.row_lengths, across_ranks=True)
    for batch in distributed.iterate_local_shard(batches, "Comparing predictions"):
        window_indices = batch.numpy()
        tokens, scored_mask = windows.build_batch(window_indices)
        traces = models.run_both(tokens, sums.sites)
        sums.add_tokens(traces, scored_mask & tokens.content_token_mask)
        kl_chunks = [models.compute_kl(*finals) for finals in models.iterate_finals(traces, scored_mask)]
        token_kl[windows.list_scored_indices(window_indices)] = torch.cat(kl_chunks).cpu().numpy()
        del traces  # before the next batch allocates its own
    distributed.all_reduce_sum(torch.from_numpy(token_kl))
    sums.sum_across_ranks()
    require_finite(token_kl, "the KL divergence between the models")
    return token_kl.clip(min=0)  # rounding can make a zero negative
