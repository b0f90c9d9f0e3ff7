"""The attention viewer: the precision of its weights, right-to-left text, and the page's selection."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from playwright.sync_api import expect

import microtome
from microtome.heads.attention import encoding, weight_storage
from microtome.heads.attention.encoding import quantize_weights
from microtome.heads.attention.result import AttentionPatterns

SELECTION_MODULE = "microtome/report/static/selection.js"
VERSION_1_RESULT = Path(__file__).parents[1] / "fixtures/version_1/results/attention"
READ_TOOLTIPS = """(tokens) => tokens.map((token) => {
    token.dispatchEvent(new PointerEvent("pointermove"));
    return document.querySelector("#tip").textContent;
})"""
# Returns the left edge of the first occurrence of each of `texts` in an element's only text node.
FIND_LEFT_EDGES = """(element, texts) => texts.map((text) => {
    const range = new Range();
    const offset = element.textContent.indexOf(text);
    range.setStart(element.firstChild, offset);
    range.setEnd(element.firstChild, offset + text.length);
    return range.getBoundingClientRect().left;
})"""


@pytest.fixture(scope="module")
def attention_result():
    return microtome.attention(tiny.get_model("gpt2"), "one two three one two")


def replace_with_uniform_attention(result, tokens):
    weights = np.tri(len(tokens)) / np.arange(1, len(tokens) + 1)[:, None]
    return replace(result, patterns=AttentionPatterns(tokens, [0], weights[None, None].astype(np.float16)), scores={})


def read_tooltip_weight(page):
    return float(page.locator("#tip").text_content().rpartition(": ")[2])


@pytest.mark.parametrize("scale", [1, 0.6, -2, 500])
def test_quantization_preserves_each_weight_and_row_sum(scale):
    unnormalized_weights = np.tril(np.random.default_rng(0).lognormal(size=(700, 700)))
    weights = scale * unnormalized_weights / unnormalized_weights.sum(-1, keepdims=True)
    steps, steps_per_unit = quantize_weights(weights, max_steps_per_unit=10_000)
    tolerance = 1e-4 * max(1, abs(scale))
    np.testing.assert_allclose(steps / steps_per_unit, weights, rtol=0, atol=tolerance)
    np.testing.assert_allclose(steps.sum(-1) / steps_per_unit, scale, rtol=0, atol=tolerance)
    assert not np.triu(steps, 1).any()


def test_the_displayed_weights_of_a_long_row_sum_to_one(attention_result, open_report):
    # In 8 bits, each of these weights would be rounded to 0.
    page = open_report(replace_with_uniform_attention(attention_result, ["a"] * 600))
    tooltips = page.locator(".viewer .token").evaluate_all(READ_TOOLTIPS)
    assert sum(float(text.rpartition(": ")[2]) for text in tooltips) == pytest.approx(1, abs=1e-3)


def build_random_patterns(layer_count, head_count, token_count):
    shape = (layer_count, head_count, token_count, token_count)
    weights = np.tril(np.random.default_rng(0).lognormal(sigma=2, size=shape))
    weights /= weights.sum(-1, keepdims=True)
    return AttentionPatterns(["a"] * token_count, list(range(layer_count)), weights.astype(np.float16))


@pytest.mark.parametrize("max_bytes", [2_000, 10_000, 30_000])
def test_encoded_patterns_stay_within_the_limit(monkeypatch, max_bytes):
    monkeypatch.setattr(encoding, "MAX_PATTERN_BYTES", max_bytes)
    encoded_patterns = encoding.encode_patterns(build_random_patterns(2, 4, 100))
    assert len(encoded_patterns) == 8
    assert sum(len(pattern["steps"]) for pattern in encoded_patterns.values()) <= max_bytes


@pytest.mark.parametrize("is_causal", [True, False])
def test_coarse_weights_are_within_their_displayed_error(attention_result, open_report, monkeypatch, is_causal):
    monkeypatch.setattr(encoding, "MAX_PATTERN_BYTES", 400)
    patterns = build_random_patterns(1, 1, 30)
    if not is_causal:
        patterns.weights[0, 0, 0, 5] = -0.5
    page = open_report(replace(attention_result, patterns=patterns, scores={}))
    expect(page.locator("section .method")).to_contain_text("the weights of 1 head are rounded")
    tooltips = page.locator(".viewer .token").evaluate_all(READ_TOOLTIPS)
    weights, errors = np.array([text.rpartition(": ")[2].split(" ± ") for text in tooltips], float).T
    assert weights.any()
    assert (abs(weights - patterns.weights[0, 0, -1]) <= errors + 1e-6).all()


def test_a_grid_of_many_heads_draws_only_its_visible_thumbnails(attention_result, open_report):
    page = open_report(replace(attention_result, patterns=build_random_patterns(32, 40, 3), scores={}))
    page.get_by_label("Head", exact=True).select_option("31.39")
    page.wait_for_selector('[aria-label="Head 31.39"] canvas')
    assert page.locator(".thumbnails button:empty").count() > 100


def test_large_weights_are_saved_compressed_and_exactly(attention_result, tmp_path, monkeypatch):
    assert json.loads(attention_result.to_json())["format_version"] == 1
    monkeypatch.setattr(weight_storage, "_MIN_COMPRESSED_BYTES", 0)
    patterns = build_random_patterns(2, 3, 100)
    patterns.weights[1, 2] = np.nan
    replace(attention_result, patterns=patterns, scores={}).save(tmp_path)
    np.testing.assert_array_equal(microtome.load_result(tmp_path).patterns.weights, patterns.weights, strict=True)
    assert json.loads((tmp_path / "result.json").read_text())["format_version"] == 2
    (arrays_file,) = tmp_path.glob("*.safetensors")
    assert arrays_file.stat().st_size < patterns.weights.nbytes / 2

    arrays_file.write_bytes(arrays_file.read_bytes()[:-500] + bytes(500))
    with pytest.raises(microtome.InputError, match="compressed attention weights are damaged"):
        microtome.load_result(tmp_path)


def test_the_keyboard_reads_the_weights_of_a_version_1_result(open_report):
    result = microtome.load_result(VERSION_1_RESULT)
    page = open_report(result)
    page.locator(".thumbnails").press("End")
    page.keyboard.press("Enter")
    expect(page.locator(".viewer svg")).to_contain_text("head 1.3")
    for expected_weight in result.patterns.weights[1, 3, -1].tolist():
        page.locator(".viewer .tokens").press("ArrowRight")
        assert read_tooltip_weight(page) == pytest.approx(expected_weight, abs=6e-4)


def test_hebrew_reads_from_right_to_left_and_the_arrow_points_to_the_key(attention_result, open_report):
    page = open_report(replace_with_uniform_attention(attention_result, ["שלום", " עולם"]))
    first_token, second_token = page.locator(".viewer .token").all()
    assert first_token.bounding_box()["x"] > second_token.bounding_box()["x"]
    first_token.hover()
    for selector in ("#tip", ".viewer .status"):
        left_edges = page.locator(selector).evaluate(FIND_LEFT_EDGES, ["עולם", "→", "שלום", "0.5"])
        assert left_edges == sorted(left_edges)


def test_the_viewer_follows_and_announces_the_selection(attention_result, open_report):
    page = open_report(attention_result)
    page.evaluate(
        """async (specifier) => {
            const selection = await import(specifier);
            selection.selectKey("2.1@3");
            selection.selectKey("mlp.0");
            selection.selectKey("token.99");
            window.announcedTargets = [];
            selection.subscribeToUserSelection((targets) => announcedTargets.push(...targets));
        }""",
        SELECTION_MODULE,
    )
    expect(page.get_by_label("Head", exact=True)).to_have_value("2.1")
    expect(page.locator(".thumbnails [aria-pressed=true]")).to_have_accessible_name("Head 2.1")
    expect(page.locator(".viewer .status")).to_contain_text("(3) → ")

    page.locator(".viewer .token").nth(2).click()
    page.get_by_role("button", name="Head 1.3").click()
    expected_targets = [{"kind": "token", "position": 2}, {"kind": "head", "layer": 1, "index": 3}]
    assert page.evaluate("announcedTargets") == expected_targets

    expect(page.locator(".viewer svg")).to_contain_text("head 1.3")
    with page.expect_download() as download:
        page.locator(".viewer").get_by_role("button", name="Save SVG").click()
    assert download.value.suggested_filename.endswith("attention-of-head-1.3.svg")
    assert "The outlined row is the query ·two (2)." in download.value.path().read_text()
