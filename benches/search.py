"""Times vector search beside NumPy, Lance and FAISS, through each engine's Python package.

python benches/search.py --minio PATH --dir SCRATCH [--plot FILE] NAME=VECTORS...

VECTORS is a model on Hugging Face, a NumPy file, or gzipped images in the format of MNIST.
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import faiss
import hry
import lance
import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure
from numpy.typing import NDArray

import vectors
from checks import BenchmarkError
from minio_server import BUCKET, running_minio
from slow_network import delayed
from timing import time_query
from vectors import Vectors

K = 10
RECALL = 0.95
TIMED_QUERIES = 200
PROBES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
LANCE_INDEXES: dict[str, list[int | None]] = {"IVF_SQ": [None, 2], "IVF_RQ": [2, 8]}
LINK_BYTES_PER_SECOND = 100e6
NEAR_DUPLICATE = 0.02

Ids = NDArray[np.int64]
Search = Callable[[Vectors], Ids]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Point:
    seconds: float
    recall: float


@dataclass
class Bench:
    scratch: Path
    rows: Vectors
    queries: Vectors
    curves: dict[str, list[Point]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.units = vectors.unit(self.rows)
        self.unit_queries = vectors.unit(self.queries)
        self.flat = faiss.IndexFlatIP(self.rows.shape[1])
        self.flat.add(self.units)
        self.tenth = self.flat.search(self.unit_queries, K)[0][:, -1]
        self.table = as_table(self.rows)

    def recall(self, found: Iterable[Ids]) -> float:
        """A row that is as near as the true tenth counts, so that ties do not matter."""
        return statistics.mean(
            int((self.units[ids[ids >= 0]] @ query >= tenth - 1e-5).sum()) / K
            for ids, query, tenth in zip(found, self.unit_queries, self.tenth, strict=False)
        )

    def one_at_a_time(self, search: Search) -> Point:
        """The mean time, since a few slow queries are part of the cost."""
        queries = self.unit_queries[:TIMED_QUERIES]
        for query in self.unit_queries[-TIMED_QUERIES // 4 :]:
            search(query)
        seconds, found = timed(lambda: [search(query) for query in queries])
        return Point(seconds / len(queries), self.recall(found))

    def tuned(self, name: str, search_with: Callable[[int], Search]) -> tuple[Point, int]:
        """The fewest probes that come within 0.01 of the recall, as hry promises to."""
        curve = self.curves.setdefault(name, [])
        for probes in PROBES:
            curve.append(self.one_at_a_time(search_with(probes)))
            if curve[-1].recall >= RECALL - 0.01:
                return curve[-1], probes
        return Point(math.inf, 0), 0


def as_table(rows: Vectors) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    return pa.table({"id": np.arange(len(rows)), "emb": column})


def timed(work: Callable[[], Answer]) -> tuple[float, Answer]:
    start = time.perf_counter()
    answer = work()
    return time.perf_counter() - start, answer


def show(work: str, ours: float, peer: str, theirs: float) -> None:
    times = f"{ours * 1e3:,.2f} ms | {peer} | {theirs * 1e3:,.2f} ms"
    print(f"| {work} | {times} | {theirs / ours:.2f} |", flush=True)


def check_recall(work: str, found: float, least: float) -> None:
    if found < least:
        raise BenchmarkError(f"{work}: the recall is {found}")


def hry_search(table: hry.Table, recall: float, query: Vectors) -> Ids:
    return table.search("emb", query, K, recall=recall, columns=["id"])["id"].to_numpy()


def lance_search(table: lance.LanceDataset, probes: int, refine: int | None, query: Vectors) -> Ids:
    nearest = {"column": "emb", "q": query, "k": K, "nprobes": probes, "refine_factor": refine}
    return table.to_table(["id", "_distance"], nearest=nearest)["id"].to_numpy()


def lance_searcher(table: lance.LanceDataset, refine: int | None, probes: int) -> Search:
    return partial(lance_search, table, probes, refine)


def index_lance(path: str, kind: str, options: dict[str, str] | None = None) -> None:
    table = lance.dataset(path, storage_options=options)
    lists = math.isqrt(table.count_rows())
    table.create_index("emb", kind, metric="cosine", num_partitions=lists, replace=True)


def many_without_index(bench: Bench, table: hry.Table) -> float:
    theirs, _ = time_query(lambda: bench.flat.search(bench.unit_queries, K))
    ours, found = time_query(lambda: hry_search(table, 1, bench.queries))
    check_recall("many queries", bench.recall(found.reshape(-1, K)), 1)
    show("1,000 queries, exact, no index", ours, "FAISS flat", theirs)
    return theirs


def exact(bench: Bench, table: hry.Table) -> None:
    theirs = bench.one_at_a_time(lambda query: np.argpartition(bench.units @ query, -K)[-K:])
    ours = bench.one_at_a_time(partial(hry_search, table, 1))
    check_recall("exact", ours.recall, 1)
    show("Exact", ours.seconds, "NumPy", theirs.seconds)
    lower = [0.8, 0.9, 0.95, 0.99]
    curve = [bench.one_at_a_time(partial(hry_search, table, recall)) for recall in lower]
    bench.curves |= {"NumPy": [theirs], "hry": [*curve, ours]}


def approximate(bench: Bench, table: hry.Table, build: float) -> tuple[str, int, int | None]:
    """Gives the kind of Lance's index that answers fastest, its probes and its refinement."""
    path = str(bench.scratch / "lance")
    lance.write_dataset(bench.table, path)
    settings = {}
    builds = []
    for kind, refinements in LANCE_INDEXES.items():
        if kind == "IVF_RQ" and bench.rows.shape[1] % 8:
            continue
        seconds, _ = timed(partial(index_lance, path, kind))
        theirs = lance.dataset(path)
        for refine in refinements:
            search_with = partial(lance_searcher, theirs, refine)
            if bench.one_at_a_time(search_with(PROBES[-6])).recall < RECALL - 0.05:
                continue
            point, probes = bench.tuned(f"Lance {kind}, refine {refine or 0}", search_with)
            if probes:
                settings[kind, probes, refine] = point
                builds.append((seconds, kind))
                break
    best = min(settings, key=lambda setting: settings[setting].seconds)
    ours = bench.one_at_a_time(partial(hry_search, table, RECALL))
    peer = f"Lance {best[0]}, recall {settings[best].recall:.3f}"
    show(f"Recall 0.95 (got {ours.recall:.3f})", ours.seconds, peer, settings[best].seconds)
    show("Building the index", build, f"Lance {min(builds)[1]}", min(builds)[0])

    lists = faiss.index_factory(
        bench.rows.shape[1], f"IVF{math.isqrt(len(bench.rows))},SQ8", faiss.METRIC_INNER_PRODUCT
    )
    lists.train(bench.units[::8])
    lists.add(bench.units)

    def faiss_with(probes: int) -> Search:
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = probes
        return lambda query: lists.search(query[None], K, params=parameters)[1][0]

    point, _ = bench.tuned("FAISS IVF, SQ8", faiss_with)
    show("Recall 0.95", ours.seconds, f"FAISS IVF, recall {point.recall:.3f}", point.seconds)
    return best


