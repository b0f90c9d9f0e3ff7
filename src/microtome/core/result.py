"""The base class of results, and their file format."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
lazy import pandas as pd

from microtome.core.arrays import COMPRESSED_PREFIX, Array
from microtome.core.errors import InputError
from microtome.core.formatting import describe_edits
from microtome.core.provenance import Provenance
from microtome.core.registry import ANALYSES
from microtome.core.storage.locking import translate_write_errors
from microtome.core.storage.ownership import Bundle, announce_archive, has_field_types, replace_bundles
from microtome.core.storage.result_files import ResultBundle, require_no_unfinished_run
from microtome.core.storage.transaction import open_transaction, undo_interrupted_commit

# Version 2 adds compressed arrays. A result without any is saved as version 1, which earlier releases can read.
FORMAT_VERSION = 2

_COMMAND_LINE: ContextVar[str | None] = ContextVar("command_line", default=None)


@dataclass(frozen=True, repr=False, eq=False)
class Result(ABC):
    """The immutable outcome of an analysis. It prints as its summary, and displays its report in a notebook.

    A subclass is declared with `@dataclass(frozen=True, repr=False, eq=False)`, and each of its fields is a key in
    result.json. A field is a JSON value, a dataclass, or one of the array types in `microtome.core.arrays`.

    Attributes
    ----------
    kind
        The command that produces this class, which is its key in `microtome.core.registry.ANALYSES`.
    provenance
        The model, seed and versions that produced the result.

    Examples
    --------
    >>> result = microtome.predict(model, "The Louvre is in")
    >>> lines = result.summary()
    >>> table = result.table()
    """

    kind: ClassVar[str]
    provenance: Provenance

    @abstractmethod
    def summary(self) -> list[str]:
        """Return the findings as sentences. A failed check comes first, then the most important finding."""

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """Return the main numbers, with one observation in each row, named index levels and typed columns."""

    def build_companion_files(self) -> dict[str, str]:
        """Return the content of any further files to save, by file name."""
        return {}

    def to_json(self) -> str:
        """Return the result as JSON. A large array appears as its shape; `save` writes its values."""
        return json.dumps(self._to_dict({}))

    def to_html(self) -> str:
        """Return the report, as one HTML page that works offline."""
        return self._build_page().render_html(self.kind, self.provenance)

    def list_figures(self) -> list[str]:
        """Return the names of the report's figures, for `save_figure`. The first is the main figure."""
        return self._build_page().list_figures()

    def save_figure(self, path: str | Path, figure: str | None = None, *, overwrite: bool = False) -> None:
        """Write one of the report's figures, with its title and legend. It needs no browser.

        The subtitle names the model, and any edits that were bound to it.

        Parameters
        ----------
        path
            The output file. Its suffix selects the format: `.pdf`, `.svg`, or `.png` at 300 pixels per inch. Missing
            directories are created.
        figure
            A name from `list_figures`, or its unique prefix in any letter case. By default, the main figure.
        overwrite
            Whether to replace any file at `path`. By default, only an unedited figure from microtome is replaced.

        Raises
        ------
        InputError
            If the suffix is not supported, `figure` does not match exactly one figure, or `path` is another file or
            cannot be written.

        Examples
        --------
        >>> result = microtome.attention(model, "one two three one two")
        >>> result.save_figure("attention.pdf")
        >>> result.save_figure("head.png", "Head 1.0")
        """
        self._build_page().save_figure(self.provenance, Path(path).expanduser(), figure, overwrite=overwrite)

    def save(self, folder: str | Path) -> None:
        """Write `result.json` and `report.html`.

        An earlier result of the same kind is moved to a `previous-*` subdirectory, unless it is identical. A file
        that microtome did not write is never replaced.

        Parameters
        ----------
        folder
            The output directory. It is created if it does not exist.

        Raises
        ------
        InputError
            If the directory is locked, cannot be written, or has another file with one of these names.

        Examples
        --------
        >>> microtome.predict(model, "The Louvre is in").save("louvre-prediction")
        """
        output_directory = Path(folder).expanduser()
        with translate_write_errors(output_directory):
            report_html = self.to_html()  # slow, so it is rendered before the directory is locked
        with open_transaction(output_directory) as transaction:
            require_no_unfinished_run(output_directory)
            write_result_files(self, report_html, transaction.new_directory)
            bundles: list[tuple[str, Bundle]] = [(".", ResultBundle(self.kind))]
            for bundle, write_files in self._list_products():
                # A manifest covers every file in its directory, so each bundle is written to an empty one.
                product_directory = transaction.staging_directory / f"product-{len(bundles)}"
                product_directory.mkdir()
                write_files(product_directory)
                for file in list(product_directory.iterdir()):
                    file.move_into(transaction.new_directory)
                bundles.append((".", bundle))
            archive_directory = replace_bundles(transaction, bundles)
        announce_archive(archive_directory)

    def _list_products(self) -> list[tuple[Bundle, Callable[[Path], None]]]:
        """Return each further bundle that `save` commits, with a function that writes it to an empty directory."""
        return []

    def _to_dict(self, arrays: dict[str, Array]) -> dict[str, Any]:
        # Through JSON text, because that is where pydantic turns NaN into null.
        fields = json.loads(TypeAdapter(type(self)).dump_json(self, context=arrays))
        format_version = FORMAT_VERSION if any(key.startswith(COMPRESSED_PREFIX) for key in arrays) else 1
        return {"kind": self.kind, "format_version": format_version, **fields}

    def _build_page(self) -> Any:
        """Return the `microtome.report.page.Page`, which `core` cannot import."""
        return ANALYSES[self.kind].import_page_builder()(self)

    def __repr__(self) -> str:
        lines = self.summary()
        notes = [note for note in self.provenance.notes if note not in lines]
        return "\n".join([*lines, *notes, *describe_edits(self.provenance.edits)])

    def _repr_html_(self) -> str:
        return self._build_page().render_notebook_output(self.kind, self.provenance)


