"""Discovered families: what the fused backend reproduces, and what it must leave to the hooked backend."""

from functools import cache

import pytest
import tiny
import torch
from architectures import build_tiny_model
from hooks import assert_close
from transformers.masking_utils import create_chunked_causal_mask
from transformers.models.llama import modeling_llama

import microtome
from microtome import Edit, InputError
from microtome.model import (
    EdgeNodes,
    EdgePatcher,
    EdgeRun,
    LinearizedModel,
    PairedRun,
    Readout,
    Site,
    build_freeze_edits,
)
from microtome.model.discovery import DiscoveredNetwork, discover_fused_network
from microtome.model.discovery.tracing import MismatchError
from microtome.model.norm import Norm

# Multipliers; parallel layers with one norm, some without rotation; sinks and windows; norms without weights.
MODEL_TYPES = ["granite", "cohere2", "gpt_oss", "olmo"]
ROWS = [list(range(0, 39, 3)), list(range(0, 35, 5))]
CPU = [torch.device("cpu")]


@cache
def get_models(model_type):
    reference_model = build_tiny_model(model_type)
    return microtome.load(reference_model, tiny.get_tokenizer(), device="cpu"), reference_model


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_head_edit_matches_hooks(model_type):
    def zero_head(_module, inputs):
        z = inputs[0].unflatten(-1, (4, -1)).clone()  # [row, position, head, d_head]
        z[:, 1:, 2] = 0
        return z.flatten(-2)

    model, reference_model = get_models(model_type)
    logits = model.run(ROWS, edits=Edit.zero("z.1", heads=2)).logits
    assert model.backend == "fused"
    for row, row_logits in zip(ROWS, logits, strict=True):
        with reference_model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(zero_head):
            assert_close(row_logits[: len(row)], reference_model(torch.tensor([row])).logits[0])


def test_head_outputs_and_weights_include_the_multipliers():
    model, _ = get_models("granite")
    trace = model.run(ROWS[:1], ["z.1", "attn_out.1", "resid_pre.0"])
    attention = model.layers[1].attention
    assert attention.output_multiplier == 0.6
    assert_close(trace.head_outputs(1).sum(2) + 0.6 * attention.output_bias, trace["attn_out.1"])
    assert_close(torch.einsum("rphz,hzd->rphd", trace["z.1"], model.weights(1).o), trace.head_outputs(1))
    assert_close(model.embed_tokens(trace.tokens.ids), trace["resid_pre.0"])
    assert_close(trace.final @ model.unembedding_weight.T, trace.logits)
    assert_close(model.unembed_tokens(trace.final[0], torch.tensor([5])), trace.logits[0, :, 5:6])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_linearized_model_matches_autograd(model_type):
    model, _ = get_models(model_type)
    tokens = model.tokenize(ROWS[:1])
    frozen = build_freeze_edits(model, tokens, ["patterns", "norms"])
    sites = ["resid_post.3", "attn_out.1", "mlp_out.1", "mlp_out_raw.1"]
    gradients = model.gradients(tokens, sites, lambda logits: logits[:, 5], frozen)
    linearized = LinearizedModel(model, tokens, [])

    logit_weights = torch.eye(model.vocabulary_size)[5:6]
    assert_close(linearized.backpropagate_logits(logit_weights), gradients["resid_post.3"][:, -1])
    assert_close(linearized.compute_uncapped_logits(torch.tensor([5])), gradients.values)
    raw_gradient = linearized.backpropagate_mlp_output(Site("mlp_out_raw", 1), gradients["mlp_out.1"], slice(None))
    assert_close(raw_gradient, gradients["mlp_out_raw.1"])
    attn_in_gradient = model.gradients(tokens, "attn_in.1", lambda logits: logits[:, 5], frozen)["attn_in.1"]
    scale = linearized.activations[Site("attn_in_scale", 1)]
    expected = model.layers[1].attention.input_norm.fold_into_weight(attn_in_gradient) * scale
    attention = linearized.get_attention(1)
    positions = slice(None)
    z_gradient = attention.backpropagate_to_z(gradients["attn_out.1"], positions)
    value_gradient = attention.apply_transposed_pattern(z_gradient, positions)
    assert_close(attention.backpropagate_from_values(value_gradient, positions), expected)


