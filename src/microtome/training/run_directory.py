"""The output directory of a training run: a checkpoint during training, and the final files afterward.

A run uses `RunDirectory` in this order:

1. Entering it locks the directory, and verifies that the final files can be written there.
2. `register_run_settings` determines whether an existing checkpoint belongs to this run.
3. The training loop calls `restore_checkpoint` once, and `save_checkpoint` periodically.
4. `finish_run` saves the final files and removes the checkpoint.

A checkpoint is an index, `checkpoint.json`, and the subdirectory of tensors that it names. Every write is a
transaction, so an interrupted write leaves the previous checkpoint intact.
"""

import json
import math
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from torch import Tensor
lazy from torch.distributed import checkpoint as distributed_checkpoint

from microtome.core import distributed
from microtome.core.errors import InputError
from microtome.core.result import Result, attach_command_line, write_result_files
from microtome.core.storage.ownership import (
    Bundle,
    announce_archive,
    is_regular_file,
    read_json_object,
    replace_bundles,
)
from microtome.core.storage.result_files import CHECKPOINT_INDEX_NAME, ResultBundle, is_checkpoint_index
from microtome.core.storage.transaction import Transaction, claim_directory, open_transaction
from microtome.training.ranks import compute_on_rank_zero

FORMAT_VERSION = 1

_SHARD_NAME = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
# PyTorch serializes a whole file in memory, so a single file would at least double the memory of a training run.
_TARGET_SHARD_BYTES = 2**28

# One entry for each logging interval: `step`, `seconds`, and the mean of each metric.
type TrainingLog = list[dict[str, float]]


class RunDirectory:
    """A context manager that locks the output directory of a training run. Every rank makes the same calls.

    Parameters
    ----------
    path
        The output directory.
    kind
        The `kind` of the result that the run will save.
    products
        Maps a subdirectory ("." for the directory itself) to the bundle of files that the run will save there.
    overwrite
        Whether to replace a finished run, or the checkpoint of a run with other settings.
    """

    def __init__(self, path: str | Path, kind: str, products: Mapping[str, Bundle], *, overwrite: bool) -> None:
        self.path = Path(path).expanduser()
        self._overwrite = overwrite
        self._bundles = [*products.items(), (".", ResultBundle(kind))]
        self._index_file = self.path / CHECKPOINT_INDEX_NAME
        self._settings: dict[str, Any] = {}
        self._resumable_index: dict[str, Any] = {}
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            compute_on_rank_zero(lambda: self._claim_directory(stack))
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._lock.close()

    def _claim_directory(self, stack: ExitStack) -> None:
        stack.enter_context(claim_directory(self.path))
        # Foreign files are reported first, so that overwriting is only ever advised where it is safe.
        existing_files = self._find_existing_files()
        has_checkpoint = bool(self._read_index())
        if existing_files and not (self._overwrite or has_checkpoint):
            raise InputError(
                f"{self.path} already holds a finished run ({existing_files[0]}). Choose another directory, or pass "
                "--overwrite (`overwrite=True`) to replace it."
            )
        with open_transaction(self.path):
            pass  # a directory that cannot be written raises before training, not after

    def _find_existing_files(self) -> list[Path]:
        existing_files = []
        for subdirectory, bundle in self._bundles:
            parent = self.path
            for name in Path(subdirectory).parts:
                parent /= name
                if os.path.lexists(parent) and not parent.is_dir(follow_symlinks=False):
                    raise InputError(
                        f"{parent} is a file or a link, and this run needs a directory of that name. "
                        "Choose another directory, or move it."
                    )
            existing_files += [Path(subdirectory, name) for name in bundle.find_replaceable_files(parent)]
        return existing_files

    def read_checkpoint_settings(self) -> dict[str, Any]:
        """Return the settings that the directory's checkpoint stores: empty if there is none."""
        return dict(compute_on_rank_zero(self._read_index).get("settings", {}))

    def register_run_settings(
        self, settings: Mapping[str, Any], legacy_settings: Mapping[str, Any] = frozendict()
    ) -> bool:
        """Record the settings that determine this run's outcome, and return whether it can resume a checkpoint.

        A checkpoint with different settings raises `InputError`, unless `overwrite` is set. `legacy_settings` has the
        values to assume for a checkpoint that was written before those settings existed.
        """
        self._settings = json.loads(json.dumps(settings))  # as they will be read back, with lists for tuples
        index = compute_on_rank_zero(self._read_index)
        stored_settings = {**legacy_settings, **index.get("settings", self._settings)}
        # Only stored settings are compared, so that a checkpoint from before a setting was added still resumes.
        changed_names = [name for name, value in stored_settings.items() if value != self._settings.get(name)]
        if changed_names and not self._overwrite:
            raise InputError(
                f"{self.path} contains an unfinished run that differs in: {', '.join(changed_names)}. Repeat its "
                "settings to resume it, choose another directory, or pass --overwrite (`overwrite=True`) to discard it."
            )
        self._resumable_index = {} if changed_names else index
        return bool(self._resumable_index)

    def restore_checkpoint(self, state: dict[str, Tensor]) -> TrainingLog:
        """Load the checkpoint into the tensors of `state`, in place, and return its log: empty if there is none."""
        index = self._resumable_index
        if not index:
            return []
        tensors_directory = self.path / index["tensors"]
        message = f"The checkpoint is damaged. Remove {self._index_file} and {tensors_directory} to start again"
        with _translate_checkpoint_errors(message):
            _load_tensors(state, tensors_directory)
        return index["log"]

    def save_checkpoint(self, state: dict[str, Tensor], log: TrainingLog) -> None:
        """Replace the checkpoint atomically. Every rank writes its tensors, and then rank 0 commits them."""
        with ExitStack() as stack:
            transaction = compute_on_rank_zero(lambda: stack.enter_context(open_transaction(self.path)))
            tensors_directory = transaction.new_directory / compute_on_rank_zero(_create_tensors_name)
            with _translate_checkpoint_errors(f"Cannot write a checkpoint to {self.path}; the last one is intact"):
                _save_tensors(state, tensors_directory)

            def commit_checkpoint() -> None:
                with stack:
                    index = {
                        "format_version": FORMAT_VERSION,
                        "settings": self._settings,
                        "tensors": tensors_directory.name,
                        "log": log,
                    }
                    (transaction.new_directory / CHECKPOINT_INDEX_NAME).write_text(json.dumps(index))
                    self._remove_checkpoint(transaction)

            compute_on_rank_zero(commit_checkpoint)

    def finish_run[AnyResult: Result](self, result: AnyResult, save_products: Callable[[Path], object]) -> AnyResult:
        """Save the products and `result`, and remove the checkpoint, in one transaction.

        `save_products` is called on rank 0 with a staging directory, which it treats as the output directory.
        """
        result = attach_command_line(result)

        def commit_run() -> None:
            with open_transaction(self.path) as transaction:
                write_result_files(result, result.to_html(), transaction.new_directory)
                save_products(transaction.new_directory)
                archive_directory = replace_bundles(transaction, self._bundles, overwrite=self._overwrite)
                self._remove_checkpoint(transaction)
            announce_archive(archive_directory)

        compute_on_rank_zero(commit_run)
        return result

    def _remove_checkpoint(self, transaction: Transaction) -> None:
        """Remove the index and the shards. Any other files in the tensors directory are the user's, and remain."""
        index = self._read_index()
        if not index:
            return
        transaction.plan_removal(self._index_file)
        tensors_directory = self.path / index["tensors"]
        if not tensors_directory.is_dir(follow_symlinks=False):
            return
        paths = list(tensors_directory.iterdir())
        shards = [path for path in paths if _SHARD_NAME.fullmatch(path.name) and is_regular_file(path)]
        removable_paths = [tensors_directory] if shards == paths else shards
        for path in removable_paths:
            transaction.plan_removal(path)

    def _read_index(self) -> dict[str, Any]:
        """Read and validate `checkpoint.json`. Return an empty dict if it does not exist."""
        if not os.path.lexists(self._index_file):
            return {}
        index = read_json_object(self._index_file)
        has_index_format = is_checkpoint_index(index)
        if has_index_format and index["format_version"] > FORMAT_VERSION:
            raise InputError(f"A newer microtome wrote {self._index_file}. Upgrade to resume it.")
        if not (has_index_format and _is_valid_log(index["log"])):
            raise InputError(
                f"{self._index_file} is damaged, or microtome did not write it, so it is never replaced. "
                "Choose another directory, or move that file."
            )
        return index


