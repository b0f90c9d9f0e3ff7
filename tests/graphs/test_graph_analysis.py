"""`microtome.graph` as a whole: its arguments, its isolation from global state, and its output files."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import pytest
import tiny
import torch
from hooks import assert_close

import microtome
from microtome import InputError, Intervention
from microtome.graphs.grouping import get_group_members, read_groups_and_labels
from microtome.sae.storage import save_dictionary

PROMPT = "one two three four five six seven"


@cache
def build_neuron_graph():
    return microtome.graph(tiny.get_model("gpt2"), PROMPT, max_nodes=60)


@contextmanager
def set_float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_graphs_equal(actual, expected):
    assert [node.id for node in actual.nodes] == [node.id for node in expected.nodes]
    assert_close(actual.weights, expected.weights, 1e-5)
    assert_close(*([ablation.outcome.change for ablation in result.ablations] for result in (actual, expected)), 1e-5)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu"), set_float64_default]
)
def test_graph_is_independent_of_global_torch_state(context):
    expected = build_neuron_graph()
    with context():
        model = microtome.load(tiny.get_reference_model("gpt2"), tiny.get_tokenizer(), device="cpu")
        assert_graphs_equal(microtome.graph(model, PROMPT, max_nodes=60), expected)
    assert_graphs_equal(microtome.graph(model, PROMPT, max_nodes=60), expected)


def test_graph_and_other_threads_get_their_serial_results():
    model = tiny.get_model("phi3")
    build_graph = partial(microtome.graph, model, "one two three", max_nodes=30)

    def compute_gradients():
        return model.gradients(PROMPT * 3, "resid_pre.0", lambda logits: logits[:, 5])["resid_pre.0"]

    expected_graph = build_graph()
    expected_gradients = compute_gradients()
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(build_graph) for _ in range(2)]
        while not all(future.done() for future in futures):
            assert_close(compute_gradients(), expected_gradients, 1e-5)
    for future in futures:
        assert_graphs_equal(future.result(), expected_graph)


@pytest.mark.parametrize("weight_name", ["encoder", "decoder", "skip"])
def test_nan_transcoder_weight_is_rejected_by_name(weight_name):
    transcoder = replace(tiny.build_transcoder("gpt2", skip=True), name="my-clt")
    getattr(transcoder.coders[1], weight_name)[2, 3] = torch.nan
    with pytest.raises(InputError, match=r"(?is)(?=.*my-clt)(?=.*nan)"):
        microtome.graph(tiny.get_model("gpt2"), PROMPT, transcoder=transcoder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 2**32}, "seed"),
        ({"seed": -1}, "seed"),
        ({"transcoder": torch.zeros(3, 3)}, "Tensor"),
        ({"target": 10**6}, "target"),
        ({"intervention": Intervention({"0_1_1": float("nan")})}, "`scale` has the factor nan"),
    ],
)
def test_invalid_argument_is_rejected_by_name(options, message):
    with pytest.raises(InputError, match=message):
        microtome.graph(tiny.get_model("gpt2"), PROMPT, max_nodes=5, **options)


def test_unusable_transcoder_target_or_intervention_is_rejected():
    transcoder = tiny.build_transcoder("gpt2")
    for options, message in (
        ({"transcoder": tiny.build_transcoder("neox")}, "has other weights"),
        ({"transcoder": replace(transcoder, coders=transcoder.coders[:1])}, "for each of the model's 3 MLPs"),
        ({"target": "qzx"}, "not one token"),
        ({"intervention": Intervention({"9_0_1": 0})}, "neither a group nor a node"),
        ({"intervention": Intervention(donor="one")}, "The donor has 2 tokens"),
    ):
        with pytest.raises(InputError, match=message):
            microtome.graph(tiny.get_model("gpt2"), PROMPT, max_nodes=10, **options)


def test_transcoder_of_another_model_needs_the_model_option_and_is_reported(run_command, model_directory, tmp_path):
    transcoder_directory = tmp_path / "transcoder"
    save_dictionary(tiny.build_transcoder("neox"), transcoder_directory)
    arguments = ("graph", model_directory, PROMPT, "--transcoder", transcoder_directory, "--no-check", "--out", "out")
    status, _, errors = run_command(*arguments)
    assert status == 2
    assert "--model" in errors
    status, output, errors = run_command(*arguments, "--model", model_directory)
    assert status == 0, errors
    assert "was trained on" in output
    assert "was trained on" in (tmp_path / "out/report.html").read_text()

    transcoder = microtome.load_dictionary(transcoder_directory, model=str(model_directory))
    result = microtome.browse(
        microtome.load(model_directory, device="cpu"), transcoder, tiny.generate_documents(), tokens=200
    )
    assert "was trained on" in repr(result)


def test_repeated_group_name_in_a_file_keeps_both_groups(tmp_path):
    supernodes = [["g1 a", "0_1_1"], ["g1 a", "0_2_1"]]
    (tmp_path / "groups.json").write_text(json.dumps({"qParams": {"supernodes": supernodes}}))
    groups, _ = read_groups_and_labels(tmp_path / "groups.json")
    assert groups == {"g1 a": ["0_1_1"], "g1 a (2)": ["0_2_1"]}
    assert get_group_members("g1", groups) == ["0_1_1"]


@pytest.mark.parametrize(
    ("basis", "transcoder", "is_hosted"),
    [("neurons", None, False), ("transcoder", "my-clt", False), ("transcoder", "mntss/gemma-scope-transcoders", True)],
)
def test_scan_names_the_model_only_for_its_hosted_transcoders(basis, transcoder, is_hosted):
    result = build_neuron_graph()
    provenance = replace(result.provenance, model="google/gemma-2-2b")
    result = replace(result, provenance=provenance, basis=basis, transcoder=transcoder)
    metadata = json.loads(result.build_companion_files()["graph.json"])["metadata"]
    assert (metadata["scan"] == "gemma-2-2b") == is_hosted
    assert ("feature_details" in metadata) == is_hosted
    assert re.fullmatch(r"[a-zA-Z0-9_.-]+", metadata["scan"])


def test_graph_json_has_unique_ids_and_the_required_fields(tmp_path):
    result = microtome.graph(tiny.get_model("gpt2"), PROMPT, transcoder=tiny.build_transcoder("gpt2"))
    assert result.summary()[0].startswith("Error nodes carry") == (result.influence_shares["errors"] > 0.5)
    result.save(tmp_path)
    saved = json.loads((tmp_path / "graph.json").read_text())
    node_ids = {node["node_id"] for node in saved["nodes"]}
    assert len(node_ids) == len(saved["nodes"])
    assert all({link["source"], link["target"]} <= node_ids for link in saved["links"])
    required_fields = {"feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"}
    assert all(required_fields <= node.keys() for node in saved["nodes"])
