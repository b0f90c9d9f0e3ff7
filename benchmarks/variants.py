"""The quality of ReLU and JumpReLU autoencoders, compared with SAELens's at equal tokens and L0.

python benchmarks/variants.py CORPUS [--model NAME] [--site SITE] [--width N] [--k N] [--tokens N] [--cache DIRECTORY]

microtome runs `train_sae` with its defaults, and again with `reuse=1`, which takes as many steps as SAELens does.
SAELens runs its own trainer on the same normalized activations, in batches of the same size. Its sparsity coefficient
is searched until two runs bracket microtome's L0, and its FVU is interpolated between them. The script fails if
microtome's default has a higher FVU or more dead latents than any configuration of SAELens, or if an L0 misses k.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass, field

import numpy as np
import torch
from harness import print_table_header, print_table_row
lazy import sae_lens

import microtome
from microtome.data.activations import ActivationStream, calibrate_scales
from microtome.data.corpus import Corpus
from microtome.model import Site
from microtome.sae.training.config import plan_steps

HELD_OUT_TOKEN_COUNT = 16_000
L0_TOLERANCE = 0.05  # relative to k
DEAD_FRACTION_TOLERANCE = 0.005
MAX_SEARCH_RUN_COUNT = 6
DEFAULT_SUFFIX = " (default)"
SEARCH_OVERSHOOT = 1.05  # Each run aims past the target L0 by this factor, so that it probably completes the bracket.


@dataclass(frozen=True)
class PeerConfig:
    """The best settings of SAELens that a manual search found, on this script's default workload."""

    variant: str
    learning_rate: float
    initial_coefficient: float
    options: dict = field(default_factory=dict)


# SAELens's default threshold and bandwidth, 0.01 and 0.05, are meant for runs of a hundred thousand steps.
JUMPRELU_OPTIONS = {
    "jumprelu_init_threshold": 1.0,
    "jumprelu_bandwidth": 1.0,
    "jumprelu_ste_to_input": True,
    "decoder_init_norm": 0.5,
}
PEER_CONFIGS = {
    "L1": PeerConfig("relu", 8e-3, 3.3),
    "step": PeerConfig("jumprelu", 7e-3, 1.3, JUMPRELU_OPTIONS),
    "quadratic": PeerConfig("jumprelu", 7e-3, 1.0, JUMPRELU_OPTIONS),
    "tanh": PeerConfig("jumprelu", 7e-3, 0.4, JUMPRELU_OPTIONS),
}
DEFAULT_PEER_CONFIGS = ("L1", "quadratic")  # the best for each variant
QUADRATIC_TARGET_RATIO = 0.75  # The quadratic penalty has no gradient at its target, so L0 ends above it.


@dataclass(frozen=True)
class Quality:
    fvu: float
    l0: float
    dead_fraction: float


class Workload:
    """The activations on which both libraries train and are measured."""

    def __init__(self, arguments, cache_directory):
        self.arguments = arguments
        self.cache_directory = cache_directory
        self.model = microtome.load(arguments.model)
        self.site = Site.parse(arguments.site)
        self.step_count, self.batch_size = plan_steps(arguments.tokens, None)
        self.token_count = self.step_count * self.batch_size

        corpus = Corpus(self.model, microtome.Source(arguments.corpus))
        held_out_rows = corpus.read_held_out_rows(HELD_OUT_TOKEN_COUNT)
        rows, _ = corpus.read_training_rows(self.token_count)
        scales = calibrate_scales(self.model, rows, [self.site])
        self.scale = scales[self.site]
        self.stream = ActivationStream(self.model, rows, scales, self.token_count, 0, cache_directory)
        held_out_count = held_out_rows.token_count
        held_out_stream = ActivationStream(self.model, held_out_rows, scales, held_out_count, 0, cache_directory)
        self.held_out = held_out_stream.read_range(0, held_out_count)[self.site]  # [token, dim], normalized

    def train_with_microtome(self, variant, reuse):
        """Return the reuse count that the run had, and its quality."""
        with tempfile.TemporaryDirectory() as directory:
            result = microtome.train_sae(
                self.model,
                self.arguments.site,
                self.arguments.corpus,
                out=directory,
                variant=variant,
                reuse=reuse,
                width=self.arguments.width,
                k=self.arguments.k,
                tokens=self.token_count,
                held_out_tokens=256,  # The built-in evaluation is not used.
                cache=self.cache_directory,
            )
            dictionary = microtome.load_dictionary(directory)
            inputs = self.scale.mean + self.scale.std * self.held_out
            reconstruction = (dictionary.reconstruct(inputs) - self.scale.mean) / self.scale.std
            return result.supply.reuse, self._measure_quality(dictionary.encode(inputs), reconstruction)

    def train_with_saelens(self, config_name, coefficient):
        peer_config = PEER_CONFIGS[config_name]
        shape = (self.held_out.shape[1], self.arguments.width)
        options = {"apply_b_dec_to_input": False, **peer_config.options}  # The activations are centered already.
        torch.manual_seed(0)
        if peer_config.variant == "relu":
            config = sae_lens.StandardTrainingSAEConfig(*shape, l1_coefficient=coefficient, **options)
            sae = sae_lens.StandardTrainingSAE(config)
        else:
            config = sae_lens.JumpReLUTrainingSAEConfig(
                *shape,
                l0_coefficient=coefficient,
                jumprelu_sparsity_loss_mode=config_name,
                target_l0=QUADRATIC_TARGET_RATIO * self.arguments.k,
                **options,
            )
            sae = sae_lens.JumpReLUTrainingSAE(config)

        starts = range(0, self.token_count, self.batch_size)
        batches = [self.stream.read_range(start, start + self.batch_size)[self.site] for start in starts]
        trainer_config = sae_lens.config.SAETrainerConfig(
            total_training_samples=sum(map(len, batches)),
            # The stream omits outliers. The mean batch size gives the learning rate schedule the right length.
            train_batch_size_samples=sum(map(len, batches)) // len(batches),
            lr=peer_config.learning_rate,
            lr_end=peer_config.learning_rate,
            lr_warm_up_steps=self.step_count // 25,
            lr_decay_steps=int(0.4 * self.step_count),
            adam_beta1=0.7,
            device=str(self.model.device),
        )
        sae_lens.training.sae_trainer.SAETrainer(trainer_config, sae, iter(batches)).fit()
        with torch.no_grad():
            features = sae.encode(self.held_out)
            return self._measure_quality(features, sae.decode(features))

    def _measure_quality(self, features, reconstruction):
        squared_error = (reconstruction - self.held_out).square().sum()
        squared_deviation = (self.held_out - self.held_out.mean(0)).square().sum()
        firing_counts = (features > 0).sum(0)  # [latent]
        return Quality(
            fvu=float(squared_error / squared_deviation),
            l0=float(firing_counts.sum() / len(features)),
            dead_fraction=float((firing_counts == 0).float().mean()),
        )


