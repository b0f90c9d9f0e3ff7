"""`microtome.circuit`: circuit discovery by edge attribution patching with integrated gradients (EAP-IG).

1. Split the pairs into a fitting half and a held-out half.
2. On the fitting half, score every edge of the computational graph. Plain edge attribution patching (EAP) takes one
   gradient, at the corrupt prompt, where EAP-IG averages gradients between the two prompts.
3. For a series of sizes, form a candidate circuit from the strongest edges.
4. On the fitting half, find the smallest candidate that reaches the target faithfulness:
   `(circuit - corrupt) / (clean - corrupt)`, where every edge outside the circuit carries its corrupt value.
5. On the held-out half, measure the faithfulness of the candidates, and of random circuits of the same sizes.

Hanna et al. 2024, "Have Faith in Faithfulness: Going Beyond Circuit Overlap When Finding Model Mechanisms".
"""

from itertools import batched
from random import Random

import torch
from torch import Tensor

from microtome.causal.baseline_measurement import measure_baseline
from microtome.causal.circuits.computational_graph import ComputationalGraph, rank_edges
from microtome.causal.circuits.evaluation import METRIC_DESCRIPTION, evaluate_with_controls
from microtome.causal.circuits.pair_subset import PairSubset, compute_budget_fraction
from microtome.causal.circuits.result import SCORING_METHODS, CircuitResult
from microtome.causal.metrics import Metric, resolve_metric
from microtome.core.errors import InputError, require_at_least, require_one_of, validate_seed
from microtome.core.registry import require_analysis
from microtome.core.statistics import estimate_ratio
from microtome.data.alignment import describe_alignment
from microtome.data.clusters import cluster_examples, split_clusters
from microtome.data.tables import Table
from microtome.data.task_columns import ColumnMap
from microtome.data.task_examples import read_examples
from microtome.model import Model, compute_midpoints, isolate_torch_state, require_memory

_STANDARD_SIZES = (10, 20, 50, 100, 200, 300, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000)
# The largest circuit that the search tries, if the graph has more edges. A result lists each of its edges by name.
_MAX_SEARCHED_SIZE = 100_000
_LARGER_SIZES_ON_CURVE = 2
# A set of several batches repeats its clean and corrupt runs for each group of this many candidates.
_CANDIDATE_GROUP_SIZE = 6
# Host memory: the scores with the copies that ranking makes, and an `Edge` with its forms while a result is saved.
_BYTES_PER_SCORED_EDGE = 16
_BYTES_PER_NAMED_EDGE = 2000


