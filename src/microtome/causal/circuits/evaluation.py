"""The faithfulness of circuits, with random circuits as controls."""

from dataclasses import dataclass
from random import Random

import numpy as np
from torch import Tensor

from microtome.causal.circuits.computational_graph import ComputationalGraph
from microtome.causal.circuits.pair_subset import PairSubset
from microtome.causal.circuits.result import FaithfulnessPoint
from microtome.core.arrays import Array
from microtome.core.statistics import Estimate, compare_with_controls, estimate_control, estimate_ratio

_CONTROLS_PER_SIZE = 2
# The selected size is tested against its random circuits, which takes more of them.
_CONTROLS_AT_SELECTED_SIZE = 5
METRIC_DESCRIPTION = "the metric with only a circuit's edges clean"


@dataclass(frozen=True)
class CircuitEvaluation:
    """The output of `evaluate_with_controls`."""

    clean_values: Array  # [pair]
    corrupt_values: Array  # [pair]
    curve: list[FaithfulnessPoint]
    gain_over_random: Estimate


def evaluate_with_controls(
    graph: ComputationalGraph,
    pairs: PairSubset,
    clusters: Array,
    circuits: list[Tensor],
    selected_index: int,
    random: Random,
) -> CircuitEvaluation:
    """Measure the faithfulness of each of `circuits`, and of random circuits of its size."""
    edge_counts = [len(edges) for edges in circuits]
    all_circuits = list(circuits)
    control_slices = []  # for each of `circuits`, the indices of its controls in `all_circuits`
    for index, edge_count in enumerate(edge_counts):
        control_count = _CONTROLS_AT_SELECTED_SIZE if index == selected_index else _CONTROLS_PER_SIZE
        control_slices.append(slice(len(all_circuits), len(all_circuits) + control_count))
        all_circuits += [graph.sample_random_circuit(edge_count, random) for _ in range(control_count)]
    clean, corrupt, circuit_values = pairs.evaluate_circuits(all_circuits, "Testing the circuit")

    # Signed so that a larger value is closer to the clean run, whichever way the metric points.
    sign = np.copysign(1, (clean - corrupt).sum())
    gaps = sign * (clean - corrupt)  # [pair]
    restored = sign * (circuit_values - corrupt[:, None])  # [pair, circuit]
    curve = []
    for index, edge_count in enumerate(edge_counts):
        faithfulness = estimate_ratio(restored[:, index], gaps, source=METRIC_DESCRIPTION, clusters=clusters)
        control_faithfulness = estimate_control(
            restored[:, control_slices[index]], denominators=gaps, source=METRIC_DESCRIPTION, clusters=clusters
        )
        curve.append(FaithfulnessPoint(edge_count, faithfulness, control_faithfulness))
    gain_over_random = compare_with_controls(
        restored[:, selected_index],
        restored[:, control_slices[selected_index]],
        source=METRIC_DESCRIPTION,
        clusters=clusters,
    )
    return CircuitEvaluation(clean, corrupt, curve, gain_over_random)
