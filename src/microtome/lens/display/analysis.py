"""`microtome.show_lens`: what the model would predict if it stopped at each layer.

`microtome.lens.layer_logits` describes the logit lens, `microtome.lens.tuned` the tuned lens, and
`microtome.lens.jacobian` the Jacobian lens.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from microtome.core.arrays import Array
from microtome.data.answers import Answer, ResolvedAnswers, choose_spellings, get_single_token, list_candidates
from microtome.data.task import WeightedTargetTokens
from microtome.lens.direct_effects import attribute_trace, list_attributed_sites, list_unmet_requirements
from microtome.lens.display.result import MISSING_TOKEN_ID, LensGrid, LensResult
from microtome.lens.jacobian import JacobianLens
from microtome.lens.layer_logits import compute_lens_logits, list_residual_sites, stack_residual_streams
from microtome.lens.lens_statistics import LensStatistics, compute_lens_statistics, list_lens_rows
from microtome.lens.loading import Lens, resolve_lens
from microtome.lens.tuned import TunedLens
from microtome.model import Model, Prompts, Trace, isolate_torch_state

_PREDICTIONS_PER_CELL = 5
_UNNAMED_MODEL_NOTE = "The Jacobian lens's file does not name its model, so only its dimensions were checked."


@isolate_torch_state()
@torch.no_grad()
def show_lens(
    model: Model,
    prompt: Prompts,
    *,
    tuned: TunedLens | str | Path | None = None,
    jacobian: JacobianLens | str | Path | None = None,
    token: Answer | None = None,
    verbatim: bool = False,
) -> LensResult:
    """Decode each layer's residual stream into a prediction, with the logit lens and any trained lenses.

    Parameters
    ----------
    model
        The model to run.
    prompt
        One prompt, in any form that `Model.tokenize` accepts.
    tuned
        A tuned lens, or its directory, to show beside the logit lens.
    jacobian
        A Jacobian lens, or a location that `load_lens` accepts, to show beside them.
    token
        The token to rank in every cell, as text or as an id. By default, the next token at each position.
    verbatim
        Rank `token` exactly as typed. By default, it gets a leading space if the model finds that likelier.

    Returns
    -------
    LensResult
        The predictions at each layer and position, and the direct effects on the model's top prediction. The direct
        effects are NaN if the model's logits are not a sum over its components.

    Raises
    ------
    InputError
        If `prompt` is not exactly one prompt, `token` is not one token, or a lens cannot be read, is of the other
        method or was trained on another model.

    Examples
    --------
    >>> result = microtome.show_lens(model, "one two three", token=" four")
    >>> rank_by_layer = result.grids["logit"].rank[:, -1]
    """
    lenses: dict[str, Lens | None] = {"logit": None}
    provenance = model.create_provenance(0)
    for method, source in {"tuned": tuned, "jacobian": jacobian}.items():
        if source is not None:
            lens = lenses[method] = resolve_lens(model, source, method)
            if method == "jacobian" and lens.fingerprint.name is None:
                provenance = replace(provenance, notes=(*provenance.notes, _UNNAMED_MODEL_NOTE))
    tokens = model.tokenize_single(prompt)
    prompt_ids = tokens.get_row(0)
    attributed_sites = [] if list_unmet_requirements(model) else list_attributed_sites(model)
    trace = model.run(tokens, [*list_residual_sites(model), *attributed_sites])
    residuals = stack_residual_streams(model, trace)[:, 0]  # [layer + 1, position, d_model]
    answer_id = int(compute_lens_logits(model, model.n_layers, residuals[-1, -1], None).argmax())

    ranked_ids = torch.tensor([*prompt_ids[1:], answer_id])  # [position]
    spelling = None
    is_empty_text = isinstance(token, str) and not token
    if token is not None and not is_empty_text:
        resolved_token = _resolve_ranked_token(model, prompt_ids, token, verbatim)
        ranked_ids.fill_(get_single_token(model, resolved_token, "token"))
        spelling = resolved_token.spelling

    top_count = min(_PREDICTIONS_PER_CELL, model.vocabulary_size)
    statistics = compute_lens_statistics(model, residuals, list(lenses.values()), ranked_ids, top_count)
    grids = {
        name: _build_lens_grid(lens_statistics, list_lens_rows(model, lens))
        for (name, lens), lens_statistics in zip(lenses.items(), statistics, strict=True)
    }
    head_effects, mixer_effects, mlp_effects = _attribute_answer(model, trace, answer_id)
    top_ids = [grid.ids[grid.rows].ravel() for grid in grids.values()]
    displayed_ids = np.unique(np.concatenate([ranked_ids.numpy(), *top_ids])).tolist()
    return LensResult(
        provenance=provenance,
        tokens=model.tokenizer.format_tokens(prompt_ids),
        top_token_ids=grids["logit"].ids[..., 0],
        followed=ranked_ids.numpy(),
        labels={token_id: model.tokenizer.format_token(token_id) for token_id in displayed_ids},
        grids=grids,
        head_effects=head_effects,
        mlp_effects=mlp_effects,
        spelling=spelling,
        mixer_effects=None if np.isnan(mixer_effects).all() else mixer_effects,
        unmet_requirements=list_unmet_requirements(model),
    )


def _resolve_ranked_token(model: Model, prompt_ids: list[int], token: Answer, verbatim: bool) -> ResolvedAnswers:
    """Select the spelling of `token`.

    The token is ranked at every position, so a word that is one token only mid-sentence takes that spelling.
    """
    candidates = list_candidates(model, prompt_ids, {"token": token}, verbatim=verbatim)
    token_counts = [len(spelling.token_ids["token"]) for spelling in candidates.spellings]
    if token_counts[0] == 1 and token_counts[-1] > 1:
        return replace(candidates.spellings[0], spelling=None)
    return choose_spellings(model, [candidates])[0]


def _attribute_answer(model: Model, trace: Trace, answer_id: int) -> tuple[Array, Array, Array]:
    """Return the direct effects of the heads, mixers and MLPs on the logit of `answer_id` at the last position."""
    if list_unmet_requirements(model):
        missing_branches = np.full(model.n_layers, np.nan)
        return np.full((model.n_layers, model.n_heads), np.nan), missing_branches, missing_branches
    is_last = trace.tokens.last[..., None]  # [prompt, position, term]
    targets = WeightedTargetTokens(torch.full_like(is_last, answer_id, dtype=torch.long), is_last.float())
    effects = attribute_trace(model, trace, targets)
    return effects.heads[0].double().numpy(), effects.mixers[0].double().numpy(), effects.mlps[0].double().numpy()


def _build_lens_grid(statistics: LensStatistics, rows: list[int]) -> LensGrid:
    """Lay out the `statistics` of `rows` as [row, position, ...], in which the other rows are missing."""

    def expand_rows(values: Tensor, missing_value: float) -> Array:
        row_values = values.transpose(0, 1).cpu()
        dtype = torch.float32 if values.is_floating_point() else values.dtype
        grid = torch.full((rows[-1] + 1, *row_values.shape[1:]), missing_value, dtype=dtype)
        grid[rows] = row_values.to(dtype)
        return grid.numpy()

    return LensGrid(
        ids=expand_rows(statistics.top_ids, MISSING_TOKEN_ID),
        probabilities=expand_rows(statistics.top_log_probabilities.exp(), np.nan),
        entropy=expand_rows(statistics.entropy, np.nan),
        kl=expand_rows(statistics.kl, np.nan),
        rank=expand_rows(statistics.target_ranks, 0),
        chance=expand_rows(statistics.target_log_probabilities.exp(), np.nan),
    )
