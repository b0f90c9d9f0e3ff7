"""The dictionary trainer, on synthetic activations that are sparse combinations of known features."""

from functools import partial

import pytest
import torch
from hooks import assert_close
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize, pad

from microtome.data.activations import ActivationScale
from microtome.model import Site, select_top_k
from microtome.sae.training.config import DictionaryTrainingConfig
from microtome.sae.training.trainer import DictionaryTrainer
from microtome.sae.training.variants import VARIANTS

SITE = Site("resid_post", 0)
CPU = torch.device("cpu")
BATCH_SIZE = 256
ACTIVATION_DIM = 24
FEATURE_COUNT = 40
FEATURE_PROBABILITY = 2 / FEATURE_COUNT
TRUE_FEATURES = normalize(torch.randn(FEATURE_COUNT, ACTIVATION_DIM, generator=torch.Generator().manual_seed(0)), dim=1)


def sample_activations(token_count, probabilities=FEATURE_PROBABILITY):
    magnitudes = 0.5 + torch.rand(token_count, FEATURE_COUNT)
    is_active = torch.rand(token_count, FEATURE_COUNT) < probabilities
    return (magnitudes * is_active) @ TRUE_FEATURES / 0.3  # The divisor makes the variance about 1.


def build_trainer(width, k, steps, **options):
    config = DictionaryTrainingConfig(width, k, steps, BATCH_SIZE, **options)
    return DictionaryTrainer([(SITE, (SITE,))], {SITE: ACTIVATION_DIM}, config, CPU)


def train_autoencoder(variant="topk", steps=500, sample_batch=sample_activations, k=3, **options):
    """Return the trainer and the metrics of its last step."""
    torch.manual_seed(0)
    trainer = build_trainer(width=56, k=k, steps=steps, variant=variant, **options)
    for step in range(steps):
        metrics = trainer.train_step(step, {SITE: sample_batch(BATCH_SIZE)})
    return trainer, metrics


def compute_max_cosines(trainer):
    """Return each true feature's cosine similarity with its nearest decoder row."""
    decoder_directions = normalize(trainer.shards[0].decoder, dim=1)
    return (TRUE_FEATURES @ decoder_directions.T).amax(1)


@given(st.integers(1, 900), st.integers(1, 12), st.integers(0, 99))
def test_two_stage_top_k_is_exact(unselected_count, k, seed):
    values = torch.randn(3, unselected_count + k, generator=torch.Generator().manual_seed(seed)).round(decimals=1)
    top_values, top_indices = select_top_k(values, k)
    assert torch.equal(top_values.sort(descending=True).values, values.topk(k).values)
    assert torch.equal(values.gather(1, top_indices), top_values)
    assert all(len(set(row)) == k for row in top_indices.tolist())


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_recovers_the_true_features(variant):
    trainer, metrics = train_autoencoder(variant, steps=800)
    assert (compute_max_cosines(trainer) > 0.9).float().mean() >= 0.9
    assert 2 < metrics["L0"] < 4


@pytest.mark.parametrize("variant", ["relu", "jumprelu"])
def test_larger_penalty_lowers_l0(variant):
    _, small_penalty_metrics = train_autoencoder(variant, steps=150, penalty=0.3)
    _, large_penalty_metrics = train_autoencoder(variant, steps=150, penalty=6)
    assert large_penalty_metrics["L0"] < 0.7 * small_penalty_metrics["L0"]


def sample_noisy_activations(token_count):
    return sample_activations(token_count) + 0.3 * torch.randn(token_count, ACTIVATION_DIM)


def measure_held_out_metrics(variant, **options):
    trainer, _ = train_autoencoder(variant, sample_batch=sample_noisy_activations, **options)
    return trainer.compute_gradients({SITE: sample_noisy_activations(8000)})


@pytest.mark.parametrize("variant", ["relu", "jumprelu"])
@pytest.mark.parametrize("k", [1, 3, 8])
def test_held_out_l0_is_near_k(variant, k):
    metrics = measure_held_out_metrics(variant, steps=300, k=k)
    assert float(metrics.l0_by_coder) == pytest.approx(k, rel=0.07)


@pytest.mark.parametrize("variant", ["relu", "jumprelu"])
def test_fixed_penalty_is_not_adjusted(variant):
    trainer, _ = train_autoencoder(variant, steps=5, penalty=2.0)
    assert_close(trainer.shards[0].variant.sparsity_coefficient, 2.0 / ACTIVATION_DIM, 1e-7)


def test_jumprelu_controller_adds_no_large_error_when_k_exceeds_the_true_l0():
    trainer, _ = train_autoencoder("jumprelu", steps=800)
    assert trainer.compute_gradients({SITE: sample_activations(8000)}).mse < 0.1


def test_logarithmic_penalty_has_a_lower_error_than_l1_at_a_lower_l0():
    logarithmic_metrics = measure_held_out_metrics("relu", steps=300)
    l1_metrics = measure_held_out_metrics("relu", steps=300, penalty=1.4)
    assert logarithmic_metrics.l0_by_coder < l1_metrics.l0_by_coder
    assert logarithmic_metrics.mse < l1_metrics.mse


@pytest.mark.parametrize("variant", ["relu", "jumprelu"])
def test_state_has_the_names_of_a_version_1_checkpoint(variant):
    weight_names = ["output_bias", "0.encoder", "0.decoder", "0.bias", *["0.log_threshold"] * (variant == "jumprelu")]
    expected_names = {f"{name}.{part}" for name in weight_names for part in ("value", "step", "exp_avg", "exp_avg_sq")}
    trainer = build_trainer(width=8, k=2, steps=1, variant=variant)
    assert trainer.get_state().keys() == expected_names | {"0.idle", "0.strength"}


