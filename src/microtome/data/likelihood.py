"""The log probabilities of many continuations, in batches."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from microtome.core import distributed
from microtome.model import Model, compute_logit_statistics

type Continuation = tuple[Sequence[int], Sequence[int]]  # the ids of a prompt, and of the tokens after it


@torch.no_grad()
def compute_log_likelihoods(model: Model, continuations: Sequence[Continuation]) -> list[float]:
    """Return the summed log probability of each continuation. Those with the same model input share a row."""
    if not continuations:
        return []
    indices_by_input: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (prompt_ids, token_ids) in enumerate(continuations):
        indices_by_input[(*prompt_ids, *token_ids[:-1])].append(index)
    inputs = list(indices_by_input)

    def score_batch(input_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return two [term] tensors: the index of each scored token's continuation, and its log probability."""
        batch = [inputs[index] for index in input_indices.tolist()]
        sequence_length = max(map(len, batch))
        terms = []
        for row, input_ids in enumerate(batch):
            for continuation_index in indices_by_input[input_ids]:
                prompt_ids, token_ids = continuations[continuation_index]
                for position, token_id in enumerate(token_ids, start=len(prompt_ids) - 1):
                    flat_position = row * sequence_length + position
                    terms.append((continuation_index, flat_position, token_id))
        continuation_indices, flat_positions, target_ids = torch.tensor(terms).T
        final = model.run(model.tokenize(batch).mark_auxiliary()).final.flatten(0, 1)  # [row * position, d_model]
        return continuation_indices, _gather_log_probabilities(model, final, flat_positions, target_ids)

    input_lengths = torch.tensor([len(input_ids) for input_ids in inputs])
    batches = model.split_batches(input_lengths, across_ranks=True)
    batch_scores = distributed.map_across_ranks(score_batch, batches, "Scoring answers")
    totals = torch.zeros(len(continuations), dtype=torch.float64)
    for continuation_indices, log_probabilities in batch_scores:
        totals.index_add_(0, continuation_indices, log_probabilities)
    return totals.tolist()


def _gather_log_probabilities(model: Model, final: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Return, for each term, the log probability of `token_ids[term]` at `final[positions[term]]`.

    Each distinct position is unembedded once, in chunks that bound the memory of the logits.
    """
    unique_positions, vector_indices, target_counts = positions.unique(return_inverse=True, return_counts=True)
    term_order = vector_indices.argsort(stable=True)
    is_target = torch.arange(int(target_counts.max())) < target_counts[:, None]  # [vector, target]
    target_ids = torch.zeros(is_target.shape, dtype=torch.long).masked_scatter_(is_target, token_ids[term_order])
    chunk_size = model.compute_logit_batch_size()
    chunks = zip(unique_positions.split(chunk_size), target_ids.split(chunk_size), strict=True)
    log_probabilities = torch.cat(
        [compute_logit_statistics(model, final[indices], ids).log_probabilities.cpu() for indices, ids in chunks]
    )
    return log_probabilities[is_target][term_order.argsort()].double()
