"""Direct logit attribution: with the final norm's scale fixed, the logits are a sum over the residual stream's terms.

1. Combine the target tokens' unembedding vectors, minus the mean vector, into one direction for each scored token.
2. Fold the final norm, at its recorded scale, into that direction.
3. Take the dot product of the direction with the embedding, with each MLP's output and with each head's output. For
   heads, the direction is mapped back through the output projection, so their outputs are never materialized. A token
   mixer that is not split into heads, such as a state-space block, is one term.
   On its way back along the residual stream, the direction passes through the model's bound edits. What those add
   is a bias, or, if the edit is a nonlinear function, a term of its own.
4. Check that the terms sum to the logits. `compute_direct_effects` then sums each over a row's scored tokens.

Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits".
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.core.registry import ANALYSES
from microtome.data.task import WeightedTargetTokens
from microtome.model import EMBEDDING_SITE, EditLinearization, Edits, Layer, Model, Site, Tokens, Trace

# Relative to the sum of the terms' absolute values. Half precision gets a larger tolerance.
_MIN_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class DirectEffects:
    """Each row's weighted sum of target logits, relative to the mean logit, split by the component that wrote it.

    A component that the model lacks is NaN. `compute_token_direct_effects` has a scored token in place of each row.
    """

    heads: Tensor  # [row, layer, head]
    mixers: Tensor  # [row, layer]: the token mixers that are not split into heads
    mlps: Tensor  # [row, layer]
    embedding: Tensor  # [row]
    biases: Tensor  # [row]: of attention's output projection, the final norm, the unembedding and affine edits
    final: Tensor  # [row, position, d_model]: the final norm's output, from which to compute the actual logits
    edits: Tensor  # [row]: of the bound edits that are nonlinear functions on the residual stream

    def map_terms(self, function: Callable[[Tensor], Tensor]) -> DirectEffects:
        """Return these effects with `function` applied to every field except `final`."""
        names = (field.name for field in fields(self) if field.name != "final")
        return replace(self, **{name: function(getattr(self, name)) for name in names})


def list_unmet_requirements(model: Model) -> list[str]:
    """Return what `model` lacks for `compute_direct_effects`, as noun phrases."""
    requirements = ANALYSES["direct"].requirements
    assert requirements is not None
    return requirements.list_unmet(model)


def compute_direct_effects(
    model: Model, tokens: Tokens, targets: WeightedTargetTokens, edits: Edits = ()
) -> DirectEffects:
    """Run `tokens` under `edits`, and attribute the logits of `targets` to the components."""
    rows = targets.scored.nonzero()[:, 0]  # [token]

    def sum_by_row(effects: Tensor) -> Tensor:
        return torch.zeros(len(tokens), *effects.shape[1:]).index_add_(0, rows, effects)

    return compute_token_direct_effects(model, tokens, targets, edits).map_terms(sum_by_row)


def compute_token_direct_effects(
    model: Model, tokens: Tokens, targets: WeightedTargetTokens, edits: Edits = ()
) -> DirectEffects:
    """Return the terms of `compute_direct_effects` for each token of `targets.scored.nonzero()`, on the CPU."""
    return attribute_trace(model, model.run(tokens, list_attributed_sites(model), edits), targets, edits)


def list_attributed_sites(model: Model) -> list[Site]:
    """Return the sites that `attribute_trace` reads."""
    mixer_sites = [site for site in model.filter_sites("attn_out") if not _has_head_outputs(model.layers[site.layer])]
    return [EMBEDDING_SITE, *mixer_sites, *model.filter_sites("z", "attn_out_scale", "mlp_out", "final_scale")]


def attribute_trace(model: Model, trace: Trace, targets: WeightedTargetTokens, edits: Edits = ()) -> DirectEffects:
    """Return `compute_token_direct_effects` from the `trace` of a run under `edits`."""
    rows, positions = targets.scored.nonzero(as_tuple=True)  # each [token]
    target_ids = targets.tokens[rows, positions]  # [token, term]
    target_weights = targets.weights[rows, positions].to(model.device)

    def get_activations(site: str | Site) -> Tensor:
        return trace[site][rows, positions]

    final_norm = model.final_norm
    logit_directions = _combine_target_rows(model.unembedding_weight, target_ids, target_weights)  # [token, d_model]
    directions = final_norm.fold_into_weight(logit_directions) * get_activations("final_scale").float()
    edit_path = _EditPath(EditLinearization(model, trace.tokens), rows, positions)

    bias_effects = torch.zeros(len(rows), device=model.device)  # [token]
    if final_norm.bias is not None:
        bias_effects += logit_directions @ final_norm.bias.float()

    head_effects = torch.full((len(rows), model.n_layers, model.n_heads), torch.nan, device=model.device)
    mixer_effects, mlp_effects = torch.full((2, len(rows), model.n_layers), torch.nan, device=model.device)
    for layer in reversed(model.layers):
        index = layer.index
        directions = edit_path.backpropagate_gradients(Site("resid_post", index), directions)
        if layer.has_site("mlp_out"):
            mlp_effects[:, index] = (get_activations(Site("mlp_out", index)) * directions).sum(-1)
        directions = edit_path.backpropagate_gradients(Site("resid_mid", index), directions)
        if _has_head_outputs(layer):
            attention = layer.attention
            output_directions = edit_path.backpropagate_gradients(Site("attn_out", index), directions)
            output_directions = output_directions * attention.output_multiplier
            if attention.output_norm:
                output_scale = get_activations(Site("attn_out_scale", index)).float()
                output_directions = attention.output_norm.fold_into_weight(output_directions) * output_scale
            output_directions = edit_path.backpropagate_gradients(Site("attn_out_raw", index), output_directions)
            z = get_activations(Site("z", index))  # [token, head, d_head]
            z_directions = output_directions @ attention.head_output_weight.flatten(0, 1).T.float()
            head_effects[:, index, : attention.n_heads] = (z * z_directions.view_as(z)).sum(-1)
            if attention.output_bias is not None:
                bias_effects += output_directions @ attention.output_bias.to(output_directions)
        elif layer.has_site("attn_out"):
            mixer_effects[:, index] = (get_activations(Site("attn_out", index)) * directions).sum(-1)
        if index:  # the recorded embedding includes its edits
            directions = edit_path.backpropagate_gradients(Site("resid_pre", index), directions)
    embedding_effects = (get_activations(EMBEDDING_SITE) * directions).sum(-1)
    bias_effects += edit_path.offset_effects

    terms = torch.column_stack([head_effects.flatten(1), mixer_effects, mlp_effects, embedding_effects, bias_effects])
    expected_totals = (trace.final[rows, positions] * logit_directions).sum(-1)
    edit_effects = torch.zeros_like(bias_effects)
    if edit_path.has_nonlinear_edits:
        edit_effects = expected_totals - terms.nansum(1)
    elif not edits:  # one of `edits` at `attn_out` is a term of the residual stream that belongs to no head
        _require_complete_sum(model, terms, expected_totals)
    if model.unembedding_bias is not None:
        bias_effects += _combine_target_rows(model.unembedding_bias, target_ids, target_weights)
    effects = DirectEffects(
        heads=head_effects,
        mixers=mixer_effects,
        mlps=mlp_effects,
        embedding=embedding_effects,
        biases=bias_effects,
        final=trace.final,
        edits=edit_effects,
    )
    return effects.map_terms(lambda values: values.float().cpu())


@dataclass
class _EditPath:
    """Moves the scored tokens' directions back through bound edits, and sums their offsets."""

    linearization: EditLinearization
    rows: Tensor
    positions: Tensor
    offset_effects: Tensor | float = 0.0  # [token]
    has_nonlinear_edits: bool = False

    def backpropagate_gradients(self, site: Site, directions: Tensor) -> Tensor:
        """Map `directions`, [token, d_model], from after the edits at `site` to before them."""
        if not self.linearization.has_edits(site):
            return directions
        offsets = self.linearization.compute_offsets(site, self.rows, self.positions)
        self.offset_effects += (offsets * directions).sum(-1)
        self.has_nonlinear_edits |= self.linearization.has_nonlinear_edits(site)
        return self.linearization.backpropagate_gradients(site, directions, self.rows, self.positions)


