"""Our files as pyhurray sees them, and tensor columns as pyarrow does."""

from itertools import permutations
from pathlib import Path

import hurray
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import (
    NUMERIC,
    assert_stored,
    assert_tensor_column,
    buffer_bytes,
    convert,
    error_of,
    json_rows,
    query,
    round_trip,
    sample,
    sql,
    tensors,
)


def write(**columns):
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=40)
    convert("in.parquet", "out.hry")
    return hurray.load("out.hry")


def assert_true_statistics(statistics, array):
    values = array.astype(np.float64)
    least, greatest = array.min().item(), array.max().item()
    # Bounds are rounded outward where float64 cannot hold a 64-bit integer.
    assert statistics.value_min <= least and statistics.value_max >= greatest
    assert (statistics.value_min, statistics.value_max, statistics.value_abs_max) == pytest.approx(
        (least, greatest, np.abs(values).max()), rel=1e-15
    )
    assert (statistics.value_mean, statistics.value_stddev) == pytest.approx(
        (values.mean(), values.std()), abs=1e-6 * values.std()
    )
    assert statistics.nnz == np.count_nonzero(array)
    assert not statistics.has_nan and not statistics.has_inf


@pytest.mark.parametrize("dtype", NUMERIC)
def test_numeric_column_is_one_tensor(dtype):
    scalars, cells = sample(dtype, 100), sample(dtype, 100, 2, 3)
    scalars[::9], cells[::9] = 0, 0
    loaded = write(x=scalars, t=tensors(cells))
    assert list(loaded) == ["x", "t"]
    for name, array in (("x", scalars), ("t", cells)):
        assert_stored("out.hry", name, array)
        assert_true_statistics(loaded[name].statistics, array)
    convert("out.hry", "back.parquet")
    assert_tensor_column(pq.read_table("back.parquet")["t"], cells)


def test_bool_column_is_packed():
    flags = sample("float32", 101) > 0
    tensor = write(flag=flags)["flag"]
    assert (tensor.dtype.name, tensor.shape) == ("bool", (101,))
    assert buffer_bytes(tensor) == np.packbits(flags, bitorder="little").tobytes()


def test_null_slots_are_zero_and_outside_the_statistics():
    statistics = write(x=[5, None, 7])["x"].statistics
    assert_stored("out.hry", "x", np.array([5, 0, 7]))
    assert_true_statistics(statistics, np.array([5, 7]))


def test_statistics_of_non_finite_values():
    loaded = write(nan=[1.0, np.nan], inf=[1.0, -np.inf])
    nan, inf = loaded["nan"].statistics, loaded["inf"].statistics
    assert (nan.has_nan, nan.has_inf, inf.has_nan, inf.has_inf) == (True, False, False, True)
    assert (nan.value_min, nan.value_max) == (None, None)


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_permuted_input_comes_out_in_logical_order(order):
    physical, names = sample("int32", 5, 2, 3, 4), ["c", "h", "w"]
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], dim_names=names, permutation=order)
    column = pa.ExtensionArray.from_storage(kind, tensors(physical).storage)
    pq.write_table(pa.table({"t": column}), "in.parquet")
    logical = physical.transpose(0, *(axis + 1 for axis in order))
    back = round_trip("in.parquet")
    for table in (back, *sql("SELECT t FROM 'mid.hry'", "SELECT t FROM 'in.parquet'")):
        assert_tensor_column(table["t"], logical)
        assert table["t"].type.dim_names == [names[axis] for axis in order]


def save_with_stale_manifest(x):
    loaded, kv = write(x=np.arange(100), text=["a", None] * 50), hurray.load_kv("out.hry")
    assert "hry.manifest" in kv
    # With the old statistics, nothing but the data tells the two files apart.
    dtype, statistics = getattr(hurray, x.dtype.name), loaded["x"].statistics
    loaded["x"] = hurray.Tensor(x.tobytes(), dtype, list(x.shape), statistics=statistics)
    hurray.save("edited.hry", loaded, kv=kv)


