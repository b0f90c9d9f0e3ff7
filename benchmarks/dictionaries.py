"""Dictionary training, compared with sparsify, SAELens and TransformerLens.

python benchmarks/dictionaries.py CORPUS [--workloads step collect ...] [--tokens N] [--random]

The main process prepares each workload's inputs, such as token ids and initial weights, and saves them to a temporary
file. A peer's process reads that file, and imports nothing from microtome.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dictionary_peers
import torch
from harness import DEVICE, ON_CPU, compare_contenders, measure_job, print_table_header, print_table_row
from peers import TransformerLens
lazy from shapes import resolve_model_name

lazy import microtome
lazy from microtome.data.activations import (
    ActivationScale,
    ActivationStream,
    calibrate_scales,
    compute_inlier_mask,
    record_activations,
    split_row_batches,
)
lazy from microtome.data.corpus import Corpus
lazy from microtome.model import Site, reuse_freed_memory
lazy from microtome.sae.training.analysis import build_training_config, plan_run, resolve_coder_sites
lazy from microtome.sae.training.config import DictionaryTrainingConfig
lazy from microtome.sae.training.joint_training import JointTrainer, RunConfig
lazy from microtome.sae.training.trainer import DictionaryTrainer
lazy from microtome.training.run_directory import RunDirectory

K = 32
PYTHIA = "EleutherAI/pythia-70m"
GPT2 = "openai-community/gpt2"
SITE_NAME = "resid_post.2"
FEATURE_COUNT = 4096
TEXT_PEER_NAME = "TransformerLens and sparsify"
HELD_OUT_TOKEN_COUNT = 16_000
# The token counts that microtome tries in turn, as fractions of the peer's.
TOKEN_FRACTIONS = (0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.7, 1)
TOPIC_SHARES = (0, 0.001, 0.01, 0.03, 0.1)
# A GPU needs more work for a reliable time.
STEP_COUNT = 1 if ON_CPU else 20
COLLECTED_ROW_COUNT = 96 if ON_CPU else 4096
STEP_LEARNING_RATE = 0.001
# Worker processes inherit it.
INPUTS_DIRECTORY_VARIABLE = "MICROTOME_BENCHMARK_INPUTS"


@dataclass(frozen=True)
class StepShape:
    layer_count: int
    d_model: int
    feature_count: int
    k: int
    batch_size: int


AUTOENCODER_SHAPE = StepShape(1, 768, 12_288, K, 4096)
# With the defaults of `clt train`.
CROSS_LAYER_SHAPES = {"pythia": StepShape(6, 512, 2048, 16, 1024), "gpt2": StepShape(12, 768, 3072, 16, 1024)}


@dataclass(frozen=True)
class Workload:
    """Each contender maps the inputs to its job. `answer_label` is as for `compare_contenders`."""

    build_inputs: Callable
    contenders: dict[str, Callable]
    tolerance: float
    answer_label: str | None = None


def resolve_model(arguments, name):
    if not arguments.random:
        return name
    tokenizer_text = microtome.Source(arguments.corpus).read_prefix(500_000)
    return str(resolve_model_name(f"random-{name.split('/')[1]}", tokenizer_text))


def repeat_step(train_step, answer):
    """Return a job that calls `train_step` `STEP_COUNT` times."""

    def run_steps():
        for _ in range(STEP_COUNT):
            train_step()
        return answer

    return run_steps


def create_trainer(shape, variant="topk"):
    """Return a trainer of an autoencoder or, with several layers, of a cross-layer transcoder, and its sites."""
    input_sites = [Site("mlp_in", layer) for layer in range(shape.layer_count)]
    output_sites = [Site("mlp_out", layer) for layer in range(shape.layer_count)]
    if shape.layer_count == 1:
        output_sites = input_sites
    coder_sites = [(site, tuple(output_sites[site.layer :])) for site in input_sites]
    config = DictionaryTrainingConfig(shape.feature_count, shape.k, 1000, shape.batch_size, variant, STEP_LEARNING_RATE)
    site_dims = dict.fromkeys([*input_sites, *output_sites], shape.d_model)
    return DictionaryTrainer(coder_sites, site_dims, config, DEVICE), list(site_dims)


def build_step_inputs(shape, variant="topk"):
    """Return microtome's initial weights, and random activations, [site, token, d_model]."""
    trainer, sites = create_trainer(shape, variant)
    unit_scale = ActivationScale(torch.zeros(shape.d_model, device=DEVICE), 1.0, math.inf)
    weights = [coder.get_tensors() for coder in trainer.export_coders(dict.fromkeys(sites, unit_scale))]
    if shape.layer_count > 1:
        weights = [{"encoder": tensors["encoder"]} for tensors in weights]  # The decoders are zero, and large.
    generator = torch.Generator().manual_seed(0)
    activations = torch.randn(len(sites), shape.batch_size, shape.d_model, generator=generator)
    return {"weights": weights, "activations": activations}


