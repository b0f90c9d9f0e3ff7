"""The model as a graph, whose edges join each sender to every later receiver.

`EdgeNodes` numbers the senders, the receivers and the edges. The embedding is the first sender, and the logits are the
last receiver. A set of edges is a sorted tensor of their indices, and only the edges of a result get names.
"""

from collections.abc import Iterable
from random import Random

import numpy as np
import torch
from torch import Tensor

from microtome.causal.circuits.result import Edge
from microtome.core.errors import InputError
from microtome.model import EMBEDDING_SITE, EdgeNodes, Model, Site

_EMBEDDING_INDEX = 0
# Above a fifth of all edges, edges that are drawn independently form complete paths. Fewer would seldom connect.
_SPARSE_DIVISOR = 5


class ComputationalGraph(EdgeNodes):
    """The nodes of `model` with their names, and the selection of circuits among their edges.

    Attributes
    ----------
    sender_names
        The name of each sender, such as `9.9`.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.sender_names = [
            _format_sender(site, head)
            for site, senders in self.sender_slices.items()
            for head in range(senders.stop - senders.start)
        ]
        # A query is the input of one head, and a key or value of every head of its group.
        self._owners_by_receiver: list[range] = []
        self._ports: list[str | None] = []  # by receiver
        for site, receivers in self.receiver_slices.items():
            receiver_count = receivers.stop - receivers.start
            self._owners_by_receiver += self._group_owners(site, receiver_count)
            role = site.name.removesuffix("_resid")
            self._ports += [role if role in ("q", "k", "v") else None] * receiver_count

        self._inputs_by_sender: list[list[int]] = [[] for _ in range(self.sender_count)]
        for receiver, owners in enumerate(self._owners_by_receiver):
            for sender in owners:
                self._inputs_by_sender[sender].append(receiver)
        input_pairs = [
            (receiver, sender) for receiver, owners in enumerate(self._owners_by_receiver) for sender in owners
        ]
        self._input_receivers, self._input_owners = torch.tensor(input_pairs).T

    def _group_owners(self, site: Site, receiver_count: int) -> list[range]:
        """Return, for each receiver at `site`, the senders whose input it is. The logits belong to no sender."""
        if site == self.logits_site:
            return [range(0)]
        senders = self.sender_slices[Site("mlp_out" if site.name == "mlp_resid" else "z", site.layer)]
        group_size = (senders.stop - senders.start) // receiver_count
        return [range(start, start + group_size) for start in range(senders.start, senders.stop, group_size)]

    def prune_edges(self, edges: Tensor) -> Tensor:
        """Return the set of those `edges` that lie on a path from the embedding to the logits. Others carry nothing."""
        edges = edges.sort().values
        receivers, senders = self.decode_edges(edges)
        while True:
            receiver_has_input = _build_mask(receivers, self.receiver_count)
            sender_has_input = _build_mask(
                self._input_owners[receiver_has_input[self._input_receivers]], self.sender_count
            )
            sender_has_input[_EMBEDDING_INDEX] = True

            sender_has_output = _build_mask(senders, self.sender_count)
            receiver_has_output = _build_mask(
                self._input_receivers[sender_has_output[self._input_owners]], self.receiver_count
            )
            receiver_has_output[-1] = True  # the logits

            is_connected = sender_has_input[senders] & receiver_has_output[receivers]  # [edge]
            if is_connected.all():
                return edges
            edges, receivers, senders = (indices[is_connected] for indices in (edges, receivers, senders))

    def sample_random_circuit(self, edge_count: int, random: Random) -> Tensor:
        """Return a random circuit of about `edge_count` edges, all on paths from the embedding to the logits."""
        if edge_count > self.edge_count / _SPARSE_DIVISOR:
            generator = torch.Generator().manual_seed(random.getrandbits(32))
            scores = torch.rand(self.receiver_count, self.sender_count, generator=generator)[self.build_valid_mask()]
            return self.prune_edges(rank_edges(scores, edge_count))
        return torch.tensor(sorted(self._sample_paths(edge_count, random)), dtype=torch.long)

    def _sample_paths(self, min_edge_count: int, random: Random) -> set[int]:
        """Return the edges of random walks from the logits back to the embedding."""
        edge_offsets = self.edge_offsets.tolist()
        edges: set[int] = set()
        while len(edges) < min_edge_count:
            receiver = self.receiver_count - 1
            while True:
                sender = random.randrange(edge_offsets[receiver + 1] - edge_offsets[receiver])
                edges.add(edge_offsets[receiver] + sender)
                if sender == _EMBEDDING_INDEX:
                    break
                receiver = random.choice(self._inputs_by_sender[sender])
        return edges

    def build_valid_mask(self) -> Tensor:
        """Return whether each sender runs before each receiver, [receiver, sender]."""
        return torch.arange(self.sender_count) < self.edge_offsets.diff()[:, None]

    def describe_edges(self, edges: Tensor, scores: Tensor) -> list[Edge]:
        """Return `edges` with their nodes' names and their `scores`, strongest first. `scores` covers all edges."""
        edges = edges[scores[edges].abs().argsort(descending=True, stable=True)]
        receivers, senders = self.decode_edges(edges)
        return [
            Edge(self.sender_names[sender], self._list_receiver_names(receiver), self._ports[receiver], score)
            for receiver, sender, score in zip(
                receivers.tolist(), senders.tolist(), scores[edges].tolist(), strict=True
            )
        ]

    def index_edges(self, edges: Iterable[Edge]) -> Tensor:
        """Return `edges` as a set of indices. This is the inverse of `describe_edges`."""
        sender_indices = {name: index for index, name in enumerate(self.sender_names)}
        receiver_indices = {
            (name, port): index for index, port in enumerate(self._ports) for name in self._list_receiver_names(index)
        }
        edge_offsets = self.edge_offsets.tolist()
        edge_indices = set()
        for edge in edges:
            sender = sender_indices.get(edge.sender)
            receiver = receiver_indices.get((edge.receivers[0], edge.port))
            if sender is None or receiver is None or edge_offsets[receiver] + sender >= edge_offsets[receiver + 1]:
                raise InputError(
                    f"`model` has no edge from {edge.sender} to {edge.receivers[0]}. Pass the model that the circuit "
                    "was found in."
                )
            edge_indices.add(edge_offsets[receiver] + sender)
        return torch.tensor(sorted(edge_indices), dtype=torch.long)

    def _list_receiver_names(self, receiver: int) -> list[str]:
        """Return the nodes that have the input `receiver`."""
        return [self.sender_names[sender] for sender in self._owners_by_receiver[receiver]] or ["logits"]


def rank_edges(scores: Tensor, edge_count: int) -> Tensor:
    """Return the indices of the `edge_count` largest absolute `scores`, largest first. Ties keep their order."""
    magnitudes = scores.abs()
    # `topk` would copy every score and its index, which takes four times the memory.
    threshold = float(np.partition(magnitudes.numpy(), -edge_count)[-edge_count])
    candidates = (magnitudes >= threshold).nonzero()[:, 0]
    return candidates[magnitudes[candidates].argsort(descending=True, stable=True)[:edge_count]]


def _build_mask(indices: Tensor, size: int) -> Tensor:
    """Return a mask of `size` that is true at `indices`."""
    return torch.zeros(size, dtype=torch.bool).index_fill_(0, indices, True)


def _format_sender(site: Site, head: int) -> str:
    if site == EMBEDDING_SITE:
        return "embedding"
    return f"{site.layer}.{head}" if site.name == "z" else f"mlp.{site.layer}"