@pytest.mark.parametrize("model_type", ["granitemoe", "cohere2"])
def test_empty_and_complete_circuits_reproduce_the_two_prompts(model_type):
    model, reference_model = get_models(model_type)
    clean, corrupt = model.tokenize([[0, 3, 6, 9]]), model.tokenize([[0, 4, 7, 9]])
    readout = Readout(clean.last, lambda final, _rows, _positions: model.unembed(final)[:, 5])
    paired_run = PairedRun(model, clean, torch.tensor([[False, True, True, True]]), readout)
    nodes = EdgeNodes(model)
    patcher = EdgePatcher(EdgeRun(nodes, paired_run, clean, corrupt))
    for kept_edge_count, tokens in [(0, corrupt), (nodes.edge_count, clean)]:
        assert_close(patcher.run_circuit(torch.arange(kept_edge_count)), reference_model(tokens.ids).logits[:, -1, 5])


def test_qk_circuit_follows_each_layers_rotation():
    model = microtome.load(build_tiny_model("cohere2", attention_bias=False), tiny.get_tokenizer())
    assert [layer.has_rotary_embedding for layer in model.layers] == [True, False, True, False]
    trace = model.run(ROWS[:1], ["resid_pre", "attn_in_scale", "q", "k"])
    inputs = trace["resid_pre"][:, 0] * trace["attn_in_scale"][:, 0]  # [layer, position, d_model]
    for layer in (0, 1):
        score = inputs[layer, 5] @ model.weights(layer).qk(offset=3)[0].dense() @ inputs[layer, 2]
        assert_close(score, trace["q"][layer, 0, 5, 0] @ trace["k"][layer, 0, 2, 0] / model.d_head**0.5)


def test_window_beyond_the_probe_is_read_from_the_mask():
    reference_model = build_tiny_model("mixtral", sliding_window=20)
    model = microtome.load(reference_model, tiny.get_tokenizer())
    token_ids = torch.arange(30)[None]
    assert model.backend == "fused"
    assert_close(model.run(token_ids).logits, reference_model(token_ids).logits)


def test_chunks_beyond_the_probe_are_rejected(monkeypatch):
    reference_model = build_tiny_model("llama", attention_chunk_size=500)
    monkeypatch.setattr(modeling_llama, "create_causal_mask", create_chunked_causal_mask)
    with pytest.raises(MismatchError, match="neither causal nor a sliding window"):
        DiscoveredNetwork(reference_model, CPU, torch.float32)


def test_position_dependent_scaling_is_rejected(monkeypatch):
    def apply_scaled_rotation(q, k, cos, sin):
        q, k = apply_rotation(q, k, cos, sin)
        return q * (1 + torch.arange(q.shape[2])[:, None] // 1000), k

    apply_rotation = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", apply_scaled_rotation)
    with pytest.raises(MismatchError, match="depends on the positions"):
        DiscoveredNetwork(build_tiny_model("llama"), CPU, torch.float32)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("olmo", {"clip_qkv": 100.0}), ("lfm2", {}), ("deepseek_v32", {}), ("ministral3", {}), ("fuyu", {})],
)
def test_unsupported_behavior_gives_none(model_type, options):
    assert discover_fused_network(build_tiny_model(model_type, **options), CPU, torch.float32) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_discovery_does_not_depend_on_the_dtype(dtype):
    model, reference_model = get_models("granitemoe")
    converted = microtome.load(reference_model, tiny.get_tokenizer(), dtype=dtype)
    assert (converted.backend, converted.sites) == ("fused", model.sites)
    assert converted.layers[0].mlp.output_multiplier == 0.6
    assert converted.summarize_weights().is_equivalent_to(model.summarize_weights())


def test_replaced_weight_takes_effect():
    reference_model = build_tiny_model("granite")
    model = microtome.load(reference_model, tiny.get_tokenizer())
    projection = reference_model.model.layers[0].mlp.down_proj
    projection.weight = torch.nn.Parameter(2 * projection.weight)
    assert_close(model.run(ROWS[:1]).logits, reference_model(torch.tensor(ROWS[:1])).logits)


def test_norm_is_identified_by_behavior():
    class SquaredRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, inputs):
            return super().forward(inputs) * self.weight  # equals its base class while the weight is 1

    with pytest.raises(InputError, match="SquaredRMSNorm is not supported"):
        Norm(SquaredRMSNorm(8))
