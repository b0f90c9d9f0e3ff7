"""A circuit's diagram. One layout serves both the viewer, `static/circuit.js`, and the static figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from microtome.causal.circuits.main_path import format_path
from microtome.causal.circuits.node_names import compute_node_depth, locate_node
from microtome.causal.circuits.result import CircuitResult, Edge
from microtome.report.figures.layered_graph import build_layered_figure
from microtome.report.figures.text import estimate_text_width
from microtome.report.layered_layout import LayeredEdge, LayeredLayout, LayeredNode, compute_layered_layout
from microtome.report.widgets import Widget, attach_static_figures

_MAX_DRAWN_LINKS = 2000
# The time of a layout grows with the product of its links, nodes and rows, and a larger drawing is unreadable.
_MAX_DRAWN_NODES = 320
_DEFAULT_LINK_COUNT = 60
# The viewer draws any number of links in the smallest of these layouts that contains them.
_LAYOUT_LINK_COUNTS = (15, 30, _DEFAULT_LINK_COUNT, 150, 500, _MAX_DRAWN_LINKS)
_PORT_OFFSETS = frozendict({"q": -14, "v": 14})
_NODE_HEIGHT = 22
_MIN_NODE_WIDTH = 46
_NODE_KINDS = ("Attention head", "MLP", "Input or output")


@dataclass(frozen=True)
class _Link:
    """An edge to one receiver. An edge into a key or value that several heads share has a link for each."""

    source: str
    target: str
    port: str | None
    weight: float


def build_diagram(result: CircuitResult) -> Widget:
    """Build the circuit viewer, with static figures of the strongest edges and of all edges."""
    links = _list_drawn_links(result)
    total_count = sum(len(edge.receivers) for edge in result.edges)
    main_path = result.main_path
    drawn_path = _locate_main_path(main_path, links)
    link_counts = {min(count, len(links)) for count in _LAYOUT_LINK_COUNTS}
    if drawn_path:
        # The viewer opens with enough links for the main path, and a larger layout would leave gaps among them.
        link_counts.add(max(min(_DEFAULT_LINK_COUNT, len(links)), max(drawn_path["indices"]) + 1))
    layouts = []
    for link_count in sorted(link_counts):
        names, layout = _compute_link_layout(links[:link_count])
        layouts.append({**vars(layout), "names": names})
    viewer = {
        "widget": "circuit",
        "title": _select_title(result),
        "links": links,
        "layouts": layouts,
        "initialCount": min(_DEFAULT_LINK_COUNT, len(links)),
        "totalCount": total_count,
        "mainPath": drawn_path,
    }
    build_figure = partial(_build_figure, _select_title(result), main_path, total_count)
    figures = {"The circuit": partial(build_figure, links[:_DEFAULT_LINK_COUNT])}
    if len(links) > _DEFAULT_LINK_COUNT:
        figures["All edges"] = partial(build_figure, links)
    return attach_static_figures(viewer, figures)


def _list_drawn_links(result: CircuitResult) -> list[_Link]:
    """Return the strongest links, up to `_MAX_DRAWN_LINKS` among `_MAX_DRAWN_NODES`."""
    links: list[_Link] = []
    names: set[str] = set()
    for edge in result.edges:
        for receiver in edge.receivers:
            names |= {edge.sender, receiver}
            if len(links) == _MAX_DRAWN_LINKS or len(names) > _MAX_DRAWN_NODES:
                return links
            links.append(_Link(edge.sender, receiver, edge.port, edge.score))
    return links


def _select_title(result: CircuitResult) -> str:
    return "An unconfirmed circuit" if result.describe_failed_checks() else "The circuit"


def _locate_main_path(path: Sequence[Edge], links: Sequence[_Link]) -> dict[str, Any] | None:
    """Return the main path's text and its indices in `links`, or None unless `links` contains such a path."""
    path_links = [_Link(edge.sender, edge.receivers[0], edge.port, edge.score) for edge in path]
    if not path or not set(path_links).issubset(links):
        return None
    return {"text": format_path(path), "indices": [links.index(link) for link in path_links]}


def _compute_link_layout(links: Sequence[_Link]) -> tuple[list[str], LayeredLayout]:
    """Return the names of the nodes of `links`, and the layout whose boxes are in that order."""
    names = list(dict.fromkeys(name for link in links for name in (link.target, link.source))) or ["logits"]
    nodes = [
        LayeredNode(compute_node_depth(name), max(_MIN_NODE_WIDTH, estimate_text_width(name) + 12)) for name in names
    ]
    node_indices = {name: index for index, name in enumerate(names)}
    edges = [
        LayeredEdge(
            node_indices[link.source], node_indices[link.target], link.weight, _PORT_OFFSETS.get(link.port or "", 0)
        )
        for link in links
    ]
    return names, compute_layered_layout(nodes, edges, _NODE_HEIGHT)


def _classify_node(name: str) -> str:
    head_kind, mlp_kind, terminal_kind = _NODE_KINDS
    layer, head = locate_node(name)
    if layer is None:
        return terminal_kind
    return mlp_kind if head is None else head_kind


def _build_figure(title: str, main_path: Sequence[Edge], total_count: int, links: Sequence[_Link]) -> Widget:
    names, layout = _compute_link_layout(links)
    sentences = [
        f"The strongest {len(links):,} of {total_count:,} edges." if len(links) < total_count else "All edges.",
        "Information flows upward. An edge enters a head at its query (left), key (middle) or value (right).",
    ]
    if main_path:
        sentences.append(f"The main path is {format_path(main_path)}.")
    return build_layered_figure(
        title,
        " ".join(sentences),
        layout,
        labels=names,
        kinds=[_classify_node(name) for name in names],
        kind_order=_NODE_KINDS,
        weights=[link.weight for link in links],
        unit="Absolute score",
        sign_labels=("Helps the answer", "Opposes it"),
    )
