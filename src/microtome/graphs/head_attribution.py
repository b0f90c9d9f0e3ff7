"""Head loadings: which heads carried a graph's edges between positions, and why they attended.

1. Select the summary graph's edges between positions, and the full graph's most influential ones.
2. Split each among the heads (`head_paths`). The rest of its weight is its remainder.
3. Explain the attention scores that carry the most important edges (`microtome.heads.explanation`).
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from microtome.core.errors import InputError
from microtome.core.head_grid import Head
from microtome.graphs.basis import Basis
from microtome.graphs.head_loadings import EdgeLoadings, HeadLoading, HeadLoadings
from microtome.graphs.head_paths import SourceSet, TargetSet, split_edges_by_head
from microtome.graphs.matrix import AttributionMatrix
from microtome.graphs.result import GraphResult
from microtome.graphs.transcoder_basis import TranscoderBasis
from microtome.heads.explanation.explainer import AttentionExplainer
from microtome.heads.explanation.score_explanation import ScoreExplanation
from microtome.heads.explanation.widget import SHOWN_SOURCE_COUNT

NODE_EDGE_COUNT = 16
EXPLANATION_COUNT = 6
_LISTED_HEAD_COUNT = 5

type _Cell = tuple[str, int, int]  # a head, a query position and a key position


@dataclass(frozen=True)
class _Edge:
    """An edge between two sets of nodes. `source` and `target` are those of `EdgeLoadings`."""

    source: int
    target: int
    source_ids: tuple[str, ...]
    target_ids: tuple[str, ...]
    weight: float
    is_signed: bool  # whether each target node counts with the sign of its activation


def compute_head_loadings(result: GraphResult, basis: Basis, matrix: AttributionMatrix) -> HeadLoadings:
    """Split the main edges between positions of `result`, whose edges before pruning are `matrix`."""
    summary_edges = _select_summary_edges(result)
    edges = [*summary_edges, *_select_node_edges(result)]
    if not edges:
        return HeadLoadings([], [], [])
    loadings = _split_edges(result, basis, matrix, edges)
    explanations = _explain_cells(basis, _select_cells(loadings))
    explanation_indices = {cell: index for index, cell in enumerate(explanations)}
    for edge in loadings:
        edge.heads[:] = [replace(head, explanation=explanation_indices.get(_get_cell(head))) for head in edge.heads]
    return HeadLoadings(loadings[: len(summary_edges)], loadings[len(summary_edges) :], list(explanations.values()))


def _select_summary_edges(result: GraphResult) -> list[_Edge]:
    """Return the summary's edges between positions: those on its path, then the other drawn ones, each by size."""
    summary = result.summary_graph
    if summary is None:
        return []
    path_edges = summary.path_edges
    main_edges = summary.main_edges
    edges = []
    for edge in sorted(
        summary.edges, key=lambda edge: (edge not in path_edges, edge not in main_edges, -abs(edge.input_fraction))
    ):
        source = summary.supernodes[edge.source]
        target = summary.supernodes[edge.target]
        if source.positions[0] < target.positions[-1]:
            node_ids = (tuple(source.node_ids), tuple(target.node_ids))
            edges.append(_Edge(edge.source, edge.target, *node_ids, edge.weight, is_signed=True))
    return edges


def _select_node_edges(result: GraphResult) -> list[_Edge]:
    """Return the edges from features and tokens to other positions that pass on the most influence."""
    nodes = result.nodes
    sources, targets = result.links.T
    positions = np.array([node.position for node in nodes])
    is_source = np.array([node.kind in ("feature", "token") for node in nodes])
    sizes = np.abs(result.weights)
    candidates = np.flatnonzero(is_source[sources] & (positions[sources] < positions[targets]) & (sizes > 0))

    input_sizes = np.bincount(targets, sizes, minlength=len(nodes))  # [node]
    candidate_targets = targets[candidates]
    influences = np.array([node.influence for node in nodes])[candidate_targets]
    edge_influences = influences * sizes[candidates] / input_sizes[candidate_targets]
    selected = candidates[np.argsort(-edge_influences, kind="stable")[:NODE_EDGE_COUNT]]
    return [
        _Edge(source, target, (nodes[source].id,), (nodes[target].id,), weight, is_signed=False)
        for (source, target), weight in zip(
            result.links[selected].tolist(), result.weights[selected].tolist(), strict=True
        )
    ]


