"""The hooked backend equals the fused one where both apply, and plain hooks on transformers' models elsewhere."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import pytest
import tiny
import torch
from architectures import build_tiny_model
from edited_models import load_hooked
from hooks import assert_close

import microtome
from microtome import Edit, InputError, Readout
from microtome.model import PairedRun, Read

ROWS = [[0, *range(40, 53)], [0, 40, 41, 42, 300], [0, 40, 41, 90, 91, 92, 93, 94, 95]]
# Gemma 4's last two layers then reuse earlier keys and values, so no layer can be skipped.
CONFIG_OVERRIDES = {"gemma4_text": {"num_kv_shared_layers": 2}}


@cache
def get_backends(family):
    """The hooked and the fused model of one built-in family."""
    return load_hooked(tiny.get_reference_model(family)), tiny.get_model(family)


@cache
def get_models(model_type):
    """The hooked model and transformers' own."""
    reference_model = build_tiny_model(model_type, **CONFIG_OVERRIDES.get(model_type, {}))
    return load_hooked(reference_model), reference_model


def corrupt_activations(activations):
    return activations.flip(-1) * 0.7


def select_logits(logits):
    return logits[:, :9]


def compute_logit_difference(logits):
    return logits[:, 5] - logits[:, 6]


def run_rows_singly(reference_model):
    with torch.no_grad():
        return torch.stack([reference_model(torch.tensor([row]), use_cache=False).logits[0, -1] for row in ROWS])


@pytest.mark.parametrize("wiring", tiny.WIRINGS)
def test_recordings_edits_and_gradients_equal_the_fused_backend(wiring):
    hooked, fused = get_backends(wiring)
    missing_names = {site.name for site in set(fused.sites) - set(hooked.sites)}
    assert missing_names == ({"q_resid", "k_resid"} if wiring == "olmo2" else set())  # they pass through a norm

    actual, expected = (model.gradients(ROWS, hooked.sites, compute_logit_difference) for model in (hooked, fused))
    for site in hooked.sites:
        assert_close(actual.activations[site], expected.activations[site])
        assert_close(actual[site], expected[site], 2e-3)
    edits = [Edit.apply(site, corrupt_activations, positions=[2, -1]) for site in hooked.sites if site.layer == 1]
    assert_close(*(microtome.sweep(model, ROWS, edits, select_logits).values for model in (hooked, fused)))


@pytest.mark.parametrize("wiring", tiny.WIRINGS)
def test_relp_gradients_equal_the_fused_backend(wiring):
    gradients = []
    for model in get_backends(wiring):
        with model.enable_relp_gradients():
            gradients.append(model.gradients(ROWS, ["resid_pre", "neurons"], compute_logit_difference))
    for name in ("resid_pre", "neurons"):
        assert_close(gradients[0][name], gradients[1][name], 2e-3)


def test_relp_is_refused_for_an_unknown_mixer():
    with pytest.raises(InputError, match="RelP"), get_models("jamba")[0].enable_relp_gradients():
        pass


@pytest.mark.parametrize("name", ["q", "k", "v", "pattern", "v_resid", "neurons", "resid_mid"])
def test_generation_under_edits_equals_the_fused_backend(name):
    """Gemma 2's sliding window is shorter than the prompts, so transformers' cache drops keys."""
    edits = [Edit.apply(name, lambda values: values.square() * 3, positions=slice(2, None))]
    hooked, fused = get_backends("gemma2")
    expected = fused.generate(ROWS, edits=edits, max_tokens=6)
    assert hooked.generate(ROWS, edits=edits, max_tokens=6) == expected
    assert fused.generate(ROWS, max_tokens=6) != expected


