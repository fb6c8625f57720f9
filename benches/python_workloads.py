"""The Python package beside the command line and Lance. Needs `pip install ./python`."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa

import checks
import dataset
from hry_command import quote
from timing import Comparison, time_query
from workloads import Bench, nearest_query

EPOCH_BATCH_ROWS = 256
COLUMNS = ["id", "emb"]


def search(bench: Bench) -> Comparison:
    import hry

    query = (
        f"SELECT id FROM {quote(bench.hurray)} "
        f"ORDER BY cosine_distance(emb, $q) LIMIT {dataset.NEIGHBOURS}"
    )
    vector = np.array(dataset.QUERY_VECTOR)
    seconds, found = time_query(lambda: hry.sql(query, q=vector).to_arrow())
    checks.check_neighbours("Python", found["id"].to_pylist(), bench.distances)
    peers = {"hry sql": bench.hry.time_statement(nearest_query(bench.hurray), "json")}
    return Comparison("Python: cosine top 10", seconds, None, peers, "hry sql", goal=0.9)


def take(bench: Bench) -> Comparison:
    import hry

    rows, times = dataset.lookup_ids(bench.rows), {}
    expected = bench.source.select(COLUMNS).take(rows)
    takers = {
        "hry": partial(hry.open(bench.hurray).take, rows, COLUMNS),
        "Lance": partial(bench.lance_dataset.take, rows, COLUMNS),
    }
    for engine, taker in takers.items():
        times[engine], found = time_query(taker)
        checks.check_rows(engine, found, expected)
    seconds = times.pop("hry")
    return Comparison(f"Python: take {len(rows)} rows", seconds, None, times, "Lance", goal=2)


def epoch(bench: Bench) -> Comparison:
    """Both give every row once, in a uniformly random order."""
    import hry

    def consume(batches: Iterable[pa.RecordBatch]) -> np.ndarray:
        return np.concatenate([batch["id"].to_numpy() for batch in batches])

    def ours() -> np.ndarray:
        return consume(table.batches(EPOCH_BATCH_ROWS, COLUMNS, shuffle=True, seed=0))

    def lance() -> np.ndarray:
        order = np.random.default_rng(0).permutation(bench.rows)
        takes = np.array_split(order, range(EPOCH_BATCH_ROWS, bench.rows, EPOCH_BATCH_ROWS))
        return consume(bench.lance_dataset.take(rows, COLUMNS) for rows in takes)

    table, times = hry.open(bench.hurray), {}
    for engine, run in {"hry": ours, "Lance": lance}.items():
        times[engine], ids = time_query(run)
        if not np.array_equal(np.sort(ids), np.arange(bench.rows)):
            raise checks.BenchmarkError(f"{engine} did not give each row once")
    seconds = times.pop("hry")
    return Comparison("Python: shuffled epoch", seconds, None, times, "Lance", goal=2)


PYTHON_WORKLOADS = {"python-cosine": search, "python-take": take, "python-epoch": epoch}
