"""Each workload times hry and its peers on the same work, and checks their answers."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import duckdb
import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import checks
import dataset
import peers
from hry_command import Hry, arrow_rows, json_rows, quote
from minio_server import BUCKET, running_minio
from timing import Comparison, remove, time_conversion, time_query

CHECKPOINT = "distilbert/distilgpt2"
FILTER_LABEL = "c7"


@dataclass
class Bench:
    """The table in each engine's format, made on first use.

    `cache` outlives the run. Whatever hry writes goes to `scratch`, so that a new binary is never
    measured on an old binary's files.
    """

    hry: Hry
    rows: int
    cache: Path
    scratch: Path
    minio: Path | None

    @cached_property
    def parquet(self) -> Path:
        return dataset.cached(
            self.cache / f"table-{self.rows}.parquet", partial(dataset.write_source, rows=self.rows)
        )

    @cached_property
    def source(self) -> pa.Table:
        return pq.read_table(self.parquet).combine_chunks()

    @cached_property
    def distances(self) -> NDArray[np.float64]:
        return checks.cosine_distances(dataset.embeddings(self.source))

    @cached_property
    def hurray(self) -> Path:
        path = self.scratch / "table.hry"
        self.hry.convert(self.parquet, path)
        return path

    @cached_property
    def duckdb_database(self) -> duckdb.DuckDBPyConnection:
        path = self.cache / f"table-{self.rows}-{duckdb.__version__}.duckdb"
        dataset.cached(path, partial(peers.parquet_to_duckdb, self.parquet))
        os.sync()
        return peers.open_duckdb(path)

    @cached_property
    def lance_dataset(self) -> lance.LanceDataset:
        path = self.cache / f"table-{self.rows}-{lance.__version__}.lance"
        dataset.cached(path, partial(peers.parquet_to_indexed_lance, self.parquet))
        os.sync()
        return lance.dataset(path)


@dataclass(frozen=True)
class NarrowStorage:
    name: str
    option: str
    # The relative error of the stored values, with room to spare.
    tolerance: float
    goal: float


NARROW_STORAGE = [
    NarrowStorage("int8", "--quantize", tolerance=0.03, goal=2),
    NarrowStorage("bfloat16", "--cast", tolerance=0.004, goal=1),
    NarrowStorage("float16", "--cast", tolerance=0.0005, goal=1),
    NarrowStorage("int4", "--quantize", tolerance=0.3, goal=1),
    NarrowStorage("nf4", "--quantize", tolerance=0.3, goal=1),
]


def nearest_query(table: Path | str, condition: str | None = None) -> str:
    where = f"WHERE {condition} " if condition else ""
    return (
        f"SELECT id FROM {quote(table)} {where}"
        f"ORDER BY cosine_distance(emb, {dataset.QUERY_VECTOR}) LIMIT {dataset.NEIGHBOURS}"
    )


def time_hry_search(hry: Hry, query: str, distances: NDArray[np.float64]) -> tuple[float, float]:
    """Return the time of the statement and of the whole process."""
    process, output = hry.time_process(query, "json")
    checks.check_neighbours("hry", [row["id"] for row in json_rows(output)], distances)
    return hry.time_statement(query, "json"), process


def time_peer_searches(
    searches: dict[str, Callable[[], list[int]]], distances: NDArray[np.float64]
) -> dict[str, float]:
    times = {}
    for engine, search in searches.items():
        times[engine], ids = time_query(search)
        checks.check_neighbours(engine, ids, distances)
    return times


def time_conversions(
    bench: Bench,
    conversions: dict[str, tuple[str, Callable[[Path], None], Callable[[Path], pa.Table]]],
) -> dict[str, float]:
    """Each engine comes with its output's name, its writer, and a reader to check the output."""
    times = {}
    for engine, (name, write, read) in conversions.items():
        output = bench.scratch / name
        times[engine] = time_conversion(write, output)
        checks.check_rows(engine, read(output), bench.source)
        remove(output)
    return times


def fastest(times: dict[str, float]) -> str:
    return min(times, key=times.__getitem__)


def local_search(
    bench: Bench, work: str, condition: str | None, distances: NDArray[np.float64], goal: float
) -> Comparison:
    statement, process = time_hry_search(
        bench.hry, nearest_query(bench.hurray, condition), distances
    )
    times = time_peer_searches(
        {
            "DuckDB": partial(peers.duckdb_nearest, bench.duckdb_database, condition),
            "Lance": partial(peers.lance_nearest, bench.lance_dataset, condition),
        },
        distances,
    )
    return Comparison(work, statement, process, times, "DuckDB", goal)


def cosine(bench: Bench) -> Comparison:
    return local_search(bench, "Cosine top 10", None, bench.distances, goal=5)


def filtered(bench: Bench) -> Comparison:
    matches = pc.equal(bench.source["label"], FILTER_LABEL).to_numpy()
    distances = np.where(matches, bench.distances, np.inf)
    condition = f"label = {quote(FILTER_LABEL)}"
    return local_search(bench, "Cosine top 10, 1% filter", condition, distances, goal=2)


def narrow(storage: NarrowStorage, bench: Bench) -> Comparison:
    path = bench.scratch / f"{storage.name}.hry"
    bench.hry.convert(bench.parquet, path, storage.option, f"emb={storage.name}")
    # Rounding may change the neighbours, so the answer must be exact for the stored values.
    stored = dataset.embeddings(bench.hry.read_table(path))
    checks.check_approximates(
        storage.name, stored, dataset.embeddings(bench.source), storage.tolerance
    )
    distances = checks.cosine_distances(stored)
    kept = set(checks.nearest_ids(distances)) & set(checks.nearest_ids(bench.distances))

    statement, process = time_hry_search(bench.hry, nearest_query(path), distances)
    times = {"hry float32": bench.hry.time_statement(nearest_query(bench.hurray), "json")}
    remove(path)
    work = f"Cosine top 10, {storage.name} (recall {len(kept)}/{dataset.NEIGHBOURS})"
    return Comparison(work, statement, process, times, "hry float32", storage.goal)


