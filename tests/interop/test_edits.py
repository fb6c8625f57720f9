"""Edits of a directory, against DuckDB, and as other tools then see its files."""

import datetime as dt
import random
from pathlib import Path

import hry
import hurray
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from helpers import duck, error_of, json_rows, query


def statement(generator):
    """One edit of the table `{t}`, in the SQL of both engines."""
    low = generator.randrange(300)
    ids = f"id BETWEEN {low} AND {low + generator.choice([0, 3, 80])}"
    condition = generator.choice(
        [ids, f"{ids} AND x > 0", f"{ids} AND s IS NULL", "k = 2 AND x < -90"]
    )
    source = f"(SELECT i AS id, i % 7 - 3 AS x FROM range({low}, {low + 40}, 3) r(i)) u"
    return generator.choice(
        [
            f"DELETE FROM {{t}} WHERE {condition}",
            f"DELETE FROM {{t}} WHERE id IN (SELECT id + 1 FROM {{t}} WHERE {condition})",
            f"UPDATE {{t}} SET x = x * 2 - id, s = NULL WHERE {condition}",
            f"UPDATE {{t}} SET k = (k + id) % 3, s = s || '!', v = [id] WHERE {condition}",
            f"UPDATE {{t}} AS t SET x = u.x FROM {source} WHERE t.id = u.id",
            f"""MERGE INTO {{t}} AS t USING {source} ON t.id = u.id
                WHEN MATCHED AND u.x = 0 THEN DELETE
                WHEN MATCHED AND t.s IS NOT NULL THEN UPDATE SET x = 12 % nullif(u.x, 0), k = 1
                WHEN NOT MATCHED AND u.x > 0 THEN INSERT (id, x, k) VALUES (u.id, u.x, 0)
                WHEN NOT MATCHED THEN INSERT (id, s, k) VALUES (u.id, 'new', 2)""",
        ]
    )


@pytest.mark.parametrize("keys", [[], ["k"]])
@pytest.mark.parametrize("writer", ["hry", "parquet", "pyarrow"])
def test_random_edits_agree_with_duckdb(writer, keys):
    generator = random.Random(f"{writer}{keys}")
    rows = pa.table(
        {
            "id": range(300),
            "x": [generator.choice([None, generator.randint(-99, 99)]) for _ in range(300)],
            "s": [generator.choice([None, "a", "größe"]) for _ in range(300)],
            "v": [list(range(row % 4)) for row in range(300)],
            "k": [row % 3 for row in range(300)],
        }
    )
    if writer == "pyarrow":
        small = {"max_rows_per_file": 40, "max_rows_per_group": 16}
        layout = {"partitioning": keys, "partitioning_flavor": "hive"} if keys else {}
        ds.write_dataset(rows, "d", format="parquet", **layout, **small)
    else:
        hry.write("d/", rows, to=writer, partition_by=keys, max_file_size=2000)
    judge = duck()
    judge.execute("CREATE TABLE t0 AS SELECT * FROM rows")
    everything = "SELECT id, x, s, v, k FROM {t} ORDER BY id"

    for step in range(30):
        edit = statement(generator)
        changed = hry.sql(edit.format(t="'d/'")).to_arrow()["count"][0].as_py()
        assert changed == judge.execute(edit.format(t="t0")).fetchone()[0], edit
        if step % 7 == 6:
            hry.compact("d/")
        expected = judge.sql(everything.format(t="t0")).fetchall()
        ours = hry.sql(everything.format(t="'d/'")).to_arrow().to_pylist()
        assert [tuple(row.values()) for row in ours] == expected, edit
        if writer != "hry":
            files = "read_parquet('d/**/*.parquet', union_by_name = true)"
            assert judge.sql(everything.format(t=files)).fetchall() == expected, edit


def decoded(path="d/"):
    """Each row's values, as bytes, by its id."""
    table = hry.open(path)
    return dict(zip(table.numpy("id").tolist(), map(bytes, table.numpy("emb")), strict=True))


def stored_types():
    catalog = "SELECT DISTINCT dtype, quantization FROM hurray_tensors('d/') WHERE name = 'emb'"
    return json_rows(catalog)