def search_peer_frontier(workload, config_name, min_l0, max_l0):
    """Return runs of SAELens, sorted by L0, that bracket the range from `min_l0` to `max_l0`."""
    coefficient = PEER_CONFIGS[config_name].initial_coefficient
    runs = []
    for _ in range(MAX_SEARCH_RUN_COUNT):
        run = workload.train_with_saelens(config_name, coefficient)
        print_quality(f"SAELens {config_name}, coefficient {coefficient:.3g}", run)
        runs = sorted([*runs, run], key=lambda quality: quality.l0)
        if runs[0].l0 > min_l0:
            target_l0 = min_l0 / SEARCH_OVERSHOOT
        elif runs[-1].l0 < max_l0:
            target_l0 = max_l0 * SEARCH_OVERSHOOT
        else:
            return runs
        coefficient *= np.clip(run.l0 / target_l0, 0.25, 4).item()  # L0 is about inversely proportional to it.
    sys.exit(f"{MAX_SEARCH_RUN_COUNT} runs of SAELens {config_name} do not bracket an L0 of {min_l0:.1f}.")


def estimate_quality(runs, l0):
    """Return the quality at `l0`, between the adjacent `runs`. FVU is interpolated as a power of L0."""
    log_l0s = np.log([run.l0 for run in runs])
    log_fvu = np.interp(math.log(l0), log_l0s, np.log([run.fvu for run in runs]))
    dead_fraction = np.interp(math.log(l0), log_l0s, [run.dead_fraction for run in runs])
    return Quality(math.exp(log_fvu), l0, dead_fraction)


def print_quality(label, quality):
    print_table_row(label, f"{quality.fvu:.4f}", f"{quality.l0:.1f}", f"{quality.dead_fraction:.1%}")


def train_with_each_reuse(workload, variant):
    """Return microtome's quality with one use of each activation and with the default, by label."""
    qualities = {}
    for requested_reuse in (1, None):
        reuse, quality = workload.train_with_microtome(variant, requested_reuse)
        label = f"microtome {variant}, reuse {reuse}" + ("" if requested_reuse else DEFAULT_SUFFIX)
        print_quality(label, quality)
        qualities[label] = quality
    return qualities


def compare_variant(workload, variant, config_names):
    """Print the quality of both libraries, and return a message for each check that fails."""
    qualities = train_with_each_reuse(workload, variant)
    k = workload.arguments.k
    failures = [
        f"{label} misses k = {k}."
        for label, quality in qualities.items()
        if not abs(quality.l0 / k - 1) <= L0_TOLERANCE
    ]
    l0s = [quality.l0 for quality in qualities.values()]
    for config_name in config_names:
        runs = search_peer_frontier(workload, config_name, min(l0s), max(l0s))
        for label, quality in qualities.items():
            peer_quality = estimate_quality(runs, quality.l0)
            print_quality(f"SAELens {config_name}, at the L0 of {label}", peer_quality)
            if not label.endswith(DEFAULT_SUFFIX):
                continue
            if not quality.fvu <= peer_quality.fvu:
                failures.append(f"{label} has a higher FVU than SAELens {config_name}.")
            if quality.dead_fraction > peer_quality.dead_fraction + DEAD_FRACTION_TOLERANCE:
                failures.append(f"{label} has more dead latents than SAELens {config_name}.")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--site", default="resid_post.2")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument(
        "--peer-configs", nargs="+", choices=PEER_CONFIGS, default=DEFAULT_PEER_CONFIGS, help="of SAELens"
    )
    parser.add_argument("--topk", action="store_true", help="train microtome's TopK too, for reference")
    parser.add_argument("--cache", help="a directory that keeps the activations for later runs")
    arguments = parser.parse_args()

    failures = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = Workload(arguments, arguments.cache or temporary_directory)
        print_table_header("", "Held-out FVU", "L0", "Dead latents")
        for variant in ("relu", "jumprelu"):
            if config_names := [name for name in arguments.peer_configs if PEER_CONFIGS[name].variant == variant]:
                failures += compare_variant(workload, variant, config_names)
        if arguments.topk:
            train_with_each_reuse(workload, "topk")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
