"""The options that commands share. Each dataclass is a group of options, and its attribute docstrings are the help."""

import gc
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from microtome.command_support.console import print_output
from microtome.core.errors import InputError, validate_seed
lazy from microtome.core import distributed
lazy from microtome.core.result import Result, attach_command_line, set_command_line
lazy from microtome.core.storage.result_files import ResultBundle, require_no_unfinished_run
lazy from microtome.core.storage.transaction import claim_directory
lazy from microtome.data.sources import Source
lazy from microtome.model import Model, ModelFingerprint, load
lazy from microtome.training.ranks import compute_on_rank_zero

_MAX_RANGE_LENGTH = 1_000_000

ModelName = Annotated[str, Parameter(help="A hub name or a directory.")]


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every command."""

    out: Path | None = None
    """The directory for result.json and report.html. By default, microtome-out/COMMAND."""
    seed: int = 0
    """The seed of every random choice."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps; or several, as in cuda:0,cuda:1. By default, the best one present."""
    dtype: str | None = None
    """float32 (the default), bfloat16, float16 or float64."""
    json: bool = False
    """Print the result as JSON, in place of the summary."""

    def __post_init__(self) -> None:
        validate_seed(self.seed, "--seed")

    def get_output_directory(self, kind: str) -> Path:
        """Return `--out`, or the default directory of the command `kind`."""
        return self.out.expanduser() if self.out else Path("microtome-out", kind.replace(" ", "-"))

    def run_and_save_result(self, kind: str, compute: Callable[[], Result]) -> None:
        """Compute, save and print a result. The output directory is validated and locked before `compute` runs."""
        output_directory = self.get_output_directory(kind)
        with ExitStack() as stack:
            stack.enter_context(set_command_line(shlex.join(["microtome", *sys.argv[1:]])))
            # One process can be refused before the slow import. Several must first connect, to share the refusal.
            is_distributed = os.environ.get("WORLD_SIZE", "1") != "1"
            if not is_distributed:
                self._claim_output_directory(kind, stack)
            import_engine(with_transformers=isinstance(self, ModelOptions))
            with distributed.distributed_run():
                if is_distributed:
                    compute_on_rank_zero(lambda: self._claim_output_directory(kind, stack))
                result = attach_command_line(compute())
                is_rank_zero = distributed.get_rank() == 0
            assert result.kind == kind, f"The command `{kind}` returned a result whose `kind` is `{result.kind}`"
            if not is_rank_zero:
                return
            if not self._is_training:
                result.save(output_directory)
        report_line = f"Report: {output_directory / 'report.html'}"
        print_output(result.to_json() if self.json else f"{result}\n{report_line}")

    @property
    def _is_training(self) -> bool:
        """Whether the command saves its own result, and may resume an unfinished run."""
        return False

    def _claim_output_directory(self, kind: str, stack: ExitStack) -> None:
        """Lock the output directory until `stack` closes, and check that it can receive a result of `kind`."""
        output_directory = self.get_output_directory(kind)
        stack.enter_context(claim_directory(output_directory))
        ResultBundle(kind).find_replaceable_files(output_directory)
        if not self._is_training:
            require_no_unfinished_run(output_directory)


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The options of a command that loads a model."""

    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    tokenizer: str | None = None
    """A hub name or directory, for a model that was saved without its tokenizer."""
    no_start_token: bool = False
    """Put no start token before prompts."""

    def load_model(self, name: str) -> Model:
        """Load the model `name` with these options."""
        return load(
            name,
            self.tokenizer,
            revision=self.revision,
            device=self.device,
            dtype=self.dtype,
            start_token=not self.no_start_token,
        )

    def load_recorded_model(self, fingerprint: ModelFingerprint, name: str | None, description: str) -> Model:
        """Load the model `name`, or else the one in `fingerprint`. `description` names the file that records it."""
        model_name = name or fingerprint.loadable_name
        if not model_name:
            raise InputError(f"{description} does not record its model. Name it with --model.")
        recorded_revision = None if name else fingerprint.revision
        return replace(self, revision=self.revision or recorded_revision).load_model(model_name)


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class PromptOptions(ModelOptions):
    """The options of a command that takes a prompt."""

    chat: bool = False
    """Send the prompt as a user's message, in the model's chat template."""

    def format_prompt(self, model: Model, text: str) -> str:
        """Return `text`, in the model's chat template if `--chat` was passed."""
        return model.chat(text) if self.chat else text


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class TaskOptions(PromptOptions):
    """The options of a command that takes a file of prompts."""

    verbatim: bool = False
    """Take prompts and answers exactly as typed: add, move and strip no spaces."""
    column_map: str | None = None
    """The file's column for each role, as in clean=sentence,answer=label. By default, recognized by name."""

    def load_task_arguments(self, model: str) -> dict[str, Any]:
        """Load `model`, and return the keyword arguments of every analysis of a file of prompts."""
        return {
            "model": self.load_model(model),
            "column_map": self.column_map,
            "chat": self.chat,
            "verbatim": self.verbatim,
            "seed": self.seed,
        }


