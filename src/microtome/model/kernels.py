"""Kernels for the operations that dominate run time: linear maps, top-k selection and GELU."""

import math
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from microtome.core.errors import require_one_of

# Below these weight sizes, the overhead of calling oneDNN exceeds what it saves.
_MIN_AVX512_WEIGHT_SIZE = 1 << 16
_MIN_AVX2_WEIGHT_SIZE = 1 << 19
# With AVX2 alone, oneDNN is faster than MKL only for few rows, which MKL does not divide among threads. For many rows
# it is half as fast on a transposed weight, and for a single row it is slower there too.
_MIN_AVX2_ROW_COUNT = 4
_MAX_AVX2_ROW_COUNT = 256
_MAX_AVX2_ROW_COUNT_TRANSPOSED = 16
# MKL slows down on very wide outputs, such as logits, where oneDNN is faster for many rows too.
_MIN_WIDE_OUTPUT_SIZE = 1 << 14

# The batch size for which oneDNN optimizes the layout of a bfloat16 weight.
_ONEDNN_BATCH_SIZE_HINT = 1024
# Limits of the grouped top-k: it has at least 2**5 groups, and is faster only with at least 4 columns in each.
_MIN_LOG2_GROUP_COUNT = 5
_MIN_GROUP_SIZE = 4

type MatmulPolicy = Literal["torch", "onednn", "amd-avx2", "amd-avx512"]


@cache
def get_matmul_policy() -> MatmulPolicy:
    """Select how float32 matrices are multiplied on this CPU. `MICROTOME_MATMUL` overrides the selection.

    PyTorch uses MKL, which is tuned for Intel alone. oneDNN is as exact, and on AMD it is faster for some shapes.
    The selection never depends on a timing, so that one machine and thread count always give the same bits.
    """
    override = os.environ.get("MICROTOME_MATMUL")
    if override:
        require_one_of("MICROTOME_MATMUL", override, ("torch", "onednn"))
    # The operator is private to PyTorch, so a build or a release may lack it.
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if override == "torch" or not has_onednn:
        return "torch"
    if override == "onednn":
        return "onednn"
    if not _is_amd_processor():
        return "torch"
    return "amd-avx512" if _can_onednn_use_avx512() else "amd-avx2"


def _is_amd_processor() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def _can_onednn_use_avx512() -> bool:
    isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    is_limited = re.fullmatch(r"SSE41|AVX|AVX2\w*", isa_limit.upper())
    return bool(torch.cpu.get_capabilities().get("avx512_f")) and not is_limited


def should_use_onednn(policy: MatmulPolicy, row_count: int, weight: Tensor) -> bool:
    """Return whether `policy` selects oneDNN to multiply `row_count` rows by a float32 `weight`, [out, in]."""
    match policy:
        case "torch":
            return False
        case "onednn":
            return True
        case "amd-avx512":
            return weight.numel() >= _MIN_AVX512_WEIGHT_SIZE
        case "amd-avx2":
            return weight.numel() >= _MIN_AVX2_WEIGHT_SIZE and _is_onednn_faster_with_avx2(row_count, weight)


