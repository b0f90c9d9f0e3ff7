"""`microtome.oversample`: the gains and costs of mixing a topic into a dictionary's training corpus.

After Bricken et al. (2024), "Oversampling a Topic in the SAE Training Set Results in More Detailed Features Related
to that Topic".

1. Train one dictionary for each share of the topic and each seed, all on one stream of activations.
2. Evaluate each on held-out general text, the topic and any other topics.
3. Count the features that are specific to each topic.
4. Match the topic's features between the smallest share and the largest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Unpack

import numpy as np

from microtome.core.arrays import Array
from microtome.core.errors import InputError, require_at_least
from microtome.data.corpus import PackedRows
from microtome.data.labelled import LabelledTexts, read_labelled_texts
from microtome.data.sources import Texts, convert_to_source
from microtome.data.tables import Table
from microtome.model import Model, isolate_torch_state
from microtome.sae.comparison.matching import match_features
from microtome.sae.dictionary import Dictionary
from microtome.sae.evaluation.analysis import attach_maxima, measure_quality
from microtome.sae.evaluation.result import Quality
from microtome.sae.oversampling.result import (
    MIN_SPECIFICITY,
    MIN_TOPIC_FREQUENCY,
    OversampleResult,
    RunMetrics,
    TopicShareMetrics,
)
from microtome.sae.probing.pooling import pool_texts
from microtome.sae.probing.predictors import find_predictors
from microtome.sae.probing.result import Predictor
from microtome.sae.storage import DICTIONARY_BUNDLE, save_dictionary
from microtome.sae.training.analysis import TrainingSettings, build_training_config, plan_run, resolve_coder_sites
from microtome.sae.training.joint_training import JointTrainer, RunConfig, TrainedDictionary
from microtome.training.run_directory import RunDirectory

_PREDICTOR_COUNT = 8


@dataclass(frozen=True, eq=False)
class _EvaluatedRun:
    """A trained dictionary, and its quality on each held-out corpus."""

    trained: TrainedDictionary
    general: Quality
    topic: Quality
    other_topics: list[Quality]

    def find_specific_features(self, topic: Quality) -> Array:
        """Return whether each feature is specific to the corpus on which `topic` was measured, [feature]."""
        return (topic.means >= MIN_SPECIFICITY * self.general.means) & (topic.frequencies >= MIN_TOPIC_FREQUENCY)


@isolate_torch_state()
def oversample(
    model: Model,
    site: str,
    text: Texts,
    topic: Texts,
    *,
    out: str | Path,
    shares: Sequence[float] = (0, 0.01, 0.1),
    seeds: int = 2,
    other_topics: Sequence[Texts] = (),
    labelled: Table | None = None,
    **settings: Unpack[TrainingSettings],
) -> OversampleResult:
    """Train a dictionary for each share and seed into `out/dictionaries`, or resume there. Share 0 is always run.

    Parameters
    ----------
    model, site
        The model, and the site that every dictionary reconstructs.
    text, topic
        The general corpus, and the corpus that is mixed into it.
    out
        The output directory.
    shares
        The fractions of the training tokens that come from `topic`.
    seeds
        The number of dictionaries for each share. They read the text in one order, and differ in their initial
        weights. A significance test needs at least 2.
    other_topics
        Corpora that are not trained on, whose features are counted as a possible cost.
    labelled
        A table as for `probe`, to rank features at the first share and the last.
    **settings
        As for `train_sae`. The default of `reuse` counts the cost of all the dictionaries, so it is often lower.

    Returns
    -------
    OversampleResult
        The measures at each share, and the features that changed from the first share to the last.

    Raises
    ------
    InputError
        If `shares` has no positive value or one outside 0 to 1, `seeds` is below 1, or `out` holds another run.

    Examples
    --------
    >>> general = [f"Room {number} is on the second floor." for number in range(1000)]
    >>> chess = [f"{number}. e4 e5 and White wins." for number in range(1000)]
    >>> sizes = {"tokens": 1000, "held_out_tokens": 200, "width": 32, "k": 4}
    >>> result = microtome.oversample(model, "resid_post.1", general, chess, out="chess", shares=[0.1], **sizes)
    """
    require_at_least("`seeds`", seeds, 1)
    config = build_training_config(settings, 8 * model.d_model, 32)
    shares = sorted({0.0, *shares})
    require_at_least("The number of `shares`, with 0,", len(shares), 2)
    run_configs = [RunConfig(share, config.seed + offset) for share in shares for offset in range(seeds)]
    directory_names = [f"dictionaries/share-{run.share:g}-seed-{run.seed}" for run in run_configs]
    bundles = dict.fromkeys(directory_names, DICTIONARY_BUNDLE)
    if len(bundles) < len(directory_names):
        raise InputError(f"`shares` must differ within 6 significant digits; got {shares}.")

    overwrite = settings.get("overwrite", False)
    with RunDirectory(out, OversampleResult.kind, bundles, overwrite=overwrite) as run_directory:
        data = None if labelled is None else read_labelled_texts(model, labelled, config.seed)
        other_sources = [convert_to_source(other_topic) for other_topic in other_topics]
        coder_sites = resolve_coder_sites(model, site)
        config, held_out_token_count = plan_run(config, settings, model, coder_sites, run_directory, len(run_configs))
        trainer = JointTrainer(
            model,
            coder_sites,
            config,
            run_configs,
            text=convert_to_source(text),
            topic=convert_to_source(topic),
            other_texts=other_sources,
            held_out_tokens=held_out_token_count,
            cache=settings.get("cache"),
        )
        trained_dictionaries, history = trainer.train_dictionaries(run_directory)
        runs = _evaluate_runs(model, trained_dictionaries, trainer.held_out)

        other_topic_names = [str(source) for source in other_sources]
        run_metrics = []
        final_dictionaries = {}
        for name, run in zip(directory_names, runs, strict=True):
            run_metrics.append(_summarize_run(run, name, other_topic_names))
            final_dictionaries[name] = attach_maxima(run.trained.dictionary, [run.general, run.topic])
        share_metrics = [
            TopicShareMetrics.from_runs(share, list(seed_metrics))
            for share, seed_metrics in zip(shares, batched(run_metrics, seeds, strict=True), strict=True)
        ]

        # The first seed of the smallest and of the largest share: they start from the same weights.
        baseline_run = runs[0]
        oversampled_run = runs[-seeds]
        before = baseline_run.trained.dictionary.bind_to_model(model)
        after = oversampled_run.trained.dictionary.bind_to_model(model)
        topic_masks = (
            baseline_run.find_specific_features(baseline_run.topic),
            oversampled_run.find_specific_features(oversampled_run.topic),
        )
        topic_rows = trainer.held_out[1]
        result = OversampleResult(
            provenance=model.create_provenance(config.seed),
            topic=str(convert_to_source(topic)),
            doses=share_metrics,
            changes=match_features(model, before, after, topic_rows, config.seed, feature_masks=topic_masks),
            classes=data.classes if data else [],
            predictors=_find_label_predictors(model, [before, after], data) if data else [],
            supply=baseline_run.trained.supply,
            history=history,
        )
        return run_directory.finish_run(result, partial(_save_dictionaries, final_dictionaries))


def _evaluate_runs(
    model: Model, trained_dictionaries: Sequence[TrainedDictionary], held_out: Sequence[PackedRows]
) -> list[_EvaluatedRun]:
    """Measure every dictionary on `held_out`: general text, the topic, and then the other topics."""
    dictionaries = [trained.dictionary for trained in trained_dictionaries]
    general_rows, *rows_by_topic = held_out
    general_qualities = measure_quality(model, dictionaries, general_rows, splice=True)
    qualities_by_topic = [measure_quality(model, dictionaries, rows, splice=False) for rows in rows_by_topic]
    evaluations = zip(trained_dictionaries, general_qualities, *qualities_by_topic, strict=True)
    return [_EvaluatedRun(trained, general, topic, others) for trained, general, topic, *others in evaluations]


def _summarize_run(run: _EvaluatedRun, directory_name: str, other_topic_names: Sequence[str]) -> RunMetrics:
    topic_usage = run.trained.topic_supply
    return RunMetrics(
        folder=directory_name,
        delivered_share=run.trained.delivered_share,
        topic_passes=topic_usage.passes if topic_usage else 0.0,
        topic_feature_ids=np.flatnonzero(run.find_specific_features(run.topic)).tolist(),
        topic_fvu=run.topic.fvu,
        general_fvu=run.general.fvu,
        loss_recovered=run.general.intervals["loss_recovered"].value,
        live_features=int((run.general.frequencies > 0).sum()),
        other_topics={
            name: int(run.find_specific_features(quality).sum())
            for name, quality in zip(other_topic_names, run.other_topics, strict=True)
        },
    )


def _find_label_predictors(
    model: Model, dictionaries: Sequence[Dictionary], data: LabelledTexts
) -> list[list[Predictor]]:
    pooled = pool_texts(model, dictionaries, data)
    return [
        find_predictors(model, dictionary, features, data, _PREDICTOR_COUNT)
        for dictionary, features in zip(dictionaries, pooled.max_features, strict=True)
    ]


def _save_dictionaries(dictionaries: Mapping[str, Dictionary], directory: Path) -> None:
    for name, dictionary in dictionaries.items():
        save_dictionary(dictionary, directory / name)
