"""The fast paths of `circuit` against plain ones, and the sizes that they keep bounded."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
from causal_reference import sample_random_pairs
from edited_models import sample_tensor
from hooks import assert_close
from sample_inputs import PAIRS

import microtome
from microtome import Edit, InputError
from microtome.causal.circuits import analysis, diagram, pair_subset
from microtome.causal.circuits.computational_graph import ComputationalGraph, rank_edges
from microtome.causal.circuits.result import Edge
from microtome.data.task import TaskBatch
from microtome.data.task_examples import read_examples
from microtome.model import EdgePatcher, Site, compute_edge_scores, devices, edge_attribution
from microtome.model.forward import ForwardPass

DIRECTION = sample_tensor(32)
UNEQUAL_PAIRS = [{"clean": "one two three four", "corrupt": "one six ten three four", "answer": " five"}, PAIRS[0]]
BOUND_EDITS = {
    "none": [],
    "stream": [Edit.ablate_direction(site, DIRECTION) for site in ("resid_pre", "attn_out", "resid_post")],
    "interior": [Edit.zero("z.1", heads=2), Edit.add("attn_in.1", DIRECTION), Edit.zero("mlp_resid.2", heads=slice(5))],
    "head input": [Edit.ablate_direction("k_resid.1", DIRECTION)],
    "negative position": [Edit.add("resid_post.0", DIRECTION, positions=-2)],
    "read": [Edit.apply("mlp_out.2", lambda output, resid: output + resid.tanh(), reads="resid_pre.1")],
}
FAMILY_EDIT_CASES = [
    *((family, "none") for family in tiny.WIRINGS),
    ("gemma2", "stream"),
    ("neox", "stream"),
    ("olmo2", "interior"),
    ("gpt2", "interior"),
    ("gemma2", "head input"),
    ("gpt2", "negative position"),
    ("neox", "read"),
]


def create_edge_run(model, pairs=PAIRS):
    task = TaskBatch(model, read_examples(model, pairs, paired=True), torch.arange(len(pairs)))
    return pair_subset.create_edge_run(task, "log_prob", ComputationalGraph(model))


@pytest.mark.parametrize(("family", "edit_name"), FAMILY_EDIT_CASES)
def test_factored_scores_equal_autograd_on_each_heads_input(family, edit_name, monkeypatch):
    model = tiny.get_model(family).bind_edits(BOUND_EDITS[edit_name])
    fractions = [0, 0.3, 1]
    scores = compute_edge_scores(create_edge_run(model), fractions)
    monkeypatch.setattr(edge_attribution._GradientPass, "_should_copy_head_inputs", lambda *_: True)
    expected = torch.stack([compute_edge_scores(create_edge_run(model), [fraction]) for fraction in fractions]).mean(0)
    assert_close(scores, expected)


def test_attribution_equals_output_change_times_gradient(wiring):
    model = tiny.get_model(wiring)
    edge_run = create_edge_run(model)
    graph = edge_run.nodes
    scores = compute_edge_scores(edge_run, [0])
    clean, corrupt = (model.run(tokens, "mlp_out.0")["mlp_out.0"] for tokens in (edge_run.clean, edge_run.corrupt))
    sender = graph.sender_slices[Site("mlp_out", 0)].start
    for site in model.find_sites(["q_resid.1", "k_resid.2", "v_resid.2", "mlp_resid.1"]):
        gradients = model.gradients(edge_run.corrupt, site, of=edge_run.paired_run.readout)[site]
        expected = torch.einsum("rphd,rpd->h", gradients.view(*clean.shape[:2], -1, 32), clean - corrupt)
        assert_close(scores[graph.get_edge_slice(site)].view(len(expected), -1)[:, sender], expected)


@pytest.mark.parametrize("pairs", [PAIRS, UNEQUAL_PAIRS], ids=["equal lengths", "unequal lengths"])
@pytest.mark.parametrize(("family", "edit_name"), FAMILY_EDIT_CASES)
def test_circuits_equal_a_pass_of_every_node(family, edit_name, pairs):
    pairs = [{name: text for name, text in pair.items() if name != "wrong"} for pair in pairs]
    edge_run = create_edge_run(tiny.get_model(family).bind_edits(BOUND_EDITS[edit_name]), pairs)
    graph = edge_run.nodes
    patcher = EdgePatcher(edge_run)
    reference_patcher = EdgePatcher(edge_run)
    reference_patcher._can_start_from_corrupt_stream = False
    # These circuits are not pruned, so some of their nodes have no input or no output.
    shuffled_edges = torch.randperm(graph.edge_count, generator=torch.Generator().manual_seed(0))
    for edge_count in (graph.edge_count // 10, graph.edge_count // 2):
        edges = shuffled_edges[:edge_count].sort().values
        assert_close(patcher.run_circuit(edges), reference_patcher.run_circuit(edges))
    assert_close(patcher.run_circuit(torch.arange(graph.edge_count)), edge_run.clean_output.values)


def test_complete_circuit_is_the_clean_run_if_a_norm_scales_the_attention_bias():
    reference_model = tiny.build_reference_model("olmo2", attention_bias=True, intermediate_size=48)
    edge_run = create_edge_run(microtome.load(reference_model, tiny.get_tokenizer(), device="cpu"))
    values = EdgePatcher(edge_run).run_circuit(torch.arange(edge_run.nodes.edge_count))
    assert_close(values, edge_run.clean_output.values)


def test_edit_that_head_inputs_bypass_is_refused():
    model = tiny.get_model("gpt2").bind_edits(Edit.ablate_direction("attn_in.1", DIRECTION))
    with pytest.raises(InputError, match="bypasses the bound edit"):
        microtome.circuit(model, PAIRS)


def test_circuit_runs_only_its_own_mlps(monkeypatch):
    edge_run = create_edge_run(tiny.get_model("gpt2"))
    assert edge_run.corrupt_output
    layers = []
    compute_mlp = ForwardPass._compute_mlp
    monkeypatch.setattr(
        ForwardPass, "_compute_mlp", lambda self, layer, resid: layers.append(layer) or compute_mlp(self, layer, resid)
    )
    edges = [Edge("embedding", ["mlp.1"], None, 1), Edge("mlp.1", ["logits"], None, 1)]
    EdgePatcher(edge_run).run_circuit(edge_run.nodes.index_edges(edges))
    assert layers == [1]


def test_common_prefix_of_pairs_is_computed_once():
    pairs = [{"clean": f"one two {word} four", "corrupt": f"one two {word} six", "answer": " A"} for word in "AB"]
    edge_run = create_edge_run(tiny.get_model("gpt2"), pairs)
    prefix_length = edge_run.clean.sequence_length - 1
    assert len(edge_run.paired_run.cache[Site("k", 0)]) == prefix_length + 1


@pytest.mark.parametrize("family", ["gemma2", "neox"])
def test_pruning_keeps_exactly_the_edges_on_complete_paths(family):
    graph = ComputationalGraph(tiny.get_model(family))
    for seed in range(5):
        scores = sample_tensor(graph.edge_count, seed=seed)
        edge_indices = rank_edges(scores, 30)
        assert torch.equal(edge_indices, scores.abs().topk(30).indices)
        edges = graph.describe_edges(edge_indices, scores)
        reached, reaching = {"embedding"}, {"logits"}
        for _ in edges:
            reached |= {name for edge in edges if edge.sender in reached for name in edge.receivers}
            reaching |= {edge.sender for edge in edges if reaching.intersection(edge.receivers)}
        expected = [edge for edge in edges if edge.sender in reached and reaching.intersection(edge.receivers)]
        assert torch.equal(graph.prune_edges(edge_indices), graph.index_edges(expected))


def test_deep_graph_stores_nothing_per_edge():
    options = {"num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "intermediate_size": 8}
    model = microtome.load(tiny.build_reference_model("llama", **options), tiny.get_tokenizer(), device="cpu")
    graph = ComputationalGraph(model)
    upstream_counts = [1 + 17 * layer for layer in range(41)]
    assert graph.edge_count == sum(20 * count + count + 16 for count in upstream_counts[:-1]) + upstream_counts[-1]
    sizes = [len(value) for value in vars(graph).values() if not isinstance(value, int)]
    assert max(sizes) < 3 * graph.sender_count
    edges = graph.sample_random_circuit(500, Random(0))
    assert torch.equal(graph.prune_edges(edges), edges)


def test_search_in_a_large_graph_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(analysis, "_MAX_SEARCHED_SIZE", 60)
    monkeypatch.setattr(analysis, "_find_smallest_faithful_candidate", lambda _pairs, sizes, *_: len(sizes) - 1)
    result = microtome.circuit(tiny.get_model("gpt2"), sample_random_pairs(8, 0), faithfulness=1, points=1)
    assert 0 < len(result.edges) <= 60 < result.possible_edges
    assert "below the target" in result.summary()[0]
    assert len(microtome.circuit(tiny.get_model("gpt2"), PAIRS, edges=200, points=1).edges) > 60


def test_small_batches_give_the_same_circuit(monkeypatch, tmp_path):
    model = tiny.get_model("neox")
    pairs = sample_random_pairs(4, 0)
    expected = microtome.circuit(model, pairs, faithfulness=0.3, method="attribution")
    monkeypatch.setattr(pair_subset, "get_free_memory", lambda _device: 1)
    result = microtome.circuit(model, pairs, faithfulness=0.3, method="attribution")
    assert_close(result.table().score.tolist(), expected.table().score.tolist())
    assert_close(result.faithfulness.value, expected.faithfulness.value)
    result.save(tmp_path)
    assert microtome.load_result(tmp_path).method == "attribution"


@pytest.mark.parametrize(("free_bytes", "message"), [(10_000, "Scoring 262 edges"), (600_000, "over the 101 tokens")])
def test_job_that_cannot_fit_is_refused_before_any_pass(free_bytes, message, monkeypatch):
    model = tiny.get_model("gpt2")
    pairs = [
        {"clean": word + " two" * 100, "corrupt": " six" + " two" * 100, "answer": " A"} for word in (" one", " ten")
    ]
    monkeypatch.setattr(devices, "get_free_memory", lambda _device: free_bytes)
    monkeypatch.setattr(ForwardPass, "run_layers", None)
    with pytest.raises(InputError, match=f"{message}.* needs .* free"):
        microtome.circuit(model, pairs, verbatim=True)


def test_diagram_of_a_large_circuit_is_bounded():
    edges = [Edge(f"{index // 64}.{index % 64}", ["logits"], None, 1 / (index + 1)) for index in range(5120)]
    result = replace(microtome.circuit(tiny.get_model("gpt2"), PAIRS, edges=20, points=1), edges=edges)
    viewer = diagram.build_diagram(result)
    assert viewer["totalCount"] == len(edges)
    assert len(viewer["layouts"][-1]["names"]) == diagram._MAX_DRAWN_NODES
