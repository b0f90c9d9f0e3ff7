"""A sweep equals one run per intervention, however its passes are planned and packed."""

from collections import Counter
from itertools import combinations
from unittest.mock import patch

import pytest
import tiny
import torch
from edited_models import load_hooked
from hooks import assert_close
from hypothesis import given
from hypothesis import strategies as st

import microtome
from microtome import Edit, InputError
from microtome.model.forward import ForwardPass
from microtome.model.layout import TokenLayout

ROWS = [[0, *range(40, 59)], [0, 40, 41, 42, 300], [0, 40, 41, 90, 91, 92, 93, 94, 95]]

# Many of these are merged into one batched edit when they share a pass. The additions share one vector for that reason.
ADDED_VECTOR = torch.ones(8)
MERGEABLE_EDITS = [
    *(Edit.zero("z.1", heads=heads) for heads in (0, 1, [1, 2], [0, 3])),
    *(Edit.add("z.1", ADDED_VECTOR, heads=head) for head in (1, 2)),
    *(Edit.set(f"z.{layer}", 2.0, heads=1, positions=-1) for layer in range(3)),
    Edit.apply("z.1", torch.square, rows=1),
    Edit.zero("mlp_out.0", positions=2),
]


def select_logits(logits):
    return logits[:, :9]


def assert_sweep_matches_runs(model, rows, interventions):
    expected = [select_logits(model.run(rows, edits=edits).next_logits) for edits in interventions]
    assert_close(microtome.sweep(model, rows, interventions, select_logits).values, torch.stack(expected))


def test_sweep_of_every_site_matches_single_runs(family):
    model = tiny.get_model(family)
    source_rows = [[0, *(token_id + 7 for token_id in row[1:])] for row in ROWS]
    source_trace = model.run(source_rows, model.sites)
    interventions = [[], [Edit.zero("z.0", heads=1, rows=2), Edit.zero("mlp_out.2", positions=3)]]
    for site in model.sites:
        interventions.append([Edit.apply(site, lambda activations: activations / 2)])
        interventions.append([Edit.patch(site, source_trace[site], positions=[-2, -1])])
    assert_sweep_matches_runs(model, ROWS, interventions)


@given(
    rows=st.lists(st.lists(st.integers(5, 7), min_size=3, max_size=14), min_size=1, max_size=5),
    site_name=st.sampled_from(["resid_pre", "q", "k", "v", "pattern", "z", "neurons", "mlp_out"]),
    layer=st.integers(0, 2),
    positions=st.sampled_from([None, 0, 2, -1, slice(1, 3), slice(-2, None)]),
    family=st.sampled_from(["neox", "mistral", "phi3"]),
)
def test_sweep_is_exact_for_any_shared_prefixes(rows, site_name, layer, positions, family):
    edit = Edit.zero(f"{site_name}.{layer}", positions=positions, heads=[0, 1])
    assert_sweep_matches_runs(tiny.get_model(family), rows, [edit, edit])


@given(
    interventions=st.lists(st.lists(st.sampled_from(MERGEABLE_EDITS), max_size=4), min_size=2, max_size=8),
    min_efficient_tokens=st.sampled_from([0, 999]),
)
def test_merged_edits_keep_their_order(interventions, min_efficient_tokens):
    """A large `min_efficient_tokens` packs interventions with different first layers into one pass."""
    with patch("microtome.model.batch_sweep.compute_min_efficient_tokens", return_value=min_efficient_tokens):
        assert_sweep_matches_runs(tiny.get_model("gpt2"), ROWS, interventions)


def list_subsets(edits):
    return [list(subset) for size in range(len(edits) + 1) for subset in combinations(edits, size)]


