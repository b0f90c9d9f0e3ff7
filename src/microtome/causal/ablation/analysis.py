"""`microtome.ablate`: ablate components singly and as a set, and find the heads that compensate.

1. Replace each component's output in turn, and measure the change in the metric on every prompt.
2. Take the named components as the set. If none were named, select the most harmful ones on half of the prompts.
3. On the other prompts, ablate the whole set, and random sets from the same layers as controls.
4. Find backup heads: later heads whose direct effect on the answer rises when the set is ablated.
5. If answers have several tokens, find the parts of the prompt that each depends on (`causal.prompt_dependence`).

A dictionary has too many features for step 1, so `microtome.causal.features` ranks them by attribution first.

Wang et al. 2022, "Interpretability in the Wild: a Circuit for Indirect Object Identification in GPT-2 small".
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

import numpy as np

from microtome.causal.ablation.ablation_edits import Ablator, add_resampling_prompts
from microtome.causal.ablation.components import (
    WHOLE_BRANCH_KINDS,
    AblatedPart,
    ModelComponent,
    parse_components,
    parse_features,
    require_components,
)
from microtome.causal.ablation.experiment import AblationExperiment
from microtome.causal.ablation.result import REPLACEMENT_DESCRIPTIONS, AblationResult
from microtome.causal.baseline_measurement import measure_baseline
from microtome.causal.effect_grid import Axis, scatter_to_grid, scatter_token_effects
from microtome.causal.experts import resolve_routing_mode
from microtome.causal.features.experiment import FeatureExperiment
from microtome.causal.features.options import DEFAULT_TOP_FEATURE_COUNT
from microtome.causal.features.units import list_feature_units, load_dictionary_for_model
from microtome.causal.features.values import list_active_features
from microtome.causal.grid_memory import require_grid_memory
from microtome.causal.metrics import Metric, resolve_metric
from microtome.causal.position_selection import PositionSelection
from microtome.causal.prompt_dependence import attach_prompt_dependence
from microtome.core.arrays import Array
from microtome.core.errors import InputError, require_at_least, require_one_of, validate_seed
from microtome.core.registry import ABLATION_SITE_NAMES, require_analysis
from microtome.core.statistics import compute_bounds
from microtome.data.alignment import describe_alignment
from microtome.data.clusters import cluster_examples
from microtome.data.position_names import parse_position_names
from microtome.data.prompt_lists import TaskSource
from microtome.data.sources import Texts
from microtome.data.task_columns import ColumnMap
from microtome.data.task_examples import read_examples
from microtome.model import Model, isolate_torch_state
from microtome.sae.logit_effects import LOGIT_TOKEN_DESCRIPTION
from microtome.sae.provenance import build_provenance
from microtome.sae.storage import DictionaryLike


@isolate_torch_state()
def ablate(
    model: Model,
    prompts: TaskSource = "ioi",
    *,
    heads: Sequence[str] = (),
    mlps: Sequence[int] = (),
    neurons: Sequence[str] = (),
    experts: Sequence[str] = (),
    features: Sequence[int | str] = (),
    by: str = "head",
    layers: Sequence[int] | None = None,
    dictionary: DictionaryLike | None = None,
    top_features: int = DEFAULT_TOP_FEATURE_COUNT,
    positions: Sequence[str | int] | None = None,
    method: str = "mean",
    metric: Metric | None = None,
    text: Texts | None = None,
    freeze_routing: bool = False,
    column_map: ColumnMap | None = None,
    chat: bool = False,
    verbatim: bool = False,
    generate_answers: int | None = None,
    seed: int = 0,
) -> AblationResult:
    """Ablate heads, MLPs, neurons, experts or features, one at a time and as a set.

    If no component is named, every component of one kind is ablated, and the three most harmful form the set. Half of
    the prompts then select the set, and the other half test it.

    Parameters
    ----------
    model
        The model to run.
    prompts
        A file or a list of dicts, with the columns `prompt`, `answer` and optionally `wrong`; or the name of a built-in
        task: "ioi", "induction" or "greater-than".
    heads
        Heads in the set, such as `["5.5", "6.9"]`.
    mlps
        Layers whose MLPs are in the set.
    neurons
        Neurons in the set, as layer and index, such as `["5.1200"]`.
    experts
        Experts in the set, as layer and index, such as `["3.5"]`.
    features
        Features of `dictionary` in the set, as indices in the whole dictionary, or as layer and index, such as "2.310".
    by
        If no component is named, the kind to ablate: "head", "mlp", "neuron", "expert", "mixer" or "feature". "mlp" is
        a layer's whole feed-forward block, and "mixer" is its whole token mixer, such as attention or a state-space
        block. "feature" ranks all features by attribution, and ablates the top ones and each reconstruction error.
    layers
        If no component is named, the layers to ablate in. By default, all. Required if `by` is "neuron".
    dictionary
        For features: an autoencoder, a transcoder or a cross-layer transcoder, or its directory or hub name.
    top_features
        With `by` "feature", the number of features with the largest attributions to ablate exactly.
    positions
        Ablate only at these positions, all at once: token indices, columns of `prompts` that quote the prompt, or names
        such as "last", "prompt" and "completion". By default, every position after the first.
    method
        The replacement value: "mean" over `text`, "prompt-mean" over the prompts, "zero", or "resample" from the
        corrupt prompt or, if there is none, from another prompt. An expert's mean is over the tokens that are routed to
        it, and replaces its output on such tokens only, times their routing weights.
    metric
        "logit_diff", "prob_diff", "log_prob" or "kl"; or a function that maps logits, [n, vocabulary], and example
        indices, [n], to scores, [n]. By default "logit_diff"; "prob_diff" for sets of answers; or "log_prob" if there
        are no wrong answers. An `ActivationMetric` also reads activations.
    text
        The text over which "mean" averages. By default, a bundled page of prose.
    freeze_routing
        In a mixture of experts, keep the experts and routing weights of the unedited run. By default, later routers
        respond to the ablation, and may select other experts.
    column_map
        The column of each role, such as `{"clean": "sentence", "answer": "label"}` or "clean=sentence,answer=label". By
        default, columns are recognized by name.
    chat
        Send each prompt as a user's message, in the model's chat template.
    verbatim
        Take prompts and answers exactly as typed.
    generate_answers
        Use the model's own greedy reply, of up to this many tokens, as each answer. `prompts` then needs no answers,
        and can be a list of prompts or a text file with one on each line.
    seed
        The seed of a built-in task's prompts, of resampling, of the split and of the controls.

    Returns
    -------
    AblationResult
        Each component's effect, the set's joint effect, and the backup heads. A cell that the model lacks is NaN. With
        answers of several tokens, also the effects on each token: see `build_token_table` and `build_dependence_table`.

    Raises
    ------
    InputError
        If `prompts` cannot be read, a component does not exist, an option is invalid, or the metric is not finite.

    Examples
    --------
    >>> prompts = [{"prompt": "one two three", "answer": " four", "wrong": " six"}]
    >>> result = microtome.ablate(model, prompts, by="mlp", method="zero")
    >>> effect_by_layer = result.effect
    """
    validate_seed(seed)
    require_one_of("method", method, REPLACEMENT_DESCRIPTIONS)
    require_one_of("`by`", by, [*ABLATION_SITE_NAMES, "feature"])
    require_at_least("top_features", top_features, 1)
    parts: list[AblatedPart] = [*parse_components(model, heads, mlps, neurons, experts)]
    ranks_features = by == "feature" and not parts and not len(features)
    loaded_dictionary = None
    if ranks_features or len(features):
        loaded_dictionary = load_dictionary_for_model(model, dictionary)
        parts += parse_features(loaded_dictionary, features)
    elif dictionary is not None:
        raise InputError("`dictionary` is unused. Pass `features`, or `by` feature with no named components.")
    is_set_named = bool(parts)
    if is_set_named:
        axes = [Axis("Part", [str(part) for part in parts])]
        missing_mask = np.zeros(len(parts), dtype=bool)
    elif not ranks_features:
        components, axes, missing_mask = _build_component_grid(model, by, layers)
        parts += components
    routing_mode = resolve_routing_mode(model, freeze_routing)

    # Only resampling and the position `changed` read corrupt prompts, and None makes them optional.
    position_names = parse_position_names(positions)
    reads_corrupt = method == "resample" or any(name.endswith(("change", "changed")) for name in position_names)
    examples = read_examples(
        model,
        prompts,
        paired=None if reads_corrupt else False,
        column_map=column_map,
        chat=chat,
        verbatim=verbatim,
        generate_answers=generate_answers,
        seed=seed,
    )
    if method == "resample" and not examples[0].corrupt:
        examples = add_resampling_prompts(examples, seed)
    metric = resolve_metric(metric, examples)
    require_grid_memory(len(parts), len(examples), "Pass fewer `prompts` or `layers`.")
    if ranks_features:
        _validate_feature_ranking(metric, layers)
    selection = PositionSelection(model, examples, position_names)
    kinds = {part.kind for part in parts if isinstance(part, ModelComponent)}
    ablator = Ablator(
        model,
        examples,
        kinds,
        method,
        text,
        selection=selection,
        dictionary=loaded_dictionary,
        freeze_routing=freeze_routing,
    )
    clusters = cluster_examples(examples)
    experiment = AblationExperiment(model, examples, clusters, metric, ablator)

    random = Random(seed)
    if ranks_features:
        assert loaded_dictionary is not None
        feature_experiment = FeatureExperiment(
            model,
            loaded_dictionary,
            examples,
            metric,
            selection,
            ablator.feature_constants,
            freeze_routing=freeze_routing,
        )
        singles = experiment.measure_top_features(feature_experiment, top_features, seed, random)
        assert singles.feature_ranking is not None
        axes = [Axis("Feature", [unit.name for unit in singles.feature_ranking.units])]
        missing_mask = np.zeros(singles.effects.shape[1], dtype=bool)
    else:
        singles = experiment.measure_parts(parts, random, is_set_named=is_set_named)
    alignment = describe_alignment(model, examples) if method == "resample" else None
    baseline = measure_baseline(model, examples, metric, singles.clean_values, alignment=alignment)
    samples = scatter_to_grid(singles.effects, missing_mask)  # [prompt, *axes]
    source = f"the {baseline.metric_name} with a part ablated"
    bounds = compute_bounds(samples, source=source, clusters=clusters, missing_mask=missing_mask)

    provenance = model.create_provenance(seed)
    active_features = []
    if loaded_dictionary:
        provenance = build_provenance(model, seed, loaded_dictionary, weight_scores=LOGIT_TOKEN_DESCRIPTION)
        clean_prompts = model.tokenize([example.clean for example in examples])
        active_indices = list_active_features(model, loaded_dictionary, clean_prompts)
        active_features = list_feature_units(loaded_dictionary, active_indices)
    result = AblationResult(
        provenance=provenance,
        behaviour=baseline,
        axes=axes,
        effect=samples.mean(0, dtype=float),
        bounds=bounds,
        samples=samples,
        feature_ranking=singles.feature_ranking,
        restricted_positions=position_names,
        token_effects=scatter_token_effects(singles.token_effects, missing_mask),
        method=ablator.method,
        by="part" if is_set_named else by,
        together=experiment.measure_joint_ablation(singles, active_features, random),
        routing=routing_mode,
    )
    return attach_prompt_dependence(result, model, examples, metric, freeze_routing=freeze_routing)


def _validate_feature_ranking(metric: Metric, layers: Sequence[int] | None) -> None:
    if layers:
        raise InputError("With `by` feature, every feature of `dictionary` is ranked. Omit `layers`.")
    if metric == "kl":
        raise InputError(
            "`metric` kl has zero gradient at the unedited run, so it cannot rank features. Use another metric, or "
            "pass the `features` to ablate."
        )


def _build_component_grid(
    model: Model, kind: str, layers: Sequence[int] | None
) -> tuple[list[ModelComponent], list[Axis], Array]:
    """Return every component of `kind` in `layers` in row-major order, the grid's axes, and its missing cells."""
    require_analysis(model, "ablate", by=kind)
    if kind == "neuron" and not layers:
        raise InputError("Each layer has thousands of neurons. With `by` neuron, pass the `layers` to sweep.")
    layers = sorted(set(layers or range(model.n_layers)))
    components = require_components(model, kind, layers, "layers")
    axes = [Axis("Layer", [str(layer) for layer in layers])]
    count_by_layer = Counter(component.layer for component in components)
    counts = np.array([count_by_layer[layer] for layer in layers])
    if kind in WHOLE_BRANCH_KINDS:
        return components, axes, counts == 0
    axes.append(Axis.from_count(kind.capitalize(), int(counts.max())))
    return components, axes, np.arange(counts.max()) >= counts[:, None]
