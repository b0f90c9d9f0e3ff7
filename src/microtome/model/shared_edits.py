"""Interventions that agree in their early layers, which a sweep computes once for all of them.

For example, the interventions {A in layer 5} and {A in layer 5, B in layer 10} have equal activations up to layer 9.
A pass over such variants is divided into *segments* of layers. A segment runs one representative of each group of
variants that are still equal, and starts from the output of the previous segment's representative.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from microtome.model.edits import Edit

# For each edited layer, in execution order: the negated layer and the ids of its edits. With the negation, sorting puts
# the interventions that diverge last next to each other.
type EditPath = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Segment:
    """Consecutive layers of a pass, in which the variants form the same groups."""

    layers: range
    representatives: list[int]  # the first variant of each group
    group_indices: list[int]  # [variant]: an index into `representatives`


def compute_edit_paths(edit_lists: Sequence[Sequence[Edit]]) -> list[EditPath]:
    """Return the path of each list of resolved edits. Edits get the same id only if they have the same effect."""
    edit_ids: dict[Hashable, int] = {}
    paths = []
    for edits in edit_lists:
        ids_by_layer = defaultdict(list)
        for edit in edits:
            key = (edit.site, edit.selection_key, edit.change_key, repr(edit.head_indices))
            ids_by_layer[edit.site.layer].append(edit_ids.setdefault(key, len(edit_ids)))
        paths.append(tuple((-layer, tuple(ids_by_layer[layer])) for layer in sorted(ids_by_layer)))
    return paths


def split_segments(paths: Sequence[EditPath], token_keys: Sequence[Hashable], layer_count: int) -> list[Segment]:
    """Divide the layers wherever variants diverge. Only variants with equal `token_keys` compute the same tokens."""
    edited_layers = sorted({-negated_layer for path in paths for negated_layer, _ in path})
    segments: list[Segment] = []
    for layer in edited_layers:
        groups: dict[Hashable, int] = {}
        group_indices = []
        for path, token_key in zip(paths, token_keys, strict=True):
            path_prefix = tuple(step for step in path if -step[0] <= layer)
            group_indices.append(groups.setdefault((token_key, path_prefix), len(groups)))
        if segments and group_indices == segments[-1].group_indices:
            continue
        if segments:
            previous = segments.pop()
            segments.append(replace(previous, layers=range(previous.layers.start, layer)))
        representatives = [group_indices.index(group) for group in range(len(groups))]
        segments.append(Segment(range(layer, layer_count), representatives, group_indices))
        if len(groups) == len(paths):
            break
    return segments
