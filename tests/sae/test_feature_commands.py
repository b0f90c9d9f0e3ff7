"""Every `sae` and `clt` command, and `graph`, run in sequence on each other's outputs."""

import json
from pathlib import Path

import tiny
from hooks import assert_close
from playwright.sync_api import expect

import microtome


def write_json_lines(path, texts):
    Path(path).write_text("\n".join(json.dumps({"text": text}) for text in texts))


def test_every_command_runs_and_renders_its_report(run_command, model_directory, open_report):
    write_json_lines("text.jsonl", tiny.generate_documents())
    write_json_lines("topic.jsonl", tiny.generate_documents(40, seed=1))
    labelled_rows = [{"text": text[:30], "label": index % 2} for index, text in enumerate(tiny.generate_documents(40))]
    Path("labelled.json").write_text(json.dumps(labelled_rows))
    corpus = ["--text", "text.jsonl", "--tokens", 2000]
    training = [*corpus, "--width", 64, "--k", 4, "--held-out-tokens", 500]
    model_and_site = [model_directory, "--site", "mlp_out.1"]
    topics = ["--topic", "topic.jsonl", "--other-topic", "text.jsonl"]
    graph_options = ["--transcoder", "clt", "--examples", "browse", "--donor", "one six"]
    # Each key is the command's output directory, which later commands read.
    commands = {
        "sae": ["sae", "train", *model_and_site, *training],
        "z": ["sae", "train", model_directory, "--site", "z.0", "--variant", "jumprelu", *training],
        "transcoder": ["sae", "train", *model_and_site, "--as-transcoder", *training],
        "clt": ["clt", "train", model_directory, *training],
        "oversample": ["sae", "oversample", *model_and_site, *training, *topics, "--labelled", "labelled.json"],
        "eval": ["sae", "eval", "clt", *corpus],
        "browse": ["sae", "browse", "clt", *corpus],
        "neurons": ["sae", "browse", model_directory, "--mlp-layer", 1, *corpus],
        "steer": ["sae", "steer", "z", "one two", "--feature", 3, "--times", "-1,2", "--max-tokens", 3],
        "probe": ["sae", "probe", "transcoder", "--labelled", "labelled.json"],
        "compare": ["sae", "compare", "sae", "oversample/dictionaries/share-0.1-seed-1", *corpus],
        "export": ["sae", "export", "transcoder", "--format", "sparsify"],
        "eval-export": ["sae", "eval", "export/layers.1.mlp", "--text", "text.jsonl", "--tokens", 500],
        "graph": ["graph", model_directory, "one two", *graph_options],
    }
    for output_directory, arguments in commands.items():
        status, _, errors = run_command(*arguments, "--out", output_directory)
        assert status == 0, errors
        page = open_report(microtome.load_result(output_directory))
        expect(page.locator(".findings p").first).not_to_be_empty()
    saved = {directory: json.loads(Path(directory, "result.json").read_text()) for directory in commands}
    assert {"fvu", "l0", "loss_recovered", "dead_fraction"} <= saved["sae"].keys() & saved["eval"].keys()
    assert {"share", "topic_features", "topic_fvu", "general_fvu"} <= saved["oversample"]["doses"][0].keys()
    assert_close(saved["eval-export"]["fvu"], saved["transcoder"]["fvu"], 1e-3)
