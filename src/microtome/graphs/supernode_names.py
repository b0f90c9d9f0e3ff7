"""Naming a group of nodes. The first rule that applies gives the name, but 2 precedes 1 at the last position.

1. Members with much of the group's effect share a label, or a word in their automatic names.
2. The members' summed output, read through the unembedding, has words that stand out. What the members have in common
   adds up and the rest cancels, so a group can have a clear reading although no member does. At the last position the
   name starts with "say". It starts with "not" if the group lowers those words.
3. The group is unnamed, and identified by the token that it is at.

In rule 2, each member's output is scaled to its effect on the answer, and members that oppose their group are omitted.
Those active in the prompt and those active in the baseline are first read separately.
A token's score is its cosine with the sum, standardized over the vocabulary. It stands out if it exceeds sqrt(2 ln n),
about the largest of n scores for a random direction. Real scores have heavier tails, so the two best words must also
exceed that threshold by `_MIN_EXCESS_SCORE` in total, or by half of that if the answer is among the words.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from microtome.core.arrays import Array
from microtome.graphs.basis import Basis
from microtome.graphs.nodes import Nodes
from microtome.graphs.records import Node
from microtome.model import Model
from microtome.sae.naming.result import format_name

_MIN_SHARED_NAME_FRACTION = 0.3
_CANDIDATE_TOKEN_COUNT = 40
_LISTED_TOKEN_COUNT = 5
_NAME_WORD_COUNT = 2
_MIN_EXCESS_SCORE = 1.5
# Tokenizers number frequent tokens first, so this penalty on the logarithm of the id prefers familiar words.
_RARITY_PENALTY = 0.3
_CHUNK_ELEMENT_COUNT = 1 << 20  # of the unembedding, so that a chunk's temporaries stay in the processor's cache


@dataclass(frozen=True)
class Readout:
    """The words whose logits a group's summed output raises and lowers by more than chance, best first."""

    promoted: list[str] = field(default_factory=list)
    demoted: list[str] = field(default_factory=list)


def get_node_name(node: Node) -> str:
    """Return the user's label for `node`, else its automatic name, else an empty string."""
    return node.label or (node.automatic_name.text if node.automatic_name else "")


def choose_group_name(
    members: Sequence[Node], effects: Array, readout: Readout, location: str, *, is_last_position: bool
) -> tuple[str, str]:
    """Return a group's name and its `Supernode.name_source`, given its members' `effects` on the answer, [member]."""
    shared_name = _find_shared_name(members, _compute_member_weights(effects))
    is_user_label = any(node.label == shared_name for node in members)
    # The token's own word adds nothing to its location, and at the last position the output is what matters.
    prefers_output = bool(readout.promoted) and (is_last_position or shared_name == location.strip())
    if shared_name and (is_user_label or not prefers_output):
        return shared_name, "members"
    if readout.demoted and (effects.sum() < 0 or not readout.promoted):
        return f"not {format_name('token', readout.demoted[:_NAME_WORD_COUNT])}", "output"
    if readout.promoted:
        return format_name("say" if is_last_position else "token", readout.promoted[:_NAME_WORD_COUNT]), "output"
    return f"unnamed ({format_name('token', [location])})", "position"


def _compute_member_weights(effects: Array) -> Array:
    """Return each member's absolute effect, or zero if its sign is not the group's."""
    return np.maximum(effects * np.sign(effects.sum()), 0)


def _find_shared_name(members: Sequence[Node], weights: Array) -> str | None:
    votes: Counter[str] = Counter()
    for node, weight in zip(members, weights.tolist(), strict=True):
        if node.label:
            votes[node.label] += weight
        elif (name := node.automatic_name) and not node.is_baseline_side:
            for text in dict.fromkeys(format_name(name.kind, [token]) for token in name.tokens):
                votes[text] += weight
    threshold = _MIN_SHARED_NAME_FRACTION * weights.sum()
    return next((text for text, weight in votes.most_common(1) if weight > threshold), None)


