"""Array fields of results: NumPy in Python, nested lists in JSON, or safetensors when they are large."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

Array = NDArray[Any]

# Starts the name of a saved array that holds compressed bytes.
COMPRESSED_PREFIX = "compressed."


def store_array(array: Array, info: SerializationInfo, *, is_compressed: bool = False) -> dict[str, Any]:
    """Add `array` to the serialization context, and return the reference that replaces it in the JSON."""
    arrays = {} if info.context is None else info.context
    key = f"{COMPRESSED_PREFIX if is_compressed else ''}{len(arrays)}"
    arrays[key] = np.ascontiguousarray(array)
    return {"array": key, "shape": array.shape}


def look_up_array(reference: dict[str, Any], info: ValidationInfo[dict[str, Array]]) -> Array:
    """Return the array of a `reference` from `store_array`."""
    return info.context[reference["array"]]


def _parse_lists(lists: object, dtype: type) -> Array:
    # NumPy would accept None, a number or a numeric string as an array with no axes.
    if not isinstance(lists, list):
        raise ValueError(f"expected a list of numbers, got {type(lists).__name__}")
    return np.array(lists, dtype=dtype)


_AS_LISTS = PlainSerializer(lambda array: array.tolist())

Floats = Annotated[Array, PlainValidator(lambda lists: _parse_lists(lists, float)), _AS_LISTS]
Integers = Annotated[Array, PlainValidator(lambda lists: _parse_lists(lists, np.int64)), _AS_LISTS]
LargeArray = Annotated[Array, PlainValidator(look_up_array), PlainSerializer(store_array)]
# JSON has no NaN, so it is saved as null.
Number = Annotated[float, BeforeValidator(lambda value: np.nan if value is None else value)]
