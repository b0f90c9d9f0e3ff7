"""The names of a circuit's nodes: `embedding`, heads such as `9.9`, MLPs such as `mlp.0`, and `logits`."""

import re
from collections.abc import Iterable
from functools import cache
from numbers import Integral
from typing import NamedTuple

from microtome.core.errors import InputError
from microtome.core.head_grid import Head

type NodeName = str | int | tuple[int, int]  # an integer is an MLP's layer, and a tuple is a head

_END_NODE_NAMES = ("embedding", "logits")


class NodeLocation(NamedTuple):
    """Where a node is in the model. An MLP has no head, and the embedding and the logits have no layer either."""

    layer: int | None
    head: int | None


@cache  # a large circuit repeats each name many times
def locate_node(name: str) -> NodeLocation:
    """Return the layer and the head of the node `name`."""
    if name in _END_NODE_NAMES:
        return NodeLocation(None, None)
    if name.startswith("mlp."):
        return NodeLocation(int(name.removeprefix("mlp.")), None)
    return NodeLocation(*Head.parse(name))


def compute_node_depth(name: str) -> float:
    """Return a number that orders nodes as the forward pass does: a layer's MLP follows its heads."""
    layer, head = locate_node(name)
    if layer is None:
        return -1 if name == "embedding" else float("inf")
    return layer + 0.5 if head is None else layer


def parse_node_names(nodes: Iterable[object]) -> list[str]:
    """Return the distinct names of `nodes`, as a circuit's edges spell them. Nested lists are flattened."""
    names = []
    for node in nodes:
        match node:
            case tuple((Integral() as layer, Integral() as head)):
                names.append(f"{layer}.{head}")
            case Integral() if not isinstance(node, bool):
                names.append(f"mlp.{node}")
            case str() if node in _END_NODE_NAMES:
                names.append(node)
            case str() if match := re.fullmatch(r"\s*(mlp|\d+)\.(\d+)\s*", node):
                prefix = "mlp" if match[1] == "mlp" else int(match[1])
                names.append(f"{prefix}.{int(match[2])}")
            case Iterable() if not isinstance(node, str | bytes):
                names += parse_node_names(node)
            case _:
                raise InputError(f"{node!r} in `nodes` does not name a node. Pass text, such as '9.10' or 'mlp.0'.")
    return list(dict.fromkeys(names))
