"""Queries on a graph, fresh or loaded, against a new trace and against plain hooks."""

from dataclasses import replace
from functools import cache
from unittest import mock

import hooks
import numpy as np
import pytest
import tiny
import torch
import transformers
from hooks import assert_close
from sample_inputs import VERSION_1_FIXTURES

import microtome
from microtome import Edit, InputError, Intervention

PROMPT = "one two three four five six seven"
BASELINE = PROMPT.replace("three", "May")
DONOR = PROMPT.replace("three", "ten")
OPTIONS = {"baseline_prompt": BASELINE, "target": 300, "versus": 301, "max_nodes": 40}


@cache
def build_graph(family="gpt2", prompt=PROMPT, check=False):
    return microtome.graph(tiny.get_model(family), prompt, check=check, **OPTIONS)


def disable_tracing():
    return mock.patch("microtome.graphs.edges.compute_edge_rows", side_effect=AssertionError("traced again"))


def list_node_ids(result):
    return [node.id for node in result.nodes]


def assert_same_graph(actual, expected):
    assert list_node_ids(actual) == list_node_ids(expected)
    assert np.array_equal(actual.links, expected.links)
    assert_close(actual.weights, expected.weights, 1e-6)
    assert list(actual.groups.values()) == list(expected.groups.values())


def record_neurons(family, prompt):
    token_ids = tiny.get_model(family).tokenizer.encode_prompt(prompt)
    sites = [f"neurons.{layer}" for layer in range(3)]
    return hooks.run_with_hooks(tiny.get_reference_model(family), token_ids, record=sites)[1]


def run_with_assigned_neurons(family, node_ids, get_value):
    """Return the last logits of `PROMPT` under plain hooks that set each node to `get_value(site, position, index)`."""
    changes = {}
    coordinates = [tuple(map(int, node_id.split("_"))) for node_id in set(node_ids)]
    for layer in {layer for layer, _, _ in coordinates}:
        site = f"neurons.{layer}"
        indices, positions = torch.tensor([node[1:] for node in coordinates if node[0] == layer]).T
        changes[site] = hooks.build_assignment((positions, indices), get_value(site, positions, indices))
    token_ids = tiny.get_model(family).tokenizer.encode_prompt(PROMPT)
    return hooks.run_with_hooks(tiny.get_reference_model(family), token_ids, changes)[0][-1]


def assert_outcome(result, family, expected_logits):
    change = expected_logits - run_with_assigned_neurons(family, [], None)
    assert_close(result.intervention.change, change[300] - change[301])
    assert abs(result.intervention.change) > 1e-3


def test_loaded_graph_prunes_like_a_new_trace(tmp_path):
    model = tiny.get_model("gpt2")
    expected = microtome.graph(model, PROMPT, node_threshold=0.6, edge_threshold=0.8, check=False, **OPTIONS)
    build_graph().save(tmp_path)
    with disable_tracing():
        smaller = microtome.load_result(tmp_path).prune_nodes(node_threshold=0.6, edge_threshold=0.8)
        restored = smaller.prune_nodes(model, node_threshold=1, edge_threshold=0.98, check=False)
    assert len(smaller.nodes) < len(restored.nodes)
    assert_same_graph(smaller, expected)
    assert_same_graph(restored, build_graph())
    assert "has not been tested" in smaller.to_html()
    with pytest.raises(InputError, match="Pass `model`"):
        smaller.prune_nodes(node_threshold=1)


def test_stages_in_sequence_equal_graph():
    model = tiny.get_model("gpt2")
    traced = microtome.trace_graph(model, PROMPT, **OPTIONS)
    with disable_tracing():
        result = traced.name_nodes(model).regroup_nodes(model, check=False).run_checks(model)
    assert_same_graph(result, build_graph(check=True))
    assert result.summary() == build_graph(check=True).summary()