def lookup(bench: Bench) -> Comparison:
    ids = dataset.lookup_ids(bench.rows)
    expected = bench.source.select(["id", "emb"]).take(sorted(ids))
    condition = f"id IN ({', '.join(map(str, ids))})"

    query = f"SELECT id, emb FROM {quote(bench.hurray)} WHERE {condition}"
    process, output = bench.hry.time_process(query, "arrow")
    checks.check_rows("hry", arrow_rows(output).sort_by("id"), expected)
    statement = bench.hry.time_statement(query, "arrow")

    lance_lookup = partial(peers.lance_lookup, bench.lance_dataset, condition)
    lance_lookups = {
        "Lance": partial(lance_lookup, use_index=False),
        "Lance with an index": partial(lance_lookup, use_index=True),
    }
    duckdb_lookup = partial(peers.duckdb_lookup, bench.duckdb_database, condition)
    times = {}
    for engine, fetch in {**lance_lookups, "DuckDB": duckdb_lookup}.items():
        times[engine], table = time_query(fetch)
        checks.check_rows(engine, table.sort_by("id"), expected)
    baseline = fastest({engine: times[engine] for engine in lance_lookups})
    return Comparison(f"{len(ids)} rows by id", statement, process, times, baseline, goal=2)


def checkpoint(bench: Bench) -> Comparison:
    safetensors = Path(hf_hub_download(CHECKPOINT, "model.safetensors", local_dir=bench.cache))
    path = bench.scratch / "model.hry"
    bench.hry.convert(safetensors, path)
    process, output = bench.hry.time_process(
        "SELECT name, tensor_has_nan(tensor) AS has_nan, tensor_mean(tensor) AS mean, "
        f"tensor_abs_max(tensor) AS abs_max FROM hurray_tensors({quote(path)})",
        "json",
    )
    summaries = {
        row["name"]: checks.TensorSummary(row["has_nan"], float(row["mean"]), float(row["abs_max"]))
        for row in json_rows(output)
    }
    seconds, expected = time_query(partial(peers.numpy_summaries, safetensors))
    checks.check_summaries(summaries, expected)
    peer = "safetensors with NumPy"
    return Comparison("Statistics of distilgpt2", process, process, {peer: seconds}, peer, goal=4)


def beside_a_copy(work: str, bench: Bench, times: dict[str, float], goal: float) -> Comparison:
    """A synced copy of the same bytes is no peer, but shows what the disk allows."""
    process = times.pop("hry")
    baseline, copy = fastest(times), bench.scratch / "copy"
    times["a plain copy"] = time_conversion(partial(shutil.copyfile, bench.hurray), copy)
    remove(copy)
    return Comparison(work, process, process, times, baseline, goal)


def from_parquet(bench: Bench) -> Comparison:
    source = bench.parquet
    times = time_conversions(
        bench,
        {
            "hry": ("out.hry", partial(bench.hry.convert, source), bench.hry.read_table),
            "pyarrow to IPC": (
                "out.arrow",
                partial(peers.parquet_to_ipc, source),
                lambda path: pa.ipc.open_file(str(path)).read_all(),
            ),
            "pyarrow to Lance": (
                "out.lance",
                partial(peers.parquet_to_lance, source),
                lambda path: lance.dataset(path).to_table(),
            ),
        },
    )
    return beside_a_copy("Parquet to tensors, synced", bench, times, goal=2)


def to_parquet(bench: Bench) -> Comparison:
    writers = {
        "hry": partial(bench.hry.convert, bench.hurray),
        "Lance with pyarrow": partial(peers.lance_to_parquet, bench.lance_dataset),
        "DuckDB": partial(peers.duckdb_to_parquet, bench.duckdb_database),
    }
    times = time_conversions(
        bench, {engine: ("out.parquet", write, pq.read_table) for engine, write in writers.items()}
    )
    return beside_a_copy("Tensors to Parquet, synced", bench, times, goal=3)


def s3(bench: Bench) -> Comparison:
    assert bench.minio is not None
    hurray_url, lance_url = f"s3://{BUCKET}/table.hry", f"s3://{BUCKET}/table.lance"
    with running_minio(bench.minio, bench.scratch) as options:
        bench.hry.convert(bench.parquet, hurray_url)
        peers.parquet_to_lance(bench.parquet, lance_url, options)
        os.sync()
        statement, process = time_hry_search(bench.hry, nearest_query(hurray_url), bench.distances)
        remote = lance.dataset(lance_url, storage_options=options)
        times = time_peer_searches(
            {"Lance": partial(peers.lance_nearest, remote, None)}, bench.distances
        )
    return Comparison("Cosine top 10 on MinIO", statement, process, times, "Lance", goal=2.5)


COMMAND_WORKLOADS: dict[str, Callable[[Bench], Comparison]] = {
    "cosine": cosine,
    "filtered": filtered,
    **{storage.name: partial(narrow, storage) for storage in NARROW_STORAGE},
    "lookup": lookup,
    "checkpoint": checkpoint,
    "from-parquet": from_parquet,
    "to-parquet": to_parquet,
    "s3": s3,
}
