"""`circuit`: its edge scores, its selection of a size, and its checks."""

from dataclasses import replace
from itertools import product

import numpy as np
import tiny
import torch
from causal_reference import list_reference_pairs, patch_with_hooks, sample_random_pairs
from hooks import assert_close
from sample_inputs import PAIRS

import microtome
from microtome.causal.circuits.computational_graph import ComputationalGraph
from microtome.causal.circuits.pair_subset import create_edge_run
from microtome.core.statistics import Estimate
from microtome.data.task import TaskBatch
from microtome.data.task_examples import read_examples
from microtome.model import EdgePatcher, Site


def test_complete_graph_is_faithful_and_embedding_scores_sum_to_gap(wiring):
    model = tiny.get_model(wiring)
    result = microtome.circuit(model, PAIRS, edges=10**6, points=60)
    assert len(result.edges) == result.possible_edges
    assert_close(result.faithfulness.value, 1, 1e-3)
    held_out_prompts = [prompt.clean for prompt in result.behaviour.prompts]
    fitting_gaps = [
        pair.measure_metric(pair.clean) - pair.measure_metric(pair.corrupt)
        for pair in list_reference_pairs(wiring)
        if model.tokenizer.format_tokens(pair.clean) not in held_out_prompts
    ]
    assert_close(sum(edge.score for edge in result.edges if edge.sender == "embedding"), np.mean(fitting_gaps), 1e-2)


def test_removing_edges_of_one_mlp_equals_patching_it(wiring):
    model = tiny.get_model(wiring)
    task = TaskBatch(model, read_examples(model, PAIRS, paired=True), torch.arange(3))
    graph = ComputationalGraph(model)
    edges = torch.arange(graph.edge_count)
    _, senders = graph.decode_edges(edges)
    edge_run = create_edge_run(task, "logit_diff", graph)
    values = EdgePatcher(edge_run).run_circuit(edges[senders != graph.sender_slices[Site("mlp_out", 1)].start])
    expected = patch_with_hooks(wiring, "mlp_out.1", slice(None), denoise=False)
    assert_close(values - edge_run.clean_output.values, expected)


def test_smallest_size_that_reaches_target_is_selected():
    # Two tokens share an embedding, so the held-out pair and the fitting pair give identical measurements.
    reference_model = tiny.build_reference_model("gpt2")
    embedding = reference_model.transformer.wte.weight
    embedding[tiny.get_model("gpt2").token("eight")] = embedding[tiny.get_model("gpt2").token("three")]
    model = microtome.load(reference_model, tiny.get_tokenizer(), device="cpu")
    pairs = [{**PAIRS[0], "clean": f"one {word} two", "corrupt": f"one {word} six"} for word in ("three", "eight")]
    circuits = [microtome.circuit(model, pairs, edges=size) for size in (10, 20, 50, 10**6)]
    selected_sizes = set()
    for nearby_circuit, offset in product(circuits, (-0.01, 0.01)):
        target = nearby_circuit.faithfulness.value + offset
        if not 0 < target < 1:
            continue
        expected = next(circuit for circuit in circuits if circuit.faithfulness.value >= target)
        result = microtome.circuit(model, pairs, faithfulness=target)
        assert result.edges == expected.edges
        assert "below the target" not in repr(result)
        selected_sizes.add(len(result.edges))
    assert len(selected_sizes) >= 2


def test_failed_check_is_first_summary_line():
    result = microtome.circuit(tiny.get_model("gpt2"), sample_random_pairs(8, 0), edges=20)

    def get_first_line(faithfulness, gain=(1, 0.5, 1.5)):
        curve = [replace(point, faithfulness=Estimate(*faithfulness)) for point in result.curve]
        return replace(result, curve=curve, gain_over_random=Estimate(*gain)).summary()[0]

    missed_target = "keeps 62.0% of the gap between clean and corrupt, below the target of 80%"
    assert missed_target in get_first_line((0.62, 0.5, 0.7))
    assert get_first_line((-4.53, None, None)).startswith("The check failed")
    assert get_first_line((0.9, None, None)).startswith("The check is inconclusive")
    assert "more than random circuits" in get_first_line((0.9, 0.8, 1), gain=(0.1, -0.2, 0.4))
    assert not get_first_line((0.9, 0.8, 1)).startswith("The check")


def test_faithfulness_is_undefined_for_zero_gap(tmp_path):
    identical_pairs = [{**pair, "corrupt": pair["clean"]} for pair in PAIRS]
    microtome.circuit(tiny.get_model("gpt2"), identical_pairs).save(tmp_path)
    result = microtome.load_result(tmp_path)
    assert np.isnan(result.faithfulness.value)
    assert "faithfulness is undefined" in result.summary()[0]


def test_circuits_for_random_answers_fail_their_checks():
    results = [microtome.circuit(tiny.get_model("gpt2"), sample_random_pairs(12, seed), points=1) for seed in range(6)]
    assert sum(not result.summary()[0].startswith("The check") for result in results) <= 1
