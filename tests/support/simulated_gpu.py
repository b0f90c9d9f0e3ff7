"""A simulated GPU, so that a machine without one still catches tensors left on the wrong device.

Everything is computed on the CPU. Storage that was put on "cuda" is marked, and CUDA's rules for mixing devices are
enforced on it. This says nothing of CUDA's kernels, or of speed.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# `nn.Module.to` uses the last two, to assign each parameter's `data`.
_DEVICE_AGNOSTIC_FUNCTIONS = {"view_as", "expand_as", "__deepcopy__", "_has_compatible_shallow_copy_type", "__set__"}
_SYNCHRONIZING_FUNCTIONS = {
    "item",
    "tolist",
    "nonzero",
    "unique",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


def _list_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor) and not leaf.is_mkldnn]


def _is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated_gpu", False)


def _mark_as_gpu(output):
    for tensor in _list_tensors(output):
        assert tensor.dtype != torch.float64, "Apple's GPUs have no float64"
        tensor.untyped_storage().is_simulated_gpu = True
    return output


class SimulatedGpu(TorchFunctionMode):
    synchronization_count = 0  # the calls that would have made the host wait for the GPU

    def count_synchronizations(self, function):
        initial_count = self.synchronization_count
        function()
        return self.synchronization_count - initial_count

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            return self._get_attribute(function, args[0])
        if name in ("to", "cpu", "pin_memory"):
            return self._move_tensor(name, *args, **kwargs)
        locations = {_is_on_gpu(leaf) for leaf in _list_tensors(args, kwargs)}
        default = _device.CURRENT_DEVICE if function in _device._device_constructors() else None
        if device := kwargs.get("device") or default:
            to_gpu = torch.device(device).type == "cuda"
            output = function(*args, **{**kwargs, "device": "cpu" if to_gpu else device})
            assert not (to_gpu and kwargs.get("generator")), "The generator is on the CPU"
            self.synchronization_count += to_gpu and name in ("tensor", "as_tensor")
            return _mark_as_gpu(output) if to_gpu else output
        if True not in locations or name in _DEVICE_AGNOSTIC_FUNCTIONS:
            return function(*args, **kwargs)
        self._validate_devices(name, args, kwargs)
        output = function(*args, **kwargs)
        return output if name == "copy_" else _mark_as_gpu(output)

    def _get_attribute(self, getter, tensor):
        if tensor.is_mkldnn or not _is_on_gpu(tensor):
            return getter(tensor)
        gpu_attributes = {"device": GPU, "is_cuda": True, "is_cpu": False}
        return gpu_attributes.get(getattr(getter.__self__, "__name__", None), _mark_as_gpu(getter(tensor)))

    def _move_tensor(self, name, tensor, *args, **kwargs):
        if name == "pin_memory":
            return tensor
        if args and isinstance(args[0], Tensor):
            args = (GPU if _is_on_gpu(args[0]) else "cpu", args[0].dtype)
        kwargs.pop("copy", None)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*(["cpu"] if name == "cpu" else args), **kwargs)
        to_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
        changes_device = to_gpu != _is_on_gpu(tensor)
        self.synchronization_count += changes_device and not non_blocking
        output = tensor.to(dtype or tensor.dtype, copy=changes_device, memory_format=layout or torch.preserve_format)
        return _mark_as_gpu(output) if to_gpu else output

    def _validate_devices(self, name, args, kwargs):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a tensor on the GPU"
        self.synchronization_count += name in _SYNCHRONIZING_FUNCTIONS
        operands = _list_tensors(args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            indices = [leaf for leaf in tree_leaves([args[1]]) if isinstance(leaf, Tensor)]
            assert _is_on_gpu(args[0]) or not any(map(_is_on_gpu, indices)), (
                "The index is on the GPU, and the tensor is not"
            )
            self.synchronization_count += any(
                leaf.dtype == torch.bool or not _is_on_gpu(leaf) for leaf in indices if leaf.ndim
            )
            # Only a plain slice can be assigned to from another device.
            operands = _list_tensors(args[0], args[2:]) if any(leaf.ndim for leaf in indices) else []
        locations = {_is_on_gpu(leaf) for leaf in operands if leaf.ndim or _is_on_gpu(leaf) or name in ("stack", "cat")}
        assert len(locations) < 2 or name == "copy_", f"{name} was given tensors on two devices"


@contextmanager
def simulate_gpu():
    return_values = {
        "torch.cuda.mem_get_info": (8 << 30, 8 << 30),
        "torch.cuda.memory_reserved": 0,
        "torch.cuda.memory_allocated": 0,
        "torch.cuda.is_bf16_supported": True,
    }
    with ExitStack() as stack:
        for name, return_value in return_values.items():
            stack.enter_context(patch(name, return_value=return_value))
        # A `TorchFunctionMode` is thread-local, and transformers would read checkpoints in a thread pool.
        stack.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        for module in (
            "superposition.analysis",
            "model.devices",
        ):  # in this order, the toy is imported before the patch
            stack.enter_context(patch(f"microtome.{module}.resolve_device", lambda name: CPU if name == "cpu" else GPU))
        yield stack.enter_context(SimulatedGpu())
