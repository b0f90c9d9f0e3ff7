"""Dictionary training in sparsify, SAELens and plain PyTorch, on activations from TransformerLens.

This module imports nothing from microtome. Every trainer uses fused Adam, and multiplies in bfloat16 if that is faster
than float32 on this device.
"""

import math
import os
import time
from functools import cache

import torch
from harness import DEVICE, ON_CPU
lazy import sae_lens
lazy import sparsify

ADAM_BETAS = (0.7, 0.999)  # microtome's. They also suit sparsify's short runs better than PyTorch's defaults.
BATCH_ROW_COUNT = 8 if ON_CPU else 512
BUFFER_ROW_COUNT = 1024
SAELENS_PREFIXES = {"topk": "TopK", "batchtopk": "BatchTopK", "relu": "Standard", "jumprelu": "JumpReLU"}

if ON_CPU:
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"


@cache
def is_bfloat16_faster():
    def time_multiplication(dtype):
        matrix = torch.randn(512, 512, dtype=dtype)
        start_time = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        return time.perf_counter() - start_time

    if not ON_CPU:
        return True
    return min((torch.float32, torch.bfloat16) * 3, key=time_multiplication) == torch.bfloat16


def enable_autocast():
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_bfloat16_faster())


def create_optimizer(module, learning_rate):
    return torch.optim.Adam(module.parameters(), learning_rate, ADAM_BETAS, eps=1e-12, fused=True)


class SparsifyTrainer:
    """A TopK autoencoder from sparsify."""

    def __init__(self, input_dim, feature_count, k, learning_rate):
        config = sparsify.SparseCoderConfig(num_latents=feature_count, k=k)
        self.sae = sparsify.SparseCoder(input_dim, config, device=DEVICE)
        self.optimizer = create_optimizer(self.sae, learning_rate)

    @torch.no_grad()
    def load_weights(self, weights):
        self.sae.encoder.weight.copy_(weights["encoder"])
        self.sae.encoder.bias.copy_(weights["encoder_bias"])
        self.sae.W_dec.copy_(weights["decoder"])

    def train_step(self, inputs):
        """Take one step, and return the reconstruction from before it."""
        self.sae.set_decoder_norm_to_unit_norm()
        with enable_autocast():
            output = self.sae(inputs)
        output.fvu.backward()
        self.sae.remove_gradient_parallel_to_decoder_directions()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output.sae_out.detach()


class SaeLensTrainer:
    """An autoencoder from SAELens."""

    def __init__(self, input_dim, feature_count, k, learning_rate, variant="topk"):
        class_name = f"{SAELENS_PREFIXES[variant]}TrainingSAE"
        options = {"k": k} if "topk" in variant else {}
        config = getattr(sae_lens, f"{class_name}Config")(
            input_dim, feature_count, apply_b_dec_to_input=False, **options
        )
        self.sae = getattr(sae_lens, class_name)(config).to(DEVICE)
        self.optimizer = create_optimizer(self.sae, learning_rate)
        self.variant = variant

    @torch.no_grad()
    def load_weights(self, weights):
        self.sae.W_enc.copy_(weights["encoder"].T)
        self.sae.b_enc.copy_(weights["encoder_bias"])
        self.sae.W_dec.copy_(weights["decoder"])
        if self.variant == "jumprelu":
            self.sae.threshold.copy_(weights["threshold"])

    def train_step(self, inputs):
        """Take one step, and return the reconstruction from before it."""
        step_input = sae_lens.saes.sae.TrainStepInput(inputs, {"l1": 1.0, "l0": 1.0}, None, 0, False)
        with enable_autocast():
            output = self.sae.training_forward_pass(step_input)
        output.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output.sae_out.detach()


class DenseCrossLayerTrainer:
    """A TopK cross-layer transcoder with dense matrix multiplications. Its decoders start at zero."""

    def __init__(self, encoder_weights, k, learning_rate):
        feature_count, d_model = encoder_weights[0].shape
        layer_count = len(encoder_weights)
        self.k = k
        self.encoders = [torch.nn.Linear(d_model, feature_count) for _ in range(layer_count)]
        self.decoders = [
            torch.nn.Linear(feature_count, d_model * (layer_count - layer), bias=layer == 0)
            for layer in range(layer_count)
        ]
        modules = torch.nn.ModuleList(self.encoders + self.decoders).to(DEVICE)
        with torch.no_grad():
            for parameter in modules.parameters():
                parameter.zero_()
            for encoder, weight in zip(self.encoders, encoder_weights, strict=True):
                encoder.weight.copy_(weight)
        self.optimizer = create_optimizer(modules, learning_rate)

    def train_step(self, inputs, targets):
        """Take one step on tensors of shape [layer, token, d_model], and return the mean squared error before it."""
        d_model = inputs.shape[2]
        error = -torch.cat(list(targets), 1)  # [token, layer * d_model]
        with enable_autocast():
            for layer, (encoder, decoder) in enumerate(zip(self.encoders, self.decoders, strict=True)):
                preactivations = encoder(inputs[layer])
                top_k = preactivations.topk(self.k, sorted=False)
                features = torch.zeros_like(preactivations).scatter(1, top_k.indices, top_k.values.relu())
                error[:, d_model * layer :] += decoder(features)
        loss = error.square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@torch.no_grad()
def record_residuals(peer, inputs, row_indices):
    """Return the normalized residual stream of some rows, as [token, d_model], without special tokens and outliers.

    `inputs` has the rows' `token_ids` and `content_mask`, the `layer` whose input to record, and its statistics.
    """
    residuals = []
    for batch_indices in row_indices.split(BATCH_ROW_COUNT):
        with enable_autocast():
            residual = peer.model(inputs["token_ids"][batch_indices].to(DEVICE), stop_at_layer=inputs["layer"]).float()
        is_inlier = inputs["content_mask"][batch_indices].to(DEVICE) & (residual.norm(dim=-1) <= inputs["outlier_norm"])
        residuals.append(residual[is_inlier].sub_(inputs["mean"]).div_(inputs["std"]))
    return torch.cat(residuals)


def iterate_batches(peer, inputs, batch_size):
    """Yield every token of `inputs` once. Rows are shuffled, and then tokens within a buffer of rows."""
    for row_indices in torch.randperm(len(inputs["token_ids"])).split(BUFFER_ROW_COUNT):
        buffer = record_residuals(peer, inputs, row_indices)
        for token_indices in torch.randperm(len(buffer)).tensor_split(math.ceil(len(buffer) / batch_size)):
            yield buffer[token_indices]


def train_with_schedule(trainer, batches, step_count):
    """Train with microtome's schedule: a warm-up over 4% of the steps, and a linear decay over the last 40%."""

    def compute_factor(step):
        return max(0, min((step + 1) / (step_count / 25 + 1), 1, (step_count - step) / (0.4 * step_count)))

    scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, compute_factor)
    for batch in batches:
        trainer.train_step(batch)
        scheduler.step()
