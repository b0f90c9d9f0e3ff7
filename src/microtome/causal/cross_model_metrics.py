"""A task's metric on either of two models, which can differ in their unembeddings too."""

import copy

from microtome.causal.metrics import Metric, build_readout
from microtome.causal.model_differences import build_kl_readout
from microtome.data.task import TaskBatch
from microtome.model import Model, Readout, select_by_mask


def build_model_readout(task: TaskBatch, metric: Metric, model: Model, clean_model: Model) -> Readout:
    """Build the readout of `metric` for runs of `model`. The KL divergence is from the run of `clean_model`."""
    if metric == "kl":
        scored = task.answer.scored  # [row, position]
        clean_final = select_by_mask(clean_model.run(task.clean).final, scored)
        return build_kl_readout(model, scored, clean_model.unembed(clean_final))
    model_task = copy.copy(task)
    model_task.model = model
    return build_readout(model_task, metric)
