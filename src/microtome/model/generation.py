"""Autoregressive decoding under edits: the loop behind `Model.generate`, `generate_trace` and `generate_stream`.

The rows are split into batches whose caches fit in memory. A batch's first step runs its prompts, and each later step
runs the last token of each unfinished row. On the hooked backend, a longer prompt can start to sample at a later step.
A step samples one token per row (`sampling.py`), and yields it with its log probability and the activations of the
tokens that ran. Each backend has its own cache: see `fused_decoding.py` and `hooked/decoding.py`.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from microtome.core.errors import InputError, require_at_least
from microtome.model.backend import BaseNetwork
from microtome.model.batching import compute_logit_batch_size
from microtome.model.decoder import BaseDecoder, RecordedTokens
from microtome.model.devices import get_free_memory
from microtome.model.edits import Edit
from microtome.model.edits.resolution import resolve_edits
from microtome.model.forward import KV_CACHE_SITES
from microtome.model.fused_decoding import FusedDecoder
from microtome.model.network import Network
from microtome.model.sampling import draw_uniforms, resolve_row_seeds, sample_tokens
from microtome.model.sites import Site
from microtome.model.tokens import Tokens
from microtome.model.vocabulary_chunks import split_vocabulary
lazy from microtome.model.hooked.decoding import HookedDecoder
lazy from microtome.model.hooked.network import HookedNetwork

type FinishReason = Literal["stop", "length"]

_CACHE_MEMORY_FRACTION = 0.25  # of the free memory


@dataclass(frozen=True)
class SamplingConfig:
    """How tokens are selected, and when a row finishes: see `Model.generate`."""

    max_tokens: int
    temperature: float
    seed: int | Sequence[int]
    share_draws: bool
    end_token_ids: Collection[int]

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, Integral):
            raise InputError(f"`max_tokens` must be an integer; got {self.max_tokens!r}.")
        if not isinstance(self.temperature, Real | Tensor):
            raise InputError(f"`temperature` must be a number; got {self.temperature!r}.")
        require_at_least("max_tokens", self.max_tokens, 1)
        require_at_least("temperature", self.temperature, 0)


@dataclass(frozen=True)
class SampledToken:
    """One row's token of one step. `finish_reason` is "stop" for an end token, which is not added to the row."""

    row: int
    position: int
    token_id: int
    log_prob: float
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class GenerationStep:
    """The tokens that one step sampled, and the activations of the tokens that it ran."""

    tokens: list[SampledToken]
    recordings: list[RecordedTokens]


