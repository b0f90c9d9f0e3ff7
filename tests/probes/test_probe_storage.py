"""Saving and loading probes. `fixtures/version_1/probe` has random weights, and must never be written again."""

import json
import shutil

import pytest
import torch
import transformers
from hooks import assert_close, run_with_hooks
from random_probes import build_random_probe
from safetensors.torch import load_file, save_file
from sample_inputs import VERSION_1_FIXTURES

import microtome
from microtome import InputError
from microtome.probes.loading import load_probe


@pytest.fixture(scope="module")
def model():
    return microtome.load(VERSION_1_FIXTURES / "model", device="cpu")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(VERSION_1_FIXTURES / "probe", tmp_path / "probe")


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


def test_the_version_1_fixture_scores_as_its_documented_formula(model, directory):
    probe = load_probe(directory)
    assert (str(probe.site), probe.pooling, probe.classes) == ("resid_post.0", "mean", ["été", "hiver", "printemps"])
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1_FIXTURES / "model")
    _, recorded = run_with_hooks(reference_model, model.tokenize("one two").get_row(0), record=["resid_post.0"])
    tensors = load_file(directory / "probe.safetensors")
    logits = recorded["resid_post.0"][1:].mean(0) @ tensors["weights"].T + tensors["biases"]
    assert_close(probe.score_texts(model, "one two")[0], logits.softmax(0))


def test_every_field_is_equal_after_loading(model, tmp_path):
    probe = build_random_probe(model, pooling="subject:mean", site="resid_post.0", chat=True)
    probe.save(tmp_path)
    loaded = load_probe(tmp_path / "probe.json")
    for name, expected in vars(probe).items():
        actual = getattr(loaded, name)
        assert torch.equal(actual, expected) if isinstance(expected, torch.Tensor) else actual == expected


def test_a_different_probe_is_archived_and_an_equal_one_is_not(model, directory):
    original_files = read_files(directory)
    probe = build_random_probe(model, site="resid_post.0")
    probe.save(directory)
    load_probe(directory).save(directory)
    (archive_directory,) = directory.glob("previous-*")
    assert read_files(archive_directory) == original_files
    assert load_probe(directory).classes == probe.classes


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("probe.json", "{}", "never replaced"),
        ("probe.safetensors", "my own weights", "never replaced"),
        ("result.json", '{"kind": "probe"}', "holds the report of another probe"),
    ],
)
def test_a_refused_save_changes_nothing(model, directory, file_name, content, message):
    (directory / file_name).write_text(content)
    original_files = read_files(directory)
    with pytest.raises(InputError, match=message):
        build_random_probe(model).save(directory)
    assert read_files(directory) == original_files


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"format_version": 2}, {}, "a newer microtome wrote it"),
        ({"format_version": None}, {}, "integer `format_version`"),
        ({"site": "resid_post"}, {}, "needs a layer"),
        ({"classes": ["a", "b"]}, {}, "`weights` has the shape"),
        ({"classes": ["a", "a", "b"]}, {}, "`classes` must be two or more different names"),
        ({"pooling": "none"}, {}, "`pooling` must give one vector"),
        ({"model": {}}, {}, "name"),
        ({}, {"biases": torch.full((3,), torch.nan)}, "`biases` contains NaN"),
    ],
)
def test_damaged_files_are_rejected_with_the_cause(directory, fields, tensors, message):
    index_file = directory / "probe.json"
    index_file.write_text(json.dumps(json.loads(index_file.read_text()) | fields))
    save_file(load_file(VERSION_1_FIXTURES / "probe/probe.safetensors") | tensors, directory / "probe.safetensors")
    with pytest.raises(InputError, match=f"(?s)is not a readable probe: .*{message}"):
        load_probe(directory)


def test_missing_files_are_rejected(directory):
    with pytest.raises(InputError, match=r"has no probe\.json"):
        load_probe(directory.parent)
    (directory / "probe.safetensors").write_bytes(b"\0")
    with pytest.raises(InputError, match="is not a readable probe"):
        load_probe(directory)
    with pytest.raises(InputError, match="of type int"):
        load_probe(3)
