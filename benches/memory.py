"""Peak memory and time of conversions whose inputs are large or awkward.

    python benches/memory.py --hry target/release/hry --dir SCRATCH

Each input goes from Parquet to Hurray and back, and all three must give the same totals.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MIB = 1 << 20
LIMIT = 512 * MIB


@dataclass
class Case:
    name: str
    row_group: Callable[[], pa.Table]
    row_groups: int
    total: str = "sum(tensor_nnz(v))"
    options: tuple[str, ...] = ()


def vectors(rows: int, length: int, dtype: str, keys: int = 100) -> pa.Table:
    rng = np.random.default_rng(0)
    values = np.frombuffer(rng.bytes(rows * length), np.uint8).astype(dtype)
    if values.dtype.kind == "f":
        values *= rng.random(values.size, np.float32)
    column = pa.FixedSizeListArray.from_arrays(pa.array(values), length)
    return pa.table({"key": rng.integers(keys, size=rows), "v": column})


def blobs(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    return pa.table({"v": [rng.bytes(MIB // 2).hex() for _ in range(rows)]})


CASES = [
    Case("1 GB of float32[384], one row group", lambda: vectors(651_000, 384, "float32"), 1),
    Case("10 GB of float32[384]", lambda: vectors(65_100, 384, "float32"), 100),
    Case("1 MiB rows of uint8, past 2^31 elements", lambda: vectors(64, MIB, "uint8"), 34),
    Case("1 MiB strings, past 2 GiB", lambda: blobs(64), 34, "sum(octet_length(v))"),
    Case(
        "1 GB in 5,000 partitions",
        lambda: vectors(65_100, 384, "float32", keys=5000),
        10,
        options=("--partition-by", "key"),
    ),
]


def generate(case: Case, path: Path) -> None:
    table = case.row_group()
    # pyarrow ends a page only between batches, and by default puts 1,024 strings in one.
    batch_size = 16 if pa.types.is_string(table["v"].type) else 1024
    with pq.ParquetWriter(path, table.schema, write_batch_size=batch_size) as writer:
        for _ in range(case.row_groups):
            writer.write_table(table)


def measure(command: list[str]) -> tuple[float, int]:
    """Seconds, and the peak of resident memory in bytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def run(case: Case, hry: str, folder: Path) -> bool:
    names = ["in.parquet", *(["tensors", "back"] if case.options else ["t.hry", "back.parquet"])]
    paths = [str(folder / name) for name in names]
    # A child starts with its parent's peak, so the data is made in a process of its own.
    if (child := os.fork()) == 0:
        generate(case, Path(paths[0]))
        os._exit(0)
    os.waitpid(child, 0)
    steps = [measure([hry, "convert", *paths[step : step + 2], *case.options]) for step in (0, 1)]
    queries = [f"SELECT count(*) n, {case.total} total FROM '{path}'" for path in paths]
    totals = {subprocess.check_output([hry, "sql", query]) for query in queries}
    cells = " | ".join(f"{seconds:.1f} s, {peak / MIB:.0f} MiB" for seconds, peak in steps)
    print(f"| {case.name} | {cells} |", flush=True)
    return len(totals) == 1 and all(peak < LIMIT for _, peak in steps)


def raw_trip(hry: str, folder: Path) -> bool:
    """One tensor past 2 GiB as one Parquet row, which is held whole."""
    paths = [str(folder / name) for name in ["in.npy", "raw.parquet", "back.hry", "back.npy"]]
    np.save(paths[0], np.resize(np.arange(251, dtype=np.uint8), 2100 * MIB))
    for step in range(3):
        measure([hry, "convert", *paths[step : step + 2], *(["--raw"] if step == 0 else [])])
    same = np.array_equal(*(np.load(paths[end], mmap_mode="r") for end in (0, 3)))
    print(f"\nA tensor of 2,100 MiB came back from a raw export {'equal' if same else 'CHANGED'}.")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hry", required=True)
    parser.add_argument("--dir", type=Path, default=Path("target/memory"), help="needs 32 GB")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    arguments = parser.parse_args()
    print("| Input | Parquet to Hurray | Hurray to Parquet |\n|---|--:|--:|")
    passed = True
    for case in (case for case in CASES if arguments.only in case.name):
        folder = arguments.dir / "case"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        passed &= run(case, arguments.hry, folder)
        shutil.rmtree(folder)
    if arguments.only in "raw export":
        arguments.dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
            passed &= raw_trip(arguments.hry, Path(scratch))
    sys.exit(0 if passed else "totals differ, or a conversion passed 512 MiB")


if __name__ == "__main__":
    main()
