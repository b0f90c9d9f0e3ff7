"""Ablation, patching and attribution, compared with TransformerLens and nnsight.

python benchmarks/sweeps.py [PAIRS.jsonl] [--model NAME] [--workloads ablate head ...] [--layers 0 6 ...]

All prompts must have the same token count, and every answer must be one token. A NAME such as random-gpt2 needs no
download. In a sweep, the peer is nnsight with `.skip()` on the layers below each edit, at every batch size in --cells.
TransformerLens's `start_at_layer` still computes those layers, so it competes only in attribution. The ratio is over
the fastest.
"""

import argparse
import json
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched, product
from pathlib import Path

import torch
from harness import DEVICE, ON_CPU, compare_contenders, disable_onednn
from peers import Nnsight, TransformerLens, record_site
from shapes import resolve_model_name
from torch import Tensor
from transformers import AutoTokenizer

import microtome

WORKLOADS = ("ablate", "head", "head-position", "resid", "attribution")
# The workloads that --layers can restrict.
HEAD_WORKLOADS = ("ablate", "head")
# The peers prepend the first of these that the vocabulary contains.
START_TOKENS = ("<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class Task:
    """The inputs that all contenders share."""

    model_name: str
    pairs: list[dict[str, str]]
    layers: list[int] | None  # None selects all.
    clean_ids: Tensor  # [pair, position]
    corrupt_ids: Tensor  # [pair, position]
    target_ids: Tensor  # [pair, 2]: the answer, then the wrong answer.

    @property
    def changed_positions(self):
        """The positions from the first difference on.

        A peer needs many minutes to patch every head at every position, so that workload uses only these. This favors
        the peers, because microtome skips the earlier positions anyway.
        """
        is_changed = (self.clean_ids != self.corrupt_ids).any(0).tolist()
        return list(range(is_changed.index(True), len(is_changed)))

    def compute_logit_difference(self, logits):
        """Map logits [copy * pair, 1, vocabulary] to the mean logit difference of each copy of the pairs."""
        last_logits = logits[:, -1].unflatten(0, (-1, len(self.pairs)))
        answer_logits, wrong_logits = last_logits.take_along_dim(self.target_ids[None], 2).unbind(2)
        return (answer_logits - wrong_logits).mean(1)


def load_task(arguments):
    lines = arguments.pairs.read_text().splitlines()
    pairs = [json.loads(line) for line in lines[: arguments.pair_count]]
    all_text = " ".join(text for pair in pairs for text in pair.values())
    model_name = resolve_model_name(arguments.model, all_text)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    vocabulary = tokenizer.get_vocab()
    start_id = next(vocabulary[token] for token in START_TOKENS if token in vocabulary)

    def encode_column(column, *prefix_ids):
        rows = [[*prefix_ids, *tokenizer.encode(pair[column], add_special_tokens=False)] for pair in pairs]
        return torch.tensor(rows, device=DEVICE)

    return Task(
        model_name,
        pairs,
        layers=sorted(set(arguments.layers)) if arguments.layers else None,
        clean_ids=encode_column("clean", start_id),
        corrupt_ids=encode_column("corrupt", start_id),
        target_ids=torch.cat([encode_column("answer"), encode_column("wrong")], 1),
    )


@cache
def load_model(model_name):
    return microtome.load(model_name, dtype="float32")


def prepare_microtome(task, workload):
    model = load_model(task.model_name)
    # `patch` always covers every layer.
    if workload == "ablate" or task.layers:
        return partial(sweep_heads, model, task, workload)
    options = {
        "by": "head" if workload == "attribution" else workload,
        "method": "attribution" if workload == "attribution" else "exact",
        "positions": task.changed_positions if workload == "head-position" else None,
    }
    return lambda: microtome.patch(model, task.pairs, check=False, **options).effect


def sweep_heads(model, task, workload):
    """Mean-ablate or patch each head with `microtome.sweep`, and return the effects [layer, head]."""
    layers = task.layers or range(model.n_layers)
    tokens = model.tokenize([pair["clean"] for pair in task.pairs])
    replacements = model.run(tokens, "z")["z"]  # [layer, pair, position, head, d_head]
    if workload == "ablate":
        replacements = replacements[:, :, 1:].mean((1, 2))
        create_edit = microtome.Edit.set
    else:
        tokens = model.tokenize([pair["corrupt"] for pair in task.pairs])
        # As in `patch`: before the first difference, the clean and corrupt activations are equal.
        create_edit = partial(microtome.Edit.patch, positions=task.changed_positions)
    edits = [
        create_edit(f"z.{layer}", replacements[layer], heads=head)
        for layer, head in product(layers, range(model.n_heads))
    ]
    target_ids = task.target_ids.cpu()

    def compute_logit_difference(final, rows, _positions):
        answer_logits, wrong_logits = model.unembed_tokens(final, target_ids[rows]).unbind(1)
        return answer_logits - wrong_logits

    readout = microtome.Readout(tokens.last, compute_logit_difference)
    effects = microtome.sweep(model, tokens, edits, readout).effects  # [edit, pair]
    return effects.mean(1).view(len(layers), -1)


def list_peers(task, workload, batch_sizes):
    """Return the peers' setup functions by name."""

    def prepare_attribution(peer_class):
        return partial(attribute_with_peer, peer_class(task.model_name), task)

    def prepare_sweep(batch_size):
        return partial(sweep_with_nnsight, Nnsight(task.model_name), task, workload, batch_size)

    if workload == "attribution":
        return {peer.__name__: partial(prepare_attribution, peer) for peer in (TransformerLens, Nnsight)}
    return {f"nnsight, {batch_size} cells": partial(prepare_sweep, batch_size) for batch_size in batch_sizes}


def list_layer_cells(peer, task, workload):
    """Return, for each cell of a layer, its index into an activation's position and head dimensions."""
    heads = range(peer.head_count)
    if workload == "resid":
        return [(position,) for position in range(task.clean_ids.shape[1])]
    if workload == "head-position":
        return [(position, head) for head, position in product(heads, task.changed_positions)]
    # Ablation leaves the start token unchanged.
    positions = slice(1 if workload == "ablate" else 0, None)
    return [(positions, head) for head in heads]


@torch.no_grad()
def sweep_with_nnsight(peer, task, workload, batch_size):
    """Edit `batch_size` cells in each forward pass, each in a separate copy of the pairs."""
    site = "resid" if workload == "resid" else "z"
    base_ids = task.clean_ids if workload == "ablate" else task.corrupt_ids
    _, replacements = record_site(peer, task.clean_ids, site)
    if workload == "ablate":
        replacements = [z[:, 1:].mean((0, 1)).expand_as(z) for z in replacements]
    base_logits, layer_inputs = record_site(peer, base_ids, "resid")

    def replace_cells(layer, batch, activation):
        activation = activation.clone()
        for copy, (cell_layer, cell) in zip(activation.split(len(base_ids)), batch, strict=True):
            if cell_layer == layer:
                copy[:, *cell] = replacements[layer][:, *cell]
        return activation

    layers = task.layers or range(peer.layer_count)
    grid = product(layers, list_layer_cells(peer, task, workload))
    logit_differences = []
    for batch in batched(grid, batch_size, strict=False):
        token_ids = base_ids.repeat(len(batch), 1)
        edits = {(site, layer): partial(replace_cells, layer, batch) for layer, _ in batch}
        first_layer = min(layer for layer, _ in batch)
        first_layer_input = layer_inputs[first_layer].repeat(len(batch), 1, 1)
        logits = peer.compute_logits(token_ids, edits, first_layer, first_layer_input)
        logit_differences.append(task.compute_logit_difference(logits))
    effects = torch.cat(logit_differences) - task.compute_logit_difference(base_logits)
    if workload == "head-position":
        return effects.view(len(layers), peer.head_count, -1)
    return effects.view(len(layers), -1)


def attribute_with_peer(peer, task):
    """Return the first-order estimate of patching each head, [layer, head]."""
    with torch.no_grad():
        _, clean_z = record_site(peer, task.clean_ids, "z")
    logits, corrupt_z = record_site(peer, task.corrupt_ids, "z", requires_grad=True)
    gradients = torch.autograd.grad(task.compute_logit_difference(logits), corrupt_z)
    differences = torch.stack(clean_z) - torch.stack(corrupt_z)  # [layer, pair, position, head, d_head]
    return (differences * torch.stack(gradients)).sum((1, 2, 4)).detach()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, nargs="?", default=Path(__file__).with_name("pairs.jsonl"))
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument(
        "--cells", type=int, nargs="+", default=[4, 12] if ON_CPU else [144], help="a peer's batch sizes"
    )
    parser.add_argument("--layers", type=int, nargs="+", help="sweep only these layers")
    parser.add_argument("--pair-count", type=int, help="use only this many pairs")
    parser.add_argument("--plain-kernel", action="store_true", help="also run microtome without oneDNN")
    arguments = parser.parse_args()
    if arguments.layers and not set(arguments.workloads) <= set(HEAD_WORKLOADS):
        parser.error(f"--layers requires --workloads from {', '.join(HEAD_WORKLOADS)}.")
    return arguments


def main():
    arguments = parse_arguments()
    task = load_task(arguments)
    for workload in arguments.workloads:
        contenders = {"microtome": partial(prepare_microtome, task, workload)}
        if arguments.plain_kernel:
            contenders["microtome, no oneDNN"] = disable_onednn(contenders["microtome"])
        contenders |= list_peers(task, workload, arguments.cells)
        compare_contenders(f"{arguments.model}, {workload}", contenders, tolerance=arguments.tolerance)


if __name__ == "__main__":
    main()
