"""Random models of real shapes, which run as fast as trained ones and need no download.

python benchmarks/shapes.py DIRECTORY

Run as a script, it saves the models of `REAL_SIZE_SHAPES`, with tokenizers, in subdirectories of DIRECTORY.
A copy of each with perturbed weights, NAME-tuned, stands for a fine-tune.
"""

import argparse
import json
import re
import tempfile
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from string import ascii_lowercase

import torch
from harness import DEVICE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

START_TOKEN = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# The arguments of `AutoConfig.for_model`.
SHAPES = {
    "pythia-70m": {
        "model_type": "gpt_neox",
        "vocab_size": 50_304,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
    },
    "gpt2": {"model_type": "gpt2", "vocab_size": 50_257},
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "gemma-2-9b": {
        "model_type": "gemma2",
        "vocab_size": 256_000,
        "hidden_size": 3584,
        "intermediate_size": 14_336,
        "num_hidden_layers": 42,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
# An initializer range of 1 / sqrt(hidden_size) makes attention patterns and predictions non-uniform.
_NARROW_MODEL_OPTIONS = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "max_position_embeddings": 8192,
    "initializer_range": 1 / 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
# Each has one dimension of a large model: the layers and heads of Llama 3 70B, or the vocabulary of Gemma 2.
REAL_SIZE_SHAPES = {
    "deep": {
        **_NARROW_MODEL_OPTIONS,
        "model_type": "llama",
        "vocab_size": 4096,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "vocabulary": {
        **_NARROW_MODEL_OPTIONS,
        "model_type": "gemma2",
        "vocab_size": 256_000,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
    },
}
# The words of the built-in inputs are repeated this often in the training text, so that BPE merges them first.
_BUILT_IN_WORD_REPEAT_COUNT = 200
_TUNING_NOISE_SCALE = 0.003
# Deleted when the process exits.
_SCRATCH_DIRECTORY = tempfile.TemporaryDirectory()


def build_random_model(shape_name, dtype):
    config = AutoConfig.for_model(**(SHAPES | REAL_SIZE_SHAPES)[shape_name])
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def train_tokenizer(text, max_token_count=30_000):
    """Train a byte-level BPE tokenizer, in which each common word of `text` is one token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=max_token_count, special_tokens=[START_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([text], trainer)
    return _wrap_tokenizer(backend)


def build_english_tokenizer(token_count):
    """Build a tokenizer of exactly `token_count` tokens, in which each word of the built-in inputs is one token.

    It is trained on those words and on the language reference that ships with Python. Any remaining ids are
    pseudo-words, each a merge of an earlier word with one letter.
    """
    text = _build_training_text()
    state = json.loads(train_tokenizer(text, token_count).backend_tokenizer.to_str())
    token_ids, merges = state["model"]["vocab"], state["model"]["merges"]
    words = [token for token in token_ids if re.fullmatch("Ġ[a-z]{2,}", token)]
    # `words` is a queue: the loop also visits the words that it appends.
    for word in words:
        for letter in ascii_lowercase:
            if len(token_ids) < token_count and word + letter not in token_ids:
                token_ids[word + letter] = len(token_ids)
                merges.append([word, letter])
                words.append(word + letter)
    return _wrap_tokenizer(Tokenizer.from_str(json.dumps(state)), chat_template=CHAT_TEMPLATE)


def _build_training_text():
    # A peer's process imports this module too, and must not load microtome.
    from microtome.data import builtin_tasks
    from microtome.data.ordinals import BUILT_IN_LISTS
    from microtome.data.prose import read_bundled_prose

    task_text = " ".join(
        [
            builtin_tasks._IOI_NAMES,
            builtin_tasks._IOI_LOCATIONS,
            builtin_tasks._IOI_OBJECTS,
            *builtin_tasks._IOI_TEMPLATES,
            builtin_tasks._GREATER_THAN_EVENTS,
            builtin_tasks._GREATER_THAN_TEMPLATE,
        ]
    )
    list_items = [item for items in BUILT_IN_LISTS.values() for item in items]
    numbers = [f"\n{number:02}" for number in range(100)]
    words = re.findall(r"\w+", f"{read_bundled_prose()} {task_text} Mary John")
    built_in_text = " " + " ".join([*words, *list_items, *numbers])
    return built_in_text * _BUILT_IN_WORD_REPEAT_COUNT + read_bundled_prose() + " ".join(topics.values())


def _wrap_tokenizer(backend, **options):
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=START_TOKEN, bos_token=START_TOKEN, **options)


@cache
def resolve_model_name(name, tokenizer_text):
    """Return a name that any library can load. A name such as `random-gpt2` is built and saved to a directory."""
    if not name.startswith("random-"):
        return name
    directory = f"{_SCRATCH_DIRECTORY.name}/{name}"
    build_random_model(name.removeprefix("random-"), "bfloat16").save_pretrained(directory)
    train_tokenizer(tokenizer_text).save_pretrained(directory)
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    output_directory = parser.parse_args().directory
    for shape_name, shape in REAL_SIZE_SHAPES.items():
        model = build_random_model(shape_name, "bfloat16")
        tokenizer = build_english_tokenizer(shape["vocab_size"])
        for directory_name in (shape_name, f"{shape_name}-tuned"):
            model.save_pretrained(output_directory / directory_name)
            tokenizer.save_pretrained(output_directory / directory_name)
            for weight in model.parameters():
                weight.data += _TUNING_NOISE_SCALE * torch.randn_like(weight)


if __name__ == "__main__":
    main()
