"""NumPy arrays and PyTorch tensors as Arrow columns."""

import math
import sys
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

# Types of `ml_dtypes` and PyTorch that Arrow lacks. They cross it widened, and are stored narrow.
_NARROW_TYPES = {
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "float8_e4m3",
    "float8_e5m2": "float8_e5m2",
    "float6_e2m3fn": "float6_e2m3",
    "float6_e3m2fn": "float6_e3m2",
    "float4_e2m1fn": "float4_e2m1",
    "int4": "int4",
    "uint4": "uint4",
    "int2": "int2",
    "uint2": "uint2",
}


def _is_torch(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def narrow_type(values: object) -> str | None:
    """The Hurray type that holds the elements as they are, if Arrow has none."""
    name = str(getattr(values, "dtype", "")).removeprefix("torch.")
    return _NARROW_TYPES.get(name)


def _to_numpy(values: Any) -> npt.NDArray[Any]:
    if _is_torch(values):
        values = values.detach().to_dense()
        is_narrow = values.is_floating_point() and "float8" in str(values.dtype)
        return (values.float() if is_narrow or narrow_type(values) else values).numpy(force=True)
    if values.dtype.type.__module__.startswith("ml_dtypes"):
        wide = {"i": np.int8, "u": np.uint8}.get(values.dtype.name[0], np.float32)
        return values.astype(wide)
    return values


def to_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """Axis 0 becomes the rows, and the other axes the shape of a tensor."""
    if isinstance(values, list | tuple) and values and _is_stackable(values):
        values = np.ma.stack([_to_numpy(row) for row in values])
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return pa.chunked_array(values)
    if not (isinstance(values, np.ndarray) or _is_torch(values)):
        return pa.array(values)
    array = _to_numpy(values)
    if array.ndim == 0:
        raise ValueError("a column needs an axis for its rows")
    data, mask = np.asarray(np.ma.getdata(array)), np.ma.getmask(array)
    data = np.ascontiguousarray(data, data.dtype.newbyteorder("="))
    if data.dtype.kind == "c":
        data = data.view(data.real.dtype).reshape(*data.shape, 2)
        mask = mask if mask is np.ma.nomask else np.stack([mask, mask], axis=-1)
    if data.ndim == 1:
        return pa.array(data, mask=np.ascontiguousarray(mask) if mask.any() else None)
    size = math.prod(data.shape[1:])
    # Arrow counts the elements of one array in 32 bits.
    step = max((2**31 - 1) // max(size, 1), 1)
    masks = np.broadcast_to(mask, data.shape) if mask.any() else None
    return pa.chunked_array(
        _tensors(data[start : start + step], None if masks is None else masks[start : start + step])
        for start in range(0, max(len(data), 1), step)
    )


def _is_stackable(rows: list[Any] | tuple[Any, ...]) -> bool:
    are_arrays = all(isinstance(row, np.ndarray) or _is_torch(row) for row in rows)
    return are_arrays and len({tuple(row.shape) for row in rows}) == 1


def _tensors(data: npt.NDArray[Any], mask: npt.NDArray[np.bool_] | None) -> pa.Array:
    """A row that is masked whole is null; other masked elements are null within their rows."""
    size, validity = math.prod(data.shape[1:]), None
    if mask is not None:
        mask = mask.reshape(len(data), size)
        absent = mask.all(axis=1)
        validity = pa.py_buffer(np.packbits(~absent, bitorder="little"))
        mask = (mask & ~absent[:, None]).reshape(-1)
    elements = pa.array(data.reshape(-1), mask=mask)
    tensor = pa.fixed_shape_tensor(elements.type, data.shape[1:])
    rows = pa.Array.from_buffers(tensor.storage_type, len(data), [validity], children=[elements])
    return pa.ExtensionArray.from_storage(tensor, rows)


def to_parameter(value: Any) -> pa.Array:
    """An array of the one value. An array becomes a list, nested as deeply as it has axes."""
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    if isinstance(value, pa.Array):
        return pa.ListArray.from_arrays([0, len(value)], value)
    if not (isinstance(value, np.ndarray) or _is_torch(value)):
        return pa.array([value.__fspath__() if hasattr(value, "__fspath__") else value])
    array = _to_numpy(value)
    nested = pa.chunked_array([to_column(array.reshape(-1))]).combine_chunks()
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested
