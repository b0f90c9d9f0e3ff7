"""What a feature's decoder says about it: its direct effect on the logits, and the most similar other decoders."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import normalize

from microtome.core import progress
from microtome.data.prose import tokenize_prose
from microtome.model import (
    Model,
    Site,
    apply_linear,
    find_true_indices,
    select_top_k,
    select_training_dtype,
    split_vocabulary,
)
from microtome.sae.coder import SparseCoder

# The `weight_scores` of a result that lists the output of `find_top_logit_tokens`.
LOGIT_TOKEN_DESCRIPTION = "The tokens that each feature or neuron promotes or suppresses"

_CHUNK_SIZE = 256
_MIN_TOKEN_COUNT = 4096  # per vocabulary chunk, since each chunk costs a top-k selection for every direction
_MEAN_SAMPLE_SIZE = 256
_PROSE_TOKEN_COUNT = 24
_IMPROBABLE_TOKEN_FRACTION = 0.02

_improbable_token_cache: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()


def compute_residual_directions(model: Model, coder: SparseCoder) -> Tensor | None:
    """Return what each feature adds to the residual stream, [feature, d_model], summed over the layers it writes.

    The result is None if the coder's output does not reach the residual stream by a verified linear map.
    """
    features = torch.arange(coder.feature_count, device=model.device)
    decoder_directions = coder.get_decoder_directions(features)  # [feature, output site, dim]
    residual_directions = []
    for site, vectors in zip(coder.writes, decoder_directions.unbind(1), strict=True):
        projected = _project_to_residual(model, site, vectors)
        if projected is None:
            return None
        residual_directions.append(projected)
    return torch.stack(residual_directions).sum(0)


def concatenate_residual_directions(model: Model, coders: Sequence[SparseCoder]) -> Tensor | None:
    """Return every coder's residual stream directions, [feature, d_model], or None if a coder has none."""
    directions_by_coder = [compute_residual_directions(model, coder) for coder in coders]
    if any(directions is None for directions in directions_by_coder):
        return None
    return torch.cat([directions for directions in directions_by_coder if directions is not None])


def _project_to_residual(model: Model, site: Site, vectors: Tensor) -> Tensor | None:
    """Return what `vectors` at `site` add to the residual stream, up to a norm's scale, or None if nonlinear."""
    layer = model.layers[site.layer]
    if site.name.startswith("resid"):
        return vectors
    if not layer.is_additive:
        return None
    match site.name:
        case "attn_out" | "mlp_out":
            return vectors
        case "z" if layer.has_weights("o"):
            raw_output = apply_linear(vectors, layer.attention.output_weight.to(vectors))
        case "neurons":
            raw_output = apply_linear(vectors, layer.mlp.output_weight.to(vectors))
        case "expert_out":
            raw_output = vectors.unflatten(1, (layer.expert_count, -1)).sum(1)
        case "attn_out_raw" | "mlp_out_raw":
            raw_output = vectors
        case _:
            return None
    branch = layer.attention if site.name in ("z", "attn_out_raw") else layer.mlp
    output = branch.output_norm.apply_without_bias(raw_output) if branch.output_norm else raw_output
    return output * branch.output_multiplier


def find_top_logit_tokens(model: Model, directions: Tensor, count: int, signs: tuple[int, ...] = (1, -1)) -> Tensor:
    """Return the ids of the tokens whose logits each direction raises most (sign 1) or lowers most (sign -1).

    `directions` is [direction, d_model], and the result is [direction, sign, count], on the CPU.
    """
    return find_top_logit_effects(model, directions, count, signs)[1]


def find_top_logit_effects(
    model: Model, directions: Tensor, count: int, signs: tuple[int, ...] = (1, -1)
) -> tuple[Tensor, Tensor]:
    """Return the magnitudes of the logit changes, without the final norm's scale, and `find_top_logit_tokens`."""
    # Equal batches, because a small remainder would read every weight again for little work.
    batch_count = max(1, len(directions) // _CHUNK_SIZE)
    batches = model.final_norm.apply_without_bias(directions).tensor_split(batch_count)
    weight = model.unembedding_weight
    # Centering changes no ranking, and leaves bfloat16's precision to the differences between tokens.
    mean_weight = weight[:: len(weight) // _MEAN_SAMPLE_SIZE + 1].mean(0)
    is_improbable = torch.zeros(len(weight), dtype=torch.bool).index_fill_(0, find_improbable_tokens(model).cpu(), True)
    dtype = select_training_dtype(model.device, model.d_model)

    # The best tokens so far, [direction, sign, rank].
    magnitudes = torch.zeros(len(directions), len(signs), 0, dtype=dtype, device=directions.device)
    token_ids = torch.zeros_like(magnitudes, dtype=torch.long)
    chunks = split_vocabulary(len(weight), batches[0], min_vector_count=_CHUNK_SIZE, min_chunk_size=_MIN_TOKEN_COUNT)
    for chunk in progress.track_progress(chunks, "Computing logit effects"):
        centered_weight = torch.sub(weight[chunk], mean_weight, out=torch.empty_like(weight[chunk], dtype=dtype))
        centered_weight.index_fill_(0, find_true_indices(is_improbable[chunk], weight.device), 0)
        top_by_batch = [_select_top_logits(batch.to(dtype), centered_weight, count, signs) for batch in batches]
        chunk_magnitudes, chunk_ids = map(torch.cat, zip(*top_by_batch, strict=True))
        magnitudes, order = torch.cat([magnitudes, chunk_magnitudes], 2).sort(descending=True, stable=True)
        magnitudes = magnitudes[..., :count]
        token_ids = torch.cat([token_ids, chunk_ids + chunk.start], 2).gather(2, order[..., :count])
    return magnitudes.float().cpu(), token_ids.cpu()


def _select_top_logits(directions: Tensor, weight: Tensor, count: int, signs: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the largest signed logits, and their indices among the rows of `weight`, both [direction, sign, rank]."""
    logits = apply_linear(directions, weight)  # [direction, token]
    top_by_sign = [select_top_k(logits if sign > 0 else -logits, min(count, len(weight))) for sign in signs]
    magnitudes, indices = zip(*top_by_sign, strict=True)
    return torch.stack(magnitudes, 1), torch.stack(indices, 1)


def find_improbable_tokens(model: Model) -> Tensor:
    """Return the least likely tokens in prose. They are undertrained, with extreme weights that top every list."""
    if model not in _improbable_token_cache:
        prose_ids = tokenize_prose(model).get_row(0)[:_PROSE_TOKEN_COUNT]
        mean_logits = model.unembed(model.unbind_edits().run([prose_ids]).final[0, 1:].mean(0))
        count = int(_IMPROBABLE_TOKEN_FRACTION * len(mean_logits))
        _improbable_token_cache[model] = mean_logits.topk(count, largest=False).indices
    return _improbable_token_cache[model]


def find_nearest_directions(queries: Tensor, candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's largest cosines with `candidates`, and those candidates' indices, both [query, count]."""
    unit_candidates = normalize(candidates, dim=1)
    cosines = []
    indices = []
    for unit_queries in normalize(queries, dim=1).split(_CHUNK_SIZE):
        chunk_cosines, chunk_indices = _select_sorted_top_k(apply_linear(unit_queries, unit_candidates), count)
        cosines.append(chunk_cosines)
        indices.append(chunk_indices)
    return torch.cat(cosines).cpu(), torch.cat(indices).cpu()


def _select_sorted_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, indices = select_top_k(scores, min(count, scores.shape[1]))
    values, order = values.sort(descending=True)
    return values, indices.gather(1, order)