def test_unchecked_graph_runs_no_intervention_and_scores_no_name():
    with (
        mock.patch("microtome.graphs.interventions._build_row_edits", side_effect=AssertionError),
        mock.patch("microtome.graphs.node_metadata.NodeNamer", side_effect=AssertionError),
    ):
        result = microtome.graph(tiny.get_model("gpt2"), PROMPT, check=False, **OPTIONS)
    assert not result.ablations
    assert not result.faithfulness
    assert not result.summary_graph.path


def test_regrouping_keeps_only_the_checks_that_still_apply():
    result = build_graph(check=True)
    members = [*next(iter(result.groups.values())), "1_4_5"]
    regrouped = result.regroup_nodes(groups={"mine": ["g1", "1_4_5"]})
    assert regrouped.groups == {"mine": list(dict.fromkeys(members))}
    assert regrouped.faithfulness == result.faithfulness
    assert {ablation.kind for ablation in regrouped.ablations} == {"top", "random"}
    pruned = regrouped.prune_nodes(node_threshold=0.5)
    assert pruned.groups == regrouped.groups
    assert not pruned.faithfulness
    assert list(regrouped.regroup_nodes().groups.values()) == list(result.groups.values())


def test_suppression_swap_and_edits_equal_plain_hooks(wiring):
    model = tiny.get_model(wiring)
    node_ids = [node.id for node in build_graph(wiring).feature_nodes]
    assert len({node_id[0] for node_id in node_ids}) > 1  # clamps differ from shifts only across layers
    result = build_graph(wiring).regroup_nodes(groups={"all": node_ids})
    own, baseline, donor = (record_neurons(wiring, prompt) for prompt in (PROMPT, BASELINE, DONOR))

    def run_with_mixture(other, weight):
        return run_with_assigned_neurons(
            wiring, node_ids, lambda site, *cell: own[site][cell].lerp(other[site][cell], weight)
        )

    # A node that is named twice is suppressed once.
    assert_outcome(result.suppress_nodes(model, ["all", node_ids[0]]), wiring, run_with_mixture(baseline, 1.0))
    assert_outcome(result.swap_nodes(model, "all"), wiring, run_with_mixture(baseline, 1.0))
    assert_outcome(result.swap_nodes(model, "all", donor=DONOR, strength=2), wiring, run_with_mixture(donor, 2.0))
    for options, expected in (
        ({}, run_with_mixture(baseline, 1.0)),
        ({"scale": 3}, run_with_mixture(baseline, -2.0)),
        ({"clamp": 1.5}, run_with_assigned_neurons(wiring, node_ids, lambda *_: 1.5)),
    ):
        edits = result.build_edits(model, "all", **options)
        assert_close(model.run([PROMPT, PROMPT], edits=edits).next_logits, expected.expand(2, -1))


def test_swap_with_a_longer_graph_moves_both_supernodes():
    model = tiny.get_model("gpt2")
    donor_prompt = PROMPT.replace("three", "nine ten")
    result = build_graph()
    donor_graph = build_graph(prompt=donor_prompt, check=True)  # its baseline has another length
    position = result.token_ids.index(model.token("three"))
    assert len(donor_graph.tokens) == len(result.tokens) + 1
    donor_graph = donor_graph.regroup_nodes(groups={"theirs": [f"1_7_{position + 1}", f"2_9_{len(result.tokens)}"]})
    swapped = result.swap_nodes(model, f"1_3_{position}", donor=donor_graph, donor_names="theirs")

    donor = record_neurons("gpt2", donor_prompt)
    node_ids = [f"1_3_{position}", f"1_7_{position}", f"2_9_{len(result.tokens) - 1}"]
    expected = run_with_assigned_neurons(
        "gpt2", node_ids, lambda site, positions, indices: donor[site][positions + 1, indices]
    )
    assert_outcome(swapped, "gpt2", expected)
    assert swapped.intervention.continuation.startswith(model.tokenizer.decode([int(expected.argmax())]))
    assert 'the donor\'s "theirs"' in repr(swapped)


