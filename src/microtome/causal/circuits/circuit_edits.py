"""A circuit as `Edit` values, which reproduce the run that measures its faithfulness.

An edge outside the circuit is *patched*: its receiver reads the sender's corrupt output instead of its actual one. So
each receiver site gets two kinds of edit:

1. `Edit.apply` subtracts the actual outputs of each receiver's patched senders, which it reads from the same pass.
2. `Edit.shift` adds their corrupt outputs, which are recorded here. Receivers with the same edges share a recording.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from microtome.causal.circuits.computational_graph import ComputationalGraph
from microtome.causal.circuits.pair_subset import compute_budget_fraction, create_edge_run
from microtome.causal.circuits.reevaluation import resolve_circuit
from microtome.causal.circuits.result import CircuitResult
from microtome.causal.metrics import get_default_metric
from microtome.core.errors import InputError
from microtome.data.tables import Table
from microtome.data.task import TaskBatch, split_example_batches
from microtome.data.task_columns import ColumnMap
from microtome.data.task_examples import Example, read_examples
from microtome.model import (
    RESIDUAL_SITE_NAMES,
    AttentionBranch,
    Edit,
    Model,
    Read,
    Site,
    copy_to_device,
    isolate_torch_state,
    require_memory,
)

_EDGE_SITE_NAMES = (*RESIDUAL_SITE_NAMES, "attn_out_raw", "attn_out")


@isolate_torch_state()
@torch.no_grad()
def build_circuit_edits(
    circuit: CircuitResult,
    model: Model,
    pairs: Table,
    *,
    column_map: ColumnMap | None,
    chat: bool,
    verbatim: bool,
    seed: int,
) -> list[Edit]:
    """Implement `CircuitResult.build_edits`."""
    graph, edge_indices = resolve_circuit(circuit, model)
    _validate_bound_edits(model, graph)
    examples = read_examples(model, pairs, paired=True, column_map=column_map, chat=chat, verbatim=verbatim, seed=seed)
    edges = torch.zeros(graph.receiver_count, graph.sender_count, dtype=torch.bool)
    edges[graph.decode_edges(edge_indices)] = True
    patched_edges = graph.build_valid_mask() & ~edges  # [receiver, sender]
    # [group, sender] and [receiver]: a group is the receivers that have the same patched senders.
    group_senders, receiver_groups = patched_edges.unique(dim=0, return_inverse=True)
    corrupt_sums, position_mask = _record_corrupt_sums(model, graph, examples, group_senders)
    # `Model.bind_edits` accepts the recording of one pair, but no mask.
    positions = position_mask if len(examples) > 1 else position_mask[0].nonzero()[:, 0].tolist()
    readers = [_SenderReader.from_site(model, site, edges[:, senders]) for site, senders in graph.sender_slices.items()]

    edits = []
    for site, receivers in graph.receiver_slices.items():
        if not patched_edges[receivers].any():
            continue
        upstream_readers = [
            reader for reader in readers if graph.sender_slices[reader.site].start < graph.upstream_counts[site]
        ]
        site_weights = [
            reader.convert_edges(patched_edges[receivers, graph.sender_slices[reader.site]])
            for reader in upstream_readers
        ]
        function = partial(_subtract_outputs, upstream_readers, torch.cat(site_weights, 1).to(model.device))
        reads = [read for reader in upstream_readers for read in reader.reads]
        edits.append(Edit.apply(site, function, reads=reads, positions=positions))

        site_shape = model.get_site_shape(site)
        for group in receiver_groups[receivers].unique().tolist():
            if len(site_shape) == 1:
                edits.append(Edit.shift(site, corrupt_sums[group], positions=positions))
            else:
                heads = (receiver_groups[receivers] == group).nonzero()[:, 0].tolist()
                per_head_sums = corrupt_sums[group, :, :, None].expand(-1, -1, *site_shape)
                edits.append(Edit.shift(site, per_head_sums, heads=heads, positions=positions))
    return edits


def _validate_bound_edits(model: Model, graph: ComputationalGraph) -> None:
    """Reject a bound edit that changes what an edge carries, since these edits subtract the senders' own outputs."""
    for edit in model.bound_edits:
        sites = model.find_sites(edit.site.name) if edit.every_layer else [edit.site]
        is_on_edge = edit.site.name in _EDGE_SITE_NAMES or not set(sites).isdisjoint(graph.receiver_slices)
        if is_on_edge and edit.change is not operator.add:
            raise InputError(
                f"`model` has a bound edit that changes what edges carry: {edit.format_description()}. Measure "
                "the circuit with `evaluate_faithfulness`, or pass `model.unbind_edits()`."
            )


