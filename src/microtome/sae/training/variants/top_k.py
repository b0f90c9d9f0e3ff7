"""TopK and BatchTopK, which select a fixed number of pre-activations and need no penalty."""

import math
from functools import partial
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import pad

from microtome.core import distributed
from microtome.sae.sparse_activations import (
    SparseActivations,
    compute_sparse_preactivations,
    select_above_threshold,
    select_top_k_entries,
)
from microtome.sae.training.variants.base import InferenceActivation, Variant, VariantConfig


class TopK(Variant):
    """Each token keeps its `k` largest pre-activations.

    Gao et al. (2024), "Scaling and evaluating sparse autoencoders".
    """

    @override
    def select_candidates(self, inputs: Tensor, encoder: Tensor, bias: Tensor) -> SparseActivations:
        k = self.config.k
        local_top_k = compute_sparse_preactivations(inputs, encoder, bias, partial(select_top_k_entries, k=k))
        if distributed.get_world_size() == 1:
            return local_top_k
        top_values = local_top_k.values.view(len(inputs), -1)  # [token, k]
        return local_top_k.filter_entries(_mask_global_top_k(top_values, k).flatten())

    @override
    def export_activation(self) -> InferenceActivation:
        return InferenceActivation("topk", k=self.config.k)


class BatchTopK(Variant):
    """The batch keeps its `k * token_count` largest pre-activations, so a token's L0 can vary.

    After training, a moving average of the smallest selected value is the threshold of every latent.

    Bussmann, Leask and Nanda (2024), "BatchTopK Sparse Autoencoders".
    """

    _THRESHOLD_UPDATE_RATE = 0.05
    _PREFILTER_FRACTION = 0.8

    def __init__(self, config: VariantConfig) -> None:
        super().__init__(config)
        self.threshold = torch.tensor(self.initial_threshold * self.initial_encoder_norm, device=config.device)
        self.buffers["cut"] = self.threshold

    @override
    def select_candidates(self, inputs: Tensor, encoder: Tensor, bias: Tensor) -> SparseActivations:
        batch_k = self.config.k * len(inputs)

        # A top-k over all pre-activations is slow, so first drop those well below the recent threshold.
        # That nearly always leaves `batch_k` of them. If it does not, keep every positive one.
        for lower_bound in (self._PREFILTER_FRACTION * self.threshold, 0.0):
            selector = partial(select_above_threshold, threshold=lower_bound)
            prefiltered = compute_sparse_preactivations(inputs, encoder, bias, selector)
            has_enough_entries = sum(distributed.all_gather_objects(len(prefiltered.values))) >= batch_k
            if has_enough_entries:
                break

        # Zero padding gives every process `batch_k` values to contribute. The padding is never selected.
        top_values, top_indices = pad(prefiltered.values, (0, batch_k)).topk(batch_k, sorted=False)
        is_selected = _mask_global_top_k(top_values, batch_k) & (top_values > 0)

        local_minimum = top_values.where(is_selected, math.inf).amin(0, keepdim=True)
        global_minimum = torch.cat(distributed.all_gather_tensors(local_minimum)).amin()
        batch_threshold = global_minimum if has_enough_entries else torch.zeros_like(global_minimum)
        self.threshold.lerp_(batch_threshold, self._THRESHOLD_UPDATE_RATE)

        entry_mask = torch.zeros_like(prefiltered.values, dtype=torch.bool)
        entry_mask.index_fill_(0, top_indices[is_selected], True)
        return prefiltered.filter_entries(entry_mask)

    @override
    def export_activation(self) -> InferenceActivation:
        return InferenceActivation(threshold=self.threshold.expand(self.config.latent_count))


def _mask_global_top_k(local_values: Tensor, k: int) -> Tensor:
    """Return which of `local_values` are among the `k` largest of all processes' values, along the last axis."""
    all_values = torch.cat(distributed.all_gather_tensors(local_values), -1)
    top_indices = all_values.topk(k, sorted=False).indices
    global_mask = torch.zeros_like(all_values, dtype=torch.bool).scatter_(-1, top_indices, True)
    return global_mask.chunk(distributed.get_world_size(), -1)[distributed.get_rank()]
