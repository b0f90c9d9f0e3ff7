"""Every analysis gives the CPU's float32 results in other dtypes, and on a simulated or real GPU."""

import warnings
from itertools import chain

import pytest
import tiny
import torch
from edited_models import load_hooked
from hooks import assert_close
from sample_inputs import LABELLED_MONTHS, PAIRS
from sample_probes import build_probe
from simulated_gpu import simulate_gpu

import microtome
from microtome.data.corpus import Corpus
from microtome.lens.training.trainer import LensTrainer, LensTrainingConfig
from microtome.model import Edit, Site, precision
from microtome.model.network import assign_weight_devices
from microtome.sae.training.config import DictionaryTrainingConfig
from microtome.sae.training.trainer import DictionaryTrainer

PROMPT = "one two three four"
SMALL = {"tokens": 3000, "width": 32, "k": 4, "held_out_tokens": 500}
LABELLED = [{"text": text, "label": str(len(text) > 300)} for text in tiny.generate_documents(60)]


def summarize_circuit(result):
    """The strongest edges' scores, and the faithfulness of every circuit that was run."""
    return [*(abs(edge.score) for edge in result.edges[:5]), *(size.faithfulness.value for size in result.curve[-1:])]


def measure_component_edits(model):
    """The effects of ablating heads and features, and of a circuit that lacks one MLP."""
    circuit = microtome.circuit(model, PAIRS, edges=10**6, points=1).exclude_nodes("mlp.1", "1.0")
    dictionary = tiny.build_autoencoder("gemma2")
    edits = {
        "ablation": microtome.build_ablation_edits(model, heads=["1.1"], features=[0, 1], dictionary=dictionary),
        "circuit": circuit.build_edits(model, PAIRS),
    }
    return microtome.measure_edits(model, PAIRS, edits).effect


def compare_with_edited_model(model):
    """The mean KL divergence, the top component's effect and the activation differences."""
    edited_model = model.bind_edits(Edit.zero("mlp_out.1"))
    dictionary = tiny.build_autoencoder("gemma2")
    result = microtome.compare_models(model, edited_model, tiny.generate_documents(3), dictionary=dictionary)
    return [result.mean_kl.value, result.top_components[0].effect, *result.text_activations.by_site["resid_post"]]


def summarize_trained_probe(model):
    """The class separation, the effect of addition and the nearest feature's cosine, from a run with a scan."""
    options = {"dictionary": tiny.build_autoencoder("gemma2"), "scan_text": tiny.generate_documents(2)}
    result = microtome.train_probe(model, LABELLED_MONTHS, layers=1, pooling="mean", **options)
    nearest_feature = result.interpretation.directions[0].nearest_features[0]
    return [float(result.probe.separations[0]), result.causal_test.addition.effect.value, nearest_feature.cosine]


def summarize_graph(result):
    """The strongest edges, and the largest measured effects of ablating a node."""
    changes = [abs(ablation.outcome.change) for ablation in result.ablations if ablation.kind == "top"]
    return [*sorted(abs(result.weights).tolist())[-5:], *sorted(changes)[-3:]]


def summarize_comparison(result):
    """The cosines between two different dictionaries, and how often the listed features fire."""
    frequencies = [feature.frequency for match in chain(*result.changes.shown.values()) for feature in match.after]
    return [*result.changes.cosines, 10 * max(frequencies)]


