"""Training on each activation several times: the stream's order, the defaults and the initial weights."""

import json
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from torch.nn.functional import normalize

import microtome
from microtome import InputError, Source
from microtome.data import activations
from microtome.data.activations import ActivationStream, calibrate_scales
from microtome.data.corpus import Corpus
from microtome.model import Site
from microtome.sae.training.analysis import build_training_config, plan_run
from microtome.sae.training.initialization import WhitenedSample
from microtome.sae.training.joint_training import JointTrainer

SITE = Site("resid_post", 1)
OPTIONS = {"tokens": 3000, "width": 64, "k": 4, "held_out_tokens": 500}


def train_tiny_sae(output_directory, **options):
    documents = tiny.generate_documents()
    return microtome.train_sae(tiny.get_model("gpt2"), str(SITE), documents, out=output_directory, **OPTIONS | options)


def sort_rows(values):
    return values[np.lexsort(values.numpy().T)]


@pytest.mark.parametrize("seed", range(3))
def test_each_use_of_a_buffer_is_a_new_permutation_of_it(seed, monkeypatch):
    reuse, rows_per_buffer = np.random.default_rng(seed).integers(2, 5, 2).tolist()
    monkeypatch.setattr(activations, "_MAX_BUFFER_ROW_COUNT", rows_per_buffer)
    model = tiny.get_model("gpt2")
    rows, _ = Corpus(model, Source(tiny.generate_documents())).read_training_rows(800)
    create_stream = partial(
        ActivationStream, model, rows, calibrate_scales(model, rows, [SITE]), rows.token_count, seed
    )
    single_use_stream = create_stream()
    stream = create_stream(reuse=reuse)

    all_uses = []
    tokens_per_buffer = rows_per_buffer * rows.tokens_per_row
    for start in range(0, rows.token_count, tokens_per_buffer):
        length = min(tokens_per_buffer, rows.token_count - start)
        expected = single_use_stream.read_range(start, start + length)[SITE]
        offsets = range(reuse * start, reuse * (start + length), length)
        uses = [stream.read_range(offset, offset + length)[SITE] for offset in offsets]
        assert all(torch.equal(sort_rows(use), sort_rows(expected)) for use in uses)
        assert len({use.numpy().tobytes() for use in uses}) == reuse
        all_uses += uses

    batches = [stream.read_range(start, start + 100)[SITE] for start in range(0, reuse * rows.token_count, 100)]
    assert torch.equal(torch.cat(batches), torch.cat(all_uses))


def test_reuse_multiplies_the_steps_and_not_the_model_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "_MAX_BUFFER_ROW_COUNT", 10)
    computed_token_counts = []
    compute_buffer = ActivationStream._compute_buffer

    def count_tokens(stream, buffer_index):
        values, inlier_mask = compute_buffer(stream, buffer_index)
        computed_token_counts.append(len(values))
        return values, inlier_mask

    monkeypatch.setattr(ActivationStream, "_compute_buffer", count_tokens)
    once = train_tiny_sae(tmp_path / "once", reuse=1)
    expected_token_counts = computed_token_counts.copy()
    computed_token_counts.clear()
    reused = train_tiny_sae(tmp_path / "reused", reuse=4)

    assert computed_token_counts == expected_token_counts
    assert reused.history.steps[-1] == 4 * once.history.steps[-1]
    assert reused.supply.tokens == pytest.approx(once.supply.tokens, rel=0.01)
    assert reused.fvu < once.fvu
    assert once.summary()[-1].endswith("none twice.")
    assert microtome.load_result(tmp_path / "reused").summary()[-1].endswith("each in 4 steps.")


def plan_default_run(d_model, coder_sites, dictionary_count=1, **settings):
    model = SimpleNamespace(d_model=d_model, get_site_shape=lambda _: (d_model,))
    run_directory = SimpleNamespace(read_checkpoint_settings=dict)
    config = build_training_config(settings, 8 * d_model, 32)
    return plan_run(config, settings, model, coder_sites, run_directory, dictionary_count)


