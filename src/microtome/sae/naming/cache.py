"""The cache of recorded text, which makes naming a graph's nodes a matter of reading a few of its entries.

An entry is a directory with one file. Its name is a hash of the model's weights and edits, the units, the text and
`_FORMAT_VERSION`. The cache only saves time: a damaged file is replaced, and a failed write is a warning.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from microtome.core import progress
from microtome.core.errors import InputError
from microtome.core.storage.atomic_write import write_cache_file
from microtome.core.storage.locking import lock_directory
from microtome.data.corpus import read_first_rows
from microtome.data.sources import Texts, convert_to_source
from microtome.model import Model, ModelFingerprint
from microtome.sae.naming.activity import ActivityTable, UnitSet
from microtome.sae.naming.sampling import RecordedText, compute_token_count, record_corpus, record_sampled_text
from microtome.sae.naming.text import NamingText, Predictions

MAX_CACHE_BYTES = 4 * 2**30
_FORMAT_VERSION = 1  # increase it with any change to what is sampled or stored
_FILE_NAME = "recorded-text.safetensors"


def get_cache_directory() -> Path:
    """Return the directory of the entries: `names` in `MICROTOME_CACHE`, by default in the user's cache directory."""
    user_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MICROTOME_CACHE") or user_directory / "microtome").expanduser() / "names"


def load_recorded_text(model: Model, units: UnitSet, corpus: Texts | None = None) -> RecordedText:
    """Return the activity of `units` on the start of `corpus`, or on text that the model samples. Record it once."""
    if corpus is None:
        text_key = f"sampled {compute_token_count(model, is_sampled=True)}"
        record_text = partial(record_sampled_text, model, units)
    else:
        rows = read_first_rows(model, convert_to_source(corpus), compute_token_count(model, is_sampled=False))
        text_key = f"{rows.compute_digest()} {hashlib.sha256(rows.documents.tobytes()).hexdigest()}"
        record_text = partial(record_corpus, model, units, rows)
    tokenizer_key = (len(model.tokenizer.backend), model.tokenizer.start_id)
    key = (_FORMAT_VERSION, ModelFingerprint.from_model(model).digest, tokenizer_key, units.key, text_key)
    file = get_cache_directory() / hashlib.sha256(repr(key).encode()).hexdigest()[:32] / _FILE_NAME
    return _read_file(file) or _create_file(file, record_text)


def _build_part[Part: (NamingText, Predictions, ActivityTable)](
    part_class: type[Part], tensors: Mapping[str, Any]
) -> Part:
    return part_class(**{field.name: tensors[field.name] for field in fields(part_class)})


def _read_file(file: Path) -> RecordedText | None:
    """Memory-map `file` and mark it as used, or return None if it is missing or damaged."""
    try:
        tensors = load_file(file)
        text = _build_part(NamingText, tensors)
        predictions = _build_part(Predictions, tensors)
        activity = _build_part(ActivityTable, tensors)
    except OSError, SafetensorError, KeyError:
        return None
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(file)
    return RecordedText(text, predictions, activity)


def _create_file(file: Path, record_text: Callable[[], RecordedText]) -> RecordedText:
    """Record the text and save it. A concurrent run waits for the lock, and then reads the file."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(file.parent, blocking=True))
        except InputError as error:
            _warn_about_failed_write(error)
            return record_text()
        if recorded := _read_file(file):
            return recorded
        recorded = record_text()
        tensors = {name: tensor for part in vars(recorded).values() for name, tensor in vars(part).items()}
        try:
            file.unlink(missing_ok=True)
            _remove_old_entries(MAX_CACHE_BYTES - sum(tensor.nbytes for tensor in tensors.values()))
            write_cache_file(file, partial(save_file, tensors))
        except (OSError, SafetensorError, InputError) as error:
            _warn_about_failed_write(error)
        return recorded


def _remove_old_entries(max_bytes: int) -> None:
    """Remove the least recently used entries, until the rest have at most `max_bytes`."""
    statuses = {}
    for file in get_cache_directory().glob(f"*/{_FILE_NAME}"):
        with suppress(FileNotFoundError):  # another process evicted it
            statuses[file] = file.stat()
    total_bytes = 0
    for file in sorted(statuses, key=lambda file: -statuses[file].st_mtime):
        total_bytes += statuses[file].st_size
        if total_bytes > max_bytes:
            with suppress(OSError):
                file.unlink()
                file.parent.rmdir()


def _warn_about_failed_write(error: Exception) -> None:
    progress.log_warning(
        f"Cannot cache the text for names in {get_cache_directory()}: {error.__cause__ or error}. "
        "Set MICROTOME_CACHE to a writable directory."
    )
