"""A worked example of the induction circuit, at one position of a repeated sentence.

1. Select the knockout head that best combines induction and copying, and the previous-token head that composes with it.
2. Run the repeated sentence with and without the knockout.
3. Select the position where the head attends to the answer, raises its logit, and is needed to predict it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from microtome.core.head_grid import Head, rank_heads
from microtome.heads.attention.analysis import attention
from microtome.heads.coverage import has_logit_path
from microtome.heads.detection.result import CompositionScores, HeadScores, InductionExample
from microtome.lens.layer_logits import compute_lens_logits, list_residual_sites, stack_residual_streams
from microtome.model import Edit, EditLinearization, Model, Site, Trace, get_token_prediction

# The words are common and their order is not, so the second copy is predictable only from the first.
SENTENCE = " My purple uncle sold nine frozen lamps to a polite goat."
_PROMOTED_TOKEN_COUNT = 5


def build_induction_example(
    model: Model, scores: HeadScores, compositions: dict[str, CompositionScores], knockout_edits: list[Edit]
) -> InductionExample:
    """Follow one of the heads in `compositions`, at the position that shows the circuit most clearly."""
    induction_head = _select_induction_head(map(Head.parse, compositions), scores)
    previous_token_head = _select_previous_token_head(compositions[str(induction_head)], scores)

    max_sentence_length = (model.context_length - 1) // 2
    sentence_ids = model.tokenizer.encode(SENTENCE)[:max_sentence_length]
    sentence_length = len(sentence_ids)
    tokens = model.tokenize([model.tokenizer.prepend_start_token(sentence_ids * 2)])
    token_ids = tokens.get_row(0)

    patterns = attention(model, tokens).patterns
    trace = model.run(tokens, [*model.filter_sites("z", "attn_out_scale", "final_scale"), *list_residual_sites(model)])
    logits = trace.logits[0]  # [position, vocabulary]
    ablated_logits = model.run(tokens, edits=knockout_edits).logits[0]
    logit_effects = _compute_logit_effects(model, trace, induction_head)
    head_weights = patterns.get_head_weights(induction_head)  # [query, key]

    def score_position(query: int) -> tuple[bool, float]:
        answer_id = token_ids[query + 1]
        is_promoted = (
            logit_effects is not None and answer_id in logit_effects[query].topk(_PROMOTED_TOKEN_COUNT).indices
        )
        first_answer_position = query + 1 - sentence_length
        answer_attention = head_weights[query, first_answer_position]
        probability_drop = logits[query].softmax(-1)[answer_id] - ablated_logits[query].softmax(-1)[answer_id]
        return is_promoted, float(answer_attention) * float(probability_drop)

    second_copy_start = tokens.sequence_length - sentence_length
    query = max(range(second_copy_start, tokens.sequence_length - 1), key=score_position)
    first_copy_query = query - sentence_length
    answer_id = token_ids[query + 1]
    residual_streams = stack_residual_streams(model, trace)[:, 0, query]  # [layer + 1, d_model]
    lens_logits = compute_lens_logits(model, 0, residual_streams, None)
    return InductionExample(
        patterns=patterns,
        query=query,
        earlier=first_copy_query,
        induction_head=str(induction_head),
        previous_token_head=None if previous_token_head is None else str(previous_token_head),
        promoted=[] if logit_effects is None else _list_promoted_tokens(model, logit_effects[query]),
        first_time=get_token_prediction(model.tokenizer, logits[first_copy_query], answer_id),
        second_time=get_token_prediction(model.tokenizer, logits[query], answer_id),
        knocked_out=get_token_prediction(model.tokenizer, ablated_logits[query], answer_id),
        by_layer=[get_token_prediction(model.tokenizer, layer_logits, answer_id) for layer_logits in lens_logits],
    )


def _select_induction_head(candidates: Iterable[Head], scores: HeadScores) -> Head:
    # With the offset, the induction score still decides if no candidate copies, or if the copying scores are missing.
    copying_scores = np.nan_to_num(scores.copying)
    return max(candidates, key=lambda head: scores.induction[head] * (copying_scores[head] + 0.1))


def _select_previous_token_head(composition: CompositionScores, scores: HeadScores) -> Head | None:
    # Cubed, so that a sharp previous-token head outranks a diffuse one that composes slightly better.
    candidates = rank_heads(composition.k * scores.previous_token**3)
    return candidates[0] if candidates else None


def _compute_logit_effects(model: Model, trace: Trace, head: Head) -> Tensor | None:
    """Return the direct effect of `head` on the logits, [position, vocabulary], at the recorded final norm scale.

    Return None if the path from `head` to the logits is not verified.
    """
    if not has_logit_path(model, model.layers[head.layer]):
        return None
    head_output = trace.head_outputs(head.layer)[0, :, head.head]  # [position, d_model]
    final_site = Site("resid_post", model.n_layers - 1)
    head_output = EditLinearization(model, trace.tokens).propagate_to_receiver(
        Site("z", head.layer), final_site, head_output, rows=0, positions=torch.arange(len(head_output))
    )
    normalized = model.final_norm.apply_without_bias(head_output, trace["final_scale"][0])
    return normalized @ model.unembedding_weight.T


def _list_promoted_tokens(model: Model, logit_effects: Tensor) -> list[tuple[str, float]]:
    """Return the tokens with the largest `logit_effects`, [vocabulary], and their effects minus the mean."""
    top_effects, top_ids = (logit_effects - logit_effects.mean()).topk(_PROMOTED_TOKEN_COUNT)
    token_texts = map(model.tokenizer.format_token, top_ids.tolist())
    return list(zip(token_texts, top_effects.tolist(), strict=True))