ANALYSES = {
    "heads": lambda model, _: microtome.find_heads(model, samples=2).scores.induction,
    "patch": lambda model, _: microtome.patch(model, PAIRS, method="relp").check.exact[:1],
    "patch exactly": lambda model, _: microtome.patch(model, PAIRS, by="head-position", metric="kl").effect,
    "paths": lambda model, _: microtome.patch(model, PAIRS, into=["2.1.q", "logits"]).effect,
    "direct": lambda model, _: microtome.direct(model, PAIRS).effect,
    "attention": lambda model, _: microtome.attention(model, PROMPT).patterns.weights.astype(float),
    "attention explanation": lambda model, _: (
        microtome.explain_attention(model, PROMPT, "2.1", key_position=2).table().sort_index().to_numpy()
    ),
    "ablate": lambda model, _: microtome.ablate(model, PAIRS).effect,
    "circuit": lambda model, _: summarize_circuit(microtome.circuit(model, PAIRS, edges=60)),
    "edits": lambda model, _: measure_component_edits(model),
    "diff": lambda model, _: compare_with_edited_model(model),
    "train probe": lambda model, _: summarize_trained_probe(model),
    "successor": lambda model, _: microtome.successor(model, components=2).scores.ablation,
    "lens show": lambda model, _: microtome.show_lens(model, PROMPT).grids["logit"].entropy,
    "lens train": lambda model, out: (
        microtome.train_lens(model, tiny.generate_documents(), tokens=2000, out=out).held_out_kl.tuned
    ),
    "sae": lambda model, out: microtome.train_sae(model, "z.1", tiny.generate_documents(), out=out, **SMALL).fvu,
    "clt": lambda model, out: (
        microtome.train_clt(model, tiny.generate_documents(), out=out, variant="jumprelu", **SMALL).fvu
    ),
    "browse": lambda model, _: (
        microtome.browse(
            model, tiny.build_autoencoder("gemma2"), tiny.generate_documents(), tokens=999
        ).examples.frequencies
    ),
    "compare": lambda model, _: summarize_comparison(
        microtome.compare(
            model,
            tiny.build_autoencoder("gemma2"),
            tiny.build_autoencoder("gemma2", seed=2),
            tiny.generate_documents(),
            tokens=500,
        )
    ),
    "probe": lambda model, _: (
        microtome.probe(model, tiny.build_autoencoder("gemma2"), LABELLED).accuracy["top 1"].value
    ),
    "oversample": lambda model, out: (
        microtome.oversample(
            model, "resid_post.1", tiny.generate_documents(), tiny.generate_documents(seed=1), out=out, seeds=1, **SMALL
        )
        .doses[-1]
        .general_fvu
    ),
    "steer": lambda model, _: (
        microtome.steer(model, tiny.build_autoencoder("gemma2"), PROMPT, 3, times=0, text=[PROMPT * 50], max_tokens=2)
        .steered[0]
        .kl
    ),
    "steer with probe": lambda model, _: (
        microtome.steer_with_probe(model, build_probe(model), PROMPT, strengths=1, max_tokens=1, temperature=0)
        .steered[0]
        .probe.shift.value
    ),
    "graph": lambda model, _: summarize_graph(
        microtome.graph(model, PROMPT, transcoder=tiny.build_transcoder("gemma2", skip=True), max_nodes=30)
    ),
    # An automatic baseline is sampled, so rounding could select another one.
    "neurons": lambda model, _: summarize_graph(
        microtome.graph(model, PROMPT, baseline_prompt=PROMPT.replace("two", "ten"), max_nodes=30)
    ),
}


def require_gpus(count):
    gpu_count = torch.cuda.device_count()
    return pytest.mark.skipif(gpu_count < count, reason=f"This needs {count} CUDA GPU, and there are {gpu_count}")


@pytest.fixture(params=["simulated", pytest.param("real", marks=require_gpus(1))])
def gpu(request):
    """Within the test, there is a "cuda". The value counts how often a job makes the host wait for it."""

    def count_real_synchronizations(job):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            job()
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(item.message) for item in caught)

    if request.param == "real":
        yield count_real_synchronizations
    else:
        with simulate_gpu() as simulated:
            yield simulated.count_synchronizations


def load_model(family, device, dtype="float32"):
    return microtome.load(tiny.get_reference_model(family), tiny.get_tokenizer(), device=device, dtype=dtype)


@pytest.fixture(scope="module")
def expected_values(tmp_path_factory):
    return {name: run(tiny.get_model("gemma2"), tmp_path_factory.mktemp("plain")) for name, run in ANALYSES.items()}


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", "float64", 0.01),
        ("cpu", "bfloat16", 0.15),
        pytest.param("cuda", "bfloat16", 0.15, marks=require_gpus(1)),
        pytest.param("cuda:0,cuda:1", "float32", 0.01, marks=require_gpus(2)),
        pytest.param("mps", "float32", 0.01, marks=pytest.mark.skipif(not torch.mps.is_available(), reason="No MPS")),
    ],
)
def test_results_match_float32_on_cpu(analysis, device, dtype, tolerance, expected_values, tmp_path):
    assert_close(
        ANALYSES[analysis](load_model("gemma2", device, dtype), tmp_path), expected_values[analysis], tolerance
    )


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("devices", ["cuda", "cuda,cpu"])
def test_results_match_cpu_on_one_or_several_devices(analysis, devices, expected_values, gpu, tmp_path):
    assert_close(ANALYSES[analysis](load_model("gemma2", devices), tmp_path), expected_values[analysis], 0.01)


def test_automatic_baseline_is_the_same_on_a_gpu(gpu):
    graphs = [microtome.trace_graph(load_model("gemma2", device), PROMPT, max_nodes=5) for device in ("cuda", "cpu")]
    assert graphs[0].baseline.token_ids == graphs[1].baseline.token_ids


def test_toy_model_is_the_same_on_a_gpu(gpu):
    results = [microtome.toy(3, density=0.3, starts=2, steps=30, device=device) for device in ("cuda", "cpu")]
    assert_close(results[0].weights, results[1].weights, 0.01)


def test_simulated_gpu_refuses_float64():
    with simulate_gpu(), pytest.raises(AssertionError, match="no float64"):
        torch.ones(2, device="cuda").double()


def test_devices_cannot_be_mixed(gpu):
    gpu_tensor = load_model("gpt2", "cuda").run(PROMPT).resid
    for mistake in (
        lambda: gpu_tensor + torch.ones(32),
        gpu_tensor.numpy,
        lambda: torch.ones(2)[gpu_tensor.long() * 0],
    ):
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            mistake()
    assert gpu(lambda: gpu_tensor[torch.tensor([0])]) == gpu(gpu_tensor.cpu) == 1


