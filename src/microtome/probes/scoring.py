"""Applying a probe's classifier to activations, texts and tokens. The methods of `Probe` document the parameters."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from microtome.core.errors import InputError
from microtome.data.collection.collect import collect_activations
from microtome.data.collection.pooling import Pooling
from microtome.data.labelled_rows import format_user_message
from microtome.model import GenerationTrace, Model, Prompts, Tokens, copy_to_device, record_selected_tokens
from microtome.probes.token_scores import TokenScores
lazy from microtome.probes.probe import Probe


def compute_log_odds(probe: Probe, activations: Tensor) -> Tensor:
    """Map `activations`, [..., d_model], to each class's log odds against the others, [..., class]."""
    if activations.shape[-1:] != probe.weights.shape[1:]:
        raise InputError(
            f"`activations` has the shape {list(activations.shape)}; expected [..., {probe.weights.shape[1]}], "
            f"recorded at {probe.site}."
        )
    dtype = torch.promote_types(activations.dtype, torch.float32)
    weights = copy_to_device(probe.weights.to(dtype), activations.device)
    biases = copy_to_device(probe.biases.to(dtype), activations.device)
    return _convert_to_log_odds(linear(activations.to(dtype), weights, biases))


def _convert_to_log_odds(logits: Tensor) -> Tensor:
    """Subtract from each logit, [..., class], the log-sum-exp of the others, without rounding a probability to 1."""
    top_class = logits.argmax(-1, keepdim=True)
    log_probs = logits.log_softmax(-1)
    runner_up_log_probs = log_probs.scatter(-1, top_class, -math.inf)
    # Every other class has a probability of at most 1/2, so its complement is accurate.
    complement_log_probs = torch.log1p(-runner_up_log_probs.exp())
    return log_probs - complement_log_probs.scatter(-1, top_class, runner_up_log_probs.logsumexp(-1, keepdim=True))


def score_texts(probe: Probe, model: Model, texts: Prompts, named_positions: Mapping[str, Any] | None) -> Tensor:
    """Return the probabilities, [text, class], of the pooled activations."""
    tokens = model.tokenize(_format_texts(probe, model, texts), named_positions=named_positions)
    position = Pooling.parse(probe.pooling).position
    if isinstance(position, str) and position not in tokens.named_positions:
        raise InputError(
            f"This probe reads the position `{position}`. Pass `named_positions={{{position!r}: [...]}}`, with a "
            "substring of each text, or call `score_tokens`."
        )
    activations = collect_activations(model, tokens, probe.site, probe.pooling)[probe.site]  # [text, d_model]
    return compute_log_odds(probe, activations).sigmoid()


def score_tokens(probe: Probe, model: Model, texts: Prompts | GenerationTrace) -> TokenScores:
    """Score each token after position 0, or each token of a generated reply."""
    if isinstance(texts, GenerationTrace):
        reply_starts = texts.tokens.lengths - torch.tensor([len(reply) for reply in texts.token_ids])
        is_in_reply = torch.arange(texts.tokens.sequence_length) >= reply_starts[:, None]
        return _score_selected_tokens(probe, model, texts.tokens, is_in_reply & texts.tokens.non_padding_mask)
    tokens = model.tokenize(_format_texts(probe, model, texts))
    return _score_selected_tokens(probe, model, tokens, tokens.content_token_mask)


def _score_selected_tokens(probe: Probe, model: Model, tokens: Tokens, mask: Tensor) -> TokenScores:
    """Score the tokens that `mask`, [row, position], selects. Only one batch's activations are in memory."""
    log_odds = [torch.zeros(0, len(probe.classes))] * len(tokens)
    for batch in record_selected_tokens(model, tokens, [probe.site], mask):
        batch_mask = mask[batch.rows, : batch.token_indices.shape[1]]
        batch_log_odds = compute_log_odds(probe, batch.activations[probe.site]).cpu()  # [selected token, class]
        by_row = batch_log_odds[batch.token_indices[batch_mask]].split(batch_mask.sum(1).tolist())
        for row, row_log_odds in zip(batch.rows.tolist(), by_row, strict=True):
            log_odds[row] = row_log_odds
    token_ids = [row_ids[row_mask].tolist() for row_ids, row_mask in zip(tokens.ids, mask, strict=True)]
    return TokenScores(
        classes=probe.classes,
        positions=[row_mask.nonzero()[:, 0].tolist() for row_mask in mask],
        token_ids=token_ids,
        tokens=[model.tokenizer.format_tokens(row_ids) for row_ids in token_ids],
        log_odds=log_odds,
    )


def _format_texts(probe: Probe, model: Model, texts: Any) -> Any:
    """With `chat`, put each plain text in the chat template."""
    if probe.chat and isinstance(texts, str):
        return format_user_message(model, texts)
    if probe.chat and isinstance(texts, Iterable) and not isinstance(texts, Mapping | Tensor | set | frozenset):
        return [format_user_message(model, text) if isinstance(text, str) else text for text in texts]
    return texts
