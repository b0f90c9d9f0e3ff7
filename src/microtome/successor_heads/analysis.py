"""`microtome.successor`: find successor heads by four methods, then run follow-up experiments on them.

1. Weights: compute each head's OV circuit among the list items, and count the items that it maps to their successor.
2. Decomposition: factor all heads' matrices into a few components, and take the loadings on the one that best maps
   items to successors (`decomposition.py`).
3. Ablation: mean-ablate each head on runs of items, and measure the drop in the successor's margin (`list_task.py`).
4. Attribution: estimate that drop from gradients.

The follow-up experiments are in `attribution_error.py`, `upstream_paths.py`, `usage.py` and `component_inputs.py`.

Gould et al. (2023), "Successor Heads: Recurring, Interpretable Attention Heads In The Wild". The four methods follow
Anthropic's replication (Circuits Updates, September 2024).
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from microtome.core import progress
from microtome.core.arrays import Array
from microtome.core.errors import InputError, require_at_least, require_one_of, validate_seed
from microtome.core.head_grid import Head, HeadAxis, rank_heads
from microtome.core.registry import require_analysis
from microtome.core.statistics import compute_proportion_bounds
from microtome.data.ordinals import (
    BUILT_IN_LISTS,
    OrdinalLists,
    OrdinalVocabulary,
    read_lists,
    require_runs,
    tokenize_ordinal_lists,
)
from microtome.data.sources import Texts, convert_to_source
from microtome.heads.coverage import build_ov_axis
from microtome.heads.ov_circuits import center_over_inputs, compute_ordinal_matrices, detect_succession
from microtome.model import Model, isolate_torch_state, require_memory
from microtome.successor_heads.attribution_error import measure_attribution_errors
from microtome.successor_heads.component_inputs import measure_component_inputs
from microtome.successor_heads.decomposition import DECOMPOSITION_METHODS, Decomposition, decompose_matrices
from microtome.successor_heads.list_task import ListTask
from microtome.successor_heads.ordinal_metrics import (
    classify_top_outputs,
    compute_category_threshold,
    compute_succession_threshold,
    compute_test_scores,
)
from microtome.successor_heads.question_results import QuestionResults
from microtome.successor_heads.result import (
    RELATIONS,
    DecompositionComponent,
    SuccessorResult,
    SuccessorScores,
    find_succession_component,
)
from microtome.successor_heads.text_cases import TextCase, build_template_cases, find_text_cases
from microtome.successor_heads.upstream_paths import can_patch_paths, measure_upstream_paths
from microtome.successor_heads.usage import measure_text_usage

_MAX_SEARCHED_CHARACTERS = 1_000_000
_MAX_USER_TEXT_CASES = 60
_MAX_SAVED_MATRICES = 160
_MIN_HEAD_COUNT = 3
# The heads' matrices, their centered forms and a temporary.
_MATRIX_COPY_COUNT = 4
_MIN_COMPONENT_THRESHOLD = 0.25


@isolate_torch_state()
def successor(
    model: Model,
    sequences: OrdinalLists | None = None,
    *,
    text: Texts | None = None,
    centre: bool = False,
    decomposition: str = "ica",
    components: int = 16,
    questions: bool = True,
    seed: int = 0,
) -> SuccessorResult:
    """Find the heads that map a list item to the next, by weights, decomposition, ablation and attribution.

    The methods cover the layers that have attention. The first two also need verified weights, and their scores are
    missing (NaN) in other layers.

    Parameters
    ----------
    model
        The model to analyze.
    sequences
        Ordered lists: a file with one per line, a mapping from names to lists, or a sequence of lists. Only items of
        one token count. By default, built-in lists of numbers, letters, days and months.
    text
        Text to search for successions, on which the heads are also tested: a path, a `Source` or a list of documents.
    centre
        Whether to subtract each output token's mean logit over all inputs before scoring the weights.
    decomposition
        "ica" for independent component analysis, or "dictionary" for sparse dictionary learning.
    components
        The number of components to find. The rank of the heads' matrices can limit it.
    questions
        Whether to run the follow-up experiments: on attribution's error, on the heads' use outside bare lists, and on
        the information that the components read.
    seed
        The seed for the decomposition and all controls.

    Returns
    -------
    SuccessorResult
        Every head's score by each method, the components, and the follow-up experiments.

    Raises
    ------
    InputError
        If a list repeats an item or has no three consecutive items of one token each, if an option is invalid, if the
        model lacks the site `z` or has fewer than three heads, if all its heads have the same matrix, or if
        the matrices do not fit in memory.

    Examples
    --------
    >>> lists = {"numbers": ["one", "two", "three", "four"], "months": ["May", "June", "July"]}
    >>> result = microtome.successor(model, lists, components=2, questions=False)
    >>> top_heads = result.table().nlargest(3, "weights")
    """
    validate_seed(seed)
    require_one_of("decomposition", decomposition, DECOMPOSITION_METHODS)
    require_at_least("The number of components", components, 1)
    require_analysis(model, "successor")
    require_at_least("The number of heads in the model", len(model.all_heads()), _MIN_HEAD_COUNT)
    lists = BUILT_IN_LISTS if sequences is None else read_lists(sequences)
    ordinals = tokenize_ordinal_lists(model, lists)
    require_runs(ordinals, lists, every_list=sequences is not None)
    text_cases = _collect_text_cases(model, text, lists)

    # Weights. Matrices are [head of `axis`, input token, output token].
    axis = build_ov_axis(model)
    _require_matrix_memory(len(axis), len(ordinals.tokens))
    raw_matrices = compute_ordinal_matrices(model, ordinals)
    matrices = center_over_inputs(raw_matrices) if centre else raw_matrices
    relations = classify_top_outputs(matrices, ordinals).double().numpy()  # [item, head, relation]
    successor_hits = relations[..., RELATIONS.index("successor")]  # [item, head]
    other_hits = detect_succession(raw_matrices if centre else center_over_inputs(raw_matrices), ordinals)
    threshold = compute_succession_threshold(ordinals, len(axis))

    # Decomposition. A logit added to all outputs alike changes no prediction, and would fill the largest components.
    fitted_decomposition = None
    classified_components = []
    loadings = np.full(axis.grid_shape, np.nan)
    if len(axis) >= _MIN_HEAD_COUNT:
        doubly_centered = center_over_inputs(_center_over_outputs(raw_matrices))
        _require_distinct_matrices(model, doubly_centered)
        fitted_decomposition = decompose_matrices(doubly_centered, components, decomposition, seed)
        classified_components = _classify_components(fitted_decomposition, doubly_centered, axis, ordinals, threshold)
        loadings = find_succession_component(classified_components).loadings

    # Ablation and attribution.
    task = ListTask(model, ordinals)
    effects_by_mean = progress.map_with_progress(task.measure_effects, task.means, "Ablating every head")
    effects = dict(zip(task.means, effects_by_mean, strict=True))

    scores = SuccessorScores(
        weights=axis.expand_to_grid(successor_hits.mean(0)),
        ica=loadings,
        ablation=effects["sequences"].ablation,
        attribution=effects["sequences"].attribution,
    )
    matrix_heads = _select_matrix_heads(scores, threshold)
    result = SuccessorResult(
        provenance=model.create_provenance(seed, weight_scores="The weight scores and the components"),
        scores=scores,
        weight_bounds=axis.expand_bounds(compute_proportion_bounds(successor_hits, source="the weight score")),
        centred=centre,
        other_weights=axis.expand_to_grid(other_hits.double().mean(0).numpy()),
        threshold=threshold,
        outputs=axis.expand_to_grid(relations.mean(0)),
        items=[(item.text, item.category) for item in ordinals.unique_items],
        dropped=ordinals.dropped,
        matrix_heads=list(map(str, matrix_heads)),
        matrices=_quantize_to_int8(matrices[[axis.heads.index(head) for head in matrix_heads]]),
        decomposition=decomposition,
        components=classified_components,
        skill=task.measure_performance(),
        effects=effects,
    )
    if not questions:
        return result
    return replace(result, questions=_run_experiments(result, task, ordinals, fitted_decomposition, text_cases, seed))


def _require_matrix_memory(head_count: int, item_count: int) -> None:
    matrix_bytes = 4 * _MATRIX_COPY_COUNT * head_count * item_count**2
    gram_bytes = 2 * 8 * head_count**2  # with one block's term
    description = f"Decomposing {head_count:,} heads' matrices over {item_count} items"
    require_memory(matrix_bytes + gram_bytes, torch.device("cpu"), description, "Pass fewer items in `sequences`.")


def _collect_text_cases(model: Model, text: Texts | None, lists: Mapping[str, Sequence[str]]) -> list[TextCase]:
    cases = build_template_cases()
    if text is not None:
        prefix = convert_to_source(text).read_prefix(_MAX_SEARCHED_CHARACTERS, model.tokenizer.decode)
        cases += islice(find_text_cases(prefix, lists), _MAX_USER_TEXT_CASES)
    return cases


def _center_over_outputs(matrices: Tensor) -> Tensor:
    return matrices - matrices.mean(-1, keepdim=True)


def _require_distinct_matrices(model: Model, matrices: Tensor) -> None:
    if (matrices == matrices[0]).all():
        raise InputError(
            f"All heads of `model` ({model.name}) map the list items to the same logits, as zero weights do, so "
            "there is nothing to decompose. Pass a model with trained or randomly initialized weights."
        )


def _classify_components(
    decomposition: Decomposition,
    head_matrices: Tensor,
    axis: HeadAxis,
    ordinals: OrdinalVocabulary,
    succession_threshold: float,
) -> list[DecompositionComponent]:
    """Name each component for the first test that it passes. `head_matrices` is [head of `axis`, input, output]."""
    matrices = decomposition.combine_matrices(head_matrices)  # [component, input, output]
    relation_fractions = classify_top_outputs(matrices, ordinals).mean(0).double()  # [component, relation]
    single_output_threshold = max(succession_threshold, _MIN_COMPONENT_THRESHOLD)
    thresholds = {
        "succession": single_output_threshold,
        "repetition": single_output_threshold,
        "category": compute_category_threshold(ordinals, len(matrices)),
    }

    components = []
    for index, matrix in enumerate(matrices):
        scores = {test: float(score) for test, score in compute_test_scores(relation_fractions[index]).items()}
        passed_tests = [test for test, threshold in thresholds.items() if scores[test] > threshold]
        component = DecompositionComponent(
            name=passed_tests[0] if passed_tests else "unexplained",
            tests=scores,
            stability=float(decomposition.stability[index]),
            loadings=axis.expand_to_grid(decomposition.loadings[:, index]),
            matrix=_quantize_to_int8(matrix),
        )
        components.append(component)
    return components


def _select_matrix_heads(scores: SuccessorScores, weight_threshold: float) -> list[Head]:
    """Return the heads whose matrices are saved: of those with weight scores, the highest by weights or ablation."""
    relative_weights = scores.weights / weight_threshold
    relative_drops = scores.ablation / np.nanmax(np.abs(scores.ablation)).clip(1e-12)
    return rank_heads(np.maximum(relative_weights, relative_drops))[:_MAX_SAVED_MATRICES]


def _quantize_to_int8(matrices: Tensor) -> Array:
    """Scale each of `matrices`, [..., input, output], to at most 127 in magnitude.

    Rows are centered first, since only the order within a row matters.
    """
    centered = _center_over_outputs(matrices)
    max_magnitudes = centered.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)
    return (127 * centered / max_magnitudes).round().to(torch.int8).numpy()


def _run_experiments(
    result: SuccessorResult,
    task: ListTask,
    ordinals: OrdinalVocabulary,
    decomposition: Decomposition | None,
    text_cases: list[TextCase],
    seed: int,
) -> QuestionResults:
    """Run the follow-up experiments on the heads and components in `result`, under one progress bar."""
    heads, criterion = result.select_tested_heads()
    upstream_heads = result.select_upstream_heads()
    has_paths = not upstream_heads or can_patch_paths(task.model)
    # There is no effect to estimate unless the model continues the lists.
    mean_names = list(task.means) if result.skill.clear else []
    experiments: list[Callable[[], Any]] = [
        lambda: {mean_name: measure_attribution_errors(task, mean_name) for mean_name in mean_names},
        lambda: measure_upstream_paths(task, upstream_heads, heads, seed) if has_paths else None,
        lambda: measure_text_usage(task.model, text_cases, heads, task.means["prose"], seed),
        lambda: (
            decomposition and measure_component_inputs(task.model, ordinals, decomposition, result.components, seed)
        ),
    ]
    errors, paths, usage, inputs = progress.map_with_progress(operator.call, experiments, "Follow-up experiments")
    return QuestionResults(
        heads=list(map(str, heads)), chosen_by=criterion, errors=errors, feeds=paths, usage=usage, reading=inputs
    )