class Generation:
    """One call's validated arguments. `iterate_steps` runs it."""

    def __init__(
        self, network: BaseNetwork, prompts: Tokens, edits: Sequence[Edit], sites: list[Site], config: SamplingConfig
    ) -> None:
        self.max_length = prompts.sequence_length + config.max_tokens
        if self.max_length > network.context_length:
            raise InputError(
                f"{prompts.sequence_length:,} prompt tokens and {config.max_tokens:,} new ones exceed the model's "
                f"context of {network.context_length:,}. Shorten the prompt, or lower `max_tokens`."
            )
        self.network = network
        self.prompts = prompts
        self.sites = list(dict.fromkeys(sites))
        self._config = config
        self._row_seeds = resolve_row_seeds(prompts, config.seed, share_draws=config.share_draws)
        self._edits = resolve_edits(network, prompts, edits, new_token_count=config.max_tokens)

    @torch.no_grad()
    def iterate_steps(self, *, record_last_token: bool) -> Iterator[GenerationStep]:
        """Yield the steps of one batch after another.

        No step needs to run the token that reaches `max_tokens`. With `record_last_token`, a further step does, which
        samples nothing.
        """
        config = self._config
        network = self.network
        uniform_draws = draw_uniforms(self._row_seeds, config.max_tokens)  # [row, step]
        token_ids = pad(self.prompts.ids, (0, config.max_tokens))  # [row, position]
        lengths = self.prompts.lengths.clone()  # [row]
        is_finished = torch.zeros(len(self.prompts), dtype=torch.bool)

        for rows in self._split_rows():
            decoder = self._create_decoder(rows)
            logit_dtype = torch.promote_types(network.dtype, torch.float32)
            logit_buffer = torch.empty(len(rows), network.vocabulary_size, dtype=logit_dtype, device=network.device)
            unfinished_rows = rows
            while len(unfinished_rows):
                ready_rows = decoder.select_ready_rows(lengths, unfinished_rows)
                final = decoder.compute_next_final(token_ids, lengths, ready_rows)
                positions = lengths[ready_rows]
                steps = positions - self.prompts.lengths[ready_rows]
                next_ids, log_probs = self._sample_rows(final, uniform_draws[ready_rows, steps], logit_buffer)
                columns = (column.tolist() for column in (ready_rows, positions, steps, next_ids, log_probs))
                tokens = [
                    SampledToken(row, position, token_id, log_prob, self._get_finish_reason(token_id, step))
                    for row, position, step, token_id, log_prob in zip(*columns, strict=True)
                ]
                yield GenerationStep(tokens, decoder.collect_recordings())

                is_extended = torch.tensor([token.finish_reason != "stop" for token in tokens])
                extended_rows = ready_rows[is_extended]
                token_ids[extended_rows, lengths[extended_rows]] = next_ids[is_extended]
                lengths[extended_rows] += 1
                is_finished[ready_rows] = torch.tensor([token.finish_reason is not None for token in tokens])
                unfinished_rows = rows[~is_finished[rows]]
            if record_last_token and self.sites and len(extended_rows):
                decoder.compute_next_final(token_ids, lengths, extended_rows)
                yield GenerationStep([], decoder.collect_recordings())

    def _sample_rows(self, final: Tensor, uniform_draws: Tensor, logit_buffer: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next token ids and their log probabilities, both [row] on the CPU, for `final`, [row, d_model].

        Only `logit_buffer` holds all logits. Each temporary is one chunk of the vocabulary, or as many whole rows.
        """
        logits = logit_buffer[: len(final)]
        vocabulary_chunks = split_vocabulary(logits.shape[1], final)
        for token_range in vocabulary_chunks:
            logits[:, token_range] = self.network.unembed_range(final, token_range)
        token_ids = []
        log_probs = []
        chunk_count = len(vocabulary_chunks)
        for row_logits, draws in zip(logits.chunk(chunk_count), uniform_draws.chunk(chunk_count), strict=True):
            token_ids.append(sample_tokens(row_logits, self._config.temperature, draws))
            log_probs.append(row_logits.log_softmax(-1).gather(1, token_ids[-1][:, None])[:, 0])
        return torch.cat(token_ids).cpu(), torch.cat(log_probs).cpu()

    def _get_finish_reason(self, token_id: int, step: int) -> FinishReason | None:
        if token_id in self._config.end_token_ids:
            return "stop"
        return "length" if step == self._config.max_tokens - 1 else None

    def _split_rows(self) -> list[Tensor]:
        """Group rows of similar length into batches whose cache and logits fit in memory. Each batch is ascending."""
        network = self.network
        cached_sizes = [math.prod(network.get_site_shape(site, 1)) for site in network.filter_sites(*KV_CACHE_SITES)]
        # Without verified keys and values, assume that each layer caches two vectors of the stream's dimension.
        elements_per_token = sum(cached_sizes) or 2 * network.d_model * network.layer_count
        bytes_per_row = self.max_length * elements_per_token * network.dtype.itemsize
        max_row_count = int(_CACHE_MEMORY_FRACTION * get_free_memory(network.device) / bytes_per_row)
        row_count = max(1, min(max_row_count, compute_logit_batch_size(network)))
        sorted_rows = self.prompts.lengths.argsort(descending=True, stable=True)
        return [rows.sort().values for rows in sorted_rows.split(row_count)]

    def _create_decoder(self, rows: Tensor) -> BaseDecoder[Any]:
        if isinstance(self.network, Network):
            return FusedDecoder(self.network, self.prompts, rows, self._edits, self.sites)
        assert isinstance(self.network, HookedNetwork)
        return HookedDecoder(self.network, self.prompts, rows, self._edits, self.sites, self._config.max_tokens)
