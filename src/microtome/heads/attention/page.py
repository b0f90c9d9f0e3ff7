"""The `attention` report."""

from microtome.core.formatting import format_count
from microtome.heads.attention.result import PATTERN_DESCRIPTIONS, AttentionResult
from microtome.heads.attention.widget import build_attention_viewer
from microtome.report import charts, widgets
from microtome.report.page import Page, Section


def build_page(result: AttentionResult) -> Page:
    """Build the report: the attention viewer, and a heatmap of each pattern score."""
    sections = [_build_viewer_section(result)]
    if result.scores:
        sections.append(_build_scores_section(result))
    return Page("Attention patterns", result.summary(), sections)


def _build_viewer_section(result: AttentionResult) -> Section:
    patterns = result.patterns
    if result.scores:
        most_specific_pattern = list(result.scores)[-1]
        initial_head = str(result.find_top_head(most_specific_pattern))
    else:
        initial_head = f"{patterns.layers[0]}.0"
    last_position = len(patterns.tokens) - 1
    viewer = build_attention_viewer(patterns, initial_head, last_position, show_thumbnails=True)
    text = "Each thumbnail is one head, by layer (L) and number (H). Select one to enlarge it."
    if coarse_count := sum(pattern["isCoarse"] for _, pattern in viewer["heads"]):
        text += (
            f" To limit the report's size, the weights of {format_count(coarse_count, 'head')} are rounded, by the "
            "amount after ±. With fewer layers (--layers) they are finer, and the saved result has them in full."
        )
    return Section("Every head", text, [viewer])


def _build_scores_section(result: AttentionResult) -> Section:
    heatmaps = [
        charts.build_heatmap(
            f"To {PATTERN_DESCRIPTIONS[name]}",
            grid,
            unit="Attention",
            max_value=1,
            pixel_extent=220,
            missing_label="not recorded, or no such head",
        )
        for name, grid in result.scores.items()
    ]
    text = "The fraction of attention on each kind of token. Click a cell to see that head above."
    return Section("Pattern scores", text, [widgets.build_row(*heatmaps)])