@Parameter(name="*", group="Text")
@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """An optional text source."""

    text: str | None = None
    """A text, JSON Lines, CSV or Parquet file; a directory or glob of them; or a hub data set, as name:config:split."""
    column: str = "text"
    """The column that holds the text."""

    def get_source(self) -> Source | None:
        """Return the source that `--text` names, if any."""
        return Source(self.text, self.column) if self.text else None


@Parameter(name="*", group="Text")
@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """A required corpus."""

    text: str
    """A text, JSON Lines, CSV or Parquet file; a directory or glob of them; or a hub data set, as name:config:split."""
    column: str = "text"
    """The column that holds the text."""
    group: str | None = None
    """A column, such as a book's title, whose documents are held out together. With --topic, the topic's column."""

    def get_source(self, location: str | None = None, *, grouped: bool = True) -> Source:
        """Return the source at `location`, by default `--text`. `--group` applies to it only if `grouped`."""
        return Source(location or self.text, self.column, self.group if grouped else None)


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ModelOptions):
    """The options of a command that trains, and saves its own output."""

    overwrite: bool = False
    """Replace a finished or different run in the output directory. Files that microtome did not write are kept."""

    @property
    def _is_training(self) -> bool:
        return True

    def get_training_arguments(self, kind: str) -> dict[str, Any]:
        """Return the keyword arguments of every training function."""
        return {"out": self.get_output_directory(kind), "overwrite": self.overwrite, "seed": self.seed}


def import_engine(*, with_transformers: bool = True) -> None:
    """Import PyTorch and transformers, and exempt their many permanent objects from garbage collection."""
    if "torch" not in sys.modules:
        # No command compiles kernels, but PyTorch imports Triton whenever it is installed. Frozen objects are never
        # freed, and Triton's bindings report each of theirs as leaked at exit. None makes the import fail as if Triton
        # were absent, which is faster than unfreezing: that adds a full collection to every exit.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
        gc.disable()
        import_module("microtome.model.loading" if with_transformers else "torch")
        gc.freeze()
        gc.enable()


def split_commas(text: str) -> list[str]:
    """Return the non-empty items of a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_numbers(option: str, text: str) -> list[float]:
    """Parse the value of `option` as comma-separated numbers or percentages."""
    try:
        return [float(item[:-1]) / 100 if item.endswith("%") else float(item) for item in split_commas(text)]
    except ValueError as error:
        raise InputError(f"{option} takes numbers with commas between, such as 0,0.1, not {text!r}.") from error


def parse_integer_ranges(option: str, text: str) -> list[int]:
    """Parse the value of `option` as integers and inclusive ranges: `0,4-6` is [0, 4, 5, 6]."""
    try:
        return [number for item in split_commas(text) for number in _parse_range(item)]
    except ValueError as error:
        raise InputError(f"{option} takes whole numbers and rising ranges, such as 0,4-6, not {text!r}.") from error


def _parse_range(text: str) -> range:
    bounds = [int(bound) for bound in text.split("-", 1)]
    numbers = range(bounds[0], bounds[-1] + 1)
    if not numbers or numbers.stop - numbers.start > _MAX_RANGE_LENGTH:
        raise ValueError(text)
    return numbers
