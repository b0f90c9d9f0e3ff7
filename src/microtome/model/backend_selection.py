"""The choice of a backend for a transformers model.

The first of these that fits is used: the fused backend with a built-in or registered `Family`, the fused backend with
a discovered one, and the hooked backend. A `Family` that the user registered must fit.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from microtome.core.errors import InputError, translate_resource_errors
from microtome.model.adapters import has_adapter_layers, merge_adapter_layers
from microtome.model.backend import BaseNetwork
from microtome.model.comparison import is_close
from microtome.model.discovery import discover_fused_network
from microtome.model.families import BUILT_IN, Family, find_family
from microtome.model.hooked.network import HookedNetwork
from microtome.model.network import Network
from microtome.model.placement import register_transfer_hooks
from microtome.model.quantization import is_quantized_model
from microtome.model.running import record_trace
from microtome.model.source_model import copy_modules, has_only_library_classes, validate_modules
from microtome.model.tokens import Tokens

_PARITY_TOKEN_COUNT = 16
_SOFTCAP_FIELD = "final_logit_softcapping"
# A `Family` that names the wrong module can cause any of these. `InputError` is a `ValueError`.
_MISFIT_ERRORS = (AttributeError, TypeError, LookupError, ValueError, RuntimeError)


def build_network(
    name: str, hf_model: Any, devices: Sequence[torch.device], dtype: torch.dtype, *, is_private: bool = False
) -> BaseNetwork:
    """Return the fastest network that reproduces `hf_model`, or raise `InputError` if none does.

    `is_private` means that no caller holds `hf_model`, so its adapters are merged in place, with no second copy.
    """
    validate_modules(hf_model, allow_custom_forward=True)
    if has_adapter_layers(hf_model):
        _verify_adapter_merge(name, hf_model, dtype, in_place=is_private)
    # The fused backend multiplies by the weights itself, so it cannot run a quantized module.
    if not is_quantized_model(hf_model):
        network = _build_family_network(name, hf_model, devices, dtype)
        network = network or discover_fused_network(hf_model, devices, dtype)
        if network:
            return network
    return HookedNetwork(hf_model, devices, dtype)


def _find_family(config: Any) -> tuple[str, Family] | None:
    """Return the model type of `config`, or else of its text decoder, with that type's family, if it has one."""
    for model_type in (config.model_type, config.get_text_config(decoder=True).model_type):
        if family := find_family(model_type):
            return model_type, family
    return None


def _build_family_network(
    name: str, hf_model: Any, devices: Sequence[torch.device], dtype: torch.dtype
) -> Network | None:
    """Return the network of the model's `Family`, or None if it has no family or does not fit a built-in one."""
    match = _find_family(hf_model.config)
    if match is None:
        return None
    model_type, family = match
    is_built_in = family is BUILT_IN.get(model_type)
    with translate_resource_errors():
        try:
            network = Network(hf_model, family, devices, dtype)
            if not (is_built_in and _is_covered_by_tests(hf_model)):
                _verify_logit_parity(network, hf_model)
        except torch.OutOfMemoryError:
            raise
        except _MISFIT_ERRORS as error:
            if is_built_in:
                return None
            raise InputError(
                f"The family registered for {model_type!r} does not fit {name} ({type(error).__name__}: {error}). "
                "Check the model's config, and the attribute names, the norms and `parallel_flag` in the `Family` (see "
                "docs/adding-a-family.md)."
            ) from error
    return network


def _is_covered_by_tests(hf_model: Any) -> bool:
    """Return whether the test suite verifies this use of a built-in family, which saves a forward pass at load time."""
    config = hf_model.config
    # A model ignores a softcap that its own config class does not declare, as Llama and multimodal Gemma 3 do.
    has_softcap = getattr(config.get_text_config(), _SOFTCAP_FIELD, None)
    has_undeclared_softcap = has_softcap and not hasattr(type(config), _SOFTCAP_FIELD)
    return config.model_type in BUILT_IN and not has_undeclared_softcap and has_only_library_classes(hf_model)


@torch.no_grad()
def _verify_logit_parity(network: Network, hf_model: Any) -> None:
    """Raise `ValueError` unless `network` reproduces the logits of transformers, which a wrong `Family` changes."""
    token_count = min(_PARITY_TOKEN_COUNT, network.context_length, network.vocabulary_size)
    tokens = Tokens.from_rows([list(range(token_count))])
    logits = record_trace(network, tokens, [], [], range(network.layer_count), None).logits
    expected_logits = _compute_reference_logits(hf_model, tokens.ids, network.dtype)
    if not is_close(logits[0], expected_logits[0], network.dtype):
        raise ValueError("the logits differ from those of transformers")


@torch.no_grad()
def _verify_adapter_merge(name: str, hf_model: Any, dtype: torch.dtype, *, in_place: bool) -> None:
    """Raise `InputError` unless merging the adapters of `hf_model` preserves its logits."""
    vocabulary_size = hf_model.config.get_text_config(decoder=True).vocab_size
    token_ids = torch.linspace(0, vocabulary_size - 1, _PARITY_TOKEN_COUNT).long()[None]  # [1, position]
    expected_logits = _compute_reference_logits(hf_model, token_ids, dtype, merge_adapters=False)
    if in_place:
        merge_adapter_layers(hf_model)
    logits = _compute_reference_logits(hf_model, token_ids, dtype)
    if not is_close(logits[0], expected_logits[0], dtype):
        raise InputError(
            f"Merging the adapter of {name} changes its logits by more than rounding to {dtype} explains. Use `dtype` "
            "float32, or an adapter that is equivalent to a change of weights, such as LoRA."
        )


def _compute_reference_logits(
    hf_model: Any, token_ids: Tensor, dtype: torch.dtype, *, merge_adapters: bool = True
) -> Tensor:
    """Run transformers' own forward pass on the devices that store `hf_model`, where its weights need no copy."""
    device = hf_model.get_input_embeddings().weight.device
    tensor_devices = {id(tensor): tensor.device for tensor in chain(hf_model.parameters(), hf_model.buffers())}
    reference_model = copy_modules(hf_model, device, dtype, "eager", tensor_devices, merge_adapters=merge_adapters)
    register_transfer_hooks(reference_model, device)
    return reference_model(input_ids=token_ids.to(device), use_cache=False).logits