def _is_onednn_faster_with_avx2(row_count: int, weight: Tensor) -> bool:
    if weight.is_contiguous() and len(weight) >= _MIN_WIDE_OUTPUT_SIZE and row_count >= _MIN_AVX2_ROW_COUNT:
        return True
    if torch.get_num_threads() == 1:
        return False
    if weight.is_contiguous():
        return row_count <= _MAX_AVX2_ROW_COUNT
    return _MIN_AVX2_ROW_COUNT <= row_count <= _MAX_AVX2_ROW_COUNT_TRANSPOSED


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias` with the faster kernel for this processor and shape."""
    if not _is_onednn_selected(inputs, weight, bias):
        return functional.linear(inputs, weight, bias)
    if inputs.requires_grad:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return _multiply_with_onednn(inputs, weight, bias)


def apply_expert_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `apply_linear` for one expert's tokens, whose number differs in every call.

    oneDNN prepares a kernel for each new shape. With AVX2 alone, that costs more than the kernel saves.
    """
    if get_matmul_policy() == "amd-avx2":
        return functional.linear(inputs, weight, bias)
    return apply_linear(inputs, weight, bias)


def _is_onednn_selected(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
    is_cpu_float32 = weight.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if is_trainable or not is_cpu_float32 or inputs.numel() == 0:
        return False
    row_count = inputs.numel() // inputs.shape[-1]
    return should_use_onednn(get_matmul_policy(), row_count, weight)


def _multiply_with_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """Autograd support for oneDNN's linear operator. The weight is frozen, so only the inputs get a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _multiply_with_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        return apply_linear(output_gradients[0], ctx.weight.T), None, None


def select_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest entries of each row of `values`, and their column indices: both [row, k], unsorted.

    On a CPU, `topk` is much slower per element than `amax`, so long rows are searched in two stages:

    1. Divide the columns into groups, and select the `k` groups with the largest maxima. They contain the top `k`.
    2. Run `topk` on the columns of those groups alone.
    """
    row_count, column_count = values.shape
    # sqrt(column_count * k) groups minimize the work of the two stages. A power of two keeps `amax` vectorized.
    group_count = 2 ** max(round(math.log2(column_count * k) / 2), _MIN_LOG2_GROUP_COUNT)
    group_size = column_count // group_count
    if group_size < _MIN_GROUP_SIZE or not values.is_cpu:
        top = values.topk(k, sorted=False)
        return top.values, top.indices

    # Group g consists of the columns g, g + group_count, g + 2 * group_count, and so on.
    grouped_column_count = group_size * group_count
    grouped_values = values[:, :grouped_column_count].unflatten(1, (group_size, group_count))  # [row, member, group]
    top_groups = grouped_values.amax(1).topk(k, sorted=False).indices  # [row, k]
    member_offsets = torch.arange(0, grouped_column_count, group_count)  # [member]
    candidate_columns = (top_groups[:, None] + member_offsets[:, None]).flatten(1)  # [row, member * k]
    if grouped_column_count < column_count:
        ungrouped_columns = torch.arange(grouped_column_count, column_count).expand(row_count, -1)
        candidate_columns = torch.cat([candidate_columns, ungrouped_columns], 1)

    top = values.gather(1, candidate_columns).topk(k, sorted=False)
    return top.values, candidate_columns.gather(1, top.indices)


class Linear(nn.Module):
    """A frozen affine map with a weight of shape [out, in]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    @property
    def uses_bfloat16(self) -> bool:
        """Whether the calling thread is inside a `multiply_in_bfloat16` block that includes this map."""
        return self in _bfloat16_copies.get()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, [..., in], to [..., out] on the same device."""
        if self.uses_bfloat16:
            return self.apply_in_bfloat16(inputs)
        if inputs.device == self.weight.device:
            return apply_linear(inputs, self.weight, self.bias)
        # In a multi-device model only the weights are distributed, so the outputs return to the device of the inputs.
        return apply_linear(inputs.to(self.weight.device), self.weight, self.bias).to(inputs.device)

    def apply_in_bfloat16(self, inputs: Tensor, *, fuse_gelu: bool = False) -> Tensor:
        """Apply the map in bfloat16. `fuse_gelu` appends the tanh approximation of GELU, at almost no cost."""
        cast_inputs = inputs.to(self.weight.device, torch.bfloat16)
        if cast_inputs.requires_grad:  # the fused operators below have no derivatives
            bias = None if self.bias is None else self.bias.bfloat16()
            outputs = functional.linear(cast_inputs, self.weight.bfloat16(), bias)
            return (functional.gelu(outputs, approximate="tanh") if fuse_gelu else outputs).to(inputs.device)
        weight, bias = _bfloat16_copies.get()[self].parameters
        if cast_inputs.is_cpu:
            fused_activation = "gelu" if fuse_gelu else "none"
            outputs = torch.ops.mkldnn._linear_pointwise(cast_inputs, weight, bias, fused_activation, [], "tanh")
        elif fuse_gelu:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            outputs = torch._addmm_activation(bias, cast_inputs, weight.T, use_gelu=True)
        else:
            outputs = functional.linear(cast_inputs, weight, bias)
        return outputs.to(inputs.device)


class _Bfloat16Copy:
    """A projection's parameters in bfloat16. They are cast on first use, since a run may stop before their layer."""

    def __init__(self, projection: Linear) -> None:
        self._projection = projection

    @cached_property
    def parameters(self) -> tuple[Tensor, Tensor | None]:
        weight = self._projection.weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
        if weight.is_cpu:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ONEDNN_BATCH_SIZE_HINT)
        bias = self._projection.bias
        return weight, None if bias is None else bias.bfloat16()


# A context variable, so that other threads that use the same model keep full precision.
_bfloat16_copies: ContextVar[Mapping[Linear, _Bfloat16Copy]] = ContextVar("bfloat16_copies", default=frozendict())


@contextmanager
def multiply_in_bfloat16(projections: Iterable[Linear]) -> Iterator[None]:
    """Within the block, multiply `projections` in bfloat16 in the calling thread. The copies are freed on exit."""
    with _bfloat16_copies.set({projection: _Bfloat16Copy(projection) for projection in projections}):
        yield


class TanhGelu(nn.Module):
    """The tanh approximation of GELU, computed with a sigmoid because PyTorch's CPU tanh is slow.

    Since 1 + tanh(u) = 2 sigmoid(2u), the function equals x * sigmoid(x * (a + b x^2)), with the coefficients below.
    """

    _LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
    _CUBIC_COEFFICIENT = 0.044715 * _LINEAR_COEFFICIENT

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply GELU elementwise."""
        if not inputs.is_cpu or inputs.requires_grad or inputs.dtype != torch.float32:
            return functional.gelu(inputs, approximate="tanh")
        linear_coefficient = inputs.new_tensor(self._LINEAR_COEFFICIENT)
        quadratic = torch.addcmul(linear_coefficient, inputs, inputs, value=self._CUBIC_COEFFICIENT)
        return quadratic.mul_(inputs).sigmoid_().mul_(inputs)
