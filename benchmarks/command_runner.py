"""Run commands in fresh processes, and print a table of their times, peak memory and report sizes.

Neither this module nor its caller may import PyTorch, because each child process inherits its parent's peak memory.
"""

import json
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from microtome.core.registry import COMMAND_GROUPS
from microtome.data.prose import read_bundled_prose

TIMED_COMMAND_SCRIPT = Path(__file__).resolve().with_name("timed_command.py")
# The public function of each command, if its name is not the command's last word.
FUNCTION_NAMES = {
    "inspect": "inspect_model",
    "heads": "find_heads",
    "diff": "compare_models",
    "probe": "train_probe",
    "scan": "scan_text",
    "steer": "steer_with_probe",
    "lens show": "show_lens",
    "lens train": "train_lens",
    "sae train": "train_sae",
    "sae eval": "evaluate_dictionary",
    "sae export": "export_dictionary",
    "clt train": "train_clt",
}
COLUMNS = ("Command", "Input", "Whole process, s", "Python function, s", "Peak GB", "Report MB")


@dataclass(frozen=True)
class Case:
    """One row of the table. `expand_argument` replaces the uppercase placeholders in `command_line`."""

    command_line: str
    input_description: str

    @property
    def command_name(self):
        words = self.command_line.split()
        return " ".join(words[:2]) if words[0] in COMMAND_GROUPS else words[0]

    @property
    def function_name(self):
        if "--explain-head" in self.command_line:
            return "explain_attention"
        return FUNCTION_NAMES.get(self.command_name, self.command_name.split()[-1])


@dataclass(frozen=True)
class CommandMeasurement:
    process_seconds: float
    function_seconds: float
    peak_gigabytes: float
    report_megabytes: float


def read_words(word_count):
    """Return the first `word_count` words of the bundled prose, repeated as needed."""
    words = read_bundled_prose().split()
    return " ".join(words[index % len(words)] for index in range(word_count))


def expand_argument(argument, placeholders):
    """Expand WORDS_N to a prompt of N words, NEW_DIRECTORY to an unused name, and each key of `placeholders`."""
    if argument.startswith("WORDS_"):
        return read_words(int(argument.removeprefix("WORDS_")))
    if argument == "NEW_DIRECTORY":
        return f"output-{time.time_ns()}"
    return str(placeholders.get(argument, argument))


def measure_command(case, directory, placeholders=frozendict()):
    """Run `case` in `directory`. Raises `subprocess.CalledProcessError` if the command fails."""
    command_arguments = [expand_argument(argument, placeholders) for argument in shlex.split(case.command_line)]
    process_arguments = [sys.executable, TIMED_COMMAND_SCRIPT, case.function_name, *command_arguments]
    start_time = time.perf_counter()
    process = subprocess.run(process_arguments, capture_output=True, text=True, cwd=directory, check=True)
    process_seconds = time.perf_counter() - start_time
    report_path = Path(directory, re.findall(r"^Report: (.+)$", process.stdout, re.MULTILINE)[-1])
    return CommandMeasurement(
        process_seconds=process_seconds,
        report_megabytes=report_path.stat().st_size / 1e6,
        **json.loads(process.stdout.splitlines()[-1]),
    )


def print_command_table(cases, directory, placeholders=frozendict(), command_names=None):
    """Measure the cases of `command_names`, by default all. Exit with an error at the end if any has failed."""
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))
    failure_count = 0
    for case in cases:
        if command_names and case.command_name not in command_names:
            continue
        try:
            measurement = measure_command(case, directory, placeholders)
        except subprocess.CalledProcessError as error:
            print(f"`{case.command_line}` failed:\n{error.stderr[-2000:]}", file=sys.stderr)
            failure_count += 1
            continue
        figures = (
            measurement.process_seconds,
            measurement.function_seconds,
            measurement.peak_gigabytes,
            measurement.report_megabytes,
        )
        _print_row([f"`{case.command_name}`", case.input_description, *(f"{figure:.1f}" for figure in figures)])
    if failure_count:
        sys.exit(f"Failed commands: {failure_count}.")


def _print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)
