"""A corpus as fixed-length rows of tokens, with a training split and a held-out split.

1. Hash each document's text, or its group if it has one, to a number from 0 to 1.
2. Hold out the documents whose hash is below a threshold, normally `HELD_OUT_FRACTION`.
3. Tokenize the documents of one split, and concatenate them with a start token between them.
4. Divide the tokens into rows that each begin with a start token, and write the rows to a temporary file.

The split depends only on the hash. So every command uses the same split, and a document that is in two sources is in
the same split in both.
"""

import array
import hashlib
import math
import re
import tempfile
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import filterfalse, islice

import numpy as np
import torch
from torch import Tensor

from microtome.core import progress
from microtome.core.arrays import Array
from microtome.core.errors import InputError, require_at_least
from microtome.data.corpus_usage import CorpusUsage
from microtome.data.documents import Document
from microtome.data.segments import iterate_token_segments
from microtome.data.sources import Source
lazy from microtome.model import Model, Tokens

ROW_LENGTH = 128
HELD_OUT_FRACTION = 0.1

_FIRST_CONTENT_POSITION = 1  # position 0 is never content, whether or not it is a start token
_WORD_BLOCK = re.compile(r"\S.{0,65536}\S*", re.DOTALL)


@dataclass(frozen=True, eq=False)
class PackedRows:
    """Concatenated documents, divided into rows of equal length.

    Attributes
    ----------
    ids
        [row, position]: token ids, memory-mapped from a temporary file.
    documents
        [row]: the index of the document that each row is attributed to. Confidence intervals cluster rows by it.
    start_token_count
        The number of start tokens that begin each row: 0 or 1. It determines the token order of an activation stream,
        on which checkpoints depend.
    special_ids
        The ids of the tokenizer's special tokens.
    """

    ids: Array
    documents: Array
    start_token_count: int
    special_ids: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def row_length(self) -> int:
        """The number of positions in a row, including its start token."""
        return self.ids.shape[1]

    @property
    def tokens_per_row(self) -> int:
        """The number of positions in a row, excluding its start token."""
        return self.row_length - self.start_token_count

    @property
    def token_count(self) -> int:
        """The sum of `tokens_per_row` over all rows."""
        return len(self) * self.tokens_per_row

    def get_tokens(self, row_indices: Array | slice) -> Tokens:
        """Return the selected rows as a batch that a model can run."""
        ids = torch.from_numpy(self.ids[row_indices].astype(np.int64))  # [row, position]
        lengths = torch.full((len(ids),), self.row_length)
        return Tokens(ids, lengths, _FIRST_CONTENT_POSITION)

    def compute_content_mask(self, tokens: Tokens) -> Tensor:
        """Return a [row, position] mask that is false at position 0 and for every special token."""
        content_mask = ~torch.isin(tokens.ids, self.special_ids)
        content_mask[:, :_FIRST_CONTENT_POSITION] = False
        return content_mask

    def get_shuffled_indices(self, start: int, stop: int, seed: int) -> Array:
        """Return items `start` to `stop` of an infinite sequence of row indices: one permutation for each pass."""
        row_count = len(self)
        first_pass, offset = divmod(start, row_count)
        last_pass = (stop - 1) // row_count
        permutations = [
            np.random.default_rng([seed, pass_index]).permutation(row_count)
            for pass_index in range(first_pass, last_pass + 1)
        ]
        return np.concatenate(permutations)[offset : offset + stop - start]

    def compute_digest(self) -> str:
        """Hash the token ids, which identify the data in checkpoints and cache keys."""
        return hashlib.sha256(self.ids.data).hexdigest()[:16]


