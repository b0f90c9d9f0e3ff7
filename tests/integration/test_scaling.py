"""The work and the output of an analysis grow linearly with the number of heads. Everything is counted, not timed."""

import cProfile
import pstats
from functools import cache
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import tiny
from hooks import assert_close

import microtome
from microtome import InputError
from microtome.causal.patching import streaming
from microtome.causal.patching.patcher import Patcher
from microtome.model import Edit, devices
from microtome.model.forward import ForwardPass

LAYER_COUNT = 8
HEAD_COUNTS = (2, 32, 64)
PAIRS = [{"clean": "one two three", "corrupt": "one two five", "answer": " four", "wrong": " six"}]
# From the first interval of `HEAD_COUNTS` to the second, a quadratic cost per added head grows by a factor of 2.8.
MAX_MARGINAL_COST_RATIO = 1.3
# Per added head. It absorbs differences between the models' findings, where that cost is near zero.
MARGINAL_COST_TOLERANCES = {"Python calls": 50, "saved bytes": 100}

ANALYSES = {
    "patch": lambda model: microtome.patch(model, PAIRS),
    "estimate": lambda model: microtome.patch(model, PAIRS, by="head-position", method="attribution"),
    "paths": lambda model: microtome.patch(model, PAIRS, into=["7.0", "logits"]),
    "ablate": lambda model: microtome.ablate(model, PAIRS, method="zero"),
    "direct": lambda model: microtome.direct(model, PAIRS),
    "attention": lambda model: microtome.attention(model, "one two three"),
    "diff": lambda model: microtome.compare_models(model, model.bind_edits(Edit.zero("z.6")), ["one two three"]),
}


@cache
def get_model(head_count):
    options = {"num_attention_heads": head_count, "num_key_value_heads": 2, "head_dim": 2, "hidden_size": 64}
    hf_model = tiny.build_reference_model("llama", num_hidden_layers=LAYER_COUNT, intermediate_size=8, **options)
    return microtome.load(hf_model, tiny.get_tokenizer(), device="cpu")


def measure_costs(run_analysis, head_count, output_directory):
    model = get_model(head_count)
    with cProfile.Profile() as profile:
        run_analysis(model).save(output_directory)
    saved_bytes = sum(path.stat().st_size for path in output_directory.iterdir())
    return {"Python calls": pstats.Stats(profile).total_calls, "saved bytes": saved_bytes}


def list_superlinear_costs(run_analysis, output_directory):
    run_analysis(get_model(HEAD_COUNTS[0])).save(output_directory / "warm-up")  # imports modules and fills caches
    costs = {count: measure_costs(run_analysis, count, output_directory / str(count)) for count in HEAD_COUNTS}
    superlinear_costs = []
    for name, tolerance in MARGINAL_COST_TOLERANCES.items():
        first_marginal_cost, second_marginal_cost = (
            (costs[high][name] - costs[low][name]) / (LAYER_COUNT * (high - low)) for low, high in pairwise(HEAD_COUNTS)
        )
        if second_marginal_cost > MAX_MARGINAL_COST_RATIO * max(first_marginal_cost, 0) + tolerance:
            superlinear_costs.append(name)
    return superlinear_costs


@pytest.mark.parametrize("name", ANALYSES)
def test_costs_grow_linearly_with_the_head_count(name, tmp_path):
    assert not list_superlinear_costs(ANALYSES[name], tmp_path)


def test_loop_over_pairs_of_heads_is_detected(tmp_path):
    def run_quadratic_analysis(model):
        heads = model.all_heads()
        assert all(max(first, second) for first in heads for second in heads)
        return microtome.direct(model, PAIRS)

    assert list_superlinear_costs(run_quadratic_analysis, tmp_path) == ["Python calls"]


def test_path_patching_runs_the_baseline_once_for_all_senders(monkeypatch):
    pass_counts = dict.fromkeys(HEAD_COUNTS[:2], 0)
    compute_final = ForwardPass.compute_final

    def count_pass(forward_pass, *arguments):
        pass_counts[forward_pass.network.blocks[0].n_heads] += 1
        return compute_final(forward_pass, *arguments)

    monkeypatch.setattr(ForwardPass, "compute_final", count_pass)
    for head_count in pass_counts:
        microtome.patch(get_model(head_count), PAIRS, into=["logits"])
    assert len(set(pass_counts.values()) - {0}) == 1


def test_stream_of_a_deep_model_shares_sweeps_and_yields_every_layer(monkeypatch):
    model = get_model(HEAD_COUNTS[0])
    expected_effect = microtome.patch(model, PAIRS).effect
    monkeypatch.setattr(streaming, "_MAX_SWEEP_COUNT", 3)
    with patch.object(Patcher, "patch_examples", autospec=True, side_effect=Patcher.patch_examples) as run_sweep:
        updates = list(microtome.patch_stream(model, PAIRS))
    assert run_sweep.call_count == 3
    for layer, update in zip(range(LAYER_COUNT), updates, strict=True):
        assert_close(update.effect[: layer + 1], expected_effect[: layer + 1])
        assert np.isnan(update.effect[layer + 1 :]).all()
        assert (update.result is None) == (layer < LAYER_COUNT - 1)
    assert_close(updates[-1].result.effect, expected_effect)


@pytest.mark.parametrize("run_analysis", [microtome.patch, microtome.ablate, microtome.direct])
def test_grid_that_exceeds_memory_is_refused_before_any_pass(run_analysis, monkeypatch):
    model = get_model(HEAD_COUNTS[-1])
    monkeypatch.setattr(devices, "get_available_host_memory", lambda: 10**7)
    monkeypatch.setattr(ForwardPass, "run_layers", lambda *_: pytest.fail("The model ran."))
    with pytest.raises(InputError, match=r"A grid of \d+ cells on 1,000 prompts needs .* GB.*Pass fewer"):
        run_analysis(model, PAIRS * 1000)