def _create_tensors_name() -> str:
    return f"checkpoint-tensors-{uuid.uuid4().hex[:8]}"


def _is_valid_log(log: object) -> bool:
    try:
        entries = TypeAdapter(TrainingLog).validate_python(log, strict=True)
    except ValidationError:
        return False
    if not entries or not entries[0].keys() >= {"step", "seconds", "loss"}:
        return False
    return all(entry.keys() == entries[0].keys() and 0 < entry["step"] < math.inf for entry in entries)


def _save_tensors(state: dict[str, Tensor], directory: Path) -> None:
    """Write a PyTorch distributed checkpoint as safetensors shards, which load on any number of ranks."""
    file_indices = {}
    preceding_bytes = 0
    for name, tensor in state.items():
        file_indices[name] = 1 + preceding_bytes // _TARGET_SHARD_BYTES
        preceding_bytes += tensor.numel() * tensor.element_size()
    writer = distributed_checkpoint.HuggingFaceStorageWriter(str(directory), file_indices, save_distributed=True)
    distributed_checkpoint.save(state, storage_writer=writer, no_dist=distributed.get_world_size() == 1)


def _load_tensors(state: dict[str, Tensor], directory: Path) -> None:
    reader = distributed_checkpoint.HuggingFaceStorageReader(str(directory))
    distributed_checkpoint.load(state, storage_reader=reader, no_dist=distributed.get_world_size() == 1)


@contextmanager
def _translate_checkpoint_errors(message: str) -> Iterator[None]:
    """Convert a `CheckpointException` to an `InputError` that starts with `message`."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # PyTorch warns if there is one process
            yield
    except distributed_checkpoint.api.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise InputError(f"{message}. The cause: {cause}") from error
