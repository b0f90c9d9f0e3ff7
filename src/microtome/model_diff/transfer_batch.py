"""Running the tuned model's components inside the base model, on one batch of contexts.

1. Record the base model's activations at the boundaries between components.
2. For each kind of component, run the tuned model with all other boundaries patched to the base model's values.
   Each component of that kind then reads the base model's input, so one pass gives its output in every layer.
3. Patch each output that differs into the base model, and measure the KL divergence that remains.

Step 3 equals running the base model with that one component's weights taken from the tuned model.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microtome.causal.model_differences import build_kl_readout, compute_kl, has_changed
from microtome.model import EMBEDDING_SITE, Edit, Model, Site, Tokens, Trace, select_by_mask, sweep

_BOUNDARY_SITE_NAMES = ("resid_pre", "attn_out", "mlp_out", "resid_post")
_ALL_POSITIONS = slice(None)  # edits skip position 0 by default


class ComponentSamples(NamedTuple):
    """One component's measurements."""

    removed_kl: Tensor  # [row], on the CPU: the KL divergence without the patch, minus that with it
    is_changed: bool


def list_component_sites(base: Model, tuned: Model) -> dict[str, Site]:
    """Return the output site of each component below the final norm, by name, in execution order.

    The residual stream is a component only where it can differ without a branch: at a bound edit, and after a layer
    that is not a sum of its branches.
    """
    edited_sites = _find_edited_sites(base) | _find_edited_sites(tuned)
    sites = {"embedding": EMBEDDING_SITE}
    for layer, tuned_layer in zip(base.layers, tuned.layers, strict=True):
        index = layer.index
        if index > 0 and Site("resid_pre", index) in edited_sites:
            sites[f"resid_pre.{index}"] = Site("resid_pre", index)
        mixer_name = "attention" if layer.mixer_kind == "attention" else "mixer"
        for component_name, site_name in ((mixer_name, "attn_out"), ("mlp", "mlp_out")):
            if layer.has_site(site_name) and tuned_layer.has_site(site_name):
                sites[f"{component_name}.{index}"] = Site(site_name, index)
        is_edited = not edited_sites.isdisjoint({Site("resid_mid", index), Site("resid_post", index)})
        if is_edited or not (layer.is_additive and tuned_layer.is_additive):
            sites[f"resid_post.{index}"] = Site("resid_post", index)
    return sites


def has_separable_heads(model: Model, index: int) -> bool:
    """Return whether each head's output in the layer `index` is known: `z` times weights, with no bound edit after."""
    layer = model.layers[index]
    output_sites = {Site(name, index) for name in ("attn_out_raw", "attn_out_scale", "attn_out")}
    has_weights = layer.has_site("z") and layer.has_site("attn_out_raw") and layer.has_weights("o")
    return has_weights and output_sites.isdisjoint(_find_edited_sites(model))


def _find_edited_sites(model: Model) -> set[Site]:
    sites: set[Site] = set()
    for edit in model.bound_edits:
        sites.update(model.filter_sites(edit.site.name) if edit.every_layer else [edit.site])
    return sites


