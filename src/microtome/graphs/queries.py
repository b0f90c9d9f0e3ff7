"""The stages that can run on an existing graph, fresh or loaded. Each is also a method of `GraphResult`.

None computes an edge again. One that takes the model first reruns the prompt and its baseline (`state`).
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from microtome.core.errors import InputError
lazy from microtome.data.sources import Texts
lazy from microtome.graphs.applied_interventions import (
    build_clamp_edits,
    build_intervention_edits,
    measure_intervention,
)
lazy from microtome.graphs.grouping import NodeGroups, read_groups_and_labels
lazy from microtome.graphs.interventions import Intervention, list_names, require_names
lazy from microtome.graphs.result import GraphResult
lazy from microtome.graphs.stages import apply_thresholds, assign_groups, assign_labels, assign_names, summarize_graph
lazy from microtome.graphs.state import restore_state
lazy from microtome.model import Edit, Model, Prompts
lazy from microtome.sae.browsing.result import BrowseResult
lazy from microtome.sae.storage import DictionaryLike


def prune_nodes(
    result: GraphResult,
    model: Model | None = None,
    *,
    node_threshold: float | None = None,
    edge_threshold: float | None = None,
    transcoder: DictionaryLike | None = None,
    check: bool = True,
) -> GraphResult:
    """Prune the graph with other thresholds, and group it again unless its groups are the user's.

    Parameters
    ----------
    model
        The model that the graph was traced in. Without it, nothing is measured, and no node can be added.
    node_threshold, edge_threshold
        The fractions of the unpruned graph's influence to keep. By default, the current ones. A result without
        `unpruned`, as from version 1, takes only lower values, and its edge threshold is approximate.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.
    check
        Test the new graph in `model`, and score the names of added nodes.

    Returns
    -------
    GraphResult
        A new result, without the earlier checks and intervention.

    Raises
    ------
    InputError
        If a threshold is out of range, it adds nodes and `model` is None, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> smaller = result.prune_nodes(node_threshold=0.5)
    >>> larger = result.prune_nodes(model, node_threshold=0.95)
    """
    thresholds = (
        result.thresholds[0] if node_threshold is None else node_threshold,
        result.thresholds[1] if edge_threshold is None else edge_threshold,
    )
    with restore_state(result, model, transcoder) as state:
        pruned_result, pruned_state = apply_thresholds(_clear_command(result), state, thresholds, check=check)
        return summarize_graph(pruned_result, pruned_state, check=check)


def name_nodes(
    result: GraphResult,
    model: Model,
    *,
    examples: BrowseResult | str | Path | None = None,
    text: Texts | None = None,
    transcoder: DictionaryLike | None = None,
) -> GraphResult:
    """Name the graph's nodes, and score the names. The supernodes keep their names until `regroup_nodes`.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    examples, text
        As in `graph`.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    GraphResult
        A new result.

    Raises
    ------
    InputError
        If `examples` or `text` cannot be read, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.trace_graph(model, " one two three", max_nodes=20).name_nodes(model)
    """
    with restore_state(result, model, transcoder) as state:
        return assign_names(_clear_command(result), state, examples, text)


def regroup_nodes(
    result: GraphResult,
    model: Model | None = None,
    groups: NodeGroups | str | Path | None = None,
    *,
    transcoder: DictionaryLike | None = None,
    check: bool = True,
) -> GraphResult:
    """Replace the supernodes, and build their summary graph.

    Parameters
    ----------
    model
        The model that the graph was traced in. Without it, no supernode is tested, or named by its output.
    groups
        The members of each new supernode, by its name, or the file that the viewer saves. A member is a node's id or
        a current supernode's name. The file's node labels are read too. By default, nodes are grouped automatically.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.
    check
        Test the graph and its new supernodes in `model`.

    Returns
    -------
    GraphResult
        A new result. It keeps the checks that do not depend on supernodes, and has no intervention.

    Raises
    ------
    InputError
        If `groups` cannot be read or has an unknown member, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> top_ids = result.table().query("kind == 'feature'").nlargest(3, "influence").index.tolist()
    >>> regrouped = result.regroup_nodes(model, {"top three": top_ids})
    """
    node_groups, labels = read_groups_and_labels(groups)
    result = assign_labels(result, labels)
    with restore_state(result, model, transcoder) as state:
        return summarize_graph(assign_groups(_clear_command(result), node_groups), state, check=check)


def run_checks(result: GraphResult, model: Model, *, transcoder: DictionaryLike | None = None) -> GraphResult:
    """Test the graph and its supernodes in the model, as `graph` does unless `check` is false.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    GraphResult
        A new result, with ablations, faithfulness and a confirmed path. `name_nodes` scores the names.

    Raises
    ------
    InputError
        If `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> failures = result.run_checks(model).describe_failures()
    """
    with restore_state(result, model, transcoder) as state:
        state.require_basis()
        return summarize_graph(_clear_command(result), state, check=True)


def apply_intervention(
    result: GraphResult, model: Model, intervention: Intervention, *, transcoder: DictionaryLike | None = None
) -> GraphResult:
    """Measure an `Intervention` in the model.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    intervention
        The change to nodes or supernodes. It replaces any earlier one.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    GraphResult
        The same graph, with the outcome in `intervention`.

    Raises
    ------
    InputError
        If a name is unknown, the donor does not fit, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> doubling = microtome.Intervention({result.feature_nodes[0].id: 2})
    >>> logit_change = result.apply_intervention(model, doubling).intervention.change
    """
    with restore_state(result, model, transcoder) as state:
        return replace(_clear_command(result), intervention=measure_intervention(result, state, intervention))


def suppress_nodes(
    result: GraphResult,
    model: Model,
    names: str | Sequence[str],
    *,
    frozen: bool = False,
    transcoder: DictionaryLike | None = None,
) -> GraphResult:
    """Return nodes to their activations in the baseline, or to zero if there is none, and measure the outcome.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    names
        Node ids or supernodes. "g2 say Tokyo" can also be named "g2" or "say Tokyo".
    frozen
        Hold attention patterns, norm scales and expert routing at their original values.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    GraphResult
        The same graph, with the outcome in `intervention`.

    Raises
    ------
    InputError
        If a name is unknown, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> predictions = result.suppress_nodes(model, "g1").intervention.guesses
    """
    suppression = Intervention(dict.fromkeys(require_names(names), 0.0), frozen=frozen)
    return apply_intervention(result, model, suppression, transcoder=transcoder)


def swap_nodes(
    result: GraphResult,
    model: Model,
    names: str | Sequence[str] = (),
    *,
    donor: Prompts | GraphResult | None = None,
    donor_names: str | Sequence[str] = (),
    strength: float = 1.0,
    frozen: bool = False,
    transcoder: DictionaryLike | None = None,
) -> GraphResult:
    """Give nodes their activations in another prompt, and measure the outcome.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    names
        This graph's node ids or supernodes. Without these and `donor_names`, all nodes at the tokens that differ.
    donor
        The other prompt, or its graph. By default, the baseline. If it has another length, its tokens are aligned
        with the prompt's as a baseline's are.
    donor_names
        Supernodes of the graph `donor`, which also take their activations in it. So `names` switch one concept off,
        and `donor_names` switch another on.
    strength
        The factor on the changes. 1 gives the donor's activations exactly.
    frozen
        Hold attention patterns, norm scales and expert routing at their original values.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    GraphResult
        The same graph, with the outcome in `intervention`.

    Raises
    ------
    InputError
        If a name is unknown, the donor does not fit, or `model` or `transcoder` is another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> other = microtome.graph(model, " five six seven", max_nodes=20, check=False)
    >>> text = result.swap_nodes(model, "g1", donor=other, donor_names="g1").intervention.continuation
    """
    if donor is None:
        if result.baseline is None:
            raise InputError("This graph has no baseline to take the activations from. Pass `donor`.")
        donor = result.baseline.token_ids
    swap = Intervention({}, donor, list_names(names), frozen, list_names(donor_names), strength)
    return apply_intervention(result, model, swap, transcoder=transcoder)


def build_edits(
    result: GraphResult,
    model: Model,
    nodes: str | Sequence[str] | Intervention,
    *,
    scale: float | None = None,
    clamp: float | None = None,
    transcoder: DictionaryLike | None = None,
) -> list[Edit]:
    """Return edits that ablate, scale or clamp nodes, or that make an `Intervention`.

    Each node is edited at its own position, in every row. So the edits are for the graph's prompt, for its
    continuations, and for prompts whose tokens line up with it.

    Parameters
    ----------
    model
        The model that the graph was traced in.
    nodes
        Node ids or supernodes, which by default are ablated as in `suppress_nodes`, or an `Intervention`.
    scale
        The factor on the nodes' activations in the graph, as in `Intervention`.
    clamp
        The activation to give each node. No baseline is added to it.
    transcoder
        The graph's transcoder. By default, it is loaded by its saved name.

    Returns
    -------
    list of Edit
        Edits for `Model.run`, `Model.generate`, `Model.bind_edits`, `sweep` or `measure_edits`.

    Raises
    ------
    InputError
        If a name is unknown, `scale`, `clamp` and an `Intervention` are combined, or `model` or `transcoder` is
        another one.

    Examples
    --------
    >>> result = microtome.graph(model, " one two three", max_nodes=20, check=False)
    >>> texts = model.generate(" one two three", result.build_edits(model, "g1", scale=3), max_tokens=3)
    """
    if sum([isinstance(nodes, Intervention), scale is not None, clamp is not None]) > 1:
        raise InputError(f"Pass only one of `scale`, `clamp` and an `Intervention`; got {scale=} and {clamp=}.")
    with restore_state(result, model, transcoder) as state:
        if isinstance(nodes, Intervention):
            return build_intervention_edits(result, state, nodes)
        if clamp is not None:
            return build_clamp_edits(result, state, require_names(nodes), clamp)
        scaling = Intervention(dict.fromkeys(require_names(nodes), scale or 0.0))
        return build_intervention_edits(result, state, scaling)


def _clear_command(result: GraphResult) -> GraphResult:
    """Return `result` without its command line, which does not reproduce a query."""
    return replace(result, provenance=replace(result.provenance, command=None))