def test_dead_latents_are_revived():
    torch.manual_seed(0)
    trainer = build_trainer(width=40, k=2, steps=700)
    trainer.shards[0].encoder_bias.data[:20] = -5
    dead_fractions = [
        trainer.train_step(step, {SITE: sample_activations(BATCH_SIZE)})["dead share"] for step in range(700)
    ]
    assert max(dead_fractions) >= 0.5
    assert dead_fractions[-1] <= 0.05


def test_rare_feature_is_learned_only_with_oversampling():
    general_probabilities = torch.full((FEATURE_COUNT,), FEATURE_PROBABILITY)
    topic_probabilities = general_probabilities.clone()
    general_probabilities[0] = 1e-4
    topic_probabilities[0] = 0.5

    def sample_mixed_batch(topic_fraction, token_count):
        is_topic = torch.rand(token_count, 1) < topic_fraction
        return sample_activations(token_count, torch.where(is_topic, topic_probabilities, general_probabilities))

    baseline_trainer, _ = train_autoencoder(sample_batch=partial(sample_mixed_batch, 0))
    oversampled_trainer, _ = train_autoencoder(sample_batch=partial(sample_mixed_batch, 0.1))
    assert compute_max_cosines(baseline_trainer)[0] < 0.7
    assert compute_max_cosines(oversampled_trainer)[0] > 0.95


def apply_dense_activation(variant_name, variant, preactivations, weights):
    """Return the activations, [token, latent], and the sparsity penalty summed over the batch."""
    k = variant.config.k
    if variant_name == "topk":
        cutoffs = preactivations.topk(k).values[:, -1:]
        return preactivations.relu() * (preactivations >= cutoffs), 0
    if variant_name == "batchtopk":
        cutoff = preactivations.flatten().topk(k * len(preactivations)).values[-1]
        return preactivations.relu() * (preactivations >= cutoff), 0
    if variant_name == "relu":
        activations = preactivations.relu()
        contributions = activations * weights["decoder"].norm(dim=1)
        penalties = contributions if variant.config.fixed_penalty else contributions.log1p()
        return activations, variant.sparsity_coefficient * penalties.sum()
    margins = preactivations - variant.initial_threshold * (3 * weights["log_threshold"]).exp()
    kernel = (margins.abs() < variant.BANDWIDTH / 2) / variant.BANDWIDTH
    gate = (margins > 0) + kernel * (margins - margins.detach())
    return preactivations * gate, variant.sparsity_coefficient * gate.sum()


def compute_dense_loss(trainer, parameters, batch):
    """Return the whole loss, computed with dense matrices for autograd to differentiate."""
    targets = torch.cat([batch[site] for site in trainer.output_sites], 1)
    reconstruction = parameters["output_bias"].flatten()
    sparsity_loss = 0
    for index, shard in enumerate(trainer.shards):
        weights = {name: parameters[f"{index}.{name}"] for name in shard.get_parameters()}
        preactivations = batch[shard.input_site] @ weights["encoder"].T + weights["bias"]
        activations, penalty = apply_dense_activation(trainer.config.variant, shard.variant, preactivations, weights)
        output = activations @ weights["decoder"]
        reconstruction = reconstruction + pad(output, (targets.shape[1] - output.shape[1], 0))
        sparsity_loss += penalty / len(targets)
    return (reconstruction - targets).square().mean() + sparsity_loss


@pytest.mark.parametrize(("variant", "penalty"), [*((variant, None) for variant in VARIANTS), ("relu", 2.0)])
@pytest.mark.parametrize("is_cross_layer", [False, True])
def test_gradients_equal_autograd_on_the_dense_loss(variant, penalty, is_cross_layer):
    torch.manual_seed(0)
    coder_sites = [(SITE, (SITE,))]
    if is_cross_layer:
        mlp_outputs = (Site("mlp_out", 0), Site("mlp_out", 1))
        coder_sites = [(Site("mlp_in", layer), mlp_outputs[layer:]) for layer in range(2)]
    batch = {}
    for input_site, output_sites in coder_sites:
        batch |= {site: torch.randn(30, 12) for site in (input_site, *output_sites)}
    config = DictionaryTrainingConfig(width=80, k=3, steps=10, batch=30, variant=variant, penalty=penalty)
    trainer = DictionaryTrainer(coder_sites, dict.fromkeys(batch, 12), config, CPU)
    for shard in trainer.shards:
        shard.variant.progress = 0.9
    parameters = trainer.optimizer.weights
    for parameter in parameters.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    reference_parameters = {name: tensor.detach().clone().requires_grad_() for name, tensor in parameters.items()}

    compute_dense_loss(trainer, reference_parameters, batch).backward()
    trainer.compute_gradients(batch)

    for name, parameter in parameters.items():
        expected_gradient = reference_parameters[name].grad
        assert expected_gradient.abs().max() > 1e-4
        assert_close(parameter.grad, expected_gradient, 1e-6)


@pytest.mark.parametrize("variant", ["topk", "relu", "jumprelu"])
def test_exported_coder_has_the_same_error_on_unnormalized_activations(variant):
    trainer, _ = train_autoencoder(variant, steps=30)
    scale = ActivationScale(torch.randn(ACTIVATION_DIM), 7.0, 0)
    normalized_inputs = sample_activations(100)
    inputs = scale.mean + scale.std * normalized_inputs
    (coder,) = trainer.export_coders({SITE: scale})
    reconstruction = coder.decode(coder.encode(inputs), inputs)[:, 0]
    normalized_mse = (reconstruction - inputs).square().mean() / scale.std**2
    assert_close(normalized_mse, trainer.compute_gradients({SITE: normalized_inputs}).mse)
