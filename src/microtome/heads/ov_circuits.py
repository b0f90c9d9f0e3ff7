"""Full OV circuits: for each head, a matrix from the token that it attends to, to the logits that it adds.

1. Take each token's residual stream after layer 0 as its embedding.
2. Apply a layer's input norm, a head's value and output weights, the final norm's gain and the unembedding.
3. Score the matrix. A copying head has each row's maximum on the diagonal, a suppressing head has the minimum there,
   and a successor head has the maximum at the next item of a list.

These are scores of the weights, so they ignore bound edits, in layer 0 too.

Results cover the heads of `build_ov_axis`, on one axis, which is empty if no layer's weights are verified.

Elhage et al. (2021), "A Mathematical Framework for Transformer Circuits". Gould et al. (2023), "Successor Heads:
Recurring, Interpretable Attention Heads In The Wild".
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from microtome.data.ordinals import OrdinalVocabulary
from microtome.heads.coverage import build_ov_axis
from microtome.model import Model, apply_linear, find_true_indices

# Among this many unrelated outputs, a token's own logit is the largest or the smallest 3% of the time.
_SCREENING_OUTPUT_COUNT = 64


def compute_effective_embeddings(model: Model, token_ids: Sequence[int]) -> Tensor:
    """Return each token's residual stream after layer 0, [token, d_model]. That layer's MLP extends the embedding."""
    prompts = [model.tokenizer.prepend_start_token([token_id]) for token_id in token_ids]
    return model.unbind_edits().run(prompts, stop=1).resid[:, -1]


def iterate_ov_matrices(model: Model, embeddings: Tensor, output_token_ids: Sequence[int]) -> Iterator[Tensor]:
    """Yield each layer's logit effects, [head, input, output token], for `embeddings`, [input, d_model].

    The values are correct up to a positive scale for each input.
    """
    for values, output_directions in _iterate_ov_factors(model, embeddings, output_token_ids):
        yield values @ output_directions.mT


def _iterate_ov_factors(
    model: Model, embeddings: Tensor, output_token_ids: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the factors of `iterate_ov_matrices`: [head, input, d_head] and [head, output token, d_head]."""
    layer_indices = build_ov_axis(model).layers
    if not layer_indices:
        return
    unembedding = model.final_norm.fold_into_weight(model.unembedding_weight[list(output_token_ids)].float())
    for layer in layer_indices:
        attention = model.layers[layer].attention
        normalized = attention.input_norm(embeddings) if attention.input_norm else embeddings
        value_weight = attention.get_input_weight("v").float()  # [kv head, d_head, d_model]
        values = _project_to_heads(normalized.float(), value_weight)
        values = values.repeat_interleave(attention.n_heads // attention.n_kv_heads, 0)
        output_weight = attention.head_output_weight.float()  # [head, d_head, d_model]
        readers = attention.output_norm.fold_into_weight(unembedding) if attention.output_norm else unembedding
        yield values, _project_to_heads(readers * attention.output_multiplier, output_weight)


def _project_to_heads(vectors: Tensor, weight: Tensor) -> Tensor:
    """Multiply `vectors`, [token, d_model], by `weight`, [head, d_head, d_model], to give [head, token, d_head]."""
    projected = apply_linear(vectors, weight.flatten(0, 1))  # [token, head * d_head]
    return projected.unflatten(1, weight.shape[:2]).transpose(0, 1)


def center_over_inputs(matrices: Tensor) -> Tensor:
    """Subtract each output token's mean logit over all inputs from `matrices`, [..., input, output]."""
    return matrices - matrices.mean(-2, keepdim=True)


def detect_copying_and_suppression(model: Model, token_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return whether a head raises a token's own logit most, and whether it lowers it most: [token, head]."""
    embeddings = compute_effective_embeddings(model, token_ids)
    no_heads = torch.empty(0, len(token_ids), dtype=torch.bool)
    is_copied = [no_heads]
    is_suppressed = [no_heads]
    for values, output_directions in _iterate_ov_factors(model, embeddings, token_ids):
        # The matrices are linear in `values`, so this centers them too.
        layer_is_copied, layer_is_suppressed = find_diagonal_extrema(center_over_inputs(values), output_directions)
        is_copied.append(layer_is_copied)
        is_suppressed.append(layer_is_suppressed)
    return torch.cat(is_copied).T, torch.cat(is_suppressed).T


def find_diagonal_extrema(left: Tensor, right: Tensor) -> Tensor:
    """Return whether each diagonal entry of `left @ right.mT` is its row's maximum, and whether it is its minimum.

    Both factors are [head, token, d_head], and the result is [2, head, token], on the CPU. A constant row has neither.
    The first few columns exclude most rows, and only the others are computed whole.
    """
    head_count, token_count, _ = left.shape
    diagonal = torch.linalg.vecdot(left, right)  # [head, token]
    first_columns = right[:, :_SCREENING_OUTPUT_COUNT] @ left.mT  # [head, column, token]
    is_candidate = ((diagonal >= first_columns.amax(1)) | (diagonal <= first_columns.amin(1))).cpu()
    # These rows were compared with their own diagonal entry, which the two products round differently.
    is_candidate[:, :_SCREENING_OUTPUT_COUNT] = True

    is_extremum = torch.zeros(2, head_count, token_count, dtype=torch.bool, device=left.device)
    for head in range(head_count):
        row_indices = find_true_indices(is_candidate[head], left.device)
        rows = left[head, row_indices] @ right[head].T  # [candidate, token]
        extrema = torch.stack([rows.amax(1), rows.amin(1)])  # [2, candidate]
        own_entries = rows.gather(1, row_indices[:, None])[:, 0]
        is_extremum[:, head, row_indices] = (own_entries == extrema) & (extrema[0] > extrema[1])
    return is_extremum.cpu()


def compute_ordinal_matrices(model: Model, ordinals: OrdinalVocabulary) -> Tensor:
    """Return the logit effects among `ordinals.tokens`, [head, input token, output token]."""
    embeddings = compute_effective_embeddings(model, ordinals.tokens)
    token_count = len(ordinals.tokens)
    matrices = torch.empty(len(build_ov_axis(model)), token_count, token_count)
    first_index = 0
    for layer_matrices in iterate_ov_matrices(model, embeddings, ordinals.tokens):
        matrices[first_index : first_index + len(layer_matrices)] = layer_matrices
        first_index += len(layer_matrices)
    return matrices


def detect_succession(matrices: Tensor, ordinals: OrdinalVocabulary) -> Tensor:
    """Return whether each item's top output is its successor, [successor pair, ...].

    `matrices` is [..., input token, output token], over `ordinals.tokens`.
    """
    index_by_token = {token: index for index, token in enumerate(ordinals.tokens)}
    item_indices = torch.tensor([index_by_token[item.token] for item, _ in ordinals.successor_pairs])
    successor_indices = torch.tensor([index_by_token[successor.token] for _, successor in ordinals.successor_pairs])
    top_outputs = matrices.max(-1).indices[..., item_indices]  # [..., successor pair]
    return (top_outputs == successor_indices).movedim(-1, 0)
