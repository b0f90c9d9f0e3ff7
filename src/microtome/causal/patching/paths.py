"""Path patching: a sender's change reaches only the selected receivers, directly through the residual stream.

1. Record each sender (a head or an MLP) in the base run and in the source run.
2. For one sender at a time, add the difference in its output to each downstream receiver's input, and to nothing else.
3. Run the rest of the model, and measure the change in the metric.

Wang et al. 2022, "Interpretability in the Wild: a Circuit for Indirect Object Identification in GPT-2 small".
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from microtome.causal.experts import RecordedRouting
from microtome.causal.patching.patch_grid import PatchCell
from microtome.causal.patching.runs import PatchRun
from microtome.causal.token_measurement import sweep_answer_tokens
from microtome.core.errors import InputError
from microtome.core.formatting import format_list
from microtome.core.requirements import Requirements
from microtome.model import Edit, EditLinearization, Model, Read, Site, Tokens, copy_to_device

_TOKEN_READS = (Read("row"), Read("position"))

# Maps the rows and the positions of some tokens, each [token], to a sender's change at them, [token, d_model].
type _ChangeFunction = Callable[[Tensor, Tensor], Tensor]


class Receivers:
    """The receivers in path patching, named `9.9.q`, `9.9.k`, `9.9.v`, `mlp.10` or `logits`. `9.9` is the first three.

    Grouped query heads share one key and one value, so naming one head's key or value selects it for the whole group.
    """

    def __init__(self, model: Model, names: Sequence[str | tuple[int, int]]) -> None:
        self._model = model
        if isinstance(names, str):
            names = [names]
        self.names = [receiver for name in names for receiver in _expand_receiver(model, name)]
        self._heads_by_site: dict[Site, list[int]] = {}  # the list is empty at a site with no head axis
        for name in self.names:
            site, heads = _parse_receiver(model, name)
            self._heads_by_site[site] = sorted({*self._heads_by_site.get(site, ()), *heads})

    def sweep_senders(
        self,
        base: PatchRun,
        source: PatchRun,
        cells: Sequence[PatchCell],
        position_masks: Tensor,
        frozen_routing: RecordedRouting | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Patch the paths from each cell. Return the effects, [row, token, cell], and the baseline, [row, token]."""
        _require_direct_paths(self._model, cells[0].site.name)
        sites = self._model.filter_sites(cells[0].site.name, "attn_out_scale")
        base_recordings = base.model.run(base.tokens, sites).tensors
        source_recordings = base.side.align_recordings(base.model, source.model.run(source.tokens, sites).tensors)

        def compute_change(cell: PatchCell, rows: Tensor, positions: Tensor) -> Tensor:
            source_outputs = _compute_sender_outputs(source.model, source_recordings, cell, rows, positions)
            return source_outputs - _compute_sender_outputs(base.model, base_recordings, cell, rows, positions)

        linearization = EditLinearization(self._model, base.tokens)
        edit_lists = []
        for cell in cells:
            mask = position_masks[cell.mask_index]
            edits = self._build_lazy_edits(linearization, cell.site, partial(compute_change, cell), mask)
            edit_lists.append(frozen_routing.append_freeze_edits(edits) if frozen_routing else edits)
        return sweep_answer_tokens(base.model, base.tokens, edit_lists, base.readout)

    def build_edits(self, sender: Site, change: Tensor, tokens: Tokens) -> list[Edit]:
        """Return edits that add `change`, [row, position, d_model], to the receivers downstream of `sender`."""
        linearization = EditLinearization(self._model, tokens)
        return self._build_lazy_edits(linearization, sender, lambda rows, positions: change[rows, positions], None)

    def _build_lazy_edits(
        self, linearization: EditLinearization, sender: Site, compute_change: _ChangeFunction, mask: Tensor | None
    ) -> list[Edit]:
        """Return edits that call `compute_change` as they run, so that one sweep can hold those of every sender."""

        def add_change(site: Site, heads: list[int], values: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
            change = linearization.propagate_to_receiver(sender, site, compute_change(rows, positions), rows, positions)
            return values + (change[:, copy_to_device(torch.tensor(heads), change.device)] if heads else change)

        return [
            Edit.apply(site, partial(add_change, site, heads), reads=_TOKEN_READS, heads=heads or None, positions=mask)
            for site, heads in self._heads_by_site.items()
            if self._model.is_upstream(sender, site)
        ]


def _require_direct_paths(model: Model, sender_site_name: str) -> None:
    """Raise `InputError` unless each sender's output is known, and reaches later layers as a term of a sum."""
    requirements = Requirements(weights=("o",) if sender_site_name == "z" else (), additive_layers=True)
    if unmet := requirements.list_unmet(model):
        raise InputError(
            f"Path patching is not available for {model.name}: it needs {format_list(unmet)}. Omit `into`."
        )


def _get_receiver_site(model: Model, name: str, site_name: str, layer: int) -> Site:
    if not model.layers[model.validate_layer(layer)].has_site(site_name):
        raise InputError(
            f"The receiver {name!r} in `into` needs the site `{site_name}`, which layer {layer} does not have. "
            "The receiver logits is available on every model."
        )
    return Site(site_name, layer)


def _expand_receiver(model: Model, name: str | tuple[int, int]) -> list[str]:
    """Return the normalized `name` or, if it is a head, the names of its query, key and value."""
    if isinstance(name, tuple) or re.fullmatch(r"\d+\.\d+", str(name).strip()):
        layer, head = model.head(name)
        return [f"{layer}.{head}.{role}" for role in "qkv"]
    return [str(name).strip().lower()]


def _parse_receiver(model: Model, name: str) -> tuple[Site, list[int]]:
    """Return the site that the receiver `name` reads, and its index on that site's head axis if there is one."""
    if name == "logits":
        return Site("resid_post", model.n_layers - 1), []
    mlp_match = re.fullmatch(r"mlp\.(\d+)", name)
    if mlp_match:
        return _get_receiver_site(model, name, "mlp_resid", int(mlp_match[1])), []
    head_match = re.fullmatch(r"(\d+\.\d+)\.([qkv])", name)
    if not head_match:
        raise InputError(
            f"{name!r} in `into` is not a receiver. Pass one as 9.9, 9.9.q, 9.9.k, 9.9.v, mlp.10 or logits."
        )
    head_name, role = head_match.groups()
    layer, head = model.head(head_name)
    site = _get_receiver_site(model, name, f"{role}_resid", layer)
    if role != "q":
        attention = model.layers[layer].attention
        query_heads_per_group = attention.n_heads // attention.n_kv_heads
        head //= query_heads_per_group
    return site, [head]


def _compute_sender_outputs(
    model: Model, recordings: Mapping[Site, Tensor], cell: PatchCell, rows: Tensor, positions: Tensor
) -> Tensor:
    """Return what the head or MLP of `cell` adds to the residual stream at the given tokens, [token, d_model]."""
    if cell.head is None:
        return recordings[cell.site][rows, positions]
    attention = model.layers[cell.site.layer].attention
    z = recordings[cell.site][:, :, cell.head][rows, positions]  # [token, d_head]
    weight = attention.output_weight.unflatten(1, (attention.n_heads, -1))[:, cell.head]  # [d_model, d_head]
    outputs = z @ weight.T.to(z)
    if attention.output_norm:
        scales = recordings[Site("attn_out_scale", cell.site.layer)][rows, positions]
        outputs = attention.output_norm.apply_without_bias(outputs, scales)
    return outputs * attention.output_multiplier
