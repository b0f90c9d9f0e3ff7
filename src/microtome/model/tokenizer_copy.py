"""A copy of a tokenizer that shares its vocabulary.

`deepcopy` serializes a fast tokenizer's vocabulary and parses it again, which takes as long as loading it did.
"""

from copy import deepcopy
from typing import Any

_PIPELINE_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_VOCABULARY_ATTRIBUTES = ("_vocab", "_merges")  # transformers keeps them after it has built the pipeline


def copy_tokenizer(tokenizer: Any) -> Any:
    """Return a copy of a transformers tokenizer, with its own truncation, padding and added tokens."""
    original = getattr(tokenizer, "backend_tokenizer", None)
    if original is None:
        return deepcopy(tokenizer)
    pipeline = type(original)(original.model)
    for name in _PIPELINE_STAGES:
        if (stage := getattr(original, name)) is not None:
            setattr(pipeline, name, stage)
    added_tokens = original.get_added_tokens_decoder()  # by id
    pipeline.add_tokens([added_tokens[token_id] for token_id in sorted(added_tokens)])
    pipeline.encode_special_tokens = original.encode_special_tokens
    # `deepcopy` uses a value of its memo in place of the object with that id.
    memo = {id(table): table for name in _VOCABULARY_ATTRIBUTES if (table := vars(tokenizer).get(name))}
    return deepcopy(tokenizer, memo | {id(original): pipeline})
