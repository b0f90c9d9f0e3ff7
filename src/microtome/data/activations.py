"""A model's activations on a corpus: recorded, normalized and shuffled in bounded memory.

`calibrate_scales` measures each site's mean, standard deviation and outlier threshold on a sample of rows.
`ActivationStream` then supplies training batches:

1. Shuffle the rows of the corpus, with a new permutation for each pass.
2. Divide that order into buffers of equally many rows. Only one buffer is in memory at a time.
3. To fill a buffer, run the model on its rows, normalize the activations, and mark special tokens and outliers.
4. Shuffle the tokens within the buffer `reuse` times, and concatenate those orders.
5. Return a requested range of that token order, without the marked tokens.

Each permutation depends only on the seed and on the index of the pass or buffer. Any range can therefore be read
without reading the ranges before it, which is how a training run resumes.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from microtome.core import distributed
from microtome.core.errors import InputError
from microtome.core.storage.atomic_write import write_cache_file
from microtome.data.corpus import ROW_LENGTH, PackedRows
lazy from microtome.model import (
    BFLOAT16_MODES,
    Model,
    ModelFingerprint,
    Site,
    Tokens,
    copy_to_device,
    select_training_dtype,
)

_OUTLIER_NORM_RATIO = 5  # relative to the median norm
_CALIBRATION_ROW_COUNT = 32
_MAX_BFLOAT16_ERROR = 1e-3  # as a fraction of the variance: a hundredth of a good dictionary's reconstruction error
_BFLOAT16_ERROR_QUANTILE = 0.9  # over tokens
_MAX_BUFFER_ROW_COUNT = 1024
_MAX_CUDA_BUFFER_BYTES = 4 * 2**30
_MAX_CPU_BUFFER_BYTES = 256 * 2**20

type Activations = Mapping[Site, Tensor]


def record_activations(model: Model, tokens: Tokens, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Record each site as [row, position, activation_dim] in float32, running only the layers that are needed."""
    recorded_sites = [_find_earliest_equivalent(model, site) for site in sites]
    last_layer = max(site.layer for site in recorded_sites)
    trace = model.run(tokens, recorded_sites, stop=last_layer + 1)
    return {site: trace[recorded].flatten(2).float() for site, recorded in zip(sites, recorded_sites, strict=True)}


def _find_earliest_equivalent(model: Model, site: Site) -> Site:
    """Replace `resid_pre` with the previous layer's `resid_post`, which needs one layer fewer, if they are equal."""
    if site.name == "resid_pre" and site.layer and not model.bound_edits:
        return Site("resid_post", site.layer - 1)
    return site


