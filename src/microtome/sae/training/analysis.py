"""`microtome.train_sae` and `microtome.train_clt`. trainer.py describes the algorithm."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack

from microtome.core.errors import InputError, validate_seed
from microtome.core.registry import require_analysis
from microtome.data.sources import Texts, convert_to_source
from microtome.model import Model, Site, isolate_torch_state
from microtome.sae.coder import CoderSites
from microtome.sae.dictionary import list_transcoder_layers
from microtome.sae.evaluation.analysis import HELD_OUT_TOKENS, attach_maxima, measure_quality
from microtome.sae.evaluation.result import Quality
from microtome.sae.storage import DICTIONARY_BUNDLE, save_dictionary
from microtome.sae.training.config import DictionaryTrainingConfig, plan_steps
from microtome.sae.training.joint_training import JointTrainer, RunConfig
from microtome.sae.training.result import SaeTrainingResult, TranscoderTrainingResult
from microtome.sae.training.reuse import is_legacy_checkpoint, select_default_reuse
from microtome.training.run_directory import RunDirectory

_DEFAULT_TOKEN_COUNT = 2_000_000
_DEFAULT_TOPIC_FRACTION = 0.1
_MIN_HELD_OUT_TOKENS = 8000


class TrainingSettings(TypedDict, total=False):
    """The keyword arguments of every function that trains dictionaries. `train_sae` documents them."""

    tokens: int
    reuse: int | None
    width: int | None
    k: int
    variant: str
    penalty: float | None
    rate: float | None
    batch: int | None
    held_out_tokens: int
    cache: str | Path | None
    overwrite: bool
    seed: int


@isolate_torch_state()
def train_sae(
    model: Model,
    site: str,
    text: Texts,
    *,
    out: str | Path,
    as_transcoder: bool = False,
    topic: Texts | None = None,
    share: float | None = None,
    **settings: Unpack[TrainingSettings],
) -> SaeTrainingResult:
    """Train a sparse autoencoder, or one layer's transcoder, and evaluate it on held-out documents.

    If `out` contains the checkpoint of an interrupted run with the same arguments, training resumes from it.

    Parameters
    ----------
    model
        The model whose activations to train on.
    site
        The activation site, such as "resid_post.2", "mlp_out.4" or "z.5".
    text
        The corpus: a `Source`, a path, a hub data set or a list of documents.
    out
        The directory for the checkpoint, the dictionary and the result.
    as_transcoder
        Predict an MLP's output from its input. `site` must then be "mlp_out.N" or "mlp_in.N".
    topic
        A second corpus to mix into every batch.
    share
        The fraction of tokens that come from `topic`, from 0 to 1. By default, 0.1.
    **settings
        The keyword arguments under Other Parameters.

    Returns
    -------
    SaeTrainingResult
        The training curves and the held-out metrics. `load_dictionary(out)` returns the dictionary.

    Other Parameters
    ----------------
    tokens : int
        The number of tokens to read for training. By default, two million.
    reuse : int
        The number of steps that train on each token's activations. By default from 1 to 4: the most for which those
        steps cost at most twice as much as running the model, and total at most 1,000 tokens per feature. Above 1, and
        always for "relu" and "jumprelu", an autoencoder's initial weights come from activations too.
    width : int
        The number of features. By default, `8 * model.d_model`.
    k : int
        The number of active features per token: exact for "topk", and a target mean otherwise. By default, 32.
    variant : str
        The activation function: "topk" (the default), "batchtopk", "jumprelu" or "relu".
    penalty : float
        For "relu" and "jumprelu", a fixed coefficient of the L1 or L0 penalty. By default, L0 is held at `k`.
    rate : float
        The peak learning rate. By default, computed from the activation dimension and the number of steps.
    batch : int
        The number of tokens per step. By default from 256 to 4,096, increasing with `tokens`.
    held_out_tokens : int
        The number of tokens to evaluate on. By default half of `tokens`, from 8,000 to 50,000.
    cache : str or Path
        A directory in which to cache activations, for later runs with the same text, site, tokens and seed.
    overwrite : bool
        Train again even if `out` contains a finished run, or an unfinished one with other arguments.
    seed : int
        The seed of the initial weights and of the token order. By default, 0.

    Raises
    ------
    InputError
        If an argument is invalid, the run would not fit in memory, `out` contains another run, or the loss diverges.
    TypeError
        If `settings` has an unknown key.

    Examples
    --------
    >>> documents = [f"Day {day} came after day {day - 1}. " * 20 for day in range(100)]
    >>> result = microtome.train_sae(model, "resid_post.1", documents, out="sae", tokens=1000, width=64, k=4)
    >>> dictionary = microtome.load_dictionary("sae")
    """
    config = build_training_config(settings, default_width=8 * model.d_model, default_k=32)
    coder_sites = resolve_coder_sites(model, site, as_transcoder=as_transcoder)
    if share is None:
        share = 0.0 if topic is None else _DEFAULT_TOPIC_FRACTION
    return _train_dictionary(SaeTrainingResult, model, coder_sites, config, text, out, settings, topic, share)


@isolate_torch_state()
def train_clt(
    model: Model, text: Texts, *, out: str | Path, per_layer: bool = False, **settings: Unpack[TrainingSettings]
) -> SaeTrainingResult:
    """Train a cross-layer transcoder, for `graph`, and evaluate it on held-out documents.

    Each layer's features read that layer's MLP input, and write the MLP outputs of that layer and all later ones. A
    mixture of experts counts as one MLP, and a layer without the sites `mlp_in` and `mlp_out` has no features.
    If `out` contains the checkpoint of an interrupted run with the same arguments, training resumes from it.

    Parameters
    ----------
    model
        The model whose MLPs to approximate.
    text
        The corpus: a `Source`, a path, a hub data set or a list of documents.
    out
        The directory for the checkpoint, the dictionary and the result.
    per_layer
        Let each layer's features write only that layer's MLP output.
    **settings
        The keyword arguments of `train_sae`: `tokens`, `reuse`, `width`, `k`, `variant`, `penalty`, `rate`, `batch`,
        `held_out_tokens`, `cache`, `overwrite` and `seed`. `width` and `k` are per layer, and default to
        `4 * model.d_model` and 16. `reuse` defaults to 1.

    Returns
    -------
    SaeTrainingResult
        The training curves and the held-out metrics. `load_dictionary(out)` returns the transcoder.

    Raises
    ------
    InputError
        If an argument is invalid, the run would not fit in memory, `out` contains another run, or the loss diverges.
    TypeError
        If `settings` has an unknown key.

    Examples
    --------
    >>> documents = [f"Day {day} came after day {day - 1}. " * 20 for day in range(100)]
    >>> result = microtome.train_clt(model, documents, out="clt", tokens=1000, width=32, k=4)
    """
    require_analysis(model, "clt train")
    layers = list_transcoder_layers(model)
    mlp_outputs = tuple(Site("mlp_out", layer) for layer in layers)
    coder_sites = []
    for index, layer in enumerate(layers):
        output_sites = mlp_outputs[index : index + 1] if per_layer else mlp_outputs[index:]
        coder_sites.append((Site("mlp_in", layer), output_sites))
    config = build_training_config(settings, default_width=4 * model.d_model, default_k=16)
    return _train_dictionary(TranscoderTrainingResult, model, coder_sites, config, text, out, settings)


def build_training_config(settings: TrainingSettings, default_width: int, default_k: int) -> DictionaryTrainingConfig:
    """Validate `settings`, and fill in the defaults of those that are absent. `plan_run` fills in that of `reuse`."""
    known_names = TrainingSettings.__annotations__.keys()
    unknown_names = settings.keys() - known_names
    if unknown_names:
        raise TypeError(f"Unknown settings: {', '.join(unknown_names)}. Choose from: {', '.join(known_names)}.")
    seed = settings.get("seed", 0)
    validate_seed(seed)
    width = settings.get("width")
    reuse = settings.get("reuse")
    reuse = 1 if reuse is None else int(reuse)
    step_count, batch_size = plan_steps(settings.get("tokens", _DEFAULT_TOKEN_COUNT), settings.get("batch"), reuse)
    return DictionaryTrainingConfig(
        width=default_width if width is None else width,
        k=settings.get("k", default_k),
        steps=step_count,
        batch=batch_size,
        variant=settings.get("variant", "topk").lower(),
        rate=settings.get("rate"),
        penalty=settings.get("penalty"),
        seed=int(seed),
        reuse=reuse,
    )


def plan_run(
    config: DictionaryTrainingConfig,
    settings: TrainingSettings,
    model: Model,
    coder_sites: CoderSites,
    run_directory: RunDirectory,
    dictionary_count: int = 1,
) -> tuple[DictionaryTrainingConfig, int]:
    """Fill in the defaults that depend on the run's cost. Return `config` with its reuse, and `held_out_tokens`.

    A checkpoint from before `reuse` existed resumes with the defaults of its own version.
    """
    if is_legacy_checkpoint(run_directory.read_checkpoint_settings(), config):
        return config, settings.get("held_out_tokens", HELD_OUT_TOKENS)
    token_count = settings.get("tokens", _DEFAULT_TOKEN_COUNT)

    def build_config(reuse: int) -> DictionaryTrainingConfig:
        step_count, batch_size = plan_steps(token_count, settings.get("batch"), reuse)
        return replace(config, steps=step_count, batch=batch_size, reuse=reuse)

    if settings.get("reuse") is None:
        config = build_config(select_default_reuse(model, coder_sites, build_config, dictionary_count))
    # The evaluation of a short run would otherwise take longer than its training.
    default_held_out_count = min(max(token_count // 2, _MIN_HELD_OUT_TOKENS), HELD_OUT_TOKENS)
    return config, settings.get("held_out_tokens", default_held_out_count)


def resolve_coder_sites(model: Model, site_name: str, *, as_transcoder: bool = False) -> CoderSites:
    """Return the sites of an autoencoder at `site_name`, or of a transcoder for the MLP that it names."""
    (site,) = model.find_sites(Site.parse(site_name))
    if site.name == "pattern" or site.name.endswith("_scale"):
        raise InputError(f"{site} is not a vector of fixed width. Pass a `site` such as resid_post.{site.layer}.")
    if not as_transcoder:
        return [(site, (site,))]
    if site.name not in ("mlp_in", "mlp_out"):
        raise InputError(f"A transcoder approximates an MLP, but `site` is {site}. Pass mlp_out.{site.layer}.")
    input_site, output_site = model.find_sites([Site("mlp_in", site.layer), Site("mlp_out", site.layer)])
    return [(input_site, (output_site,))]


def _train_dictionary(
    result_class: type[SaeTrainingResult],
    model: Model,
    coder_sites: CoderSites,
    config: DictionaryTrainingConfig,
    text: Texts,
    output_directory: str | Path,
    settings: TrainingSettings,
    topic: Texts | None = None,
    topic_fraction: float = 0.0,
) -> SaeTrainingResult:
    """Train one dictionary, evaluate it, and save it with its result."""
    bundles = {".": DICTIONARY_BUNDLE}
    overwrite = settings.get("overwrite", False)
    with RunDirectory(output_directory, result_class.kind, bundles, overwrite=overwrite) as run_directory:
        config, held_out_token_count = plan_run(config, settings, model, coder_sites, run_directory)
        source = convert_to_source(text)
        trainer = JointTrainer(
            model,
            coder_sites,
            config,
            [RunConfig(topic_fraction, config.seed)],
            text=source,
            topic=None if topic is None else convert_to_source(topic),
            held_out_tokens=held_out_token_count,
            cache=settings.get("cache"),
        )
        (trained,), history = trainer.train_dictionaries(run_directory)

        general_rows, *topic_rows = trainer.held_out
        (quality,) = measure_quality(model, [trained.dictionary], general_rows)
        topic_qualities: list[Quality] = []
        if topic_rows:
            topic_qualities = measure_quality(model, [trained.dictionary], topic_rows[0], splice=False)

        result = result_class(
            provenance=model.create_provenance(config.seed),
            **vars(quality),
            group=source.group,
            variant=config.variant,
            history=history,
            supply=trained.supply,
            topic_supply=trained.topic_supply,
            delivered_share=trained.delivered_share,
            topic_fvu=topic_qualities[0].intervals["fvu"] if topic_qualities else None,
        )
        dictionary = attach_maxima(trained.dictionary, [quality, *topic_qualities])
        return run_directory.finish_run(result, partial(save_dictionary, dictionary))
