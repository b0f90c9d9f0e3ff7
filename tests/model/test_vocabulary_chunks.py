"""Computations over chunks of the vocabulary equal those on whole rows of logits."""

import pytest
import tiny
import torch
from hooks import assert_close
from torch.distributions import Categorical, kl_divergence

from microtome.causal.model_differences import accumulate_kl, build_kl_readout
from microtome.model import vocabulary_chunks
from microtome.sae.logit_effects import find_improbable_tokens, find_top_logit_effects


@pytest.fixture
def small_chunks(monkeypatch):
    """The tiny vocabulary has 1,105 tokens, so its last chunk has 5."""
    monkeypatch.setattr(vocabulary_chunks, "_CPU_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(vocabulary_chunks, "_MIN_CHUNK_SIZE", 100)


def compute_expected_kl(reference_logits, logits):
    return kl_divergence(Categorical(logits=reference_logits.double()), Categorical(logits=logits.double()))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("difference_scale", [0.003, 1, 30])
def test_kl_is_accurate_for_logits_far_from_zero(seed, difference_scale):
    generator = torch.Generator().manual_seed(seed)
    reference_logits, differences = torch.randn(2, 6, 5000, generator=generator)
    reference_logits = 4 * reference_logits - 100
    logits = reference_logits + difference_scale * differences + 20
    chunk_size = int(torch.randint(50, 5000, (), generator=generator))
    kl = accumulate_kl(zip(reference_logits.split(chunk_size, 1), logits.split(chunk_size, 1), strict=True))
    torch.testing.assert_close(kl.double(), compute_expected_kl(reference_logits, logits), atol=1e-6, rtol=1e-5)


def test_kl_of_equal_logits_is_exactly_zero():
    chunks = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).split(70, 1)
    assert not accumulate_kl(zip(chunks, chunks, strict=True)).any()


@pytest.mark.usefixtures("small_chunks")
def test_kl_readout_has_the_values_and_gradients_of_a_softmax():
    model = tiny.get_model("gemma2")
    reference_final, final = torch.randn(2, 3, model.d_model, generator=torch.Generator().manual_seed(0))
    reference_logits = model.unembed(reference_final)
    rows = torch.tensor([2, 0, 2])
    readout = build_kl_readout(model, torch.ones(3, 1, dtype=torch.bool), reference_logits)
    kl = readout.score(final.requires_grad_(), rows, torch.zeros_like(rows))
    expected_kl = compute_expected_kl(reference_logits[rows], model.unembed(final)).float()
    assert_close(kl.detach(), expected_kl.detach())
    assert_close(torch.autograd.grad(kl.sum(), final)[0], torch.autograd.grad(expected_kl.sum(), final)[0])


@pytest.mark.usefixtures("small_chunks")
def test_top_logit_tokens_match_a_full_ranking():
    model = tiny.get_model("llama")
    directions = torch.randn(300, model.d_model, generator=torch.Generator().manual_seed(0))
    logits = (directions * model.final_norm.gain) @ model.unembedding_weight.T
    improbable_ids = find_improbable_tokens(model)
    _, token_ids = find_top_logit_effects(model, directions, 8)
    for sign_index, sign in enumerate((1, -1)):
        signed_logits = (sign * logits).index_fill(1, improbable_ids, -torch.inf)
        assert_close(signed_logits.gather(1, token_ids[:, sign_index]), signed_logits.topk(8).values)
