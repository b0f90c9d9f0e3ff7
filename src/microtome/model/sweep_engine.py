"""`sweep` measures many interventions exactly. It recomputes only the layers and positions that each can affect.

The rows are split into batches, which the processes divide among them. `batch_sweep.py` has the algorithm for one
batch. Nothing is approximated, so the values equal those of one `Model.run` per intervention, up to rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from microtome.core import distributed
from microtome.core.errors import InputError
from microtome.model.batch_sweep import BatchSweep, SweepConfig
from microtome.model.batching import (
    compute_logit_batch_size,
    split_batches,
)
from microtome.model.devices import copy_to_device
from microtome.model.edits import Edit, Edits, convert_to_edit_list
from microtome.model.edits.resolution import resolve_edits
from microtome.model.model import Model
from microtome.model.prompts import Prompts
from microtome.model.readout import (
    LogitFunction,
    LogitReadout,
    Readout,
    convert_to_readout,
    sum_scores_by_row,
)
from microtome.model.torch_state import isolate_torch_state

# The maximum number of elements of final-norm outputs that a sweep with a function of logits buffers at once.
_MAX_BUFFERED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`. Its tensors are on the CPU.

    Attributes
    ----------
    baseline
        [row, ...]: the measure without edits.
    values
        [intervention, row, ...]: the measure under each intervention.
    by_token
        With `per_token=True`, a `Sweep` that has a scored token in place of each row. The tokens are ordered by row and
        then by position, as in `readout.scored.nonzero()`. Otherwise None.

    Examples
    --------
    >>> result = microtome.sweep(model, ["The cat sat"], [Edit.zero("mlp_out.1")], lambda logits: logits[:, 5])
    >>> mean_effects = result.effects.mean(1)
    """

    baseline: Tensor
    values: Tensor
    by_token: Sweep | None = None

    @property
    def effects(self) -> Tensor:
        """[intervention, row, ...]: `values - baseline`."""
        return self.values - self.baseline


@isolate_torch_state()
@torch.no_grad()
def sweep(
    model: Model,
    prompts: Prompts,
    interventions: Sequence[Edits] | Edit,
    measure: LogitFunction | Readout,
    *,
    per_token: bool = False,
    label: str = "Sweeping",
) -> Sweep:
    """Measure every prompt under each of many interventions.

    The result equals one `Model.run` per intervention, but only the layers and positions that an intervention can
    affect are recomputed.

    Parameters
    ----------
    model
        The model to run.
    prompts
        The prompts, one per row, in any form that `Model.tokenize` accepts.
    interventions
        Each is one edit, or a list of edits that are applied together.
    measure
        A function of the next-token logits of all rows, [row, vocabulary], which is called once per intervention.
        A `Readout` can score any positions, and is faster where it needs only a few logits. A `Readout` or an
        `ActivationMetric` can also read activations.
    per_token
        Whether to also return each scored token's score, in `Sweep.by_token`. `measure` must then be a `Readout`.
    label
        The progress bar's label.

    Returns
    -------
    Sweep
        The measure without edits, and under each intervention.

    Raises
    ------
    InputError
        If an edit does not fit the model or the prompts, if `measure` returns no tensor or number, or if an
        activation becomes NaN or infinite.

    Examples
    --------
    >>> edits = [Edit.zero("z.1", heads=head) for head in range(model.n_heads)]
    >>> result = microtome.sweep(model, ["The cat sat"], edits, lambda logits: logits.log_softmax(-1)[:, 5])
    >>> effect_by_head = result.effects[:, 0]
    """
    network = model.network
    tokens = model.tokenize(prompts)
    if isinstance(interventions, Edit):
        interventions = [interventions]
    edit_lists = [resolve_edits(network, tokens, convert_to_edit_list(edits)) for edits in interventions]
    readout = convert_to_readout(measure, network, tokens)
    if per_token and isinstance(readout, LogitReadout):
        raise InputError(
            "`per_token=True` needs a Readout as `measure`; a function of logits scores one token per row."
        )

    config = SweepConfig(network, tokens, readout, label, per_token)
    values = _compute_values(config, edit_lists).cpu()
    if network.device.type != "cpu" and values.isnan().any():
        # Passes on an accelerator skip the check that names the source of a NaN, because it synchronizes.
        _compute_values(replace(config, force_finite_check=True), edit_lists)
    if not per_token:
        return Sweep(baseline=values[-1], values=values[:-1])
    totals = sum_scores_by_row(values, readout.scored, token_axis=1)
    return Sweep(baseline=totals[-1], values=totals[:-1], by_token=Sweep(baseline=values[-1], values=values[:-1]))


def _compute_values(config: SweepConfig, edit_lists: list[list[Edit]]) -> Tensor:
    """Return [intervention + 1, row, ...]: the values under each list of edits, and then the baseline."""
    if isinstance(config.readout, LogitReadout):
        return _sweep_logit_function(config, edit_lists, config.readout.function)
    return _sweep_readout(config, edit_lists)


def _sweep_logit_function(config: SweepConfig, edit_lists: list[list[Edit]], function: LogitFunction) -> Tensor:
    """Sweep a function of logits, which must get all rows in order, although passes select and reorder them.

    The passes therefore return each row's final-norm output, which is unembedded and measured afterwards.
    """
    network = config.network
    row_count = len(config.tokens)
    identity_readout = Readout(config.readout.scored, lambda final, _rows, _positions: final)
    identity_config = replace(config, readout=identity_readout)
    chunk_size = max(1, _MAX_BUFFERED_ELEMENTS // (row_count * network.d_model))

    values = []
    for start in range(0, max(1, len(edit_lists)), chunk_size):
        stop = start + chunk_size
        finals = _sweep_readout(identity_config, edit_lists[start:stop])  # [intervention + 1, row, d_model]
        if stop < len(edit_lists):
            finals = finals[:-1]  # only the last chunk keeps the baseline
        interventions_per_batch = max(1, compute_logit_batch_size(network) // row_count)
        for batch in finals.split(interventions_per_batch):
            logits = network.unembed_all(copy_to_device(batch, network.device))  # [intervention, row, vocabulary]
            values.append(torch.stack([_call_measure(function, row_logits) for row_logits in logits]))
    return torch.cat(values)


def _call_measure(function: LogitFunction, logits: Tensor) -> Tensor:
    value = function(logits)
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`measure` must return a tensor or a number; got {type(value).__name__}.") from error


def _sweep_readout(config: SweepConfig, edit_lists: list[list[Edit]]) -> Tensor:
    """Sweep batches of rows, divided among the processes, and return [intervention + 1, row, ...]."""
    batches = split_batches(config.network, config.tokens.lengths, across_ranks=True)
    is_single_batch = len(batches) == 1 and distributed.get_world_size() == 1

    def sweep_batch(rows: Tensor) -> Tensor:
        values = BatchSweep(config, rows).measure_interventions(edit_lists)
        # Several batches are gathered on the CPU, which bounds device memory and lets processes exchange them.
        return values if is_single_batch else values.cpu()

    values = torch.cat(distributed.map_across_ranks(sweep_batch, batches, config.label), dim=1)
    value_rows = torch.cat(batches)
    if config.per_token:
        value_rows = value_rows.repeat_interleave(config.readout.scored[value_rows].sum(1))
    original_order = value_rows.argsort(stable=True)
    return values[:, copy_to_device(original_order, values.device)]
