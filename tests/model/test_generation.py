"""`generate_trace` and `generate_stream`, against transformers under plain hooks."""

import copy
import io
from random import Random
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from architectures import build_tiny_model
from edited_models import get_model_on_backend, load_hooked, sample_tensor
from hooks import assert_close, build_assignment, run_with_hooks

import microtome
from microtome import Edit, InputError
from microtome.model import batching, generation

ROWS = [[0, 40, 41, 42, 43, 44, 45], [0, 40, 300], [0, 90, 91]]
VECTOR = sample_tensor(32)


@pytest.fixture(params=["fused", "hooked"])
def backend(request):
    return request.param


def select_reply_log_probs(logits, prompt_ids, reply_ids):
    """[reply token], from the `logits` of a prompt and its reply."""
    predictions = logits[len(prompt_ids) - 1 : len(prompt_ids) + len(reply_ids) - 1].log_softmax(-1)
    return predictions[torch.arange(len(reply_ids)), reply_ids]


def replace_end_tokens(model, end_token_ids):
    model = copy.copy(model)
    model._end_token_ids = set(end_token_ids)
    return model


def assert_equals_one_run(model, trace, edits=()):
    """Check the recordings and log probabilities of `trace` against one uncached pass over its tokens."""
    expected = model.run(trace.tokens, list(trace.tensors), edits)
    for site in trace:
        assert_close(trace[site], expected[site])
    for row, reply_ids in enumerate(trace.token_ids):
        prompt_ids = trace.tokens.get_row(row)[: trace.tokens.prompt_lengths[row]]
        assert_close(trace.log_probs[row], select_reply_log_probs(expected.logits[row], prompt_ids, reply_ids))


def test_log_probs_and_patterns_equal_transformers(family):
    # Longrope changes every position's rotation beyond 12 tokens. The next test covers that.
    trace = tiny.get_model(family).generate_trace(ROWS, record="pattern", max_tokens=5, temperature=0.7)
    for row, (prompt_ids, reply_ids) in enumerate(zip(ROWS, trace.token_ids, strict=True)):
        token_ids = prompt_ids + reply_ids
        expected = tiny.get_reference_model(family)(torch.tensor([token_ids]), output_attentions=True)
        patterns = trace["pattern"][:, row, : len(token_ids), :, : len(token_ids)]  # [layer, query, head, key]
        assert trace.tokens.get_row(row) == token_ids
        assert_close(trace.log_probs[row], select_reply_log_probs(expected.logits[0], prompt_ids, reply_ids))
        assert_close(patterns, torch.cat(expected.attentions).transpose(1, 2))


def test_recording_has_the_activations_that_predicted_each_token_when_rope_frequencies_change():
    trace = tiny.get_model("phi3").generate_trace(ROWS, record="resid_post.1", max_tokens=8)
    for row, prompt_ids in enumerate(ROWS):
        token_ids = trace.tokens.get_row(row)
        for length in range(len(prompt_ids), len(token_ids)):
            logits, recordings = run_with_hooks(
                tiny.get_reference_model("phi3"), token_ids[:length], record=["resid_post.1"]
            )
            assert_close(trace["resid_post.1"][row, length - 1], recordings["resid_post.1"][-1])
            assert_close(trace.log_probs[row][length - len(prompt_ids)], logits[-1].log_softmax(-1).max())


@pytest.mark.parametrize("is_bound", [False, True])
def test_prompt_and_completion_edits_equal_plain_hooks(wiring, backend, is_bound):
    model = get_model_on_backend(wiring, backend)
    edits = [Edit.zero("v.0", heads=1, positions="prompt"), Edit.add("mlp_out.1", VECTOR, positions="completion")]
    call_edits = edits
    if is_bound:
        model = model.bind_edits(edits)
        call_edits = []
    trace = model.generate_trace(ROWS, call_edits, record=["mlp_out.1", "z.2"], max_tokens=4)
    sweep = microtome.sweep(model, trace.tokens, [call_edits], trace.create_readout(model), per_token=True)
    assert trace.texts == model.generate(ROWS, call_edits, max_tokens=4)
    assert_close(sweep.by_token.values[0], torch.cat(trace.log_probs))

    for row, (prompt_ids, reply_ids) in enumerate(zip(ROWS, trace.token_ids, strict=True)):
        token_ids = prompt_ids + reply_ids
        is_completion = torch.arange(len(token_ids))[:, None] >= len(prompt_ids)
        changes = {
            "v.0": build_assignment((slice(1, len(prompt_ids)), 1), 0),
            "mlp_out.1": lambda values, mask=is_completion: values + mask * VECTOR,
        }
        logits, recordings = run_with_hooks(tiny.get_reference_model(wiring), token_ids, changes, record=["z.2"])
        assert reply_ids == logits[len(prompt_ids) - 1 : -1].argmax(-1).tolist()
        assert_close(trace.log_probs[row], select_reply_log_probs(logits, prompt_ids, reply_ids))
        for site in ("mlp_out.1", "z.2"):
            assert_close(trace[site][row, : len(token_ids)], recordings[site])