@pytest.mark.parametrize(
    "storage",
    [
        {"quantize": {"emb": scheme}}
        for scheme in [
            "int8",
            "int4",
            "nf4",
            "mxfp4",
            "mxfp8",
            "int8:asymmetric",
            "int4:block=16:asymmetric",
            "per_tensor_affine:uint8",
            "int8:axis=1",
        ]
    ]
    + [{"cast": {"emb": "bfloat16"}}],
    ids=str,
)
def test_kept_rows_are_not_quantized_again(storage):
    emb = np.random.default_rng(0).standard_normal((400, 96), np.float32)
    hry.write("d/", {"id": np.arange(300), "x": np.zeros(300), "emb": emb[:300]}, **storage)
    types = stored_types()
    more = {"id": np.arange(300, 400), "x": np.ones(100), "emb": emb[300:]}
    assert hry.write("d/", more, mode="append").rows == 100
    before = decoded()

    # The largest value sets a shared scale, which must outlast it.
    largest = int(np.abs(emb).max(axis=1).argmax())
    hry.sql(f"DELETE FROM 'd/' WHERE id % 10 = 3 OR id = {largest}; UPDATE 'd/' SET x = id")
    hry.sql("UPDATE 'd/' SET emb = tensor_mul(emb, 100) WHERE id = 50")
    hry.compact("d/")
    after = decoded()
    changed = np.frombuffer(after.pop(50), np.float32)
    assert np.abs(changed - 100 * emb[50]).max() < 100
    kept = [key for key in before if key % 10 != 3 and key not in (50, largest)]
    assert list(after.items()) == [(key, before[key]) for key in kept]
    assert stored_types() == types

    hry.sql("INSERT OVERWRITE 'd/' SELECT *, id + 1 AS next FROM 'd/' WHERE id % 10 <> 0")
    assert list(decoded().items()) == [(key, before[key]) for key in kept if key % 10 != 0]
    assert stored_types() == types


def test_rows_with_different_shared_scales_are_not_mixed():
    emb = np.random.default_rng(0).standard_normal((2, 100, 8), np.float32)
    for part in emb:
        rows = {"id": np.arange(100), "emb": part}
        hry.write("d/", rows, mode="append", quantize={"emb": "per_tensor_affine"})
    assert "again" in error_of("sql", "INSERT OVERWRITE 'd/' SELECT * FROM 'd/' ORDER BY id")


def test_codes_and_scales_keep_their_bytes_when_sorted():
    emb = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    keys = np.random.default_rng(1).permutation(200)
    hry.write("d/", {"id": keys, "emb": emb}, quantize={"emb": "int8"})

    def stored():
        [part] = Path("d").glob("*.hry")
        tensor = hurray.load(str(part))["emb"]
        return [np.asarray(tensor.buffer(index)).reshape(200, -1).copy() for index in (0, 1)]

    before = stored()
    assert hry.compact("d/", sort_by="id").rows == 200
    for old, new in zip(before, stored(), strict=True):
        np.testing.assert_array_equal(new, old[np.argsort(keys)])


@pytest.mark.parametrize("to", ["hry", "parquet"])
def test_compaction_merges_and_sorts_within_partitions(to):
    values = np.random.default_rng(0).choice([np.nan, -1.0, 0.0, 2.5], 600)
    rows = pa.table({"id": range(600), "f": values, "k": np.arange(600) % 2})
    for start in range(0, 600, 100):
        hry.write("d/", rows.slice(start, 100), to=to, partition_by="k", mode="append")
    report = hry.compact("d/")
    assert (report.rows, report.files_removed, report.files) == (600, 12, 2)
    assert query("SELECT id FROM 'd/'")["id"].to_pylist() == [*range(0, 600, 2), *range(1, 600, 2)]
    assert hry.compact("d/").rows == 0

    hry.compact("d/", sort_by=["f"], max_file_size=1600)
    expected = duck().sql("SELECT id FROM rows ORDER BY k, isnan(f), f, id").fetchall()
    assert query("SELECT id FROM 'd/'")["id"].to_pylist() == [key for (key,) in expected]
    assert len(list(Path("d").glob(f"*/*.{to}"))) > 2


@pytest.mark.parametrize("to", ["hry", "parquet", "arrow"])
def test_nothing_of_a_deleted_row_remains(to):
    names = pa.array(["kept", "Rumpelstiltskin"] * 50)
    rows = pa.table(
        {"name": names.dictionary_encode(), "text": names, "key": names[:50].tolist() * 2}
    )
    rows = rows.append_column("n", pa.array(range(100)))
    hry.write("d/", rows, to=to, partition_by="key")
    hry.write("d/", rows.set_column(2, "key", pa.array(["kept"] * 100)), mode="append")
    hry.sql("DELETE FROM 'd/' WHERE text <> 'kept'")
    assert query("SELECT count(*) AS n FROM 'd/'")["n"][0].as_py() == 100
    for path in Path("d").rglob("*"):
        assert "Rumpel" not in str(path)
        assert path.is_dir() or b"Rumpel" not in path.read_bytes(), path


def test_appended_lists_take_the_shape_of_the_table():
    pq.write_table(pa.table({"image": [[1, 2, 3, 4]]}), "flat.parquet")
    hry.convert("flat.parquet", "d/", shape={"image": (2, 2)})
    hry.convert("flat.parquet", "d/", mode="append")
    assert hry.open("d/").numpy("image").tolist() == [[[1, 2], [3, 4]]] * 2


