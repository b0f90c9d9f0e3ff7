"""Conversion between text and token ids, with the same conventions for every tokenizer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, dropwhile
from reprlib import repr as abbreviate
from typing import Any

from microtome.core.errors import InputError
from microtome.model.chat_format import ChatDelimiters, Conversation, find_chat_delimiters, render_conversation
from microtome.model.tokenizer_copy import copy_tokenizer

# What a tokenizer decodes an incomplete UTF-8 sequence to.
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# A character has at most 4 bytes, but each token that spans two characters extends a group.
_MAX_TOKEN_GROUP_SIZE = 32
_DOCUMENT_SEPARATOR = "<|endoftext|>"
# Python decodes bytes that are not valid UTF-8 to lone surrogates.
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
# Byte-level vocabularies write a space as "Ġ", and SentencePiece vocabularies as "▁".
_WORD_PATTERN = re.compile("[Ġ▁ ][a-z]{3,}")
# A byte-level vocabulary writes a printable Latin-1 byte as itself, and the other bytes as characters from U+0100 on.
_PRINTABLE_BYTES = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)))
}


class TokenizerAdapter:
    """A Hugging Face tokenizer behind the conventions that analyses rely on.

    A text prompt gets exactly one start token, and a word is encoded and decoded as it is in the middle of a sentence.

    Parameters
    ----------
    tokenizer
        A transformers tokenizer.
    start_token
        Whether to prepend a start token to text prompts.

    Attributes
    ----------
    backend
        The transformers tokenizer.
    start_id
        The id of the start token, or None if prompts get none.
    unknown_id
        The id of the unknown token, or None if the vocabulary has none.
    """

    def __init__(self, tokenizer: Any, *, start_token: bool) -> None:
        self.backend = tokenizer
        # A tokenizer stores each call's truncation and padding as mutable state. Every call to this copy passes the
        # same settings, so it never changes after the first, and threads can share it.
        self._private_tokenizer = copy_tokenizer(tokenizer)
        self.unknown_id: int | None = tokenizer.unk_token_id
        # Keyed by template, because the caller can replace the template.
        self._chat_delimiters: dict[str, list[ChatDelimiters]] = {}
        # Some tokenizers add or strip a space at the start of the text. Prepending an anchor word prevents that.
        self._anchor_word = self._find_anchor_word()
        self._anchor_ids = self.encode(self._anchor_word)
        self._decoded_anchor = self._decode_without_anchor(self._anchor_ids)
        self.start_id = self._find_start_id() if start_token else None

    def _find_anchor_word(self) -> str:
        """Find a short text that encodes to non-special tokens. A DNA vocabulary, for example, has no "a"."""
        special_ids = set(self.backend.all_special_ids)
        token_texts = (self._decode_without_anchor([token_id]) for token_id in range(len(self.backend)))
        for word in chain(["a"], token_texts):
            with suppress(InputError):
                token_ids = self.encode(word)
                if token_ids and special_ids.isdisjoint(token_ids):
                    return word
        raise InputError("`tokenizer` encodes no text to non-special tokens. Pass the model's own tokenizer.")

    def _find_start_id(self) -> int | None:
        """Find the token that starts a document: the one that the tokenizer prepends, or else a document separator."""
        ids_with_special_tokens = self._private_tokenizer.encode(self._anchor_word)
        if ids_with_special_tokens[:1] != self._anchor_ids[:1]:
            return ids_with_special_tokens[0]
        # <|endoftext|> precedes `bos_token` because chat models often set `bos_token` to a chat marker.
        separator_id = self._private_tokenizer.convert_tokens_to_ids(_DOCUMENT_SEPARATOR)
        # A missing token converts to the unknown one.
        if separator_id is not None and self.backend.convert_ids_to_tokens(separator_id) == _DOCUMENT_SEPARATOR:
            return separator_id
        candidate_ids = (self.backend.bos_token_id, self.backend.eos_token_id)
        return next((token_id for token_id in candidate_ids if token_id is not None), None)

    @cached_property
    def special_ids(self) -> list[int]:
        """The ids of the special tokens, including the start token, in ascending order."""
        return sorted({*self.backend.all_special_ids, *self.prepend_start_token([])})

    @cached_property
    def word_ids(self) -> list[int]:
        """The ids of the tokens that are a space and three or more lowercase ASCII letters, in ascending order."""
        vocabulary = self._private_tokenizer.get_vocab()
        return sorted(token_id for token, token_id in vocabulary.items() if _WORD_PATTERN.fullmatch(token))

    def encode(self, text: str) -> list[int]:
        """Encode `text` without adding special tokens."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode each of `texts` without adding special tokens or padding."""
        if any(not text.isascii() and _SURROGATE_PATTERN.search(text) for text in texts):
            raise InputError("The text contains bytes that are not valid UTF-8. Convert it to UTF-8.")
        try:
            encoding = self._private_tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
        except Exception as error:  # `tokenizers` raises the base class when a vocabulary has no unknown token
            raise InputError(
                f"The tokenizer cannot encode {abbreviate(texts)}: {error}. Pass text in the model's vocabulary."
            ) from error
        return encoding["input_ids"]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt. A chat prompt gets exactly the template's tokens, and other text gets one start token."""
        return self.encode_prompt_batch([text])[0]

    def encode_prompt_batch(self, texts: list[str]) -> list[list[int]]:
        """Return `encode_prompt` of each of `texts`, which are tokenized in one call."""
        rows = self.encode_batch(texts) if texts else []
        return [self._normalize_start_token(text, row) for text, row in zip(texts, rows, strict=True)]

    def _normalize_start_token(self, text: str, token_ids: list[int]) -> list[int]:
        content_ids = list(dropwhile(lambda token_id: token_id == self.start_id, token_ids))
        if not content_ids:
            raise InputError("The prompt is empty. Pass at least one word.")
        has_start_token = len(content_ids) < len(token_ids)
        if not has_start_token and self.is_chat_prompt(text):
            return content_ids
        return self.prepend_start_token(content_ids)

    def is_chat_prompt(self, text: str) -> bool:
        """Return whether the chat template rendered `text`."""
        return any(delimiters.are_present_in(text) for delimiters in self._get_chat_delimiters())

    def _get_chat_delimiters(self) -> list[ChatDelimiters]:
        template = str(self.backend.chat_template)
        if template not in self._chat_delimiters:
            self._chat_delimiters[template] = find_chat_delimiters(self.backend)
        return self._chat_delimiters[template]

    def prepend_start_token(self, token_ids: Sequence[int]) -> list[int]:
        """Return `token_ids` after the start token, if prompts get one."""
        return [*token_ids] if self.start_id is None else [self.start_id, *token_ids]

    def chat(self, conversation: str | Conversation, /, **options: Any) -> str:
        """Render a user message, or a list of messages, as the prompt for the assistant: see `Model.chat`."""
        text = render_conversation(self.backend, conversation, **options)
        if options and not self.is_chat_prompt(text):
            # An option changed how the text starts. `encode_prompt` must still recognize it, and add no start token.
            known_delimiters = self._get_chat_delimiters()
            known_delimiters += set(find_chat_delimiters(self.backend, **options)).difference(known_delimiters)
        return text

    def encode_continuation(self, prompt: str, answer: str) -> list[int]:
        """Return the token ids that `answer`, exactly as spelled, has after `prompt`."""
        return self.encode_continuations(prompt, [answer])[0]

    def encode_continuations(self, prompt: str, answers: Sequence[str]) -> list[list[int]]:
        """Return `encode_continuation` of each of `answers`, which are tokenized in one batch."""
        if not all(answers):
            raise InputError("The answer is empty. Pass at least one character as `answer`.")
        ids_by_answer: dict[str, list[int]] = {}
        # If the prompt and an answer merge into one token, encode the answer after a line break, which rarely merges.
        for context in (prompt, "\n"):
            remaining_answers = [answer for answer in answers if answer not in ids_by_answer]
            if not remaining_answers:
                break
            with suppress(InputError):  # a small vocabulary can lack the line break, or the concatenation
                joined_texts = [context + answer for answer in remaining_answers]
                context_ids, *joined_rows = self.encode_batch([context, *joined_texts])
                answer_start = len(context_ids)
                for answer, joined_ids in zip(remaining_answers, joined_rows, strict=True):
                    if joined_ids[:answer_start] == context_ids and len(joined_ids) > answer_start:
                        ids_by_answer[answer] = joined_ids[answer_start:]
        return [ids_by_answer.get(answer) or self.encode(answer) for answer in answers]

    def encode_word(self, word: str) -> list[int]:
        """Return the token ids that `word` has in the middle of a sentence, after a space."""
        return self.encode_continuation(self._anchor_word, " " + word.strip())

    def get_character_spans(self, prompt: str) -> list[tuple[int, int]]:
        """Return the (start, stop) character offsets of each token of `encode_prompt(prompt)`."""
        if not self.backend.is_fast:
            raise InputError(
                "This tokenizer returns no character offsets, so a column cannot name a position. Pass integers as "
                "`positions`."
            )
        encoding = self._private_tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # The empty span is that of the start token, and is dropped if `encode_prompt` adds none.
        spans = [(0, 0), *encoding["offset_mapping"]]
        token_count = len(self.encode_prompt(prompt))
        return spans[-token_count:]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids` as in the middle of a text, so that a leading space is preserved."""
        anchored_text = self._decode_without_anchor([*self._anchor_ids, *token_ids])
        return anchored_text[len(self._decoded_anchor) :]

    def _decode_without_anchor(self, token_ids: Sequence[int]) -> str:
        return self._private_tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def format_token(self, token_id: int) -> str:
        """Return a label for one token: its text or, if it is not whole characters, its bytes, as in `<E6 9D>`."""
        text = self.decode([token_id])
        if text and REPLACEMENT_CHARACTER not in text:
            return text
        entry = self._private_tokenizer.convert_ids_to_tokens(token_id) or str(token_id)
        # SentencePiece's entries for bytes, such as "<0xE6>", are ASCII and already readable.
        if text and not entry.isascii() and set(entry) <= _BYTES_BY_CHARACTER.keys():
            entry = bytes(_BYTES_BY_CHARACTER[character] for character in entry).hex(" ").upper()
        return f"<{entry}>"

    def format_tokens(self, token_ids: Sequence[int]) -> list[str]:
        """Return a label for each token. Tokens that share a character each show all of it, with `(1/2)`, `(2/2)`."""
        labels: list[str] = []
        for text, span in self.group_tokens(token_ids):
            if len(span) == 1:
                labels.append(self.format_token(token_ids[span.start]))
            else:
                labels += [f"{text}({number}/{len(span)})" for number in range(1, len(span) + 1)]
        return labels

    def group_tokens(self, token_ids: Sequence[int]) -> list[tuple[str, range]]:
        """Divide `token_ids` into the shortest groups of whole characters. Return each group's text and positions.

        A token that belongs to no such group is returned alone, with `REPLACEMENT_CHARACTER` in its text.
        """
        groups = []
        start = 0
        while start < len(token_ids):
            text, group_size = self._decode_first_group(token_ids[start : start + _MAX_TOKEN_GROUP_SIZE])
            groups.append((text, range(start, start + group_size)))
            start += group_size
        return groups

    def _decode_first_group(self, token_ids: Sequence[int]) -> tuple[str, int]:
        for group_size in range(1, len(token_ids) + 1):
            text = self.decode(token_ids[:group_size])
            if REPLACEMENT_CHARACTER not in text:
                return text, group_size
        return self.decode(token_ids[:1]), 1
