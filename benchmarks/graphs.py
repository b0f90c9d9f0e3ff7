"""`microtome.graph(check=False)` on gpt2, compared with circuit-tracer on the same files.

python benchmarks/graphs.py PYTHON [--batches 4 8 16] [--per-layer]

circuit-tracer requires transformers 4, so PYTHON is the interpreter of an environment that has it. That interpreter
runs this script too and may predate `lazy import`, so each contender imports its library inside its function.

The transcoder is random, with 12 layers of 2,048 features. The compared answer is every edge weight, followed by the
replacement and completeness scores. circuit-tracer only traces and prunes. `graph` also computes each kept
node's top tokens, the supernodes and their names, and the head loadings.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import DEVICE, compare_contenders

MODEL_NAME = "openai-community/gpt2"
PROMPT = "The capital of the state containing Dallas is the city"
LAYER_COUNT = 12
FEATURE_COUNT = 2048
D_MODEL = 768
# Passes the transcoder's directory to the worker processes.
TRANSCODER_VARIABLE = "MICROTOME_BENCHMARK_TRANSCODER"


def write_transcoder(directory, *, per_layer):
    """Write a random transcoder with `export_dictionary`, so that the comparison also checks the export."""
    import microtome
    from microtome.model import ModelFingerprint, Site
    from microtome.sae.coder import SparseCoder

    model = microtome.load(MODEL_NAME, device="cpu")
    torch.manual_seed(0)
    coders = []
    for layer in range(LAYER_COUNT):
        output_layers = [layer] if per_layer else range(layer, LAYER_COUNT)
        # The encoder inverts the norm's gain and bias, so that every pre-activation has unit variance.
        norm = model.layers[layer].mlp.input_norm
        encoder = torch.randn(FEATURE_COUNT, D_MODEL) / D_MODEL**0.5 / norm.gain
        coder = SparseCoder(
            reads=Site("mlp_in", layer),
            writes=tuple(Site("mlp_out", output_layer) for output_layer in output_layers),
            encoder=encoder,
            encoder_bias=-encoder @ norm.bias,
            decoder=torch.randn(FEATURE_COUNT, len(output_layers) * D_MODEL) / D_MODEL**0.5,
            decoder_bias=torch.randn(D_MODEL) / 10,
            threshold=torch.full((FEATURE_COUNT,), 2.42),
        )
        coders.append(coder)
    transcoder = microtome.Dictionary(tuple(coders), ModelFingerprint("gpt2"))
    microtome.export_dictionary(transcoder, "circuit-tracer", directory)


def prepare_microtome(directory):
    import microtome

    model = microtome.load(MODEL_NAME)
    transcoder = microtome.load_dictionary(directory)

    def build_graph():
        result = microtome.graph(model, PROMPT, transcoder=transcoder, check=False)
        return partial(extract_result_answer, result)

    return build_graph


def prepare_microtome_tracing(directory):
    """Return only the stages that circuit-tracer has too."""
    import microtome
    from microtome.graphs.edges import compute_attribution_matrix
    from microtome.graphs.pruning import prune_graph
    from microtome.graphs.targets import choose_targets
    from microtome.graphs.transcoder_basis import TranscoderBasis

    model = microtome.load(MODEL_NAME)
    transcoder = microtome.load_dictionary(directory)

    def trace_graph():
        basis = TranscoderBasis(model, model.tokenize(PROMPT), transcoder)
        targets = choose_targets(model, PROMPT, basis.linearized.next_logits, target=None, versus=None)
        matrix = compute_attribution_matrix(basis, targets, max_nodes=3000)
        pruned = prune_graph(matrix, node_threshold=0.8, edge_threshold=0.98)
        return partial(extract_matrix_answer, matrix, [pruned.input_fractions["tokens"], pruned.completeness])

    return trace_graph


def extract_result_answer(result):
    from microtome.graphs.state import restore_state

    with restore_state(result, model=None, transcoder=None) as state:
        return extract_matrix_answer(state.matrix, [result.replacement_score, result.completeness_score])


def extract_matrix_answer(matrix, scores):
    """Order the edges as circuit-tracer does: features by layer, position and index, then errors, then tokens."""
    nodes = matrix.nodes
    location_keys = nodes.layers * matrix.columns.sequence_length + nodes.positions
    node_order = (location_keys * FEATURE_COUNT + nodes.indices).argsort().cpu()
    logit_rows = torch.arange(len(node_order), len(matrix.edges))
    all_columns = torch.arange(matrix.columns.column_count)
    rows = torch.cat([node_order, logit_rows])
    columns = torch.cat([node_order, all_columns[matrix.columns.errors], all_columns[matrix.columns.tokens]])
    edges = matrix.edges.cpu()[rows][:, columns]
    return torch.cat([edges.flatten(), torch.tensor(scores)])


def prepare_circuit_tracer(directory, batch_size, *, per_layer):
    from circuit_tracer import ReplacementModel, attribute
    from circuit_tracer.graph import prune_graph
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
    from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set

    options = {"device": DEVICE, "dtype": torch.float32}
    # Not `ln2.hook_normalized`, which includes a LayerNorm's gain and bias in TransformerLens 2.
    hook_names = ("mlp.hook_in", "hook_mlp_out")
    if per_layer:
        paths = {layer: f"{directory}/layer_{layer}.safetensors" for layer in range(LAYER_COUNT)}
        transcoder = load_transcoder_set(
            paths, "random", *hook_names, lazy_encoder=False, lazy_decoder=False, **options
        )
    else:
        transcoder = load_clt(directory, *hook_names, lazy_decoder=False, **options)
    model = ReplacementModel.from_pretrained_and_transcoders("gpt2", transcoder, **options)

    def trace_graph():
        graph = attribute(PROMPT, model, batch_size=batch_size)
        prune_graph(graph)
        return partial(extract_circuit_tracer_answer, graph)

    return trace_graph


def extract_circuit_tracer_answer(graph):
    from circuit_tracer.graph import compute_graph_scores

    feature_count = len(graph.selected_features)
    logit_count = len(graph.logit_targets)
    matrix = graph.adjacency_matrix[:, :-logit_count]
    edges = torch.cat([matrix[:feature_count], matrix[-logit_count:]])
    return torch.cat([edges.flatten().cpu(), torch.tensor(compute_graph_scores(graph))])


def compare_graphs(directory, arguments):
    contenders = {
        "microtome": partial(prepare_microtome, directory),
        "microtome, only tracing and pruning": partial(prepare_microtome_tracing, directory),
    }
    interpreters = {}
    for batch_size in arguments.batches:
        name = f"circuit-tracer, batch {batch_size}"
        contenders[name] = partial(prepare_circuit_tracer, directory, batch_size, per_layer=arguments.per_layer)
        interpreters[name] = arguments.python
    compare_contenders("graph", contenders, tolerance=1e-4, interpreters=interpreters)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--per-layer", action="store_true", help="use per-layer transcoders, not a cross-layer one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if TRANSCODER_VARIABLE not in os.environ:
            os.environ[TRANSCODER_VARIABLE] = directory
            write_transcoder(Path(directory), per_layer=arguments.per_layer)
        compare_graphs(os.environ[TRANSCODER_VARIABLE], arguments)


if __name__ == "__main__":
    main()