@pytest.mark.parametrize("backend", ["fused", "hooked"])
@pytest.mark.parametrize("has_bound_edit", [False, True])
def test_interventions_with_common_edits_match_single_runs(backend, has_bound_edit):
    model = tiny.get_model("llama") if backend == "fused" else load_hooked(tiny.get_reference_model("llama"))
    if has_bound_edit:
        model = model.bind_edits(Edit.add("resid_pre", torch.linspace(-1, 1, model.d_model)))
    edits = [
        Edit.zero("z.0", heads=1),
        Edit.set("resid_pre.1", 0.5, heads=3),
        Edit.zero("mlp_out.1", positions=3),
        Edit.zero("k.2", heads=0),
        Edit.zero("z.2", heads=2),
    ]
    assert_sweep_matches_runs(model, ROWS, list_subsets(edits))


def test_common_edits_are_computed_once(monkeypatch):
    model = tiny.get_model("gpt2")
    token_counts = Counter()
    run_layer = ForwardPass._run_layer

    def count_tokens(forward_pass, layer, resid):
        token_counts[layer] += len(resid)
        return run_layer(forward_pass, layer, resid)

    monkeypatch.setattr(ForwardPass, "_run_layer", count_tokens)
    interventions = [[Edit.zero("z.0", heads=0), Edit.zero("z.2", heads=head)] for head in range(4)]
    microtome.sweep(model, [ROWS[1]], interventions, select_logits)
    # The baseline has 5 tokens, and each variant recomputes 4.
    assert token_counts == {0: 5 + 4, 1: 5 + 4, 2: 5 + 4 * 4}


def test_low_memory_splits_a_sweep_and_rejects_large_recordings(monkeypatch):
    model = tiny.get_model("llama")
    edits = [Edit.zero("z.1", heads=head) for head in range(4)]
    expected = microtome.sweep(model, ROWS, edits, select_logits).values
    for module in ("batching", "devices"):
        monkeypatch.setattr(f"microtome.model.{module}.get_free_memory", lambda device: 200_000)
    assert_close(microtome.sweep(model, ROWS, edits, select_logits).values, expected)
    with pytest.raises(InputError, match="GB is free"):
        model.run(ROWS * 20, "neurons")


def test_token_layout_matches_its_documented_example():
    layout = TokenLayout(
        rows=torch.arange(2),
        recompute_mask=torch.tensor([[0, 1, 1, 1], [0, 1, 1, 0]], dtype=torch.bool),
        device=torch.device("cpu"),
        cache_indices=torch.tensor([[0, 1, 2, 3], [4, 5, 6, 0]]),
        cache_size=7,
        shared_prefix_sequences=torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]),
    )
    assert layout.token_indices.rows.tolist() == [0, 0, 0, 1]
    assert layout.token_indices.positions.tolist() == [1, 2, 3, 2]
    assert layout.flat_indices[layout.recompute_mask].tolist() == [0, 1, 2, 0, 3]
    assert layout.table_indices.tolist() == [[0, 7, 8, 9], [4, 7, 10, 0]]


@pytest.mark.parametrize("free_memory", [10**9, 200_000])
def test_per_token_values_match_single_runs_in_row_order(monkeypatch, free_memory):
    model = tiny.get_model("llama")
    tokens = model.tokenize([ROWS[1], ROWS[0], ROWS[2]])
    scored = tokens.content_token_mask.clone()
    scored[2] = False
    readout = microtome.Readout(scored, lambda final, *_: select_logits(model.unembed(final)))
    edits = [Edit.zero("z.1", heads=1, positions=3), Edit.zero("mlp_out.0")]
    expected = torch.stack([select_logits(model.run(tokens, edits=edit).logits[scored]) for edit in [*edits, []]])
    monkeypatch.setattr("microtome.model.batching.get_free_memory", lambda device: free_memory)
    result = microtome.sweep(model, tokens, edits, readout, per_token=True)
    assert_close(result.by_token.values, expected[:-1])
    assert_close(result.by_token.baseline, expected[-1])
    assert_close(readout.compute_token_scores(model, model.run(tokens).final), expected[-1])
    assert torch.equal(result.values, microtome.sweep(model, tokens, edits, readout).values)
    with pytest.raises(InputError, match="needs a Readout"):
        microtome.sweep(model, tokens, edits, select_logits, per_token=True)
