"""Data as other libraries write it, and our exports as they read them."""

import json
import re
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from helpers import (
    assert_file_survives,
    assert_stored,
    assert_survives,
    assert_tensor_column,
    convert,
    duck,
    error_of,
    extension_table,
    hry,
    json_rows,
    lists,
    query,
    round_trip,
    sample,
    tensors,
)


def test_pandas():
    columns = {
        "count": pd.array([1, None, 3], "Int64"),
        "score": [0.5, np.nan, -1.0],
        "text": ["a", None, "é"],
        "size": pd.Categorical(["large", "small", None], ["small", "large"], ordered=True),
        "when": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        "span": pd.to_timedelta([1, None, 3], unit="s"),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "bin": pd.interval_range(0, 3),
        "emb": list(sample("float32", 3, 4)),
    }
    pd.DataFrame(columns, index=pd.Index([7, 3, 5], name="key")).to_parquet("in.parquet")
    assert_file_survives("in.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("back.parquet"), pd.read_parquet("in.parquet"))


def test_polars():
    emb = sample("float32", 3, 2, 4)
    columns = {
        "text": ["a", None, "é"],
        "kind": pl.Series(["x", None, "y"], dtype=pl.Categorical),
        "size": pl.Series(["large", "small", None], dtype=pl.Enum(["small", "large"])),
        "day": [date(2024, 2, 29), None, date(1960, 1, 1)],
        "when": pl.Series([datetime(2024, 1, 1)] * 3).dt.replace_time_zone("Asia/Tokyo"),
        "price": [Decimal("1.25"), None, Decimal("-3.00")],
        "ragged": [[1, None], None, []],
        "point": [{"x": 1.0, "y": "a"}, None, {"x": None, "y": "b"}],
        "emb": emb,
    }
    frame = pl.DataFrame(columns)
    frame.write_parquet("in.parquet")
    assert_file_survives("in.parquet")
    assert_stored("mid.hry", "emb", emb)
    polars.testing.assert_frame_equal(pl.read_parquet("back.parquet"), frame)


@pytest.mark.parametrize("version", ["V1", "V2"])
def test_duckdb(version):
    rows = """
        SELECT i, (i % 256)::UTINYINT AS small, nullif(i, 1) / 4 AS score, 'row ' || i % 3 AS text,
            (i / 8)::DECIMAL(9, 3) AS price, DATE '2024-02-28' + i::INT AS day,
            TIMESTAMP '2024-01-01' + to_seconds(i) AS moment, md5(i::TEXT)::UUID AS id,
            [i, -i, 0.5]::FLOAT[3] AS emb, range(i % 4) AS ragged,
            {'a': i, 'b': [NULL, 'x']} AS point, MAP {'k': i} AS pairs
        FROM range(300) t(i)"""
    with duck() as db:
        db.execute(f"COPY ({rows}) TO 'in.parquet' (PARQUET_VERSION {version})")
        assert_file_survives("in.parquet")
        actual, expected = db.sql("FROM 'back.parquet'"), db.sql("FROM 'in.parquet'")
        assert actual.types == expected.types
        assert actual.fetchall() == expected.fetchall()


def assert_seen_as_tensor(array):
    assert_stored("mid.hry", "v", array)
    shapes = json_rows("SELECT tensor_shape(v) AS shape FROM 'mid.hry'")
    assert shapes == [{"shape": list(array.shape[1:])}] * len(array)


@pytest.mark.parametrize(
    ("feature", "shape", "dtype"),
    [
        (datasets.Array2D, (2, 3), "float32"),
        (datasets.Array3D, (3, 2, 4), "uint8"),
        (datasets.Array4D, (2, 1, 3, 2), "int64"),
    ],
)
def test_hugging_face(feature, shape, dtype):
    array = sample(dtype, 3, *shape)
    features = {"v": feature(shape, dtype), "label": datasets.ClassLabel(names=["cat", "dog"])}
    source = datasets.Dataset.from_dict(
        {"v": array, "label": [1, 0, 1]}, features=datasets.Features(features)
    )
    source.to_parquet("in.parquet")
    assert_file_survives("in.parquet")
    assert_seen_as_tensor(array)
    back = datasets.Dataset.from_parquet("back.parquet", cache_dir="cache")
    assert back.features == source.features
    assert back.to_dict() == source.to_dict()


@pytest.mark.parametrize(
    ("name", "list_type"),
    [("ray.data.arrow_tensor", pa.list_), ("ray.data.arrow_tensor_v2", pa.large_list)],
    ids=["v1", "v2"],
)
def test_ray(name, list_type):
    array = sample("float32", 4, 2, 3)
    column = lists(array.reshape(4, 6), list_type)
    assert_survives(extension_table(column, name, json.dumps([2, 3])))
    assert_seen_as_tensor(array)


def spark_vectors():
    indices, values = pa.list_(pa.int32()), pa.list_(pa.float64())
    kind = pa.struct({"type": pa.int8(), "size": pa.int32(), "indices": indices, "values": values})
    rows = [(1, None, None, [1, 2, 3, 4]), (0, 4, [1, 3], [5, 6]), (0, 4, [], [])]
    return pa.array(rows, kind), np.array([[1.0, 2, 3, 4], [0, 5, 0, 6], [0, 0, 0, 0]])


IMAGES = sample("uint8", 4, 2, 3)
SHAPED = {
    "spark": spark_vectors(),
    "binary": (pa.array([image.tobytes() for image in IMAGES], pa.binary(6)), IMAGES),
    "list": (lists(IMAGES.reshape(4, 6)), IMAGES),
    "nested": (lists(IMAGES), IMAGES),
}


@pytest.mark.parametrize("kind", SHAPED)
def test_shape_makes_a_tensor_column(kind):
    column, expected = SHAPED[kind]
    pq.write_table(pa.table({"v": column}), "in.parquet")
    shape = ",".join(map(str, expected.shape[1:]))
    assert_tensor_column(round_trip("in.parquet", "--shape", f"v={shape}")["v"], expected)
    assert_stored("mid.hry", "v", expected)


def test_shape_names_the_row_that_does_not_fit():
    pq.write_table(pa.table({"emb": [[1.0, 2.0]] * 137 + [[1.0]]}), "in.parquet")
    message = error_of("convert", "in.parquet", "out.hry", "--shape", "emb=2")
    assert "emb" in message and re.search(r"\b137\b", message)
    assert not Path("out.hry").exists()


def test_every_library_reads_a_tensor_export():
    array = sample("float32", 5, 2, 3)
    pq.write_table(pa.table({"v": tensors(array)}), "in.parquet")
    assert_tensor_column(round_trip("in.parquet")["v"], array)
    with duck() as db:
        from_duckdb = [row for (row,) in db.sql("FROM 'back.parquet'").fetchall()]
    for rows in (
        from_duckdb,
        pd.read_parquet("back.parquet")["v"].tolist(),
        pl.read_parquet("back.parquet")["v"].to_list(),
    ):
        np.testing.assert_array_equal(np.reshape(rows, array.shape), array)


SALES = pa.table(
    {
        "id": range(6),
        "city": ["New York", "a/b=c", "100%", None, "Zürich", "New York"],
        "year": [2023, 2024, 2023, 2024, 2023, 2024],
        "emb": lists(sample("float32", 6, 3)),
    }
)


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_hive_directory_in(writer):
    if writer == "pyarrow":
        pq.write_to_dataset(SALES, "sales", partition_cols=["city", "year"])
    else:
        with duck() as db:
            db.register("t", SALES)
            db.execute("COPY t TO 'sales' (FORMAT parquet, PARTITION_BY (city, year))")
    Path("sales/_SUCCESS").touch()
    Path("sales/.part-0.parquet.crc").write_bytes(b"crc")
    assert round_trip("sales").sort_by("id").to_pylist() == SALES.to_pylist()


def test_hive_directory_out():
    pq.write_table(SALES, "in.parquet")
    convert("in.parquet", "hurray", "--partition-by", "city")
    # Keys that we wrote keep their type and position.
    table = query("SELECT * FROM read_hurray('hurray/') ORDER BY id")
    assert (table.column_names, table.to_pylist()) == (SALES.column_names, SALES.to_pylist())

    convert("hurray", "sales", "--partition-by", "city")
    with duck() as db:
        parts = "read_parquet('sales/**/*.parquet', hive_partitioning = true)"
        from_duckdb = db.sql(f"FROM {parts}").to_arrow_table().to_pylist()
    for rows in (
        from_duckdb,
        pq.read_table("sales", partitioning=pa.dataset.partitioning(flavor="hive")).to_pylist(),
        pl.read_parquet("sales/**/*.parquet", hive_partitioning=True).to_dicts(),
    ):
        assert sorted(rows, key=lambda row: row["id"]) == SALES.to_pylist()


def write_parts(parts):
    for name, column in parts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"v": column}), name)


