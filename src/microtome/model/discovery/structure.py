"""The connections between a model's modules, from a run in which each module is a stub that returns random values.

The stubs return float64 on the CPU, so the result depends on neither the weights nor their dtype. Their magnitude
grows along the row: the first token gives the multipliers, and the later ones reveal any clamping.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from microtome.model.comparison import create_probe, is_close
from microtome.model.discovery.branches import find_attention_fields, find_mlp_fields
from microtome.model.discovery.tracing import Call, ReferenceRun, require_match, trace_run
from microtome.model.experts import find_expert_modules
from microtome.model.families import Family
from microtome.model.placement import find_layers_name
from microtome.model.rotary import get_context_length
from microtome.model.wiring import LayerWiring, Wiring

# The `attn_implementation` under which the model's attention masks are `_MaskRule` objects.
_STUB_IMPLEMENTATION = "microtome_stub"
_MIN_LOG10_MAGNITUDE = -2
_MAX_LOG10_MAGNITUDE = 4
_MAX_MASK_LENGTH = 2**24
# The only tensors that attention may receive besides its input: `Block` passes it no others.
_POSITION_ARGUMENTS = ("position_embeddings", "position_ids", "cache_position")


@dataclass(frozen=True)
class _MaskRule:
    """An attention mask, as transformers' function of the row, head, query and key indices."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


AttentionMaskInterface.register(_STUB_IMPLEMENTATION, lambda mask_function, **_: _MaskRule(mask_function))


class _Branch(NamedTuple):
    """The calls of a branch's main module and of its norms, in order."""

    in_norm: Call | None
    main: Call
    out_norm: Call | None

    @property
    def calls(self) -> list[Call]:
        return [call for call in self if call]


def discover_structure(model: Any, real_run: ReferenceRun) -> tuple[Family, Wiring]:
    """Return the names and the wiring of `model`'s modules. This replaces their `forward`, so `model` is unusable."""
    decoder = model.get_decoder()
    layers_name = find_layers_name(decoder)
    for module in (decoder, *getattr(decoder, layers_name)):
        require_match(not list(module.parameters(recurse=False)), "A parameter lies outside the branches.")
    run = _trace_with_stubs(model, real_run)
    config = model.config.get_text_config()
    find_window = cache(partial(_find_sliding_window, get_context_length(config)))

    fields, embedding_multiplier = _discover_decoder_fields(model, run)
    layer_wirings = []
    for call, real_call in zip(run.layers, real_run.layers, strict=True):
        attention, mlp = _find_branches(call)
        layer_wirings.append(
            _discover_layer_wiring(call, attention, mlp, find_window(*_list_mask_rules(attention.main)))
        )
        layer_fields = _name_branch_modules(attention, mlp)
        layer_fields |= find_attention_fields(model, real_call.get_child(attention.main.name))
        if not find_expert_modules(model.get_submodule(mlp.main.path)):
            layer_fields |= find_mlp_fields(model, real_call.get_child(mlp.main.name))
        for name, value in layer_fields.items():
            require_match(fields.setdefault(name, value) == value, f"The layers differ in `{name}`.")

    logit_multiplier = _find_logit_multiplier(run, getattr(config, "final_logit_softcapping", None))
    return Family(layers=layers_name, **fields), Wiring(tuple(layer_wirings), embedding_multiplier, logit_multiplier)


def _trace_with_stubs(model: Any, real_run: ReferenceRun) -> ReferenceRun:
    """Replace the modules inside and around the layers by stubs, and repeat `real_run`."""
    calls = [call for call in real_run.decoder.children if call not in real_run.layers]
    calls += [call for layer in real_run.layers for call in layer.children]
    calls += [_get_embedding_call(model, real_run), real_run.root.children[-1]]  # the last is the unembedding
    seeds = count()
    for call in calls:
        vars(model.get_submodule(call.path))["forward"] = partial(_create_stub_result, call, seeds)
    model.config._attn_implementation = _STUB_IMPLEMENTATION
    return trace_run(model, real_run.token_ids, 0, torch.device("cpu"))


def _get_embedding_call(model: Any, run: ReferenceRun) -> Call:
    """Return the call of the token embedding, which a multimodal model makes outside its decoder."""
    embedding = model.get_input_embeddings()
    calls = [call for call in run.root.iterate_calls() if model.get_submodule(call.path) is embedding]
    require_match(len(calls) == 1, f"The token embedding runs {len(calls)} times.")
    return calls[0]


def _create_stub_result(real_call: Call, seeds: Iterator[int], /, *_arguments: Any, **_options: Any) -> Any:
    """Return the result of `real_call`, with new random values in its main output, [..., position, dimension]."""
    shape = real_call.output.shape
    magnitudes = torch.logspace(_MIN_LOG10_MAGNITUDE, _MAX_LOG10_MAGNITUDE, shape[-2], device="cpu")
    output = create_probe(*shape, seed=next(seeds)).double() * magnitudes[:, None]
    return (output, *real_call.result[1:]) if isinstance(real_call.result, tuple) else output


def _discover_decoder_fields(model: Any, run: ReferenceRun) -> tuple[dict[str, Any], float]:
    """Return the `Family` fields that name the decoder's modules, and the embedding multiplier."""
    *leading_calls, final_norm = (call for call in run.decoder.children if call not in run.layers)
    embedding = _get_embedding_call(model, run)
    rotary_names = {call.name for call in leading_calls if isinstance(call.result, tuple)}
    position_calls = [call for call in leading_calls if call is not embedding and call.name not in rotary_names]
    require_match(len(rotary_names) <= 1 and len(position_calls) <= 1, "The decoder has unknown modules.")

    token_embeddings = run.layers[0].input - sum(call.output for call in position_calls)
    (multiplier,) = _fit_multipliers(token_embeddings, [embedding.output], "The input of the first layer")
    for layer, next_call in zip(run.layers, [*run.layers[1:], final_norm], strict=True):
        require_match(_is_equal(next_call.input, layer.output), f"The output of {layer.path} is modified.")
    unembedding = run.root.children[-1]
    require_match(_is_equal(unembedding.input, final_norm.output), "The final norm's output is modified.")
    fields = {
        "final_norm": final_norm.name,
        "rotary": next(iter(rotary_names), None),
        "position_embedding": position_calls[0].name if position_calls else None,
    }
    return fields, multiplier


