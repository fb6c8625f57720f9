"""`--cast` against ml_dtypes, and `--quantize` against the error that each preset may make."""

import re
from pathlib import Path

import hurray
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import (
    assert_stored,
    buffer_bytes,
    convert,
    error_of,
    leaves,
    round_trip,
    sample,
    sql,
    tensors,
)

CASTS = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float8_e4m3": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
    "float6_e2m3": ml_dtypes.float6_e2m3fn,
    "float6_e3m2": ml_dtypes.float6_e3m2fn,
    "float4_e2m1": ml_dtypes.float4_e2m1fn,
}
# Scheme, storage, elements per scale, and half the widest step over a block's largest magnitude.
PRESETS = {
    "int8": ("per_channel_affine", "int8", 128, 1 / 254),
    "int4": ("per_block_affine", "int4", 32, 1 / 14),
    "nf4": ("nf4", "uint4", 64, 0.152),
    "mxfp4": ("mxfp", "float4_e2m1", 32, 1 / 4),
    "mxfp8": ("mxfp", "float8_e4m3", 32, 1 / 16),
}


def write(array):
    pq.write_table(pa.table({"id": range(len(array)), "emb": tensors(array)}), "in.parquet")


@pytest.mark.parametrize("name", CASTS)
def test_cast(name):
    dtype, limits = CASTS[name], ml_dtypes.finfo(CASTS[name])
    codes = np.arange(2 ** (limits.bits - 1), dtype=f"u{np.dtype(dtype).itemsize}")
    grid = codes[codes <= limits.max.view(codes.dtype)].view(dtype).astype(np.float32)
    # Every value of the type, every tie between two of them, and its neighbours.
    ties = grid[:-1] + np.diff(grid) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    array = np.stack([values, -values])
    write(array)
    back = round_trip("in.parquet", "--cast", f"emb={name}")
    expected = array.astype(dtype)
    np.testing.assert_array_equal(leaves(back["emb"]), expected.astype(np.float32).ravel())
    tensor = hurray.load("mid.hry")["emb"]
    assert (tensor.dtype.name, tensor.shape) == (name, array.shape)
    if limits.bits >= 8:
        assert buffer_bytes(tensor) == expected.tobytes()


@pytest.mark.parametrize("column", ["emb", "*"])
@pytest.mark.parametrize("preset", PRESETS)
def test_quantize(preset, column):
    scheme, storage, block, bound = PRESETS[preset]
    # Magnitudes differ widely, so a scale that spans too much breaks the bound.
    scales = np.repeat(10 ** sample("float32", 20, 4, seed=1), 32, axis=1)
    array = sample("float32", 20, 128) * scales
    array[3] = 0
    write(array)
    convert("in.parquet", "out.hry", "--quantize", f"{column}={preset}")
    rows, catalog = sql(
        "SELECT emb FROM 'out.hry'",
        "SELECT quantization, dtype FROM hurray_tensors('out.hry') WHERE name = 'emb'",
    )
    assert catalog.to_pylist() == [{"quantization": scheme, "dtype": storage}]
    assert hurray.load("out.hry")["emb"].dtype.name == storage
    assert_stored("out.hry", "id", np.arange(20))
    blocks = array.reshape(-1, block)
    errors = np.abs(leaves(rows["emb"]).to_numpy().reshape(blocks.shape) - blocks)
    assert (errors.max(axis=1) <= 1.001 * bound * np.abs(blocks).max(axis=1)).all()


@pytest.mark.parametrize(
    ("option", "target", "value"),
    [("--cast", "float16", 1e6), ("--cast", "int8", np.nan), ("--quantize", "int8", np.nan)],
)
def test_value_that_does_not_fit_is_an_error_that_names_the_row(option, target, value):
    array = np.ones((200, 4), np.float32)
    array[137, 2] = value
    write(array)
    message = error_of("convert", "in.parquet", "out.hry", option, f"emb={target}")
    assert "emb" in message and re.search(r"\b137\b", message)
    assert not Path("out.hry").exists()


def test_asymmetric_range_wider_than_float32():
    array = np.array([[3e38, -3e38]], np.float32)
    write(array)
    values = leaves(round_trip("in.parquet", "--quantize", "emb=int8:asymmetric")["emb"])
    np.testing.assert_allclose(values.to_pylist(), array[0], rtol=0, atol=6e38 / 255)
