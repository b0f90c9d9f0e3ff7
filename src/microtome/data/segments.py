"""Tokenizing documents of any length in bounded memory, with the tokens that each would have as a whole.

A tokenizer needs about 200 bytes per character, so a long text is split into segments. Each split is at a token
boundary, and each segment is encoded after some of the preceding text, so that no tokenizer treats it as the start of a
document.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice
from typing import NamedTuple

from jinja2 import TemplateError

from microtome.core.errors import InputError
from microtome.data.documents import Document
lazy from microtome.model import Model

# In characters. Both are multiples of every k up to 6, so that a k-mer tokenizer stays in phase.
_SEGMENT_LENGTH = 14_400
_CONTEXT_LENGTH = 360
_MAX_BOUNDARY_ATTEMPTS = 16


class _Segment(NamedTuple):
    is_document_start: bool
    text: str
    context_token_count: int = 0  # leading tokens that belong to the previous segment
    token_ids: list[int] | None = None  # of a document that is already tokenized


def iterate_token_segments(
    model: Model, documents: Iterable[Document], batch_size: int
) -> Iterator[tuple[bool, list[int]]]:
    """Yield, lazily, whether each segment starts a document, and its token ids. No start token is included."""
    for document_batch in batched(documents, batch_size, strict=False):
        segments = chain.from_iterable(_split_document(model, document) for document in document_batch)
        for segment_batch in batched(segments, batch_size, strict=False):
            encodings = model.tokenizer.encode_batch([segment.text for segment in segment_batch])
            for segment, token_ids in zip(segment_batch, encodings, strict=True):
                yield segment.is_document_start, segment.token_ids or token_ids[segment.context_token_count :]


def _split_document(model: Model, document: Document) -> Iterator[_Segment]:
    if document.token_ids is not None:
        yield _Segment(True, "", token_ids=_validate_token_ids(model, document.token_ids, document.location))
        return
    text = _render_document(model, document)
    start = 0
    context_token_count = 0
    for end, next_context_token_count in _find_segment_ends(model, text):
        context_start = max(0, start - _CONTEXT_LENGTH)
        yield _Segment(start == 0, text[context_start:end], context_token_count)
        start = end
        context_token_count = next_context_token_count


def _find_segment_ends(model: Model, text: str) -> Iterator[tuple[int, int]]:
    """Yield each segment's end offset, and the token count of the context before that offset."""
    for target in range(_SEGMENT_LENGTH, len(text) - _SEGMENT_LENGTH // 2, _SEGMENT_LENGTH):
        for offset in _iterate_boundary_candidates(text, target):
            context = text[offset - _CONTEXT_LENGTH : offset]
            following_text = text[offset : offset + _CONTEXT_LENGTH]
            context_ids, extended_ids = model.tokenizer.encode_batch([context, context + following_text])
            if extended_ids[: len(context_ids)] == context_ids:
                yield offset, len(context_ids)
                break
    yield len(text), 0


def _iterate_boundary_candidates(text: str, target: int) -> Iterator[int]:
    """Yield word ends after `target`, where tokenizers split text, and then arbitrary offsets, for text with none."""
    word_ends = re.compile(r"\w(?=\W)").finditer(text, target, target + _SEGMENT_LENGTH // 4)
    yield from (match.end() for match in islice(word_ends, _MAX_BOUNDARY_ATTEMPTS))
    yield from range(target, target + _MAX_BOUNDARY_ATTEMPTS)


def _render_document(model: Model, document: Document) -> str:
    """Apply the chat template to a conversation. A model that has none reads the messages' contents."""
    tokenizer = model.tokenizer.backend
    if document.messages is None or not tokenizer.chat_template:
        return document.text
    try:
        text = tokenizer.apply_chat_template(document.messages, tokenize=False)
    except TemplateError as error:
        raise InputError(f"{document.location}: the chat template rejects `messages`: {error}") from error
    # Packing adds the start token, which many templates also write.
    return text.removeprefix(model.tokenizer.decode(model.tokenizer.prepend_start_token([])))


def _validate_token_ids(model: Model, token_ids: list[int], location: str) -> list[int]:
    """Return `token_ids` without a leading start token."""
    vocabulary_size = len(model.tokenizer.backend)
    if max(token_ids) >= vocabulary_size:
        raise InputError(
            f"{location} has the token id {max(token_ids)}, and the model's vocabulary has {vocabulary_size:,} tokens. "
            "Tokenize the text with this model's tokenizer, or pass a column of text."
        )
    return token_ids[1:] if token_ids[:1] == model.tokenizer.prepend_start_token([]) else token_ids
