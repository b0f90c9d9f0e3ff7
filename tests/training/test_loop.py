"""Training runs: resuming after an interrupt or a failure, overwriting, caching and argument validation."""

import errno
import json
import signal

import pytest
import tiny
import torch
from safetensors.torch import load_file

import microtome
from microtome import InputError
from microtome.data import activations
from microtome.lens.training.trainer import LensTrainer
from microtome.sae.training.joint_training import JointTrainer
from microtome.sae.training.variants import VARIANTS
from microtome.training import loop, run_directory

DEFAULT_SAE_OPTIONS = {"tokens": 8000, "width": 64, "k": 4, "held_out_tokens": 500}


def train_tiny_sae(output_directory, **options):
    model = tiny.get_model("gpt2")
    options = DEFAULT_SAE_OPTIONS | options
    return microtome.train_sae(model, "resid_post.1", tiny.generate_documents(), out=output_directory, **options)


def train_tiny_lens(output_directory, family):
    return microtome.train_lens(tiny.get_model(family), tiny.generate_documents(), tokens=4000, out=output_directory)


def assert_equal_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name


def assert_equal_dictionaries(actual_directory, expected_directory):
    actual = load_file(actual_directory / "dictionary.safetensors")
    expected = load_file(expected_directory / "dictionary.safetensors")
    assert_equal_tensors(actual, expected)


def call_before_step(monkeypatch, trainer_class, target_step, callback):
    """Patch `trainer_class` to call `callback(trainer)` before it runs `target_step`."""
    original_train_step = trainer_class.train_step

    def train_step(trainer, step):
        if step == target_step:
            callback(trainer)
        return original_train_step(trainer, step)

    monkeypatch.setattr(trainer_class, "train_step", train_step)


def send_interrupt(_trainer):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("variant", VARIANTS)
def test_run_resumed_after_interrupt_has_identical_weights(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "_MAX_BUFFER_ROW_COUNT", 10)  # so that the run reads several buffers
    options = {"variant": variant, "topic": tiny.generate_documents(30, seed=1), "rate": 0.2, "reuse": 2}
    train_tiny_sae(tmp_path / "reference", **options)
    with monkeypatch.context() as patch:
        call_before_step(patch, JointTrainer, 17, send_interrupt)
        with pytest.raises(KeyboardInterrupt, match="step 18"):
            train_tiny_sae(tmp_path / "resumed", **options)
    with pytest.raises(InputError, match="unfinished run that differs in: k"):
        train_tiny_sae(tmp_path / "resumed", **options, k=5)

    call_before_step(monkeypatch, JointTrainer, 3, lambda _: pytest.fail("The run restarted instead of resuming."))
    result = train_tiny_sae(tmp_path / "resumed", **options)
    assert_equal_dictionaries(tmp_path / "resumed", tmp_path / "reference")
    assert result.delivered_share == pytest.approx(0.1, abs=0.005)
    assert not list((tmp_path / "resumed").glob("checkpoint*"))


def test_a_large_checkpoint_is_split_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(run_directory, "_TARGET_SHARD_BYTES", 4096)
    state = {f"weight{index}": torch.full((1024,), float(index)) for index in range(3)}
    log = [{"step": 1, "seconds": 0.0, "loss": 1.0}]
    restored_state = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    with run_directory.RunDirectory(tmp_path, "sae train", {}, overwrite=False) as directory:
        for _ in range(2):
            directory.save_checkpoint(state, log)
        assert directory.register_run_settings({})
        assert directory.restore_checkpoint(restored_state) == log
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 3
    assert_equal_tensors(restored_state, state)


def test_lens_resumed_after_exception_has_identical_weights(tmp_path, monkeypatch):
    def raise_error(_trainer):
        raise RuntimeError("simulated failure")

    train_tiny_lens(tmp_path / "reference", "neox")
    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        call_before_step(patch, LensTrainer, 4, raise_error)
        with pytest.raises(RuntimeError, match="simulated failure"):
            train_tiny_lens(tmp_path / "resumed", "neox")
    train_tiny_lens(tmp_path / "resumed", "neox")
    assert_equal_tensors(torch.load(tmp_path / "resumed/params.pt"), torch.load(tmp_path / "reference/params.pt"))


@pytest.mark.parametrize(("failure", "message"), [("divergence", "diverged by step 6"), ("disk", "No space left")])
def test_failure_preserves_the_last_checkpoint(failure, message, tmp_path, monkeypatch):
    def raise_disk_full(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    def inject_failure(trainer):
        if failure == "disk":
            patch.setattr("safetensors.torch.save", raise_disk_full)
        else:
            trainer.get_state()["0.output_bias.value"].fill_(torch.nan)

    train_tiny_sae(tmp_path / "reference")
    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        call_before_step(patch, JointTrainer, 5, inject_failure)
        with pytest.raises(InputError, match=message):
            train_tiny_sae(tmp_path / "resumed")
    checkpoint_index = json.loads((tmp_path / "resumed/checkpoint.json").read_text())
    assert checkpoint_index["log"][-1]["step"] == 5
    train_tiny_sae(tmp_path / "resumed")
    assert_equal_dictionaries(tmp_path / "resumed", tmp_path / "reference")


def test_finished_dictionary_is_replaced_only_with_overwrite(tmp_path, monkeypatch):
    train_tiny_sae(tmp_path)
    with pytest.raises(InputError, match="already holds a finished"):
        train_tiny_sae(tmp_path, k=2)
    with monkeypatch.context() as patch:
        call_before_step(patch, JointTrainer, 1, send_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_tiny_sae(tmp_path, k=2, overwrite=True)
    assert microtome.load_dictionary(tmp_path).coders[0].k == 4

    (tmp_path / "labels.csv").write_text("feature,label\n1,mine\n")
    train_tiny_sae(tmp_path, k=2, overwrite=True)
    assert microtome.load_dictionary(tmp_path).coders[0].k == 2
    (labels_file,) = tmp_path.glob("labels*")
    assert labels_file.name.startswith("labels-of-replaced")


def test_cached_activations_give_identical_weights_without_recomputation(tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    train_tiny_sae(tmp_path / "reference")
    train_tiny_sae(tmp_path / "other", cache=cache_directory, width=32, reuse=1)
    monkeypatch.setattr(activations.ActivationStream, "_compute_buffer", lambda *_: pytest.fail("Cache miss."))
    train_tiny_sae(tmp_path / "cached", cache=cache_directory)
    assert_equal_dictionaries(tmp_path / "cached", tmp_path / "reference")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 10**11}, "This run needs .* GB"),
        ({"share": 10, "topic": ["a", "b"]}, "from 0 to 1"),
        ({"topic": ["one two"]}, "nothing can be held out"),
        ({"k": 100}, "width`? must be at least"),
        ({"variant": "gated"}, "Unknown `?variant"),
        ({"reuse": 0}, "`reuse` must be at least 1"),
        ({"tokens": 0}, "tokens`? must be at least"),
    ],
)
def test_invalid_options_raise_before_training(options, message, tmp_path, monkeypatch):
    call_before_step(monkeypatch, JointTrainer, 0, lambda _: pytest.fail("Training started."))
    with pytest.raises(InputError, match=message):
        train_tiny_sae(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_lens_improvement_interval_is_paired_by_document(tmp_path):
    result = train_tiny_lens(tmp_path, "gpt2")
    improvement = result.held_out_kl.logit - result.held_out_kl.tuned
    assert (result.kl_improvement.low < improvement).all()
    assert (improvement < result.kl_improvement.high).all()
    assert microtome.load_result(tmp_path).summary() == result.summary()