def test_edits_of_a_transcoder_graph_reproduce_its_intervention():
    model = tiny.get_model("gpt2")
    transcoder = tiny.build_transcoder("gpt2")
    result = microtome.graph(model, PROMPT, transcoder=transcoder, check=False, **OPTIONS)
    intervention = Intervention({node.id: -2 for node in result.feature_nodes}, frozen=True)
    outcome = result.apply_intervention(model, intervention, transcoder=transcoder).intervention
    edited_model = model.bind_edits(result.build_edits(model, intervention, transcoder=transcoder))
    assert_close(edited_model.run(PROMPT).next_logits[0].softmax(-1)[300], outcome.probability, 1e-6)
    with pytest.raises(InputError, match="Pass it as `transcoder`"):
        replace(result, transcoder="./missing").suppress_nodes(model, "g1")


def test_wrong_model_or_argument_is_rejected_by_name():
    model = tiny.get_model("gpt2")
    result = build_graph()
    for run_query, message in (
        (lambda: result.suppress_nodes(tiny.get_model("neox"), "g1"), "was traced in"),
        (lambda: result.run_checks(model.bind_edits(Edit.zero("z.1", heads=0))), "bound edits"),
        (lambda: result.run_checks(None), "`model` is None"),
        (lambda: result.suppress_nodes(model, "Texas"), "The groups are"),
        (lambda: result.suppress_nodes(model, []), "at least one"),
        (lambda: result.prune_nodes(node_threshold=0), "node_threshold"),
        (lambda: result.swap_nodes(model, "g1", donor=build_graph("neox")), "`donor` was traced in"),
        (lambda: result.swap_nodes(model, "g1", strength=float("nan")), "`strength`"),
        (lambda: result.build_edits(model, "g1", scale=2, clamp=1), "only one"),
        (lambda: result.regroup_nodes(model, {"mine": ["g1", "typo"]}), "'typo'"),
    ):
        with pytest.raises(InputError, match=message):
            run_query()


def load_version_1_model():
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1_FIXTURES / "model")
    return microtome.load(reference_model, VERSION_1_FIXTURES / "model", device="cpu")


def test_version_1_transcoder_graph_repeats_its_swap():
    result = microtome.load_result(VERSION_1_FIXTURES / "results/graph")
    transcoder = VERSION_1_FIXTURES / "transcoder"
    swapped = result.swap_nodes(load_version_1_model(), donor=" six two three four", transcoder=transcoder)
    assert_close(swapped.intervention.change, result.intervention.change)


def test_version_1_graph_is_queried_as_far_as_its_data_allows():
    model = load_version_1_model()
    result = microtome.load_result(VERSION_1_FIXTURES / "results/graph_of_neurons")
    ablation = result.ablations[0]
    assert_close(result.suppress_nodes(model, ablation.name).intervention.change, ablation.outcome.change)

    assert list_node_ids(result.prune_nodes()) == list_node_ids(result)
    smaller = result.prune_nodes(model, node_threshold=0.6)
    assert set(list_node_ids(smaller)) < set(list_node_ids(result))
    assert smaller.node_ablations[0].predicted == ablation.predicted
    assert smaller.to_html()
    with pytest.raises(InputError, match="Trace the graph again"):
        result.prune_nodes(node_threshold=0.9)


def test_command_queries_a_saved_graph(run_command, model_directory, tmp_path):
    model = microtome.load(model_directory, device="cpu")
    result = microtome.graph(model, PROMPT, check=False, **OPTIONS)
    result.save(tmp_path / "traced")
    arguments = ("graph", model_directory, "--saved-graph", tmp_path / "traced", "--no-check", "--out", "queried")
    with disable_tracing():
        status, output, errors = run_command(*arguments, "--swap", "g1", "--donor", DONOR)
    assert status == 0, errors
    assert f"by {result.swap_nodes(model, 'g1', donor=DONOR).intervention.change:+.2f}" in output
    status, _, errors = run_command(*arguments, "--target", "ten")
    assert status == 2
    assert "needs a new trace" in errors