def _find_logit_multiplier(run: ReferenceRun, softcap: float | None) -> float:
    """Return the factor on the unembedding's output, which precedes any `softcap`."""
    unembedded = run.root.children[-1].output
    logits = run.logits.double()
    uncapped_logits = torch.atanh(logits / softcap) * softcap if softcap else logits
    (multiplier,) = _fit_multipliers(uncapped_logits[:, :1], [unembedded[:, :1]], "The output")
    expected = torch.tanh(unembedded * multiplier / softcap) * softcap if softcap else unembedded * multiplier
    require_match(_is_equal(logits, expected), "The logits are not a multiple of the unembedding's output.")
    return multiplier


def _find_branches(layer: Call) -> tuple[_Branch, _Branch]:
    """Return the attention branch, whose main module receives the mask, and the feed-forward branch."""
    attention_calls = [call for call in layer.children if _list_mask_rules(call)]
    mlp_calls = [
        call for call in layer.children if call not in attention_calls and "norm" not in call.class_name.lower()
    ]
    require_match(len(attention_calls) == len(mlp_calls) == 1, f"{layer.path} does not have exactly two branches.")
    norm_calls = [call for call in layer.children if call not in (*attention_calls, *mlp_calls)]

    branches = []
    for main in (*attention_calls, *mlp_calls):
        in_norm = next((norm for norm in norm_calls if _is_equal(main.input, norm.output)), None)
        out_norm = next((norm for norm in norm_calls if _is_equal(norm.input, main.output)), None)
        branches.append(_Branch(in_norm, main, out_norm))
        extra_arguments = [
            name
            for name, value in main.arguments.items()
            if isinstance(value, Tensor | dict) and value is not main.input and name not in _POSITION_ARGUMENTS
        ]
        require_match(not extra_arguments, f"{main.path} has the additional inputs {extra_arguments}.")
    attention, mlp = branches
    return attention, mlp


def _name_branch_modules(attention: _Branch, mlp: _Branch) -> dict[str, Any]:
    """Return the `Family` fields that name the modules of a layer."""
    names = ("attn_in_norm", "attention", "attn_out_norm", "mlp_in_norm", "mlp", "mlp_out_norm")
    return {name: call.name if call else None for name, call in zip(names, (*attention, *mlp), strict=True)}


def _discover_layer_wiring(layer: Call, attention: _Branch, mlp: _Branch, sliding_window: int | None) -> LayerWiring:
    """Return the wiring of a layer, after checking what each branch reads and that the layer adds both."""
    attn_out = attention.calls[-1].output
    mlp_out = mlp.calls[-1].output
    attn_multiplier, mlp_multiplier = _fit_multipliers(
        layer.output - layer.input, [attn_out, mlp_out], f"The update of {layer.path}"
    )
    mlp_resid = mlp.calls[0].input
    is_parallel = _is_equal(mlp_resid, layer.input)
    is_serial = _is_equal(mlp_resid, layer.input + attn_multiplier * attn_out)
    require_match(
        _is_equal(attention.calls[0].input, layer.input) and (is_parallel or is_serial),
        f"A branch of {layer.path} does not read the residual stream.",
    )
    return LayerWiring(is_parallel, attn_multiplier, mlp_multiplier, sliding_window, is_window_known=True)


def _fit_multipliers(total: Tensor, terms: Sequence[Tensor], description: str) -> list[float]:
    """Return the factors with which `terms` sum to `total`. All are [row, position, dimension]."""
    first_tokens = torch.stack([term[0, 0] for term in terms], 1)  # [dimension, term]
    solution = torch.linalg.lstsq(first_tokens, total[0, 0, :, None].double()).solution
    # Rounding removes the error of the fit. A cast to float32 in the model's code leaves a larger error.
    multipliers = [1.0 if abs(value - 1) < 1e-6 else float(f"{value:.12g}") for value in solution.flatten().tolist()]
    weighted_terms = [multiplier * term for multiplier, term in zip(multipliers, terms, strict=True)]
    require_match(_is_equal(total, torch.stack(weighted_terms).sum(0)), f"{description} is not a weighted sum.")
    return multipliers


def _is_equal(actual: Tensor, expected: Tensor) -> bool:
    return is_close(actual.flatten(0, -2), expected.flatten(0, -2), torch.float64)


def _list_mask_rules(call: Call) -> list[_MaskRule]:
    return [value for value in call.arguments.values() if isinstance(value, _MaskRule)]


def _find_sliding_window(context_length: int, rule: _MaskRule) -> int | None:
    """Return the window of a causal mask, or None if it has none within `context_length`."""
    length = min(context_length, _MAX_MASK_LENGTH)
    keys = torch.arange(length, device="cpu")
    # Two adjacent queries distinguish a sliding window from fixed chunks.
    queries = keys[[0, length // 2, -2, -1], None]  # [query, 1]
    zero = keys[0]
    is_visible = rule.is_visible(zero, zero, queries, keys)  # [query, key]
    window = int(is_visible[-1].sum())
    expected = (keys <= queries) & (keys > queries - window)
    require_match(torch.equal(is_visible, expected), "The attention mask is neither causal nor a sliding window.")
    return window if window < length else None
