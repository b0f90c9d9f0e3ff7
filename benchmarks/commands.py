"""Every command on a small and a large input: the time of the process and of its Python function, and peak memory.

python benchmarks/commands.py CORPUS TOPIC LABELLED [--only patch "sae train" ...]

Later commands read the probe and the dictionaries that earlier ones train, in the --scratch directory. workbench.py
times `serve`.
"""

import argparse
import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
from command_runner import Case, print_command_table, read_words
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

PYTHIA = "EleutherAI/pythia-70m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
PAIR_COUNTS = (10, 50)
LABELLED_TEXT_COUNTS = (100, 500)
FINE_TUNE_DIRECTORY = "fine-tune"
NAMES = ["Mary", "John", "Paul", "Anna", "Mark", "Tom"]


def iterate_model_cases():
    yield Case(f"inspect {PYTHIA}", "6 layers")
    yield Case(f"inspect {SMOLLM}", "30 layers")
    yield Case(f"heads {PYTHIA}", "48 heads")
    yield Case(f"heads {DISTILGPT2}", "72 heads")
    for count in (10, 850):
        yield Case(f"predict {PYTHIA} WORDS_{count}", f"{count} words")
    for count in (10, 400):
        yield Case(f"attention {PYTHIA} WORDS_{count}", f"{count} words")
    yield Case(f"attention {PYTHIA} WORDS_100 --explain-head 3.1", "100 words, one head explained")
    for name in ("patch", "ablate", "direct", "circuit"):
        for count in PAIR_COUNTS:
            yield Case(f"{name} {PYTHIA} --task pairs{count}.jsonl", f"{count} pairs of mixed lengths")
    yield Case(f"patch {PYTHIA} --task pairs10.jsonl --source-model {PYTHIA} --by mlp", "10 pairs, two models")
    yield Case(f"ablate {PYTHIA} --task prompts.jsonl --generate-answers 8 --by mlp", "10 generated replies")
    for count in (500, 2500):
        yield Case(f"diff {PYTHIA} {FINE_TUNE_DIRECTORY} --text CORPUS --tokens {count}", f"{count:,} tokens")
    yield Case(f"successor {PYTHIA} --no-questions", "four methods only")
    yield Case(f"successor {PYTHIA}", "with the questions")
    for count in (10, 400):
        yield Case(f"lens show {PYTHIA} WORDS_{count}", f"{count} words")
    train_lens = f"lens train {PYTHIA} --text CORPUS --overwrite --held-out-tokens 200"
    for count in (300, 1500):
        yield Case(f"{train_lens} --tokens {count}", f"{count:,} tokens")


def iterate_probe_cases():
    for count in LABELLED_TEXT_COUNTS:
        yield Case(f"probe {PYTHIA} --labelled labelled{count}.jsonl --out probe", f"{count:,} texts")
    for count in (2000, 10_000):
        yield Case(f"scan probe --text CORPUS --tokens {count}", f"{count:,} tokens")
    for count in (4, 32):
        yield Case(f"steer probe WORDS_10 --max-tokens {count}", f"72 replies of {count} tokens")


def iterate_dictionary_cases():
    yield Case("toy --density 0.1", "one density")
    yield Case("toy", "11 densities")
    sae_options = f"{PYTHIA} --site resid_post.1 --text CORPUS --width 1024 --held-out-tokens 2000 --overwrite"
    for count in (5000, 25_000):
        yield Case(f"sae train {sae_options} --tokens {count} --out sae{count}", f"{count:,} tokens")
    for command in ("sae eval sae25000", "sae browse sae25000", "sae compare sae5000 sae25000"):
        for count in (2000, 10_000):
            yield Case(f"{command} --text CORPUS --tokens {count}", f"{count:,} tokens")
    for count in (10, 100):
        yield Case(f"sae steer sae25000 WORDS_10 --feature 0 --max-tokens {count}", f"{count} new tokens")
    for count in LABELLED_TEXT_COUNTS:
        yield Case(f"sae probe sae25000 --labelled labelled{count}.jsonl", f"{count:,} texts")
    oversample = f"sae oversample {sae_options} --topic TOPIC --shares 0,0.1 --seeds 1"
    for count in (2000, 10_000):
        yield Case(f"{oversample} --tokens {count}", f"2 dictionaries, {count:,} tokens")
    train_clt = f"clt train {PYTHIA} --text CORPUS --width 512 --held-out-tokens 2000 --variant batchtopk"
    for count in (1000, 4000):
        yield Case(f"{train_clt} --tokens {count} --out clt --overwrite", f"{count:,} tokens")
    yield Case("sae export sae25000 --format saelens --out NEW_DIRECTORY", "4 MB")
    yield Case("sae export clt --format circuit-tracer --out NEW_DIRECTORY", "28 MB")
    for count in (10, 50):
        yield Case(f"graph {PYTHIA} WORDS_{count} --transcoder clt", f"{count} words, transcoder")
    yield Case(f"graph {PYTHIA} WORDS_10", "10 words, neurons")


def build_pair(prefix_word_count, receiver="Mary", giver="John"):
    prefix = f"{read_words(prefix_word_count)}. {receiver} met {giver}, and then"
    return {
        "clean": f"{prefix} {giver} gave a book to",
        "corrupt": f"{prefix} {receiver} gave a book to",
        "answer": receiver,
        "wrong": giver,
    }


def write_json_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))


def write_fine_tune(directory):
    """Write a copy of Pythia with noise in one weight. That needs no PyTorch: see command_runner.py."""
    directory.mkdir(exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(PYTHIA, name), directory / name)
    weights = load_file(hf_hub_download(PYTHIA, "model.safetensors"))
    weight = weights["gpt_neox.layers.3.mlp.dense_4h_to_h.weight"]
    weight += np.random.default_rng(0).normal(scale=0.005, size=weight.shape).astype(weight.dtype)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def write_inputs(directory, labelled_path):
    generator = random.Random(0)
    for count in PAIR_COUNTS:
        pairs = [build_pair(generator.randint(1, 20), *generator.sample(NAMES, 2)) for _ in range(count)]
        write_json_lines(directory / f"pairs{count}.jsonl", pairs)
    prompt_rows = [{"prompt": read_words(count)} for count in range(5, 15)]
    write_json_lines(directory / "prompts.jsonl", prompt_rows)
    write_fine_tune(directory / FINE_TUNE_DIRECTORY)
    with gzip.open(labelled_path, "rt") as file:
        labelled_rows = [json.loads(line) for line in file]
    for count in LABELLED_TEXT_COUNTS:
        write_json_lines(directory / f"labelled{count}.jsonl", labelled_rows[:count])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "topic", "labelled"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", help="the names of commands")
    parser.add_argument("--scratch", type=Path, default=Path("microtome-out/benchmark"))
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    write_inputs(arguments.scratch, arguments.labelled)
    input_paths = {"CORPUS": str(arguments.corpus.resolve()), "TOPIC": str(arguments.topic.resolve())}
    cases = [*iterate_model_cases(), *iterate_probe_cases(), *iterate_dictionary_cases()]
    print_command_table(cases, arguments.scratch, input_paths, arguments.only)


if __name__ == "__main__":
    main()