def _record_corrupt_sums(
    model: Model, graph: ComputationalGraph, examples: Sequence[Example], group_senders: Tensor
) -> tuple[Tensor, Tensor]:
    """Sum the corrupt outputs of each row of `group_senders`, [group, sender], at the positions of the clean prompts.

    Return the sums, [group, pair, position, d_model], and a [pair, position] mask of the tokens that they cover. Before
    a pair's first difference, the corrupt outputs equal the actual ones.
    """
    prompts_shape = (len(examples), max(len(example.clean) for example in examples))
    shape = torch.Size((len(group_senders), *prompts_shape, model.d_model))
    require_memory(shape.numel() * model.dtype.itemsize, model.device, "A circuit as edits", "Pass fewer `pairs`.")
    sums = torch.zeros(shape, dtype=model.dtype, device=model.device)
    position_mask = torch.zeros(prompts_shape, dtype=torch.bool)
    weights = group_senders.to(sums)

    all_indices = torch.arange(len(examples))
    budget_fraction = compute_budget_fraction(model, examples, graph)
    batches = split_example_batches(model, examples, all_indices, backward=True, budget_fraction=budget_fraction)
    for batch_indices in batches:
        task = TaskBatch(model, examples, batch_indices)
        edge_run = create_edge_run(task, get_default_metric(examples), graph)
        paired_run = edge_run.paired_run
        outputs = edge_run.compute_corrupt_outputs()
        is_in_prompt = paired_run.token_positions <= task.last_prompt_positions[paired_run.token_rows]  # [token]
        pair_indices = batch_indices[task.row_to_example[paired_run.token_rows[is_in_prompt]]]
        positions = paired_run.token_positions[is_in_prompt]
        position_mask[pair_indices, positions] = True

        token_indices, pair_indices, positions = (
            copy_to_device(indices, model.device) for indices in (is_in_prompt.nonzero()[:, 0], pair_indices, positions)
        )
        sums[:, pair_indices, positions] = torch.einsum("gs,std->gtd", weights, outputs)[:, token_indices]
    return sums, position_mask


@dataclass(frozen=True, eq=False)
class _SenderReader:
    """Reads the outputs of the senders at one site, as [token, term, d_model].

    To save memory, the heads with no edge in the circuit are summed into one term, since every receiver patches them.
    """

    site: Site
    reads: tuple[Read, ...]  # the terms and then, if attention's output is normalized, the norm's scale
    term_senders: Tensor  # [term, sender]: whether the term includes the sender

    @classmethod
    def from_site(cls, model: Model, site: Site, edges: Tensor) -> _SenderReader:
        """Create the reader of `site`, whose senders have the circuit's `edges`, [receiver, sender at `site`]."""
        if site.name != "z":
            return cls(site, (Read(site, partial(torch.unsqueeze, dim=1)),), torch.ones(1, 1, dtype=torch.bool))
        is_in_circuit = edges.any(0)  # [head]
        term_senders = torch.cat([torch.diag(is_in_circuit), ~is_in_circuit[None]])
        term_senders = term_senders[term_senders.any(1)]
        layer = model.layers[site.layer]
        reads = [Read(site, partial(_sum_head_outputs, layer.attention, term_senders.to(model.device)))]
        if layer.has_site("attn_out_scale"):
            reads.append(Read(Site("attn_out_scale", site.layer)))
        return cls(site, tuple(reads), term_senders)

    def convert_edges(self, edges: Tensor) -> Tensor:
        """Convert a mask from [receiver, sender] to [receiver, term]."""
        return (edges[:, None] & self.term_senders).any(-1)


def _sum_head_outputs(attention: AttentionBranch, term_heads: Tensor, z: Tensor) -> Tensor:
    """Return the output of each row of `term_heads`, [term, head], at an output scale of 1: [token, term, d_model]."""
    return term_heads.to(z) @ attention.compute_head_outputs(z, z.new_ones(len(z), 1))


def _subtract_outputs(readers: Sequence[_SenderReader], weights: Tensor, inputs: Tensor, *values: Tensor) -> Tensor:
    """Subtract the terms that `weights`, [receiver, term], selects from the receivers' `inputs`."""
    remaining_values = iter(values)
    terms = []
    for reader in readers:
        outputs = next(remaining_values)  # [token, term, d_model]
        if len(reader.reads) > 1:
            outputs = outputs * next(remaining_values)[..., None].to(outputs)
        terms.append(outputs)
    return inputs - (weights.to(inputs) @ torch.cat(terms, 1)).reshape(inputs.shape)
