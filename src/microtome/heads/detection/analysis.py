"""`microtome.find_heads`: score every head, then test the induction heads by ablation.

1. Score each head's attention on sequences of random words written twice (`patterns.py`).
2. Score each head's OV circuit for copying, suppression and succession (`ov_circuits.py`).
3. Mean-ablate the heads with the highest induction scores, and compare with random heads (`knockout.py`).
4. Find the earlier heads that compose with them (`composition.py`).
5. Follow the circuit through one sentence (`induction_example.py`).

Olsson et al. (2022), "In-context Learning and Induction Heads". McDougall et al. (2023), "Copy Suppression:
Comprehensively Understanding an Attention Head".
"""

import numpy as np
import torch
from torch import Tensor

from microtome.causal.means import build_mean_ablation_edits, compute_site_means
from microtome.core import progress
from microtome.core.arrays import Array
from microtome.core.errors import require_at_least, validate_seed
from microtome.core.head_grid import rank_heads
from microtome.core.registry import require_analysis
from microtome.core.statistics import Bounds, compute_proportion_bounds
from microtome.data.ordinals import OrdinalVocabulary, tokenize_ordinal_lists
from microtome.data.prose import tokenize_prose
from microtome.data.repeated_words import sample_repeated_words, sample_words
from microtome.data.sources import Texts
from microtome.heads.composition import composition
from microtome.heads.coverage import build_ov_axis, build_pattern_axis
from microtome.heads.detection.chance import compute_chance_scores
from microtome.heads.detection.induction_example import build_induction_example
from microtome.heads.detection.knockout import run_knockout
from microtome.heads.detection.result import HeadScores, HeadsResult
from microtome.heads.ov_circuits import (
    center_over_inputs,
    compute_effective_embeddings,
    detect_copying_and_suppression,
    detect_succession,
    iterate_ov_matrices,
)
from microtome.heads.patterns import compute_pattern_scores
from microtome.model import Model, isolate_torch_state

MAX_KNOCKOUT_SIZE = 6
COPYING_WORD_COUNT = 1000
_WEIGHT_SCORES = "The copying, suppression, successor and composition scores"


@isolate_torch_state()
def find_heads(model: Model, *, text: Texts | None = None, samples: int = 32, seed: int = 0) -> HeadsResult:
    """Score every attention head, and test the induction heads by ablation.

    The scores identify previous-token, duplicate-token, induction, copying, copy-suppression and successor heads. They
    cover the layers that have attention. A score is missing (NaN) where the weights that it needs are not verified.

    Parameters
    ----------
    model
        The model to analyze.
    text
        The text over which an ablated head's mean is taken: a path, a `Source` or a list of documents. By default, a
        bundled page of prose.
    samples
        The number of sequences of repeated random words to score.
    seed
        The seed for the random words and the control heads.

    Returns
    -------
    HeadsResult
        The scores, the knockout of the top induction heads, the composition into them, and a worked example.

    Raises
    ------
    InputError
        If `samples` is below 1, `seed` is invalid, `text` cannot be read, the model lacks the site `z` or `pattern` or
        has fewer than two heads, or its vocabulary has too few English words.

    Examples
    --------
    >>> result = microtome.find_heads(model, samples=2)
    >>> top_induction_scores = result.table()["induction"].nlargest(3)
    """
    validate_seed(seed)
    require_analysis(model, "heads")
    pattern_axis = build_pattern_axis(model)
    ov_axis = build_ov_axis(model)
    require_at_least("The number of heads in the model", len(pattern_axis), 2)
    prose = tokenize_prose(model, text)
    repeated_words = sample_repeated_words(model, samples, seed)
    ordinals = tokenize_ordinal_lists(model)

    # Each score is a mean over samples, [sample, head]. A sample is a sequence, a word or a list item.
    with progress.start_task("Scoring heads", 3) as advance:
        pattern_samples = compute_pattern_scores(model, repeated_words)
        advance(1)
        ov_samples = _compute_copying_samples(model, seed)
        advance(1)
        ov_samples |= _compute_successor_samples(model, ordinals, len(ov_axis))
        means = compute_site_means(model, prose, "z")

    grids = {}
    intervals = {}
    for axis, samples_by_score in ((pattern_axis, pattern_samples), (ov_axis, ov_samples)):
        for name, tensor in samples_by_score.items():
            values = tensor.double().numpy()
            grids[name] = axis.expand_to_grid(values.mean(0))
            intervals[name] = axis.expand_bounds(compute_proportion_bounds(values, source=f"the {name} score"))
    scores = HeadScores(**grids, copy_suppression=grids["induction"] * grids["suppression"])
    intervals["copy_suppression"] = _compute_copy_suppression_bounds(scores, intervals)

    # At least half of the heads must remain for the control.
    knockout_size = min(MAX_KNOCKOUT_SIZE, len(pattern_axis) // 2)
    knockout_heads = rank_heads(scores.induction)[:knockout_size]
    compositions = composition(model.unbind_edits(), map(str, knockout_heads))
    return HeadsResult(
        provenance=model.create_provenance(seed, weight_scores=_WEIGHT_SCORES),
        scores=scores,
        intervals=intervals,
        composition=compositions,
        knockout=run_knockout(model, repeated_words, knockout_heads, means, seed),
        walk=build_induction_example(model, scores, compositions, build_mean_ablation_edits(knockout_heads, means)),
        prose_tokens=int(prose.content_token_mask.sum()),
        dropped_ordinals=ordinals.dropped,
        chance_scores=compute_chance_scores(repeated_words, ordinals, len(pattern_axis), len(ov_axis)),
    )


def _compute_copying_samples(model: Model, seed: int) -> dict[str, Tensor]:
    word_ids = sample_words(model, COPYING_WORD_COUNT, np.random.default_rng(seed))
    is_copied, is_suppressed = detect_copying_and_suppression(model, word_ids)
    return {"copying": is_copied, "suppression": is_suppressed}


def _compute_successor_samples(model: Model, ordinals: OrdinalVocabulary, head_count: int) -> dict[str, Tensor]:
    if not ordinals.successor_pairs or not head_count:
        zeros = torch.zeros(max(len(ordinals.successor_pairs), 1), head_count)
        return {"successor": zeros, "successor_centred": zeros}
    embeddings = compute_effective_embeddings(model, ordinals.tokens)
    hits = []
    centered_hits = []
    for matrices in map(Tensor.cpu, iterate_ov_matrices(model, embeddings, ordinals.tokens)):
        hits.append(detect_succession(matrices, ordinals))
        centered_hits.append(detect_succession(center_over_inputs(matrices), ordinals))
    return {"successor": torch.cat(hits, 1), "successor_centred": torch.cat(centered_hits, 1)}


def _compute_copy_suppression_bounds(scores: HeadScores, bounds: dict[str, Bounds]) -> Bounds:
    """Combine the margins of both factors, which are scores from independent samples: sequences and words."""

    def combine_margins(induction_bound: Array, suppression_bound: Array) -> Array:
        induction_margin = (induction_bound - scores.induction) * scores.suppression
        suppression_margin = (suppression_bound - scores.suppression) * scores.induction
        return np.asarray(np.hypot(induction_margin, suppression_margin))

    low = scores.copy_suppression - combine_margins(bounds["induction"].low, bounds["suppression"].low)
    high = scores.copy_suppression + combine_margins(bounds["induction"].high, bounds["suppression"].high)
    return Bounds(low.clip(0, 1), high.clip(0, 1))
