"""The interface between a graph and its kind of node: transcoder features or MLP neurons."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.graphs.nodes import Nodes
from microtome.heads.explanation.sources import SOURCE_SITE_NAMES
from microtome.model import Edit, LinearizedModel, Model, Site, Tokens, build_freeze_edits


@dataclass(frozen=True, eq=False)
class MlpDecomposition:
    """Two terms of what the MLPs add to the residual stream, each [layer, position, d_model]."""

    node_sum: Tensor  # the output vectors of all active nodes
    error: Tensor  # the part of the true output that the basis does not reconstruct


class Basis(ABC):
    """A decomposition of every MLP's output, on one prompt.

    At each position, `output = sum of the active nodes' output vectors + error + bias + skip(input)`. Only some
    transcoders have the linear skip connection.

    Attributes
    ----------
    name
        The value of `GraphResult.basis`.
    feature_counts
        For each layer, the number of features or neurons.
    input_sites
        The sites from which the nodes' activations are computed. `input_sites_by_layer` groups them.
    linearized
        The prompt's run, which recorded `input_sites`, `extra_sites` and the sites that explain attention scores.
    first_position
        The first position with nodes. The MLP outputs before it are treated as constants.
    first_layer, start_position
        The first layer and position that edges pass through. Only a contrastive basis (`contrastive_basis`) skips any.
    is_cross_layer
        Whether a node also writes to the MLP outputs of all later layers.
    baseline_logits
        The next-token logits of a contrastive basis's baseline prompt, and otherwise None.
    """

    name: str
    feature_counts: list[int]
    first_layer = 0
    start_position = 0
    is_cross_layer = False
    baseline_logits: Tensor | None = None
    _extra_site_names: tuple[str, ...] = ()

    def __init__(
        self, model: Model, tokens: Tokens, input_sites_by_layer: Sequence[Sequence[Site]], extra_sites: list[Site]
    ) -> None:
        self.model = model
        self.tokens = tokens
        self.input_sites_by_layer = input_sites_by_layer
        self.input_sites = [site for layer_sites in input_sites_by_layer for site in layer_sites]
        sites = [*self.input_sites, *extra_sites, *model.filter_sites(*SOURCE_SITE_NAMES, *self._extra_site_names)]
        self.linearized = LinearizedModel(model, tokens, sites)
        self.token_labels = model.tokenizer.format_tokens(tokens.get_row(0))
        self.first_position = tokens.first_content_position

    @abstractmethod
    def find_active_nodes(self, layer: int) -> Nodes:
        """Return the nodes of `layer` whose activation is not zero."""

    @abstractmethod
    def encode_inputs(self, layer: int, inputs: Mapping[Site, Tensor]) -> Tensor:
        """Map `inputs`, [token, dim] at the layer's input sites, to activations, [token, feature]."""

    @abstractmethod
    def get_output_directions(self, layer: int, nodes: Nodes) -> dict[Site, Tensor]:
        """Return what a unit activation of each node writes, [node, d_model], at each MLP output from `layer` on."""

    @abstractmethod
    def compute_input_gradients(self, layer: int, nodes: Nodes) -> Tensor:
        """Return the gradient of each node's pre-activation with respect to the residual stream, [node, d_model].

        This is the residual stream that the layer's MLP reads, at the node's position.
        """

    @abstractmethod
    def decompose_mlp_outputs(self) -> MlpDecomposition:
        """Return the nodes' sum and the error, in newly allocated tensors."""

    @abstractmethod
    def compute_attributions(self, layer: int, nodes: Nodes, gradients: Mapping[Site, Tensor]) -> Tensor:
        """Return activation times gradient, [node], given `gradients`, [position, d_model], at the MLP outputs."""

    def propagate_skip(self, layer: int, vectors: Tensor, positions: slice) -> Tensor | None:
        """Map `vectors`, [source, position, d_model], through the layer's skip connection, or return None if none."""
        return None

    def backpropagate_skip(self, layer: int, gradients: Tensor) -> Tensor | None:
        """Map `gradients`, [target, position, d_model], through the layer's skip connection, or return None if none.

        They go from the residual stream after the MLP to the one that it reads, and begin at `start_position`.
        """
        return None

    def compute_logit_gradients(self, logit_weights: Tensor) -> Tensor:
        """Map `logit_weights`, [target, vocabulary], to gradients at the last residual stream, [target, d_model]."""
        return self.linearized.backpropagate_logits(logit_weights)

    def compute_token_vectors(self) -> Tensor:
        """Return what each token adds to the residual stream before `first_layer`, [position, d_model]."""
        return self.model.embed_tokens(self.tokens.ids[0]).float()

    def compute_attention_changes(self) -> Tensor | None:
        """Return what attention's change from any baseline adds to `attn_out`, [layer, position, d_model]."""
        return None

    def get_baseline_activations(self, nodes: Nodes) -> Tensor:
        """Return what the values of `nodes` are relative to, [node]: zero, or their activations in the baseline."""
        return torch.zeros_like(nodes.values)

    def get_expert_index(self, layer: int, index: int) -> int | None:
        """Return the value of `Node.expert` for the feature or neuron `index` of `layer`."""
        return None

    def build_freeze_edits(self, kinds: Iterable[str]) -> list[Edit]:
        """Return edits that hold the experts' routing, and the `FROZEN_SITES` of `kinds`, at the prompt's values."""
        return build_freeze_edits(self.model, self.tokens, [*kinds, "routing"])

    def encode_tokens(self, layer: int, recordings: Mapping[Site, Tensor], token_indices: Tensor) -> Tensor:
        """Return the layer's activations, [token, feature], at `token_indices` of `recordings`."""
        inputs = {site: recordings[site][token_indices].float() for site in self.input_sites_by_layer[layer]}
        return self.encode_inputs(layer, inputs)

    def count_active_nodes(self) -> int:
        """Return the number of active nodes in all layers."""
        return sum(len(self.find_active_nodes(layer)) for layer in range(self.model.n_layers))

    def compute_output_vectors(self, layer: int, nodes: Nodes) -> Tensor:
        """Return what each node adds to the residual stream, [node, output layer, d_model].

        Output layers count from `layer`. Only a cross-layer transcoder has more than one.
        """
        directions = [
            self.linearized.propagate_mlp_output(site, site_directions, nodes.positions)
            for site, site_directions in self.get_output_directions(layer, nodes).items()
        ]
        return torch.stack(directions, 1).mul_(nodes.values[:, None, None])

    def sum_output_vectors(self, nodes: Nodes) -> Tensor:
        """Return what each of `nodes`, in any layers, adds to the residual stream in total, [node, d_model]."""
        totals = torch.zeros(len(nodes), self.model.d_model, device=self.model.device)
        for layer, node_indices, layer_nodes in nodes.group_by_layer():
            totals[node_indices] = self.compute_output_vectors(layer, layer_nodes).sum(1)
        return totals

    def compute_node_activations(
        self, nodes: Nodes, recordings: Mapping[Site, Tensor], token_indices: Tensor | None = None
    ) -> Tensor:
        """Return the activations of `nodes`, [node], in a run with `recordings`, [position, dim], at `input_sites`.

        For several runs, `recordings` are [token, dim], `token_indices`, [run, position], indexes their first axis,
        and the result is [run, node]. It is relative to `get_baseline_activations`.
        """
        if token_indices is None:
            token_indices = torch.arange(self.tokens.sequence_length, device=self.model.device)
        values = nodes.values.new_zeros(*token_indices.shape[:-1], len(nodes))
        for layer, node_indices, layer_nodes in nodes.group_by_layer():
            unique_tokens, rows = token_indices[..., layer_nodes.positions].unique(return_inverse=True)
            values[..., node_indices] = self.encode_tokens(layer, recordings, unique_tokens)[rows, layer_nodes.indices]
        return values - self.get_baseline_activations(nodes)
