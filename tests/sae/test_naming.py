"""Automatic names: planted answers, noise, the recorded activity against plain hooks, and the cache."""

import logging
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from playwright.sync_api import expect

import microtome
from microtome.model import Edit, ModelFingerprint, Site
from microtome.sae.coder import SparseCoder
from microtome.sae.naming import cache
from microtome.sae.naming.activity import UnitSet
from microtome.sae.naming.input_names import InputNamer
from microtome.sae.naming.insertion import InsertedPhrases
from microtome.sae.naming.output_names import find_output_names
from microtome.sae.naming.sampling import compute_token_count
from microtome.sae.naming.text import NamingText
from microtome.sae.sparse_activations import select_above_threshold

ROW_COUNT = 200
ROW_LENGTH = 25


@pytest.fixture(scope="module")
def model():
    return tiny.get_model("llama")


@pytest.fixture(scope="module")
def text(model):
    """Random rows over 12 words."""
    word_ids = torch.tensor(model.tokenizer.word_ids[:12])
    ids = word_ids[torch.randint(12, (ROW_COUNT, ROW_LENGTH), generator=torch.Generator().manual_seed(0))]
    return NamingText(ids, (torch.arange(ROW_LENGTH) > 0).expand_as(ids), torch.arange(ROW_COUNT) % 2 == 1)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    return tmp_path / "names"


def build_neuron_set(model):
    sites = model.filter_sites("neurons")
    counts = [layer.mlp.neuron_count for layer in model.layers]
    return UnitSet("neurons", sites, counts, lambda layer, inputs: inputs[sites[layer]])


def find_input_names(model, text, *masks):
    activations = (torch.stack(masks) & text.content_mask).flatten(1).float()
    return InputNamer(model, text, select_above_threshold(activations, 0)).find_names()


def test_planted_patterns_get_their_names(model, text):
    first, second = model.tokenizer.word_ids[:2]
    first_word, second_word = (model.tokenizer.decode([token_id]).strip() for token_id in (first, second))
    is_after_first = text.ids.roll(1, 1) == first
    names = find_input_names(model, text, text.ids == first, is_after_first, is_after_first & (text.ids == second))
    assert [name.text for name in names] == [first_word, f"after {first_word}", f"{first_word} {second_word}"]
    assert min(name.score for name in names) > 0.9


def test_pattern_that_is_absent_from_held_out_rows_gets_no_name(model, text):
    is_word = text.ids == model.tokenizer.word_ids[0]
    assert find_input_names(model, text, is_word & ~text.is_row_held_out[:, None]) == [None]


def test_score_is_hit_rate_minus_base_rate(model, text):
    is_word = (text.ids == model.tokenizer.word_ids[0]) & text.content_mask
    is_row_active = torch.arange(ROW_COUNT) % 8 != 1
    (name,) = find_input_names(model, text, is_word & is_row_active[:, None])
    is_row_matched = is_word.any(1) & text.is_row_held_out
    assert name.match_count == is_row_matched.sum()
    assert name.score == pytest.approx(float(is_row_active[is_row_matched].float().mean()), abs=0.05)


def test_rare_similar_tokens_are_named_by_examples(model):
    embeddings = torch.nn.functional.normalize(model.embedding_weight, dim=1)
    similarities = embeddings @ embeddings[100]
    half_ids = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))[:1000].view(40, 25)
    ids = torch.cat([half_ids, half_ids])  # each token occurs once in each split
    text = NamingText(ids, torch.ones_like(ids, dtype=torch.bool), torch.arange(80) >= 40)
    activations = (similarities[ids] - similarities.quantile(0.93)).clamp(min=0).view(1, -1)
    (name,) = InputNamer(model, text, select_above_threshold(activations, 0)).find_names()
    assert name.kind == "similar"


@pytest.mark.parametrize("active_rate", [0.002, 0.05])
def test_noise_is_almost_never_named(model, active_rate):
    recorded = cache.load_recorded_text(model, build_neuron_set(model))
    token_count = recorded.text.ids.numel()
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(500, token_count, generator=generator)
    activity = select_above_threshold(noise * recorded.text.content_mask.flatten(), 1 - active_rate)
    phrase_noise = torch.rand(500, 6, 20, generator=generator)
    inserted = InsertedPhrases([" word"] * 14, phrase_noise)
    names = [
        *InputNamer(model, recorded.text, activity).find_names(),
        *find_output_names(model, recorded.predictions, activity, torch.arange(500), token_count),
        *inserted.find_names(torch.full((500,), 1 - active_rate), torch.zeros(500)),
    ]
    assert sum(name is not None for name in names) <= 2


@pytest.mark.parametrize(
    ("parameter_count", "device", "is_sampled", "expected"),
    [
        (70e6, "cpu", True, 6400),
        (500e6, "cpu", True, 3200),
        (70e9, "cpu", True, 800),
        (500e6, "cpu", False, 12_800),
        (500e6, "cuda", True, 12_800),
    ],
)
def test_token_count_falls_with_the_model_size(parameter_count, device, is_sampled, expected):
    model = SimpleNamespace(parameter_count=parameter_count, device=torch.device(device))
    assert compute_token_count(model, is_sampled=is_sampled) == expected


def test_say_name_needs_no_occurrence_of_its_token(model):
    recorded = cache.load_recorded_text(model, build_neuron_set(model))
    ids = recorded.text.ids
    token_id, other_id = [token_id for token_id in model.tokenizer.word_ids if token_id not in ids][:2]
    log_probs = tiny.get_reference_model("llama")(ids).logits.log_softmax(-1)[..., token_id].flatten()
    is_active = (log_probs > log_probs.quantile(0.95)).float()
    activity = select_above_threshold(torch.stack([is_active, is_active]), 0)
    names = find_output_names(model, recorded.predictions, activity, torch.tensor([token_id, other_id]), ids.numel())
    assert names[0].text == f"say{model.tokenizer.decode([token_id])}"
    assert names[1] is None