def _has_head_outputs(layer: Layer) -> bool:
    return layer.has_site("z") and layer.has_weights("o")


def _require_complete_sum(model: Model, terms: Tensor, expected_totals: Tensor) -> None:
    """Raise `InputError` unless `terms`, [token, term], sum to `expected_totals`, [token], up to rounding."""
    errors = (terms.nansum(1) - expected_totals).abs()
    relative_tolerance = max(torch.finfo(model.dtype).eps ** 0.5, _MIN_RELATIVE_TOLERANCE)
    if not (errors <= relative_tolerance * terms.abs().nansum(1).max()).all():
        raise InputError(
            f"The direct effects of {model.name}'s components differ from its logits by {float(errors.max()):.3g}, so "
            "its residual stream is not the sum of `resid_pre.0`, `attn_out` and `mlp_out`. Use `patch` or `ablate`."
        )


def _combine_target_rows(parameter: Tensor, target_ids: Tensor, target_weights: Tensor) -> Tensor:
    """Return the weighted sum of the targets' rows of `parameter`, [vocabulary, ...], each minus the mean row.

    `target_ids` and `target_weights` are [token, term], and the result is [token, ...].
    """
    mean_row = parameter.mean(0).float()
    total = torch.zeros(len(target_ids), *mean_row.shape, device=target_weights.device)
    # One term at a time, to limit memory: a set of answers has many terms.
    for term_ids, term_weights in zip(target_ids.T, target_weights.T, strict=True):
        total += torch.einsum("n,n...->n...", term_weights, parameter[term_ids].float() - mean_row)
    return total
