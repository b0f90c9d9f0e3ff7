"""The report of `circuit`."""

from microtome.causal.circuits.diagram import build_diagram
from microtome.causal.circuits.result import SCORING_METHODS, CircuitResult
from microtome.causal.effect_page import build_prompts_section
from microtome.core.formatting import format_count
from microtome.report import charts
from microtome.report.page import Page, Section


def build_page(result: CircuitResult) -> Page:
    """Build a diagram of the circuit, its faithfulness curve, and a table of the held-out pairs."""
    sections = [_build_diagram_section(result)]
    if result.curve and result.is_reevaluated:
        sections += [_build_reevaluation_section(result), build_prompts_section(result.behaviour, "The test pairs")]
    elif result.curve:
        sections += [_build_faithfulness_section(result), build_prompts_section(result.behaviour, "The held-out pairs")]
    title = "An unconfirmed circuit" if result.describe_failed_checks() else "The circuit behind the behaviour"
    if result.excluded_nodes:
        title = "A circuit with nodes excluded"
    return Page(title, result.summary(), sections)


def _build_diagram_section(result: CircuitResult) -> Section:
    text = "Information flows upward. Blue edges help the answer, and orange ones oppose it. Select a node."
    if any(len(edge.receivers) > 1 for edge in result.edges):
        text += " An edge into a key or value that several heads share is drawn and counted once for each."
    return Section("The circuit", text, [build_diagram(result)])


def _build_faithfulness_section(result: CircuitResult) -> Section:
    curves = {
        "Strongest edges": [(point.edges, point.faithfulness) for point in result.curve],
        "Random circuits": [(point.edges, point.random) for point in result.curve],
    }
    chart = charts.build_line_chart(
        "Held-out faithfulness", curves, x="Edges", y="Fraction of the gap kept", x_scale="symlog"
    )
    chart["spec"]["layer"] += _build_size_marker_layers(result)
    text = (
        f"Edges were scored by {SCORING_METHODS[result.method]} on "
        f"{format_count(result.fitted_pairs, 'other pair')}, which also selected the size. Every edge outside a "
        "circuit carries its value from the corrupt run."
    )
    return Section("Faithfulness against size", text, [chart])


def _build_size_marker_layers(result: CircuitResult) -> list[charts.Spec]:
    """Return the chart layers that draw a labeled vertical line at the circuit's size."""
    edge_count = result.curve[result.chosen].edges
    is_in_right_half = result.chosen >= len(result.curve) / 2
    label_mark = {
        "type": "text",
        "text": f"This circuit: {format_count(edge_count, 'edge')}",
        "align": "right" if is_in_right_half else "left",
        "baseline": "bottom",
        "y": -3,
    }
    layer = {"data": {"values": [{"x": edge_count}]}, "encoding": {"color": {"value": {"expr": "ink"}}}}
    return [{**layer, "mark": {"type": "rule", "strokeDash": [4, 3]}}, {**layer, "mark": label_mark}]


def _build_reevaluation_section(result: CircuitResult) -> Section:
    point = result.curve[result.chosen]
    estimates = {"This circuit": point.faithfulness, "Random circuits": point.random}
    chart = charts.build_bar_chart("Faithfulness", estimates, unit="Fraction of the gap kept", axis="Circuit")
    text = (
        "Every edge outside a circuit carries its value from the corrupt run. The edge scores in the diagram are from "
        "the pairs that the circuit was found on."
    )
    return Section("Faithfulness on the test pairs", text, [chart])
