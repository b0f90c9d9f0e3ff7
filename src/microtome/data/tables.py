"""The table reader: rows with named columns, from hand-written or exported files, or from Python objects."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from microtome.core.errors import InputError
from microtome.core.formatting import format_list
from microtome.data.files import get_format_suffix
from microtome.data.table_formats.arrow import (
    ARROW_SUFFIXES,
    is_saved_dataset,
    iterate_arrow_records,
    iterate_saved_dataset_records,
)
from microtome.data.table_formats.delimited import is_delimited_table, iterate_delimited_records
from microtome.data.table_formats.headers import Columns, Record, normalize_column_name
from microtome.data.table_formats.json_values import (
    JsonNumber,
    find_wrapped_rows,
    has_json_object_prefix,
    iterate_json_records,
)
from microtome.data.table_formats.workbooks import WORKBOOK_SUFFIXES, iterate_workbook_records

Table = str | Path | Iterable[Mapping[str, Any]] | Mapping[str, Any]

MAX_ROW_COUNT = 100_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    """One row of a table.

    Attributes
    ----------
    location
        The file and row number, for error messages.
    cells
        By lower-case column name: text, a number (see `is_number`), a list, a dict or None.
    """

    location: str
    cells: dict[str, Any]

    @classmethod
    def from_record(cls, location: str, cells: Mapping[str, Any]) -> Self:
        """Build a row with normalized column names and cell types."""
        normalized_cells = {}
        for heading, value in cells.items():
            column = normalize_column_name(heading)
            if column in normalized_cells:
                raise InputError(f"{location} has two fields named `{column}`. Remove or rename one.")
            normalized_cells[column] = _normalize_cell(value)
        return cls(location, normalized_cells)

    def get_text(self, column: str) -> str | None:
        """Return a scalar cell as text, or None if it is missing, empty or only spaces."""
        value = self.cells.get(column)
        if isinstance(value, list | dict | bytes):
            raise InputError(f"{self.location}: `{column}` contains {type(value).__name__} data; expected text.")
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        validate_unicode(text, f"{self.location}: `{column}`")
        return None if value is None or not text.strip(" ") else text

    def require_text(self, *column_names: str) -> str:
        """Return the text of the first non-empty cell among `column_names`. Raise `InputError` if there is none."""
        for column in column_names:
            text = self.get_text(column)
            if text is not None:
                return text
        if self.cells.keys() & column_names:
            raise InputError(f"{self.location}: `{column_names[0]}` is empty. Fill it in, or remove the row.")
        present_columns = ", ".join(self.cells) or "nothing"
        raise InputError(
            f"{self.location}: `{column_names[0]}` is missing (it has {present_columns}). Add or rename that column."
        )


def is_number(cell: object) -> bool:
    """Return whether a cell, or an item of a list cell, was stored as a number. CSV and Excel cells never are."""
    return isinstance(cell, JsonNumber | numbers.Real) and not isinstance(cell, bool)


def validate_unicode(text: str, location: str) -> None:
    """Raise `InputError` for a lone surrogate, which JSON can encode and no tokenizer accepts."""
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise InputError(
            f"{location} contains the lone surrogate {surrogate[0]!a} at character {surrogate.start() + 1}, "
            "which is not valid UTF-8. Remove or replace it."
        )


def read_rows(
    source: Table,
    columns: Columns,
    *,
    allow_empty: bool = False,
    max_row_count: int = MAX_ROW_COUNT,
    rows_key: str | None = None,
) -> list[Row]:
    """Read a whole table of at most `max_row_count` rows, as `iterate_rows` does.

    A table with no rows raises `InputError`, unless `allow_empty`.
    """
    name = str(source) if isinstance(source, str | Path) else "The list"
    rows = list(islice(iterate_rows(source, columns, rows_key=rows_key), max_row_count + 1))
    if len(rows) > max_row_count:
        raise InputError(f"{name} is over the limit of {max_row_count:,} rows. Pass a sample of it.")
    if not rows and not allow_empty:
        raise InputError(f"{name} has no rows.")
    return rows


def iterate_rows(
    source: Table,
    columns: Columns,
    *,
    name: str = "The list",
    rows_key: str | None = None,
    keep_blank_records: bool = False,
) -> Iterator[Row]:
    """Stream the rows that are not blank.

    Parameters
    ----------
    source
        A file, a `save_to_disk` directory, a data frame, an iterable of mappings, or a mapping that wraps one.
    columns
        For each required column, its accepted names in lower case. They identify the header row, the worksheet,
        or the key that wraps the rows.
    name
        What error messages call a `source` that is not a path.
    rows_key
        The key of a JSON object under which the rows are. By default, the one whose rows have `columns`.
    keep_blank_records
        Whether to yield the blank rows of JSON, Arrow and Python objects, where they are data and not formatting.
    """
    if isinstance(source, Mapping):
        wrapped_rows = find_wrapped_rows("The dict", source, columns, rows_key)
        if wrapped_rows is None:
            keys = format_list(map(repr, source), 8) if source else "none"
            raise InputError(f"Expected a list of dicts, one for each row; got one dict. Its keys: {keys}.")
        source = wrapped_rows
    elif rows_key is not None and not (isinstance(source, str | Path) and _is_json(Path(source).expanduser())):
        raise InputError(f"Only a JSON object has rows under a key. Remove rows={rows_key} from `column_map`.")

    if isinstance(source, str | Path):
        records = _iterate_file_records(Path(source).expanduser(), columns, rows_key)
    elif isinstance(source, Iterable):
        # A data frame is recognized by an attribute, so that pandas need not be imported.
        table: Any = source
        mappings = table.to_dict("records") if hasattr(table, "itertuples") else table
        records = ((f"{name}, row {number}", cells) for number, cells in enumerate(mappings, 1))
    else:
        raise InputError(f"Expected a table as a path or a list of dicts; got {source!r}.")
    keeps_blank_rows = keep_blank_records and not _is_spreadsheet(source)
    for location, cells in records:
        if not isinstance(cells, Mapping):
            raise InputError(f"{location} has no named fields; expected {format_list(names[0] for names in columns)}.")
        row = Row.from_record(location, cells)
        if keeps_blank_rows or not all(map(_is_blank, row.cells.values())):
            yield row


def is_table(path: Path, columns: Columns) -> bool:
    """Return whether `path` is a table and not prose: by its suffix or, if that is inconclusive, by its content."""
    if path.is_dir() or get_format_suffix(path) in TABLE_SUFFIXES:
        return True
    return has_json_object_prefix(path) or is_delimited_table(path, columns)


def _is_spreadsheet(source: object) -> bool:
    """Return whether `source` is a workbook or a delimited file."""
    if not isinstance(source, str | Path):
        return False
    path = Path(source).expanduser()
    return not (path.is_dir() or get_format_suffix(path) in ARROW_SUFFIXES or _is_json(path))


def _is_json(path: Path) -> bool:
    suffix = get_format_suffix(path)
    return suffix in JSON_SUFFIXES or (
        suffix not in (*ARROW_SUFFIXES, *WORKBOOK_SUFFIXES) and has_json_object_prefix(path)
    )


def _iterate_file_records(path: Path, columns: Columns, rows_key: str | None) -> Iterator[Record]:
    suffix = get_format_suffix(path)
    if is_saved_dataset(path):
        return iterate_saved_dataset_records(path)
    if suffix in ARROW_SUFFIXES:
        return iterate_arrow_records(path)
    if suffix in WORKBOOK_SUFFIXES:
        return iterate_workbook_records(path, columns)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"Cannot read {path}: {suffix} is not a supported format. Save it as .xlsx or CSV.")
    if _is_json(path):
        return iterate_json_records(path, columns, rows_key)
    return iterate_delimited_records(path, columns)


def _normalize_cell(value: Any) -> Any:
    """Convert arrays and tuples to lists, and the NaN with which pandas marks an empty cell to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
