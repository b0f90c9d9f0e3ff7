"""One process's latents of one coder: their weights, forward pass and dead-latent tracking."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from microtome.core import distributed
from microtome.data.activations import ActivationScale
from microtome.model import Site, select_training_dtype
from microtome.sae.coder import SparseCoder
from microtome.sae.training.config import DictionaryTrainingConfig
from microtome.sae.training.initialization import WhitenedSample
from microtome.sae.training.sparse_gradients import attach_encoder_gradient, decode_sparse
from microtome.sae.training.variants import VARIANTS, VariantConfig

_REVIVAL_BIAS_INCREMENT = 0.03
_LATENTS_PER_RANDOM_BLOCK = 1024


@dataclass(frozen=True)
class ShardOutput:
    """The result of one shard's forward pass."""

    reconstruction: Tensor  # [token, decoder_dim]: these latents' contribution, without the output bias
    sparsity_penalty: Tensor | None  # summed over the batch
    active_count: Tensor  # the number of nonzero activations in the batch


class CoderShard:
    """An equal, contiguous range of one coder's latents. With one process, it is all of them.

    Encoder rows start as random directions. An autoencoder's decoder starts as the same directions, and a
    transcoder's as zero. `initialize_from_sample` replaces an autoencoder's directions.

    Attributes
    ----------
    encoder
        [latent, input_dim].
    encoder_bias
        [latent].
    decoder
        [latent, decoder_dim], where `decoder_dim` is summed over the output sites.
    tokens_since_fired
        [latent]: the number of tokens since the last batch in which each latent was active.
    """

    def __init__(
        self,
        coder_index: int,
        input_site: Site,
        output_sites: tuple[Site, ...],
        site_dims: Mapping[Site, int],
        target_dim: int,
        config: DictionaryTrainingConfig,
        device: torch.device,
    ) -> None:
        self.input_site = input_site
        self.output_sites = output_sites
        is_autoencoder = output_sites == (input_site,)
        input_dim = site_dims[input_site]
        decoder_dim = sum(site_dims[site] for site in output_sites)
        latent_count = config.width // distributed.get_world_size()
        first_latent = distributed.get_rank() * latent_count

        variant_config = VariantConfig(config.k, latent_count, target_dim, config.penalty, device)
        self.variant = VARIANTS[config.variant](variant_config)

        directions = _sample_unit_vectors(first_latent, latent_count, input_dim, (config.seed, coder_index)).to(device)
        self.encoder = directions * self.variant.initial_encoder_norm
        self.encoder_bias = directions.new_full((latent_count,), self.variant.initial_bias)
        if is_autoencoder:
            self.decoder = directions * self.variant.initial_decoder_norm
        else:
            self.decoder = directions.new_zeros(latent_count, decoder_dim)
        self.tokens_since_fired = directions.new_zeros(latent_count)

        self._has_unit_norm_decoder = is_autoencoder and self.variant.has_unit_norm_decoder
        self._encoder_dtype = select_training_dtype(device, input_dim)
        self._dead_token_threshold = config.dead_token_threshold

    @torch.no_grad()
    def initialize_from_sample(self, sample: WhitenedSample, seed: int) -> None:
        """Rotate an untrained autoencoder's latents toward `sample`, preserving the scale of their pre-activations."""
        first_latent = distributed.get_rank() * len(self.encoder)
        directions = sample.select_directions(normalize(self.encoder, dim=1), first_latent, seed)
        encoder_norms = self.encoder.norm(dim=1) / sample.compute_projection_stds(directions)
        self.encoder.copy_(directions * encoder_norms[:, None])
        self.decoder.copy_(directions * self.decoder.norm(dim=1, keepdim=True))

    def forward(self, inputs: Tensor) -> ShardOutput:
        """Encode and decode `inputs`, [token, input_dim], and record which latents fired."""
        # The only dense matrix multiplication of the step. It may use bfloat16, and autograd does not record it.
        with torch.no_grad():
            candidates = self.variant.select_candidates(
                inputs,
                self.encoder.detach().to(self._encoder_dtype),
                self.encoder_bias.detach().to(self._encoder_dtype),
            )
        preactivations = attach_encoder_gradient(candidates, inputs, self.encoder, self.encoder_bias)  # [entry]
        activations, sparsity_penalty = self.variant.apply_activation(preactivations, candidates.latents, self.decoder)
        reconstruction = decode_sparse(candidates, activations, self.decoder)

        is_active = (activations.detach() > 0).float()  # [entry]
        firing_counts = torch.zeros_like(self.tokens_since_fired).index_add_(0, candidates.latents, is_active)
        self.tokens_since_fired += len(inputs)
        self.tokens_since_fired *= firing_counts == 0
        return ShardOutput(reconstruction, sparsity_penalty, is_active.sum())

    def find_dead_latents(self) -> Tensor:
        """Return a mask, [latent], of the latents that have not fired within `dead_token_threshold` tokens."""
        return self.tokens_since_fired > self._dead_token_threshold

    @torch.no_grad()
    def revive_latents(self, dead_mask: Tensor) -> None:
        """Raise the encoder bias of each dead latent. This repeats on every step until the latent fires."""
        self.encoder_bias += _REVIVAL_BIAS_INCREMENT * dead_mask

    @torch.no_grad()
    def normalize_decoder(self) -> None:
        """Rescale the decoder rows to unit norm, if this is an autoencoder whose variant requires it."""
        if self._has_unit_norm_decoder:
            self.decoder /= self.decoder.norm(dim=1, keepdim=True)

    def get_parameters(self) -> dict[str, Tensor]:
        """Return the tensors that the optimizer trains, by their names in a checkpoint."""
        return {"encoder": self.encoder, "decoder": self.decoder, "bias": self.encoder_bias, **self.variant.parameters}

    def get_buffers(self) -> dict[str, Tensor]:
        """Return the other tensors that persist between steps, by their names in a checkpoint."""
        return {"idle": self.tokens_since_fired, **self.variant.buffers}

    @torch.no_grad()
    def export_coder(self, output_bias: Tensor, scales: Mapping[Site, ActivationScale]) -> SparseCoder:
        """Gather all processes' shards into one coder on the CPU, which takes unnormalized activations.

        `output_bias`, [output_dim], is the trained bias of the first output site. Training saw
        `(activations - mean) / std` at each site, so `scales` is folded into the weights.
        """
        input_scale = scales[self.input_site]
        output_scale = scales[self.output_sites[0]]
        output_dim = len(output_scale.mean)
        activation = self.variant.export_activation()

        # The encoder is unchanged, so the pre-activations grow by `input_scale.std`, and the decoder compensates.
        encoder_bias = self.encoder_bias * input_scale.std - self.encoder @ input_scale.mean
        std_ratios = torch.tensor([scales[site].std / input_scale.std for site in self.output_sites]).to(self.decoder)
        decoder = self.decoder * std_ratios.repeat_interleave(output_dim)
        decoder_bias = output_scale.mean + output_scale.std * output_bias

        # Unit-norm decoder rows make activations comparable between latents. Moving the norms into the encoder
        # preserves the function, except under TopK, where it would change which latents are selected.
        if activation.name == "topk":
            decoder_norms = torch.ones_like(self.encoder_bias)
        else:
            decoder_norms = decoder.norm(dim=1).clamp(min=1e-12)
        threshold = None
        if activation.threshold is not None:
            threshold = distributed.concatenate_shards(activation.threshold * input_scale.std * decoder_norms)

        return SparseCoder(
            self.input_site,
            self.output_sites,
            encoder=distributed.concatenate_shards(self.encoder * decoder_norms[:, None]),
            encoder_bias=distributed.concatenate_shards(encoder_bias * decoder_norms),
            decoder=distributed.concatenate_shards(decoder / decoder_norms[:, None]),
            decoder_bias=decoder_bias.cpu(),
            activation=activation.name,
            k=activation.k,
            threshold=threshold,
        )


def _sample_unit_vectors(first_latent: int, latent_count: int, dim: int, seed: tuple[int, int]) -> Tensor:
    """Return a random direction for each of `latent_count` latents from `first_latent` on, [latent, dim].

    Each block of latents has its own generator, so a latent's direction does not depend on the number of processes.
    """
    first_block, offset = divmod(first_latent, _LATENTS_PER_RANDOM_BLOCK)
    last_block = (first_latent + latent_count - 1) // _LATENTS_PER_RANDOM_BLOCK
    blocks = []
    for block_index in range(first_block, last_block + 1):
        generator = torch.Generator().manual_seed(hash((*seed, block_index)) % 2**63)
        blocks.append(torch.randn(_LATENTS_PER_RANDOM_BLOCK, dim, generator=generator))
    return normalize(torch.cat(blocks)[offset : offset + latent_count], dim=1)
