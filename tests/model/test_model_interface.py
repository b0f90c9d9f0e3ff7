"""The interface that other packages use: sites, layer views, weights, specialized passes and argument errors."""

import pytest
import tiny
import torch
from hooks import assert_close

import microtome.model
from microtome import Edit, InputError, Readout
from microtome.model import EdgeNodes, EdgePatcher, EdgeRun, LinearizedModel, PairedRun

ROW = [0, *range(40, 59)]
CLEAN_ROWS = [[0, 40, 41, 42, 43], [0, 44, 45, 46]]
CORRUPT_ROWS = [[0, 40, 41, 90, 43], [0, 91, 45, 46]]


def test_every_lazy_export_resolves():
    for name in microtome.model.__all__:
        assert getattr(microtome.model, name) is not None


def test_layers_declare_the_sites_and_shapes_of_recordings(wiring):
    model = tiny.get_model(wiring)
    trace = model.run([ROW], model.sites)
    assert [site for layer in model.layers for site in layer.sites] == model.sites
    for layer in model.layers:
        assert layer.has_site("resid_mid") != layer.is_parallel
        assert layer.get_site_shape("k") == (layer.attention.n_kv_heads, layer.attention.d_head)
        assert layer.get_site_shape("neurons") == (layer.mlp.neuron_count,)
        for site in layer.sites:
            assert trace[site].shape[2:] == layer.get_site_shape(site.name, len(ROW))


def test_branch_weights_reproduce_recordings(wiring):
    model = tiny.get_model(wiring)
    trace = model.run([ROW], model.sites)
    attention = model.layers[1].attention
    mlp = model.layers[1].mlp
    attn_out_raw = torch.nn.functional.linear(trace["z.1"].flatten(2), attention.output_weight, attention.output_bias)
    neurons = mlp.compute_neurons(trace["mlp_in.1"])
    assert_close(attn_out_raw, trace["attn_out_raw.1"])
    assert_close(torch.nn.functional.linear(neurons, mlp.output_weight, mlp.output_bias), trace["mlp_out_raw.1"])
    assert_close(model.unembed(model.final_norm(trace.resid)), trace.logits)


def test_head_weights_reproduce_outputs_and_patterns():
    model = tiny.get_model("llama")
    trace = model.run([ROW], model.sites)
    weights = model.weights(1)
    scaled_resid = (trace["resid_pre.1"] * trace["attn_in_scale.1"])[0]
    pattern = trace["pattern.1"][0]
    head_outputs = torch.einsum("qhk,kd,hde->qhe", pattern, scaled_resid, weights.ov.dense())
    assert_close(head_outputs, trace.head_outputs(1)[0])

    query = 9
    scores = [scaled_resid[query] @ weights.qk(query - key).dense() @ scaled_resid[key] for key in range(query + 1)]
    assert_close(torch.stack(scores, -1).softmax(-1), pattern[query, :, : query + 1])


def test_patching_no_edges_gives_the_clean_run_and_all_edges_the_corrupt_run(wiring):
    model = tiny.get_model(wiring)
    clean = model.tokenize(CLEAN_ROWS)
    corrupt = model.tokenize(CORRUPT_ROWS)
    suffix_mask = ((clean.ids != corrupt.ids).cumsum(1) > 0) & clean.non_padding_mask
    paired_run = PairedRun(model, clean, suffix_mask, Readout(clean.last, lambda final, *_: model.unembed(final)[:, 5]))

    nodes = EdgeNodes(model)
    patcher = EdgePatcher(EdgeRun(nodes, paired_run, clean, corrupt))
    for kept_edge_count, expected_rows in [(nodes.edge_count, clean), (0, corrupt)]:
        assert_close(patcher.run_circuit(torch.arange(kept_edge_count)), model.run(expected_rows).next_logits[:, 5])


def test_suffix_runs_match_full_runs(wiring):
    model = tiny.get_model(wiring)
    (site,) = model.find_sites("neurons.2")
    linearized = LinearizedModel(model, model.tokenize([ROW]), [site])
    edits = [Edit.zero("mlp_out.0", rows=0, positions=3), Edit.zero("mlp_out.1", rows=1, positions=12)]
    suffix_run = linearized.run_suffixes(torch.tensor([3, 12]), edits, [site])
    expected = model.run([ROW, ROW], site, edits)
    assert_close(suffix_run.next_logits, expected.next_logits)
    assert_close(suffix_run.activations[site][suffix_run.token_indices], expected[site])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.run(""), "empty"),
        (lambda model: model.run("the " * 500), "context holds 160"),
        (lambda model: model.run("The", "z.3"), "out of range"),
        (lambda model: model.run("The", "resid"), "Unknown site"),
        (lambda model: model.run("The", "resid_mid.0"), "have no resid_mid"),
        (lambda model: model.run("The", edits=Edit.zero("z.0", heads=4)), "Head 4 is out of range"),
        (lambda model: model.run("The", edits=Edit.add("z.0", torch.ones(7))), "do not fit"),
        (lambda model: model.run("The", start=1), "pass `resid`"),
        (lambda model: model.head("2.4"), "0.0 to 2.3"),
        (lambda model: model.head(1.10), "as text"),
        (lambda model: model.generate("The", max_tokens=200), "exceed"),
    ],
)
def test_invalid_argument_raises_with_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny.get_model("neox"))
