"""NumPy arrays and PyTorch tensors as Arrow columns."""

import math
import sys
from collections.abc import Mapping, Sequence, Set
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


def _is_array(values: object) -> bool:
    return isinstance(values, np.ndarray) or _is_torch(values)


def narrow_type(values: object) -> str | None:
    """The Hurray type that holds the elements as they are, if Arrow has none."""
    if isinstance(values, list | tuple) and values and _is_stackable(values):
        kinds = {narrow_type(row) for row in values}
        return kinds.pop() if len(kinds) == 1 else None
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
    if isinstance(values, str | bytes | Mapping | Set):
        raise TypeError(f"a {type(values).__name__} is not a sequence of rows")
    if isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1:
        values = values.tolist()
    if isinstance(values, list | tuple):
        return _from_rows(values)
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return pa.chunked_array(values)
    if not _is_array(values):
        return pa.array(values)
    array = _to_numpy(values)
    if array.ndim == 0:
        raise ValueError("a column needs an axis for its rows")
    data, mask = np.asarray(np.ma.getdata(array)), np.ma.getmask(array)
    # pyarrow would end fixed-width text at its first zero byte.
    native = object if data.dtype.kind in "OSTU" else data.dtype.newbyteorder("=")
    data = np.ascontiguousarray(data, native)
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


def _is_stackable(rows: Sequence[Any]) -> bool:
    return all(map(_is_array, rows)) and len({tuple(row.shape) for row in rows}) == 1


def _from_rows(rows: Sequence[Any]) -> pa.Array | pa.ChunkedArray:
    """Arrays of one shape are stacked, and any others become lists."""
    kinds = set(map(type, rows))
    if not any(
        issubclass(kind, np.ndarray) or kind.__module__.startswith("torch") for kind in kinds
    ):
        return pa.array(rows)
    if _is_stackable(rows):
        arrays = [_to_numpy(row) for row in rows]
        dtypes = {array.dtype for array in arrays}
        if np.result_type(*dtypes).kind == "f" and dtypes & {np.dtype("i8"), np.dtype("u8")}:
            raise TypeError(f"no type holds all of {sorted(map(str, dtypes))} exactly")
        return to_column(np.ma.stack(arrays))
    return pa.array([_plain(row) for row in rows])


def _plain(row: Any) -> Any:
    """pyarrow takes only lists of native vectors, and ignores their masks."""
    if not _is_array(row):
        return row
    array = _to_numpy(row)
    if array.ndim > 1:
        return [_plain(part) for part in array]
    if array.ndim == 0:
        return None if np.ma.is_masked(array) else np.ma.getdata(array)[()]
    if np.ma.is_masked(array) or array.dtype.kind in "OSTU":
        return [None if value is np.ma.masked else value for value in array]
    return np.asarray(array, array.dtype.newbyteorder("="))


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
    if isinstance(value, pa.FixedShapeTensorScalar) and value.is_valid:
        value = value.to_numpy()
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    if isinstance(value, pa.Array) or hasattr(value, "__arrow_c_stream__"):
        flat = pa.chunked_array([value] if isinstance(value, pa.Array) else value).combine_chunks()
        return pa.ListArray.from_arrays([0, len(flat)], flat)
    if not _is_array(value):
        return pa.array([value.__fspath__() if hasattr(value, "__fspath__") else value])
    array = _to_numpy(value)
    nested = pa.chunked_array([to_column(array.reshape(-1))]).combine_chunks()
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested


def to_vectors(values: Any) -> npt.NDArray[Any]:
    """One vector, or a matrix of them, as contiguous numbers."""
    array = np.asanyarray(_to_numpy(values) if _is_array(values) else values)
    if np.ma.is_masked(array):
        raise ValueError("a query cannot have masked values")
    if array.dtype == object and array.ndim == 1:
        array = np.array(array.tolist())
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or array.shape[-1] == 0:
        raise TypeError(
            f"a query is a vector or a matrix of numbers, not {array.dtype} of shape {array.shape}"
        )
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