def split_row_batches(model: Model, rows: PackedRows, row_count: int | None = None) -> list[slice]:
    """Divide `range(row_count)`, by default all rows, into batches that are the same on every rank."""
    if row_count is None:
        row_count = len(rows)
    local_token_budget = model.compute_token_budget(rows.row_length)
    token_budget = min(distributed.all_gather_objects(local_token_budget))
    batch_size = max(1, token_budget // rows.row_length)
    return [slice(start, min(start + batch_size, row_count)) for start in range(0, row_count, batch_size)]


@dataclass(frozen=True, eq=False)
class ActivationScale:
    """The statistics with which one site's activations are normalized.

    Attributes
    ----------
    mean
        [activation_dim], without outliers.
    std
        The root of the mean variance of a coordinate, without outliers; 1 for constant activations.
    outlier_norm
        A token is an outlier if the norm of its activation exceeds this.
    """

    mean: Tensor
    std: float
    outlier_norm: float

    @classmethod
    def from_activations(cls, activations: Tensor) -> Self:
        """Estimate the statistics from a [token, activation_dim] sample."""
        norms = activations.norm(dim=-1)
        outlier_norm = compute_outlier_norm(norms)
        inliers = activations[norms <= outlier_norm]
        std = float(inliers.var(0).mean().sqrt())
        return cls(inliers.mean(0), std or 1.0, outlier_norm)


def compute_outlier_norm(norms: Tensor) -> float:
    """Return the norm above which a token is an outlier, from a sample of activations' `norms`, [token]."""
    return _OUTLIER_NORM_RATIO * float(norms.median())


def calibrate_scales(model: Model, rows: PackedRows, sites: Sequence[Site]) -> dict[Site, ActivationScale]:
    """Estimate each site's scale from the content tokens of evenly spaced rows."""
    row_stride = math.ceil(len(rows) / _CALIBRATION_ROW_COUNT)
    tokens = rows.get_tokens(slice(None, None, row_stride))
    content_mask = rows.compute_content_mask(tokens)
    activations = record_activations(model, tokens, sites)
    return {site: ActivationScale.from_activations(values[content_mask]) for site, values in activations.items()}


def find_outliers(activations: Activations, scales: Mapping[Site, ActivationScale]) -> Tensor:
    """Return a mask, without the last axis of `activations`, of the tokens that are outliers at any of `scales`."""
    site_masks = [activations[site].norm(dim=-1) > scale.outlier_norm for site, scale in scales.items()]
    return torch.stack(site_masks).any(0)


def compute_inlier_mask(
    rows: PackedRows, tokens: Tokens, activations: Activations, scales: Mapping[Site, ActivationScale]
) -> Tensor:
    """Return a [row, position] mask, on the activations' device, that is false for special tokens and outliers."""
    outlier_mask = find_outliers(activations, scales)
    content_mask = copy_to_device(rows.compute_content_mask(tokens), outlier_mask.device)
    return content_mask & ~outlier_mask


def select_bfloat16_mode(model: Model, rows: PackedRows, scales: Mapping[Site, ActivationScale]) -> str:
    """Return the fastest mode of `enable_bfloat16_matmul` that adds negligible error at every site in `scales`."""
    *approximate_modes, exact_mode = BFLOAT16_MODES
    if select_training_dtype(model.device, model.d_model) != torch.bfloat16:
        return exact_mode
    tokens = rows.get_tokens(slice(2))
    sites = list(scales)
    exact = record_activations(model, tokens, sites)
    for mode in approximate_modes:
        with model.enable_bfloat16_matmul(mode):
            approximate = record_activations(model, tokens, sites)
        if all(_is_error_negligible(approximate[site], exact[site], scales[site]) for site in sites):
            return mode
    return exact_mode


def _is_error_negligible(approximate: Tensor, exact: Tensor, scale: ActivationScale) -> bool:
    relative_error = (approximate - exact).square().mean(-1) / scale.std**2  # [row, position]
    return bool(relative_error.quantile(_BFLOAT16_ERROR_QUANTILE) < _MAX_BFLOAT16_ERROR)


def get_max_buffer_bytes(device: torch.device, activation_dim: int) -> int:
    """Return the size limit of an `ActivationStream`'s buffer. `activation_dim` is summed over its sites."""
    device_limit = _MAX_CUDA_BUFFER_BYTES if device.type == "cuda" else _MAX_CPU_BUFFER_BYTES
    row_bytes = ROW_LENGTH * activation_dim * torch.float32.itemsize
    return min(device_limit, _MAX_BUFFER_ROW_COUNT * row_bytes)


@dataclass(frozen=True, eq=False)
class _ShuffledBuffer:
    """The activations of one buffer's rows, and the order in which to return them."""

    index: int
    activations: Tensor  # [token, activation_dim], not shuffled
    inlier_indices: Tensor  # [reuse * inlier]: indices into `activations`, shuffled
    # [reuse * token + 1]: the number of inliers before each offset in the shuffled order of all tokens. It is a
    # NumPy array, so that reading a batch never synchronizes with a GPU.
    cumulative_inlier_counts: np.ndarray

    @classmethod
    def from_tensors(cls, index: int, activations: Tensor, inlier_mask: Tensor, seed: int, reuse: int) -> Self:
        # The last entry makes the seed differ from that of the row permutation, `[seed, pass_index]`.
        generator = np.random.default_rng([seed, index, 1])
        token_order = np.concatenate([generator.permutation(len(inlier_mask)) for _ in range(reuse)])
        shuffled_mask = inlier_mask.cpu().numpy()[token_order]
        inlier_indices = torch.tensor(token_order[shuffled_mask], device=activations.device)
        return cls(index, activations, inlier_indices, np.append(0, shuffled_mask.cumsum()))

    def select_inliers(self, start: int, stop: int) -> Tensor:
        """Return the inliers between two offsets in the shuffled order, which are clipped to this buffer."""
        offsets = np.clip([start, stop], 0, len(self.cumulative_inlier_counts) - 1)
        inlier_start, inlier_stop = self.cumulative_inlier_counts[offsets]
        return self.activations.index_select(0, self.inlier_indices[inlier_start:inlier_stop]).float()


class ActivationStream:
    """A shuffled sequence of normalized activations, with random access. See the module's docstring.

    Parameters
    ----------
    model
        The model to run.
    rows
        The corpus. It is repeated if it has fewer than `token_count` tokens.
    scales
        The sites to record, each with the statistics that normalize it.
    token_count
        The number of tokens to run the model on, including the special tokens and outliers that `read_range` omits.
    seed
        Determines the order.
    cache_directory
        A directory in which to store the buffers, so that a stream with equal arguments need not run the model.
    reuse
        The number of times that each activation occurs. The length of the sequence is `reuse * token_count`.
    """

    def __init__(
        self,
        model: Model,
        rows: PackedRows,
        scales: dict[Site, ActivationScale],
        token_count: int,
        seed: int,
        cache_directory: Path | None = None,
        *,
        reuse: int = 1,
    ) -> None:
        self.model = model
        self.rows = rows
        self.scales = scales
        self.seed = seed
        self.reuse = reuse
        self.dtype = select_training_dtype(model.device, model.d_model)
        self._site_dims = [len(scale.mean) for scale in scales.values()]
        self._activation_dim = sum(self._site_dims)  # a buffer concatenates the sites
        self._total_row_count = math.ceil(token_count / rows.tokens_per_row)

        row_bytes = rows.tokens_per_row * self._activation_dim * self.dtype.itemsize
        row_capacity = get_max_buffer_bytes(model.device, self._activation_dim) // row_bytes
        self._rows_per_buffer = min(max(row_capacity, 1), _MAX_BUFFER_ROW_COUNT)
        self._buffer: _ShuffledBuffer | None = None

        self._cache_directory: Path | None = None
        if cache_directory:
            cache_key = self._compute_cache_key(token_count, row_capacity)
            self._cache_directory = Path(cache_directory).expanduser() / cache_key

    def read_range(self, start: int, stop: int) -> dict[Site, Tensor]:
        """Return tokens `start` to `stop` of the sequence, as [token, activation_dim] in float32 for each site.

        Special tokens and outliers are omitted, so there may be fewer than `stop - start` tokens.
        """
        tokens_per_buffer = self.reuse * self._rows_per_buffer * self.rows.tokens_per_row
        chunks = [torch.zeros(0, self._activation_dim, device=self.model.device)]  # the result for an empty range
        if stop > start:
            first_buffer_index = start // tokens_per_buffer
            last_buffer_index = (stop - 1) // tokens_per_buffer
            for buffer_index in range(first_buffer_index, last_buffer_index + 1):
                buffer_start = buffer_index * tokens_per_buffer
                chunks.append(self._get_buffer(buffer_index).select_inliers(start - buffer_start, stop - buffer_start))
        site_activations = torch.cat(chunks).split(self._site_dims, dim=1)
        return dict(zip(self.scales, site_activations, strict=True))

    def read_sample(self, max_token_count: int) -> dict[Site, Tensor]:
        """Return `read_range` of up to `max_token_count` distinct tokens, all from the first buffer."""
        return self.read_range(0, min(max_token_count, len(self._get_buffer(0).activations)))

    def _compute_cache_key(self, token_count: int, row_capacity: int) -> str:
        """Hash everything that determines the buffers. Any change to the hashed text invalidates users' caches."""
        key_fields = (
            ModelFingerprint.from_model(self.model).digest,
            list(self.scales),
            [scale.mean.tolist() for scale in self.scales.values()],
            self.rows.compute_digest(),
            token_count,
            self.seed,
            self.dtype,
            row_capacity,
        )
        return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:16]

    def _get_buffer(self, buffer_index: int) -> _ShuffledBuffer:
        if self._buffer is None or self._buffer.index != buffer_index:
            self._buffer = None  # free the previous buffer before allocating the next
            activations, inlier_mask = self._load_or_compute_buffer(buffer_index)
            self._buffer = _ShuffledBuffer.from_tensors(buffer_index, activations, inlier_mask, self.seed, self.reuse)
        return self._buffer

    def _load_or_compute_buffer(self, buffer_index: int) -> tuple[Tensor, Tensor]:
        """Return the result of `_compute_buffer`, from the cache if every rank has it."""
        if self._cache_directory is None:
            return self._compute_buffer(buffer_index)
        cache_file = self._cache_directory / f"{buffer_index}.safetensors"
        try:
            if all(distributed.all_gather_objects(cache_file.exists())):
                tensors = load_file(cache_file)
                return tensors["values"].to(self.model.device), tensors["kept"].to(self.model.device)
            activations, inlier_mask = self._compute_buffer(buffer_index)
            if distributed.get_rank() == 0:
                write_cache_file(cache_file, partial(save_file, {"values": activations, "kept": inlier_mask}))
        except SafetensorError as error:
            raise InputError(
                f"The `cache` directory {self._cache_directory} is damaged or full ({error}). Remove it."
            ) from error
        return activations, inlier_mask

    @cached_property
    def _bfloat16_mode(self) -> str:
        return select_bfloat16_mode(self.model, self.rows, self.scales)

    def _compute_buffer(self, buffer_index: int) -> tuple[Tensor, Tensor]:
        """Run the model on a buffer's rows. Return [token, activation_dim] activations and a [token] inlier mask."""
        row_start = buffer_index * self._rows_per_buffer
        row_stop = min(row_start + self._rows_per_buffer, self._total_row_count)
        row_indices = self.rows.get_shuffled_indices(row_start, row_stop, self.seed)

        # Each rank fills its own batches and leaves the others zero, so the sum over ranks is the whole buffer.
        token_shape = (len(row_indices), self.rows.tokens_per_row)
        activations = torch.zeros(*token_shape, self._activation_dim, dtype=self.dtype, device=self.model.device)
        inlier_mask = torch.zeros(token_shape, dtype=torch.uint8, device=self.model.device)
        with self.model.enable_bfloat16_matmul(self._bfloat16_mode):
            batches = split_row_batches(self.model, self.rows, len(row_indices))
            for batch in batches[distributed.get_rank() :: distributed.get_world_size()]:
                self._fill_batch(self.rows.get_tokens(row_indices[batch]), activations[batch], inlier_mask[batch])
        activations = distributed.all_reduce_sum(activations)
        inlier_mask = distributed.all_reduce_sum(inlier_mask)
        return activations.flatten(0, 1), inlier_mask.flatten().bool()

    def _fill_batch(self, tokens: Tokens, activations: Tensor, inlier_mask: Tensor) -> None:
        """Write the normalized activations of `tokens`, and their mask, into views of a buffer."""
        positions = slice(self.rows.start_token_count, None)
        recorded = record_activations(self.model, tokens, list(self.scales))
        inlier_mask[:] = compute_inlier_mask(self.rows, tokens, recorded, self.scales)[:, positions]
        site_views = activations.split(self._site_dims, dim=2)
        for site_view, (site, scale) in zip(site_views, self.scales.items(), strict=True):
            centered = recorded[site][:, positions] - scale.mean
            site_view.copy_(centered.div_(scale.std))