@pytest.mark.parametrize("seed", range(3))
def test_every_site_equals_one_run_when_rows_finish_at_different_steps(backend, seed):
    random = Random(seed)
    model = replace_end_tokens(get_model_on_backend("gemma2", backend), range(0, len(tiny.get_tokenizer()), 4))
    rows = [random.choices(range(3, 300), k=random.choice([1, 4, 7])) for _ in range(8)]
    edits = [
        Edit.mask_attention([0, 2], query_positions="completion", key_positions="prompt", heads=1),
        Edit.add("k.1", sample_tensor(2, 6), positions="last"),
        Edit.zero("attn_out.1", positions="first", rows=[1, 5]),
    ]
    prompts = model.tokenize(rows, named_positions={"first": 0})
    trace = model.generate_trace(prompts, edits, record=model.sites, max_tokens=5, temperature=1, seed=seed)
    assert len({len(reply_ids) for reply_ids in trace.token_ids}) > 2
    assert trace.finish_reasons == ["length" if len(reply_ids) == 5 else "stop" for reply_ids in trace.token_ids]
    assert_equals_one_run(model, trace, edits)


@pytest.mark.parametrize("model_type", ["jamba", "bloom", "mixtral"])
@pytest.mark.parametrize("has_cache", [True, False])
def test_hooked_architectures_record_every_site(model_type, has_cache):
    model = load_hooked(build_tiny_model(model_type))
    if not has_cache:
        model.network.cache_mode = None
    assert_equals_one_run(model, model.generate_trace(ROWS, record=model.sites, max_tokens=3))


def count_layer_inputs(token_counts):
    """Return an edit that appends to `token_counts` the number of tokens in each pass."""

    def count_tokens(resid):
        token_counts.append(len(resid))
        return resid

    return Edit.apply("resid_pre.1", count_tokens, positions=slice(0, None))


@pytest.mark.parametrize("record", [[], ["pattern.1", "resid_post.2"]])
def test_common_prefixes_run_once(record, monkeypatch):
    model = get_model_on_backend("qwen2", "fused")
    embed_tokens = Mock(wraps=model.network.embed_tokens)
    monkeypatch.setattr(model.network, "embed_tokens", embed_tokens)
    rows = [[0, 40, 41, 42], [0, 40, 41, 42], [0, 40], [0, 40, 41, 50, 51]]
    edit = Edit.add("k.0", sample_tensor(model.n_kv_heads, model.d_head))
    trace = model.generate_trace(rows, edit, record=record, max_tokens=4, temperature=1)
    assert embed_tokens.call_args_list[0].args[0].tolist() == [0, 40, 41, 42, 50, 51]
    assert trace.token_ids[0] != trace.token_ids[1]
    assert_equals_one_run(model, trace, edit)


@pytest.mark.parametrize("is_bound", [False, True])
def test_copies_of_a_prompt_get_independent_noise(is_bound):
    model = get_model_on_backend("qwen2", "fused")
    edit = Edit.apply("resid_pre.1", lambda resid: resid + torch.randn_like(resid))
    model, edits = (model.bind_edits(edit), []) if is_bound else (model, [edit])
    first, second = model.generate_trace([ROWS[0]] * 2, edits, record="resid_pre.1", max_tokens=1)["resid_pre.1"]
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("model_type", ["jamba", "bloom", "mamba"])
def test_hooked_prompts_of_mixed_lengths_share_passes(model_type):
    random = Random(0)
    model = load_hooked(build_tiny_model(model_type))
    model = replace_end_tokens(model, range(0, model.vocabulary_size, 8))
    rows = [random.choices(range(3, 300), k=length) for length in (3, 1, 6, 2, 5, 4, 8, 11)]
    token_counts = []
    edits = [count_layer_inputs(token_counts), Edit.zero("resid_post.0", positions=-1, rows=[2, 4])]
    trace = model.generate_trace(rows, edits, max_tokens=6, temperature=1)
    assert len(token_counts) <= 2 * 11  # two groups, where one for each length would take up to 48 passes
    # A recording makes each length a group of its own.
    expected = model.generate_trace(rows, edits, record="resid_post.0", max_tokens=6, temperature=1)
    assert trace.token_ids == expected.token_ids
    assert set(trace.finish_reasons) == {"stop", "length"}
    assert_equals_one_run(model, trace, edits)


