"""Converting a pruned graph's columns and logits to the labelled nodes of a `GraphResult`."""

from dataclasses import replace
from pathlib import Path

from microtome.core.errors import InputError
from microtome.core.result import load_result
from microtome.graphs.basis import Basis
from microtome.graphs.matrix import AttributionMatrix, ColumnLayout
from microtome.graphs.node_names import NamingInputs, NodeNamer, find_baseline_side_nodes
from microtome.graphs.node_outputs import NodeOutputs
from microtome.graphs.nodes import Nodes
from microtome.graphs.pruning import PrunedGraph
from microtome.graphs.records import Node
from microtome.graphs.targets import LogitTargets
from microtome.graphs.transcoder_basis import TranscoderBasis
from microtome.sae.browsing.analysis import read_labels
from microtome.sae.browsing.result import BrowseResult
from microtome.sae.naming.result import TokenEvidence

_PROMOTED_TOKEN_COUNT = 4


def load_examples(basis: Basis, examples: BrowseResult | str | Path | None) -> BrowseResult | None:
    """Load the `examples` argument of `graph`, and check that it describes the basis's transcoder."""
    if examples is None:
        return None
    result = load_result(examples) if isinstance(examples, str | Path) else examples
    expected_signature = basis.dictionary.signature if isinstance(basis, TranscoderBasis) else None
    if not isinstance(result, BrowseResult) or result.signature != expected_signature:
        raise InputError(
            "The examples are not this transcoder's. Pass as `examples` the directory that `sae browse` wrote for it."
        )
    return result


def describe_nodes(
    basis: Basis,
    matrix: AttributionMatrix,
    pruned: PrunedGraph,
    browse_result: BrowseResult | None,
    naming_inputs: NamingInputs | None = None,
) -> list[Node]:
    """Return a `Node` for each kept column, in order, and then one for each logit target.

    Features take their automatic names from `browse_result`. Otherwise they are named if `naming_inputs` is passed,
    which runs the model.
    """
    influence = pruned.influence[pruned.columns].tolist()
    cumulative_influence = pruned.cumulative_influence[pruned.columns].tolist()
    feature_nodes = matrix.nodes[pruned.node_columns]
    nodes = []
    if len(feature_nodes):
        outputs = NodeOutputs.from_nodes(basis, feature_nodes, is_for_naming=naming_inputs is not None)
        evidence = outputs.build_evidence(basis.model.tokenizer)
        nodes = _describe_features(basis, feature_nodes, influence, cumulative_influence, evidence, browse_result)
        if naming_inputs and (browse_result is None or browse_result.names is None):
            namer = NodeNamer(basis, feature_nodes, influence[: len(nodes)], outputs, naming_inputs)
            nodes = _add_names(nodes, namer, matrix.logit_targets)
    columns = pruned.columns.tolist()
    for rank in range(len(feature_nodes), len(columns)):
        nodes.append(_describe_input(basis, matrix.columns, columns[rank], influence[rank], cumulative_influence[rank]))
    return [*nodes, *_describe_logits(basis, matrix.logit_targets)]


def _describe_features(
    basis: Basis,
    nodes: Nodes,
    influence: list[float],
    cumulative_influence: list[float],
    evidence: list[TokenEvidence],
    browse_result: BrowseResult | None,
) -> list[Node]:
    """Describe features or neurons. The lists start with their entries."""
    is_transcoder = isinstance(basis, TranscoderBasis)
    labels = read_labels(basis.dictionary) if isinstance(basis, TranscoderBasis) else {}
    layers = nodes.layers.tolist()
    positions = nodes.positions.tolist()
    indices = nodes.indices.tolist()
    activations = nodes.values.tolist()
    is_baseline_side = find_baseline_side_nodes(basis, nodes).tolist()
    descriptions = []
    for rank, node_id in enumerate(nodes.format_ids()):
        feature = sum(basis.feature_counts[: layers[rank]]) + indices[rank]  # a dictionary numbers through its layers
        description = Node(
            id=node_id,
            kind="feature",
            layer=layers[rank],
            position=positions[rank],
            index=indices[rank],
            label=labels.get(feature, ""),
            influence=influence[rank],
            cumulative=cumulative_influence[rank],
            activation=activations[rank],
            promoted=list(evidence[rank].promoted)[:_PROMOTED_TOKEN_COUNT],
            examples=browse_result.examples.get_snippets(feature) if browse_result else [],
            expert=basis.get_expert_index(layers[rank], indices[rank]),
            dictionary_feature=feature if is_transcoder else None,
            automatic_name=browse_result.get_name(feature) if browse_result else None,
            evidence=evidence[rank],
            is_baseline_side=is_baseline_side[rank],
        )
        descriptions.append(description)
    return descriptions


def _add_names(nodes: list[Node], namer: NodeNamer, targets: LogitTargets) -> list[Node]:
    columns = zip(nodes, namer.find_names(targets.token_ids), namer.list_activating_tokens(), strict=True)
    return [
        replace(node, automatic_name=name, evidence=replace(node.evidence, activating=activating))
        for node, name, activating in columns
    ]


def _describe_input(basis: Basis, layout: ColumnLayout, column: int, influence: float, cumulative: float) -> Node:
    """Describe a column that has no incoming edges: a token, an error, untraced nodes, or a change of attention."""
    kind, layer, position = layout.locate_column(column)
    if kind == "token":
        token_id = int(basis.tokens.ids[0, position])
        label = basis.token_labels[position]
        return Node(f"E_{token_id}_{position}", "token", -1, position, token_id, label, influence, cumulative)
    node_id = f"{kind.replace(' ', '-')}_{layer}_{position}"
    return Node(node_id, kind, layer, position, index=-1, label="", influence=influence, cumulative=cumulative)


def _describe_logits(basis: Basis, targets: LogitTargets) -> list[Node]:
    layer = basis.model.n_layers
    position = basis.tokens.sequence_length - 1
    return [
        # circuit-tracer's ids put the logits at layer `n_layers + 1`.
        Node(f"{layer + 1}_{token_id}_{position}", "logit", layer, position, token_id, label, probability, 0.0)
        for token_id, label, probability in zip(
            targets.token_ids, targets.labels, targets.probabilities.tolist(), strict=True
        )
    ]
