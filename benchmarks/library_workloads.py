"""The workloads of functions.py that read files, save results, or call an analysis that has no command."""

import itertools
from functools import partial

import pandas as pd
import torch
from command_runner import read_words
from engine_workloads import GPT2, Workload, load_models, sample_texts

import microtome
from microtome import Dictionary, Edit
from microtome.data.alignment import align_token_ids
from microtome.data.labelled import read_labelled_data
from microtome.data.task_examples import read_examples

FILE_WRITERS = {
    "csv": partial(pd.DataFrame.to_csv, index=False),
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
}
FILE_READERS = {"csv": pd.read_csv, "jsonl": partial(pd.read_json, lines=True), "parquet": pd.read_parquet}


def get_model():
    return load_models(GPT2)[0]


def build_pairs(pair_count):
    return [
        {"clean": f"{text} John gave it to", "corrupt": f"{text} Mary gave it to", "answer": "Mary", "wrong": "John"}
        for text in sample_texts(pair_count, max_word_count=12)
    ]


def prepare_file_reading(directory, suffix, row_count):
    path = directory / f"texts.{suffix}"
    FILE_WRITERS[suffix](pd.DataFrame({"text": sample_texts(row_count), "number": range(row_count)}), path)
    return (
        lambda: [document.text for document in microtome.Source(path)],
        lambda: FILE_READERS[suffix](path)["text"].tolist(),
    )


def prepare_task_loading(directory, pair_count):
    path = directory / "pairs.csv"
    FILE_WRITERS["csv"](pd.DataFrame(build_pairs(pair_count)), path)
    return partial(read_examples, get_model(), path, paired=True)


def prepare_labelled_loading(directory, text_count):
    path = directory / "labelled.csv"
    texts = [f"{index}: {text}" for index, text in enumerate(sample_texts(text_count))]
    FILE_WRITERS["csv"](pd.DataFrame({"text": texts, "label": [index % 2 for index in range(text_count)]}), path)
    return partial(read_labelled_data, get_model(), path)


def prepare_alignment(token_count):
    """Every tenth token is a named position, and the corrupt prompt has two tokens in its place."""
    clean = list(range(token_count))
    corrupt = [token for index in clean for token in ([index] if index % 10 else [-1, -2])]
    return partial(align_token_ids, clean, corrupt, [[position] for position in clean[::10]])


def prepare_completions(text_count):
    texts = sample_texts(text_count)
    return partial(get_model().tokenize, texts, completions=[f" {text}" for text in texts])


def prepare_named_positions(text_count):
    texts = [f"{text} Zanzibar" for text in sample_texts(text_count)]
    return partial(get_model().tokenize, texts, named_positions={"subject": ["Zanzibar"] * text_count})


def prepare_stream(max_tokens):
    return lambda: list(get_model().generate_stream("The cat", record="resid_post.2", max_tokens=max_tokens))


def prepare_bound_edits(edit_count):
    vectors = torch.randn(edit_count, get_model().d_model, generator=torch.Generator().manual_seed(0))
    edits = [Edit.add(f"mlp_out.{index % 6}", vector / 100) for index, vector in enumerate(vectors)]
    return lambda: get_model().bind_edits(edits).run("The cat sat on the")


def prepare_edit_measurement(pair_count):
    edits = microtome.build_ablation_edits(get_model(), heads=["3.1", "4.2"], method="zero")
    return partial(microtome.measure_edits, get_model(), build_pairs(pair_count), {"two heads": edits})


def prepare_patch_stream(pair_count):
    pairs = build_pairs(pair_count)
    return lambda: list(microtome.patch_stream(get_model(), pairs, by="mlp"))


def prepare_composition(head_count):
    heads = [f"{index % 6}.{index // 6}" for index in range(head_count)]
    return partial(microtome.composition, get_model(), heads)


def prepare_attention_explanation(word_count):
    return partial(microtome.explain_attention, get_model(), read_words(word_count), "3.1")


def prepare_active_features(word_count):
    dictionary = Dictionary.of_neurons(get_model(), 2)
    job = partial(microtome.list_active_features, get_model(), read_words(word_count), dictionary)
    job()  # a model's first call samples and caches the text for examples
    return job


def prepare_graph_tracing(word_count):
    return partial(microtome.trace_graph, get_model(), read_words(word_count))


def prepare_token_scoring(text_count):
    rows = [{"text": f"{month} {day}", "label": month} for month in ("May", "June") for day in range(10)]
    probe = microtome.train_probe(get_model(), rows, layers=0, causal_test=False).probe
    texts = sample_texts(text_count)
    return lambda: probe.score_tokens(get_model(), texts).table()


def prepare_activation_loading(directory, text_count):
    output_directory = directory / f"activations{text_count}"
    microtome.collect_activations(get_model(), sample_texts(text_count), "resid_pre.0", None, output_directory)
    return lambda: torch.sum(microtome.load_activations(output_directory)["resid_pre.0"])


def prepare_result_method(directory, method_name, word_count):
    result = microtome.attention(get_model(), read_words(word_count))
    output_directory = directory / f"{method_name}{word_count}"
    result.save(output_directory)
    run_numbers = itertools.count()
    return {
        "table": result.table,
        "to_json": result.to_json,
        "to_html": result.to_html,
        "save": lambda: result.save(output_directory / str(next(run_numbers))),
        "save_figure": lambda: result.save_figure(output_directory / "figure.svg"),
        "load_result": lambda: microtome.load_result(output_directory),
    }[method_name]


def iterate_library_workloads(directory):
    for suffix in FILE_WRITERS:
        prepare_jobs = partial(prepare_file_reading, directory, suffix)
        yield Workload(f"`Source`: {suffix}", "rows", (100, 100_000), prepare_jobs, "pandas")
    # Reading a task runs the model once on each prompt, to choose the spelling of its answers.
    yield Workload("Reading a task", "pairs", (10, 100), partial(prepare_task_loading, directory))
    yield Workload("Reading labelled texts", "texts", (20, 20_000), partial(prepare_labelled_loading, directory))
    yield Workload("Aligning a pair", "tokens", (40, 1000), prepare_alignment)
    yield Workload("`tokenize`, completions", "texts", (10, 5000), prepare_completions)
    yield Workload("`tokenize`, named positions", "texts", (10, 5000), prepare_named_positions)
    yield Workload("`generate_stream`", "new tokens", (4, 48), prepare_stream)
    yield Workload("`bind_edits` and `run`", "edits", (1, 1000), prepare_bound_edits)
    yield Workload("`measure_edits`", "pairs", (4, 64), prepare_edit_measurement)
    yield Workload("`patch_stream`", "pairs", (2, 8), prepare_patch_stream)
    yield Workload("`composition`", "heads", (2, 72), prepare_composition)
    yield Workload("`explain_attention`", "words", (8, 400), prepare_attention_explanation)
    yield Workload("`list_active_features`", "words", (8, 400), prepare_active_features)
    yield Workload("`trace_graph`", "words", (4, 16), prepare_graph_tracing)
    yield Workload("`Probe.score_tokens`", "texts", (1, 256), prepare_token_scoring)
    yield Workload("`load_activations`", "texts", (10, 1000), partial(prepare_activation_loading, directory))
    for name in ("table", "to_json", "to_html", "save", "save_figure", "load_result"):
        prepare_job = partial(prepare_result_method, directory, name)
        # The result's size is quadratic in the prompt's length.
        yield Workload(f"`{name}` of `attention`", "words", (8, 128), prepare_job)
