"""Sampling in `Model.generate`."""

import pytest
import tiny
import torch
from edited_models import get_model_on_backend

from microtome import InputError
from microtome.model.sampling import sample_tokens

ROWS = [[0, 40, 41, 42, 300], [0, *range(40, 55)], [0, 40, 41, 90, 91, 92, 93, 94, 95]]


def test_generate_samples_rows_independently():
    model = tiny.get_model("gpt2")
    options = {"max_tokens": 5, "temperature": 1, "seed": 3}
    samples = model.generate([ROWS[0]] * 8, **options)
    assert len(set(samples)) == 8
    assert model.generate([ROWS[1], ROWS[0], ROWS[0]], **options)[1:] == samples[:2]
    assert len(set(model.generate([ROWS[0]] * 3, share_draws=True, **options))) == 1
    assert model.generate(ROWS, max_tokens=2, temperature=1e-37) == model.generate(ROWS, max_tokens=2)
    for seed in (2**64, 1.5):
        with pytest.raises(InputError, match="`seed`"):
            model.generate(ROWS, seed=seed)


def test_sampled_tokens_follow_the_models_distribution():
    model = tiny.get_model("gpt2")
    probabilities = (model.run([[0, 40]]).next_logits[0] / 0.3).softmax(-1)
    samples = model.generate([[0, 40]] * 1000, max_tokens=1, temperature=0.3)
    frequency = samples.count(model.tokenizer.decode([int(probabilities.argmax())])) / 1000
    assert frequency == pytest.approx(float(probabilities.max()), abs=0.04)


@pytest.mark.parametrize("vocabulary_size", [3, 256, 700])
def test_sampled_token_inverts_the_cumulative_distribution(vocabulary_size):
    generator = torch.Generator().manual_seed(vocabulary_size)
    logits = 3 * torch.randn(200, vocabulary_size, generator=generator, dtype=torch.float64)
    logits[:, -1] = -torch.inf
    draws = torch.rand(200, generator=generator, dtype=torch.float64)
    expected_ids = torch.searchsorted((logits / 0.7).softmax(1).cumsum(1), draws[:, None])[:, 0]
    original_logits = logits.clone()
    assert torch.equal(sample_tokens(logits, 0.7, draws), expected_ids)
    assert torch.equal(logits, original_logits)
    assert sample_tokens(logits.float(), 0.7, torch.ones(200)).max() < vocabulary_size - 1


@pytest.mark.parametrize("share_draws", [False, True])
def test_list_of_seeds_equals_one_call_for_each(share_draws):
    model = get_model_on_backend("gpt2", "fused")
    options = {"max_tokens": 5, "temperature": 1, "share_draws": share_draws}
    expected = [text for seed in (3, 4) for text in model.generate([ROWS[0]] * 2, seed=seed, **options)]
    assert model.generate([ROWS[0]] * 4, seed=[3, 3, 4, 4], **options) == expected
    with pytest.raises(InputError, match="`seed` has 2 entries for 4 prompts"):
        model.generate([ROWS[0]] * 4, seed=[3, 4])