class Corpus:
    """The training split and the held-out split of a source, tokenized for one model.

    Attributes
    ----------
    held_out_hashes
        The `hash_text` of each document that `read_held_out_rows` has read.
    training_hashes
        The `hash_text` of each document that `read_training_rows` has read.
    """

    def __init__(self, model: Model, source: Source, row_length: int = ROW_LENGTH) -> None:
        require_at_least("`row_length`", row_length, 4)
        self.model = model
        self.source = source
        self.row_length = min(row_length, model.context_length)
        self.held_out_hashes: set[float] = set()
        self.training_hashes = array.array("d")
        self._held_out_threshold = _find_held_out_threshold(source)

    def read_held_out_rows(self, token_count: int, excluded_hashes: Container[float] = ()) -> PackedRows:
        """Pack up to `token_count` tokens of the held-out documents whose `hash_text` is not in `excluded_hashes`."""

        def iterate_documents() -> Iterator[Document]:
            for document in filter(self._is_held_out, self.source):
                text_hash = hash_text(document.text)
                if text_hash not in excluded_hashes:
                    self.held_out_hashes.add(text_hash)
                    yield document

        description = f"the held-out part of {self.source}"
        return pack_rows(self.model, iterate_documents(), token_count, self.row_length, description)

    def read_training_rows(
        self, token_count: int, other_corpora: Collection[Corpus] = ()
    ) -> tuple[PackedRows, CorpusUsage]:
        """Pack up to `token_count` tokens of the training documents, and warn if there are fewer.

        Call `read_held_out_rows` first, on this corpus and on `other_corpora`. The texts that those calls read are
        excluded, even if a different group or threshold assigns them to this training split.
        """
        rows = self.pack_training_rows(token_count, self.row_length, other_corpora)
        usage = CorpusUsage(str(self.source), tokens=token_count, available=rows.token_count)
        if usage.passes > 1:
            progress.log_warning(usage.describe_usage())
        return rows, usage

    def pack_training_rows(
        self, token_count: int, row_length: int, other_corpora: Collection[Corpus] = ()
    ) -> PackedRows:
        """Return the rows of `read_training_rows` with another `row_length`, and without its warning."""
        excluded_hashes = self.held_out_hashes.union(*(corpus.held_out_hashes for corpus in other_corpora))

        def iterate_documents() -> Iterator[Document]:
            for document in filterfalse(self._is_held_out, self.source):
                text_hash = hash_text(document.text)
                if text_hash not in excluded_hashes:
                    self.training_hashes.append(text_hash)
                    yield document

        description = f"the training part of {self.source}"
        return pack_rows(self.model, iterate_documents(), token_count, row_length, description, pad=False)

    def _is_held_out(self, document: Document) -> bool:
        return _compute_split_hash(document) < self._held_out_threshold


def hash_text(text: str) -> float:
    """Hash `text` to a number from 0 to 1. Every run of whitespace counts as one space."""
    digest = hashlib.sha256()
    separator = ""
    for block in _WORD_BLOCK.finditer(text):  # a list of all of a long text's words would take ten times its memory
        normalized_block = " ".join(block[0].split())
        digest.update((separator + normalized_block).encode(errors="replace"))
        separator = " "
    return int.from_bytes(digest.digest()[:7]) / 2**56


def _compute_split_hash(document: Document) -> float:
    return hash_text(document.text if document.group is None else document.group)


def _find_held_out_threshold(source: Source) -> float:
    """Return the split hash below which a document is held out.

    It is `HELD_OUT_FRACTION`, unless the source is so small that one split would then be empty. In that case only the
    lowest hash is held out.
    """
    split_hashes: set[float] = set()
    has_held_out_document = False
    has_training_document = False
    for split_hash in map(_compute_split_hash, source):
        split_hashes.add(split_hash)
        if split_hash < HELD_OUT_FRACTION:
            has_held_out_document = True
        else:
            has_training_document = True
        if has_held_out_document and has_training_document:
            return HELD_OUT_FRACTION
    if len(split_hashes) < 2:
        unit = f"value of `{source.group}`" if source.group else "document"
        raise InputError(f"There is only one {unit} in {source}, so nothing can be held out. Pass at least two.")
    return sorted(split_hashes)[1]