def test_bare_directory_name_reports_an_unfinished_write():
    write_parts({"data/0.parquet": [1]})
    Path("data/_hry_pending").mkdir()
    Path("data/_hry_pending/1767225600000000-c0123456789ab").touch()
    assert "unfinished" in error_of("sql", "SELECT * FROM 'data'")


def test_bare_directory_name_reports_a_schema_conflict():
    write_parts({"data/0.parquet": [1], "data/1.parquet": ["a"]})
    message = error_of("sql", "SELECT * FROM 'data'")
    assert "0.parquet" in message and "1.parquet" in message


def test_dictionary_and_plain_strings_merge():
    write_parts({"data/0.parquet": pa.array(["a"]).dictionary_encode(), "data/1.parquet": ["b"]})
    assert json_rows("SELECT v FROM 'data/'") == [{"v": "a"}, {"v": "b"}]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("'shape' 'v=1,2'", "keep their shapes"),
        ("'cast' 'v=float16'", "change the type of column `v`"),
        ("'quantize' 'v=int8'", "change the type of column `v`"),
    ],
)
def test_external_table_refuses_options_that_change_a_type(option, reason):
    create = "CREATE EXTERNAL TABLE t (v DOUBLE[]) STORED AS HURRAY LOCATION 'data/'"
    assert reason in error_of("sql", f"{create} OPTIONS ({option})")


