"""The unedited clean and corrupt runs of a batch of pairs, which edge attribution and edge patching share.

A head's output has `d_model` elements, and its `z` only `d_head`. So the runs record `z`, and a change of `z` is
projected to the residual stream only when it is needed.
"""

import operator
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.model.edge_nodes import EdgeNodes
from microtome.model.edits.linearization import EditLinearization, SenderPropagator
from microtome.model.network import require_fused_network
from microtome.model.paired_run import PairedOutput, PairedRun
from microtome.model.sites import Site
from microtome.model.tokens import Tokens

_PURPOSE = "Patching edges"
# The norm of each head's own input does not pass through these sites.
SHARED_ATTENTION_INPUT_NAMES = ("attn_in_scale", "attn_in")


class EdgeRun:
    """The two sides of `paired_run`, each run once on first use.

    Parameters
    ----------
    nodes
        The senders and receivers of the model.
    paired_run
        The shared prefix, and the readout. Its layout is that of `clean`.
    clean, corrupt
        The two sides.

    Attributes
    ----------
    recorded_sites
        The sites of `clean_output` and `corrupt_output`: the senders', and the residual stream that receivers read.
    """

    def __init__(self, nodes: EdgeNodes, paired_run: PairedRun, clean: Tokens, corrupt: Tokens) -> None:
        if paired_run.readout.reads:
            raise InputError(
                f"`metric` reads {paired_run.readout.read_sites[0]}, but the edges of a circuit end at the logits. "
                "Pass a function of the logits alone, or use `patch` or `ablate`."
            )
        self.nodes = nodes
        self.paired_run = paired_run
        self.clean = clean
        self.corrupt = corrupt
        self.network = require_fused_network(paired_run.network, _PURPOSE)
        self.has_equal_lengths = torch.equal(clean.lengths, corrupt.lengths)
        self.recorded_sites = {
            *nodes.sender_slices,
            *self.network.filter_sites("attn_out_scale", "resid_pre", "resid_mid"),
            Site("attn_out", nodes.logits_site.layer),
        }
        self._linearization = EditLinearization(paired_run.model, clean, purpose=_PURPOSE)
        self._validate_bound_edits()

    def _validate_bound_edits(self) -> None:
        for edit in self.network.bound_edits.layer_edits:
            if edit.site.name in SHARED_ATTENTION_INPUT_NAMES and edit.change is not operator.add:
                raise InputError(
                    f"{_PURPOSE} gives each head its own input, which bypasses the bound edit "
                    f"`{edit.format_description()}`. Bind it at `q_resid`, `k_resid` and `v_resid`, or at `q`, `k` "
                    "and `v`, instead."
                )

    @cached_property
    def clean_output(self) -> PairedOutput:
        """The clean run."""
        return self.paired_run.run_forward(self.clean, self.recorded_sites)

    @cached_property
    def corrupt_output(self) -> PairedOutput:
        """The corrupt run, at the counterparts of the clean tokens."""
        return self.paired_run.run_forward(self.corrupt, self.recorded_sites)

    def run_both_sides(self) -> None:
        """Compute `clean_output` and `corrupt_output` now, in one pass if the sides allow it."""
        # A bound edit at a named position can select other tokens on each side.
        if self.has_equal_lengths and not self.network.bound_edits:
            outputs = self.paired_run.run_sides([self.clean, self.corrupt], self.recorded_sites)
            self.clean_output, self.corrupt_output = outputs

    def allocate_node_vectors(self, node_count: int) -> Tensor:
        """Return an uninitialized tensor, [node, token, d_model]."""
        shape = (node_count, len(self.paired_run.token_rows), self.network.d_model)
        return torch.empty(shape, dtype=self.network.dtype, device=self.network.device)

    def compute_corrupt_outputs(self) -> Tensor:
        """Return what each sender adds to the residual stream in the corrupt run, [sender, token, d_model]."""
        outputs = self.allocate_node_vectors(self.nodes.sender_count)
        for site, senders in self.nodes.sender_slices.items():
            self._project_to_stream(site, _read_sender_values(site, self.corrupt_output.activations), outputs[senders])
        return outputs

    def write_output_changes(
        self, site: Site, activations: Mapping[Site, Tensor], changes: Tensor, heads: Tensor | None = None
    ) -> None:
        """Write to `changes`, [sender, token, d_model], the outputs at `site` minus those of the corrupt run.

        `activations` has the `recorded_sites` of a pass, and `heads` selects the senders at a site with heads.
        """
        corrupt_values = _read_sender_values(site, self.corrupt_output.activations)
        self._project_to_stream(site, _read_sender_values(site, activations) - corrupt_values, changes, heads)

    def _project_to_stream(self, site: Site, values: Tensor, outputs: Tensor, heads: Tensor | None = None) -> None:
        """Map the result of `_read_sender_values` to `outputs`, [sender, token, d_model]. The map is linear."""
        if site.name != "z":
            outputs.copy_(values)
            return
        block = self.network.blocks[site.layer]
        z = values.transpose(0, 1)  # [head, token, d_head]
        weight = block.head_output_weight  # [head, d_head, d_model]
        if heads is not None:
            z = z[heads]
            weight = weight[heads]
        outputs.baddbmm_(z, weight, beta=0, alpha=block.attn_multiplier)
        if block.attn_out_norm:
            outputs.copy_(block.attn_out_norm.apply_without_bias(outputs))

    def create_propagator(self, sender_slices: Mapping[Site, slice]) -> SenderPropagator:
        """Return a propagator through the bound edits, for outputs in which each site has its `sender_slices`."""
        token_index = (self.paired_run.token_rows, self.paired_run.token_positions)
        return SenderPropagator(self._linearization, sender_slices, self.nodes.logits_site, *token_index)


def _read_sender_values(site: Site, activations: Mapping[Site, Tensor]) -> Tensor:
    """Return the activations at the sender `site`. `z` is multiplied by the scale of any output norm."""
    output_scale = activations.get(Site("attn_out_scale", site.layer)) if site.name == "z" else None
    return activations[site] if output_scale is None else activations[site] * output_scale[..., None]