def _split_edges(
    result: GraphResult, basis: Basis, matrix: AttributionMatrix, edges: list[_Edge]
) -> list[EdgeLoadings]:
    node_columns = {node_id: column for column, node_id in enumerate(matrix.nodes.format_ids())}
    token_positions = {node.id: node.position for node in result.nodes if node.kind == "token"}
    logit_ids = [node.id for node in result.nodes if node.kind == "logit"]
    logit_weights = dict(zip(logit_ids, matrix.logit_targets.weights, strict=True))

    def list_columns(node_ids: Sequence[str]) -> list[int]:
        return sorted({node_columns[node_id] for node_id in node_ids if node_id in node_columns})

    def build_source(edge: _Edge) -> SourceSet:
        positions = [token_positions[node_id] for node_id in edge.source_ids if node_id in token_positions]
        return SourceSet(matrix.nodes[list_columns(edge.source_ids)], positions)

    def build_target(edge: _Edge) -> TargetSet:
        nodes = matrix.nodes[list_columns(edge.target_ids)]
        factors = nodes.values.sign() if edge.is_signed else nodes.values.new_ones(len(nodes))
        return TargetSet(nodes, factors, logit_weights.get(edge.target_ids[0]))

    sources, source_indices = _build_distinct(edges, lambda edge: edge.source_ids, build_source)
    targets, target_indices = _build_distinct(edges, lambda edge: (edge.target_ids, edge.is_signed), build_target)
    loadings = split_edges_by_head(basis, sources, targets, list(zip(source_indices, target_indices, strict=True)))
    return [_build_edge_loadings(edge, heads) for edge, heads in zip(edges, loadings, strict=True)]


def _build_distinct[Item](
    edges: list[_Edge], get_key: Callable[[_Edge], Hashable], build_item: Callable[[_Edge], Item]
) -> tuple[list[Item], list[int]]:
    """Build one item for each distinct key of `edges`, and return the items and each edge's index among them."""
    edges_by_key = {get_key(edge): edge for edge in edges}
    keys = list(edges_by_key)
    return [build_item(edge) for edge in edges_by_key.values()], [keys.index(get_key(edge)) for edge in edges]


def _build_edge_loadings(edge: _Edge, heads: list[HeadLoading]) -> EdgeLoadings:
    heads = sorted(heads, key=lambda head: -abs(head.value))
    return EdgeLoadings(
        source=edge.source,
        target=edge.target,
        weight=edge.weight,
        heads=heads[:_LISTED_HEAD_COUNT],
        other_heads=sum((head.value for head in heads[_LISTED_HEAD_COUNT:]), start=0.0),
        remainder=edge.weight - sum(head.value for head in heads),
    )


def _get_cell(head: HeadLoading) -> _Cell:
    return head.head, head.query_position, head.key_position


def _select_cells(loadings: list[EdgeLoadings]) -> list[_Cell]:
    """Return the cells to explain: that of each edge's top head in order, then that of each second head, and so on."""
    cells = [
        _get_cell(head)
        for rank in range(_LISTED_HEAD_COUNT)
        for edge in loadings
        for head in edge.heads[rank : rank + 1]
    ]
    return list(dict.fromkeys(cells))[:EXPLANATION_COUNT]


def _explain_cells(basis: Basis, cells: list[_Cell]) -> dict[_Cell, ScoreExplanation]:
    """Explain the prompt's scores at `cells`, by features if `basis` has them. One with no exact split is omitted."""
    if not cells:
        return {}
    dictionary = basis.dictionary if isinstance(basis, TranscoderBasis) else None
    max_layer = max(Head.parse(head).layer for head, _, _ in cells)
    explainer = AttentionExplainer(basis.model, basis.tokens, max_layer, dictionary, basis.linearized.activations)
    explanations = {}
    for cell in cells:
        head, query_position, key_position = cell
        with suppress(InputError):
            explanation = explainer.explain_score(Head.parse(head), query_position, key_position)
            explanations[cell] = explanation.merge_small_sources(SHOWN_SOURCE_COUNT)
    return explanations