def test_shards_take_no_rows():
    Path("d").mkdir()
    for index in range(2):
        values = np.arange(3 * index, 3 * index + 3).tobytes()
        shard = hurray.Shard([6], [3 * index])
        hurray.save(f"d/{index}.hry", {"x": hurray.Tensor(values, hurray.int64, [3], shard=shard)})
    for edit in ["INSERT INTO 'd/' VALUES (9)", "DELETE FROM 'd/' WHERE x = 1"]:
        assert "shards" in error_of("sql", edit)
    assert sorted(path.name for path in Path("d").iterdir()) == ["0.hry", "1.hry"]


@pytest.mark.parametrize("scheme", ["int4", "nf4"])
def test_flat_rows_that_are_appended_to_quantized_tensors_survive_edits(scheme):
    values = np.random.default_rng(0).standard_normal(2 * 4096, np.float32)
    emb = pa.FixedSizeListArray.from_arrays(values, 4096)
    hry.write("d/", {"id": [1, 2], "emb": emb}, shape={"emb": (64, 64)}, quantize={"emb": scheme})
    hry.write("d/", {"id": [3, 4], "emb": emb}, mode="append")
    before = decoded()
    assert before[4] == before[2]
    hry.sql("DELETE FROM 'd/' WHERE id = 3")
    assert hry.compact("d/").files == 1
    assert decoded() == {key: before[key] for key in (1, 2, 4)}


