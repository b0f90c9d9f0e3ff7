"""One training step of a sparse autoencoder, a transcoder or a cross-layer transcoder.

A batch contains normalized activations, [token, dim], at every site. An autoencoder's target is its input, and a
transcoder's is an MLP's output. `DictionaryTrainer.train_step` does the following.

1. Encode. Each coder computes `inputs @ encoder.T + encoder_bias`, and its variant's activation function keeps about
   `k` latents per token (`CoderShard.forward`, variants/).
2. Decode. The reconstruction at an output site is `output_bias` plus `activations @ decoder` of each coder that writes
   the site.
3. Compute the loss: the squared error averaged over tokens and coordinates, plus the variant's sparsity penalty
   averaged over tokens.
4. Backpropagate, through the selected latents only (sparse_gradients.py). JumpReLU also selects the inactive latents
   near their thresholds, which receive its straight-through gradient.
5. Take an Adam step. The learning rate has a linear warm-up, a plateau and a linear decay.
6. Adjust the penalty and thresholds of ReLU or JumpReLU toward an L0 of `k`. Raise the bias of each dead latent,
   which replaces the AuxK loss of Gao et al.: it keeps more latents alive, and needs no second decoding pass. In a
   TopK or BatchTopK autoencoder, rescale the decoder rows to unit norm.

With several processes the latents are sharded, not the batch. Every process sees all tokens, and owns an equal range of
each coder's latents with their optimizer state. Processes exchange top-k values and sum their partial reconstructions.
They never exchange weights or gradients: `output_bias` is replicated, and each computes the same gradient for it.

References
----------
Gao et al. (2024), "Scaling and evaluating sparse autoencoders".
Dunefsky, Chlenski and Nanda (2024), "Transcoders Find Interpretable LLM Feature Circuits".
Ameisen et al. (2025), "Circuit Tracing: Revealing Computational Graphs in Language Models".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from microtome.core import distributed
from microtome.data.activations import ActivationScale
from microtome.model import Site
from microtome.sae.coder import CoderSites, SparseCoder, list_output_sites
from microtome.sae.training.coder_shard import CoderShard, ShardOutput
from microtome.sae.training.config import DictionaryTrainingConfig
from microtome.training.adam import Adam
from microtome.training.loop import compute_learning_rate_factor

_ADAM_BETA1 = 0.7


@dataclass(frozen=True)
class BatchMetrics:
    """The metrics of one batch, over the latents of all processes."""

    mse: Tensor  # without the sparsity penalty
    l0_by_coder: Tensor  # [coder]: the mean number of active latents per token


class DictionaryTrainer:
    """The weights and optimizer of one dictionary, in one process.

    Parameters
    ----------
    coder_sites
        Each coder's input site and output sites.
    site_dims
        The activation dimension of each site. All output sites have the same one.
    config
        The hyperparameters.
    device
        The device of the weights and the batches.
    """

    def __init__(
        self,
        coder_sites: CoderSites,
        site_dims: Mapping[Site, int],
        config: DictionaryTrainingConfig,
        device: torch.device,
    ) -> None:
        self.config = config
        self.output_sites = list_output_sites(coder_sites)
        output_dim = site_dims[self.output_sites[0]]
        target_dim = len(self.output_sites) * output_dim
        self.shards = [
            CoderShard(coder_index, input_site, output_sites, site_dims, target_dim, config, device)
            for coder_index, (input_site, output_sites) in enumerate(coder_sites)
        ]
        self.output_bias = torch.zeros(len(self.output_sites), output_dim, device=device)

        parameters = {"output_bias": self.output_bias}
        rate_multipliers: dict[str, float] = {}
        for coder_index, shard in enumerate(self.shards):
            parameters |= prepend_index(coder_index, shard.get_parameters())
            rate_multipliers |= prepend_index(coder_index, shard.variant.rate_multipliers)
        self.optimizer = Adam(parameters, (_ADAM_BETA1, self.shards[0].variant.adam_beta2), rate_multipliers)
        self.peak_learning_rate = config.compute_learning_rate(site_dims[self.shards[0].input_site])

    def train_step(self, step: int, batch: Mapping[Site, Tensor]) -> dict[str, Tensor]:
        """Train on `batch`, [token, dim] at each site, and return the metrics to log."""
        for shard in self.shards:
            shard.variant.progress = step / self.config.steps
        metrics = self.compute_gradients(batch)

        learning_rate = self.peak_learning_rate * compute_learning_rate_factor(step, self.config.steps)
        self.optimizer.apply_gradients(learning_rate)

        dead_masks = [shard.find_dead_latents() for shard in self.shards]
        for shard, l0, dead_mask in zip(self.shards, metrics.l0_by_coder, dead_masks, strict=True):
            shard.variant.adjust_sparsity(l0, shard.encoder_bias.detach())
            shard.revive_latents(dead_mask)
            shard.normalize_decoder()

        local_dead_fraction = torch.cat(dead_masks).float().mean()
        dead_fraction = distributed.all_reduce_sum(local_dead_fraction) / distributed.get_world_size()
        # These keys are saved in checkpoint.json and result.json.
        # The logged loss omits the sparsity penalty, whose coefficient changes during the run.
        return {"loss": metrics.mse, "L0": metrics.l0_by_coder.sum(), "dead share": dead_fraction}

    def compute_gradients(self, batch: Mapping[Site, Tensor]) -> BatchMetrics:
        """Run the forward and backward passes, and leave the gradient of the loss in each parameter's `grad`."""
        targets = torch.stack([batch[site] for site in self.output_sites], 1)  # [token, output site, output_dim]
        token_count = len(targets)

        shard_outputs = [shard.forward(batch[shard.input_site]) for shard in self.shards]
        reconstruction = self._sum_reconstructions(shard_outputs, targets)
        error = reconstruction.sub_(targets).add_(self.output_bias.detach())
        mse = error.square().mean()
        sparsity_losses = [
            output.sparsity_penalty / token_count for output in shard_outputs if output.sparsity_penalty is not None
        ]

        # Autograd does not record the sum over processes, so the MSE is differentiated by hand. The reconstruction is
        # a plain sum, so the bias and every shard receive this same gradient.
        reconstruction_gradient = error.mul_(2 / error.numel())
        self.output_bias.grad = reconstruction_gradient.sum(0)
        shard_gradients = [self._slice_output_sites(reconstruction_gradient, shard) for shard in self.shards]
        shard_reconstructions = [output.reconstruction for output in shard_outputs]
        torch.autograd.backward(
            [*shard_reconstructions, *sparsity_losses],
            grad_tensors=[*shard_gradients, *(None for _ in sparsity_losses)],
        )

        active_counts = distributed.all_reduce_sum(torch.stack([output.active_count for output in shard_outputs]))
        return BatchMetrics(mse, l0_by_coder=active_counts / token_count)

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint saves and restores in place, with the per-latent ones marked sharded."""
        state = self.optimizer.get_state()
        for coder_index, shard in enumerate(self.shards):
            state |= prepend_index(coder_index, shard.get_buffers())
        for name, tensor in state.items():
            is_replicated = tensor.ndim == 0 or name.startswith("output_bias.")
            if not is_replicated:
                state[name] = distributed.wrap_local_shard(tensor)
        return state

    def export_coders(self, scales: Mapping[Site, ActivationScale]) -> tuple[SparseCoder, ...]:
        """Return the trained coders on the CPU. They take the model's activations, not those normalized by `scales`."""
        coders = []
        for shard in self.shards:
            site_index = self.output_sites.index(shard.output_sites[0])
            coders.append(shard.export_coder(self.output_bias.detach()[site_index], scales))
        return tuple(coders)

    def _sum_reconstructions(self, shard_outputs: Sequence[ShardOutput], targets: Tensor) -> Tensor:
        """Sum the outputs of all coders in all processes, without gradients. The result has the shape of `targets`."""
        reconstruction = torch.zeros_like(targets)
        for shard, output in zip(self.shards, shard_outputs, strict=True):
            self._slice_output_sites(reconstruction, shard).add_(output.reconstruction.detach())
        return distributed.all_reduce_sum(reconstruction)

    def _slice_output_sites(self, tensor: Tensor, shard: CoderShard) -> Tensor:
        """Return the [token, decoder_dim] view of `tensor`, [token, output site, output_dim], that `shard` writes."""
        start = self.output_sites.index(shard.output_sites[0])
        stop = start + len(shard.output_sites)
        return tensor[:, start:stop].view(len(tensor), -1)


def prepend_index[Value](index: int, values: Mapping[str, Value]) -> dict[str, Value]:
    """Return `values` with each name changed to `index.name`, as a checkpoint stores the items of a list."""
    return {f"{index}.{name}": value for name, value in values.items()}
