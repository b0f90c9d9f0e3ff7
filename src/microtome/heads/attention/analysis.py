"""`microtome.attention`: record the attention patterns of one prompt."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from microtome.core import progress
from microtome.core.errors import InputError, require_at_least, validate_seed
from microtome.core.registry import require_analysis
from microtome.heads.attention.result import AttentionPatterns, AttentionResult
from microtome.heads.patterns import build_pattern_masks, compute_masked_attention
from microtome.model import Model, Prompts, Site, isolate_torch_state, require_memory

MAX_WEIGHT_COUNT = 2**30
# In float16, and as much again while the result is saved.
_BYTES_PER_WEIGHT = 4


@isolate_torch_state()
def attention(model: Model, prompt: Prompts, *, layers: Iterable[int] | None = None, seed: int = 0) -> AttentionResult:
    """Record every head's attention pattern on one prompt.

    Parameters
    ----------
    model
        The model to run.
    prompt
        One prompt, as text or tokens.
    layers
        The layers to record. By default, all that have the site `pattern`.
    seed
        Saved in the result's provenance. The analysis draws no random numbers.

    Returns
    -------
    AttentionResult
        The attention weights, and each head's previous-token, duplicate-token and induction scores on this prompt.

    Raises
    ------
    InputError
        If `prompt` is not a single prompt, if `layers` is empty or out of range, if one of `layers` or the whole
        model lacks the site `pattern`, or if the result would contain more than 2**30 attention weights, or
        would not fit in memory.

    Examples
    --------
    >>> result = microtome.attention(model, "one two three one two", layers=[0, 2])
    >>> induction_scores = result.table()["induction"]
    """
    validate_seed(seed)
    require_analysis(model, "attention")
    tokens = model.tokenize_single(prompt)
    requested_sites = (
        "pattern" if layers is None else [Site("pattern", model.validate_layer(layer)) for layer in layers]
    )
    layer_indices = sorted({site.layer for site in model.find_sites(requested_sites)})
    require_at_least("The number of layers", len(layer_indices), 1)

    token_count = tokens.sequence_length
    # `model.n_heads` counts only the layers that also have the site `z`.
    max_head_count = max(model.get_site_shape(site)[0] for site in model.filter_sites("pattern"))
    shape = (len(layer_indices), max_head_count, token_count, token_count)  # [layer index, head, query, key]
    weight_count = math.prod(shape)
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(
            f"{token_count:,} tokens in {len(layer_indices)} layers make {weight_count:,} attention weights, and the "
            f"limit for a report is {MAX_WEIGHT_COUNT:,}. Pass fewer `layers` (`--layers`), or a shorter `prompt`."
        )

    advice = "Pass fewer `layers` (`--layers`), or a shorter `prompt`."
    require_memory(_BYTES_PER_WEIGHT * weight_count, torch.device("cpu"), "Recording this attention", advice)
    weights = np.full(shape, np.nan, np.float16)
    masks = build_pattern_masks(tokens)
    scores = {name: np.full((model.n_layers, max_head_count), np.nan) for name in masks}
    # Each run resumes where the last one stopped, so only one layer's pattern is in memory at full precision.
    start_layer = 0
    residual_stream = None
    for index, layer in enumerate(progress.track_progress(layer_indices, "Recording attention")):
        site = f"pattern.{layer}"
        trace = model.run(tokens, site, start=start_layer, stop=layer + 1, resid=residual_stream)
        start_layer = layer + 1
        residual_stream = trace.resid
        pattern = trace[site]  # [1, query, head, key]
        head_count = pattern.shape[2]
        weights[index, :head_count] = pattern[0].transpose(0, 1).half().cpu()
        for name, mask in masks.items():
            scores[name][layer, :head_count] = compute_masked_attention(pattern, mask)[0]

    token_texts = model.tokenizer.format_tokens(tokens.get_row(0))
    return AttentionResult(
        provenance=model.create_provenance(seed),
        patterns=AttentionPatterns(token_texts, layer_indices, weights),
        scores=scores,
    )
