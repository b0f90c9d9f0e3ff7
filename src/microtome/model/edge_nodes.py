"""The nodes and edges of the residual stream, as index ranges.

The residual stream is the sum of the outputs of *senders*: the embedding (`resid_pre.0`), each head (`z`) and each MLP
(`mlp_out`). A *receiver* reads that sum: one head's query, key or value (`q_resid`, `k_resid`, `v_resid`), an MLP
(`mlp_resid`), or the logits (the last `resid_post`). An *edge* joins a sender to a receiver that runs after it.

Senders are numbered by site, in execution order, and then by head. So are receivers. The senders upstream of a receiver
are therefore the first ones, and edges are numbered by receiver and then by sender, with no gaps. A large model has
tens of millions of edges, so nothing here is stored per edge. A set of edges is a sorted tensor of their indices.
"""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from microtome.model.model import Model
from microtome.model.sites import EMBEDDING_SITE, Site

HEAD_INPUT_NAMES = ("q_resid", "k_resid", "v_resid")


class EdgeNodes:
    """The senders and receivers of `model`, and the numbering of their edges. All tensors are on the CPU.

    Attributes
    ----------
    logits_site
        The site of the last receiver.
    sender_slices, receiver_slices
        The indices of the nodes at each site, in execution order.
    sender_count, receiver_count, edge_count
        The totals.
    upstream_counts
        For each receiver site, the number of senders that run before it.
    edge_offsets
        [receiver + 1]: the index of each receiver's first edge, and then `edge_count`.
    """

    def __init__(self, model: Model) -> None:
        self.logits_site = Site("resid_post", model.n_layers - 1)
        sender_sites = [EMBEDDING_SITE, *model.filter_sites("z", "mlp_out")]
        receiver_sites = [*model.filter_sites(*HEAD_INPUT_NAMES, "mlp_resid"), self.logits_site]
        self.sender_slices = _assign_node_slices(model, sender_sites)
        self.receiver_slices = _assign_node_slices(model, receiver_sites)
        self.sender_count: int = self.sender_slices[sender_sites[-1]].stop
        self.receiver_count: int = self.receiver_slices[self.logits_site].stop

        self.upstream_counts: dict[Site, int] = {}
        edge_counts = torch.zeros(self.receiver_count + 1, dtype=torch.long)  # a zero, and then one per receiver
        for site, receivers in self.receiver_slices.items():
            self.upstream_counts[site] = self.sender_slices[_find_last_upstream_site(model, sender_sites, site)].stop
            edge_counts[1:][receivers] = self.upstream_counts[site]
        self.edge_offsets = edge_counts.cumsum(0)
        self.edge_count = int(self.edge_offsets[-1])

    def get_edge_slice(self, receiver_site: Site) -> slice:
        """Return the indices of the edges into `receiver_site`, which form a matrix [receiver, upstream sender]."""
        receivers = self.receiver_slices[receiver_site]
        return slice(int(self.edge_offsets[receivers.start]), int(self.edge_offsets[receivers.stop]))

    def decode_edges(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Return the receiver and the sender of each of `edges`. All are [edge]."""
        receivers = torch.searchsorted(self.edge_offsets, edges, right=True) - 1
        return receivers, edges - self.edge_offsets[receivers]


def _assign_node_slices(model: Model, sites: Sequence[Site]) -> dict[Site, slice]:
    """Assign consecutive indices to the nodes at `sites`: one per head if a site has heads, and otherwise one."""
    node_slices = {}
    start = 0
    for site in sites:
        shape = model.get_site_shape(site)
        node_count = shape[0] if len(shape) == 2 else 1
        node_slices[site] = slice(start, start + node_count)
        start += node_count
    return node_slices


def _find_last_upstream_site(model: Model, sender_sites: Sequence[Site], receiver_site: Site) -> Site:
    """Search `sender_sites`, which are in execution order and start with the embedding."""
    end = bisect_left(sender_sites, True, lo=1, key=lambda site: not model.is_upstream(site, receiver_site))
    return sender_sites[end - 1]
