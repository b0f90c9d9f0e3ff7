"""The device of each weight while a checkpoint loads, and transformers' forward pass on weights that are divided."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from microtome.model.adapters import is_adapter_layer
from microtome.model.network import assign_weight_devices


def find_layers_name(decoder: nn.Module) -> str:
    """Return the attribute name of the longest list of modules in `decoder`, or "" if it has no list."""
    lengths = {name: len(child) for name, child in decoder.named_children() if isinstance(child, nn.ModuleList)}
    return max(lengths, key=lengths.__getitem__, default="")


def assign_model_devices(model: Any, devices: Sequence[torch.device]) -> dict[int, torch.device]:
    """Return the result of `assign_weight_devices` for the layers of `model`, before its family is known."""
    decoder = model.get_decoder()
    layers_name = find_layers_name(decoder)
    return assign_weight_devices(getattr(decoder, layers_name), devices) if layers_name else {}


def build_device_map(empty_model: Any, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """Return the `device_map` with which `from_pretrained` puts each tensor on the device where the network uses it."""
    if len(set(devices)) == 1:
        return {"": devices[0]}
    weight_devices = assign_model_devices(empty_model, devices)
    # The keys name tensors, because accelerate moves all submodules of a named module to that module's device.
    tensors = chain(
        empty_model.named_parameters(remove_duplicate=False), empty_model.named_buffers(remove_duplicate=False)
    )
    return {name: weight_devices.get(id(tensor), devices[0]) for name, tensor in tensors}


def register_transfer_hooks(module: nn.Module, activation_device: torch.device) -> None:
    """Make each submodule whose weights are on another device run there, and return to `activation_device`."""
    weight = next(module.parameters(recurse=is_adapter_layer(module)), None)
    if weight is None or weight.device == activation_device:
        for child in module.children():
            register_transfer_hooks(child, activation_device)
        return
    module.register_forward_pre_hook(partial(_move_inputs, weight.device), with_kwargs=True)
    module.register_forward_hook(partial(_move_output, activation_device))


def _move_inputs(device: torch.device, _module: nn.Module, positional: Any, keywords: Any) -> Any:
    return _move_tensors((positional, keywords), device)


def _move_output(device: torch.device, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    return _move_tensors(output, device)


def _move_tensors(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)