def test_partial_runs_reads_weights_and_paired_runs_equal_the_fused_backend():
    def compute_results(model):
        resid = model.run(ROWS, stop=1, record="resid_post.0")["resid_post.0"]
        edit = Edit.apply("mlp_out.2", lambda values, attn_in: values + attn_in, reads=[Read("attn_in.1")])
        tokens = model.tokenize(ROWS)
        readout = Readout(tokens.last, lambda final, _rows, _positions: final[:, 0])
        paired_run = PairedRun(model, tokens, tokens.non_padding_mask & (torch.arange(14) > 2), readout)
        paired_output = paired_run.compute_gradients(tokens, model.find_sites("z.0"))
        weights = model.weights(1)
        return [
            model.run(ROWS, edits=edit, start=1, resid=resid * 2).next_logits,
            paired_output.values,
            *paired_output.gradients.values(),
            weights.qk().dense(),
            weights.ov.dense(),
            model.layers[1].mlp.compute_neurons(resid),
        ]

    for actual, expected in zip(*map(compute_results, get_backends("gpt2")), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("model_type", "site", "module_name", "is_input"),
    [
        ("jamba", "attn_in.0", "model.layers.0.mamba", True),
        ("jamba", "attn_out.2", "model.layers.2.mamba", False),
        ("jamba", "mlp_out.1", "model.layers.1.feed_forward", False),
        ("bloom", "attn_out.1", "transformer.h.1.self_attention.dense", False),
        ("bloom", "mlp_in.1", "transformer.h.1.mlp", True),
        ("opt", "mlp_in.1", "model.decoder.layers.1.fc1", True),
        ("gptj", "attn_in.1", "transformer.h.1.attn", True),  # the MLP shares the norm, and must not see the edit
        ("gemma4_text", "resid_post.0", "model.layers.0", False),
        ("qwen4_text", "resid_post.1", "model.layers.1", False),  # the head reduces several streams to one
    ],
)
def test_edit_equals_a_plain_hook(model_type, site, module_name, is_input):
    def edit_input(_module, arguments, keywords):
        if arguments:
            return (corrupt_activations(arguments[0]), *arguments[1:]), keywords
        return arguments, keywords | {"hidden_states": corrupt_activations(keywords["hidden_states"])}

    model, reference_model = get_models(model_type)
    module = reference_model.get_submodule(module_name)
    if is_input:
        hook = module.register_forward_pre_hook(edit_input, with_kwargs=True)
    else:
        hook = module.register_forward_hook(lambda _module, _arguments, output: corrupt_activations(output))
    with hook:
        expected = run_rows_singly(reference_model)
    edit = Edit.apply(site, corrupt_activations, positions=slice(0, None))
    assert_close(model.run(ROWS, edits=edit).next_logits, expected)
    assert not torch.allclose(model.run(ROWS).next_logits, expected, atol=1e-3)


@pytest.mark.parametrize("model_type", ["jamba", "bloom", "gemma4_text"])
def test_sweep_of_every_site_equals_single_runs(model_type):
    model, _ = get_models(model_type)
    assert model.network.can_resume == (model_type != "gemma4_text")
    sites = [site for site in model.sites if site.layer in (1, 2)]
    edits = [Edit.apply(site, corrupt_activations, positions=[2, -2]) for site in sites]
    expected = [select_logits(model.run(ROWS, edits=edit).next_logits) for edit in edits]
    assert_close(microtome.sweep(model, ROWS, edits, select_logits).values, torch.stack(expected))


def test_sweep_skips_earlier_layers_and_the_feed_forward_blocks_of_earlier_positions():
    model, _ = get_models("jamba")
    layers = model.network.stack.layers
    mlp_type = type(layers[0].feed_forward)
    with patch.object(mlp_type, "forward", autospec=True, side_effect=mlp_type.forward) as forward:
        model = load_hooked(get_models("jamba")[1])
        forward.reset_mock()
        microtome.sweep(model, ROWS[:1], Edit.zero("attn_out.2", positions=-2), select_logits)
    # The dense MLPs are in layers 0 and 2. The first two calls are the baseline.
    assert [call.args[1].shape[1] for call in forward.call_args_list] == [14, 14, 2]


def test_expert_outputs_sum_to_the_block_output():
    model, _ = get_models("jamba")
    trace = model.run(ROWS, ["expert_out.1", "mlp_out.1"])
    assert_close(trace["expert_out.1"].sum(2), trace["mlp_out.1"])
    assert_close(*(model.run(ROWS, edits=Edit.zero(site)).next_logits for site in ("expert_weights.1", "mlp_out.1")))


