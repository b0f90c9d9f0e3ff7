"""The `circuit` command."""

from microtome.causal.command_parameters import MetricOption, PairsOption, PointsOption
from microtome.command_support.options import ModelName, TaskOptions
lazy from microtome.causal.circuits.analysis import circuit


def run_command(
    model: ModelName,
    /,
    *,
    pairs: PairsOption = "ioi",
    faithfulness: float = 0.8,
    edges: int | None = None,
    metric: MetricOption = None,
    method: str = "integrated",
    points: PointsOption = 5,
    options: TaskOptions = TaskOptions(),
) -> None:
    """Find a small circuit of heads and MLPs, and test it on held-out pairs.

    Parameters
    ----------
    faithfulness
        The fraction of the gap between clean and corrupt that the circuit should keep.
    edges
        Keep this many of the strongest edges, regardless of their faithfulness.
    method
        How edges are scored: by integrated gradients, or by attribution patching, which is faster and less accurate.
    """
    options.run_and_save_result(
        "circuit",
        lambda: circuit(
            pairs=pairs,
            faithfulness=faithfulness,
            edges=edges,
            metric=metric,
            method=method,
            points=points,
            **options.load_task_arguments(model),
        ),
    )
