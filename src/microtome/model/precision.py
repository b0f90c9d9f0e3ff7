"""Mixed precision: bfloat16 matrix multiplication for training and for collecting examples. No metric uses it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from microtome.model.kernels import Linear, multiply_in_bfloat16
lazy from microtome.model.backend import BaseNetwork
lazy from microtome.model.network import Network

# Which projections use bfloat16, from the fastest mode to the most exact. Some models' attention scores are so large
# that queries and keys in bfloat16 change the attention pattern.
BFLOAT16_MODES = ("all", "not queries and keys", "none")

# Below this activation dimension, casting costs more time than bfloat16 multiplication saves.
_MIN_BFLOAT16_DIM = 256


def select_training_dtype(device: torch.device, activation_dim: int) -> torch.dtype:
    """Return bfloat16 if it is faster on `device` for vectors of size `activation_dim`, and otherwise float32."""
    is_faster = _has_native_bfloat16(device) and activation_dim >= _MIN_BFLOAT16_DIM
    return torch.bfloat16 if is_faster else torch.float32


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


@contextmanager
def enable_bfloat16_matmul(network: BaseNetwork, mode: str = "not queries and keys") -> Iterator[None]:
    """Within the block, multiply a float32 model's projections in bfloat16, if that is faster on its device.

    `mode` is one of `BFLOAT16_MODES`. The residual stream stays in float32.
    """
    with multiply_in_bfloat16(_select_projections(network, mode)):
        yield


def _select_projections(network: BaseNetwork, mode: str) -> list[Linear]:
    training_dtype = select_training_dtype(network.device, network.d_model)
    if not isinstance(network, Network):
        return []
    if mode == "none" or network.dtype != torch.float32 or training_dtype != torch.bfloat16:
        return []
    projections: list[Linear] = []
    for block in network.blocks:
        projections += [block.attn_projection, *block.neuron_projections, *filter(None, [block.mlp_projection])]
        if mode == "all":
            projections += block.qkv_projections
    return projections
