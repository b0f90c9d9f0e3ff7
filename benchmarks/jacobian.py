"""The time to fit a Jacobian lens, compared with TransformerLens.

python benchmarks/jacobian.py [--model NAME] [--prompts COUNT] [--length TOKENS] [--batch-sizes 8 16]

Both libraries fit every layer on the same tokens of the bundled prose, and skip the first 16 positions and the last.
The default length is TransformerLens's. A shorter one favors microtome, which computes nothing at skipped positions.
TransformerLens is timed at each of `--batch-sizes`, its `dim_batch`. The answer is each matrix times a few random
vectors, so it depends on every entry.
"""

import argparse
from functools import partial

import torch
from harness import DEVICE, compare_contenders
from peers import TransformerLens
from shared_inputs import load_shared_inputs
lazy from transformer_lens.tools.analysis import JacobianLens

lazy import microtome
lazy from microtome.data.prose import read_bundled_prose
lazy from microtome.model import Tokens, compute_residual_jacobians

PROBE_COUNT = 4
SKIPPED_POSITION_COUNT = 16


def read_prompts(arguments):
    """Return texts of at least `--length` tokens."""
    words = read_bundled_prose().split()
    starts = range(0, arguments.prompts * arguments.length, arguments.length)
    return [" ".join(words[start : start + arguments.length]) for start in starts]


def multiply_by_probes(matrices):
    """Map [layer, output, input] to [layer, output, probe]."""
    generator = torch.Generator().manual_seed(0)
    return matrices @ torch.randn(matrices.shape[-1], PROBE_COUNT, generator=generator)


def prepare_microtome(arguments, texts):
    model = microtome.load(arguments.model, device=DEVICE, dtype="float32")
    tokens = model.tokenize(texts)
    prompts = [Tokens.from_rows([row]) for row in tokens.ids[:, : arguments.length].tolist()]
    positions = range(SKIPPED_POSITION_COUNT, arguments.length - 1)

    def fit_lens():
        total = sum(compute_residual_jacobians(model, prompt, positions) for prompt in prompts)
        return multiply_by_probes(total.cpu() / len(prompts))

    return fit_lens


def prepare_transformer_lens(arguments, texts, batch_size):
    model = TransformerLens(arguments.model).model.eval()
    model.cfg.default_prepend_bos = True  # as microtome does; it is false for Pythia

    def fit_lens():
        options = {"dim_batch": batch_size, "max_seq_len": arguments.length, "show_progress": False}
        lens = JacobianLens.fit(model, texts, corpus="bundled prose", **options)
        return multiply_by_probes(torch.stack([lens.jacobians[layer] for layer in lens.source_layers]))

    return fit_lens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8])
    parser.add_argument("--tolerance", type=float, default=1e-4)
    arguments = parser.parse_args()
    texts = load_shared_inputs(partial(read_prompts, arguments))
    contenders = {"microtome": partial(prepare_microtome, arguments, texts)}
    for batch_size in arguments.batch_sizes:
        prepare_peer = partial(prepare_transformer_lens, arguments, texts, batch_size)
        contenders[f"TransformerLens, batch {batch_size}"] = prepare_peer
    title = f"{arguments.model}, {arguments.prompts} x {arguments.length} tokens"
    compare_contenders(title, contenders, tolerance=arguments.tolerance)


if __name__ == "__main__":
    main()
