"""The command `scan`."""

from pathlib import Path

from microtome.command_support.options import ModelOptions
lazy from microtome.core.result import Result
lazy from microtome.data.sources import Source
lazy from microtome.probes.loading import load_probe
lazy from microtome.probes.scanning.analysis import scan_text


def run_command(
    probe_directory: Path,
    /,
    *,
    text: str,
    column: str = "text",
    tokens: int | None = None,
    passage_length: int = 16,
    passage_count: int = 10,
    window_length: int = 128,
    model: str | None = None,
    options: ModelOptions = ModelOptions(),
) -> None:
    """Score every token of a corpus with a saved probe, and show the top passages.

    Parameters
    ----------
    probe_directory
        The output directory of `microtome probe`.
    text
        A text, JSON Lines, CSV or Parquet file; a directory or glob of them; or a hub data set, as name:config:split.
    column
        The column that holds the text.
    tokens
        The maximum number of tokens to score, from the beginning of the text. By default, all of them.
    passage_length
        The number of consecutive tokens that are averaged. 1 ranks single tokens.
    passage_count
        The number of passages to show for each class.
    window_length
        The number of tokens that the model sees at once.
    model
        The hub name or directory of the probe's model, if it has moved.
    """

    def compute_result() -> Result:
        probe = load_probe(probe_directory)
        return scan_text(
            options.load_recorded_model(probe.fingerprint, model, f"The probe {probe_directory}"),
            probe,
            Source(text, column),
            tokens=tokens,
            passage_length=passage_length,
            passage_count=passage_count,
            window_length=window_length,
        )

    options.run_and_save_result("scan", compute_result)
