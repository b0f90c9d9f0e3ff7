"""The result of `microtome.attention`."""

from dataclasses import dataclass

import numpy as np
lazy import pandas as pd

from microtome.core.arrays import Array, Floats
from microtome.core.formatting import format_count, format_layers
from microtome.core.head_grid import Head, build_head_table, rank_heads
from microtome.core.result import Result
from microtome.heads.attention.weight_storage import AttentionWeights

# The keys that each pattern attends to.
PATTERN_DESCRIPTIONS = {
    "previous_token": "the previous token",
    "duplicate_token": "earlier copies of a repeated token",
    "induction": "the token after an earlier copy",
}
# Rounding to half precision moves the sum of a query's weights by less than this.
_MIN_SINK_WEIGHT = 0.01


@dataclass(frozen=True)
class AttentionPatterns:
    """The attention weights of one prompt.

    Attributes
    ----------
    tokens
        The text of each token.
    layers
        The recorded layers, in increasing order.
    weights
        The attention weights in float16, [index into `layers`, head, query, key]. They are NaN past the last head of a
        layer that has fewer heads than others. With an attention sink, a query's weights sum to less than 1.
    """

    tokens: list[str]
    layers: list[int]
    weights: AttentionWeights

    @property
    def heads(self) -> list[Head]:
        """The recorded heads, in order of layer and head."""
        is_present = ~np.isnan(self.weights[..., 0, 0])  # [index into `layers`, head]
        return [Head(self.layers[index], head) for index, head in np.argwhere(is_present).tolist()]

    def get_head_weights(self, head: Head) -> Array:
        """Return the attention weights of one head.

        Parameters
        ----------
        head
            One of `heads`.

        Returns
        -------
        Array
            [query, key].

        Examples
        --------
        >>> patterns = microtome.attention(model, "one two three", layers=[2]).patterns
        >>> weights = patterns.get_head_weights(patterns.heads[0])
        """
        return self.weights[self.layers.index(head.layer), head.head]

    def describe_sink(self) -> list[str]:
        """Return a sentence on the attention that goes to no token, or an empty list if there is none."""
        sink_weight = 1 - np.nanmean(self.weights.sum(-1, dtype=float))
        if sink_weight < _MIN_SINK_WEIGHT:
            return []
        return [f"On average {sink_weight:.0%} of a head's attention goes to no token, but to an attention sink."]


@dataclass(frozen=True, repr=False, eq=False)
class AttentionResult(Result):
    """Every head's attention pattern on one prompt.

    Attributes
    ----------
    patterns
        The tokens and the attention weights.
    scores
        The fraction of each head's attention that matches a pattern, [layer, head]. The keys are those of
        "previous_token", "duplicate_token" and "induction" that the prompt can exhibit. Unrecorded heads are NaN.

    Examples
    --------
    >>> result = microtome.attention(model, "one two three one two")
    >>> first_head_weights = result.patterns.weights[0, 0]
    """

    kind = "attention"
    patterns: AttentionPatterns
    scores: dict[str, Floats]

    def find_top_head(self, pattern_name: str) -> Head:
        """Find the head with the highest score for one pattern.

        Parameters
        ----------
        pattern_name
            A key of `scores`.

        Returns
        -------
        Head
            The head. It indexes `scores[pattern_name]`.

        Raises
        ------
        KeyError
            If the prompt cannot exhibit the pattern.

        Examples
        --------
        >>> head = microtome.attention(model, "one two three").find_top_head("previous_token")
        """
        return rank_heads(self.scores[pattern_name])[0]

    def summary(self) -> list[str]:
        """Return sentences that name the top head for each pattern."""
        patterns = self.patterns
        heads = format_count(len(patterns.heads), "head")
        if any(len(scores) > len(patterns.layers) for scores in self.scores.values()):
            heads += f" in {format_layers(patterns.layers)}"
        lines = [f"Attention of {heads} over {format_count(len(patterns.tokens), 'token')}."]
        for pattern_name, scores in self.scores.items():
            head = self.find_top_head(pattern_name)
            description = PATTERN_DESCRIPTIONS[pattern_name]
            lines.append(f"Head {head} attends most to {description} ({scores[head]:.2f} of its attention).")
        return lines + patterns.describe_sink()

    def table(self) -> pd.DataFrame:
        """Return a row for each recorded head, with its pattern scores and its mean attention to the first token."""
        layers = self.patterns.layers
        columns = {pattern_name: scores[layers] for pattern_name, scores in self.scores.items()}
        columns["first_token"] = self.patterns.weights[..., 0].mean(-1, dtype=float)
        return build_head_table(columns).rename(index=dict(enumerate(layers)), level="layer")