def test_long_reply_runs_each_token_once_and_outgrows_the_initial_cache(backend):
    model = get_model_on_backend("qwen2", backend)
    token_counts = []
    edit = count_layer_inputs(token_counts)
    trace = model.generate_trace(ROWS[:2], edit, record="z.2", max_tokens=40, temperature=1)
    assert trace.finish_reasons == ["length", "length"]
    assert sum(token_counts) == trace.tokens.lengths.sum()
    assert_equals_one_run(model, trace)


def test_batches_do_not_change_the_trace(backend, monkeypatch):
    model = get_model_on_backend("gpt2", backend)
    edit = Edit.add("resid_pre.1", VECTOR, rows=[1, 3])
    options = {"record": "pattern.1", "max_tokens": 3, "temperature": 1}
    expected = model.generate_trace(ROWS * 2, edit, **options)
    monkeypatch.setattr(generation, "compute_logit_batch_size", lambda _network: 3)
    monkeypatch.setattr(generation, "split_vocabulary", lambda size, _final: [slice(100), slice(100, size)])
    monkeypatch.setattr(batching, "_MAX_CPU_TOKENS", 8)
    trace = model.generate_trace(ROWS * 2, edit, **options)
    assert trace.token_ids == expected.token_ids
    assert_close(trace["pattern.1"], expected["pattern.1"])
    assert_close(torch.cat(trace.log_probs), torch.cat(expected.log_probs))


def test_end_token_is_reported_and_is_not_part_of_the_reply():
    full_trace = tiny.get_model("gpt2").generate_trace(ROWS[0], max_tokens=3, temperature=1)
    [reply_ids] = full_trace.token_ids
    assert (full_trace.finish_reasons, full_trace.end_log_probs) == (["length"], [None])
    for length in (2, 0):
        model = replace_end_tokens(tiny.get_model("gpt2"), [reply_ids[length]])
        trace = model.generate_trace(ROWS[0], max_tokens=3, temperature=1)
        assert (trace.token_ids, trace.finish_reasons) == ([reply_ids[:length]], ["stop"])
        assert_close(trace.end_log_probs[0], full_trace.log_probs[0][length])
    with pytest.raises(InputError, match="Every reply is empty"):
        trace.create_readout(model)


def test_generating_from_a_trace_extends_its_completion():
    model = tiny.get_model("gpt2")
    edit = Edit.add("resid_pre.1", VECTOR, positions="completion")
    first_trace = model.generate_trace(ROWS, edit, max_tokens=2)
    second_trace = model.generate_trace(first_trace.tokens, edit, max_tokens=3)
    expected = model.generate_trace(ROWS, edit, max_tokens=5)
    assert torch.equal(second_trace.tokens.ids, expected.tokens.ids)
    assert torch.equal(second_trace.tokens.named_positions["completion"], expected.tokens.completion_mask)
    assert_close(torch.stack(second_trace.log_probs), torch.stack(expected.log_probs)[:, 2:])