def test_unit_that_responds_to_any_inserted_word_gets_no_name():
    activations = torch.zeros(2, 6, 8)  # [unit, context, 2 phrases and 6 controls]
    activations[0, :, 1] = 1
    activations[1] = 1
    names = InsertedPhrases([" cat", " dog"], activations).find_names(torch.full((2,), 0.5), torch.zeros(2))
    assert names[0].text == "dog"
    assert names[1] is None


@pytest.mark.parametrize("corpus", [None, tiny.generate_documents(30)], ids=["sampled", "corpus"])
def test_cached_activity_and_predictions_match_transformers(model, corpus, cache_directory, monkeypatch):
    monkeypatch.setattr("microtome.sae.naming.sampling._MAX_BATCH_TOKEN_COUNT", 400)
    cache.load_recorded_text(model, build_neuron_set(model), corpus)
    recorded = cache.load_recorded_text(model, build_neuron_set(model), corpus)
    reference = tiny.get_reference_model("llama")
    captured = []
    with reference.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: captured.extend(inputs)):
        logits = reference(recorded.text.ids).logits

    units = torch.tensor([48 + 7, 48 + 3])
    signs = torch.tensor([1.0, -1.0])
    expected = (captured[0][..., [7, 3]] * signs * recorded.text.content_mask[..., None]).flatten(0, 1).T
    margins = expected - recorded.activity.thresholds[units, None]
    actual = recorded.activity.select_units(units, signs).to_dense(recorded.text.ids.numel())
    is_clear = margins.abs() > 1e-4
    torch.testing.assert_close(actual[is_clear], (expected * (margins > 0))[is_clear], rtol=0.01, atol=0)
    assert len(recorded.activity.values) / (3 * 48 * recorded.text.content_mask.sum()) == pytest.approx(0.05, abs=0.015)

    is_known = recorded.predictions.log_normalizers.isfinite()
    assert is_known.float().mean() > 0.7
    torch.testing.assert_close(recorded.predictions.log_normalizers[is_known], logits.logsumexp(-1)[is_known])


def test_cache_is_reused_and_keyed_by_weights_and_edits(model, cache_directory, monkeypatch):
    for variant in (model, model.bind_edits(Edit.zero("mlp_out.0")), tiny.get_model("qwen3")):
        cache.load_recorded_text(variant, build_neuron_set(variant))
    assert len(list(cache_directory.glob("*/*.safetensors"))) == 3
    monkeypatch.setattr(cache, "record_sampled_text", lambda *_: pytest.fail("The text was sampled again."))
    cache.load_recorded_text(model, build_neuron_set(model))


def test_truncated_cache_file_is_replaced(model, cache_directory):
    expected_ids = cache.load_recorded_text(model, build_neuron_set(model)).text.ids
    (file,) = cache_directory.glob("*/*.safetensors")
    byte_count = file.stat().st_size
    os.truncate(file, byte_count // 2)
    assert torch.equal(cache.load_recorded_text(model, build_neuron_set(model)).text.ids, expected_ids)
    assert file.stat().st_size == byte_count


def test_cache_evicts_least_recently_used_entry(model, cache_directory, monkeypatch):
    first, second, third = (replace(build_neuron_set(model), key=key) for key in "abc")
    cache.load_recorded_text(model, first)
    (first_file,) = cache_directory.glob("*/*.safetensors")
    cache.load_recorded_text(model, second)
    (second_file,) = set(cache_directory.glob("*/*.safetensors")) - {first_file}
    os.utime(first_file, (1, 1))
    os.utime(second_file, (2, 2))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2.5 * first_file.stat().st_size)
    cache.load_recorded_text(model, first)
    cache.load_recorded_text(model, third)
    assert first_file.exists()
    assert not second_file.exists()


def test_unwritable_cache_only_warns(model, cache_directory, caplog):
    cache_directory.write_text("a file in place of the directory")
    with caplog.at_level(logging.WARNING, "microtome"):
        assert len(cache.load_recorded_text(model, build_neuron_set(model)).text.ids)
    assert "MICROTOME_CACHE" in caplog.text


def test_browser_shows_names_as_automatic_and_labels_override_them(model, open_report, tmp_path):
    token_ids = [model.tokenizer.encode(word)[0] for word in (" the", " and")]
    embeddings = model.embedding_weight[token_ids]
    site = Site("resid_pre", 0)
    bias = -0.95 * embeddings.square().sum(1)  # each feature fires at its token alone
    coder = SparseCoder(site, (site,), embeddings, bias, embeddings, torch.zeros(32))
    (tmp_path / "labels.csv").write_text("feature,label\n1,conjunction\n")
    dictionary = microtome.Dictionary((coder,), ModelFingerprint.from_model(model), directory=tmp_path)
    result = microtome.browse(model, dictionary, tiny.generate_documents(), tokens=4000)
    assert result.table()["automatic_name"].tolist() == ["the", "and"]

    page = open_report(result)
    assert microtome.load_result(tmp_path / result.kind).names == result.names
    page.locator(".sidebar .feature").first.click()
    expect(page.locator(".automatic-name")).to_contain_text("Automatic name: the (score")
    expect(page.locator(".sidebar .feature")).to_have_text(["0 the", "1 conjunction"])
    expect(page.locator(".sidebar .feature i")).to_have_count(1)
