"""Graph nodes that are the features of per-layer or cross-layer transcoders."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.graphs.basis import Basis, MlpDecomposition
from microtome.graphs.nodes import Nodes
from microtome.model import Model, Site, Tokens, apply_linear, get_free_memory
from microtome.sae.dictionary import Dictionary

_DECODER_CHUNK_SIZE = 2048
_MLP_INPUT_SITE_NAMES = ("mlp_resid", "resid_mid", "mlp_in_unit", "mlp_in")
_GEMMA_3_CHAT_PREFIX = ["<bos>", "<start_of_turn>", "user", "\n"]


class TranscoderBasis(Basis):
    """A feature reads the residual stream through its encoder row, and writes its decoder rows to MLP outputs."""

    name = "transcoder"

    def __init__(self, model: Model, tokens: Tokens, dictionary: Dictionary) -> None:
        _validate_transcoder(model, dictionary)
        self.dictionary = _move_encoders(dictionary, model.device)
        self.coders = self.dictionary.coders
        self.feature_counts = [coder.feature_count for coder in self.coders]
        self.is_cross_layer = len(self.coders[0].writes) > 1
        super().__init__(model, tokens, [[coder.reads] for coder in self.coders], self.dictionary.output_sites)
        if _has_gemma_3_chat_prefix(dictionary, self.token_labels):
            self.first_position = len(_GEMMA_3_CHAT_PREFIX)
        # [position from `first_position` on, d_model] at each input site
        self._inputs = {site: self.linearized.activations[site][self.first_position :] for site in self.input_sites}
        self._features_by_layer = self.dictionary.encode_sparse(self._inputs)

    def find_active_nodes(self, layer: int) -> Nodes:
        """Return the features of `layer` that fire."""
        features = self._features_by_layer[layer]
        return Nodes(
            layers=torch.full_like(features.rows, layer),
            positions=features.rows + self.first_position,
            indices=features.latents,
            values=features.values,
        )

    def encode_inputs(self, layer: int, inputs: Mapping[Site, Tensor]) -> Tensor:
        """Apply the layer's encoder and activation function."""
        coder = self.coders[layer]
        return coder.encode(inputs[coder.reads]).to_dense(coder.feature_count)

    def get_output_directions(self, layer: int, nodes: Nodes) -> dict[Site, Tensor]:
        """Return the features' decoder rows."""
        coder = self.coders[layer]
        directions = coder.get_decoder_directions(nodes.indices)  # [node, output site, d_model]
        return dict(zip(coder.writes, directions.unbind(1), strict=True))

    def compute_input_gradients(self, layer: int, nodes: Nodes) -> Tensor:
        """Backpropagate the features' encoder rows through the MLP's frozen input norm."""
        encoder_rows = self._get_encoder_rows(layer, nodes.indices)
        return self.linearized.backpropagate_mlp_input(self.coders[layer].reads, encoder_rows, nodes.positions)

    def _get_encoder_rows(self, layer: int, indices: Tensor) -> Tensor:
        """Return [index, d_model], in float32 on the device of `indices`."""
        encoder = self.coders[layer].encoder
        return encoder[indices.to(encoder.device)].to(indices.device, torch.float32)

    def decompose_mlp_outputs(self) -> MlpDecomposition:
        """Split each true output into the features' part of its reconstruction, and the reconstruction error."""
        linearized = self.linearized
        positions = slice(self.first_position, None)
        reconstructions = self.dictionary.decode_outputs(self._inputs, self._features_by_layer)
        shape = (self.model.n_layers, self.tokens.sequence_length, self.model.d_model)
        node_sum = torch.zeros(shape, device=self.model.device)
        error = torch.zeros(shape, device=self.model.device)
        for layer, coder in enumerate(self.coders):
            site = coder.writes[0]
            feature_output = reconstructions[site] - self._compute_bias_and_skip(layer)  # [position, d_model]
            reconstruction_error = linearized.activations[site][positions] - reconstructions[site]
            node_sum[layer, positions] = linearized.propagate_mlp_output(site, feature_output, positions)
            error[layer, positions] = linearized.propagate_mlp_output(site, reconstruction_error, positions)
        return MlpDecomposition(node_sum, error)

    def _compute_bias_and_skip(self, layer: int) -> Tensor:
        """Return the layer's reconstruction with no feature active, [position, d_model]."""
        coder = self.coders[layer]
        features = self._features_by_layer[layer]
        no_features = features.filter_entries(torch.zeros_like(features.values, dtype=torch.bool))
        return coder.decode(no_features, self._inputs[coder.reads])[:, 0]

    def compute_attributions(self, layer: int, nodes: Nodes, gradients: Mapping[Site, Tensor]) -> Tensor:
        """Sum each feature's attribution over the sites that it writes."""
        activation_gradients = torch.zeros_like(nodes.values)
        for start in range(0, len(nodes), _DECODER_CHUNK_SIZE):
            chunk = slice(start, start + _DECODER_CHUNK_SIZE)
            chunk_nodes = nodes[chunk]
            for site, directions in self.get_output_directions(layer, chunk_nodes).items():
                activation_gradients[chunk] += torch.linalg.vecdot(directions, gradients[site][chunk_nodes.positions])
        return activation_gradients * nodes.values

    def propagate_skip(self, layer: int, vectors: Tensor, positions: slice) -> Tensor | None:
        """Apply the MLP's input norm, the skip matrix and the MLP's output norm."""
        coder = self.coders[layer]
        if coder.skip is None:
            return None
        vectors = self.linearized.propagate_mlp_input(coder.reads, vectors, positions)
        vectors = apply_linear(vectors, coder.skip.to(vectors))
        vectors[:, : max(self.first_position - positions.start, 0)] = 0
        return self.linearized.propagate_mlp_output(coder.writes[0], vectors, positions)

    def backpropagate_skip(self, layer: int, gradients: Tensor) -> Tensor | None:
        """Backpropagate through the MLP's output norm, the skip matrix and the MLP's input norm."""
        coder = self.coders[layer]
        if coder.skip is None:
            return None
        positions = slice(self.start_position, self.start_position + gradients.shape[1])
        gradients = self.linearized.backpropagate_mlp_output(coder.writes[0], gradients, positions)
        gradients = apply_linear(gradients, coder.skip.T.to(gradients))
        gradients = self.linearized.backpropagate_mlp_input(coder.reads, gradients, positions)
        gradients[:, : max(self.first_position - self.start_position, 0)] = 0
        return gradients


