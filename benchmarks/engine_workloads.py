"""The workloads of functions.py that run a model, each beside transformers with plain hooks.

The peer runs in inference mode, sorts texts by length, and computes no logits or cache that it does not need.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from command_runner import read_words
from harness import DEVICE
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, BloomConfig

import microtome
from microtome import Edit

GPT2 = "distilgpt2"
SMOLLM = "SmolLM2-135M"
BLOOM = "random BLOOM (hooked)"
HUB_NAMES = {GPT2: "distilbert/distilgpt2", SMOLLM: "HuggingFaceTB/SmolLM2-135M-Instruct"}
OUTPUT_PROJECTION_PATHS = {GPT2: "h.{}.attn.c_proj", BLOOM: "h.{}.self_attention.dense"}
PEER_BATCH_SIZE = 16
ANSWER_ID = 262
NEW_TOKEN_COUNT = 16


@dataclass(frozen=True)
class Workload:
    """One row of the table. `prepare_jobs` maps a size to a job, or with a peer to (job, peer's job)."""

    name: str
    unit: str
    sizes: tuple[int, int]
    prepare_jobs: Callable
    peer_name: str | None = None


@cache
def load_models(name):
    """Return microtome's model and the peer's, which share their weights, and the tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES.get(name, HUB_NAMES[GPT2]))
    if name == BLOOM:
        torch.manual_seed(0)
        config = BloomConfig(vocab_size=len(tokenizer), hidden_size=512, n_layer=6, n_head=8, initializer_range=0.05)
        hf_model = AutoModelForCausalLM.from_config(config)
    else:
        hf_model = AutoModelForCausalLM.from_pretrained(HUB_NAMES[name], dtype=torch.float32)
    hf_model.eval().requires_grad_(False).to(DEVICE)
    return microtome.load(hf_model, tokenizer), hf_model, tokenizer


def sample_texts(text_count, min_word_count=4, max_word_count=24):
    """Return passages of mixed lengths."""
    generator = random.Random(0)
    words = read_words(2000).split()
    starts = [generator.randrange(len(words) - max_word_count) for _ in range(text_count)]
    return [" ".join(words[start : start + generator.randint(min_word_count, max_word_count)]) for start in starts]


def sample_token_ids(model, row_count, token_count):
    """Return [row, position]: consecutive pieces of the bundled prose."""
    token_ids = model.tokenizer.encode(read_words(row_count * token_count))
    return torch.tensor(token_ids[: row_count * token_count], device=DEVICE).view(row_count, token_count)


def prepare_tokenization(name, text_count):
    model, _, tokenizer = load_models(name)
    texts = sample_texts(text_count)

    def tokenize_with_peer():
        tokenizer.pad_token_id = 0
        return tokenizer([tokenizer.bos_token + text for text in texts], padding=True, return_tensors="pt").input_ids

    return lambda: model.tokenize(texts).ids, tokenize_with_peer


def prepare_run(name, token_count):
    model, hf_model, _ = load_models(name)
    token_ids = sample_token_ids(model, 1, token_count)

    @torch.inference_mode()
    def run_peer():
        return hf_model(token_ids, use_cache=False, logits_to_keep=1).logits[:, -1]

    return lambda: model.run(token_ids).next_logits, run_peer


def prepare_recording(name, token_count):
    model, hf_model, _ = load_models(name)
    token_ids = sample_token_ids(model, 1, token_count)

    @torch.inference_mode()
    def record_with_peer():
        return torch.stack(
            hf_model.base_model(token_ids, use_cache=False, output_hidden_states=True).hidden_states[:-1]
        )

    return lambda: model.run(token_ids, "resid_pre")["resid_pre"], record_with_peer


def prepare_batched_run(name, text_count, *, collects):
    model, hf_model, _ = load_models(name)
    rows = model.tokenizer.encode_prompt_batch(sample_texts(text_count))
    site = f"resid_post.{model.n_layers - 1}"

    def run_rows():
        if collects:
            return model.final_norm(microtome.collect_activations(model, rows, site)[site].to(DEVICE))
        trace = model.run(rows)
        return trace.final[trace.tokens.last]

    @torch.inference_mode()
    def run_peer():
        lengths = torch.tensor([len(row) for row in rows])
        order = lengths.argsort()
        outputs = []
        for batch in order.split(PEER_BATCH_SIZE):
            token_ids = pad_sequence([torch.tensor(rows[index]) for index in batch], batch_first=True)
            hidden = hf_model.base_model(token_ids.to(DEVICE), use_cache=False).last_hidden_state
            outputs.append(hidden[torch.arange(len(batch)), lengths[batch] - 1])
        return torch.cat(outputs)[order.argsort()]

    return run_rows, run_peer


def prepare_generation(name, rows, max_tokens, temperature=0.0):
    model, hf_model, _ = load_models(name)
    # Sampled tokens depend on the random number generator, so only greedy ones are compared.
    compared_count = 0 if temperature else max_tokens
    options = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}

    def generate_replies():
        replies = model.generate_trace(rows, max_tokens=max_tokens, temperature=temperature).token_ids
        return [reply[:compared_count] for reply in replies]

    @torch.inference_mode()
    def generate_with_peer():
        prompts = [torch.tensor(row, device=DEVICE) for row in rows]
        token_ids = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        end_id = hf_model.generation_config.eos_token_id
        output = hf_model.generate(
            token_ids, attention_mask=mask, max_new_tokens=max_tokens, pad_token_id=end_id, **options
        )
        replies = output[:, token_ids.shape[1] :][:, :compared_count].tolist()
        return [reply[: reply.index(end_id)] if end_id in reply else reply for reply in replies]

    return generate_replies, generate_with_peer


def prepare_single_generation(name, max_tokens):
    model, _, _ = load_models(name)
    return prepare_generation(name, sample_token_ids(model, 1, 12).tolist(), max_tokens)


def prepare_batched_generation(name, text_count):
    model, _, _ = load_models(name)
    return prepare_generation(name, model.tokenizer.encode_prompt_batch(sample_texts(text_count)), NEW_TOKEN_COUNT)


def prepare_sampling(name, sample_count):
    model, _, _ = load_models(name)
    return prepare_generation(name, sample_token_ids(model, 1, 48).tolist() * sample_count, NEW_TOKEN_COUNT, 0.7)


def prepare_gradients(name, token_count):
    model, hf_model, _ = load_models(name)
    token_ids = sample_token_ids(model, 1, token_count)

    def compute_gradients():
        return model.gradients(token_ids, "resid_pre.1", lambda logits: logits[:, ANSWER_ID])["resid_pre.1"]

    def compute_peer_gradients():
        inputs = []
        with hf_model.base_model.h[1].register_forward_pre_hook(
            lambda _, arguments: inputs.append(arguments[0].requires_grad_())
        ):
            logits = hf_model(token_ids, use_cache=False, logits_to_keep=1).logits
        return torch.autograd.grad(logits[0, -1, ANSWER_ID], inputs)[0]

    return compute_gradients, compute_peer_gradients


def prepare_sweep(name, token_count):
    """Zero each head at the last two positions. The peer runs a layer's heads as one batch."""
    model, hf_model, _ = load_models(name)
    token_ids = sample_token_ids(model, 1, token_count)
    heads = range(model.n_heads)
    edits = [
        Edit.zero(f"z.{layer}", heads=head, positions=[-2, -1]) for layer in range(model.n_layers) for head in heads
    ]

    def zero_heads(_module, arguments):
        arguments[0].unflatten(2, (len(heads), -1))[heads, -2:, heads] = 0

    @torch.inference_mode()
    def sweep_with_peer():
        values = []
        for layer in range(model.n_layers):
            projection = hf_model.base_model.get_submodule(OUTPUT_PROJECTION_PATHS[name].format(layer))
            with projection.register_forward_pre_hook(zero_heads):
                output = hf_model(token_ids.expand(len(heads), -1), use_cache=False, logits_to_keep=1)
            values.append(output.logits[:, :, ANSWER_ID])
        return torch.cat(values)

    return lambda: microtome.sweep(model, token_ids, edits, lambda logits: logits[:, ANSWER_ID]).values, sweep_with_peer


def iterate_engine_workloads():
    both_backends = (GPT2, BLOOM)
    table = [
        ("`tokenize`", [GPT2], "texts", (1, 10_000), prepare_tokenization),
        ("`run`", [GPT2, SMOLLM, BLOOM], "tokens", (8, 512), prepare_run),
        ("`run`, recording", [GPT2], "tokens", (8, 512), prepare_recording),
        ("`run`, mixed lengths", both_backends, "texts", (4, 64), partial(prepare_batched_run, collects=False)),
        ("`collect_activations`", both_backends, "texts", (1, 64), partial(prepare_batched_run, collects=True)),
        ("`generate`", [GPT2, SMOLLM, BLOOM], "new tokens", (4, 48), prepare_single_generation),
        ("`generate`, mixed lengths", both_backends, "prompts", (4, 32), prepare_batched_generation),
        ("`generate`, samples", both_backends, "samples", (4, 32), prepare_sampling),
        ("`gradients`", both_backends, "tokens", (8, 256), prepare_gradients),
        ("`sweep`", both_backends, "tokens", (4, 32), prepare_sweep),
    ]
    for title, model_names, unit, sizes, prepare_jobs in table:
        for name in model_names:
            yield Workload(f"{title}: {name}", unit, sizes, partial(prepare_jobs, name), "transformers")
