"""Measuring an existing circuit on other pairs, or in another model with the same layers and heads."""

from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from microtome.causal.baseline import METRIC_NAMES
from microtome.causal.baseline_measurement import measure_baseline
from microtome.causal.circuits.computational_graph import ComputationalGraph
from microtome.causal.circuits.evaluation import evaluate_with_controls
from microtome.causal.circuits.pair_subset import PairSubset, compute_budget_fraction
from microtome.causal.circuits.result import CircuitResult
from microtome.causal.metrics import Metric, resolve_metric
from microtome.core.errors import InputError, validate_seed
from microtome.core.registry import require_analysis
from microtome.data.alignment import describe_alignment
from microtome.data.clusters import cluster_examples
from microtome.data.tables import Table
from microtome.data.task_columns import ColumnMap
from microtome.data.task_examples import read_examples
from microtome.model import Model, isolate_torch_state


def resolve_circuit(circuit: CircuitResult, model: Model) -> tuple[ComputationalGraph, Tensor]:
    """Return the graph of `model` and the indices of the edges of `circuit` in it, if they fit."""
    require_analysis(model, "circuit")
    graph = ComputationalGraph(model)
    if graph.edge_count != circuit.possible_edges:
        raise InputError(
            f"The circuit was found in {circuit.provenance.model}, which has {circuit.possible_edges:,} edges, but "
            f"`model` has {graph.edge_count:,}. Pass a model with the same layers and heads."
        )
    known_names = {*graph.sender_names, "logits"}
    for name in circuit.excluded_nodes:
        if name not in known_names:
            raise InputError(f"{name!r} was passed to `exclude_nodes`, but {model.name} has no such node. Remove it.")
    return graph, graph.index_edges(circuit.edges)


@isolate_torch_state()
def evaluate_circuit(
    circuit: CircuitResult,
    model: Model,
    pairs: Table,
    *,
    metric: Metric | None,
    column_map: ColumnMap | None,
    chat: bool,
    verbatim: bool,
    seed: int,
) -> CircuitResult:
    """Implement `CircuitResult.evaluate_faithfulness`."""
    validate_seed(seed)
    graph, edges = resolve_circuit(circuit, model)
    if metric is None:
        metric = circuit.behaviour.metric
        if metric not in METRIC_NAMES:
            raise InputError(f"The circuit was measured with the function `{metric}`. Pass it again as `metric`.")
    examples = read_examples(model, pairs, paired=True, column_map=column_map, chat=chat, verbatim=verbatim, seed=seed)
    metric = resolve_metric(metric, examples)
    budget_fraction = compute_budget_fraction(model, examples, graph)
    all_pairs = PairSubset(model, examples, torch.arange(len(examples)), metric, graph, budget_fraction)
    evaluation = evaluate_with_controls(
        graph, all_pairs, cluster_examples(examples), [edges], selected_index=0, random=Random(seed)
    )

    return replace(
        circuit,
        provenance=model.create_provenance(seed),
        behaviour=measure_baseline(
            model,
            examples,
            metric,
            evaluation.clean_values,
            evaluation.corrupt_values,
            alignment=describe_alignment(model, examples),
        ),
        curve=evaluation.curve,
        chosen=0,
        gain_over_random=evaluation.gain_over_random,
        source_model=circuit.source_model or circuit.provenance.model,
    )