def test_trace_is_saved_without_its_model():
    model = tiny.get_model("gpt2")
    trace = model.generate_trace(model.tokenize(ROWS, named_positions={"first": 1}), record="z.1", max_tokens=2)
    file = io.BytesIO()
    torch.save(trace, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert file.tell() < 30_000
    assert loaded.token_ids == trace.token_ids
    assert_equals_one_run(model, loaded)


def test_stream_yields_the_tokens_of_the_trace(backend):
    model = replace_end_tokens(get_model_on_backend("neox", backend), range(0, len(tiny.get_tokenizer()), 5))
    options = {"record": ["pattern.1", "resid_post.2"], "max_tokens": 6, "temperature": 1}
    edit = Edit.add("resid_pre.1", VECTOR, positions="completion")
    trace = model.generate_trace(ROWS * 2, edit, **options)
    streamed_tokens = list(model.generate_stream(ROWS * 2, edit, **options))
    assert set(trace.finish_reasons) == {"stop", "length"}
    for row, reply_ids in enumerate(trace.token_ids):
        tokens = [token for token in streamed_tokens if token.row == row]
        reply_tokens = [token for token in tokens if token.finish_reason != "stop"]
        assert "".join(token.text for token in tokens) == trace.texts[row]
        assert [token.token_id for token in reply_tokens] == reply_ids
        assert [token.log_prob for token in reply_tokens] == trace.log_probs[row].tolist()
        assert [token.finish_reason for token in tokens] == [None] * (len(tokens) - 1) + [trace.finish_reasons[row]]
        for token in tokens:
            assert_close(token.activations["resid_post.2"], trace["resid_post.2"][row, token.position - 1])
            assert_close(
                token.activations["pattern.1"], trace["pattern.1"][row, token.position - 1, :, : token.position]
            )


def test_stream_never_splits_a_character(monkeypatch):
    model = tiny.get_model("gpt2")
    reply_ids = model.tokenizer.encode("猫 one 😀")
    remaining_ids = iter(reply_ids)
    monkeypatch.setattr(generation, "sample_tokens", lambda *_: torch.tensor([next(remaining_ids)]))
    texts = [token.text for token in model.generate_stream(ROWS[0], max_tokens=len(reply_ids))]
    assert texts[:3] == ["", "", "猫"]
    assert "".join(texts) == "猫 one 😀"


def test_stream_is_lazy_and_restores_torch_state_between_tokens():
    grad_modes = []

    def record_grad_mode(resid):
        grad_modes.append(torch.is_grad_enabled())
        return resid

    stream = tiny.get_model("gpt2").generate_stream(ROWS[0], Edit.apply("resid_pre.1", record_grad_mode))
    assert not grad_modes
    next(stream)
    assert torch.is_grad_enabled()
    with torch.inference_mode():
        next(stream)
        assert torch.is_inference_mode_enabled()
    next(stream)
    assert grad_modes == [False] * 3


@pytest.mark.parametrize("method", ["generate_trace", "generate_stream"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "5"}, "`max_tokens` must be an integer"),
        ({"max_tokens": 200}, "exceed the model's context"),
        ({"temperature": float("nan")}, "temperature"),
        ({"record": "z.9"}, "out of range"),
        ({"edits": Edit.zero("z.1", positions="reply")}, "'prompt', 'completion'"),
    ],
)
def test_invalid_argument_is_refused_by_the_call(method, options, message):
    with pytest.raises(InputError, match=message):
        getattr(tiny.get_model("gpt2"), method)(ROWS, **options)


def test_recording_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("microtome.model.devices.get_free_memory", lambda _device: 100_000)
    model = tiny.get_model("gpt2")
    model.generate_trace(ROWS, record="pattern", max_tokens=2)
    with pytest.raises(InputError, match="lower `max_tokens`"):
        model.generate_trace(ROWS, record="pattern", max_tokens=100)


def test_completion_of_prompts_without_one_is_refused_unless_the_edit_is_bound():
    model = tiny.get_model("gpt2")
    edit = Edit.zero("mlp_out.1", positions="completion")
    with pytest.raises(InputError, match="these prompts have none"):
        model.run(ROWS, edits=edit)
    assert_close(model.bind_edits(edit).run(ROWS).next_logits, model.run(ROWS).next_logits)


def test_trace_is_refused_as_prompts():
    model = tiny.get_model("gpt2")
    with pytest.raises(InputError, match="Pass its `tokens`"):
        model.run(model.generate_trace(ROWS, max_tokens=1))


@pytest.mark.pretrained
def test_chat_replies_equal_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = microtome.load(reference_model, transformers.AutoTokenizer.from_pretrained(name), device="cpu")
    prompts = model.tokenize([model.chat("What is the capital of France?"), model.chat("Describe the sea.")])
    trace = model.generate_trace(prompts, max_tokens=9)
    assert trace.finish_reasons == ["stop", "length"]
    for row, reply_ids in enumerate(trace.token_ids):
        logits = reference_model(torch.tensor([trace.tokens.get_row(row)])).logits[0]
        assert_close(trace.log_probs[row], select_reply_log_probs(logits, prompts.get_row(row), reply_ids))