def test_stale_manifest_gives_the_new_values():
    save_with_stale_manifest(np.arange(1000, 1100))
    rows, bounds = sql(
        "SELECT * FROM 'edited.hry' WHERE x >= 1098 ORDER BY x",
        "SELECT min(x) AS least, max(x) AS greatest FROM 'edited.hry'",
    )
    assert rows.to_pydict() == {"x": [1098, 1099], "text": ["a", None]}
    assert bounds.to_pylist() == [{"least": 1000, "greatest": 1099}]
    assert round_trip("edited.hry")["x"].to_pylist() == list(range(1000, 1100))


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("middle", [["copy.hry"], ["raw.parquet", "--raw"]])
def test_copy_of_a_file_that_was_saved_again_has_its_rows(rows, middle):
    pq.write_table(pa.table({"x": [1, 2, 3]}), "in.parquet")
    convert("in.parquet", "in.hry")
    x = np.arange(10, 10 + rows)
    hurray.save("edited.hry", {"x": hurray.from_numpy(x)}, kv=hurray.load_kv("in.hry"))
    convert("edited.hry", *middle)
    convert(middle[0], "last.hry")
    values, summary = sql("SELECT x FROM 'last.hry'", "SELECT count(*) n, max(x) x FROM 'last.hry'")
    assert values["x"].to_pylist() == x.tolist()
    assert summary.to_pylist() == [{"n": rows, "x": x.max()}]


def test_stale_manifest_that_no_longer_fits_is_an_error():
    save_with_stale_manifest(np.arange(100.0))
    assert "edited.hry" in error_of("sql", "SELECT * FROM 'edited.hry'")


@pytest.mark.parametrize(
    ("rest", "ids"),
    [
        ("WHERE id <> 1", [0, 2]),
        ("ORDER BY id DESC", [2, 1, 0]),
        ("ORDER BY id DESC LIMIT 2", [2, 1]),
        ("JOIN (VALUES (2), (0), (2)) k(n) ON id = n ORDER BY id", [0, 2, 2]),
    ],
)
def test_zero_width_column_keeps_its_rows(rest, ids):
    arrays = {"id": np.arange(3), "v": np.zeros((3, 0), np.float32)}
    hurray.save("t.hry", {name: hurray.from_numpy(array) for name, array in arrays.items()})
    assert json_rows(f"SELECT id, v FROM 't.hry' {rest}") == [{"id": n, "v": []} for n in ids]


def test_damaged_kv_section_is_an_error_on_opening():
    hurray.save("in.hry", {"v": hurray.from_numpy(np.arange(3))}, kv={"note": "intact"})
    convert("in.hry", "out.hry")
    path = Path("out.hry")
    path.write_bytes(path.read_bytes().replace(b"intact", b"broken"))
    assert "KV section is damaged" in error_of("sql", "SELECT count(*) FROM 'out.hry'")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_across_long_lines(dtype, axis):
    array = sample(dtype, 4, 3, 5, 9)
    write(v=tensors(array))
    result = query(f"SELECT tensor_sum(v, {axis}) s, tensor_mean(v, {axis}) m FROM 'out.hry'")
    for name, reduce in [("s", np.sum), ("m", np.mean)]:
        found = result[name].combine_chunks().to_numpy_ndarray()
        np.testing.assert_allclose(found, reduce(array.astype(float), axis + 1), rtol=1e-12)


def test_large_fortran_array_is_read_in_windows():
    array = np.asfortranarray(sample("float64", 30_000, 20, 15))
    np.save("v.npy", array)
    convert("v.npy", "v.parquet")
    assert_tensor_column(pq.read_table("v.parquet")["v"], array)


def test_category_order_survives_several_row_groups():
    # The first row group of the export uses only the last category.
    keys = pa.array(np.repeat([1, 0], [1_200_000, 10]), pa.int8())
    column = pa.DictionaryArray.from_arrays(keys, ["low", "high"], ordered=True)
    pq.write_table(pa.table({"c": column}), "in.parquet")
    convert("in.parquet", "t.hry")
    convert("t.hry", "back.parquet")
    assert pq.ParquetFile("back.parquet").num_row_groups > 1
    back = pq.read_table("back.parquet")["c"].combine_chunks()
    assert back.type.ordered
    assert back.dictionary.to_pylist() == ["low", "high"]
    assert back.indices.equals(keys)
