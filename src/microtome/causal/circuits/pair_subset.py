"""Scoring edges and running circuits on many pairs, in batches that fit in memory."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from microtome.causal.metrics import Metric, build_readout
from microtome.core import distributed
from microtome.core.arrays import Array
from microtome.core.statistics import require_finite
from microtome.data.task import TaskBatch, map_over_examples, split_example_batches
from microtome.data.task_examples import Example
from microtome.model import (
    EdgeNodes,
    EdgePatcher,
    EdgeRun,
    Model,
    compute_edge_scores,
    get_free_memory,
    require_memory,
)

_FREE_MEMORY_FRACTION = 0.25
# The vectors of `d_model` that each layer keeps for a token: the two runs' recordings, projections and gradients.
_VECTORS_PER_LAYER = 16
# The gradients or the inputs of one layer's receivers exist in this many copies at once.
_RECEIVER_COPY_COUNT = 3


def compute_budget_fraction(model: Model, examples: Sequence[Example], nodes: EdgeNodes, point_count: int = 0) -> float:
    """Return the fraction of the token budget for which a batch's tensors of senders and receivers fit in memory.

    Raise `InputError` if they do not fit for one example. `point_count` is the number of points of the gradients.
    """
    task = TaskBatch(model, examples, torch.arange(len(examples)))
    # A bound edit can prevent the two sides from sharing their prefix.
    suffix_lengths = task.clean.lengths if model.bound_edits else task.changed_suffix_mask.sum(1)  # [row]
    suffix_token_counts = task.sum_rows_by_example(suffix_lengths)  # [example]
    layer_vector_count = model.n_layers * (_VECTORS_PER_LAYER + point_count)
    receiver_vector_count = _RECEIVER_COPY_COUNT * nodes.receiver_count // model.n_layers
    vector_count = nodes.sender_count + layer_vector_count + receiver_vector_count
    bytes_per_token = vector_count * model.d_model * model.dtype.itemsize

    max_token_count = int(suffix_token_counts.max())
    require_memory(
        max_token_count * bytes_per_token,
        model.device,
        f"Following the outputs of {nodes.sender_count:,} senders over the {max_token_count:,} tokens from a pair's "
        "first difference to its end",
        "Pass `pairs` that are shorter or that first differ later, or load the model with a smaller `dtype`.",
    )
    prompt_lengths = torch.tensor([len(example.clean) for example in examples])
    suffix_fraction = float((suffix_token_counts / prompt_lengths).max())
    fitting_token_count = _FREE_MEMORY_FRACTION * get_free_memory(model.device) / (bytes_per_token * suffix_fraction)
    return min(1, fitting_token_count / model.compute_token_budget(int(prompt_lengths.min()), backward=True))


def create_edge_run(task: TaskBatch, metric: Metric, nodes: EdgeNodes) -> EdgeRun:
    """Run the prefixes that the pairs of `task` share."""
    return EdgeRun(nodes, task.create_paired_run(build_readout(task, metric)), task.clean, task.corrupt)


class PairSubset:
    """The pairs at `example_indices`, such as the held-out ones, measured a batch at a time.

    The last batch's clean and corrupt runs are kept, so a subset that is one batch computes them only once.

    Parameters
    ----------
    budget_fraction
        The result of `compute_budget_fraction`.
    """

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        example_indices: Tensor,
        metric: Metric,
        nodes: EdgeNodes,
        budget_fraction: float,
    ) -> None:
        self._model = model
        self._examples = examples
        self._example_indices = example_indices
        self._metric = metric
        self._nodes = nodes
        self._budget_fraction = budget_fraction
        self._batches = split_example_batches(
            model, examples, example_indices, backward=True, budget_fraction=budget_fraction
        )
        self._last_patcher: dict[tuple[int, ...], EdgePatcher] = {}  # by example indices

    @property
    def is_one_batch(self) -> bool:
        """Whether each rank has at most one batch, so that repeated calls of `evaluate_circuits` repeat no work."""
        return len(self._batches) <= distributed.get_world_size()

    def _get_patcher(self, task: TaskBatch) -> EdgePatcher:
        key = tuple(task.example_indices.tolist())
        if key not in self._last_patcher:
            self._last_patcher.clear()
            self._last_patcher[key] = EdgePatcher(create_edge_run(task, self._metric, self._nodes))
        return self._last_patcher[key]

    def score_edges(self, fractions: Sequence[float]) -> Tensor:
        """Return each edge's mean score over the pairs, [edge]. See `compute_edge_scores` for `fractions`."""
        scores = torch.zeros(self._nodes.edge_count)
        for batch_indices in distributed.iterate_local_shard(self._batches, "Scoring edges"):
            task = TaskBatch(self._model, self._examples, batch_indices)
            scores += compute_edge_scores(self._get_patcher(task).edge_run, fractions)
        distributed.all_reduce_sum(scores)
        require_finite(scores.numpy(), "the edge scores, which are gradients of the metric,")
        return scores.div_(len(self._example_indices))

    def evaluate_circuits(self, circuits: Sequence[Tensor], progress_label: str) -> list[Array]:
        """Return the metric on the clean run, [pair]; on the corrupt run, [pair]; and by circuit, [pair, circuit]."""
        return map_over_examples(
            self._model,
            self._examples,
            partial(self._evaluate_batch, circuits),
            progress_label,
            example_indices=self._example_indices,
            backward=True,  # for the batches of `score_edges`
            budget_fraction=self._budget_fraction,
        )

    def _evaluate_batch(self, circuits: Sequence[Tensor], task: TaskBatch) -> list[Tensor]:
        patcher = self._get_patcher(task)
        circuit_values = torch.stack([patcher.run_circuit(edges) for edges in circuits], 1)  # [row, circuit]
        return [patcher.edge_run.clean_output.values, patcher.edge_run.corrupt_output.values, circuit_values]
