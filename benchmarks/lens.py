"""The time to train a tuned lens to the held-out KL divergence that the tuned-lens package reaches.

python benchmarks/lens.py CORPUS [--model NAME] [--tokens COUNT] [--our-tokens COUNT ...]

The package's lens is trained on `--tokens` tokens with its own method: SGD with Nesterov momentum, gradient clipping
and linear decay. Its default batch of 262,144 tokens is longer than this whole run, so `--peer-rate` and `--peer-rows`
default to the best of a search on pythia-70m, which also tried the package's Adam. It uses bfloat16 only on a processor
where microtome does.

microtome runs with its default settings, on the same tokens and then on each of `--our-tokens`. The script fails unless
a run reaches the peer's KL divergence, and reports the fastest that does.
"""

import argparse
import sys
import tempfile
from functools import partial

import torch
from harness import compare_contenders
from shared_inputs import load_shared_inputs
from torch.nn import functional
lazy from transformers import AutoModelForCausalLM
lazy from tuned_lens import TunedLens, model_surgery

lazy import microtome
lazy from microtome.data.corpus import Corpus
lazy from microtome.lens.training.analysis import build_training_config, evaluate_lenses
lazy from microtome.lens.training.trainer import LensTrainer
lazy from microtome.model import select_training_dtype

HELD_OUT_TOKEN_COUNT = 1000
PEER_NAME = "tuned-lens"


class LensData:
    """The model, with training and held-out rows."""

    def __init__(self, arguments, token_count):
        self.model = microtome.load(arguments.model, device="cpu")
        corpus = Corpus(self.model, microtome.Source(arguments.corpus))
        self.held_out_rows = corpus.read_held_out_rows(HELD_OUT_TOKEN_COUNT)
        self.training_rows, _ = corpus.read_training_rows(token_count)

    def compute_mean_kl(self, lens):
        (evaluation,) = evaluate_lenses(self.model, self.held_out_rows, [lens])
        # The last column is the model's output, whose divergence is zero.
        return evaluation.kl[:, :-1].mean()


def prepare_microtome(arguments, token_count):
    data = LensData(arguments, token_count)
    config = build_training_config(len(data.training_rows), learning_rate=None, seed=0)

    def train_lens():
        trainer = LensTrainer(data.model, data.training_rows, config)
        with data.model.enable_bfloat16_matmul():
            trainer.initialize_translators()
            for step in range(config.steps):
                trainer.train_step(step)
        lens = trainer.export_lens()
        return lambda: data.compute_mean_kl(lens)

    return train_lens


def build_peer_inputs(arguments):
    data = LensData(arguments, arguments.tokens)
    rows = data.training_rows
    return {
        "token_ids": rows.get_tokens(rows.get_shuffled_indices(0, len(rows), seed=0)).ids,
        "use_bfloat16": select_training_dtype(data.model.device, data.model.d_model) == torch.bfloat16,
    }


def accumulate_peer_gradients(hf_model, lens, token_ids, use_bfloat16):
    """Backpropagate each layer's KL divergence from the model's output, which has the cross-entropy's gradient."""
    # Pythia's attention scores are too large for bfloat16.
    is_model_in_bfloat16 = use_bfloat16 and hf_model.config.model_type != "gpt_neox"
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_model_in_bfloat16):
        output = hf_model(token_ids, output_hidden_states=True, use_cache=False)
    # The start token is not evaluated.
    probabilities = output.logits[:, 1:].flatten(0, 1).float().softmax(-1)
    for layer, residuals in enumerate(output.hidden_states[:-1]):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            loss = functional.cross_entropy(lens(residuals[:, 1:].flatten(0, 1), layer), probabilities)
        loss.backward()


def prepare_tuned_lens(arguments, inputs):
    model_surgery._transformer_lens_available = False  # It looks for a class that TransformerLens 4 has removed.
    batches = inputs["token_ids"].split(arguments.peer_rows)
    hf_model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)

    def train_lens():
        lens = TunedLens.from_model(hf_model)
        parameters = [parameter for parameter in lens.parameters() if parameter.requires_grad]
        options = {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-3, "fused": True}
        optimizer = torch.optim.SGD(parameters, lr=arguments.peer_rate, **options)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for token_ids in batches:
            accumulate_peer_gradients(hf_model, lens, token_ids, inputs["use_bfloat16"])
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return partial(evaluate_peer_lens, lens)

    def evaluate_peer_lens(lens):
        with tempfile.TemporaryDirectory() as directory:
            lens.save(directory)
            return LensData(arguments, arguments.tokens).compute_mean_kl(microtome.load_lens(directory))

    return train_lens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--tokens", type=int, default=8_000)
    parser.add_argument("--our-tokens", type=int, nargs="*", default=[2_000, 1_000])
    parser.add_argument("--peer-rate", type=float, default=1.0)
    parser.add_argument("--peer-rows", type=int, default=1, help="rows of 128 tokens in each of the peer's steps")
    arguments = parser.parse_args()
    inputs = load_shared_inputs(partial(build_peer_inputs, arguments))
    contenders = {
        f"microtome, {token_count:,} tokens": partial(prepare_microtome, arguments, token_count)
        for token_count in (arguments.tokens, *arguments.our_tokens)
    }
    contenders[PEER_NAME] = partial(prepare_tuned_lens, arguments, inputs)
    title = f"{arguments.model}, {arguments.tokens:,} tokens"
    measurements = compare_contenders(title, contenders, answer_label="Held-out KL")

    peer = measurements.pop(PEER_NAME)
    durations = [run.seconds for run in measurements.values() if run.answer <= peer.answer]
    if not durations:
        sys.exit(f"No run of microtome reached the peer's KL divergence, {peer.answer:.3f}. Add larger --our-tokens.")
    print(f"\nTime to the peer's KL divergence: {min(durations):.3g} s, {peer.seconds / min(durations):.1f}x as fast.")


if __name__ == "__main__":
    main()