class TransferBatch:
    """The two models on the contexts `tokens`, each scored at its last token."""

    def __init__(self, base: Model, tuned: Model, tokens: Tokens) -> None:
        self._base = base
        self._tuned = tuned
        self._tokens = tokens
        tuned_final = select_by_mask(tuned.run(tokens).final, tokens.last)  # [row, d_model]
        self._reference = tuned.unembed(tuned_final)  # [row, vocabulary]
        self._readout = build_kl_readout(base, tokens.last, self._reference)

    def measure_components(self, sites: Mapping[str, Site]) -> tuple[Tensor, dict[str, ComponentSamples]]:
        """Return the unpatched KL divergence, [row], and the samples of `sites`, the final norm and the unembedding."""
        tuned_sites = set(self._tuned.sites)
        boundaries = [site for site in self._base.filter_sites(*_BOUNDARY_SITE_NAMES) if site in tuned_sites]
        base_trace = self._base.run(self._tokens, boundaries)
        outputs = {EMBEDDING_SITE: self._tuned.run(self._tokens, EMBEDDING_SITE, stop=1)[EMBEDDING_SITE]}
        tuned_final = None
        for site_name in _BOUNDARY_SITE_NAMES:
            recorded_sites = [site for site in sites.values() if site.name == site_name and site not in outputs]
            # The final norm reads the base model's input in any of these passes but the last.
            if recorded_sites or (site_name == "mlp_out" and tuned_final is None):
                edits = [_build_patch(base_trace, site) for site in boundaries if site.name != site_name]
                trace = self._tuned.run(self._tokens, recorded_sites, edits)
                outputs |= trace.tensors
                tuned_final = trace.final if tuned_final is None else tuned_final
        assert tuned_final is not None

        samples = self._sweep_patches(
            {
                name: Edit.patch(site, outputs[site], positions=_ALL_POSITIONS)
                if has_changed(base_trace[site], outputs[site])
                else None
                for name, site in sites.items()
            }
        )
        kl, output_samples = self._measure_output_components(base_trace.final, tuned_final)
        return kl, samples | output_samples

    def _measure_output_components(
        self, base_final: Tensor, tuned_final: Tensor
    ) -> tuple[Tensor, dict[str, ComponentSamples]]:
        """Measure the final norm and the unembedding, given both final norms' outputs for the base model's input."""
        base_final = select_by_mask(base_final, self._tokens.last)  # [row, d_model]
        tuned_final = select_by_mask(tuned_final, self._tokens.last)
        base_logits = self._base.unembed(base_final)  # [row, vocabulary]
        kl = compute_kl(self._reference, base_logits)
        patched_logits = {"final_norm": self._base.unembed(tuned_final), "unembedding": self._tuned.unembed(base_final)}
        samples = {}
        for name, logits in patched_logits.items():
            is_changed = has_changed(base_logits, logits)
            removed_kl = (kl - compute_kl(self._reference, logits)) * is_changed
            samples[name] = ComponentSamples(removed_kl.cpu(), is_changed)
        return kl.cpu(), samples

    def measure_heads(self, layers: Sequence[int]) -> dict[str, ComponentSamples]:
        """Return the samples of each head of `layers`. A head includes its part of the output projection."""
        input_sites = [Site("resid_pre", layer) for layer in layers]
        z_sites = [Site("z", layer) for layer in layers]
        stop = max(layers) + 1
        base_trace = self._base.run(self._tokens, [*input_sites, *z_sites], stop=stop)
        edits = [_build_patch(base_trace, site) for site in input_sites]
        tuned_trace = self._tuned.run(self._tokens, z_sites, edits, stop=stop)
        samples: dict[str, ComponentSamples] = {}
        for site in z_sites:
            samples |= self._sweep_patches(self._build_head_patches(site.layer, base_trace[site], tuned_trace[site]))
        return samples

    def _build_head_patches(self, layer: int, base_z: Tensor, tuned_z: Tensor) -> dict[str, Edit | None]:
        """Return the patch of each head, or None if it is unchanged. Each `z` is [row, position, head, d_head]."""
        base_weights = self._base.layers[layer].attention.head_output_weight  # [head, d_head, d_model]
        tuned_weights = self._tuned.layers[layer].attention.head_output_weight
        patches: dict[str, Edit | None] = {}
        for head in range(len(base_weights)):
            base_output = base_z[:, :, head] @ base_weights[head].to(base_z.dtype)  # [row, position, d_model]
            tuned_output = tuned_z[:, :, head] @ tuned_weights[head].to(tuned_z.dtype)
            patch = Edit.shift(Site("attn_out_raw", layer), tuned_output - base_output, positions=_ALL_POSITIONS)
            patches[f"{layer}.{head}"] = patch if has_changed(base_output, tuned_output) else None
        return patches

    def _sweep_patches(self, patches: Mapping[str, Edit | None]) -> dict[str, ComponentSamples]:
        """Measure each of `patches`. None stands for an unchanged component, which needs no forward pass."""
        samples = dict.fromkeys(patches, ComponentSamples(torch.zeros(len(self._tokens)), is_changed=False))
        if edits := {name: edit for name, edit in patches.items() if edit is not None}:
            effects = sweep(self._base, self._tokens, list(edits.values()), self._readout).effects  # [edit, row]
            for name, row_effects in zip(edits, effects, strict=True):
                samples[name] = ComponentSamples(-row_effects, is_changed=True)
        return samples


def _build_patch(trace: Trace, site: Site) -> Edit:
    return Edit.patch(site, trace[site], positions=_ALL_POSITIONS)
