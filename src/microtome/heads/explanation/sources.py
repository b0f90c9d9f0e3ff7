"""The residual stream that enters a layer, as a sum of named sources.

1. Start from the embedding, or from a dictionary's features if it reconstructs the residual stream below the layer.
2. Split each later branch's output among its heads, or among the dictionary's features and error. With the scale of an
   output norm frozen, each part passes linearly to the residual stream. What no part accounts for is the branch's bias.
3. Pass each part through the bound edits on its way. Their constant terms are biases, and the changes that nonlinear
   functions make are the source "edits".

Vectors are produced one branch at a time, and cached up to a fixed size, so memory does not grow with the layer count.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from microtome.core.errors import InputError
from microtome.core.formatting import format_layers
from microtome.model import (
    EMBEDDING_SITE,
    RESIDUAL_SITE_NAMES,
    EditLinearization,
    Model,
    Site,
    Tokens,
    apply_linear,
)
from microtome.sae.dictionary import Dictionary
from microtome.sae.sparse_activations import SparseActivations

BIAS_SOURCE = "bias"
SOURCE_SITE_NAMES = ("resid_pre", "z", "attn_out_scale", "attn_out", "mlp_out_scale", "mlp_out")
_EDITS_SOURCE = "edits"
# For each branch's output: the input of its output projection, and that projection's output.
_INNER_SITE_NAMES = frozendict(attn_out=("z", "attn_out_raw"), mlp_out=("neurons", "mlp_out_raw"))
_MAX_CACHED_ELEMENT_COUNT = 1 << 24


@dataclass(frozen=True, eq=False)
class SourceVectors:
    """Vectors that some sources add at one site. An entry is one source at one position."""

    names: list[str]
    source_indices: Tensor  # [entry]: into `names`
    positions: Tensor  # [entry]
    vectors: Tensor  # [entry, dimension], in float32

    @classmethod
    def from_dense(cls, names: list[str], vectors: Tensor) -> Self:
        """Create an entry for each of `vectors`, [source, position, dimension]."""
        source_count, position_count, _ = vectors.shape
        entries = torch.arange(source_count * position_count, device=vectors.device)
        return cls(names, entries // position_count, entries % position_count, vectors.flatten(0, 1))

    def add_to_total(self, total: Tensor, *, sign: int = 1) -> None:
        """Add every vector, times `sign`, to `total`, [position, dimension]."""
        total.index_add_(0, self.positions, self.vectors, alpha=sign)


class ResidualSources:
    """The sources of `resid_pre` on one prompt, in any layer up to `max_layer`.

    `recordings`, [position, ...], replace a new run if they have `SOURCE_SITE_NAMES` and the dictionary's sites.

    Attributes
    ----------
    feature_labels
        The text for each feature that `iterate_sources` has yielded.
    """

    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        max_layer: int,
        dictionary: Dictionary | None = None,
        recordings: Mapping[Site, Tensor] = frozendict(),
    ) -> None:
        if indices := [layer.index for layer in model.layers[:max_layer] if not layer.is_additive]:
            raise InputError(
                f"The input of layer {max_layer} of {model.name} is not a sum of components, because the update in "
                f"{format_layers(indices)} is not `attn_out` plus `mlp_out`. Measure effects with `patch` instead."
            )
        self._model = model
        self._layers = model.layers
        self._tokens = tokens
        self._dictionary = dictionary
        self._dictionary_sites = dictionary.output_sites if dictionary else []
        self._features_by_coder: dict[int, SparseActivations] = {}
        self.edits = EditLinearization(model, tokens)
        self.feature_labels: dict[str, str] = {}
        self._sources_by_branch: dict[Site, list[SourceVectors]] = {}
        self._cached_element_count = 0

        all_sites = {*model.filter_sites(*SOURCE_SITE_NAMES), *(dictionary.sites if dictionary else ())}
        sites = {Site("resid_pre", max_layer), *(site for site in all_sites if site.layer < max_layer)}
        if not sites <= recordings.keys():
            trace = model.run(tokens, sites, stop=max_layer + 1)
            recordings = {site: recording[0] for site, recording in trace.tensors.items()}
        self._activations = {site: recordings[site].flatten(1).float() for site in sites}

    def get_residual_stream(self, layer: int) -> Tensor:
        """Return `resid_pre` of `layer`, [position, d_model]."""
        return self._activations[Site("resid_pre", layer)]

    def iterate_sources(self, layer: int) -> Iterator[SourceVectors]:
        """Yield vectors that sum to `resid_pre` of `layer`. A source can occur in several items."""
        receiver = Site("attn_in", layer)
        stream_sites = [site for site in self._dictionary_sites if site.name in RESIDUAL_SITE_NAMES]
        upstream_sites = [site for site in stream_sites if site.execution_order < receiver.execution_order]
        first_site = max(upstream_sites, key=lambda site: site.execution_order, default=EMBEDDING_SITE)
        edited_sites = self.edits.list_path_sites(first_site, receiver)

        remainder = self.get_residual_stream(layer).clone()
        for sender, sources in self._iterate_senders(first_site, edited_sites, layer):
            for site in self.edits.list_path_sites(sender, receiver):
                sources = self._propagate_edits(site, sources)
            sources.add_to_total(remainder, sign=-1)
            yield sources
        if any(map(self.edits.has_nonlinear_edits, edited_sites)):
            yield SourceVectors.from_dense([_EDITS_SOURCE], remainder[None])

    def _iterate_senders(
        self, first_site: Site, edited_sites: list[Site], stop_layer: int
    ) -> Iterator[tuple[Site, SourceVectors]]:
        """Yield the sources from `first_site` on, each with the site after whose edits it is in the residual stream."""
        if first_site in self._dictionary_sites:
            yield from ((first_site, sources) for sources in self._split_site(first_site, first_site))
        else:
            yield first_site, SourceVectors.from_dense(["embedding"], self._activations[first_site][None])
        for site in self._model.filter_sites(*_INNER_SITE_NAMES):
            if site.layer < stop_layer and site.execution_order > first_site.execution_order:
                yield from ((site, sources) for sources in self._get_branch_sources(site))
        positions = torch.arange(self._tokens.sequence_length)
        for site in edited_sites:
            offsets = self.edits.compute_offsets(site, torch.zeros_like(positions), positions)
            yield site, SourceVectors.from_dense([BIAS_SOURCE], offsets[None])

    def _get_branch_sources(self, output_site: Site) -> Iterable[SourceVectors]:
        """Return `_split_branch`, which every explanation in a later layer needs again."""
        if output_site not in self._sources_by_branch:
            if self._cached_element_count > _MAX_CACHED_ELEMENT_COUNT:
                return self._split_branch(output_site)
            sources = self._sources_by_branch[output_site] = list(self._split_branch(output_site))
            self._cached_element_count += sum(item.vectors.numel() for item in sources)
        return self._sources_by_branch[output_site]

    def _split_branch(self, output_site: Site) -> Iterator[SourceVectors]:
        """Yield vectors that sum to a branch's recorded `output_site`."""
        layer = self._layers[output_site.layer]
        sites = _list_branch_sites(output_site)
        is_mixer = output_site.name == "attn_out"
        if dictionary_sites := [site for site in sites if site in self._dictionary_sites]:
            yield from self._split_site(dictionary_sites[-1], output_site)
        elif is_mixer and layer.has_site("z") and layer.has_weights("o"):
            yield from self._split_site(sites[0], output_site)
        else:
            name = f"{'mixer' if is_mixer else 'mlp'}.{layer.index}"
            yield SourceVectors.from_dense([name], self._activations[output_site][None])

    def _split_site(self, site: Site, output_site: Site) -> Iterator[SourceVectors]:
        """Yield the features or heads of `site` as vectors at `output_site`, followed by the rest of that site."""
        is_coded = site in self._dictionary_sites
        path = [] if site == output_site else _list_branch_sites(output_site)
        path = [later for later in path if later.execution_order > site.execution_order]

        remainder = self._activations[output_site].clone()
        for sources in self._iterate_dictionary_terms(site) if is_coded else [self._compute_head_outputs(site.layer)]:
            for later_site in path:
                if is_coded or later_site == output_site:  # the heads' outputs are already projected
                    sources = self._apply_branch_step(later_site, sources)
                sources = self._propagate_edits(later_site, sources)
            sources.add_to_total(remainder, sign=-1)
            yield sources
        name = _EDITS_SOURCE if any(map(self.edits.has_nonlinear_edits, path)) else BIAS_SOURCE
        yield SourceVectors.from_dense([name], remainder[None])

    def _compute_head_outputs(self, layer: int) -> SourceVectors:
        """Return each head's part of `attn_out_raw`."""
        weight = self._layers[layer].attention.head_output_weight.float()  # [head, d_head, d_model]
        z = self._activations[Site("z", layer)].unflatten(1, weight.shape[:2])  # [position, head, d_head]
        return SourceVectors.from_dense([f"{layer}.{head}" for head in range(len(weight))], z.transpose(0, 1) @ weight)

    def _apply_branch_step(self, site: Site, sources: SourceVectors) -> SourceVectors:
        """Map `sources` to `site` from the site before it, without biases."""
        layer = self._layers[site.layer]
        branch = layer.attention if site.name.startswith("attn") else layer.mlp
        vectors = sources.vectors
        if site.name.endswith("_raw"):
            return replace(sources, vectors=apply_linear(vectors, branch.output_weight.to(vectors)))
        if branch.output_norm:
            scale = self._activations[Site(f"{site.name}_scale", site.layer)][sources.positions]
            vectors = branch.output_norm.apply_without_bias(vectors, scale)
        return replace(sources, vectors=vectors * branch.output_multiplier)

    def _propagate_edits(self, site: Site, sources: SourceVectors) -> SourceVectors:
        return replace(sources, vectors=self.edits.propagate_vectors(site, sources.vectors, 0, sources.positions))

    def _iterate_dictionary_terms(self, site: Site) -> Iterator[SourceVectors]:
        """Yield the features, skip connection and reconstruction error at `site`. Its decoder bias is omitted."""
        assert self._dictionary is not None
        coders = self._dictionary.coders
        # A dictionary is not trained on the start token, so all of that position is error.
        start = self._tokens.first_content_position
        error = self._activations[site].clone()
        for coder_index, coder in enumerate(coders):
            if site not in coder.writes:
                continue
            inputs = self._activations[coder.reads][start:]
            if coder_index not in self._features_by_coder:
                self._features_by_coder[coder_index] = coder.encode(inputs)
            features = self._features_by_coder[coder_index]
            error[start:] -= coder.decode_site(features, inputs, site)

            latents, source_indices = features.latents.unique(return_inverse=True)
            site_index = coder.writes.index(site)
            directions = coder.get_decoder_directions(latents, slice(site_index, site_index + 1))[:, 0]
            vectors = directions[source_indices] * features.values[:, None]
            scale = coder.compute_normalization(inputs).scale
            if coder.is_autoencoder and isinstance(scale, Tensor):
                vectors = vectors * scale[features.rows]
            names = self._name_features(coder_index, latents.tolist())
            yield SourceVectors(names, source_indices, features.rows + start, vectors)

            if coder.skip is not None and site_index == 0:
                skip_output = torch.zeros_like(error)
                skip_output[start:] = apply_linear(inputs, coder.skip.to(inputs))
                if coder.is_autoencoder:
                    skip_output[start:] *= scale
                yield SourceVectors.from_dense([f"skip.{site.layer}"], skip_output[None])
        yield SourceVectors.from_dense([f"error.{site.layer}"], error[None])

    def _name_features(self, coder_index: int, latents: list[int]) -> list[str]:
        """Return the indices in the whole dictionary of one coder's `latents`, as text, and record their labels."""
        assert self._dictionary is not None
        coders = self._dictionary.coders
        first_index = sum(coder.feature_count for coder in coders[:coder_index])
        prefix = f"{coders[coder_index].reads.layer}." if len(coders) > 1 else ""
        labels = {str(first_index + latent): f"feature {prefix}{latent}" for latent in latents}
        self.feature_labels |= labels
        return list(labels)


def _list_branch_sites(output_site: Site) -> list[Site]:
    """Return the sites from the input of a branch's output projection to `output_site`."""
    return [Site(name, output_site.layer) for name in (*_INNER_SITE_NAMES[output_site.name], output_site.name)]


def require_upstream_dictionary(dictionary: Dictionary, layer: int) -> None:
    """Raise `InputError` unless `dictionary` reconstructs a summand of the input of `layer`."""
    branch_names = [name for output, inner in _INNER_SITE_NAMES.items() for name in (*inner, output)]
    names = [*RESIDUAL_SITE_NAMES, *branch_names]
    last_order = Site("resid_pre", layer).execution_order
    if not any(site.name in names and site.execution_order <= last_order for site in dictionary.output_sites):
        raise InputError(
            f"`dictionary` {dictionary.name} is a dictionary {dictionary.site_description}, which a head of layer "
            f"{layer} does not read. Pass one that reconstructs resid_pre.{layer}, or in an earlier layer one of: "
            f"{', '.join(names)}."
        )
