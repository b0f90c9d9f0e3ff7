"""The time to collect pooled activations for texts of mixed lengths, compared with TransformerLens and nnsight.

python benchmarks/activations.py CORPUS [--model NAME] [--texts COUNT] [--layers 5 11] [--batch-sizes 8 32]
python benchmarks/activations.py CORPUS --memory

CORPUS is JSON Lines with a column `text`, optionally compressed with gzip. Each peer sorts the texts by length,
stops after the last recorded layer, computes no logits or key-value cache, and is timed at each of `--batch-sizes`.

`--memory` instead reports the peak memory of writing every token to disk, for COUNT and for ten times COUNT texts.
"""

import argparse
import gzip
import json
import tempfile
from contextlib import suppress
from functools import partial
from itertools import islice

import torch
from harness import DEVICE, compare_contenders
from peers import Nnsight, TransformerLens
from torch.nn.utils.rnn import pad_sequence
lazy from transformers import AutoTokenizer

import microtome

ANSWER_DIMENSION_COUNT = 16  # of each vector, which keeps the answers small enough to pass between processes


class StopForward(Exception):
    """Ends a forward pass from a hook, so that even the last layer is followed by no unembedding."""


def iterate_texts(corpus, count):
    with (gzip.open if corpus.endswith(".gz") else open)(corpus, "rt") as file:
        yield from (json.loads(line)["text"] for line in islice(file, count))


def prepare_microtome(arguments):
    model = microtome.load(arguments.model, device=DEVICE, dtype="float32")
    texts = list(iterate_texts(arguments.corpus, arguments.texts))
    sites = [f"resid_post.{layer}" for layer in arguments.layers]

    def collect_texts():
        activations = microtome.collect_activations(model, texts, sites, arguments.pooling)
        return torch.stack([activations[site][:, :ANSWER_DIMENSION_COUNT] for site in sites])

    return collect_texts


def record_with_transformer_lens(peer, token_ids, layers):
    """Return `resid_post`, [row, position, d_model], for each of `layers`."""
    recordings = []

    def record_activation(values, hook):
        recordings.append(values)
        if len(recordings) == len(layers):
            raise StopForward

    hooks = [(f"blocks.{layer}.hook_out", record_activation) for layer in layers]
    with suppress(StopForward):
        peer.model.run_with_hooks(token_ids, fwd_hooks=hooks, use_cache=False)
    return recordings


def record_with_nnsight(peer, token_ids, layers):
    """Return `resid_post`, [row, position, d_model], for each of `layers`."""
    recordings = []
    with peer.model.trace(token_ids, logits_to_keep=1, use_cache=False) as tracer:
        for layer in layers:
            recordings.append(peer.get_block(layer).output)
        tracer.stop()
    return recordings


def pool_tokens(values, lengths, pooling):
    """Reduce right-padded `values`, [row, position, d_model], to [row, d_model]."""
    if pooling == "last":
        return values[torch.arange(len(values)), lengths - 1]
    positions = torch.arange(values.shape[1], device=DEVICE)
    is_content = (positions > 0) & (positions < lengths[:, None])
    return (values * is_content[..., None]).sum(1) / (lengths[:, None] - 1)


PEERS = {
    "TransformerLens": (TransformerLens, record_with_transformer_lens),
    "nnsight": (Nnsight, record_with_nnsight),
}


def prepare_peer_collection(peer_name, model_name):
    """Return a function that collects [layer, pooling, text, d_model]. If `layers` is None, it records all."""
    peer_class, record_layers = PEERS[peer_name]
    peer = peer_class(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    start_id = tokenizer.get_vocab().get("<|endoftext|>", tokenizer.bos_token_id)

    @torch.inference_mode()
    def collect_texts(texts, layers, poolings, batch_size):
        layers = layers or range(peer.layer_count)
        rows = [torch.tensor([start_id, *ids]) for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
        lengths = torch.tensor([len(row) for row in rows])
        order = lengths.argsort()
        pooled_batches = []
        for batch in order.split(batch_size):
            # Padding is on the right, so a causal model needs no attention mask.
            token_ids = pad_sequence([rows[index] for index in batch], batch_first=True).to(DEVICE)
            recordings = record_layers(peer, token_ids, layers)
            batch_lengths = lengths[batch].to(DEVICE)
            pooled = [pool_tokens(values, batch_lengths, pooling) for values in recordings for pooling in poolings]
            pooled_batches.append(torch.stack(pooled).unflatten(0, (len(layers), -1)).cpu())
        return torch.cat(pooled_batches, 2)[:, :, order.argsort()]

    return collect_texts


def prepare_peer(arguments, peer_name, batch_size):
    collect_texts = prepare_peer_collection(peer_name, arguments.model)
    texts = list(iterate_texts(arguments.corpus, arguments.texts))
    poolings = [arguments.pooling]
    return lambda: collect_texts(texts, arguments.layers, poolings, batch_size)[:, 0, :, :ANSWER_DIMENSION_COUNT]


def prepare_disk_job(arguments, text_count):
    model = microtome.load(arguments.model, device=DEVICE, dtype="float32")
    sites = [f"resid_post.{layer}" for layer in arguments.layers]

    def write_texts():
        with tempfile.TemporaryDirectory() as directory:
            texts = iterate_texts(arguments.corpus, text_count)
            activations = microtome.collect_activations(model, texts, sites, None, directory)
            return sum(tensor.nbytes for tensor in activations.tensors.values()) / 1e9

    return write_texts


def list_timed_contenders(arguments):
    contenders = {"microtome": partial(prepare_microtome, arguments)}
    for name in arguments.peers:
        for batch_size in arguments.batch_sizes:
            contenders[f"{name}, batches of {batch_size}"] = partial(prepare_peer, arguments, name, batch_size)
    return contenders


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--layers", type=int, nargs="+", default=[5])
    parser.add_argument("--pooling", choices=["last", "mean"], default="last")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    arguments.layers.sort()

    layer_list = ", ".join(map(str, arguments.layers))
    if arguments.memory:
        counts = (arguments.texts, 10 * arguments.texts)
        contenders = {f"{count:,} texts": partial(prepare_disk_job, arguments, count) for count in counts}
        title = f"Every token at layers {layer_list} of {arguments.model}, to disk"
        compare_contenders(title, contenders, answer_label="GB written")
    else:
        title = f"{arguments.texts} texts, {arguments.pooling} pooling at layers {layer_list} of {arguments.model}"
        compare_contenders(title, list_timed_contenders(arguments), tolerance=5e-3)


if __name__ == "__main__":
    main()
