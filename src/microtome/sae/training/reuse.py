"""The default number of training steps that use each activation.

Running the model usually costs more than a dictionary's step, and an activation that is used again, in another batch,
teaches almost as much as a new one. So the default is the largest count, up to `_MAX_DEFAULT_REUSE`, at which the
dictionaries' steps cost at most `_MAX_COST_RATIO` times the model's pass. It is 1 where a step costs as much as that
pass, as for several dictionaries of a small model.

The count is lower in a long run, where a dictionary has nearly converged and only new tokens improve it.

It is 1 for a transcoder of several layers. A token then has activations at so many sites that the shuffle buffer
holds only a few batches, which reuse would repeat in succession.

Costs are estimated from shapes alone, in multiply-adds per token. They never depend on a timing or on the number of
processes, so a run resumes with the same count on any machine.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from microtome.model import Model
from microtome.sae.coder import CoderSites, list_all_sites
from microtome.sae.dictionary import compute_site_dim
from microtome.sae.training.config import DictionaryTrainingConfig

# Checkpoints from before these settings existed were trained with these values.
LEGACY_SETTINGS = frozendict(reuse=1)

_MAX_DEFAULT_REUSE = 4
_MAX_COST_RATIO = 2
_MAX_TRAINED_TOKENS_PER_LATENT = 1000  # counting repeats. At 4,700, reuse gave no measurable gain.

_LAYER_COST_FACTOR = 12  # times d_model squared: four attention projections, and an MLP four times as wide
_SPARSE_PRODUCT_COUNT = 4  # decoding, and the gradients of the decoder, the activations and the encoder
# These operations are bound by memory, so an element costs as much as many multiply-adds in a matrix multiplication.
_TOP_K_COST_PER_LATENT = 128
_SPARSE_COST_PER_ELEMENT = 16
_OPTIMIZER_COST_PER_WEIGHT = 100  # once in each step


def is_legacy_checkpoint(checkpoint_settings: Mapping[str, Any], config: DictionaryTrainingConfig) -> bool:
    """Return whether a checkpoint's settings are those of `config`, from before `reuse` existed."""
    if not checkpoint_settings or "reuse" in checkpoint_settings:
        return False
    stored_settings = {**LEGACY_SETTINGS, **checkpoint_settings}
    return all(stored_settings.get(name, value) == value for name, value in asdict(config).items())


def select_default_reuse(
    model: Model,
    coder_sites: CoderSites,
    build_config: Callable[[int], DictionaryTrainingConfig],
    dictionary_count: int,
) -> int:
    """Return the reuse count for `dictionary_count` jointly trained dictionaries.

    `build_config` maps a reuse count to the hyperparameters, whose batch size can depend on it.
    """
    if len(coder_sites) > 1:
        return 1
    max_cost = _MAX_COST_RATIO * _estimate_model_cost(model, coder_sites)
    for reuse in range(_MAX_DEFAULT_REUSE, 1, -1):
        config = build_config(reuse)
        is_short_run = config.steps * config.batch <= _MAX_TRAINED_TOKENS_PER_LATENT * config.width
        cost = reuse * dictionary_count * _estimate_dictionary_cost(model, coder_sites, config)
        if is_short_run and cost <= max_cost:
            return reuse
    return 1


def _estimate_model_cost(model: Model, coder_sites: CoderSites) -> int:
    layer_count = max(site.layer + (site.name != "resid_pre") for site in list_all_sites(coder_sites))
    return layer_count * _LAYER_COST_FACTOR * model.d_model**2


def _estimate_dictionary_cost(model: Model, coder_sites: CoderSites, config: DictionaryTrainingConfig) -> float:
    dim = compute_site_dim(model, coder_sites[0][0])
    encoder_cost = config.width * (dim + _TOP_K_COST_PER_LATENT)
    sparse_cost = _SPARSE_COST_PER_ELEMENT * _SPARSE_PRODUCT_COUNT * config.k * dim
    optimizer_cost = _OPTIMIZER_COST_PER_WEIGHT * 2 * config.width * dim / config.batch
    return encoder_cost + sparse_cost + optimizer_cost
