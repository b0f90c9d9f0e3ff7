"""The edges do not depend on where the forward and backward passes meet, or on how their rows are batched."""

import pytest
import tiny
import torch
from edited_models import sample_tensor
from hooks import assert_close

from microtome import Edit
from microtome.graphs import edges, vector_batches
from microtome.graphs.contrastive_bases import create_basis
from microtome.graphs.targets import choose_targets

PROMPT = "one two three four five six"
BASELINE = "one seven three four five six"
CPU = torch.device("cpu")


@torch.no_grad()
def assert_every_split_gives_the_same_edges(monkeypatch, model, dictionary, baseline):
    """The reference is the backward pass alone, in one block, with the pattern applied between both projections."""
    basis = create_basis(model, model.tokenize(PROMPT), dictionary, baseline and model.tokenize(baseline))
    logits = basis.linearized.next_logits
    targets = choose_targets(model, PROMPT, logits, None, None, baseline_logits=basis.baseline_logits)
    selection = edges.select_nodes(basis, targets, 40)
    monkeypatch.setattr(edges, "select_nodes", lambda *_: selection)

    def compute_edges(split_layer, limits):
        monkeypatch.setattr(edges, "_select_split_layer", lambda *_: split_layer)
        monkeypatch.setattr(vector_batches, "_CPU_LIMITS", vector_batches._VectorLimits(*limits))
        return edges.compute_attribution_matrix(basis, targets, 40).edges

    with monkeypatch.context() as context:
        context.setattr(type(basis.linearized.get_attention(0)), "has_inner_edits", True)
        expected = compute_edges(basis.first_layer, (1000, 1000))
    for split_layer in range(basis.first_layer, model.n_layers):
        assert_close(compute_edges(split_layer, (8, 60)), expected)


@pytest.mark.parametrize("baseline", [None, BASELINE])
def test_split_layer_changes_no_edge_of_a_transcoder(monkeypatch, family, baseline):
    transcoder = tiny.build_transcoder(family, writes="mlp_out_raw", skip=True)
    assert_every_split_gives_the_same_edges(monkeypatch, tiny.get_model(family), transcoder, baseline)


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
@pytest.mark.parametrize("inner_names", [(), ("attn_in", "v", "z")])
def test_split_layer_changes_no_edge_under_bound_edits(monkeypatch, family, inner_names):
    model = tiny.get_model(family)
    names = ["resid_pre", "attn_out_raw", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post", *inner_names]
    edits = [
        Edit.ablate_direction(site, sample_tensor(*model.get_site_shape(site), seed=seed), positions=[2, -1])
        for seed, site in enumerate(model.filter_sites(*names))
    ]
    edited_model = model.bind_edits([*edits, Edit.set("pattern.1", 0.2, heads=0)])
    transcoder = tiny.build_transcoder(family, writes="mlp_out_raw", skip=True)
    assert_every_split_gives_the_same_edges(monkeypatch, edited_model, transcoder, None)


@pytest.mark.parametrize("seed", range(5))
def test_batches_have_every_row_once_and_a_bounded_vector_count(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(3000, generator=generator)
    counts_by_row = torch.randint(1, 2 + 50 * seed, rows.shape, generator=generator)
    batches = vector_batches.split_rows(rows, counts_by_row[rows], CPU)
    blocks = [block for batch in batches for block in batch]
    assert torch.equal(torch.cat(blocks).sort().values, torch.arange(3000))
    assert all(torch.equal(block, rows[torch.isin(rows, block)]) for block in blocks)
    for batch in batches:
        vector_count = sum(len(block) * counts_by_row[block].max() for block in batch)
        assert vector_count <= vector_batches._CPU_LIMITS.max_per_batch + counts_by_row.max()


def test_passes_meet_between_the_first_and_the_last_layer_unless_memory_is_limited(monkeypatch):
    model = tiny.get_model("gpt2")
    basis = create_basis(model, model.tokenize(PROMPT), tiny.build_transcoder("gpt2"))
    targets = choose_targets(model, PROMPT, basis.linearized.next_logits, None, None)
    split_layers = []
    monkeypatch.setattr(edges, "propagate_sources", lambda *arguments: split_layers.append(arguments[3]) or [])
    edges.compute_attribution_matrix(basis, targets, 1000)
    monkeypatch.setattr(edges, "_MAX_FORWARD_ELEMENT_COUNT", 0)
    edges.compute_attribution_matrix(basis, targets, 1000)
    assert split_layers[0] > split_layers[1] == 0
