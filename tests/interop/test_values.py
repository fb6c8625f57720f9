"""Values in files of other writers mean what they do to DuckDB and NumPy."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from helpers import convert, duck, error_of, json_rows, query

FILES = ["t.parquet", "t.arrow", "t.hry"]


def write(table):
    pq.write_table(table, "t.parquet")
    feather.write_feather(table, "t.arrow")
    convert("t.arrow", "t.hry")


def assert_agrees(statement, path, zone="UTC"):
    judge = duck()
    judge.execute(f"SET TimeZone = '{zone}'")
    expected = judge.sql(statement.replace("@", "'t.parquet'")).fetchall()
    actual = query(f"SET TimeZone = '{zone}'; " + statement.replace("@", f"'{path}'"))
    assert [tuple(row.values()) for row in actual.to_pylist()] == expected


@pytest.mark.parametrize("path", FILES)
def test_values_under_a_null_struct_never_show(path):
    inner = pa.StructArray.from_arrays([[1, 2, 3, 4]], ["x"], mask=pa.array([False, True] * 2))
    mask = pa.array([False, False, True, True])
    outer = pa.StructArray.from_arrays([[5, 6, 7, 8], inner], ["a", "inner"], mask=mask)
    write(pa.table({"id": range(4), "s": outer}))
    assert_agrees("SELECT s['a'] a, s['inner']['x'] x FROM @ ORDER BY id", path)
    assert_agrees("SELECT count(s['a']) n, max(s['inner']['x']) x FROM @", path)
    assert_agrees("SELECT id FROM @ WHERE s['inner']['x'] IS NULL ORDER BY id", path)


@pytest.mark.parametrize("path", FILES)
def test_a_map_under_a_null_struct_has_no_values(path):
    maps = pa.array([[("k", 7)], [("k", 8)]], pa.map_(pa.string(), pa.int64()))
    write(pa.table({"s": pa.StructArray.from_arrays([maps], ["m"], mask=pa.array([True, False]))}))
    assert json_rows(f"SELECT s['m']['k'] AS k FROM '{path}'") == [{"k": None}, {"k": 8}]


@pytest.mark.parametrize("path", FILES)
def test_floats_compare_by_value_and_keep_their_bits(path):
    values = np.array([-np.nan, 0.0, np.inf, -0.0, np.nan, -1.0])
    write(pa.table({"id": range(6), "f": values}))
    assert_agrees("SELECT id FROM @ ORDER BY f, id DESC", path)
    assert_agrees("SELECT id FROM @ WHERE f > 1e300 OR f IN (0, 5, 6, 7, 8) ORDER BY id", path)
    assert_agrees("SELECT count(*) n FROM @ a JOIN @ b USING (f)", path)
    assert_agrees("SELECT min(id) first FROM @ GROUP BY f ORDER BY 1", path)
    ordered = query(f"SELECT f FROM '{path}' ORDER BY f, id")["f"].to_numpy()
    assert ordered.tobytes() == values[[5, 1, 3, 2, 0, 4]].tobytes()


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_zoned_timestamps_are_instants(path, zone):
    hours = [dt.datetime(2024, 3, 1) + dt.timedelta(hours=hour) for hour in range(24)]
    tokyo = pa.array(hours, pa.timestamp("us", "Asia/Tokyo"))
    write(pa.table({"id": range(24), "z": tokyo, "naive": pa.array(hours)}))
    for condition in [
        "z = TIMESTAMPTZ '2024-03-01 12:00:00+09:00'",
        "z < TIMESTAMP '2024-03-01 02:00:00'",
        "naive = TIMESTAMPTZ '2024-03-01 12:00:00+00:00'",
        "z::date = DATE '2024-03-01' AND z < now()",
        "z = naive",
    ]:
        assert_agrees(f"SELECT id FROM @ WHERE {condition} ORDER BY id", path, zone)


@pytest.mark.parametrize("path", FILES)
def test_nested_tensors_are_permuted(path):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3], permutation=[1, 0])
    tensor = pa.ExtensionArray.from_storage(kind, pa.array([range(6)], kind.storage_type))
    inner = pa.StructArray.from_arrays([tensor], ["t"])
    write(pa.table({"s": inner, "deep": pa.ListArray.from_arrays([0, 1], inner)}))
    expected = tensor.to_numpy_ndarray().ravel().tolist()
    lists = pa.table({"tensors": pa.ListArray.from_arrays([0, 1], tensor)})
    pq.write_table(lists, "lists.parquet")
    assert "shape" in error_of("sql", "SELECT tensor_sum(tensors[1], 0) FROM 'lists.parquet'")
    select = "tensor_values(s['t']) AS a, tensor_values(deep[1]['t']) AS b"
    assert json_rows(f"SELECT {select} FROM '{path}'") == [{"a": expected, "b": expected}]


def test_a_wildcard_over_thousands_of_columns_keeps_them_all():
    table = pa.table({f"c{index}": [index, -index] for index in range(3000)})
    write(table)
    for path in FILES:
        assert query(f"SELECT * FROM '{path}' WHERE c7 < 0") == table.slice(1)
        rest = query(f"SELECT * EXCLUDE (c9) FROM '{path}' ORDER BY c1 DESC LIMIT 1")
        assert rest == table.drop_columns("c9").slice(0, 1)
