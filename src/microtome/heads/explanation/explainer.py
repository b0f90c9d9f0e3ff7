"""An attention score, split exactly among the sources that wrote to its query and its key.

After "Tracing Attention Computation Through Feature Interactions" (Transformer Circuits, 2025).

1. Softmax ignores what all keys share, so the quantity to explain is the key's score minus the mean over the other
   keys. That is a weighted sum of the query's scores.
2. With norm scales frozen it is bilinear in the residual stream at the query and at the keys (`LinearizedScores`).
   Holding one side at its actual value, a source's contribution through the other is the dot product of its vectors
   with that side's gradient. The constant terms of queries and keys, and any position bias, belong to "bias".
3. Each side's contributions must sum to the score that the model's own softmax received. Otherwise the layer has
   another nonlinearity, and the head is refused.
4. A pair's contribution is the same weighted sum, for the query of one source alone and the keys of another.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.core.formatting import quote_token
from microtome.core.head_grid import Head
from microtome.heads.explanation.score_explanation import OTHER_SOURCES, ScoreExplanation, select_largest_sources
from microtome.heads.explanation.sources import BIAS_SOURCE, ResidualSources
from microtome.model import LinearizedScores, Model, Site, Tokens
from microtome.sae.dictionary import Dictionary

_ROLES = ("keys", "queries")
_INPUT_SITE_NAMES = ("attn_in_scale", "attn_in", "q_resid", "k_resid", "q", "k")
# Relative to the sizes of the terms. Half precision gets a larger tolerance.
_MIN_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class _ScoreContrast:
    """A key's score minus the mean over the other keys, as a function of one head's queries and keys."""

    head: Head
    query_position: int
    score: float
    product_weights: Tensor  # [key]: the weight of each `q · k`
    position_bias: float
    gradients: dict[str, Tensor]  # by role, [position, d_head]: with the other role at its actual value
    product_size: float  # the sum of the absolute products, which sets the size of the model's rounding error

    def evaluate_side(self, role: str, values: Tensor) -> float:
        """Return the contribution of `values`, a part of the queries or keys of all heads, [position, head, d_head]."""
        return float((values[:, self.head.head] * self.gradients[role]).sum())

    def evaluate_pair(self, queries: Tensor, keys: Tensor) -> float:
        """Return the contribution of a part of the queries with a part of the keys, each [position, head, d_head]."""
        return float(self.product_weights @ keys[:, self.head.head] @ queries[self.query_position, self.head.head])


class AttentionExplainer:
    """Explains attention scores on one prompt, `tokens`, in the layers up to `max_layer`. See `ResidualSources`."""

    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        max_layer: int,
        dictionary: Dictionary | None = None,
        recordings: Mapping[Site, Tensor] = frozendict(),
    ) -> None:
        self._model = model
        self._tokens = tokens
        self._sources = ResidualSources(model, tokens, max_layer, dictionary, recordings)
        self._scores_by_layer: dict[int, LinearizedScores] = {}
        self.token_texts = model.tokenizer.format_tokens(tokens.get_row(0))

    def _get_scores(self, layer: int) -> LinearizedScores:
        if layer not in self._scores_by_layer:
            self._require_affine_edits(layer)
            resid = self._sources.get_residual_stream(layer)
            self._scores_by_layer[layer] = LinearizedScores(self._model, self._tokens, layer, resid)
        return self._scores_by_layer[layer]

    def _require_affine_edits(self, layer: int) -> None:
        for site in (Site(name, layer) for name in _INPUT_SITE_NAMES):
            if self._sources.edits.has_nonlinear_edits(site):
                raise InputError(
                    f"An attention score cannot be split through the bound edit at {site}, which is a nonlinear "
                    f"function. Bind it at resid_pre.{layer}, or bind `Edit.zero`, `add` or `ablate_direction`."
                )

    def get_attention_weights(self, head: Head, query_position: int) -> Tensor:
        """Return a query's attention to every position up to its own, [key], on the CPU."""
        return self._get_scores(head.layer).actual.pattern[query_position, head.head, : query_position + 1].cpu()

    def find_top_key(self, head: Head, query_position: int) -> int:
        """Return the position with the highest score, other than the start token if the query sees any other."""
        positions = self._select_content_keys(self._list_visible_keys(head, query_position))
        scores = self._get_scores(head.layer).actual.scores[head.head, query_position].tolist()
        return max(positions, key=scores.__getitem__, default=query_position)

    def _list_visible_keys(self, head: Head, query_position: int) -> list[int]:
        scores = self._get_scores(head.layer).actual.scores[head.head, query_position, : query_position + 1]
        return scores.isfinite().nonzero()[:, 0].tolist()

    def _select_content_keys(self, positions: list[int]) -> list[int]:
        """Return `positions` without the start token, unless no other remains."""
        return [position for position in positions if position >= self._tokens.first_content_position] or positions

    def _build_contrast(self, head: Head, query_position: int, key_position: int) -> _ScoreContrast:
        visible_keys = self._list_visible_keys(head, query_position)
        query = f"`query_position` {query_position} ({quote_token(self.token_texts[query_position])})"
        if key_position not in visible_keys:
            raise InputError(
                f"Head {head} cannot attend from {query} to `key_position` {key_position}: a sliding window or an "
                "attention mask hides it. Omit `key_position` to explain the key with the most attention."
            )
        other_keys = self._select_content_keys([position for position in visible_keys if position != key_position])
        if not other_keys:
            raise InputError(
                f"Head {head} sees only one key from {query}, so no score affects its attention. Pass a later "
                "`query_position`, or a longer `prompt`."
            )
        weights = torch.zeros(self._tokens.sequence_length)  # [key]
        weights[other_keys] = -1 / len(other_keys)
        weights[key_position] = 1
        weights = weights.to(self._model.device)

        def apply_weights(values: Tensor) -> float:
            return float(weights @ values.masked_fill(weights == 0, 0))  # a masked key's value is infinite

        scores = self._get_scores(head.layer)
        product_weights = weights * scores.compute_multipliers(scores.actual, head.head, query_position)
        query_vector = scores.actual.queries[query_position, head.head]  # [d_head]
        keys = scores.actual.keys[:, head.head]  # [key, d_head]
        query_gradients = torch.zeros_like(keys)
        query_gradients[query_position] = product_weights @ keys
        return _ScoreContrast(
            head=head,
            query_position=query_position,
            score=apply_weights(scores.actual.scores[head.head, query_position]),
            product_weights=product_weights,
            position_bias=apply_weights(scores.compute_position_biases(head.head, query_position)),
            gradients={"keys": product_weights[:, None] * query_vector, "queries": query_gradients},
            product_size=float(product_weights.abs() @ keys.abs() @ query_vector.abs()),
        )

    def explain_score(self, head: Head, query_position: int, key_position: int) -> ScoreExplanation:
        """Split the score from `query_position` to `key_position`, which count from 0, among all sources."""
        contrast = self._build_contrast(head, query_position, key_position)
        key_contributions, query_contributions = self._compute_contributions(contrast)
        labels = self._sources.feature_labels
        return ScoreExplanation(
            head=str(head),
            query_position=query_position,
            key_position=key_position,
            query_token=self.token_texts[query_position],
            key_token=self.token_texts[key_position],
            attention_weight=float(self.get_attention_weights(head, query_position)[key_position]),
            attention_score=contrast.score,
            key_contributions=key_contributions,
            query_contributions=query_contributions,
            feature_labels={name: labels[name] for name in key_contributions | query_contributions if name in labels},
        )

    def _compute_contributions(self, contrast: _ScoreContrast) -> list[dict[str, float]]:
        """Return the contributions by source, in descending order, for each of `_ROLES`."""
        head = contrast.head
        scores = self._get_scores(head.layer)
        # [role, position, d_model]
        gradients = torch.stack(
            [scores.backpropagate_heads(role, head.head, contrast.gradients[role]) for role in _ROLES]
        )
        totals: list[dict[str, float]] = [defaultdict(float) for _ in _ROLES]
        for sources in self._sources.iterate_sources(head.layer):
            products = torch.linalg.vecdot(gradients[:, sources.positions], sources.vectors)  # [role, entry]
            sums = products.new_zeros(len(_ROLES), len(sources.names)).index_add_(1, sources.source_indices, products)
            for total, values in zip(totals, sums.tolist(), strict=True):
                for name, value in zip(sources.names, values, strict=True):
                    # A feature that is active only at other positions is no source of this side.
                    if value or name not in self._sources.feature_labels:
                        total[name] += value

        for role, total, gradient in zip(_ROLES, totals, gradients, strict=True):
            if contrast.gradients[role].any() and contrast.product_size and not gradient.any():
                raise InputError(
                    f"The {role} of head {head} do not depend on the input of layer {head.layer}: the layer reuses "
                    f"another's {role}, or a bound edit replaces them. Choose another `head`."
                )
            total[BIAS_SOURCE] += self._compute_constant_term(contrast, role)
            self._require_agreement(contrast, total, sum(total.values()), contrast.score)
        return [dict(sorted(total.items(), key=lambda item: -item[1])) for total in totals]

    def _compute_constant_term(self, contrast: _ScoreContrast, role: str) -> float:
        constants = getattr(self._get_scores(contrast.head.layer).constant, role)
        return contrast.evaluate_side(role, constants) + contrast.position_bias

    def _require_agreement(
        self, contrast: _ScoreContrast, contributions: dict[str, float], value: float, expected_value: float
    ) -> None:
        """Raise `InputError` unless `value` equals `expected_value`, up to the rounding error of `contributions`."""
        relative_tolerance = max(4 * torch.finfo(self._model.dtype).eps, _MIN_RELATIVE_TOLERANCE)
        size = contrast.product_size + sum(map(abs, contributions.values()))
        error = abs(value - expected_value)
        if not error <= relative_tolerance * size:
            raise InputError(
                f"The scores of head {contrast.head} of {self._model.name} are not bilinear in the residual stream: "
                f"their split is off by {error:.3g}. The layer clips its queries or keys, has a norm that microtome "
                "cannot decompose, or adds another function of its input to the scores. Measure effects with "
                "`patch --by q` or `patch --by k` instead."
            )

    def compute_pair_contributions(
        self, explanation: ScoreExplanation, source_count: int
    ) -> dict[str, dict[str, float]]:
        """Return the contributions by query source and key source, for the `source_count` largest on each side."""
        head = Head.parse(explanation.head)
        contrast = self._build_contrast(head, explanation.query_position, explanation.key_position)
        key_totals = explanation.key_contributions
        query_totals = explanation.query_contributions
        key_names = select_largest_sources(key_totals, source_count)
        query_names = select_largest_sources(query_totals, source_count)
        vectors = self._collect_source_vectors(head.layer, {*key_names, *query_names})
        keys = {name: self._project_source(contrast, "keys", name, vectors[name], key_totals) for name in key_names}

        pairs = {}
        for query_name in query_names:
            queries = self._project_source(contrast, "queries", query_name, vectors[query_name], query_totals)
            row = {key_name: contrast.evaluate_pair(queries, keys[key_name]) for key_name in key_names}
            if query_name == BIAS_SOURCE and BIAS_SOURCE in row:
                row[BIAS_SOURCE] += contrast.position_bias
            pairs[query_name] = row | {OTHER_SOURCES: query_totals[query_name] - sum(row.values())}
        column_totals = {name: key_totals[name] for name in key_names}
        column_totals[OTHER_SOURCES] = contrast.score - sum(column_totals.values())
        other_row = {name: total - sum(row[name] for row in pairs.values()) for name, total in column_totals.items()}
        return pairs | {OTHER_SOURCES: other_row}

    def _collect_source_vectors(self, layer: int, names: set[str]) -> dict[str, Tensor]:
        """Return what each of `names` adds to the input of `layer`, [position, d_model]."""
        vectors = {name: torch.zeros_like(self._sources.get_residual_stream(layer)) for name in names}
        for sources in self._sources.iterate_sources(layer):
            for index, name in enumerate(sources.names):
                if name in names:
                    entries = (sources.source_indices == index).nonzero()[:, 0]
                    vectors[name].index_add_(0, sources.positions[entries], sources.vectors[entries])
        return vectors

    def _project_source(
        self, contrast: _ScoreContrast, role: str, name: str, vectors: Tensor, contributions: dict[str, float]
    ) -> Tensor:
        """Return the queries or keys, [position, head, d_head], of the source `name`, which adds `vectors`."""
        scores = self._get_scores(contrast.head.layer)
        values = getattr(scores.run_layer(vectors), role)
        if name != BIAS_SOURCE:
            values = values - getattr(scores.constant, role)
        contribution = contrast.evaluate_side(role, values) + (contrast.position_bias if name == BIAS_SOURCE else 0)
        self._require_agreement(contrast, contributions, contribution, contributions[name])
        return values
