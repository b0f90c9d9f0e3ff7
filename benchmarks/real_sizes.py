"""Every command on a model with 80 layers of 64 heads, and on one with a 256,000-token vocabulary.

python benchmarks/real_sizes.py [--only patch "sae train" serve ...] [--models deep] [--scratch DIRECTORY]

The models are random (see shapes.py), and the inputs are small, so the table shows the costs that depend on a model's
size. Later commands read the dictionaries and probes that earlier ones train, in the --scratch directory. The script
fails if any command does.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from command_runner import Case, print_command_table, read_words
from workbench_client import request_view, start_server

from microtome.core.registry import list_commands

SHAPES_SCRIPT = Path(__file__).resolve().with_name("shapes.py")
MIDDLE_LAYERS = {"deep": 40, "vocabulary": 2}
DOCUMENT_COUNT = 200
LABELLED_TEXT_COUNT = 40
NAME_PAIRS = [("Mary", "John"), ("Anna", "Paul"), ("Tom", "Kate"), ("Sam", "Rose")]
# Only the last token differs, so an exact sweep recomputes one token for each head.
SHORT_PAIR = {"clean": "one two three", "corrupt": "one two five", "answer": " four", "wrong": " six"}
VIEW_OPTIONS = {
    "predictions": {},
    "generate": {"max_tokens": 5},
    "attention": {},
    "lens": {},
    "direct": {},
    "features": {},
    "patch": {"by": "mlp"},
    "graph": {"check": False, "max_nodes": 100},
}


def list_command_lines(model):
    """Return each command line for the model in the directory `model`, with a description of its input."""
    site = f"resid_post.{MIDDLE_LAYERS[model]}"
    sae = f"{model}-sae"
    probe = f"{model}-probe"
    text = "--text text.jsonl"
    training = f"{text} --tokens 1000 --held-out-tokens 300 --overwrite"
    return {
        f"inspect {model}": "",
        f"heads {model} --samples 2": "2 sequences",
        f"attention {model} WORDS_100": "100 words",
        f"predict {model} WORDS_100": "100 words",
        f"ablate {model} --task short.jsonl --positions last": "every head, 1 token",
        f"patch {model} --task short.jsonl": "every head, 1 token",
        f"patch {model} --task pairs.jsonl --by head-position --method attribution": "4 pairs, heads by position",
        f"direct {model} --task pairs.jsonl": "4 pairs",
        f"circuit {model} --task pairs.jsonl --edges 500": "4 pairs, 500 edges",
        f"diff {model} {model}-tuned {text} --tokens 300 --window-length 8": "300 tokens",
        f"probe {model} --labelled labelled.jsonl --out {probe}": f"{LABELLED_TEXT_COUNT} texts",
        f"scan {probe} {text} --tokens 1000": "1,000 tokens",
        f"steer {probe} WORDS_5 --max-tokens 4 --sample-count 2": "4 new tokens",
        f"successor {model} --sequences lists.txt --no-questions": "one list of 3 items",
        f"lens show {model} WORDS_10": "10 words",
        f"lens train {model} {text} --tokens 100 --held-out-tokens 50 --overwrite": "100 tokens",
        f"sae train {model} --site {site} {training} --out {sae}": "1,000 tokens",
        f"sae eval {sae} {text} --tokens 500": "500 tokens",
        f"sae browse {sae} {text} --tokens 1000": "1,000 tokens",
        f"sae steer {sae} WORDS_5 --feature 0 --times 0 --max-tokens 4": "4 new tokens",
        f"sae oversample {model} --site {site} --topic topic.jsonl --shares 0,0.1 --seeds 1 {training}": "1,000 tokens",
        f"sae probe {sae} --labelled labelled.jsonl": f"{LABELLED_TEXT_COUNT} texts",
        f"sae compare {sae} {sae} {text} --tokens 1000": "1,000 tokens",
        f"sae export {sae} --format saelens --out NEW_DIRECTORY": "",
        f"clt train {model} --width 16 --k 4 {training}": "1,000 tokens, 16 features a layer",
        f"graph {model} WORDS_5": "5 words, neurons",
    }


def list_cases(model):
    """Return the cases of `model`, or exit if they omit a command that takes a model."""
    cases = [Case(line, f"{model}; {note}".removesuffix("; ")) for line, note in list_command_lines(model).items()]
    if missing_names := set(list_commands()) - {"toy"} - {case.command_name for case in cases}:
        sys.exit(f"These commands have no case: {', '.join(sorted(missing_names))}.")
    return cases


def write_inputs(directory):
    generator = random.Random(0)
    words = read_words(400).split()

    def sample_text(word_count, vocabulary=words):
        return " ".join(generator.choices(vocabulary, k=word_count))

    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
    rows_by_name = {
        "short": [SHORT_PAIR],
        "pairs": [
            {
                "clean": f"{receiver} met {giver}, and {giver} gave a book to",
                "corrupt": f"{receiver} met {giver}, and {receiver} gave a book to",
                "answer": receiver,
                "wrong": giver,
            }
            for receiver, giver in NAME_PAIRS
        ],
        "text": [{"text": sample_text(30)} for _ in range(DOCUMENT_COUNT)],
        "topic": [{"text": sample_text(30, days)} for _ in range(DOCUMENT_COUNT)],
        "labelled": [
            {"text": f"It was {month} {day}", "label": month}
            for month in ("May", "June")
            for day in range(1, LABELLED_TEXT_COUNT // 2 + 1)
        ],
    }
    for name, rows in rows_by_name.items():
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (directory / "lists.txt").write_text(f"days: {' '.join(days[:3])}")


def print_view_table(directory, model_names):
    """Request each view of `serve`, and print its row. Exit if one fails."""
    state = {"prompt": {"text": SHORT_PAIR["clean"]}, "second_prompt": {"text": SHORT_PAIR["corrupt"]}}
    print("| View of `serve` | Model | Seconds | Resident GB | Response MB |\n| --- | --- | --- | --- | --- |")
    for model in model_names:
        with start_server(directory / model) as (url, process):
            for view_name, options in VIEW_OPTIONS.items():
                start_time = time.perf_counter()
                byte_count = request_view(url, view_name, state, options)
                seconds = time.perf_counter() - start_time
                figures = f"{seconds:.1f} | {process.memory_info().rss / 1e9:.1f} | {byte_count / 1e6:.1f}"
                print(f"| {view_name} | {model} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*list_commands(), "serve"], metavar="COMMAND")
    parser.add_argument("--models", nargs="+", choices=MIDDLE_LAYERS, default=list(MIDDLE_LAYERS))
    parser.add_argument("--scratch", type=Path, default=Path("microtome-out/real-sizes"))
    arguments = parser.parse_args()
    directory = arguments.scratch
    cases = [case for model in arguments.models for case in list_cases(model)]
    if not all((directory / f"{model}-tuned" / "tokenizer.json").exists() for model in arguments.models):
        subprocess.run([sys.executable, SHAPES_SCRIPT, directory], check=True)
    write_inputs(directory)
    os.environ["MICROTOME_CACHE"] = str(directory.resolve() / f"cache-{time.time_ns()}")  # of a graph's names
    try:
        print_command_table(cases, directory, command_names=arguments.only)
    finally:  # a failed command exits, after the table's last row
        if not arguments.only or "serve" in arguments.only:
            print()
            print_view_table(directory, arguments.models)


if __name__ == "__main__":
    main()