def list_autoencoder_sites(site_name):
    site = Site.parse(site_name)
    return [(site, (site,))]


@pytest.mark.parametrize(
    ("d_model", "coder_sites", "dictionary_count", "expected_reuse"),
    [
        (512, list_autoencoder_sites("resid_post.2"), 1, 4),
        (512, list_autoencoder_sites("resid_post.2"), 6, 1),
        (512, list_autoencoder_sites("resid_pre.0"), 1, 1),
        (4096, list_autoencoder_sites("resid_post.20"), 6, 4),
        (512, [(Site("mlp_in", layer), (Site("mlp_out", 5),)) for layer in range(6)], 1, 1),
    ],
)
def test_default_reuse_follows_the_relative_cost(d_model, coder_sites, dictionary_count, expected_reuse):
    config, _ = plan_default_run(d_model, coder_sites, dictionary_count, tokens=600_000)
    assert config.reuse == expected_reuse
    assert 0 <= config.token_count - 600_000 < config.batch


@pytest.mark.parametrize(("token_count", "expected_reuse"), [(2_000_000, 2), (100_000_000, 1)])
def test_default_reuse_is_lower_in_a_long_run(token_count, expected_reuse):
    config, _ = plan_default_run(512, list_autoencoder_sites("resid_post.2"), tokens=token_count)
    assert config.reuse == expected_reuse


@pytest.mark.parametrize(("token_count", "expected"), [(1000, 8000), (40_000, 20_000), (2_000_000, 50_000)])
def test_a_short_run_evaluates_fewer_tokens(token_count, expected):
    assert plan_default_run(512, list_autoencoder_sites("resid_post.2"), tokens=token_count)[1] == expected


def test_a_checkpoint_without_reuse_resumes_only_with_a_count_of_one(tmp_path, monkeypatch):
    assert train_tiny_sae(tmp_path / "default").supply.reuse > 1
    expected = train_tiny_sae(tmp_path / "once", reuse=1)
    train_step = JointTrainer.train_step

    def interrupt_step(trainer, step):
        signal.raise_signal(signal.SIGINT)
        return train_step(trainer, step)

    with monkeypatch.context() as patch:
        patch.setattr(JointTrainer, "train_step", interrupt_step)
        with pytest.raises(KeyboardInterrupt):
            train_tiny_sae(tmp_path / "legacy", reuse=1)
    index_file = tmp_path / "legacy/checkpoint.json"
    index = json.loads(index_file.read_text())
    del index["settings"]["reuse"]
    index_file.write_text(json.dumps(index))
    shutil.copytree(tmp_path / "legacy", tmp_path / "replaced")

    with pytest.raises(InputError, match="differs in: reuse, steps"):
        train_tiny_sae(tmp_path / "legacy", reuse=2)
    assert train_tiny_sae(tmp_path / "legacy").fvu == expected.fvu
    assert train_tiny_sae(tmp_path / "replaced", k=3, overwrite=True).supply.reuse > 1


def test_initial_directions_are_near_planted_features_and_independent_of_sharding():
    generator = torch.Generator().manual_seed(0)
    features = normalize(torch.randn(200, 64, generator=generator), dim=1)
    sample = WhitenedSample.from_activations(8 * features.repeat(3, 1))
    random_directions = normalize(torch.randn(800, 64, generator=generator), dim=1)

    directions = sample.select_directions(random_directions, 0, seed=0)
    assert (directions[:600] @ features.T).amax(1).min() > 0.7
    torch.testing.assert_close(directions[600:], random_directions[600:])
    torch.testing.assert_close(sample.select_directions(random_directions[400:], 400, seed=0), directions[400:])
    assert not torch.allclose(sample.select_directions(random_directions, 0, seed=1), directions)
    expected_stds = (8 * features @ directions.T).square().mean(0).sqrt()
    torch.testing.assert_close(sample.compute_projection_stds(directions), expected_stds)