def write_parquet(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_keys_of_another_writer_get_no_type_from_an_edit():
    write_parquet("d/p=007/a.parquet", id=[1, 2])
    write_parquet("d/p=008/a.parquet", id=[3, 4])
    table = "t (id BIGINT, p INT) STORED AS PARQUET PARTITIONED BY (p) LOCATION 'd/'"
    query(f"CREATE EXTERNAL TABLE {table}; DELETE FROM t WHERE id = 1")
    query("UPDATE 'd/' SET p = '9' WHERE id = 4")
    write_parquet("d/p=x/a.parquet", id=[5])
    assert query("SELECT p FROM 'd/' ORDER BY id")["p"].to_pylist() == ["007", "008", "9", "x"]
    assert (
        query(f"CREATE EXTERNAL TABLE {table[:-1]}p=00*'; SELECT sum(p) FROM t")[0][0].as_py() == 15
    )


def test_a_column_outlasts_the_only_rows_that_had_it():
    write_parquet("d/a.parquet", id=[1], x=["a"])
    write_parquet("d/b.parquet", id=[2])
    query("DELETE FROM 'd/' WHERE id = 1")
    assert json_rows("SELECT * FROM 'd/'") == [{"id": 2, "x": None}]


def test_files_that_would_not_survive_a_rewrite_are_left_alone():
    Path("d").mkdir()
    duck().execute("COPY (SELECT range AS id, INTERVAL 1 YEAR AS v FROM range(2)) TO 'd/a.parquet'")
    assert "`v`" in error_of("sql", "DELETE FROM 'd/' WHERE id = 0")
    far = pa.table({"id": [0, 1], "t": [dt.datetime(9999, 12, 31)] * 2})
    pq.write_table(far, "d/a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert "`t`" in error_of("sql", "DELETE FROM 'd/' WHERE id = 0")
    assert [path.name for path in Path("d").iterdir()] == ["a.parquet"]


@pytest.mark.parametrize("scheme", ["int4:asymmetric", "int8:uint16", "int8:asymmetric", "int8"])
def test_rows_that_tie_between_codes_are_not_rounded_twice(scheme):
    emb = np.random.default_rng(0).standard_normal((3000, 4), np.float32)
    emb[:1000, :2] = np.abs(emb[:1000]).max(axis=1, keepdims=True) * [-1, 1]
    emb[1000:1500] *= 1e-42
    hry.write("d/", {"id": np.arange(3000), "emb": emb}, quantize={"emb": scheme})
    before = decoded()
    hry.sql("INSERT OVERWRITE 'd/' SELECT * FROM 'd/'; UPDATE 'd/' SET emb = emb")
    assert decoded() == before


def test_a_changed_row_leaves_the_shared_scales_to_the_others():
    emb = np.random.default_rng(0).standard_normal((100, 8), np.float32)
    hry.write("d/", {"id": np.arange(100), "emb": emb}, quantize={"emb": "per_tensor_affine"})
    before = decoded()
    hry.sql("""INSERT OVERWRITE 'd/'
        SELECT id, CASE WHEN id = 5 THEN tensor_mul(emb, 1000) ELSE emb END AS emb FROM 'd/'""")
    assert [key for key, row in decoded().items() if row != before[key]] == [5]


def test_blocks_across_rows_are_not_quantized_again():
    emb = np.random.default_rng(0).standard_normal((100, 8), np.float32)
    hry.write("d/", {"id": np.arange(100), "emb": emb}, quantize={"emb": "int4:axis=0:block=2"})
    before = decoded()
    assert "`emb`" in error_of("sql", "INSERT OVERWRITE 'd/' SELECT * FROM 'd/' WHERE id > 0")
    assert decoded() == before


@pytest.mark.parametrize("to", ["hry", "parquet", "arrow"])
def test_an_update_keeps_the_order_of_categories(to):
    sizes = pa.DictionaryArray.from_arrays([2, 0, 1, 2], ["low", "mid", "high"], ordered=True)
    hry.write("d/", pa.table({"id": range(4), "size": sizes}), to=to)
    hry.sql("UPDATE 'd/' SET size = 'mid' WHERE id = 0")
    [found] = hry.open("d/").to_arrow()["size"].chunks
    assert found.dictionary.to_pylist() == ["low", "mid", "high"]
    assert found.to_pylist() == ["mid", "low", "mid", "high"]


@pytest.mark.parametrize("to", ["hry", "parquet"])
@pytest.mark.parametrize("nested", [False, True])
def test_parts_may_have_more_categories_together_than_their_keys_count(to, nested):
    for part in range(3):
        names = [f"{part}-{number:02}" for number in range(100)]
        column = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names)
        column = pa.ListArray.from_arrays(range(101), column) if nested else column
        rows = pa.table({"id": np.arange(100) * 3 + part, "c": column})
        hry.write("d/", rows, mode="append", to=to)
    expected = range(1, 300)
    hry.compact("d/")
    hry.sql("DELETE FROM 'd/' WHERE id = 0")
    found = hry.sql("SELECT id, c FROM 'd/' ORDER BY id").to_arrow()
    names = [f"{key % 3}-{key // 3:02}" for key in expected]
    assert found["c"].to_pylist() == ([[name] for name in names] if nested else names)
    assert len(hry.sql("SELECT c FROM 'd/' GROUP BY c").to_arrow()) == 299


def test_times_with_a_zone_are_not_rewritten_without_it():
    Path("d").mkdir()
    duck().execute("COPY (SELECT range AS id, TIMETZ '1:00:00' v FROM range(2)) TO 'd/a.parquet'")
    assert "`v`" in error_of("sql", "DELETE FROM 'd/' WHERE id = 0")


def test_the_summary_of_deleted_files_goes_with_them():
    Path("d").mkdir()
    footers = []
    rows = pa.table({"name": ["kept", "secret"]})
    pq.write_table(rows, "d/a.parquet", metadata_collector=footers)
    pq.write_metadata(rows.schema, "d/_metadata", metadata_collector=footers)
    hry.sql("DELETE FROM 'd/' WHERE name = 'secret'")
    assert not [it for it in Path("d").rglob("*") if it.is_file() and b"secret" in it.read_bytes()]


@pytest.mark.parametrize(
    "entries",
    [
        pa.array([1, 2]).cast(pa.decimal128(20, 1)),
        pa.array(["a", "b"], pa.string_view()),
        pa.array([True, False]),
        pa.array([[1], [2]]),
        pa.array([{"a": 1}, {"a": 2}]),
    ],
    ids=lambda entries: str(entries.type),
)
@pytest.mark.parametrize("keys", [[], [1, 0, 1]])
def test_dictionaries_of_any_type_are_readable_from_parquet(entries, keys):
    column = pa.DictionaryArray.from_arrays(pa.array(keys, pa.int32()), entries)
    hry.write("t.parquet", pa.table({"c": column}))
    expected = [entries[key].as_py() for key in keys]
    assert hry.open("t.parquet").to_arrow()["c"].to_pylist() == expected
    assert pq.read_table("t.parquet")["c"].to_pylist() == expected


def test_a_table_with_empty_tensors_can_be_sorted():
    for part in range(2):
        hry.write("d/", {"id": [3 + part, 1 + part], "z": np.zeros((2, 0))}, mode="append")
    hry.compact("d/", sort_by="id")
    assert hry.open("d/").to_arrow().to_pydict() == {"id": [1, 2, 3, 4], "z": [[]] * 4}


def test_compaction_clears_a_staged_file_that_was_killed_while_empty():
    hry.write("d/", {"id": [1]})
    hry.write("d/", {"id": [2]}, mode="append")
    Path("d/.part.hry-staged").touch()
    hry.compact("d/")
    assert not list(Path("d").rglob("*.hry-staged"))
