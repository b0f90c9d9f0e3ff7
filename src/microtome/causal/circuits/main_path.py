"""The main path of a circuit: the path from the embedding to the logits whose weakest edge is strongest.

Only edges with a positive score count. Two paths with the same weakest edge are compared by their second weakest, and
so on. Appending an edge to two paths preserves that order, so one pass in topological order finds the best path.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from microtome.causal.circuits.node_names import compute_node_depth
lazy from microtome.causal.circuits.result import Edge


def find_main_path(edges: Sequence[Edge]) -> list[Edge]:
    """Return the main path's edges, each with one receiver, or an empty list if no positive path reaches the logits."""
    # By last node: the path's sort key, which is its scores in ascending order, and its edges with their receivers.
    # The key's final infinity makes the shorter path win a tie.
    best_paths: dict[str, tuple[list[float], list[tuple[Edge, str]]]] = {"embedding": ([math.inf], [])}
    for edge in sorted(edges, key=lambda edge: compute_node_depth(edge.sender)):
        if edge.score > 0 and edge.sender in best_paths:
            sender_key, sender_steps = best_paths[edge.sender]
            key = sorted([*sender_key, edge.score])
            for receiver in edge.receivers:
                if receiver not in best_paths or key > best_paths[receiver][0]:
                    best_paths[receiver] = (key, [*sender_steps, (edge, receiver)])
    _, steps = best_paths.get("logits", ([], []))
    return [replace(edge, receivers=[receiver]) for edge, receiver in steps]


def format_path(path: Sequence[Edge]) -> str:
    """Return the nodes of a non-empty `path`, as in "embedding → mlp.0 → 9.9 → logits"."""
    return " → ".join([path[0].sender, *(edge.receivers[0] for edge in path)])
