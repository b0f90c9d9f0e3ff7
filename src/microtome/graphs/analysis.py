"""`microtome.graph`, which runs all the stages that `microtome.graphs` lists, and `trace_graph`, the first ones."""

from dataclasses import replace
from pathlib import Path

import torch

from microtome.data.answers import Answer
from microtome.data.sources import Texts
from microtome.graphs.applied_interventions import measure_intervention
from microtome.graphs.grouping import NodeGroups, read_groups_and_labels
from microtome.graphs.interventions import Intervention
from microtome.graphs.node_names import NamingInputs
from microtome.graphs.result import GraphResult
from microtome.graphs.stages import assign_groups, assign_labels, summarize_graph, validate_naming_source
from microtome.graphs.tracing import build_traced_graph
from microtome.model import Model, Prompts, isolate_torch_state
from microtome.sae.browsing.result import BrowseResult
from microtome.sae.storage import DictionaryLike

DEFAULT_EDGE_THRESHOLD = 0.98


@isolate_torch_state()
@torch.no_grad()
def graph(
    model: Model,
    prompt: Prompts,
    *,
    baseline_prompt: Prompts | None = None,
    transcoder: DictionaryLike | None = None,
    target: Answer | None = None,
    versus: Answer | None = None,
    verbatim: bool = False,
    max_nodes: int | None = None,
    node_threshold: float | None = None,
    edge_threshold: float = DEFAULT_EDGE_THRESHOLD,
    groups: NodeGroups | str | Path | None = None,
    examples: BrowseResult | str | Path | None = None,
    text: Texts | None = None,
    intervention: Intervention | None = None,
    check: bool = True,
    seed: int = 0,
) -> GraphResult:
    """Build the attribution graph of a prompt's next token, and test it against the model.

    Parameters
    ----------
    model
        The model to explain.
    prompt
        One prompt: text, chat messages or token ids.
    baseline_prompt
        A similar prompt with another answer, which makes the graph contrastive: each node is its activation in `prompt`
        minus that in the baseline. A graph of neurons has by default `prompt` with a word resampled from the model.
    transcoder
        A dictionary with a transcoder for each MLP, or its directory or hub name. By default, nodes are MLP neurons:
        in a mixture of experts, those of the selected and the shared experts.
    target
        The token whose logit to explain, as text or an id. Text gets a leading space if the model finds that spelling
        likelier. By default, the likeliest token. With no baseline and no `versus`, the likeliest tokens that cover
        95% of the probability, at most 10.
    versus
        A token whose logit is subtracted from the target's. By default, the baseline's likeliest other token. With no
        baseline, the mean logit is subtracted. With `versus`, an answer of several tokens stands for its first.
    verbatim
        Use `target` and `versus` exactly as spelled.
    max_nodes
        The maximum number of traced nodes. By default, 400 in a contrastive graph, and otherwise 3,000.
    node_threshold, edge_threshold
        The fractions of influence that pruning keeps. For nodes, by default 1 with a baseline, and otherwise 0.8.
    groups
        Node ids by supernode name, or the file that the viewer saves, whose node labels are read too. By default,
        nodes are grouped automatically.
    examples
        The result of `browse` for this transcoder, or its directory.
    text
        The corpus whose first tokens name the nodes. By default, text that the model samples once, which is cached.
    intervention
        A change to nodes, which is measured in the model.
    check
        Test the graph and its supernodes in the model, and give nodes automatic names, which are scored on held-out
        text. Without it, the result's `run_checks` and `name_nodes` can do so later.
    seed
        The seed for the default baseline and the random controls.

    Returns
    -------
    GraphResult
        The pruned graph, its supernodes and its checks. If a check fails, the summary's first line says so. Its methods
        prune, regroup, suppress and swap without tracing again.

    Raises
    ------
    InputError
        If `transcoder` does not cover every MLP of this model, `target` or `versus` is not one token, the prompt has
        no token after position 0 or equals `baseline_prompt`, `intervention` names an unknown node, a limit or
        threshold is out of range, or the model cannot be linearized exactly, as when a layer has no attention pattern.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20)
    >>> most_influential = result.table().nlargest(5, "influence")
    >>> contrast = microtome.graph(model, " one two three", baseline_prompt=" one two five", max_nodes=20)
    """
    validate_naming_source(examples, text)
    node_groups, labels = read_groups_and_labels(groups)
    result, state = build_traced_graph(
        model,
        prompt,
        baseline_prompt=baseline_prompt,
        transcoder=transcoder,
        target=target,
        versus=versus,
        verbatim=verbatim,
        max_nodes=max_nodes,
        node_threshold=node_threshold,
        edge_threshold=edge_threshold,
        examples=examples,
        naming=NamingInputs(text) if check else None,
        seed=seed,
    )
    result = assign_labels(result, labels)
    result = summarize_graph(assign_groups(result, node_groups), state, check=check)
    if intervention:
        result = replace(result, intervention=measure_intervention(result, state, intervention))
    return result


@isolate_torch_state()
@torch.no_grad()
def trace_graph(
    model: Model,
    prompt: Prompts,
    *,
    baseline_prompt: Prompts | None = None,
    transcoder: DictionaryLike | None = None,
    target: Answer | None = None,
    versus: Answer | None = None,
    verbatim: bool = False,
    max_nodes: int | None = None,
    node_threshold: float | None = None,
    edge_threshold: float = DEFAULT_EDGE_THRESHOLD,
    seed: int = 0,
) -> GraphResult:
    """Run only the first stages of `graph`: compute the edges, and prune them.

    The later stages are the result's methods `name_nodes`, `regroup_nodes` and `run_checks`.

    Parameters
    ----------
    model, prompt, baseline_prompt, transcoder, target, versus, verbatim
        What to explain, as in `graph`.
    max_nodes, node_threshold, edge_threshold, seed
        How to trace and prune it, as in `graph`.

    Returns
    -------
    GraphResult
        The pruned graph, with no automatic names, supernodes or checks.

    Raises
    ------
    InputError
        As `graph` does.

    Examples
    --------
    >>> traced = microtome.trace_graph(model, " one two three", max_nodes=20)
    >>> result = traced.name_nodes(model).regroup_nodes(model)
    """
    result, _ = build_traced_graph(
        model,
        prompt,
        baseline_prompt=baseline_prompt,
        transcoder=transcoder,
        target=target,
        versus=versus,
        verbatim=verbatim,
        max_nodes=max_nodes,
        node_threshold=node_threshold,
        edge_threshold=edge_threshold,
        seed=seed,
    )
    return result
