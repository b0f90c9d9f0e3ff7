"""The result of `Model.generate_trace`, and its assembly from the steps of a generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from reprlib import repr as abbreviate

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.model.decoder import RecordedTokens
from microtome.model.devices import require_memory
from microtome.model.generation import FinishReason, Generation, SampledToken
from microtome.model.logit_statistics import compute_logit_statistics
from microtome.model.readout import Readout
from microtome.model.sites import Site
from microtome.model.tokenizer import TokenizerAdapter
from microtome.model.tokens import Tokens
from microtome.model.torch_state import isolate_torch_state
from microtome.model.trace import Recordings
lazy from microtome.model.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class GenerationTrace(Recordings):
    """The replies of `Model.generate_trace`. Indexing it with a site gives [row, position, ...], as for `tokens`.

    Attributes
    ----------
    tokens
        Each prompt followed by its reply. Pass this to `run`, `gradients` or `sweep`, because encoding `texts` again
        can give other tokens. The positions `"prompt"` and `"completion"` select the two parts, and `"last"`, negative
        positions and the prompts' own names still refer to the prompt.
    token_ids
        The ids of each reply, without an end token.
    texts
        The text of each reply.
    log_probs
        For each reply, [token] on the CPU: the log probability of each of its tokens, under the edits and at a
        temperature of 1.
    finish_reasons
        For each reply, `"stop"` if the model produced an end token, or `"length"` if it reached `max_tokens`.
    end_log_probs
        For each reply, the log probability of its end token, or None if it has none.

    Examples
    --------
    >>> trace = model.generate_trace("The cat sat", record="resid_post.1", max_tokens=5)
    >>> reply_log_prob = trace.log_probs[0].sum()
    >>> reply_resid = trace["resid_post.1"][trace.tokens.completion_mask]  # [token, d_model]
    """

    token_ids: list[list[int]]
    texts: list[str]
    log_probs: list[Tensor]
    finish_reasons: list[FinishReason]
    end_log_probs: list[float | None]

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n  texts: {abbreviate(self.texts)}"

    @isolate_torch_state()
    def create_readout(self, model: Model) -> Readout:
        """Create a measure of the replies: the log probability of each token, which sums to that of its reply.

        Parameters
        ----------
        model
            The model to measure. It can differ from the one that generated the replies, if it has the same tokenizer.

        Returns
        -------
        Readout
            A `measure` for `sweep`, or an `of` for `gradients`, with `tokens` as the prompts. It scores the position
            before each token of a reply.

        Raises
        ------
        InputError
            If every reply is empty.

        Examples
        --------
        >>> trace = model.generate_trace("The cat sat", max_tokens=5)
        >>> edits = [Edit.zero("z.1", heads=head, positions="completion") for head in range(model.n_heads)]
        >>> effects = microtome.sweep(model, trace.tokens, edits, trace.create_readout(model)).effects  # [head, row]
        """
        reply_lengths = torch.tensor([len(reply) for reply in self.token_ids])
        if not reply_lengths.any():
            raise InputError("Every reply is empty, so there is no token to score. Pass other prompts.")
        next_positions = torch.arange(self.tokens.sequence_length) + 1
        row_lengths = self.tokens.lengths[:, None]
        is_scored = (next_positions >= row_lengths - reply_lengths[:, None]) & (next_positions < row_lengths)
        token_ids = self.tokens.ids

        def score_next_tokens(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
            next_ids = token_ids[rows, positions + 1, None]
            return compute_logit_statistics(model, final, next_ids).log_probabilities[:, 0]

        return Readout(is_scored, score_next_tokens)


def record_generation(generation: Generation, tokenizer: TokenizerAdapter) -> GenerationTrace:
    """Run `generation` to its end, and return its tokens and recordings."""
    _require_recording_memory(generation)
    sampled_tokens: list[list[SampledToken]] = [[] for _ in range(len(generation.prompts))]
    recordings: list[RecordedTokens] = []
    for step in generation.iterate_steps(record_last_token=True):
        recordings += step.recordings
        for token in step.tokens:
            sampled_tokens[token.row].append(token)

    replies = [[token for token in row if token.finish_reason != "stop"] for row in sampled_tokens]
    last_tokens = [row[-1] for row in sampled_tokens]
    token_ids = [[token.token_id for token in reply] for reply in replies]
    tokens = generation.prompts.append_completions(token_ids)
    log_prob_dtype = torch.promote_types(generation.network.dtype, torch.float32)
    return GenerationTrace(
        generation.network,
        tokens,
        _merge_recordings(generation, tokens, recordings),
        token_ids=token_ids,
        texts=[tokenizer.decode(reply_ids) for reply_ids in token_ids],
        log_probs=[torch.tensor([token.log_prob for token in reply], dtype=log_prob_dtype) for reply in replies],
        finish_reasons=["stop" if token.finish_reason == "stop" else "length" for token in last_tokens],
        end_log_probs=[token.log_prob if token.finish_reason == "stop" else None for token in last_tokens],
    )


def _require_recording_memory(generation: Generation) -> None:
    """Refuse, before the first step, recordings that would not fit if every reply reached `max_tokens`."""
    network = generation.network
    token_sizes = [math.prod(network.get_site_shape(site, generation.max_length)) for site in generation.sites]
    elements_per_token = sum(token_sizes) + max(token_sizes, default=0)  # merging copies one site at a time
    required_bytes = len(generation.prompts) * generation.max_length * elements_per_token * network.dtype.itemsize
    advice = "Record fewer sites or prompts, or lower `max_tokens`."
    require_memory(required_bytes, network.device, "Recording these sites", advice)


def _merge_recordings(
    generation: Generation, tokens: Tokens, recordings: Sequence[RecordedTokens]
) -> dict[Site, Tensor]:
    """Move the activations out of `recordings`, into one [row, position, ...] tensor per site."""
    network = generation.network
    padded_indices = [recording.indices.to_padded_index(network.device) for recording in recordings]
    tensors = {}
    for site in generation.sites:
        shape = (*tokens.ids.shape, *network.get_site_shape(site, tokens.sequence_length))
        tensors[site] = torch.zeros(shape, dtype=network.dtype, device=network.device)
        for recording, padded_index in zip(recordings, padded_indices, strict=True):
            flat = recording.tensors.pop(site)
            # The pattern of an earlier step has fewer keys.
            tensors[site][..., : flat.shape[-1]][padded_index] = flat.to(network.dtype)
    return tensors


torch.serialization.add_safe_globals([GenerationTrace])
