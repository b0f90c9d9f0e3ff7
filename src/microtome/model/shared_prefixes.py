"""The common prefixes of several rows, and the condition under which a pass can compute them only once."""

import torch
from torch import Tensor

from microtome.model.backend import BaseNetwork
from microtome.model.network import Network
from microtome.model.tokens import Tokens


def can_share_prefixes(network: BaseNetwork, tokens: Tokens, sequence_length: int) -> bool:
    """Return whether equal prefixes have equal activations, in rows of `tokens` of up to `sequence_length` tokens."""
    max_unscaled_length = network.rotary.max_unscaled_length if isinstance(network, Network) else None
    # With scaled rope, a token also depends on the length of its row.
    is_rope_scaled = max_unscaled_length is not None and sequence_length > max_unscaled_length
    return not is_rope_scaled and network.bound_edits.can_share_prefixes(tokens)


def find_shared_prefix_rows(token_ids: Tensor, prefix_mask: Tensor) -> Tensor:
    """Return [row, position]: the first row that has the same `token_ids` up to and including that position.

    Only the tokens in `prefix_mask`, [row, position], are shared. It must select a prefix of each row.
    """
    # A trie of prefixes. It maps (parent node, token id) to a node: the (row, position) of its first occurrence.
    trie: dict[tuple[tuple[int, int] | None, int], tuple[int, int]] = {}
    row_count, position_count = prefix_mask.shape
    first_rows = [[row] * position_count for row in range(row_count)]
    prefix_lengths = prefix_mask.sum(1).tolist()
    for row, row_ids in enumerate(token_ids.tolist()):
        node = None
        for position in range(prefix_lengths[row]):
            node = trie.setdefault((node, row_ids[position]), (row, position))
            first_rows[row][position] = node[0]
    return torch.tensor(first_rows)
