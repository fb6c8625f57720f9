"""Indexed search and joins by distance, against a scan of the same rows and against NumPy."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hry
import numpy as np
import pyarrow as pa
import pytest

from helpers import duck, error_of
from helpers import hry as command

FUNCTIONS = {"cosine": "cosine_distance", "l2": "array_distance", "dot": "inner_product"}


def clustered(rows, length=48, seed=0):
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(1, 1, (40, length))
    noise = random.normal(0, 0.7, (rows, length))
    return (centres[random.integers(40, size=rows)] + noise).astype(np.float32)


def write(path, vectors, first_id=0, **options):
    ids = np.arange(first_id, first_id + len(vectors))
    hry.write(path, {"id": ids, "v": vectors}, **options)


def distances(vectors, queries, metric="cosine"):
    vectors, queries = vectors.astype(np.float64), queries.astype(np.float64)
    if metric == "l2":
        return np.array([np.linalg.norm(vectors - query, axis=1) for query in queries])
    if metric == "dot":
        return -queries @ vectors.T
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(vectors, axis=1))
    return 1 - queries @ vectors.T / lengths


def nearest(vectors, queries, k, metric="cosine"):
    return np.argsort(distances(vectors, queries, metric), axis=1, kind="stable")[:, :k]


def top(path, metric="cosine", k=10, where="true"):
    order = "DESC NULLS LAST" if metric == "dot" else ""
    return f"""SELECT id, {FUNCTIONS[metric]}(v, $q) AS d FROM '{path}' WHERE {where}
        ORDER BY d {order} LIMIT {k}"""


def rows_of(statement, **parameters):
    """As text, in which NaNs are equal."""
    return repr(hry.sql(statement, **parameters).to_arrow().to_pydict())


def metric_of(name, statement, **parameters):
    plan = str(hry.sql(f"EXPLAIN ANALYZE {statement}", **parameters).to_arrow().to_pylist())
    return sum(map(float, re.findall(rf"{name}=([\d.]+)", plan)))


def awkward(kind, random):
    vectors = clustered(3000, seed=random.integers(99))
    some = random.choice(len(vectors), 300, replace=False)
    if kind == "duplicates":
        return vectors[random.integers(7, size=len(vectors))]
    if kind == "one cluster":
        return 1000 + vectors / 1000
    if kind == "few rows":
        return vectors[:6]
    if kind == "bytes":
        return (vectors * 20).clip(0, 255).astype(np.uint8)
    if kind == "doubles":
        return vectors.astype(np.float64) * 10.0 ** random.integers(-150, 150, (len(vectors), 1))
    if kind == "nulls":
        masked = np.ma.array(vectors)
        masked[some[:200]] = np.ma.masked
        masked[some[200:], 3] = np.ma.masked
        return masked
    factors = {"zero": 0, "huge": 1e30, "tiny": 1e-38, "nan": np.nan, "infinite": np.inf}
    vectors[some] *= factors[kind]
    return vectors


KINDS = "duplicates,one cluster,few rows,bytes,doubles,nulls,zero,huge,tiny,nan,infinite"


@pytest.mark.parametrize("metric", FUNCTIONS)
@pytest.mark.parametrize("kind", KINDS.split(","))
def test_exact_search_gives_the_rows_distances_and_ties_of_a_scan(kind, metric):
    random = np.random.default_rng(list((kind + metric).encode()))
    vectors = awkward(kind, random)
    write("plain.hry", vectors)
    write("indexed/", vectors, max_file_size=200_000)
    hry.index("indexed/", "v", metric=metric)
    own = np.ma.getdata(vectors)[random.integers(len(vectors), size=20)]
    queries = np.concatenate([own, clustered(10, seed=100), np.zeros((1, 48))])

    for query in queries:
        k = random.choice([1, 10, 100])
        where = random.choice(["true", "id % 2 = 0", "id < 40"])
        expected = rows_of(top("plain.hry", metric, k, where), q=query)
        assert rows_of(top("indexed/", metric, k, where), q=query) == expected

    plain, indexed = hry.open("plain.hry"), hry.open("indexed/")
    singly = [plain.search("v", query, metric=metric, columns=["id"]) for query in queries]
    for table, count in [(plain, 31), (indexed, 31), (indexed, 5)]:
        together = table.search("v", queries[:count], metric=metric, columns=["id"])
        assert together.drop_columns("query") == pa.concat_tables(singly[:count])


@pytest.mark.parametrize("metric", FUNCTIONS)
def test_an_index_computes_few_rows_and_agrees_with_numpy(metric):
    vectors, queries = clustered(20_000), clustered(8, seed=1)
    write("t.hry", vectors)
    before = Path("t.hry").read_bytes()
    command("index", "t.hry", "v", "--metric", metric)
    assert Path("t.hry").read_bytes() == before

    for query, expected in zip(queries, nearest(vectors, queries, 10, metric), strict=True):
        assert hry.sql(top("t.hry", metric), q=query).to_arrow()["id"].to_pylist() == list(expected)
    assert metric_of("indexes_used", top("t.hry", metric), q=queries[0]) == 1
    assert 10 <= metric_of("rows_computed", top("t.hry", metric), q=queries[0]) < 1000


@pytest.mark.parametrize("metric", FUNCTIONS)
@pytest.mark.parametrize("where", [None, "id % 2 = 0", "id % 500 = 0"])
def test_approximate_search_reaches_its_recall_with_true_distances(metric, where):
    vectors, queries = clustered(40_000), clustered(300, seed=1)
    write("t.hry", vectors)
    hry.index("t.hry", "v", metric=metric)
    step = int(where.split()[2]) if where else 1
    truth = nearest(vectors[::step], queries, 10, metric) * step
    for recall in [0.8, 0.95, 0.99]:
        found = hry.open("t.hry").search("v", queries, metric=metric, recall=recall, where=where)
        ids = found["id"].to_numpy().reshape(-1, 10)
        shares = [np.isin(own, true).mean() for own, true in zip(ids, truth, strict=True)]
        assert np.mean(shares) >= recall - 0.01
        true = distances(vectors[ids[0]], queries[:1], metric)[0]
        assert np.allclose(found["distance"][:10], -true if metric == "dot" else true)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_quantized_vectors_are_searched_as_they_read(scheme):
    write("t.hry", clustered(5000), quantize={"v": scheme})
    hry.index("t.hry", "v")
    table, queries = hry.open("t.hry"), clustered(3, seed=1)
    expected = nearest(table.numpy("v"), queries, 10)
    assert table.search("v", queries)["id"].to_pylist() == expected.ravel().tolist()


def segments():
    return sorted(Path("d/_hry").glob("*.index"))


def assert_as_without_index(queries):
    hry.convert("d/", "plain.hry", overwrite=True)
    for query in queries:
        assert rows_of(top("d/"), q=query) == rows_of(top("plain.hry"), q=query)


def test_an_index_follows_appends_edits_and_compaction():
    vectors, added = clustered(6000), clustered(2000, seed=1)
    queries = [vectors[5], vectors[7], added[3]]
    write("d/", vectors, max_file_size=400_000)
    assert hry.index("d/", "v").rows_added == 6000
    write("d/", added, 6000, mode="append")
    assert_as_without_index(queries)
    assert hry.index("d/", "v")[:2] == (2000, 8000)
    assert hry.index("d/", "v").rows_added == 0

    for edit in [
        lambda: hry.sql("DELETE FROM 'd/' WHERE id = 5"),
        lambda: hry.sql("UPDATE 'd/' SET v = $v WHERE id = 100", v=vectors[7]),
        lambda: hry.compact("d/"),
        lambda: write("d/", added, overwrite=True),
    ]:
        before = segments()
        edit()
        assert before != segments()
        assert_as_without_index(queries)
        assert metric_of("indexes_used", top("d/"), q=queries[0]) == 1
        assert hry.index("d/", "v").rows_added == 0
    hry.index("d/", "v", drop=True)
    assert not segments()


def test_a_stale_or_damaged_index_changes_no_answer():
    vectors = clustered(4000)
    Path("d").mkdir()
    write("d/a.hry", vectors)
    hry.index("d/", "v")
    [segment] = segments()
    whole = segment.read_bytes()
    assert b"cosine" in command("inspect", "d/").stdout
    for position in np.linspace(0, len(whole) - 1, 12).astype(int)[1:-1]:
        damaged = bytearray(whole)
        damaged[position : position + 2000] = bytes(len(damaged[position : position + 2000]))
        for content in [damaged, whole[:position]]:
            segment.unlink()
            segment.write_bytes(content)
            assert_as_without_index(vectors[:2])
            assert segment.name in error_of("verify", "d/")

    segment.unlink()
    segment.write_bytes(whole)
    write("b.hry", vectors[::-1])
    shutil.move("b.hry", "d/a.hry")
    assert_as_without_index(vectors[:2])


@pytest.mark.parametrize(
    "right", ["'t.hry'", "'t.parquet'", "(SELECT id + 0 AS id, v FROM 't.hry')"]
)
def test_joins_by_distance_agree_with_duckdb(right):
    write("t.hry", clustered(3000))
    queries = np.ma.array(clustered(60, seed=1))
    queries[4] = np.ma.masked
    write("q.hry", queries)
    hry.index("t.hry", "v")
    hry.convert("t.hry", "t.parquet")
    hry.convert("q.hry", "q.parquet")
    distance = "list_distance(q.v::DOUBLE[], t.v::DOUBLE[])"
    pairs = "SELECT q.id, t.id AS other FROM 'q.parquet' q LEFT JOIN 't.parquet' t"
    ranked = f"QUALIFY row_number() OVER (PARTITION BY q.id ORDER BY {distance}) <= 3"
    for ours, theirs in {
        "LEFT JOIN {} t NEAREST 3 BY DISTANCE {}": f"ON q.v IS NOT NULL {ranked}",
        "JOIN {} t ON {} < 5.5 AND q.id < t.id": f"ON true WHERE {distance} < 5.5 AND q.id < t.id",
    }.items():
        join = ours.format(right, "array_distance(q.v, t.v)")
        found = hry.sql(f"SELECT q.id, t.id AS other FROM 'q.hry' q {join} ORDER BY 1, 2")
        expected = duck().sql(f"{pairs} {theirs} ORDER BY 1, 2").fetchall()
        assert len(expected) > 50
        assert [tuple(row.values()) for row in found.to_arrow().to_pylist()] == expected


def test_bad_requests_name_their_cause():
    write("t.hry", clustered(2000))
    hry.write("ragged.hry", {"v": [[1.0], [1.0, 2.0]], "text": ["a", "b"]})
    hry.index("t.hry", "v")
    table, query = hry.open("t.hry"), clustered(1)[0]
    for cause, request in {
        "48": lambda: table.search("v", query[:5]),
        "no column `w`": lambda: hry.index("t.hry", "w"),
        "`w`": lambda: table.search("w", query),
        "same length": lambda: hry.index("ragged.hry", "v"),
        "not vectors": lambda: hry.index("ragged.hry", "text"),
        "recall": lambda: table.search("v", query, recall=0),
        "at most 1": lambda: hry.sql("SET hurray.recall = 1.5"),
    }.items():
        with pytest.raises(hry.Error, match=cause):
            request()


def skewed(kind):
    random = np.random.default_rng(0)
    centres = 2 * random.normal(size=(200, 48))
    vectors = centres[random.integers(200, size=30_000)] + random.normal(size=(30_000, 48))
    if kind == "lengths":
        vectors *= np.exp(1.5 * random.normal(size=(30_000, 1)))
    if kind == "placeholders":
        vectors = random.normal(size=vectors.shape) * (random.random((30_000, 1)) < 0.3)
    return vectors.astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "metric", "k"),
    [
        ("lengths", "dot", 10),
        ("placeholders", "l2", 10),
        ("plain", "l2", 60),
        ("plain", "l2", 1000),
    ],
)
def test_recall_holds_on_skewed_vectors_and_for_any_k(kind, metric, k):
    vectors = skewed(kind)
    queries = vectors[vectors.any(axis=1)][:200]
    write("t.hry", vectors)
    hry.index("t.hry", "v", metric=metric)
    true = distances(vectors, queries, metric)
    last = np.partition(true, k - 1, axis=1)[:, k - 1 : k]
    for recall in [0.8, 0.95, 0.99]:
        found = hry.open("t.hry").search("v", queries, k, metric=metric, recall=recall)
        ids = found["id"].to_numpy().reshape(-1, k)
        assert (np.take_along_axis(true, ids, axis=1) <= last).mean() >= recall - 0.01


def test_an_index_outlasts_edits_that_overlap():
    write("d/", clustered(20_000), max_file_size=500_000)
    hry.index("d/", "v")

    def delete(key):
        time.sleep(key % 7 * 0.1)
        command("sql", f"DELETE FROM 'd/' WHERE id = {key}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(delete, range(0, 20_000, 4000)))
    assert hry.index("d/", "v")[:2] == (0, 19_995)


def test_overwriting_a_file_replaces_its_index():
    write("t.hry", clustered(2000))
    hry.index("t.hry", "v")
    [old] = Path("_hry").iterdir()
    write("t.hry", clustered(1000, seed=1), overwrite=True)
    assert not old.exists()
    assert hry.index("t.hry", "v")[:2] == (0, 1000)


def test_shapes_masks_and_names_are_not_ignored():
    values = np.arange(12, dtype=np.float32)
    hry.write("a.hry", {"distance": [7, 8], "v": values.reshape(2, 2, 3)})
    hry.write("b.hry", {"v": values.reshape(2, 3, 2)})
    join = "SELECT 1 FROM 'a.hry' a JOIN 'b.hry' b NEAREST BY DISTANCE array_distance(a.v, b.v)"
    assert "shapes" in error_of("sql", join)
    table = hry.open("a.hry")
    with pytest.raises(ValueError, match="masked"):
        table.search("v", np.ma.masked_equal(values[:6], 0))
    found = table.search("v", values[6:], 1, metric="l2", columns=["distance"])
    assert found.to_pydict() == {"distance": [8], "_distance": [0]}