@torch.no_grad()
def read_group_outputs(
    basis: Basis, groups: Sequence[Nodes], effects: Sequence[Array] | None, answer_id: int
) -> list[Readout]:
    """Read each group's summed output through the unembedding. Without its members' `effects`, the sum is plain."""
    model = basis.model
    outputs = torch.zeros(len(groups), 2, model.d_model, device=model.device)  # [group, side, d_model]
    vectors_by_group = basis.sum_output_vectors(Nodes.from_parts(groups)).split(list(map(len, groups)))
    for index, group in enumerate(groups):
        vectors = vectors_by_group[index]
        if effects is not None:
            weights = torch.from_numpy(_compute_member_weights(effects[index])).to(vectors)
            vectors = normalize(vectors, dim=1) * weights[:, None]
        baseline_activations = basis.get_baseline_activations(group)
        is_baseline_side = baseline_activations.abs() > (baseline_activations + group.values).abs()
        outputs[index] = torch.stack([~is_baseline_side, is_baseline_side]).to(vectors) @ vectors
    # Absent baseline-side nodes promote arbitrary words, which would hide the prompt's side, and the reverse.
    prompt_side, baseline_side = _compute_token_cosines(basis, outputs).unbind(1)
    scores = _compute_z_scores(torch.cat([prompt_side, -baseline_side, prompt_side + baseline_side]))
    list_words = partial(_list_top_words, model, answer_id=answer_id)
    return [
        Readout(list_words(prompt) or list_words(both), list_words(baseline) or list_words(-both))
        for prompt, baseline, both in zip(*scores.chunk(3), strict=True)
    ]


def _compute_token_cosines(basis: Basis, outputs: Tensor) -> Tensor:
    """Return cosines times the norms of `outputs`, [..., vocabulary], on the CPU. Logits would favor rare tokens."""
    model = basis.model
    unembedding = model.unembedding_weight
    mean = basis.linearized.unembedding_sum / len(unembedding)
    flat_outputs = outputs.flatten(end_dim=-2).to(torch.promote_types(unembedding.dtype, mean.dtype))
    cosines = []  # [token, output] for each chunk
    for chunk in unembedding.split(_CHUNK_ELEMENT_COUNT // model.d_model):
        directions = model.final_norm.fold_into_weight(chunk - mean)  # [token, d_model]
        cosines.append(directions @ flat_outputs.T / directions.norm(dim=1, keepdim=True))
    return torch.cat(cosines).T.unflatten(0, outputs.shape[:-1]).nan_to_num().cpu()


def _compute_z_scores(scores: Tensor) -> Tensor:
    return ((scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True)).nan_to_num()


def _list_top_words(model: Model, scores: Tensor, answer_id: int) -> list[str]:
    """Return the words whose `scores`, [vocabulary], stand out. The answer counts as a word, and comes first."""
    threshold = math.sqrt(2 * math.log(len(scores)))
    top = scores.topk(min(_CANDIDATE_TOKEN_COUNT, len(scores)))
    token_ids = sorted(
        top.indices[top.values > threshold].tolist(),
        key=lambda token_id: (token_id != answer_id, _RARITY_PENALTY * math.log1p(token_id) - float(scores[token_id])),
    )
    words: dict[str, str] = {}
    excess_scores: dict[str, float] = {}
    for token_id in token_ids:
        token = model.tokenizer.format_token(token_id)
        if token_id == answer_id or _is_word(token):
            word = token.strip().casefold()
            words.setdefault(word, token)
            excess_scores[word] = max(excess_scores.get(word, 0), float(scores[token_id]) - threshold)
    total_excess = sum(sorted(excess_scores.values())[-_NAME_WORD_COUNT:])
    if total_excess < (_MIN_EXCESS_SCORE / 2 if answer_id in token_ids else _MIN_EXCESS_SCORE):
        return []
    return list(words.values())[:_LISTED_TOKEN_COUNT]


def _is_word(token: str) -> bool:
    """Return whether `token` starts a word: it has a leading space, or is in a script without case or spaces."""
    text = token.strip()
    return text.isalnum() and (token != text or (text.isalpha() and text.lower() == text.upper()))
