"""Quantized weights.

A checkpoint is dequantized while it loads wherever transformers can do that (FP8, MXFP4, compressed-tensors), which
gives an ordinary model. So is LLM.int8, whose outputs depend on the other rows of a batch. Any other quantized module
is opaque: its tensors are never cast or read as a weight matrix, and only its own `forward` uses them, on the hooked
backend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

from microtome.core.errors import InputError


def is_quantized_weight(weight: Tensor) -> bool:
    """Return whether `weight` is packed, scaled or wrapped, so that its elements are not the values that it applies."""
    is_plain_tensor = type(weight) in (Tensor, nn.Parameter)
    return not is_plain_tensor or not weight.is_floating_point() or weight.itemsize == 1


def is_quantized_module(module: nn.Module) -> bool:
    """Return whether `module` itself, not counting its submodules, stores quantized weights."""
    # GPTQ and AWQ keep their packed weights in a buffer.
    # The dictionaries are read directly, which is several times as fast, because every public call checks each module.
    if any("qweight" in attributes for attributes in (module._buffers, module._parameters, vars(module))):
        return True
    return any(weight is not None and is_quantized_weight(weight) for weight in module._parameters.values())


def is_quantized_model(model: nn.Module) -> bool:
    """Return whether any module of `model` stores quantized weights."""
    return any(map(is_quantized_module, model.modules()))


def has_batch_dependent_quantization(model: Any) -> bool:
    """Return whether `model` uses LLM.int8, which selects outlier dimensions from all the tokens of a batch."""
    return any(type(module).__name__ == "Linear8bitLt" for module in model.modules())


def configure_quantization(name: str, config: Any, devices: Sequence[torch.device]) -> dict[str, Any]:
    """Request dequantization in `config` if its method has that option, and return options for `from_pretrained`.

    The options are empty unless the weights stay quantized. Raises `InputError` if transformers cannot load them here.
    """
    owner = config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
    fields = getattr(owner, "quantization_config", None)
    if not fields:
        return {}
    method = fields.get("quant_method") if isinstance(fields, dict) else fields
    try:
        # transformers would ignore an unknown method, and read the packed weights as plain ones. This call raises.
        quantization_config = AutoQuantizationConfig.from_dict(fields)
        can_dequantize = hasattr(quantization_config, "dequantize")
        if can_dequantize:
            quantization_config.dequantize = True
        options = {} if can_dequantize else {"device_map": {"": devices[0]}}
        quantizer = AutoHfQuantizer.from_config(quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=options.get("device_map"), weights_only=True)
    except Exception as error:  # each quantizer has its own exception types
        detail = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{name} is quantized with the method {method!r}, which transformers can neither run nor dequantize on "
            f"{devices[0]} here ({type(error).__name__}: {detail}). Install what it needs, choose another `device`, or "
            "pass the unquantized checkpoint."
        ) from error
    if can_dequantize:
        owner.quantization_config = fields | {"dequantize": True}
    return options