def test_only_projections_are_assigned_to_other_devices():
    layers = tiny.get_reference_model("gpt2").transformer.h
    weight_devices = assign_weight_devices(layers, ["first", "second"])
    devices_by_layer = [
        {name: weight_devices.get(id(weight)) for name, weight in layer.named_parameters()} for layer in layers
    ]
    assert [item["mlp.c_fc.bias"] for item in devices_by_layer] == ["first", "first", "second"]
    assert {name for name, device in devices_by_layer[2].items() if not device} == {
        f"ln_{n}.{p}" for n in "12" for p in ("weight", "bias")
    }


def test_logits_and_generation_are_the_same_in_every_family(family, gpu):
    model, cpu_model = load_model(family, "cuda"), load_model(family, "cpu")
    prompts, edit = [PROMPT * 4, "one"], Edit.add("resid_pre.1", torch.ones(32))
    assert_close(model.run(prompts, edits=edit).logits, cpu_model.run(prompts, edits=edit).logits)
    assert model.generate(prompts, edit, max_tokens=5) == cpu_model.generate(prompts, edit, max_tokens=5)


@pytest.mark.parametrize("backend", ["fused", "hooked"])
def test_generation_trace_under_edits_equals_that_on_the_cpu(wiring, backend, gpu):
    def generate_on_device(device):
        is_fused = backend == "fused"
        model = load_model(wiring, device) if is_fused else load_hooked(tiny.get_reference_model(wiring), device=device)
        model = model.bind_edits(Edit.zero("k.0", heads=1, positions="prompt"))
        edits = [
            Edit.add("resid_pre.1", torch.ones(32), positions="completion"),
            Edit.mask_attention(1, query_positions="completion", key_positions="prompt"),
        ]
        options = {"record": ["pattern.1", "z.2"], "max_tokens": 4, "temperature": 0.5}
        trace = model.generate_trace([PROMPT, "one"], edits, **options)
        streamed_token = next(model.generate_stream([PROMPT, "one"], edits, **options))
        reply_log_probs = microtome.sweep(model, trace.tokens, [edits], trace.create_readout(model)).values
        assert trace["z.2"].device.type == device
        values = [*trace.log_probs, *trace.tensors.values(), *streamed_token.activations.values(), reply_log_probs]
        return trace.token_ids, values

    token_ids, values = generate_on_device("cuda")
    expected_token_ids, expected_values = generate_on_device("cpu")
    assert token_ids == expected_token_ids
    for actual, expected in zip(values, expected_values, strict=True):
        assert_close(actual, expected)


def test_inner_loops_never_wait_for_the_gpu(wiring, gpu):
    model, site = load_model(wiring, "cuda"), Site("resid_post", 1)
    edits = [Edit.zero(f"z.{index % 3}", heads=index % 4, positions=index % 5) for index in range(20)]
    assert gpu(lambda: microtome.sweep(model, PROMPT, edits, lambda logits: logits[:, 0])) == 1  # for the answer

    trainer = DictionaryTrainer([(site, (site,))], {site: 32}, DictionaryTrainingConfig(4096, 4, 10, 64), model.device)
    assert gpu(lambda: trainer.train_step(0, {site: model.run([PROMPT, "one"], site)[site].flatten(0, 1)})) == 0

    rows, _ = Corpus(model, microtome.Source(tiny.generate_documents())).read_training_rows(1000)
    lens = LensTrainer(model, rows, LensTrainingConfig(10, 2, 1e-3, 0))
    lens.initialize_translators()
    assert gpu(lambda: lens.train_step(0)) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_matmul_is_close_and_ends_with_its_context(family, device, gpu, monkeypatch):
    monkeypatch.setattr(precision, "_MIN_BFLOAT16_DIM", 0)
    if precision.select_training_dtype(torch.device(device), 32) != torch.bfloat16:
        pytest.skip("This processor does not multiply in bfloat16")
    model, sites = load_model(family, device), ["z", "neurons", "mlp_out"]
    exact = model.run(PROMPT, sites).tensors
    with model.enable_bfloat16_matmul("all"):
        rounded = model.run(PROMPT, sites).tensors
    assert all(0 < (rounded[site] - values).norm() / values.norm() < 0.1 for site, values in exact.items())
    assert torch.equal(model.run(PROMPT, sites)["mlp_out.2"], exact["mlp_out", 2])


@pytest.mark.parametrize("variant", ["topk", "batchtopk", "relu", "jumprelu"])
def test_training_in_bfloat16_reaches_the_same_fvu(variant, gpu, monkeypatch, tmp_path):
    def train_and_get_fvu(device, name):
        model = load_model("gpt2", device)
        return microtome.train_clt(model, tiny.generate_documents(), out=tmp_path / name, variant=variant, **SMALL).fvu

    exact = train_and_get_fvu("cpu", "exact")
    monkeypatch.setattr(precision, "_MIN_BFLOAT16_DIM", 0)
    assert_close([train_and_get_fvu("cpu", "rounded"), train_and_get_fvu("cuda", "there")], [exact] * 2, 0.03)