def write_result_files(result: Result, report_html: str, staging_directory: Path) -> None:
    """Write the files of `result` into an empty `staging_directory`."""
    arrays: dict[str, Array] = {}
    fields = result._to_dict(arrays)
    if arrays:
        fields["arrays"] = f"arrays-{uuid.uuid4().hex[:8]}.safetensors"
        (staging_directory / fields["arrays"]).write_bytes(save(arrays))
    for name, text in {"report.html": report_html, **result.build_companion_files()}.items():
        (staging_directory / name).write_text(text)
    ResultBundle(result.kind).write_index(staging_directory, fields)


@contextmanager
def set_command_line(command_line: str) -> Iterator[None]:
    """Within the block, `attach_command_line` records `command_line`."""
    with _COMMAND_LINE.set(command_line):
        yield


def attach_command_line[AnyResult: Result](result: AnyResult) -> AnyResult:
    """Return `result` with the running command, if there is one, in its provenance."""
    return replace(result, provenance=replace(result.provenance, command=_COMMAND_LINE.get()))


def load_result(path: str | Path) -> Result:
    """Load a saved result, without importing PyTorch.

    Parameters
    ----------
    path
        The output directory, or its `result.json`.

    Returns
    -------
    Result
        An instance of the class that was saved.

    Raises
    ------
    InputError
        If the files are missing or damaged, or a newer release wrote them.

    Examples
    --------
    >>> microtome.predict(model, "The Louvre is in").save("louvre-prediction")
    >>> result = microtome.load_result("louvre-prediction")
    """
    path = Path(path).expanduser()
    file = path / "result.json" if path.is_dir() else path
    undo_interrupted_commit(file.parent)
    try:
        fields = json.loads(file.read_bytes())
        if not isinstance(fields, dict) or not has_field_types(fields, {"format_version": int, "kind": str}):
            raise ValueError("expected a JSON object with an integer `format_version` and a string `kind`")
        if fields["format_version"] > FORMAT_VERSION or fields["kind"] not in ANALYSES:
            raise ValueError("a newer microtome wrote it, so upgrade to read it")
        arrays = load_file(file.parent / Path(fields["arrays"]).name) if "arrays" in fields else {}
        result_class = ANALYSES[fields["kind"]].import_result_class()
        return TypeAdapter(result_class).validate_python(fields, context=arrays)
    except (OSError, ValueError, KeyError, TypeError, OverflowError, SafetensorError) as error:
        raise InputError(f"{file} is not a readable microtome result: {error}.") from error
