"""The Hugging Face model that a `Network` is built from: copying it, validating it and detecting changes to it."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from transformers.modeling_layers import GradientCheckpointingLayer

from microtome.core.errors import InputError
from microtome.model.adapters import get_adapter_state, is_adapter_layer, merge_adapter_layers
from microtome.model.multimodal import list_encoder_towers, list_text_modules
from microtome.model.quantization import is_quantized_module
from microtome.model.torch_state import isolate_torch_state

_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARY_PACKAGES = ("torch", "transformers")


@isolate_torch_state()
def copy_modules(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    attention_implementation: str,
    weight_devices: Mapping[int, torch.device] = frozendict(),
    *,
    merge_adapters: bool = True,
) -> Any:
    """Copy the module tree of `model` without its hooks. The frozen weights share memory unless they must be converted.

    `weight_devices` overrides `device` for some tensors, by their `id`. Pruning masks are multiplied into the weights,
    and PEFT adapters are merged into them. Quantized modules keep their dtypes. Vision and audio encoders become None.
    """
    # The memo is a temporary, so that merging an adapter frees the converted weight that it replaces.
    model_copy = copy.deepcopy(model, _build_deepcopy_memo(model, device, dtype, weight_devices)).eval()
    for module, module_copy in zip(list_text_modules(model), model_copy.modules(), strict=True):
        for name in ("forward", "_old_forward", "_hf_hook"):
            vars(module_copy).pop(name, None)
        for name in _list_pruned_names(module):
            delattr(module_copy, f"{name}_orig")
            delattr(module_copy, f"{name}_mask")
            module_copy.register_parameter(name, vars(module_copy).pop(name))
    if merge_adapters:
        merge_adapter_layers(model_copy)
    model_copy.config._attn_implementation = attention_implementation
    return model_copy


def _build_deepcopy_memo(
    model: nn.Module, device: torch.device, dtype: torch.dtype, weight_devices: Mapping[int, torch.device]
) -> dict[int, Any]:
    """Map the `id` of each weight, buffer and hook table to the object that `deepcopy` substitutes for it."""

    def convert_weight(values: Tensor, parameter: Tensor) -> nn.Parameter:
        target_device = weight_devices.get(id(parameter), device)
        return nn.Parameter(_create_alias(values).to(target_device, dtype), requires_grad=False)

    memo: dict[int, Any] = {id(tower): None for tower in list_encoder_towers(model)}
    for module in list_text_modules(model):
        is_quantized = is_quantized_module(module)
        for weight in module.parameters(recurse=False):
            if id(weight) not in memo:
                memo[id(weight)] = (
                    _get_shared_weight(weight, device) if is_quantized else convert_weight(weight, weight)
                )
        for buffer in module.buffers(recurse=False):
            memo[id(buffer)] = buffer.to(weight_devices.get(id(buffer), device), copy=not is_quantized)
        attributes = vars(module)
        memo |= {id(hooks): OrderedDict() for name, hooks in attributes.items() if name.endswith("_hooks")}
        for name in _list_pruned_names(module):
            unpruned_weight = getattr(module, f"{name}_orig")
            pruned_weight = unpruned_weight.detach() * getattr(module, f"{name}_mask")
            memo[id(getattr(module, name))] = convert_weight(pruned_weight, unpruned_weight)
        memo |= {id(attributes[name]): None for name in ("forward", "_hf_hook") if name in attributes}
    return memo


def _get_shared_weight(weight: Tensor, device: torch.device) -> Tensor:
    """Return a parameter of a quantized module, such as its packed weight or its scales, for use on `device`."""
    if type(weight) is nn.Parameter:
        return nn.Parameter(_create_alias(weight).to(device), requires_grad=False)
    # A subclass carries its quantization state in attributes, which a copy or a move could lose.
    if weight.device.type != device.type or device.index not in (None, weight.device.index):
        raise InputError(
            f"A quantized weight ({type(weight).__name__}) is on {weight.device}, and cannot be moved to the `device` "
            f"{device}. Load the whole model on one device, and omit `device`."
        )
    return weight


def _create_alias(weight: Tensor) -> Tensor:
    """Return a tensor on the same memory that autograd can save, even if `weight` was made in inference mode."""
    if not weight.is_inference():
        return weight.detach()
    alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


def _list_pruned_names(module: nn.Module) -> list[str]:
    """Return the names of the weights of `module` that `torch.nn.utils.prune` has masked."""
    return [hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def validate_modules(model: nn.Module, *, allow_custom_forward: bool = False) -> None:
    """Raise `InputError` if `model` has behavior that the engine would skip.

    `allow_custom_forward` accepts a subclass that overrides a library's `forward`, for a backend that runs it.
    """
    for name, module in model.named_modules():
        customization = _describe_user_hook(module) or _describe_replaced_forward(module, allow_custom_forward)
        if customization:
            raise InputError(
                f"The module {name or type(model).__name__!r} has {customization}, which microtome would not run. "
                "Remove it, and pass the intervention as an edit, such as Edit.apply(site, function)."
            )
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InputError(f"The weight {name!r} is on the meta device. Load the model without offloading.")


def _describe_user_hook(module: nn.Module) -> str | None:
    """Describe the first PyTorch hook that a user registered on `module`, if any."""
    for attribute in _HOOK_ATTRIBUTES:
        for hook in getattr(module, attribute).values():
            # transformers' own hooks only capture outputs, and `copy_modules` applies pruning masks.
            if not isinstance(hook, BasePruningMethod) and _get_package(hook) != "transformers":
                hook_type = attribute.strip("_").removesuffix("s").replace("_", " ")
                return f"a {hook_type}, {getattr(hook, '__name__', type(hook).__name__)}"
    return None


def _describe_replaced_forward(module: nn.Module, allow_custom_forward: bool) -> str | None:
    """Describe how the `forward` of `module` was replaced, on the instance or in its class, if it was."""
    if "_orig_mod" in module._modules:
        return None  # `torch.compile`'s wrapper; the module inside it is validated separately
    forward: Any = module.forward
    if accelerate_hook := vars(module).get("_hf_hook"):
        for hook in getattr(accelerate_hook, "hooks", [accelerate_hook]):
            if _get_package(hook) != "accelerate":
                return f"a hook, {type(hook).__name__}"
        if _get_package(forward) == "accelerate":  # its wrapper only moves tensors between devices
            forward = module._old_forward
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    is_bound_method = inspect.ismethod(forward) and forward.__self__ is module
    if not is_bound_method or forward.__func__ is not type(module).forward:
        return "a replaced `forward`"
    if allow_custom_forward or is_adapter_layer(module):
        return None
    library_bases = [base for base in type(module).__mro__ if _get_package(base) in _LIBRARY_PACKAGES]
    overrides_library = any("forward" in vars(base) for base in library_bases if base is not nn.Module)
    # Other packages decorate transformers' attention and MLP modules, whose `forward` the engine does call.
    # transformers decorates the `forward` of every subclass of a layer, so there both functions must be a library's.
    definitions = [inspect.unwrap(forward)]
    if isinstance(module, GradientCheckpointingLayer):
        definitions.append(forward)
    if overrides_library and any(_get_package(definition) not in _LIBRARY_PACKAGES for definition in definitions):
        return f"a replaced `forward`, in its class {type(module).__name__}"
    return None


def has_only_library_classes(model: nn.Module) -> bool:
    """Return whether every module of `model` is of a class that PyTorch, transformers or peft defines."""
    return all(_get_package(type(module)) in (*_LIBRARY_PACKAGES, "peft") for module in model.modules())


def _get_package(function: Any) -> str:
    """Return the top-level package that defines a callable. Unlike `__module__`, globals survive `functools.wraps`."""
    function = getattr(function, "func", function)
    module_name = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return (module_name or "").partition(".")[0]


def compute_signature(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[Hashable]:
    """Return a value that changes whenever the result of `copy_modules(model, device, dtype, ...)` becomes stale."""
    signature: list[Hashable] = []
    checksums = []
    merged_modules: set[nn.Module] = set()
    for module in model.modules():
        if is_adapter_layer(module):
            signature.append(get_adapter_state(module))
            merged_modules.update(module.modules())
        attributes = vars(module)
        signature += (id(module), id(attributes.get("forward")), id(type(module).forward))
        for attribute in _HOOK_ATTRIBUTES:
            signature += attributes[attribute]
        if is_quantized_module(module):
            signature += map(id, module.parameters(recurse=False))  # shared, and a subclass may have no storage
            continue
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            signature += (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            is_on_device = tensor.device.type == device.type
            is_pruned = name.endswith(("_orig", "_mask")) and bool(module._forward_pre_hooks)
            is_parameter = name in module._parameters
            is_derived = is_pruned or module in merged_modules
            if is_parameter and is_on_device and tensor.dtype == dtype and not is_derived:
                continue  # shared memory cannot be stale
            signature.append(None if tensor.is_inference() else tensor._version)
            # A write through `.data` leaves the version unchanged. Reading a model on another device costs too much.
            if is_on_device and (is_parameter or is_pruned):
                checksums.append(_compute_checksum(tensor).to(device))
    return signature + (torch.stack(checksums).tolist() if checksums else [])


def _compute_checksum(tensor: Tensor) -> Tensor:
    """Sum the raw bytes of `tensor`, as 64-bit words if their alignment allows."""
    data = tensor.detach().reshape(-1).view(torch.uint8)
    if len(data) % 8 == 0 and data.storage_offset() % 8 == 0:
        data = data.view(torch.int64)  # sums at memory bandwidth
    return data.sum()
