"""Start tokens, word encoding and token labels."""

import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import microtome
from microtome.model import TokenizerAdapter
from microtome.model.tokenizer_copy import copy_tokenizer


def build_sentencepiece_tokenizer():
    """Build a tokenizer that prepends a start token, and a space before the first word."""
    pieces = ["<s>", "<unk>", "▁", "▁a", "▁Paris", "Paris", "▁is", "\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{{ messages[0].content }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


def test_copy_is_equal_and_independent():
    tokenizer = build_sentencepiece_tokenizer()
    tokenizer.add_tokens(["Lyon", transformers.AddedToken("<end>", lstrip=True, special=True)])
    copied = copy_tokenizer(tokenizer)
    serialized = tokenizer.backend_tokenizer.to_str()
    assert copied.backend_tokenizer.to_str() == serialized
    tokenizer.add_tokens(["Nice"])
    tokenizer("a Paris is", truncation=True, max_length=2)
    assert copied.backend_tokenizer.to_str() == serialized


@pytest.mark.parametrize("build_tokenizer", [tiny.get_tokenizer, build_sentencepiece_tokenizer])
def test_prompt_has_exactly_one_start_token(build_tokenizer):
    tokenizer = TokenizerAdapter(build_tokenizer(), start_token=True)
    start_token = tokenizer.backend.decode([0])
    for prompt in ("a", start_token + "a"):
        token_ids = tokenizer.encode_prompt(prompt)
        assert token_ids[0] == 0
        assert token_ids.count(0) == 1


def test_start_token_can_be_disabled():
    model = microtome.load(tiny.get_reference_model("gpt2"), tiny.get_tokenizer(), start_token=False)
    tokens = model.tokenize("The")
    assert tokens.first_content_position == 1
    assert 0 not in tokens.get_row(0)


def test_implicit_leading_space_does_not_change_word_encoding():
    tokenizer = TokenizerAdapter(build_sentencepiece_tokenizer(), start_token=True)
    assert tokenizer.encode_word("Paris") == tokenizer.encode_continuation("a is", " Paris") == [4]
    assert tokenizer.format_token(4) == " Paris"


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\N{REPLACEMENT CHARACTER}"), min_size=1))
def test_token_labels_contain_every_character(prompt):
    tokenizer = tiny.get_model("gpt2").tokenizer
    token_ids = tokenizer.encode(prompt)
    labels = tokenizer.format_tokens(token_ids)
    assert len(labels) == len(token_ids)
    assert set(prompt) <= set("".join(labels))
