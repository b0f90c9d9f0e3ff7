"""`microtome.direct`: direct logit attribution over the prompts of a task.

1. At each answer token, compute the direct effect of every head, every other token mixer, every feed-forward block, the
   embedding and the biases on the answer's logits (see `microtome.lens.direct_effects`).
2. Attribute the rest of the metric to the two nonlinear steps, the logit softcap and the softmax.
3. Sum over each answer's tokens, and average over the prompts.

Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits".
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from microtome.causal.baseline_measurement import measure_baseline
from microtome.causal.direct_attribution.result import DirectResult
from microtome.causal.effect_grid import Axis
from microtome.causal.grid_memory import require_grid_memory
from microtome.causal.metrics import build_readout
from microtome.causal.token_effects import TokenEffects
from microtome.causal.token_measurement import group_scores_by_row, map_over_answer_tokens
from microtome.core.arrays import Array
from microtome.core.registry import require_analysis
from microtome.core.statistics import compute_bounds, estimate_mean
from microtome.data.clusters import cluster_examples
from microtome.data.prompt_lists import TaskSource
from microtome.data.task import TaskBatch
from microtome.data.task_columns import ColumnMap
from microtome.data.task_examples import read_examples
from microtome.lens.direct_effect_grid import build_direct_effect_grid
from microtome.lens.direct_effects import compute_token_direct_effects
from microtome.model import Model, isolate_torch_state


@isolate_torch_state()
def direct(
    model: Model,
    prompts: TaskSource = "ioi",
    *,
    generate_answers: int | None = None,
    column_map: ColumnMap | None = None,
    chat: bool = False,
    verbatim: bool = False,
    seed: int = 0,
) -> DirectResult:
    """Split the logit difference, or the log probability if there is no wrong answer, into terms that sum to it.

    Parameters
    ----------
    model
        The model to run.
    prompts
        A file or a list of dicts, with the columns `prompt`, `answer` and optionally `wrong`; or the name of a built-in
        task: "ioi", "induction" or "greater-than".
    generate_answers
        Use the model's own greedy reply, of up to this many tokens, as each answer. `prompts` then needs no answers,
        and can be a list of prompts or a text file with one on each line.
    column_map
        The column of each role, such as {"prompt": "sentence", "answer": "label"} or "prompt=sentence,answer=label".
        By default, columns are recognized by name.
    chat
        Send each prompt as a user's message, in the model's chat template.
    verbatim
        Take prompts and answers exactly as typed.
    seed
        The seed of a built-in task's prompts.

    Returns
    -------
    DirectResult
        The direct effect of each head and MLP, and of each token mixer that is not split into heads. If an
        answer has several tokens, `token_effects` has the effects on each.

    Raises
    ------
    InputError
        If `prompts` cannot be read or lacks a column, if `seed` or `generate_answers` is out of range, or if the
        model's logits are not a sum over its components.

    Examples
    --------
    >>> result = microtome.direct(model, [{"prompt": "one two three", "answer": " four", "wrong": " six"}])
    >>> total_of_heads = result.parts["heads"].value
    """
    require_analysis(model, "direct")
    examples = read_examples(
        model,
        prompts,
        paired=False,
        column_map=column_map,
        chat=chat,
        verbatim=verbatim,
        generate_answers=generate_answers,
        seed=seed,
    )
    # A probability difference is not a sum over components, so sets of answers use their mean logits.
    metric = "logit_diff" if examples[0].wrong else "log_prob"
    clusters = cluster_examples(examples)

    def attribute_batch(task: TaskBatch) -> Sequence[Tensor]:
        effects = compute_token_direct_effects(model, task.clean, task.difference)
        metric_values = build_readout(task, metric).compute_token_scores(model, effects.final)
        outputs = (
            effects.heads,
            effects.mixers,
            effects.mlps,
            effects.embedding,
            effects.biases,
            effects.edits,
            metric_values,
        )
        return [group_scores_by_row(task.difference.scored, values) for values in outputs]

    cell_count = model.n_layers * (model.n_heads + 1)
    require_grid_memory(cell_count, len(examples), "Pass fewer `prompts`.")
    totals, token_values = map_over_answer_tokens(
        model, examples, attribute_batch, "Attributing", cell_count=cell_count
    )
    heads, mixers, mlps, embedding, biases, edit_effects, metric_values = totals
    terms = {}  # each [prompt]
    for name, effects in {"heads": heads, "token mixers": mixers, "MLPs": mlps}.items():
        if not np.isnan(effects).all():
            terms[name] = np.nansum(effects.reshape(len(effects), -1), 1)
    terms |= {"embedding": embedding, "biases": biases}
    if edit_effects.any():
        terms["edits"] = edit_effects
    terms["softmax and softcap"] = metric_values - sum(terms.values())
    samples, column_labels = build_direct_effect_grid(heads, mixers, mlps)  # [prompt, layer, column]
    missing_mask = np.isnan(samples).all(0)
    return DirectResult(
        provenance=model.create_provenance(seed),
        behaviour=measure_baseline(model, examples, metric, metric_values),
        axes=[Axis.from_count("Layer", model.n_layers), Axis("Head", column_labels)],
        effect=samples.mean(0, dtype=float),
        bounds=compute_bounds(samples, source="the direct effects", clusters=clusters, missing_mask=missing_mask),
        samples=samples,
        token_effects=_build_token_effects(token_values) if token_values else None,
        parts={name: estimate_mean(values, source=name, clusters=clusters) for name, values in terms.items()},
    )


def _build_token_effects(token_values: Sequence[Array]) -> TokenEffects:
    """Lay out the outputs of `direct`'s batches, each [prompt, token, ...], as its grid."""
    heads, mixers, mlps, *_, metric_values = token_values
    for effects in (heads, mixers, mlps):
        effects[:, :, np.isnan(effects[0, 0])] = np.nan  # a missing component is zero after an answer's end
    samples, _ = build_direct_effect_grid(heads, mixers, mlps)  # [prompt, token, layer, column]
    return TokenEffects(samples, metric_values)