@pytest.mark.parametrize(("declared", "value"), [("INT", 7), ("VARCHAR", "7")])
def test_declared_type_applies_to_foreign_partitions(declared, value):
    write_parts({"data/k=7/0.parquet": [1]})
    create = f"CREATE EXTERNAL TABLE t (v BIGINT, k {declared}) STORED AS PARQUET"
    select = f"SELECT v, k, arrow_typeof(k) = arrow_typeof(1::{declared}) AS typed FROM t"
    rows = json_rows(f"{create} PARTITIONED BY (k) LOCATION 'data/'; {select}")
    assert rows == [{"v": 1, "k": value, "typed": True}]


@pytest.mark.parametrize(
    ("location", "reason"),
    [("data/*", "only into a directory"), ("data/k=7/", "not into a partition")],
)
def test_insert_into_part_of_a_dataset_is_refused(location, reason):
    hry("sql", "COPY (SELECT 1 AS v, 7 AS k) TO 'data/' STORED AS HURRAY PARTITIONED BY (k)")
    before = set(Path().rglob("*"))
    create = f"CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION '{location}'"
    assert reason in error_of("sql", f"{create}; INSERT INTO t SELECT * FROM t")
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    "select", ["* FROM 'in.parquet' WHERE false", "(SELECT max(v) FROM 'in.parquet') AS v"]
)
def test_copy_never_replaces_a_file_that_it_reads(select):
    write_parts({"in.parquet": [1, 2]})
    copy = f"COPY (SELECT {select}) TO 'in.parquet' OPTIONS ('overwrite' 'true')"
    assert "source" in error_of("sql", copy)
    assert pq.read_table("in.parquet")["v"].to_pylist() == [1, 2]
