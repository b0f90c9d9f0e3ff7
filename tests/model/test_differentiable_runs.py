"""Gradients through every kind of edit equal autograd through plain hooks on transformers' models."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import tiny
import torch
from architectures import build_tiny_model
from edited_models import get_model_on_backend, load_hooked, sample_tensor
from hooks import assert_close, run_with_hooks
from sample_inputs import PAIRS
from simulated_gpu import simulate_gpu

import microtome
from microtome import Edit, InputError
from microtome.model import ActivationMetric, kernels

ROWS = [[0, 40, 41, 42, 300], [0, *range(40, 48)], [0, 40, 41, 90, 91, 92]]
RECORDED_SITE = "neurons.2"
ALL_POSITIONS = slice(None)
requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch has no oneDNN")


class Case(NamedTuple):
    edit: Edit
    parameters: list[torch.Tensor]
    build_changes: object  # maps a row index to the `changes` of `run_with_hooks`


def sample_parameter(*shape):
    return (0.5 * sample_tensor(*shape, seed=1)).requires_grad_()


def build_case(kind, model):
    vector = sample_parameter(32)
    recording = sample_parameter(3, 9, 32)

    def create_case(edit, parameters, change):
        """`change(values, row)` is the edit at every position; the hook restores position 0."""
        sites = model.find_sites(edit.site.name if edit.every_layer else edit.site)
        return Case(
            edit,
            parameters,
            lambda row: {str(site): lambda x: torch.cat([x[:1], change(x, row)[1:]]) for site in sites},
        )

    match kind:
        case "add":
            return create_case(Edit.add("resid_pre.1", vector), [vector], lambda x, _: x + vector)
        case "add to embedding":
            return create_case(Edit.add("resid_pre.0", vector), [vector], lambda x, _: x + vector)
        case "add by layer":
            vectors = sample_parameter(3, 32)
            changes = {f"mlp_out.{layer}": lambda x, layer=layer: x + vectors[layer] for layer in range(3)}
            return Case(Edit.add("mlp_out", vectors, positions=ALL_POSITIONS), [vectors], lambda _: changes)
        case "set":
            value = sample_parameter(4, model.d_head)
            is_edited = torch.arange(4)[:, None] == 2
            return create_case(Edit.set("z.1", value, heads=2), [value], lambda x, _: value.where(is_edited, x))
        case "set scalar":
            scalar = sample_parameter()
            edit = Edit.set("neurons.0", scalar, heads=slice(9))
            return create_case(edit, [scalar], lambda x, _: scalar.where(torch.arange(x.shape[1]) < 9, x))
        case "patch":
            return create_case(
                Edit.patch("attn_out.1", recording), [recording], lambda x, row: recording[row, : len(x)]
            )
        case "shift":
            edit = Edit.shift("resid_post.0", recording)
            return create_case(edit, [recording], lambda x, row: x + recording[row, : len(x)])
        case "ablate_direction":
            edit = Edit.ablate_direction("resid_post", vector)
            return create_case(edit, [vector], lambda x, _: x - (x @ vector)[:, None] * vector / vector.square().sum())
        case "module":
            module = torch.nn.Linear(32, 32)
            return create_case(Edit.apply("mlp_out.1", module), list(module.parameters()), lambda x, _: module(x))
        case "position":
            table = sample_parameter(9, 32)
            edit = Edit.apply("mlp_out.0", lambda x, positions: x * table[positions], reads="position")
            return create_case(edit, [table], lambda x, _: x * table[: len(x)])
        case "row":
            edit = Edit.apply("mlp_out.0", lambda x, *index: x * recording[index], reads=["row", "position"])
            return create_case(edit, [recording], lambda x, row: x * recording[row, : len(x)])


BINDABLE_KINDS = ["add", "add by layer", "set", "set scalar", "ablate_direction", "module", "position"]
KINDS = [*BINDABLE_KINDS, "patch", "shift", "row"]


def compute_loss(logits, activations):
    """A loss on the logits of one row, [position, vocabulary], and on a site, [position, ...]."""
    return logits.log_softmax(-1)[:, 5].sum() + activations.square().mean()


def compute_trace_loss(trace):
    rows = enumerate(map(len, ROWS))
    return sum(compute_loss(trace.logits[row, :length], trace[RECORDED_SITE][row, :length]) for row, length in rows)


def compute_hook_gradients(family, case):
    loss = 0
    for row, ids in enumerate(ROWS):
        logits, recorded = run_with_hooks(
            tiny.get_reference_model(family), ids, case.build_changes(row), [RECORDED_SITE]
        )
        loss = loss + compute_loss(logits, recorded[RECORDED_SITE])
    return torch.autograd.grad(loss, case.parameters)


def assert_gradients_match(trace, case, expected_gradients):
    gradients = torch.autograd.grad(compute_trace_loss(trace), case.parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert expected.abs().max() > 1e-3
        assert_close(gradient, expected)


@pytest.mark.parametrize("backend", ["fused", "hooked"])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_autograd_through_hooks(wiring, backend, kind):
    model = get_model_on_backend(wiring, backend)
    case = build_case(kind, model)
    expected = compute_hook_gradients(wiring, case)
    assert_gradients_match(model.run(ROWS, RECORDED_SITE, case.edit), case, expected)
    if kind in BINDABLE_KINDS:
        assert_gradients_match(model.bind_edits(case.edit).run(ROWS, RECORDED_SITE), case, expected)


@requires_onednn
@pytest.mark.parametrize("policy", ["torch", "onednn"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_are_equal_for_each_kernel_and_batch_size(family, policy, monkeypatch):
    monkeypatch.setattr(kernels, "get_matmul_policy", lambda: policy)
    monkeypatch.setattr(
        "microtome.model.running.split_batches", lambda *_, **__: [torch.tensor([1]), torch.tensor([0, 2])]
    )
    model = tiny.get_model(family)
    for kind in KINDS:
        case = build_case(kind, model)
        assert_gradients_match(model.run(ROWS, RECORDED_SITE, case.edit), case, compute_hook_gradients(family, case))


@pytest.mark.parametrize("precision", ["bfloat16 weights", "bfloat16 matmul"])
def test_gradients_in_bfloat16_approximate_float32(precision, monkeypatch):
    model = tiny.get_model("gpt2")
    context = nullcontext()
    if precision == "bfloat16 weights":
        model = microtome.load(tiny.get_reference_model("gpt2"), tiny.get_tokenizer(), device="cpu", dtype="bfloat16")
    else:
        monkeypatch.setattr("microtome.model.precision.select_training_dtype", lambda *_: torch.bfloat16)
        context = model.enable_bfloat16_matmul("all")
    case = build_case("add to embedding", model)
    with context:
        loss = compute_trace_loss(model.run(ROWS, RECORDED_SITE, case.edit))
    (gradient,) = torch.autograd.grad(loss, case.parameters)
    (expected,) = compute_hook_gradients("gpt2", case)
    assert (gradient - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("model_type", "backend"), [("gemma2", "fused"), ("mixtral", "fused"), ("mixtral", "hooked")])
def test_gradient_at_every_site_equals_a_finite_difference(model_type, backend):
    """This covers the sites that no plain hook reaches, and the gradient through an attention mask."""
    reference_model = build_tiny_model(model_type)
    if backend == "hooked":
        model = load_hooked(reference_model, torch.float64)
    else:
        model = microtome.load(reference_model, tiny.get_tokenizer(), device="cpu", dtype="float64")
    mask = Edit.mask_attention(3, key_positions=1)
    step = 1e-3
    trace = model.run(ROWS[0], model.layers[1].sites)
    for site in trace:
        noise = sample_tensor(*trace[site].shape[2:]).double()
        scales = torch.tensor([-step, 0, step], dtype=torch.float64, requires_grad=True)  # [row]

        def scale_values(values, rows, scales=scales, noise=noise):
            return values * (1 + torch.einsum("t,...->t...", scales[rows], noise))

        edit = Edit.apply(site, scale_values, reads="row")
        below, center, above = model.run([ROWS[0]] * 3, edits=[edit, mask]).next_logits[:, 5]
        (gradient,) = torch.autograd.grad(center, scales)
        assert_close(gradient[1], (above - below) / (2 * step), 2e-3)


@pytest.mark.parametrize("backend", ["fused", "hooked"])
def test_backward_leaves_no_gradient_on_the_weights(backend):
    source = copy.deepcopy(tiny.get_reference_model("gpt2")).requires_grad_()
    model = load_hooked(source) if backend == "hooked" else microtome.load(source, tiny.get_tokenizer(), device="cpu")
    case = build_case("module", model)
    compute_trace_loss(model.run(ROWS, RECORDED_SITE, case.edit)).backward()
    assert all(parameter.grad is not None for parameter in case.parameters)
    assert all(weight.grad is None for weight in (*source.parameters(), *model.network.named_weights.values()))
    assert all(weight.requires_grad for weight in source.parameters())


@pytest.mark.parametrize("kind", ["add by layer", "ablate_direction", "module"])
def test_a_bound_edit_follows_the_optimizer(kind):
    model = tiny.get_model("gpt2")
    case = build_case(kind, model)
    edited_model = model.bind_edits(case.edit)
    optimizer = torch.optim.Adam(case.parameters, lr=0.01)
    losses = []
    for _ in range(3):
        loss = compute_trace_loss(edited_model.run(ROWS, RECORDED_SITE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]
    case.parameters[0].data = 2 * case.parameters[0].data  # replaces the storage, as a renormalization may
    expected = model.run(ROWS, edits=case.edit).next_logits
    assert_close(microtome.sweep(edited_model, ROWS, [], lambda logits: logits).baseline, expected)


def test_an_analysis_treats_trainable_bound_edits_as_constants():
    model = tiny.get_model("gpt2")
    cases = [build_case(kind, model) for kind in ("ablate_direction", "module")]
    edited_model = model.bind_edits([case.edit for case in cases])
    # These convert recordings to NumPy, which raises for a tensor that requires grad.
    microtome.attention(edited_model, "one two three")
    microtome.direct(edited_model, PAIRS)
    microtome.circuit(edited_model, PAIRS, edges=10, points=1)
    microtome.patch(edited_model, PAIRS, method="attribution")
    assert all(parameter.grad is None for case in cases for parameter in case.parameters)
    with torch.no_grad():
        assert not edited_model.run(ROWS).logits.requires_grad


def test_a_trainable_function_can_use_a_tensor_from_inference_mode():
    with torch.inference_mode():
        basis = sample_tensor(4, 32)
    coefficients = sample_parameter(4)
    edit = Edit.apply("resid_pre.1", lambda resid: resid + coefficients @ basis)
    tiny.get_model("gpt2").run(ROWS, edits=edit).next_logits[:, 5].sum().backward()
    assert coefficients.grad.any()


@pytest.mark.parametrize("backend", ["fused", "hooked"])
def test_gradient_at_a_site_includes_the_edit_that_reads_it(backend):
    edit = Edit.apply("mlp_out.2", torch.add, reads="attn_out.0", positions=ALL_POSITIONS)
    model = get_model_on_backend("gpt2", backend)
    gradients = model.gradients(ROWS[0], "attn_out.0", lambda logits: logits[:, 5], edit)
    attn_out = gradients.activations["attn_out.0"][0].clone().requires_grad_()
    changes = {"attn_out.0": lambda _: attn_out, "mlp_out.2": lambda x: x + attn_out}
    logits, _ = run_with_hooks(tiny.get_reference_model("gpt2"), ROWS[0], changes)
    assert_close(gradients["attn_out.0"][0], torch.autograd.grad(logits[-1, 5], attn_out)[0])


@pytest.mark.parametrize("backend", ["fused", "hooked"])
def test_rows_and_positions_are_those_of_the_prompts_in_every_call(backend):
    model = get_model_on_backend("gpt2", backend)
    table = sample_tensor(len(PAIRS) + 3, 30, 32)

    def build_edit(row=None):
        """Add the entry of `table` for each token, or for each position of one `row`."""
        if row is None:
            return Edit.apply("resid_post.0", lambda x, *index: x + table[index], reads=["row", "position"])
        return Edit.apply("resid_post.0", lambda x, positions: x + table[row, positions], reads="position")

    # The rows share a prefix, which the first intervention computes once, and the second cannot.
    interventions = [Edit.zero("resid_post.0"), build_edit()]
    expected = model.run(ROWS, edits=Edit.shift("resid_post.0", table[:3, :9])).next_logits
    assert_close(microtome.sweep(model, ROWS, interventions, lambda logits: logits).values[1], expected)

    for row, text in enumerate(model.generate(ROWS, build_edit(), max_tokens=3)):
        ids = ROWS[row]
        for _ in range(3):
            ids = [*ids, int(model.run(ids, edits=build_edit(row)).next_logits.argmax())]
        assert text == model.tokenizer.decode(ids[-3:])

    prompts = [
        {"prompt": "one two" + " three" * count, "answer": " four", "wrong": " six seven"} for count in (0, 4, 2)
    ]
    samples = microtome.measure_edits(model, prompts, {"": build_edit()}).samples
    for row, prompt in enumerate(prompts):
        assert_close(samples[row], microtome.measure_edits(model, [prompt], {"": build_edit(row)}).samples[0])

    with pytest.raises(InputError, match='`reads` has "row"'):
        model.bind_edits(build_edit())


def test_indices_and_activations_are_on_the_models_device():
    table = sample_parameter(9, 32)
    metric = ActivationMetric(lambda logits, _, pattern: logits[:, 5] * pattern[:, 0, 0], reads="pattern.2")
    prompts = [{"prompt": "one two three", "answer": " four"}]

    def compute_results(device):
        model = microtome.load(tiny.get_reference_model("gpt2"), tiny.get_tokenizer(), device=device)

        def add_entries(values, rows, positions):
            return values + table.to(model.device)[positions] * (rows[:, None] + 1)

        edit = Edit.apply("mlp_out.0", add_entries, reads=["row", "position"])
        return [
            microtome.sweep(model, ROWS, edit, metric).values,
            model.gradients(ROWS, "z.1", metric, edit)["z.1"].cpu(),
            microtome.measure_edits(model, prompts, {"": edit}, metric=metric).effect,
        ]

    with simulate_gpu():
        gpu_results = compute_results("cuda")
    for actual, expected in zip(gpu_results, compute_results("cpu"), strict=True):
        assert_close(actual.tolist(), expected)
