"""What a graph's features or neurons write to the residual stream, and the logits that this changes directly."""

from dataclasses import dataclass
from functools import cache
from typing import Self

from torch import Tensor

from microtome.graphs.basis import Basis
from microtome.graphs.nodes import Nodes
from microtome.model import TokenizerAdapter
from microtome.sae.logit_effects import find_top_logit_effects
from microtome.sae.naming.result import TokenEvidence

_EVIDENCE_TOKEN_COUNT = 6
_RANKED_TOKEN_COUNT = 32  # a node may be named after any of these, if the graph is about it


@dataclass(frozen=True, eq=False)
class NodeOutputs:
    """The nodes' output vectors, which include their `values`.

    Attributes
    ----------
    directions
        [node, d_model], summed over the layers that a node writes.
    magnitudes, token_ids
        [node, 2, rank], on the CPU: the largest rises (0) and falls (1) in logits, and their tokens.
    """

    directions: Tensor
    magnitudes: Tensor
    token_ids: Tensor

    @classmethod
    def from_nodes(cls, basis: Basis, nodes: Nodes, *, is_for_naming: bool) -> Self:
        """Unembed the outputs of `nodes`, of which there must be at least one. Naming needs more of their tokens."""
        directions = basis.sum_output_vectors(nodes)
        token_count = _RANKED_TOKEN_COUNT if is_for_naming else _EVIDENCE_TOKEN_COUNT
        return cls(directions, *find_top_logit_effects(basis.model, directions, token_count))

    def build_evidence(self, tokenizer: TokenizerAdapter) -> list[TokenEvidence]:
        """Return each node's promoted and suppressed tokens."""
        format_token = cache(tokenizer.format_token)

        def label_changes(token_ids: list[int], magnitudes: list[float], sign: int) -> dict[str, float]:
            pairs = zip(token_ids, magnitudes, strict=True)
            return {format_token(token_id): sign * float(f"{magnitude:.3g}") for token_id, magnitude in pairs}

        token_ids = self.token_ids[..., :_EVIDENCE_TOKEN_COUNT].tolist()
        magnitudes = self.magnitudes[..., :_EVIDENCE_TOKEN_COUNT].tolist()
        return [
            TokenEvidence(promoted=label_changes(ids[0], sizes[0], 1), suppressed=label_changes(ids[1], sizes[1], -1))
            for ids, sizes in zip(token_ids, magnitudes, strict=True)
        ]
