"""Training one or more dictionaries on the same activations, so that the model runs once for all of them.

The runs differ only in their seed and in the fraction of each batch that comes from a topic corpus. Every run sees the
same batch of general text, with its last tokens replaced by that run's fraction of topic tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from microtome.core import distributed
from microtome.core.errors import InputError
from microtome.data.activations import ActivationStream, calibrate_scales, get_max_buffer_bytes
from microtome.data.corpus import Corpus, PackedRows
from microtome.data.corpus_usage import CorpusUsage
from microtome.data.sources import Source
from microtome.model import Model, ModelFingerprint, Site, require_memory
from microtome.sae.coder import CoderSites, list_all_sites
from microtome.sae.dictionary import Dictionary, compute_site_dim
from microtome.sae.splits import TrainingSplit
from microtome.sae.training.config import DictionaryTrainingConfig
from microtome.sae.training.initialization import MAX_ACTIVATION_DIM, MAX_SAMPLE_SIZE, WhitenedSample
from microtome.sae.training.reuse import LEGACY_SETTINGS
from microtome.sae.training.trainer import DictionaryTrainer, prepend_index
from microtome.training.history import History
from microtome.training.loop import run_training_loop
from microtome.training.run_directory import RunDirectory

_BYTES_PER_WEIGHT = 18  # The value, its gradient and Adam's two moments in float32, and a bfloat16 copy.
_BYTES_PER_BATCH_ELEMENT = 40

type _Batch = Mapping[Site, Tensor]  # [token, dim] at each site


@dataclass(frozen=True)
class RunConfig:
    """What distinguishes one of the jointly trained dictionaries. The field names are keys in checkpoint.json."""

    share: float  # the fraction of each batch that comes from the topic
    seed: int


@dataclass(frozen=True)
class TrainedDictionary:
    """A dictionary and the tokens that it was trained on, as the fields of `SaeTrainingResult` describe them."""

    dictionary: Dictionary
    supply: CorpusUsage
    topic_supply: CorpusUsage | None
    delivered_share: float


class JointTrainer:
    """Reads the corpora, streams their activations, and trains one dictionary per item of `runs`.

    Parameters
    ----------
    model
        The model whose activations are the training data.
    coder_sites
        Each coder's input site and output sites.
    config
        The hyperparameters of every run. Its seed determines the order of the tokens.
    runs
        Each dictionary's topic fraction, and the seed of its initial weights.
    text
        The general corpus.
    topic
        The corpus to oversample, if any.
    held_out_tokens
        The maximum number of held-out tokens to read from each corpus.
    other_texts
        Corpora that are only evaluated on.
    cache
        A directory in which to cache activations.

    Attributes
    ----------
    held_out
        The held-out rows of `text`, of `topic` if there is one, and of each of `other_texts`.
    """

    def __init__(
        self,
        model: Model,
        coder_sites: CoderSites,
        config: DictionaryTrainingConfig,
        runs: Sequence[RunConfig],
        *,
        text: Source,
        topic: Source | None,
        held_out_tokens: int,
        other_texts: Sequence[Source] = (),
        cache: str | Path | None = None,
    ) -> None:
        _validate_topic_fractions(runs, topic)
        self._config = config
        self._runs = runs
        self._max_topic_fraction = max(run.share for run in runs)
        training_sources = [text, topic] if topic else [text]

        sites = model.find_sites(list_all_sites(coder_sites))
        site_dims = {site: compute_site_dim(model, site) for site in sites}
        self._require_training_memory(model.device, coder_sites, site_dims, stream_count=len(training_sources))

        corpora = [Corpus(model, source) for source in (*training_sources, *other_texts)]
        self.held_out = [corpus.read_held_out_rows(held_out_tokens) for corpus in corpora]
        training_data = self._read_training_data(corpora)
        training_rows = [rows for rows, _ in training_data]
        self._corpus_usages = [usage for _, usage in training_data]
        self._split = TrainingSplit.from_corpora(corpora)
        self._fingerprint = ModelFingerprint.from_model(model)

        # The general corpus determines the normalization, so that it does not depend on the topic fraction.
        self._scales = calibrate_scales(model, training_rows[0], sites)
        cache_directory = Path(cache) if cache else None
        self._streams = [
            ActivationStream(model, rows, self._scales, usage.tokens, config.seed, cache_directory, reuse=config.reuse)
            for rows, usage in training_data
        ]
        self._trainers = [
            DictionaryTrainer(coder_sites, site_dims, replace(config, seed=run.seed), model.device) for run in runs
        ]
        self._token_counts = torch.zeros(len(runs), 2, dtype=torch.long)  # [run, (general, topic)], trained on so far

        # A checkpoint resumes only if all of these are equal. The keys are saved in checkpoint.json.
        self._run_settings = {
            "model": self._fingerprint.weights,
            "model weights": self._fingerprint.digest,
            "dtype": str(model.dtype),
            "sites": coder_sites,
            "text": [rows.compute_digest() for rows in training_rows],
            "shares and seeds": [asdict(run) for run in runs],
            **asdict(config),
        }

    def train_dictionaries(self, run_directory: RunDirectory) -> tuple[list[TrainedDictionary], History]:
        """Train, or resume from the checkpoint in `run_directory`. This frees the trainers, so call it only once."""
        run_directory.register_run_settings(self._run_settings, LEGACY_SETTINGS)
        history = run_training_loop(self, self._config.steps, run_directory, "Training")
        dictionaries = [self._export_dictionary(index, str(run_directory.path)) for index in range(len(self._runs))]
        self._trainers.clear()
        self._streams.clear()
        return dictionaries, history

    def train_step(self, step: int) -> dict[str, Tensor]:
        """Train every dictionary on its batch for `step`, and return the metrics averaged over the runs."""
        if step == 0 and (self._config.reuse > 1 or self._config.has_penalty):
            self._initialize_autoencoders()
        general_batch = self._read_batch(self._streams[0], step, fraction=1)
        topic_batch: _Batch = {}
        if self._max_topic_fraction:
            topic_batch = self._read_batch(self._streams[1], step, self._max_topic_fraction)

        run_metrics = []
        for run, trainer, token_counts in zip(self._runs, self._trainers, self._token_counts, strict=True):
            requested_count = len(self._compute_token_range(step, run.share))
            # A stream can return fewer tokens than requested, because it drops special tokens and outliers.
            topic_count = min(requested_count, _count_tokens(topic_batch))
            batch = general_batch
            if topic_count:
                general_count = self._config.batch - requested_count
                batch = {
                    site: torch.cat([general_batch[site][:general_count], topic_batch[site][:topic_count]])
                    for site in general_batch
                }
            token_counts += torch.tensor([_count_tokens(batch) - topic_count, topic_count])
            run_metrics.append(trainer.train_step(step, batch))
        return {name: torch.stack([metrics[name] for metrics in run_metrics]).mean() for name in run_metrics[0]}

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint saves and restores in place."""
        state = {"delivered": self._token_counts}
        for run_index, trainer in enumerate(self._trainers):
            state |= prepend_index(run_index, trainer.get_state())
        return state

    def _initialize_autoencoders(self) -> None:
        """Take the initial directions of autoencoders from the general text, which is one more use of its tokens."""
        (site, scale), *other_sites = self._scales.items()
        if other_sites or len(scale.mean) > MAX_ACTIVATION_DIM:
            return
        sample = WhitenedSample.from_activations(self._streams[0].read_sample(MAX_SAMPLE_SIZE)[site])
        for run, trainer in zip(self._runs, self._trainers, strict=True):
            trainer.shards[0].initialize_from_sample(sample, run.seed)

    def _compute_token_range(self, step: int, fraction: float) -> range:
        """Return the token indices for `step` in a stream that supplies `fraction` of each batch.

        The cumulative count is rounded, so the total is right even when a step's count is not an integer.
        """
        tokens_per_step = fraction * self._config.batch
        return range(int(tokens_per_step * step), int(tokens_per_step * (step + 1)))

    def _read_batch(self, stream: ActivationStream, step: int, fraction: float) -> _Batch:
        token_range = self._compute_token_range(step, fraction)
        return stream.read_range(token_range.start, token_range.stop)

    def _read_training_data(self, corpora: Sequence[Corpus]) -> list[tuple[PackedRows, CorpusUsage]]:
        """Read the training rows of the general corpus, and of the topic if any run uses it."""
        token_count = self._config.token_count
        training_data = [corpora[0].read_training_rows(token_count, corpora)]
        if self._max_topic_fraction:
            topic_token_count = math.ceil(self._max_topic_fraction * token_count)
            training_data.append(corpora[1].read_training_rows(topic_token_count, corpora))
        return training_data

    def _export_dictionary(self, run_index: int, name: str) -> TrainedDictionary:
        coders = self._trainers[run_index].export_coders(self._scales)
        general_count, topic_count = self._token_counts[run_index].tolist()
        return TrainedDictionary(
            Dictionary(coders, self._fingerprint, name, split=self._split),
            supply=self._describe_usage(0, general_count),
            topic_supply=self._describe_usage(1, topic_count) if self._max_topic_fraction else None,
            delivered_share=topic_count / (general_count + topic_count),
        )

    def _describe_usage(self, corpus_index: int, trained_token_count: int) -> CorpusUsage:
        reuse = self._config.reuse
        return replace(self._corpus_usages[corpus_index], tokens=trained_token_count // reuse, reuse=reuse)

    def _require_training_memory(
        self, device: torch.device, coder_sites: CoderSites, site_dims: Mapping[Site, int], stream_count: int
    ) -> None:
        """Raise `InputError` if this process's weights, activation buffers and batch would not fit on `device`."""
        # Both are summed over the coders. In a cross-layer transcoder, the second is quadratic in the layer count.
        encoder_dim = sum(site_dims[input_site] for input_site, _ in coder_sites)
        decoder_dim = sum(site_dims[site] for _, output_sites in coder_sites for site in output_sites)
        weight_count = len(self._runs) * self._config.width * (encoder_dim + decoder_dim)
        weight_bytes = _BYTES_PER_WEIGHT * weight_count // distributed.get_world_size()

        total_dim = sum(site_dims.values())
        buffer_bytes = stream_count * get_max_buffer_bytes(device, total_dim)
        batch_bytes = self._config.batch * (_BYTES_PER_BATCH_ELEMENT * total_dim + torch.float32.itemsize * decoder_dim)
        required_bytes = weight_bytes + buffer_bytes + batch_bytes
        require_memory(required_bytes, device, "This run", "Use a smaller `width`, or more devices under torchrun.")


def _validate_topic_fractions(runs: Sequence[RunConfig], topic: Source | None) -> None:
    for run in runs:
        if not 0 <= run.share <= 1:
            raise InputError(f"A share must be from 0 to 1, not {run.share}. For ten percent, pass 0.1.")
        if run.share and not topic:
            raise InputError(f"`share` is {run.share}, which needs a topic to take the tokens from. Pass `topic`.")


def _count_tokens(batch: _Batch) -> int:
    return len(next(iter(batch.values()), ()))
