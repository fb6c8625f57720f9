"""Shows how an index's time and memory grow at ten times the rows.

python benches/search_growth.py --dir SCRATCH VECTORS

The further rows are the real ones plus as much noise again as they vary.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import hry
import numpy as np

import vectors

QUERIES = 100


def build(path: str) -> tuple[float, int]:
    """The seconds, and the process's peak memory in MiB."""
    start = time.perf_counter()
    hry.index(path, "emb")
    seconds = time.perf_counter() - start
    return seconds, int(
        re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    ) >> 10


def search(path: str, queries: vectors.Vectors, recall: float) -> tuple[float, list[set[int]]]:
    table = hry.open(path)
    for _ in range(2):
        start = time.perf_counter()
        found = [table.search("emb", query, recall=recall, columns=["id"]) for query in queries]
    return (time.perf_counter() - start) / len(queries), [set(it["id"].to_pylist()) for it in found]


def report(path: str, queries: vectors.Vectors) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, memory = pool.apply(build, [path])
    exact, true = search(path, queries, 1)
    approximate, found = search(path, queries, 0.95)
    recall = np.mean([len(own & all_) / 10 for own, all_ in zip(found, true, strict=True)])
    times = f"{exact * 1e3:.1f} ms | {approximate * 1e3:.2f} ms ({recall:.3f})"
    print(f"| {len(hry.open(path)):,} | {seconds:.1f} s | {memory} MiB | {times} |", flush=True)
    hry.index(path, "emb", drop=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("target"))
    parser.add_argument("vectors")
    arguments = parser.parse_args()
    rows, queries = vectors.split(vectors.load(arguments.vectors))
    random = np.random.default_rng(0)
    print("| Rows | Build | Its memory | Exact | Recall 0.95 |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        path = f"{scratch}/table/"
        for copy in range(10):
            noise = random.standard_normal(rows.shape, np.float32) * rows.std(axis=0) if copy else 0
            ids = np.arange(len(rows)) + copy * len(rows)
            hry.write(path, {"id": ids, "emb": rows + noise}, mode="append")
            if copy in (0, 9):
                report(path, queries[:QUERIES])


if __name__ == "__main__":
    main()
