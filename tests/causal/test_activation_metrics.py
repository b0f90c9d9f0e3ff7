"""A metric that reads activations equals the same function of plain hooks' recordings."""

import pytest
import tiny
import torch
from edited_models import build_additive_edits, get_model_on_backend, sample_tensor
from hooks import assert_close, build_assignment, run_with_hooks
from sample_inputs import PAIRS

import microtome
from microtome import Edit, InputError, Readout
from microtome.model import ActivationMetric

ROWS = [[0, 40, 41, 42, 300], [0, *range(40, 48)], [0, 40, 41, 90, 91, 92]]
DIRECTION = sample_tensor(32)
SITE = "resid_post.1"
EQUAL_PAIR = {"clean": "one two three", "corrupt": "one six three", "answer": " four", "wrong": " seven"}
UNEQUAL_PAIR = EQUAL_PAIR | {"corrupt": "one six five three"}
HEADS = [(layer, head) for layer in range(3) for head in range(4)]


def project_resid(logits, _indices, resid):
    return resid @ DIRECTION + logits[:, 5]


METRIC = ActivationMetric(project_resid, reads=SITE)


def evaluate_with_hooks(ids, changes=None):
    logits, recorded = run_with_hooks(tiny.get_reference_model("gpt2"), ids, changes, [SITE])
    return project_resid(logits, None, recorded[SITE])[-1]


@pytest.fixture(params=["fused", "hooked"])
def model(request):
    return get_model_on_backend("gpt2", request.param)


@pytest.mark.parametrize("backend", ["fused", "hooked"])
@pytest.mark.parametrize(("family", "has_bound_edits"), [("gemma2", False), ("neox", False), ("gpt2", True)])
def test_sweep_reads_every_site_before_and_after_an_edit(family, has_bound_edits, backend, monkeypatch):
    model = get_model_on_backend(family, backend)
    if has_bound_edits:
        model = model.bind_edits(build_additive_edits(model))
    monkeypatch.setattr("microtome.model.batch_sweep.compute_min_efficient_tokens", lambda _: 0)
    monkeypatch.setattr(
        "microtome.model.sweep_engine.split_batches", lambda *_, **__: torch.tensor([1, 0, 2]).tensor_split([1])
    )
    tokens = model.tokenize(ROWS)
    scored = tokens.last | (torch.arange(tokens.sequence_length) == 2)

    def concatenate_activations(_final, _rows, _positions, *activations):
        return torch.cat([values.flatten(1) for values in activations], 1)

    readout = Readout(scored, concatenate_activations, reads=model.sites)
    for site in ("resid_pre.0", "v.1", "z.1", "neurons.1", "resid_post.1", "mlp_out.2"):
        edits = [Edit.zero(site, heads=1, positions=positions) for positions in (1, 3)]
        result = microtome.sweep(model, tokens, edits, readout, per_token=True)
        for values, edit in zip(result.by_token.values, edits, strict=True):
            assert_close(values, readout.compute_token_scores(model, model.run(tokens, model.sites, edit)))


def test_sweep_and_gradients_equal_hooks(model):
    result = microtome.sweep(model, ROWS, Edit.zero("z.0", heads=1), METRIC)
    gradients = model.gradients(ROWS, ["mlp_out.0", SITE], METRIC)
    for row, ids in enumerate(ROWS):
        assert_close(result.values[0, row], evaluate_with_hooks(ids, {"z.0": build_assignment((slice(1, None), 1), 0)}))
        for site in gradients:
            offset = torch.zeros(len(ids), 32, requires_grad=True)
            (expected,) = torch.autograd.grad(evaluate_with_hooks(ids, {str(site): offset.add}), offset)
            assert_close(gradients[site][row, : len(ids)], expected)


def test_gradient_after_the_only_site_that_is_read_is_zero(model):
    metric = ActivationMetric(lambda _logits, _indices, resid: resid @ DIRECTION, reads=SITE)
    assert not model.gradients(ROWS, "z.2", metric)["z.2"].any()


def test_ablate_and_measure_edits_equal_hooks(model):
    ids = model.tokenize(EQUAL_PAIR["clean"]).get_row(0)
    changes = [{f"z.{layer}": build_assignment((slice(1, None), head), 0)} for layer, head in HEADS]
    expected = torch.stack([evaluate_with_hooks(ids, change) for change in changes]) - evaluate_with_hooks(ids)
    ablation = microtome.ablate(model, [EQUAL_PAIR], metric=METRIC, method="zero")
    assert_close(ablation.effect.flatten(), expected)
    assert ablation.behaviour.metric == "project_resid"
    edits = {f"{layer}.{head}": Edit.zero(f"z.{layer}", heads=head) for layer, head in HEADS}
    assert_close(microtome.measure_edits(model, [EQUAL_PAIR], edits, metric=METRIC).effect, expected)


@pytest.mark.parametrize("pair", [EQUAL_PAIR, UNEQUAL_PAIR])
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_patch_equals_hooks(model, pair, method):
    clean, corrupt = (model.tokenize(pair[side]).get_row(0) for side in ("clean", "corrupt"))
    _, source = run_with_hooks(tiny.get_reference_model("gpt2"), clean, record=["z.0", "z.1", "z.2"])
    expected = []
    for layer, head in HEADS:
        fraction = torch.tensor(float(method == "exact"), requires_grad=True)

        def patch_head(z, layer=layer, head=head, fraction=fraction):
            z[-1, head] = z[-1, head].clone().lerp(source[f"z.{layer}"][-1, head], fraction)
            return z

        value = evaluate_with_hooks(corrupt, {f"z.{layer}": patch_head})
        effect = value - evaluate_with_hooks(corrupt) if method == "exact" else torch.autograd.grad(value, fraction)[0]
        expected.append(effect)
    result = microtome.patch(model, [pair], metric=METRIC, method=method, positions="last")
    assert_close(result.behaviour.clean.value, evaluate_with_hooks(clean))
    assert_close(result.effect.flatten(), torch.stack(expected))


def test_invalid_reads_and_circuits_are_refused():
    model = tiny.get_model("gpt2")
    with pytest.raises(InputError, match="needs a layer"):
        ActivationMetric(project_resid, reads="resid_post")
    with pytest.raises(InputError, match=r"resid_post\.7 is out of range"):
        microtome.sweep(model, ROWS, [], ActivationMetric(project_resid, reads="resid_post.7"))
    with pytest.raises(InputError, match="the edges of a circuit end at the logits"):
        microtome.circuit(model, PAIRS, metric=METRIC)
    trace = model.run(ROWS)
    with pytest.raises(InputError, match="needs a Trace"):
        Readout(trace.tokens.last, project_resid, reads=SITE).compute_row_totals(model, trace.final)