def read_first_rows(model: Model, source: Source, token_count: int) -> PackedRows:
    """Pack the first `token_count` tokens of `source`, regardless of the split."""
    return pack_rows(model, source, token_count, min(ROW_LENGTH, model.context_length), str(source))


def pack_rows(
    model: Model,
    texts: Iterable[str | Document],
    token_count: int,
    row_length: int,
    description: str,
    *,
    pad: bool = True,
) -> PackedRows:
    """Tokenize and pack up to `token_count` tokens of `texts`, rounded up to whole rows.

    `description` names the texts in error messages. An incomplete last row is filled with special tokens if `pad` is
    true, and is otherwise dropped.
    """
    require_at_least("The number of tokens", token_count, 1)
    start_token_count = len(model.tokenizer.prepend_start_token([]))
    tokens_per_row = row_length - start_token_count
    max_row_count = math.ceil(token_count / tokens_per_row)

    documents = (Document(text, None) if isinstance(text, str) else text for text in texts)
    segments = iterate_token_segments(model, documents, batch_size=16 if max_row_count < 1000 else 128)
    rows = islice(_iterate_packed_rows(model, segments, row_length, pad=pad), max_row_count)
    document_indices = []
    try:
        with tempfile.TemporaryFile() as file, progress.start_task("Reading text", max_row_count) as advance:
            for document_index, row in rows:
                file.write(np.array(row, dtype=np.int32).tobytes())
                document_indices.append(document_index)
                advance(1)
            if not document_indices:
                raise InputError(
                    f"There are under {tokens_per_row} tokens in {description}, too few for one row. Pass more text."
                )
            file.flush()
            ids = np.memmap(file, np.int32, "r", shape=(len(document_indices), row_length))
    except OSError as error:
        required_megabytes = max_row_count * row_length * np.dtype(np.int32).itemsize / 1e6
        raise InputError(
            f"Cannot write the tokens of {description} to the temporary directory{_describe_temporary_directory()}: "
            f"{error.strerror or error}. `tokens={token_count}` needs {required_megabytes:,.1f} MB. "
            "Free some space, or set TMPDIR to a directory on another disk."
        ) from error
    special_ids = torch.tensor(model.tokenizer.special_ids, dtype=torch.long)
    return PackedRows(ids, np.array(document_indices), start_token_count, special_ids)


def _describe_temporary_directory() -> str:
    # `tempfile.gettempdir` would itself raise when no candidate directory is writable.
    return f" {tempfile.tempdir}" if tempfile.tempdir else ""


def _iterate_packed_rows(
    model: Model, segments: Iterable[tuple[bool, list[int]]], row_length: int, *, pad: bool
) -> Iterator[tuple[int, list[int]]]:
    """Yield, for each row, the index of the document that it is attributed to, and its token ids."""
    start_ids = model.tokenizer.prepend_start_token([])
    tokens_per_row = row_length - len(start_ids)
    pending_ids: list[int] = []  # tokens that do not yet fill a row
    document_index = -1
    row_document_index = 0
    for is_document_start, segment_ids in segments:
        if is_document_start:
            document_index += 1
            row_document_index = document_index - 1 if pending_ids else document_index
            if pending_ids:
                pending_ids += start_ids
        pending_ids += segment_ids
        packed_length = len(pending_ids) - len(pending_ids) % tokens_per_row
        for offset in range(0, packed_length, tokens_per_row):
            yield row_document_index, start_ids + pending_ids[offset : offset + tokens_per_row]
            row_document_index = document_index
        del pending_ids[:packed_length]
    if pad and pending_ids and model.tokenizer.special_ids:
        padding_ids = [model.tokenizer.special_ids[0]] * (tokens_per_row - len(pending_ids))
        yield document_index, start_ids + pending_ids + padding_ids
