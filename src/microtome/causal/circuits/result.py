"""The result of `circuit`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

lazy import pandas as pd

from microtome.causal.baseline import TaskBaseline
from microtome.causal.circuits.main_path import find_main_path, format_path
from microtome.causal.circuits.node_names import NodeName, locate_node, parse_node_names
from microtome.core.errors import InputError
from microtome.core.formatting import format_count, format_list
from microtome.core.result import Result
from microtome.core.statistics import Estimate
lazy from microtome.causal.circuits.circuit_edits import build_circuit_edits
lazy from microtome.causal.circuits.reevaluation import evaluate_circuit
lazy from microtome.causal.metrics import Metric
lazy from microtome.data.tables import Table
lazy from microtome.data.task_columns import ColumnMap
lazy from microtome.model import Edit, Model

SCORING_METHODS = frozendict(integrated="integrated gradients", attribution="attribution patching")
# The complete graph keeps all of the gap only up to rounding error.
_FAITHFULNESS_TOLERANCE = 1e-3
_TABLE_DTYPES = {
    "sender": "str",
    "receiver": "str",
    "port": "category",
    "score": "float64",
    "sender_layer": "Int64",
    "sender_head": "Int64",
    "receiver_layer": "Int64",
    "receiver_head": "Int64",
    "receiver_count": "int64",
}


@dataclass(frozen=True)
class Edge:
    """One edge of a circuit. Nodes are `embedding`, heads such as `9.9`, MLPs such as `mlp.0`, and `logits`.

    Attributes
    ----------
    sender
        The node that writes to the residual stream.
    receivers
        The nodes that read it. There are several only where grouped query heads share a key or value.
    port
        The input of a receiving head: "q", "k" or "v". None for an MLP or the logits.
    score
        The estimated contribution to the gap between clean and corrupt, in the metric's units.
    """

    sender: str
    receivers: list[str]
    port: str | None
    score: float


@dataclass(frozen=True)
class FaithfulnessPoint:
    """The held-out faithfulness at one circuit size. The corrupt run has faithfulness 0, and the clean run 1.

    Attributes
    ----------
    edges
        The number of edges.
    faithfulness
        The faithfulness of the circuit of the strongest edges.
    random
        The faithfulness of random circuits of that size.
    """

    edges: int
    faithfulness: Estimate
    random: Estimate


@dataclass(frozen=True, repr=False, eq=False)
class CircuitResult(Result):
    """A circuit, and the fraction of the gap between clean and corrupt that it keeps on held-out pairs.

    Attributes
    ----------
    behaviour
        The held-out pairs, or those passed to `evaluate_faithfulness`, and the whole model's performance on them.
    edges
        The circuit's edges, strongest first.
    curve
        Faithfulness at several circuit sizes, smallest first. `exclude_nodes` empties it, and
        `evaluate_faithfulness` measures one size.
    chosen
        The index of this circuit in `curve`.
    possible_edges
        The number of edges in the complete computational graph.
    fitted_pairs
        The number of pairs that were used to score the edges and select the size.
    target_faithfulness
        The `faithfulness` argument of `circuit`. None after `exclude_nodes`.
    gain_over_random
        The circuit's advantage over random circuits of its size, in the metric's units, with a prediction interval
        for one more random circuit.
    excluded_nodes
        The nodes that were passed to `exclude_nodes`.
    source_model
        After `evaluate_faithfulness`, the name of the model that the circuit was found in. Otherwise None.
    method
        The `method` argument of `circuit`, which scored the edges.

    Examples
    --------
    >>> pairs = [
    ...     {"clean": "one two three", "corrupt": "one two five", "answer": " four", "wrong": " six"},
    ...     {"clean": "five six seven", "corrupt": "five six two", "answer": " eight", "wrong": " three"},
    ... ]
    >>> result = microtome.circuit(model, pairs, edges=20, points=2)
    >>> failures = result.describe_failed_checks()
    """

    kind = "circuit"
    behaviour: TaskBaseline
    edges: list[Edge]
    curve: list[FaithfulnessPoint]
    chosen: int
    possible_edges: int
    fitted_pairs: int
    target_faithfulness: float | None = None
    gain_over_random: Estimate | None = None
    excluded_nodes: list[str] = field(default_factory=list)
    source_model: str | None = None
    method: str = "integrated"

    @property
    def is_reevaluated(self) -> bool:
        """Whether this result comes from `evaluate_faithfulness`, and not from pairs that `circuit` held out."""
        return self.source_model is not None

    @property
    def faithfulness(self) -> Estimate:
        """The fraction of the gap between clean and corrupt that the circuit keeps on the pairs in `behaviour`."""
        if not self.curve:
            raise InputError(
                f"The circuit without {format_list(self.excluded_nodes)} has no `faithfulness` yet. Call "
                "`evaluate_faithfulness(model, pairs)` to measure it."
            )
        return self.curve[self.chosen].faithfulness

    @property
    def heads(self) -> list[str]:
        """The names of the circuit's heads, in the order of their strongest outgoing edge."""
        return [name for name in self._list_senders() if locate_node(name).head is not None]

    @property
    def mlps(self) -> list[int]:
        """The layers of the circuit's MLPs, in the order of their strongest outgoing edge."""
        locations = map(locate_node, self._list_senders())
        return [layer for layer, head in locations if layer is not None and head is None]

    @property
    def main_path(self) -> list[Edge]:
        """The path from the embedding to the logits whose weakest edge is strongest, among edges with positive scores.

        It is empty if there is no such path. Faithfulness is measured for the whole circuit, and not for this path.
        """
        return find_main_path(self.edges)

    def _list_senders(self) -> list[str]:
        return list(dict.fromkeys(edge.sender for edge in self.edges))

    def exclude_nodes(self, *nodes: NodeName | Iterable[NodeName]) -> Self:
        """Return the circuit without the edges into and out of `nodes`.

        Parameters
        ----------
        *nodes
            Heads such as "9.9", MLPs such as "mlp.0" or 0, or lists of them, such as another result's `heads`.

        Returns
        -------
        CircuitResult
            A new result. It has no faithfulness until `evaluate_faithfulness` measures it.

        Raises
        ------
        InputError
            If a name is malformed, or if none of `nodes` is in the circuit.

        Examples
        --------
        >>> result = microtome.circuit(model, "induction", edges=200, points=1)
        >>> reduced = result.exclude_nodes(result.heads[:2])
        """
        names = parse_node_names(nodes)
        edges = []
        for edge in self.edges:
            # A key or value that grouped query heads share stays connected to the other heads.
            receivers = [receiver for receiver in edge.receivers if receiver not in names]
            if receivers and edge.sender not in names:
                edges.append(replace(edge, receivers=receivers))
        if edges == self.edges:
            raise InputError(
                f"None of `nodes`, {names}, is in the circuit. Its nodes are "
                f"{format_list([*self._list_senders(), 'logits'], max_count=20)}."
            )
        return replace(
            self,
            provenance=replace(self.provenance, command=None),  # the command does not reproduce this result
            edges=edges,
            curve=[],
            chosen=0,
            target_faithfulness=None,
            gain_over_random=None,
            excluded_nodes=list(dict.fromkeys([*self.excluded_nodes, *names])),
        )

    def evaluate_faithfulness(
        self,
        model: Model,
        pairs: Table,
        *,
        metric: Metric | None = None,
        column_map: ColumnMap | None = None,
        chat: bool = False,
        verbatim: bool = False,
        seed: int = 0,
    ) -> CircuitResult:
        """Measure this circuit, and random circuits of its size, on all of `pairs`.

        Parameters
        ----------
        model
            The model that the circuit was found in, or one with the same layers and heads, such as a fine-tune.
        pairs
            Clean and corrupt prompts, in any form that `circuit` accepts. Pairs that the circuit was selected on
            overstate its faithfulness.
        metric
            As in `circuit`. By default, the metric that this result was measured with.
        column_map, chat, verbatim
            How to read `pairs`, as in `circuit`.
        seed
            The seed of a built-in task's prompts and of the random circuits.

        Returns
        -------
        CircuitResult
            The same edges, with `faithfulness` and `behaviour` measured on `pairs`.

        Raises
        ------
        InputError
            If `pairs` cannot be read, `model` has other layers or heads, or the metric is not finite.

        Examples
        --------
        >>> result = microtome.circuit(model, "induction", edges=200, points=1)
        >>> faithfulness = result.evaluate_faithfulness(model, "induction", seed=1).faithfulness
        """
        return evaluate_circuit(
            self, model, pairs, metric=metric, column_map=column_map, chat=chat, verbatim=verbatim, seed=seed
        )

    def build_edits(
        self,
        model: Model,
        pairs: Table,
        *,
        column_map: ColumnMap | None = None,
        chat: bool = False,
        verbatim: bool = False,
        seed: int = 0,
    ) -> list[Edit]:
        """Return edits that give every edge outside the circuit its value from the corrupt prompts of `pairs`.

        On the clean prompts, in the same order, they reproduce the run that measures faithfulness. They contain
        recordings of the prompts, so they do not edit the tokens that follow a prompt, and their memory grows with the
        number of pairs.

        Parameters
        ----------
        model
            The model that the circuit was found in, or one with the same layers and heads.
        pairs
            Clean and corrupt prompts, in any form that `circuit` accepts.
        column_map, chat, verbatim
            How to read `pairs`, as in `circuit`.
        seed
            The seed of a built-in task's prompts.

        Returns
        -------
        list of Edit
            Edits for `Model.run`, `Model.gradients`, `sweep` or `measure_edits`. `Model.bind_edits` accepts those of
            a single pair.

        Raises
        ------
        InputError
            If `pairs` cannot be read, `model` has other layers or heads, or the recordings do not fit in memory.

        Examples
        --------
        >>> result = microtome.circuit(model, "induction", edges=200, points=1)
        >>> effects = microtome.measure_edits(model, "induction", {"circuit": result.build_edits(model, "induction")})
        """
        return build_circuit_edits(self, model, pairs, column_map=column_map, chat=chat, verbatim=verbatim, seed=seed)

    @property
    def _pairs_description(self) -> str:
        return "test pairs" if self.is_reevaluated else "held-out pairs"

    def describe_failed_checks(self) -> list[str]:
        """Return each reason not to rely on the circuit. The list is empty if it passed every check."""
        if not self.curve:
            return ["This circuit has not been tested. `evaluate_faithfulness(model, pairs)` measures it."]
        faithfulness = self.faithfulness
        pairs = self._pairs_description
        target = self.target_faithfulness
        if math.isnan(faithfulness.value):
            return ["The check failed: clean and corrupt do not differ, so the circuit's faithfulness is undefined."]
        failures = []
        if target is not None and faithfulness.value < target - _FAITHFULNESS_TOLERANCE:
            failures.append(
                f"The check failed: on {pairs} the circuit keeps {faithfulness.value:z.1%} of the gap between "
                f"clean and corrupt, below the target of {100 * target:g}%."
            )
        if self.curve[self.chosen].edges > self.possible_edges / 2:
            prefix = "" if failures else "The check failed. "
            failures.append(f"{prefix}No small circuit was found by this test.")
        if failures:
            return failures
        if not faithfulness.has_interval:
            return [
                f"The check is inconclusive: the {pairs} are too few, or their gap too uncertain, to give the "
                "circuit's faithfulness an interval."
            ]
        if not faithfulness.is_positive:
            return [f"The check failed: on {pairs} the circuit does not clearly keep any of the gap."]
        if self.gain_over_random and not self.gain_over_random.is_positive:
            return ["The check failed: the circuit does not clearly keep more than random circuits of its size."]
        return []

    def summary(self) -> list[str]:
        """Return any failed checks, the baseline, the faithfulness, the strongest edges and the main path."""
        lines = self.describe_failed_checks()
        if self.excluded_nodes:
            lines.append(f"The circuit excludes {format_list(self.excluded_nodes, max_count=12)}.")
        if not self.curve:
            return [*lines, f"It has {self._describe_size()}."]
        if self.source_model not in (None, self.provenance.model):
            lines.append(f"The circuit was found in {self.source_model}, and is tested in {self.provenance.model}.")
        lines += self.behaviour.summary()
        if math.isnan(self.faithfulness.value):
            return lines
        lines.append(self._describe_faithfulness())
        logit_inputs = [f"{edge.sender} ({edge.score:+.2f})" for edge in self.edges if edge.receivers == ["logits"]]
        if logit_inputs:
            lines.append(f"The strongest edges into the logits are from {format_list(logit_inputs[:5])}.")
        if not self.describe_failed_checks() and (path := self.main_path):
            lines.append(f"Its main path, whose weakest edge is strongest, is {format_path(path)}.")
        return lines

    def _describe_size(self) -> str:
        heads = format_count(len(self.heads), "head")
        mlps = format_count(len(self.mlps), "MLP")
        return f"{len(self.edges):,} of the {self.possible_edges:,} edges, among {heads} and {mlps}"

    def _describe_faithfulness(self) -> str:
        point = self.curve[self.chosen]
        return (
            f"A circuit of {self._describe_size()}, keeps {point.faithfulness:z.0%} of that gap on these "
            f"{self._pairs_description}. Random circuits of its size keep {point.random:z.0%}."
        )

    def table(self) -> pd.DataFrame:
        """Return one row for each edge, strongest first, with its nodes' names, layers and heads, and its score.

        A layer or head that a node lacks is missing. If grouped query heads share the input, `receiver` is the first
        of them, and `receiver_count` is their number.
        """
        rows = []
        for edge in self.edges:
            receiver = edge.receivers[0]
            locations = (*locate_node(edge.sender), *locate_node(receiver))
            rows.append((edge.sender, receiver, edge.port, edge.score, *locations, len(edge.receivers)))
        return pd.DataFrame(rows, columns=list(_TABLE_DTYPES)).astype(_TABLE_DTYPES).rename_axis("edge")
