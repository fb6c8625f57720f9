"""Running `hry`, and comparing what it gives with what other tools give."""

import json
import os
import subprocess
from pathlib import Path

import duckdb
import hurray
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Tests change directory, so relative settings are resolved against this one.
START = Path.cwd()
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMERIC = [*INTEGERS, "float16", "float32", "float64"]


def setting(name):
    assert os.environ.get(name), f"the environment variable {name} must be set"
    return START / os.environ[name]


def hry(*args, status=0, env=None):
    # Nothing is inherited, so the caller's credentials and proxies are never used.
    env = {"AWS_EC2_METADATA_DISABLED": "true", "RUST_BACKTRACE": "1", **(env or {})}
    done = subprocess.run(
        [setting("HRY"), *args], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=600
    )
    assert done.returncode == status, done.stderr.decode()
    return done


def convert(*args, env=None):
    hry("convert", *args, env=env)


def error_of(*args, env=None):
    return hry(*args, status=1, env=env).stderr.decode()


def sql(*statements, env=None):
    """One table for each statement, from one process. Each statement must return rows."""
    output = pa.BufferReader(hry("sql", "--format", "arrow", ";".join(statements), env=env).stdout)
    tables = []
    while output.tell() < output.size():
        tables.append(pa.ipc.open_stream(output).read_all())
    assert len(tables) == len(statements)
    return tables


def query(statement, env=None):
    return sql(statement, env=env)[0]


def json_rows(statement):
    output = hry("sql", "--format", "json", statement).stdout
    return [json.loads(line) for line in output.splitlines()]


def quote(text):
    return "'" + str(text).replace("'", "''") + "'"


def round_trip(source, *options):
    """Converts to mid.hry, which pyhurray must load, and on to back.parquet, which is returned."""
    convert(source, "mid.hry", *options)
    hurray.load("mid.hry")
    convert("mid.hry", "back.parquet")
    return pq.read_table("back.parquet")


def assert_survives(table, **parquet_options):
    pq.write_table(table, "in.parquet", **parquet_options)
    assert_file_survives("in.parquet")


def assert_file_survives(path):
    actual, expected = round_trip(path), pq.read_table(path)
    assert_same_table(actual, expected)
    assert foreign_metadata(actual.schema) == foreign_metadata(expected.schema)
    for got, wanted in zip(actual.schema, expected.schema, strict=True):
        assert foreign_metadata(got) == foreign_metadata(wanted), wanted.name


def foreign_metadata(holder):
    items = (holder.metadata or {}).items()
    return {key: value for key, value in items if not key.startswith((b"hurray.", b"hry."))}


def storage(column):
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def assert_same_table(actual, expected):
    assert actual.schema == expected.schema
    assert actual.num_rows == expected.num_rows
    for name in expected.column_names:
        got, wanted = storage(actual[name]), storage(expected[name])
        if any(kind in str(wanted.type) for kind in ("float", "double", "dictionary")):
            # As text, NaN equals NaN, the zeros differ, and dictionary codes do not matter.
            assert [*map(repr, got.to_pylist())] == [*map(repr, wanted.to_pylist())], name
        else:
            assert got.equals(wanted), f"{name}: {got.diff(wanted)}"
        if pa.types.is_dictionary(wanted.type) and wanted.type.ordered:
            assert got.dictionary == wanted.dictionary, name


def leaves(column):
    """The elements of a column of scalars, lists or tensors, in stored order."""
    array = storage(column)
    while pa.types.is_nested(array.type):
        array = array.flatten()
    return array


def assert_tensor_column(column, expected):
    assert isinstance(column.combine_chunks(), pa.FixedShapeTensorArray)
    assert [len(column), *column.type.shape] == list(expected.shape)
    permutation = column.type.permutation or []
    assert permutation == sorted(permutation)
    values = leaves(column).to_numpy(zero_copy_only=False)
    np.testing.assert_array_equal(values, expected.ravel(), strict=True)


def buffer_bytes(tensor, index=0):
    return np.asarray(tensor.buffer(index)).tobytes()


def assert_stored(path, name, expected):
    """pyhurray sees `expected` as one dense tensor."""
    tensor = hurray.load(str(path))[name]
    assert (tensor.dtype.name, tensor.shape) == (expected.dtype.name, expected.shape)
    assert isinstance(tensor.layout, hurray.RowMajorLayout)
    assert buffer_bytes(tensor) == expected.tobytes()


def sample(dtype, *shape, seed=0):
    """Integers over their whole range, or normally distributed floats."""
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return random.standard_normal(shape).astype(dtype)


def tensors(array):
    kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(array.dtype), array.shape[1:])
    flat = pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)
    return pa.ExtensionArray.from_storage(kind, flat)


def lists(array, list_type=pa.list_):
    kind = pa.from_numpy_dtype(array.dtype)
    for _ in array.shape[1:]:
        kind = list_type(kind)
    return pa.array(array.tolist(), kind)


def extension_table(column, name, metadata):
    """A column `v` of an extension type that pyarrow need not know."""
    keys = {"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    return pa.table([column], pa.schema([pa.field("v", column.type, metadata=keys)]))


def duck():
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config=offline)
