"""The attention heads that write a contrastive graph's answer directly, and so bypass the groups at the last token.

1. Rank the heads by the direct effect on the first logit target of the difference in their output at the last token.
2. Give the top heads their baseline output there, in the real model. Each control does so for as many other heads.
   The remaining heads keep their output, since backup heads would otherwise compensate and hide the effect.
3. Find the token that those heads attend to most, in the prompt and in the baseline.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from microtome.graphs.basis import Basis
from microtome.graphs.summary_graph import AnswerHeads
from microtome.graphs.summary_paths import evaluate_suppression
from microtome.graphs.supernode_effects import CONTROL_DRAW_COUNT
from microtome.graphs.targets import LogitTargets
from microtome.model import RESIDUAL_SITE_NAMES, Edit, Site, copy_to_device

_HEAD_COUNT = 3
_LAST_POSITION = slice(-1, None)


@torch.no_grad()
def measure_answer_heads(
    basis: Basis, logit_targets: LogitTargets, baseline_token_ids: Sequence[int], target_value: float, seed: int
) -> AnswerHeads | None:
    """Return the top heads and their measured effect, or None if the model has too few heads with known weights."""
    model = basis.model
    layers = [layer for layer in model.layers if layer.has_site("z") and layer.has_weights("o")]
    sites = [Site("z", layer.index) for layer in layers]
    prompt_trace = model.run(basis.tokens, sites)
    baseline_trace = model.run([list(baseline_token_ids)], [*sites, *model.filter_sites("pattern")])
    (logit_gradient,) = basis.compute_logit_gradients(logit_targets.weights[:1])  # [d_model]
    direct_effects: dict[tuple[int, int], float] = {}
    for layer, site in zip(layers, sites, strict=True):
        differences = (prompt_trace[site][0, -1] - baseline_trace[site][0, -1]).to(logit_gradient)  # [head, d_head]
        gradients = _backpropagate_to_heads(basis, layer.index, logit_gradient)
        for head, effect in enumerate(torch.linalg.vecdot(differences, gradients).tolist()):
            direct_effects[layer.index, head] = effect
    ranked_heads = sorted(direct_effects, key=lambda head: -direct_effects[head])
    heads = ranked_heads[:_HEAD_COUNT]
    other_heads = sorted(ranked_heads[_HEAD_COUNT:])  # so that the controls do not depend on the ranking
    if len(other_heads) < _HEAD_COUNT:
        return None

    generator = np.random.default_rng(seed)
    head_sets = np.array(
        [heads, *(generator.permutation(other_heads)[:_HEAD_COUNT] for _ in range(CONTROL_DRAW_COUNT))]
    )
    last_position = basis.tokens.sequence_length - 1
    edits = []
    for site in sites:
        baseline_output = baseline_trace[site][0, -1]  # [head, d_head]
        rows, ranks = np.nonzero(head_sets[..., 0] == site.layer)
        is_suppressed = torch.zeros(len(head_sets), len(baseline_output), dtype=torch.bool)  # [row, head]
        is_suppressed[rows, head_sets[rows, ranks, 1]] = True
        is_suppressed = copy_to_device(is_suppressed, baseline_output.device)
        outputs = baseline_output.where(is_suppressed[..., None], prompt_trace[site][0, -1])  # [row, head, d_head]
        edits.append(Edit.apply(site, partial(_select_row_outputs, outputs), reads="row", positions=[last_position]))
    logits = basis.linearized.run_suffixes(torch.full((len(head_sets),), last_position), edits, []).next_logits
    losses = -logit_targets.compute_change(basis.linearized.next_logits, logits).cpu().numpy()  # [row]

    def find_attended_position(patterns: dict[Site, Tensor]) -> int:
        """Take `patterns`, [query, head, key]. The start token is excluded, since idle heads attend to it."""
        attention = torch.stack([patterns[Site("pattern", layer)][-1, head].cpu() for layer, head in heads]).sum(0)
        return basis.first_position + int(attention[basis.first_position :].argmax())

    return AnswerHeads(
        heads=[f"{layer}.{head}" for layer, head in heads],
        position=find_attended_position(basis.linearized.activations),
        baseline_position=find_attended_position({site: values[0] for site, values in baseline_trace.tensors.items()}),
        effect=evaluate_suppression(losses / abs(target_value), comparisons=1),
    )


def _backpropagate_to_heads(basis: Basis, layer: int, gradient: Tensor) -> Tensor:
    """Map `gradient`, [d_model] at the last token, from the last residual stream to `z`, [head, d_head]."""
    sites = [Site(name, later) for later in range(layer, basis.model.n_layers) for name in RESIDUAL_SITE_NAMES]
    # The layer's own `resid_pre` precedes its attention.
    for site in reversed(sites[1:]):
        gradient = basis.linearized.backpropagate_edits(site, gradient[None], _LAST_POSITION)[0]
    return basis.linearized.get_attention(layer).backpropagate_output(gradient[None, None], _LAST_POSITION)[0, 0]


def _select_row_outputs(outputs_by_row: Tensor, outputs: Tensor, rows: Tensor) -> Tensor:
    return outputs_by_row.to(outputs)[rows]