def test_gradient_through_a_recurrent_mixer_and_experts_equals_a_finite_difference():
    model = load_hooked(build_tiny_model("qwen3_next"), torch.float64)
    gradients = model.gradients(ROWS, "attn_in.0", compute_logit_difference)

    def measure_scaled(factor):
        edit = Edit.apply("attn_in.0", lambda values: values * factor, positions=slice(0, None))
        return compute_logit_difference(model.run(ROWS, edits=edit).next_logits)

    expected = (measure_scaled(1.0001) - measure_scaled(0.9999)) / 0.0002
    assert_close((gradients["attn_in.0"] * gradients.activations["attn_in.0"]).sum((1, 2)), expected, 0.03)


def test_a_projection_that_adds_the_stream_is_not_taken_for_a_feed_forward_block():
    model, reference_model = get_models("megatron-bert")
    outputs = []
    projection = reference_model.bert.encoder.layer[1].output.dense
    with projection.register_forward_hook(lambda _module, _arguments, output: outputs.append(output)):
        reference_model(torch.tensor(ROWS[:1]))
    assert_close(model.run(ROWS[:1], "mlp_out.1")["mlp_out.1"], outputs[0])


@pytest.mark.parametrize("model_type", ["jamba", "bloom"])
def test_generation_equals_transformers_and_runs_each_token_once(model_type):
    model, reference_model = get_models(model_type)
    token_counts = []

    def count_tokens(resid):
        token_counts.append(len(resid))
        return resid

    edit = Edit.apply("resid_pre.1", count_tokens, positions=slice(0, None))
    completions = model.generate(ROWS, edits=edit, max_tokens=5)
    # A row that shares its cache with a longer one runs fewer than `max_tokens` tokens of padding after its end.
    padding_count = sum(token_counts) - sum(len(row) + 4 for row in ROWS)
    assert 0 <= padding_count < 5 * (len(ROWS) - 1)
    for row, completion in zip(ROWS, completions, strict=True):
        ids = torch.tensor([row])
        expected = reference_model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False, eos_token_id=None
        )
        assert completion == tiny.get_tokenizer().decode(expected[0, len(row) :])
    with patch.object(model.network, "cache_mode", None):
        assert model.generate(ROWS, max_tokens=5) == completions


def test_bidirectional_model_is_refused_by_name():
    reference_model = build_tiny_model("bert", is_decoder=False)
    with pytest.raises(InputError, match=r"'bert' is not supported: it is not causal"):
        load_hooked(reference_model)


def test_loading_leaves_the_source_unchanged_if_the_model_rescales_its_weights():
    reference_model = build_tiny_model("rwkv", rescale_every=2)
    weights = copy.deepcopy(reference_model.state_dict())
    with pytest.raises(InputError, match="the input of layer 2 is not the output of layer 1"):
        load_hooked(reference_model)
    assert all(torch.equal(weight, weights[name]) for name, weight in reference_model.state_dict().items())


def test_non_finite_activation_names_its_source():
    reference_model = build_tiny_model("bloom")
    model = load_hooked(reference_model)
    reference_model.transformer.h[2].mlp.dense_h_to_4h.weight.data[0, 0] = torch.nan
    for run_model in (model.run, model.generate):
        with pytest.raises(InputError, match=r"neurons\.2.*dense_h_to_4h"):
            run_model(ROWS)


def test_model_can_be_pickled_shared_by_threads_and_called_by_an_edit():
    model = pickle.loads(pickle.dumps(get_models("jamba")[0]))

    def run_nested(values):
        model.run(ROWS[:1], edits=Edit.zero("q.1"))
        return values * 2

    def run_edit(site):
        return model.run(ROWS, edits=Edit.apply(site, run_nested)).next_logits

    sites = ["attn_out.0", "pattern.1", "router_logits.1", "neurons.2"]
    with ThreadPoolExecutor(len(sites)) as executor:
        for site, logits in zip(sites, executor.map(run_edit, sites), strict=True):
            assert_close(logits, model.run(ROWS, edits=Edit.apply(site, lambda values: values * 2)).next_logits)
