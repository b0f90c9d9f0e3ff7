"""The activation functions and sparsity penalties that a dictionary can be trained with.

With pre-activations z, activations f and a sparsity coefficient c:

=========  ==========================================  ==================================
Variant    Activation                                  Penalty per token
=========  ==========================================  ==================================
topk       ReLU of each token's k largest z            none
batchtopk  ReLU of the batch's k * batch largest z     none
relu       ReLU(z)                                     c * sum_i g(f_i * norm(decoder_i))
jumprelu   z * (z > threshold)                         c * sum_i (z_i > threshold_i)
=========  ==========================================  ==================================

g(x) is log(1 + x), or x if the user fixes c.

A variant works in two stages. `select_candidates` runs the encoder without gradients, and keeps the few entries of z
that can affect the loss or its gradient. `apply_activation` is differentiable, and sees only those entries.

The constants assume normalized inputs, whose coordinates have zero mean and, on average, unit variance.
"""

from microtome.sae.training.variants.base import Variant, VariantConfig
from microtome.sae.training.variants.penalized import JumpRelu, Relu
from microtome.sae.training.variants.top_k import BatchTopK, TopK

__all__ = ["VARIANTS", "Variant", "VariantConfig"]

VARIANTS: frozendict[str, type[Variant]] = frozendict(topk=TopK, batchtopk=BatchTopK, relu=Relu, jumprelu=JumpRelu)