@isolate_torch_state()
def circuit(
    model: Model,
    pairs: Table = "ioi",
    *,
    faithfulness: float = 0.8,
    edges: int | None = None,
    metric: Metric | None = None,
    method: str = "integrated",
    points: int = 5,
    column_map: ColumnMap | None = None,
    chat: bool = False,
    verbatim: bool = False,
    seed: int = 0,
) -> CircuitResult:
    """Find a small circuit of heads and MLPs that accounts for the gap between clean and corrupt prompts.

    Half of the pairs score the edges and select the size. The other half measure the result. In a mixture of
    experts, each layer's router and experts are one MLP node, whose routing follows its patched input.

    Parameters
    ----------
    model
        The model to run.
    pairs
        A file or a list of dicts, with the columns `clean`, `corrupt`, `answer` and optionally `wrong`; or the name of
        a built-in task: "ioi", "induction" or "greater-than".
    faithfulness
        The fraction of the gap that the circuit should keep, above 0 and at most 1. The search ends at 100,000 edges.
    edges
        Keep this many of the strongest edges, regardless of their faithfulness. Those that lie on no path from the
        embedding to the logits are then dropped.
    metric
        "logit_diff", "prob_diff", "log_prob" or "kl"; or a function that maps logits, [n, vocabulary], and example
        indices, [n], to scores, [n]. By default "logit_diff"; "prob_diff" for sets of answers; or "log_prob" if there
        are no wrong answers.
    method
        How edges are scored: by "integrated" gradients, or by "attribution" patching, which takes one gradient at the
        corrupt prompt. That is faster, and usually needs more edges for the same faithfulness.
    points
        The number of interpolation points for integrated gradients.
    column_map
        The column of each role, such as `{"clean": "sentence", "answer": "label"}` or "clean=sentence,answer=label".
        By default, columns are recognized by name.
    chat
        Send each prompt as a user's message, in the model's chat template.
    verbatim
        Take prompts and answers exactly as typed.
    seed
        The seed of a built-in task's prompts, of the split and of the random circuits.

    Returns
    -------
    CircuitResult
        The circuit's edges, and its faithfulness on the held-out pairs.

    Raises
    ------
    InputError
        If `pairs` cannot be read or has fewer than two different pairs, an option is out of range, the model lacks a
        sender's or a receiver's site, the edges or one pair do not fit in memory, or the metric is not finite.

    Examples
    --------
    >>> pairs = [
    ...     {"clean": "one two three", "corrupt": "one two five", "answer": " four", "wrong": " six"},
    ...     {"clean": "five six seven", "corrupt": "five six two", "answer": " eight", "wrong": " three"},
    ... ]
    >>> result = microtome.circuit(model, pairs, edges=20, points=2)
    >>> held_out_faithfulness = result.faithfulness.value
    """
    require_analysis(model, "circuit")
    validate_seed(seed)
    require_one_of("method", method, SCORING_METHODS)
    require_at_least("points", points, 1)
    if edges is not None:
        require_at_least("edges", edges, 1)
    if not 0 < faithfulness <= 1:
        raise InputError(f"`faithfulness` must be above 0 and at most 1, not {faithfulness}.")
    examples = read_examples(model, pairs, paired=True, column_map=column_map, chat=chat, verbatim=verbatim, seed=seed)
    metric = resolve_metric(metric, examples)
    clusters = cluster_examples(examples)
    if clusters.max() == 0:
        raise InputError("A circuit needs at least two different `pairs`, so that one can be held out. Pass dozens.")
    random = Random(seed)
    fitting_indices, held_out_indices = map(torch.tensor, split_clusters(clusters, random))
    graph = ComputationalGraph(model)
    requested_size = None if edges is None else min(edges, graph.edge_count)
    sizes = _list_candidate_sizes(graph.edge_count, requested_size)
    _require_edge_memory(graph.edge_count, sizes[-1])
    fractions = list_gradient_points(method, points)
    budget_fraction = compute_budget_fraction(model, examples, graph, len(fractions))

    fitting_pairs = PairSubset(model, examples, fitting_indices, metric, graph, budget_fraction)
    scores = fitting_pairs.score_edges(fractions)
    ranked_edges = rank_edges(scores, sizes[-1])
    candidates = [graph.prune_edges(ranked_edges[:size]) for size in sizes]
    if requested_size is None:
        selected_index = _find_smallest_faithful_candidate(fitting_pairs, sizes, candidates, faithfulness)
    else:
        selected_index = sizes.index(requested_size)
    del fitting_pairs  # frees its cached runs

    # The curve continues past the selected size, but includes the last candidate only if that is the selected one.
    larger_candidates = candidates[selected_index + 1 : -1][:_LARGER_SIZES_ON_CURVE]
    curve_circuits = [*candidates[: selected_index + 1], *larger_candidates]
    held_out_clusters = clusters[held_out_indices.numpy()]
    held_out_pairs = PairSubset(model, examples, held_out_indices, metric, graph, budget_fraction)
    evaluation = evaluate_with_controls(
        graph, held_out_pairs, held_out_clusters, curve_circuits, selected_index, random
    )
    return CircuitResult(
        provenance=model.create_provenance(seed),
        behaviour=measure_baseline(
            model,
            examples,
            metric,
            evaluation.clean_values,
            evaluation.corrupt_values,
            held_out_indices,
            alignment=describe_alignment(model, examples),
        ),
        edges=graph.describe_edges(candidates[selected_index], scores),
        curve=evaluation.curve,
        chosen=selected_index,
        possible_edges=graph.edge_count,
        fitted_pairs=len(fitting_indices),
        target_faithfulness=faithfulness,
        gain_over_random=evaluation.gain_over_random,
        method=method,
    )


def list_gradient_points(method: str, point_count: int) -> list[float]:
    """Return the points at which `method` takes gradients, from the corrupt embedding at 0 to the clean one at 1."""
    return list(compute_midpoints(point_count)) if method == "integrated" else [0]


def _list_candidate_sizes(total_edge_count: int, requested_size: int | None) -> list[int]:
    """Return increasing edge counts: the standard ones below a fifth of the total, `requested_size`, and the limit."""
    sizes = {size for size in _STANDARD_SIZES if size < total_edge_count / 5}
    if requested_size is not None:
        sizes.add(requested_size)
    return sorted({*sizes, min(total_edge_count, _MAX_SEARCHED_SIZE)})


def _require_edge_memory(total_edge_count: int, max_circuit_size: int) -> None:
    require_memory(
        total_edge_count * _BYTES_PER_SCORED_EDGE + max_circuit_size * _BYTES_PER_NAMED_EDGE,
        torch.device("cpu"),
        f"Scoring {total_edge_count:,} edges, for a circuit of up to {max_circuit_size:,},",
        "Pass fewer `edges`, or use `patch` to measure heads instead of edges.",
    )


def _find_smallest_faithful_candidate(
    pairs: PairSubset, sizes: list[int], candidates: list[Tensor], target_faithfulness: float
) -> int:
    """Return the index of the first candidate that reaches the target, or else the last, which needs no test."""
    group_size = 1 if pairs.is_one_batch else _CANDIDATE_GROUP_SIZE
    for indices in batched(range(len(candidates) - 1), group_size, strict=False):
        group = [candidates[index] for index in indices]
        clean, corrupt, circuit_values = pairs.evaluate_circuits(group, f"Trying up to {sizes[indices[-1]]:,} edges")
        for index, values in zip(indices, circuit_values.T, strict=True):
            faithfulness = estimate_ratio(values - corrupt, clean - corrupt, source=METRIC_DESCRIPTION)
            if faithfulness.value >= target_faithfulness:
                return index
    return len(candidates) - 1
