"""Lossless compression of large attention weights in a saved result.

Each layer is one Zstandard frame of its float16 weights: all their low bytes, then all their high bytes. Masked weights
are runs of zeros, and the high bytes have few distinct values, so a result takes under half of the space.
"""

import math
from compression import zstd
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from microtome.core.arrays import Array, look_up_array, store_array

# Smaller weights are saved as a plain tensor.
_MIN_COMPRESSED_BYTES = 2**24
_COMPRESSION_LEVEL = 1


def _store_weights(weights: Array, info: SerializationInfo) -> dict[str, Any]:
    if weights.nbytes < _MIN_COMPRESSED_BYTES or weights.dtype != np.float16:
        return store_array(weights, info)
    frames = [store_array(_compress_layer(layer_weights), info, is_compressed=True) for layer_weights in weights]
    return {"zstd_layers": frames, "shape": weights.shape}


def _compress_layer(weights: Array) -> Array:
    byte_planes = weights.ravel().view(np.uint8).reshape(-1, 2).T  # [byte, weight]
    return np.frombuffer(zstd.compress(byte_planes.tobytes(), _COMPRESSION_LEVEL), np.uint8)


def _load_weights(reference: dict[str, Any], info: ValidationInfo[dict[str, Array]]) -> Array:
    if "zstd_layers" not in reference:
        return look_up_array(reference, info)
    layer_count, *layer_shape = reference["shape"]
    weight_bytes = np.empty((layer_count, math.prod(layer_shape), 2), np.uint8)  # [layer, weight, byte]
    for layer_bytes, frame in zip(weight_bytes, reference["zstd_layers"], strict=True):
        try:
            content = zstd.ZstdDecompressor().decompress(look_up_array(frame, info).data, layer_bytes.size)
        except zstd.ZstdError as error:
            raise ValueError(f"the compressed attention weights are damaged ({error})") from error
        layer_bytes[:, 0], layer_bytes[:, 1] = np.frombuffer(content, np.uint8).reshape(2, len(layer_bytes))
    return weight_bytes.view(np.float16).reshape(reference["shape"])


AttentionWeights = Annotated[Array, PlainValidator(_load_weights), PlainSerializer(_store_weights)]
