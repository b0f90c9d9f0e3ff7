"""The logit lens: decoding each layer's residual stream into a next-token distribution.

1. Record the residual stream at the embedding and after each layer. These are the lens's *rows*.
2. For a tuned or Jacobian lens, apply the row's translator.
3. Apply the final norm, with its scale recomputed, and the unembedding.

`lens_statistics.py` summarizes the distributions of many tokens without holding their logits.

nostalgebraist 2020, "interpreting GPT: the logit lens".
"""

import torch
from torch import Tensor

from microtome.lens.loading import Lens
from microtome.model import EMBEDDING_SITE, Model, Site, Tokens, Trace


def record_residual_streams(model: Model, tokens: Tokens) -> Tensor:
    """Return the embedding and then each layer's output, [layer + 1, prompt, position, d_model]."""
    return stack_residual_streams(model, model.run(tokens, list_residual_sites(model)))


def list_residual_sites(model: Model) -> list[Site]:
    """Return the site of each row."""
    return [EMBEDDING_SITE, *model.filter_sites("resid_post")]


def stack_residual_streams(model: Model, trace: Trace) -> Tensor:
    """Return the result of `record_residual_streams` from a `trace` that has `list_residual_sites`."""
    return torch.stack([trace[site] for site in list_residual_sites(model)])


def compute_lens_final(model: Model, row: int, residuals: Tensor, lens: Lens | None) -> Tensor:
    """Translate and normalize `residuals`, [..., d_model], after `row` layers. No `lens` means the logit lens."""
    if lens:
        residuals = lens.translate_residuals(row, residuals)
    return model.final_norm(residuals)


def compute_lens_logits(model: Model, row: int, residuals: Tensor, lens: Lens | None) -> Tensor:
    """Unembed the result of `compute_lens_final`, to give [..., vocabulary]."""
    return model.unembed(compute_lens_final(model, row, residuals, lens))
