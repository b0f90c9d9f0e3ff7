"""The chunked statistics of a lens equal those of the whole distributions."""

import pytest
import tiny
import torch
from torch.testing import assert_close

from microtome.lens import lens_statistics
from microtome.lens.layer_logits import compute_lens_logits, record_residual_streams
from microtome.lens.tuned import TunedLens
from microtome.model import ModelFingerprint


@pytest.mark.parametrize(("family", "chunk_size"), [("gpt2", 3), ("gemma2", 200), ("llama", 10**6)])
def test_chunked_statistics_equal_those_of_dense_logits(monkeypatch, family, chunk_size):
    monkeypatch.setattr("microtome.model.vocabulary_chunks._CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("microtome.model.vocabulary_chunks._MIN_CHUNK_SIZE", 1)
    monkeypatch.setattr(lens_statistics, "_CPU_CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(lens_statistics, "_CPU_VECTOR_COUNT", 30)
    monkeypatch.setattr(lens_statistics, "_TRANSLATED_TOKEN_COUNT", 5)
    model = tiny.get_model(family)
    generator = torch.Generator().manual_seed(0)
    residuals = record_residual_streams(model, model.tokenize("one two three four five six"))[:, 0]
    target_ids = torch.randint(model.vocabulary_size, residuals.shape[1:2], generator=generator)
    weights = torch.randn(model.n_layers, model.d_model, model.d_model, generator=generator)
    lenses = [None, TunedLens(weights, weights[:, 0].clone(), ModelFingerprint.from_model(model))]

    statistics = lens_statistics.compute_lens_statistics(model, residuals, lenses, target_ids, top_count=5)
    for lens, actual in zip(lenses, statistics, strict=True):
        logits = torch.stack([compute_lens_logits(model, row, values, lens) for row, values in enumerate(residuals)], 1)
        log_probabilities = logits.log_softmax(-1)  # [token, row, vocabulary]
        output = log_probabilities[:, -1:]
        targets = log_probabilities.take_along_dim(target_ids[:, None, None], -1)
        assert_close(actual.top_ids, logits.topk(5).indices)
        assert_close(actual.top_log_probabilities, log_probabilities.topk(5).values)
        assert_close(actual.entropy, -(log_probabilities.exp() * log_probabilities).sum(-1))
        assert_close(actual.kl, (output.exp() * (output - log_probabilities)).sum(-1))
        assert_close(actual.target_log_probabilities, targets[..., 0])
        assert_close(actual.target_ranks, (log_probabilities > targets).sum(-1) + 1)
