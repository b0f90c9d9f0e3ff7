"""Chunked softmax statistics equal those of the whole logits."""

import pytest
import tiny
import torch

from microtome.model import compute_logit_statistics, vocabulary_chunks


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(vocabulary_chunks, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(vocabulary_chunks, "_MIN_CHUNK_SIZE", 37)


def test_statistics_and_gradients_match_the_full_softmax(family):
    model = tiny.get_model(family)
    generator = torch.Generator().manual_seed(0)
    final = (5 * torch.randn(6, model.d_model, generator=generator)).requires_grad_()
    logits = model.unembed(final)
    boundary_ids = torch.tensor([0, 36, 37, model.vocabulary_size - 1]).expand(6, -1)
    target_ids = torch.cat([logits.argmax(1, keepdim=True), boundary_ids], 1)
    expected = logits.log_softmax(1).gather(1, target_ids)

    statistics = compute_logit_statistics(model, final, target_ids)
    torch.testing.assert_close(statistics.log_probabilities, expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(statistics.is_top, target_ids == target_ids[:, :1])
    gradients = [torch.autograd.grad(values.sum(), final) for values in (statistics.log_probabilities, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    statistics = compute_logit_statistics(model, final.detach(), with_entropy=True)
    torch.testing.assert_close(statistics.log_normalizers, logits.logsumexp(1))
    torch.testing.assert_close(statistics.entropies, torch.special.entr(logits.softmax(1)).sum(1), atol=1e-4, rtol=0)


def test_a_chunk_of_impossible_tokens_adds_nothing(monkeypatch):
    model = tiny.get_model("gpt2")
    bias = torch.zeros(model.vocabulary_size)
    bias[37:74] = -torch.inf
    monkeypatch.setattr(model.network.unembedding, "bias", bias)
    final = torch.ones(2, model.d_model)
    expected = model.unembed(final).logsumexp(1)
    torch.testing.assert_close(compute_logit_statistics(model, final).log_normalizers, expected)