def count_compared_steps(variant):
    """The loss of a second step checks the gradient. With a penalty, the libraries' gradients differ by design."""
    return 2 if "topk" in variant else 1


def prepare_step(shape, variant, inputs):
    """The answer is the loss of the first steps, from the same weights."""
    reuse_freed_memory()
    trainer, sites = create_trainer(shape, variant)
    batch = dict(zip(sites, inputs["activations"].to(DEVICE), strict=True))
    train_step = partial(trainer.train_step, trainer.config.steps // 2, batch)  # at the peak learning rate
    return repeat_step(train_step, [float(train_step()["loss"]) for _ in range(count_compared_steps(variant))])


def prepare_peer_step(create_peer, variant, inputs):
    shape = AUTOENCODER_SHAPE
    trainer = create_peer(shape.d_model, shape.feature_count, shape.k, STEP_LEARNING_RATE)
    trainer.load_weights(inputs["weights"][0])
    batch = inputs["activations"][0].to(DEVICE)
    train_step = partial(trainer.train_step, batch)
    losses = [float((train_step() - batch).square().mean()) for _ in range(count_compared_steps(variant))]
    return repeat_step(train_step, losses)


def prepare_dense_cross_layer_step(shape, inputs):
    encoders = [weights["encoder"] for weights in inputs["weights"]]
    trainer = dictionary_peers.DenseCrossLayerTrainer(encoders, shape.k, STEP_LEARNING_RATE)
    train_step = partial(trainer.train_step, *inputs["activations"].to(DEVICE).chunk(2))
    return repeat_step(train_step, [float(train_step()) for _ in range(count_compared_steps("topk"))])


def read_rows(model, corpus_path, site, token_count):
    """Return the training rows and their scales."""
    rows, _ = Corpus(model, microtome.Source(corpus_path)).read_training_rows(token_count)
    return rows, calibrate_scales(model, rows, [site])


def describe_rows(model_name, rows, scale, layer):
    """Return the inputs of `dictionary_peers.record_residuals`, which records the input of `layer`."""
    tokens = rows.get_tokens(slice(None))
    content_mask = rows.compute_content_mask(tokens)
    return {"model": model_name, "token_ids": tokens.ids, "content_mask": content_mask, "layer": layer, **vars(scale)}


def build_collection_inputs(arguments):
    model_name = resolve_model(arguments, GPT2)
    site = Site("resid_pre", 8)
    rows, scales = read_rows(microtome.load(model_name), arguments.corpus, site, COLLECTED_ROW_COUNT * 127)
    return describe_rows(model_name, rows, scales[site], site.layer)


def prepare_collection(arguments, inputs):
    """The answer is each coordinate's root mean square in the normalized activations."""
    model = microtome.load(inputs["model"])
    site = Site("resid_pre", inputs["layer"])
    rows, scales = read_rows(model, arguments.corpus, site, COLLECTED_ROW_COUNT * 127)

    def collect_activations():
        stream = ActivationStream(model, rows, scales, rows.token_count, seed=0)
        return stream.read_range(0, rows.token_count)[site].square().mean(0).sqrt()

    return collect_activations


def prepare_peer_collection(inputs):
    peer = TransformerLens(inputs["model"])
    row_indices = torch.arange(len(inputs["token_ids"]))
    return lambda: dictionary_peers.record_residuals(peer, inputs, row_indices).square().mean(0).sqrt()


def build_text_inputs(arguments):
    """Return the peer's training rows, and the held-out activations on which every dictionary is measured."""
    model_name = resolve_model(arguments, PYTHIA)
    model = microtome.load(model_name)
    site = Site.parse(SITE_NAME)
    rows, scales = read_rows(model, arguments.corpus, site, arguments.tokens)
    held_out_rows = Corpus(model, microtome.Source(arguments.corpus)).read_held_out_rows(HELD_OUT_TOKEN_COUNT)
    held_out = []
    for row_slice in split_row_batches(model, held_out_rows):
        tokens = held_out_rows.get_tokens(row_slice)
        activations = record_activations(model, tokens, [site])
        held_out.append(activations[site][compute_inlier_mask(held_out_rows, tokens, activations, scales)])
    # The peer gets the batch size and learning rate that microtome has tuned for one use of each token.
    config = build_training_config({"tokens": arguments.tokens}, FEATURE_COUNT, K)
    return describe_rows(model_name, rows, scales[site], site.layer + 1) | {
        "held_out": torch.cat(held_out),
        "batch_size": arguments.peer_batch or config.batch,
        "learning_rate": arguments.peer_rate or config.compute_learning_rate(model.d_model),
    }


def compute_fvu(reconstruct, activations):
    with torch.no_grad():
        squared_error = sum((reconstruct(batch) - batch).square().sum() for batch in activations.split(1024))
    return float(squared_error / (activations - activations.mean(0)).square().sum())


def prepare_text_training(arguments, inputs, **settings):
    """The job is `train_sae` without its evaluation and report: tokenizing, calibration and checkpoints are timed."""
    model = microtome.load(inputs["model"])
    coder_sites = resolve_coder_sites(model, SITE_NAME)
    source = microtome.Source(arguments.corpus)

    def train_dictionary():
        config = build_training_config(settings, FEATURE_COUNT, K)
        with tempfile.TemporaryDirectory() as path, RunDirectory(path, "sae train", {}, overwrite=False) as directory:
            config, _ = plan_run(config, settings, model, coder_sites, directory)
            runs = [RunConfig(share=0, seed=0)]
            trainer = JointTrainer(model, coder_sites, config, runs, text=source, topic=None, held_out_tokens=1)
            (trained,), _ = trainer.train_dictionaries(directory)
        return lambda: compute_fvu(trained.dictionary.bind_to_model(model).reconstruct, inputs["held_out"])

    return train_dictionary


def prepare_peer_text_training(inputs):
    """The peer reads each token once. Its token ids and normalization are given, and not timed."""
    peer = TransformerLens(inputs["model"])
    held_out = (inputs["held_out"] - inputs["mean"]) / inputs["std"]
    step_count = math.ceil(int(inputs["content_mask"].sum()) / inputs["batch_size"])
    dictionary_peers.SparsifyTrainer(held_out.shape[1], K, K, inputs["learning_rate"])  # imports sparsify

    def train_dictionary():
        torch.manual_seed(0)
        trainer = dictionary_peers.SparsifyTrainer(held_out.shape[1], FEATURE_COUNT, K, inputs["learning_rate"])
        batches = dictionary_peers.iterate_batches(peer, inputs, inputs["batch_size"])
        dictionary_peers.train_with_schedule(trainer, batches, step_count)
        return lambda: compute_fvu(lambda batch: trainer.sae(batch).sae_out, held_out)

    return train_dictionary


def measure_time_to_quality(arguments, inputs, peer):
    """Time whole default runs of increasing length, until one reaches the FVU of `peer`, a `Measurement`."""
    print(f"\nquality: default runs, until the held-out FVU is at most the peer's {peer.answer:.4f}\n")
    print_table_header("Tokens read", "Seconds", "Speed over the peer", "Held-out FVU")
    for fraction in TOKEN_FRACTIONS:
        token_count = round(fraction * arguments.tokens)
        run = measure_job(prepare_text_training(arguments, inputs, tokens=token_count))
        is_reached = run.answer <= peer.answer
        speedup = f"{peer.seconds / run.seconds:.2f}x" if is_reached else ""
        print_table_row(f"{token_count:,}", f"{run.seconds:.3g}", speedup, f"{run.answer:.4f}")
        if is_reached:
            return
    sys.exit("No run reached the peer's FVU.")


def prepare_topic_shares(arguments, inputs, *, train_jointly):
    """Prepare to train, evaluate and save a dictionary on pythia-70m for each of `TOPIC_SHARES`."""
    positional_arguments = (microtome.load(inputs["model"]), SITE_NAME, arguments.corpus)
    options = {
        "topic": arguments.topic,
        "tokens": arguments.tokens,
        "held_out_tokens": arguments.tokens // 40,  # The ratio in a default run.
        "width": FEATURE_COUNT,
        "reuse": 1,  # Its default depends on the number of dictionaries.
    }

    def train_dictionaries():
        with tempfile.TemporaryDirectory() as path:
            if train_jointly:
                result = microtome.oversample(*positional_arguments, shares=TOPIC_SHARES, seeds=1, out=path, **options)
                return result.doses[-1].general_fvu
            for share in TOPIC_SHARES:
                result = microtome.train_sae(*positional_arguments, share=share, out=f"{path}/{share}", **options)
            return result.fvu

    return train_dictionaries


def build_workloads(arguments):
    """Return the workloads by name. `arguments` is read only when one runs. The tolerances allow for bfloat16."""
    workloads = {}
    for variant in dictionary_peers.SAELENS_PREFIXES:
        create_saelens = partial(dictionary_peers.SaeLensTrainer, variant=variant)
        contenders = {"microtome": partial(prepare_step, AUTOENCODER_SHAPE, variant)}
        if variant == "topk":
            contenders["sparsify"] = partial(prepare_peer_step, dictionary_peers.SparsifyTrainer, variant)
        contenders["SAELens"] = partial(prepare_peer_step, create_saelens, variant)
        name = "step" if variant == "topk" else variant
        workloads[name] = Workload(partial(build_step_inputs, AUTOENCODER_SHAPE, variant), contenders, tolerance=0.005)
    for name, shape in CROSS_LAYER_SHAPES.items():
        contenders = {
            "microtome": partial(prepare_step, shape, "topk"),
            "dense PyTorch": partial(prepare_dense_cross_layer_step, shape),
        }
        workloads[f"clt-{name}"] = Workload(partial(build_step_inputs, shape), contenders, tolerance=0.002)

    contenders = {"microtome": partial(prepare_collection, arguments), "TransformerLens": prepare_peer_collection}
    workloads["collect"] = Workload(partial(build_collection_inputs, arguments), contenders, tolerance=0.05)

    def prepare_equal_work(inputs):
        return prepare_text_training(arguments, inputs, tokens=arguments.tokens, batch=inputs["batch_size"], reuse=1)

    build_inputs = partial(build_text_inputs, arguments)
    peer = {TEXT_PEER_NAME: prepare_peer_text_training}
    workloads["text"] = Workload(build_inputs, {"microtome, reuse=1": prepare_equal_work, **peer}, 0.02, "Held-out FVU")
    workloads["quality"] = Workload(build_inputs, peer, 0.02, "Held-out FVU")  # then `measure_time_to_quality`

    contenders = {
        "microtome": partial(prepare_topic_shares, arguments, train_jointly=True),
        "five separate runs": partial(prepare_topic_shares, arguments, train_jointly=False),
    }
    workloads["shares"] = Workload(
        lambda: {"model": resolve_model(arguments, PYTHIA)}, contenders, 0.001, "General FVU at 10%"
    )
    return workloads


def run_workload(name, workload, arguments):
    inputs_file = Path(os.environ[INPUTS_DIRECTORY_VARIABLE], f"{name}.pt")
    if not inputs_file.exists():  # It exists in a worker process.
        torch.save(workload.build_inputs(), inputs_file)
    contenders = {
        contender_name: lambda prepare_job=prepare_job: prepare_job(torch.load(inputs_file))
        for contender_name, prepare_job in workload.contenders.items()
    }
    measurements = compare_contenders(
        name, contenders, tolerance=workload.tolerance, answer_label=workload.answer_label
    )
    if measurements and name == "quality":
        measure_time_to_quality(arguments, torch.load(inputs_file), measurements[TEXT_PEER_NAME])


def main():
    workload_names = list(build_workloads(arguments=None))
    default_workloads = [name for name in workload_names if name != "shares"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--topic", help="the topic corpus of the `shares` workload")
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--random", action="store_true", help="use random weights, which need no download")
    parser.add_argument("--peer-batch", type=int, help="sparsify's batch size in training from text")
    parser.add_argument("--peer-rate", type=float, help="its peak learning rate")
    parser.add_argument("--workloads", nargs="+", choices=workload_names, default=default_workloads)
    arguments = parser.parse_args()
    workloads = build_workloads(arguments)
    with tempfile.TemporaryDirectory() as inputs_directory:
        os.environ.setdefault(INPUTS_DIRECTORY_VARIABLE, inputs_directory)
        for name in arguments.workloads:
            run_workload(name, workloads[name], arguments)


if __name__ == "__main__":
    main()