def _validate_transcoder(model: Model, dictionary: Dictionary) -> None:
    has_every_layer = len(dictionary.coders) == model.n_layers
    for layer, coder in enumerate(dictionary.coders):
        reads_mlp_input = coder.reads.layer == layer and coder.reads.name in _MLP_INPUT_SITE_NAMES
        if not has_every_layer or not reads_mlp_input or coder.processing != "none":
            raise InputError(
                f"A graph needs a transcoder for each of the model's {model.n_layers} MLPs, and {dictionary.name} is a "
                f"dictionary {dictionary.site_description}. Train one with `microtome clt train`, or omit `transcoder`."
            )
    dictionary.validate_model(model)


def _move_encoders(dictionary: Dictionary, device: torch.device) -> Dictionary:
    """Move the encoders, which are read whole and often, if they fit. Of the decoders, only a few rows are read."""
    encoder_bytes = sum(coder.encoder.nbytes for coder in dictionary.coders)
    if 4 * encoder_bytes > get_free_memory(device):
        return dictionary
    coders = tuple(replace(coder, encoder=coder.encoder.to(device)) for coder in dictionary.coders)
    return replace(dictionary, coders=coders)


def _has_gemma_3_chat_prefix(dictionary: Dictionary, token_labels: list[str]) -> bool:
    """Detect the prefix in which, as in circuit-tracer, Gemma 3 instruct transcoders have no features or errors."""
    training_model = dictionary.identity.original_name or dictionary.identity.name or ""
    if not re.search(r"gemma-3-.*-it$", training_model, re.IGNORECASE):
        return False
    prefix_length = len(_GEMMA_3_CHAT_PREFIX)
    return len(token_labels) > prefix_length and token_labels[:prefix_length] == _GEMMA_3_CHAT_PREFIX