def first_hry_query(options: dict[str, str], query: Vectors) -> float:
    path = f"s3://{BUCKET}/hry/"
    return timed(lambda: hry_search(hry.open(path, storage_options=options), RECALL, query))[0]


def first_lance_query(
    options: dict[str, str], probes: int, refine: int | None, query: Vectors
) -> float:
    table = partial(lance.dataset, f"s3://{BUCKET}/lance", storage_options=options)
    return timed(lambda: lance_search(table(), probes, refine, query))[0]


def on_s3(bench: Bench, minio: Path, kind: str, probes: int, refine: int | None) -> None:
    with running_minio(minio, bench.scratch) as direct:
        hry.write(f"s3://{BUCKET}/hry/", bench.table, storage_options=direct)
        hry.index(f"s3://{BUCKET}/hry/", "emb", storage_options=direct)
        lance.write_dataset(bench.table, f"s3://{BUCKET}/lance", storage_options=direct)
        index_lance(f"s3://{BUCKET}/lance", kind, direct)
        endpoint = delayed(direct["aws_endpoint_url"], LINK_BYTES_PER_SECOND)
        slow = direct | {"aws_endpoint_url": endpoint}

        def in_new_processes(first_query: Callable[[Vectors], float]) -> float:
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                return statistics.median(pool.map(first_query, bench.unit_queries[:3], 1))

        ours = in_new_processes(partial(first_hry_query, slow))
        theirs = in_new_processes(partial(first_lance_query, slow, probes, refine))
        show("Recall 0.95, first query on S3", ours, f"Lance {kind}", theirs)


