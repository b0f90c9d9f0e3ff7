"""Batch sizes: how many tokens one pass computes, given the free memory and the kind of device."""

import math

from torch import Tensor

from microtome.core import distributed
from microtome.model.backend import BaseBlock, BaseNetwork
from microtome.model.devices import get_free_memory

# Above `_MAX_CPU_TOKENS` per batch, CPU matmul throughput is flat and the activations no longer fit in the CPU cache.
_MAX_CPU_TOKENS = 1024
_MAX_GPU_TOKENS = 65536
_MAX_CPU_LOGIT_TOKENS = 512
_MAX_GPU_LOGIT_TOKENS = 8192
_FREE_MEMORY_FRACTION = 0.25
_DEFAULT_EXPANSION = 4  # the assumed hidden size of a feed-forward block without `neurons`, divided by d_model
_BYTES_PER_LOGIT = 12  # in float32, with two temporaries such as log-probabilities

# The values of `token_count * d_model**2` at which a layer takes a GPU as long as it takes the host to launch.
_MIN_HALF_PRECISION_WORK = 8e9
_MIN_FULL_PRECISION_WORK = 8e8
# With fewer tokens, a CPU spends most of a layer's time reading its weights.
_MIN_EFFICIENT_CPU_TOKENS = 32


def compute_token_budget(network: BaseNetwork, sequence_length: int, *, backward: bool = False) -> int:
    """Return the maximum number of tokens in one pass over rows of up to `sequence_length` tokens."""
    # Estimates of the elements per token: one layer's temporaries, and one layer's entries in a sweep's cache.
    temporary_size = max(_estimate_temporary_size(block, network.d_model, sequence_length) for block in network.blocks)
    cached_size = 5 * network.d_model
    if backward:
        elements_per_token = temporary_size * network.layer_count  # autograd saves every layer's temporaries
    else:
        elements_per_token = temporary_size + cached_size * network.layer_count
    max_tokens = _MAX_CPU_TOKENS if network.device.type == "cpu" else _MAX_GPU_TOKENS
    return _fit_token_count(network, elements_per_token * network.dtype.itemsize, max_tokens)


def _estimate_temporary_size(block: BaseBlock, d_model: int, sequence_length: int) -> int:
    """Estimate the number of elements per token in the temporaries of one layer."""
    hidden_size = block.neuron_count or _DEFAULT_EXPANSION * d_model
    # A token mixer without heads, such as a state-space scan, is assumed to need as much as one head's pattern.
    pattern_size = max(block.n_heads, 1) * sequence_length
    expert_output_size = block.expert_count * d_model
    return 8 * d_model + 4 * hidden_size + 3 * (pattern_size + expert_output_size)


def compute_logit_batch_size(network: BaseNetwork) -> int:
    """Return the maximum number of tokens to unembed at once. A token's logits are larger than its activations."""
    max_tokens = _MAX_CPU_LOGIT_TOKENS if network.device.type == "cpu" else _MAX_GPU_LOGIT_TOKENS
    return _fit_token_count(network, _BYTES_PER_LOGIT * network.vocabulary_size, max_tokens)


def compute_min_efficient_tokens(network: BaseNetwork) -> int:
    """Return the token count below which a pass is bound by fixed costs, so that more tokens cost little."""
    if network.device.type == "cpu":
        return _MIN_EFFICIENT_CPU_TOKENS
    min_work = _MIN_HALF_PRECISION_WORK if network.dtype.itemsize == 2 else _MIN_FULL_PRECISION_WORK
    return int(min_work / network.d_model**2)


def split_batches(
    network: BaseNetwork,
    lengths: Tensor,
    *,
    backward: bool = False,
    budget_fraction: float = 1,
    across_ranks: bool = False,
) -> list[Tensor]:
    """Group rows of similar `lengths` into batches that fit the token budget: see `Model.split_batches`."""
    max_row_count = math.ceil(len(lengths) / distributed.get_world_size()) if across_ranks else len(lengths)
    remaining_rows = lengths.argsort(descending=True, stable=True)
    batches = []
    while len(remaining_rows):
        sequence_length = int(lengths[remaining_rows[0]])
        token_budget = int(budget_fraction * compute_token_budget(network, sequence_length, backward=backward))
        row_count = min(max(1, token_budget // sequence_length), max_row_count)
        batches.append(remaining_rows[:row_count].sort().values)
        remaining_rows = remaining_rows[row_count:]
    # Free memory differs between processes, so all of them use the batches of rank 0.
    return distributed.all_gather_objects(batches)[0] if across_ranks else batches


def _fit_token_count(network: BaseNetwork, bytes_per_token: int, max_tokens: int) -> int:
    """Return the number of tokens that fit in the memory budget, from 1 to `max_tokens`."""
    token_count = int(_FREE_MEMORY_FRACTION * get_free_memory(network.device) / bytes_per_token)
    return max(1, min(token_count, max_tokens))
