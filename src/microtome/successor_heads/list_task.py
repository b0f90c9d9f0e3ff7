"""Mean ablation of heads on runs of list items, exact and estimated.

Every effect is a drop in the successor's margin: its logit minus the mean logit of the other items of its list.

1. Exact: set a head's `z` to its mean, and run the rest of the model.
2. Direct: add the resulting change in the head's output to the final residual stream only.
3. Attribution: multiply the change in `z` by the margin's gradient.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor
lazy from scipy import stats

from microtome.causal.means import build_mean_ablation_edits, compute_site_means
from microtome.core.arrays import Array
from microtome.core.head_grid import Head
from microtome.core.statistics import compute_bounds, estimate_mean
from microtome.data.ordinals import OrdinalVocabulary
from microtome.data.prose import tokenize_prose
from microtome.data.task import WeightedTargetTokens
from microtome.heads.coverage import build_head_axis, has_direct_path
from microtome.model import Edit, EditLinearization, Model, Readout, Site, copy_to_device, sweep
from microtome.successor_heads.list_runs import build_list_runs
from microtome.successor_heads.result import AblationEffects, SuccessionPerformance

_ACCURACY_SIGNIFICANCE_LEVEL = 0.01


class ListTask:
    """A model's unablated run on the lists, and the ablations that are measured against it.

    Attributes
    ----------
    tokens
        The prompts, one run of items in each row.
    z_sites
        The `z` site of each layer that has one.
    axis
        The heads of those layers. Drops are [row, head] over this axis.
    direct_axis
        The heads whose direct path to the final norm is verified.
    means
        The mean of each `z` site, [head, d_head], over "sequences" and over "prose". These keys are the values of
        each method's `mean_name`.
    exact_drops, direct_drops
        By mean name, the drop from ablating each head, [row, head], and its direct part, [row, head of `direct_axis`].
        `measure_effects` fills them.
    """

    def __init__(self, model: Model, ordinals: OrdinalVocabulary) -> None:
        self.model = model
        self._runs = build_list_runs(model, ordinals)
        self.tokens = self._runs.tokens
        self.z_sites = model.filter_sites("z")
        self.axis = build_head_axis(model)
        self.direct_axis = build_head_axis(model, lambda layer: has_direct_path(model, layer))
        self._readout = _build_margin_readout(model, self._runs.margin)
        self._trace = model.run(self.tokens, model.filter_sites("z", "attn_out_scale"))
        self.means = {
            "sequences": {site: self._trace[site][self.tokens.content_token_mask].mean(0) for site in self.z_sites},
            "prose": compute_site_means(model, tokenize_prose(model), self.z_sites),
        }
        self.exact_drops: dict[str, Array] = {}
        self.direct_drops: dict[str, Array] = {}
        self._gradients = self.compute_gradients(self.z_sites)

    def measure_performance(self) -> SuccessionPerformance:
        """Measure how well the unablated model continues the lists."""
        margin = self._runs.margin
        is_scored = margin.scored  # [row, position]
        candidate_ids = margin.tokens[is_scored]  # [token, list item]
        weights = margin.weights[is_scored]
        is_candidate = weights != 0  # shorter lists are padded
        logits = self.model.unembed_tokens(self._trace.final[is_scored], candidate_ids).cpu()
        predictions = logits.masked_fill(~is_candidate, -torch.inf).argmax(-1)
        is_correct = predictions == weights.argmax(-1)  # [token]

        correct_count = int(is_correct.sum())
        chance_accuracy = float((1 / is_candidate.sum(-1)).mean())
        p_value = bdtrc(correct_count - 1, len(is_correct), chance_accuracy) if correct_count else 1.0
        return SuccessionPerformance(
            runs=[[item.text for item in run] for run in self._runs.items],
            accuracy=float(is_correct.float().mean()),
            chance=chance_accuracy,
            clear=bool(p_value < _ACCURACY_SIGNIFICANCE_LEVEL),
            margin=estimate_mean(self._compute_margins(self._trace.final).numpy(), source="the successor's margin"),
        )

    def measure_effects(self, mean_name: str) -> AblationEffects:
        """Measure every head's exact, direct and estimated drop, and store the first two."""
        exact = self.measure_drops([self.build_ablation(mean_name, head) for head in self.axis.heads])
        self.exact_drops[mean_name] = exact
        self.direct_drops[mean_name] = self._measure_direct_drops(mean_name)
        measurements = {
            "ablation": (self.axis, exact),
            "direct": (self.direct_axis, self.direct_drops[mean_name]),
            "attribution": (self.axis, self.estimate_drops(mean_name)),
        }
        means = {}
        bounds = {}
        q_values = {}
        for method, (axis, drops) in measurements.items():
            means[method] = axis.expand_to_grid(drops.mean(0))
            bounds[method] = axis.expand_bounds(compute_bounds(drops, source=f"the {method} drop"))
            q_values[method] = axis.expand_to_grid(compute_q_values(drops))
        return AblationEffects(
            **means,
            ablation_bounds=bounds["ablation"],
            direct_bounds=bounds["direct"],
            attribution_bounds=bounds["attribution"],
            q_values=q_values,
        )

    def build_ablation(self, mean_name: str, head: Head) -> list[Edit]:
        """Return the edits that set `head` to its mean."""
        return build_mean_ablation_edits([head], self.means[mean_name])

    def compute_z_change(self, mean_name: str, site: Site) -> Tensor:
        """Return what ablation adds at a `z` site, [row, position, head, d_head]."""
        is_ablated = self.tokens.content_token_mask[..., None, None].to(self.model.device)
        return (self.means[mean_name][site] - self._trace[site]) * is_ablated

    def compute_output_change(self, mean_name: str, layer: int) -> Tensor:
        """Return what ablating each head of `layer` adds to the residual stream, [row, position, head, d_model]."""
        z_change = self.compute_z_change(mean_name, Site("z", layer))
        output_norm_scale = self._trace.tensors.get(Site("attn_out_scale", layer))
        return self.model.layers[layer].attention.compute_head_outputs(z_change, output_norm_scale)

    def compute_gradients(self, sites: Sequence[Site], edits: Sequence[Edit] = ()) -> dict[Site, Tensor]:
        """Return the margin's gradient at each of `sites`, in a run with `edits`."""
        return self.model.gradients(self.tokens, sites, self._readout, edits).tensors

    def measure_drops(self, interventions: Sequence[Sequence[Edit]]) -> Array:
        """Return the exact drop under each of `interventions`, [row, intervention]."""
        return -sweep(self.model, self.tokens, interventions, self._readout).effects.T.double().numpy()

    def estimate_drops(self, mean_name: str, gradients: dict[Site, Tensor] | None = None) -> Array:
        """Return the linear estimate of each head's drop, [row, head], by default from the plain gradients."""
        if gradients is None:
            gradients = self._gradients
        margin_changes = [
            (self.compute_z_change(mean_name, site) * gradients[site]).sum((1, 3)) for site in self.z_sites
        ]
        return -torch.cat(margin_changes, 1).cpu().double().numpy()

    def _measure_direct_drops(self, mean_name: str) -> Array:
        """Return each head's drop when its change reaches only the final norm, [row, head of `direct_axis`]."""
        model = self.model
        baseline_margins = self._compute_margins(self._trace.final)
        linearization = EditLinearization(model, self.tokens)
        final_site = Site("resid_post", model.n_layers - 1)
        drops = [torch.empty(len(self.tokens), 0)]
        for layer in self.direct_axis.layers:
            for output_change in self.compute_output_change(mean_name, layer).unbind(2):
                final_change = linearization.propagate_to_receiver(
                    Site("z", layer), final_site, output_change, *self.tokens.index_grid
                )
                final = model.final_norm(self._trace.resid + final_change.to(model.dtype))
                drops.append((baseline_margins - self._compute_margins(final))[:, None])
        return torch.cat(drops, 1).double().numpy()

    def _compute_margins(self, final: Tensor) -> Tensor:
        """Return each row's margin from the final norm's output, [row, position, d_model]."""
        return self._readout.compute_row_totals(self.model, final)


def _build_margin_readout(model: Model, margin: WeightedTargetTokens) -> Readout:
    """Read `margin` from the logits of the list items alone. Its weights sum to zero, so the normalizer cancels."""
    item_ids, item_indices = margin.tokens.unique(return_inverse=True)
    # [row, position, item]
    weights = torch.zeros(*margin.scored.shape, len(item_ids)).scatter_add_(2, item_indices, margin.weights)

    def compute_margins(final: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        logits = model.unembed_tokens(final, item_ids)  # [token, item]
        return (logits * copy_to_device(weights[rows, positions], final.device)).sum(-1)

    return Readout(margin.scored, compute_margins)


def compute_q_values(drops: Array) -> Array:
    """Test that each head's mean of `drops`, [row, ...], is above zero.

    Returns one-sided t-test p-values, [...], adjusted by the Benjamini-Hochberg procedure.
    """
    p_values = np.ones(drops.shape[1:])
    is_testable = np.ptp(drops, axis=0) > 0
    if is_testable.any():
        p_values[is_testable] = stats.ttest_1samp(drops[:, is_testable], 0, alternative="greater").pvalue
    return stats.false_discovery_control(p_values, axis=None).reshape(p_values.shape)