def near_duplicates(bench: Bench, count: int) -> None:
    units = bench.units[:count]
    path = bench.scratch / "pairs.hry"
    hry.write(path, as_table(bench.rows[:count]))
    flat = faiss.IndexFlatIP(units.shape[1])
    flat.add(units)
    theirs, (_, products, _) = timed(lambda: flat.range_search(units, 1 - NEAR_DUPLICATE - 1e-5))
    statement = f"""SELECT a.id, b.id AS other FROM '{path}' a JOIN '{path}' b
        ON cosine_distance(a.emb, b.emb) < {NEAR_DUPLICATE}"""
    ours, pairs = timed(lambda: hry.sql(statement).to_arrow())
    if not (products > 1 - NEAR_DUPLICATE + 1e-5).sum() <= len(pairs) <= len(products):
        raise BenchmarkError(f"{len(pairs)} near duplicates, not about {len(products)}")
    show(f"Near duplicates of {len(units):,} rows", ours, "FAISS range search", theirs)


def measure(bench: Bench, minio: Path, pair_rows: int) -> None:
    path = f"{bench.scratch}/hry/"
    hry.write(path, bench.table)
    flat = many_without_index(bench, hry.open(path))
    build, index = timed(lambda: hry.index(path, "emb"))
    print(f"| Size of the index | {index.bytes / bench.rows.nbytes:.1%} | | | |")
    table = hry.open(path)
    ours, found = time_query(lambda: hry_search(table, RECALL, bench.queries))
    recall = bench.recall(found.reshape(-1, K))
    check_recall("many approximate queries", recall, RECALL - 0.01)
    show(f"1,000 queries, recall 0.95 (got {recall:.3f})", ours, "FAISS flat", flat)
    exact(bench, table)
    on_s3(bench, minio, *approximate(bench, table, build))
    near_duplicates(bench, pair_rows)


def plot(all_curves: dict[str, dict[str, list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(all_curves), 3.6), layout="constrained")
    panels = figure.subplots(1, len(all_curves), sharey=True, squeeze=False)[0]
    engines = sorted({engine for curves in all_curves.values() for engine in curves})
    lines = {}
    for panel, (name, curves) in zip(panels, all_curves.items(), strict=True):
        for engine, points in curves.items():
            times = [point.seconds * 1e3 for point in points]
            recalls = [point.recall for point in points]
            [lines[engine]] = panel.plot(times, recalls, ".-", color=f"C{engines.index(engine)}")
        panel.set(title=name, xscale="log", xlabel="ms a query", ylim=(0.7, 1.01))
    panels[0].set_ylabel("recall of the top 10")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", type=Path, required=True)
    parser.add_argument("--dir", type=Path, default=Path("target"))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--pair-rows", type=int, default=50_000, help="for near duplicates")
    parser.add_argument("sets", nargs="+", metavar="NAME=VECTORS")
    arguments = parser.parse_args()
    curves = {}
    for name, source in (given.split("=", 1) for given in arguments.sets):
        with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
            bench = Bench(Path(scratch), *vectors.split(vectors.load(source)))
            print(f"\n{name}: {len(bench.rows):,} rows of {bench.rows.shape[1]}\n")
            print("| Work | hry | Peer | Its time | Ratio |\n|---|--:|---|--:|--:|")
            measure(bench, arguments.minio, arguments.pair_rows)
            curves[name] = bench.curves
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
