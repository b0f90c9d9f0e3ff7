"""Groups of nodes by name, which the paper calls supernodes: looking them up, and reading the viewer's state."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from microtome.core.errors import InputError
from microtome.core.formatting import format_list
from microtome.data.files import read_text

type NodeGroups = Mapping[str, Sequence[str]]  # node ids, by group name


def get_group_members(name: str, groups: NodeGroups) -> Sequence[str]:
    """Return the node ids in the group `name`, or `[name]` if there is no such group.

    An automatic group, such as "g3 say Tokyo", can also be named by its number, `g3`, or by the rest of its key.

    Raises
    ------
    InputError
        If `name` is the rest of several keys.
    """
    if name in groups:
        return groups[name]
    if re.fullmatch(r"g\d+", name):
        for group_name, node_ids in groups.items():
            if group_name.startswith(f"{name} "):
                return node_ids
    keys = [key for key in groups if re.fullmatch(rf"g\d+ {re.escape(name)}", key)]
    if len(keys) > 1:
        raise InputError(
            f"{name!r} names the groups {format_list(map(repr, keys))}. Pass a group's number, such as g1."
        )
    return groups[keys[0]] if keys else [name]


def parse_node_id(node_id: str) -> tuple[int, int, int] | None:
    """Return the layer, index and position in `node_id`, or None if it is not the id of a feature or neuron."""
    match = re.fullmatch(r"(\d+)_(\d+)_(\d+)", node_id.strip())
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def read_groups_and_labels(groups: NodeGroups | str | Path | None) -> tuple[NodeGroups | None, dict[str, str]]:
    """Read groups from a mapping, the state file that the viewer saves or a graph.json, and a file's labels by id."""
    if groups is None:
        return None, {}
    if isinstance(groups, Mapping):
        return {name: list(members) for name, members in groups.items()}, {}
    text = read_text(groups)
    try:
        parameters = json.loads(text)["qParams"]
        named_groups: dict[str, list[str]] = {}
        for name, *members in parameters["supernodes"]:
            # A repeated name gets a numeric suffix, as in the viewer.
            candidates = chain([str(name)], (f"{name} ({suffix})" for suffix in count(2)))
            unique_name = next(candidate for candidate in candidates if candidate not in named_groups)
            named_groups[unique_name] = [*map(str, members)]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{groups} contains no groups. Pass as `groups` the state file that the viewer saves."
        ) from error
    entries = parameters.get("clerps", [])
    if not isinstance(entries, list) or not all(map(_is_label_entry, entries)):
        raise InputError(f"`qParams.clerps` in {groups} must be a list of pairs of a node id and a label.")
    return named_groups, dict(entries)


def _is_label_entry(entry: object) -> bool:
    return isinstance(entry, list) and [type(item) for item in entry] == [str, str]
