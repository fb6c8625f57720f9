"""Other shapes, types and functions, each beside NumPy or DuckDB on the same data.

python benches/wide.py --hry target/release/hry --dir SCRATCH
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datafusion
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

VALUES = 48_000_000
REPEATS = 4

Case = tuple[str, str, str, Callable[[], Any]]
rng = np.random.default_rng(0)


class Bench:
    def __init__(self, hry: str, folder: Path) -> None:
        self.hry, self.folder = hry, folder
        off = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        self.duckdb = duckdb.connect(config=dict(off))

    def convert(self, table: pa.Table, *options: str) -> str:
        pq.write_table(table, self.folder / "t.parquet")
        return self.convert_file("t.parquet", "t.hry", *options)

    def convert_file(self, source: str, target: str, *options: str) -> str:
        paths = [str(self.folder / name) for name in (source, target)]
        subprocess.run([self.hry, "convert", *paths, "--overwrite", *options], check=True)
        return f"'{paths[1]}'"

    def query(self, sql: str) -> tuple[float, float]:
        """The median time in milliseconds, and the one number that the query gives."""
        command = [self.hry, "sql", "--timing", "--format", "csv"]
        script = f"{sql};" * REPEATS
        done = subprocess.run(command, input=script, text=True, capture_output=True, check=True)
        times = [float(time) for time in re.findall(r"Elapsed: (\S+) ms", done.stderr)]
        return statistics.median(times[1:]), float(done.stdout.split()[-1])

    def datafusion(self, sql: str) -> Callable[[], Any]:
        context = datafusion.SessionContext().enable_url_table()
        return lambda: context.sql(sql).to_arrow_table()[0][0].as_py()

    def peer(self, sql: str) -> Callable[[], Any]:
        return lambda: self.duckdb.sql(sql).fetchall()[0][0]


def tensors(values: np.ndarray) -> pa.Table:
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    return pa.table({"id": np.arange(len(values)), "v": column})


def nearest(table: str, query: np.ndarray) -> str:
    return f"SELECT id FROM {table} ORDER BY inner_product(v, {query.tolist()}) DESC LIMIT 1"


def vector_cases(bench: Bench, length: int) -> Iterator[Case]:
    x = rng.standard_normal((VALUES // max(length, 12), length), np.float32)
    table, q = bench.convert(tensors(x)), x[0] + 1
    yield f"Nearest, float32[{length}]", nearest(table, q), "NumPy", lambda: (x @ q).argmax()
    sql = f"SELECT max(tensor_norm(v)) FROM {table}"
    yield f"Norm, float32[{length}]", sql, "NumPy", lambda: np.einsum("ij,ij->i", x, x).max() ** 0.5


def function_cases(bench: Bench) -> Iterator[Case]:
    """The functions that no other case times."""
    x = rng.standard_normal((VALUES // 768, 768), np.float32)
    table, q = bench.convert(tensors(x)), x[0] + 1
    cases: list[tuple[str, Callable[[], Any]]] = [
        ("array_distance(v, q)", lambda: np.linalg.norm(x - q, axis=1).max()),
        ("tensor_min(v)", lambda: x.min(axis=1).max()),
        ("tensor_abs_max(v)", lambda: np.abs(x).max(axis=1).max()),
        ("tensor_argmax(v)", lambda: x.argmax(axis=1).max()),
        ("tensor_nnz(v)", lambda: np.count_nonzero(x, axis=1).max()),
        ("tensor_has_nan(v)::int", lambda: np.isnan(x).any(axis=1).max()),
        ("tensor_has_inf(v)::int", lambda: np.isinf(x).any(axis=1).max()),
        ("tensor_shape(v)[1] + tensor_max(v)", lambda: x.shape[1] + x.max(axis=1).max()),
        ("tensor_max(tensor_values(v))", lambda: x.max(axis=1).max()),
        ("tensor_max(tensor_reshape(v, [24, 32]))", lambda: x.reshape(-1, 24, 32).max()),
        ("tensor_max(tensor_add(v, v))", lambda: (x + x).max()),
        ("tensor_max(tensor_sub(v, 1))", lambda: (x - 1).max()),
        ("tensor_max(tensor_mul(v, v))", lambda: (x * x).max()),
    ]
    for call, peer in cases:
        sql = f"SELECT max({call.replace(' q)', f' {q.tolist()})')}) FROM {table}"
        yield f"`{call}`, float32[768]", sql, "NumPy", peer
    sql = f"SELECT max(cosine_distance(v, {q.tolist()})) FROM {{}}"
    peer = bench.datafusion(sql.format(f"'{bench.folder}/t.parquet'"))
    yield "`cosine_distance(v, q)`, float32[768]", sql.format(table), "DataFusion on Parquet", peer


def list_cases(bench: Bench) -> Iterator[Case]:
    x = rng.standard_normal((VALUES // 768, 384))
    x[::10] = 0
    offsets, nulls = np.arange(len(x) + 1) * 384, pa.array(~x.any(axis=1))
    lists = pa.ListArray.from_arrays(offsets, x.ravel())
    column = lists.take(pa.array(np.arange(len(x)), mask=nulls.to_numpy(zero_copy_only=False)))
    table, q = bench.convert(pa.table({"id": np.arange(len(x)), "v": column})), x[1]
    yield "Nearest, list<double> with nulls", nearest(table, q), "NumPy", lambda: (x @ q).argmax()


def image_cases(bench: Bench) -> Iterator[Case]:
    x = rng.integers(256, size=(VALUES // 3072, 3, 32, 32), dtype=np.uint8)
    table = bench.convert(tensors(x))
    cases: list[tuple[str, Callable[[], Any]]] = [
        ("tensor_mean(v)", lambda: x.mean(axis=(1, 2, 3)).max()),
        ("tensor_std(v)", lambda: x.std(axis=(1, 2, 3)).max()),
        ("tensor_max(tensor_sum(v, 0))", lambda: x.sum(axis=1).max()),
        ("tensor_sum(tensor_slice(v, '0, 8:24'))", lambda: x[:, 0, 8:24].sum(axis=(1, 2)).max()),
        ("tensor_max(tensor_transpose(v))", lambda: x.transpose(0, 3, 2, 1).copy().max()),
        ("tensor_max(tensor_cast(v, 'float32'))", lambda: x.astype(np.float32).max()),
        ("tensor_max(tensor_div(v, 255))", lambda: (x / 255).max()),
    ]
    for call, peer in cases:
        yield f"`{call}`, uint8[3, 32, 32]", f"SELECT max({call}) FROM {table}", "NumPy", peer
    sql = f"SELECT tensor_max(tensor_avg(v)) FROM {table}"
    yield "`tensor_avg(v)`, uint8[3, 32, 32]", sql, "NumPy", lambda: x.mean(axis=0).max()


def scalar_cases(bench: Bench) -> Iterator[Case]:
    rows, parquet = 5_000_000, f"'{bench.folder}/t.parquet'"
    labels = pa.array([f"c{n}" for n in range(100)]).take(rng.integers(100, size=rows))
    columns = {"part": np.arange(rows) % 10_000, "label": labels, "x": rng.random(rows)}
    table = bench.convert(pa.table(columns))
    for name, sql in [
        ("Sum of a column", "SELECT sum(x) FROM {}"),
        ("Group by a string", "SELECT max(s) FROM (SELECT sum(x) s FROM {} GROUP BY label)"),
    ]:
        yield name, sql.format(table), "DuckDB on Parquet", bench.peer(sql.format(parquet))
        peer = bench.datafusion(sql.format(parquet))
        yield name, sql.format(table), "DataFusion on Parquet", peer
    pq.write_table(pa.table(columns).slice(0, 100_000), bench.folder / "t.parquet")
    many = bench.convert_file("t.parquet", "hry", "--partition-by", "part")
    bench.convert_file("t.parquet", "parquet", "--partition-by", "part", "--to", "parquet")
    peer = bench.peer(f"SELECT sum(x) FROM '{bench.folder}/parquet/*/*.parquet'")
    yield "Sum over 10,000 files", f"SELECT sum(x) FROM {many}", "DuckDB on Parquet", peer
    table = bench.convert(pa.table({f"c{n}": rng.random(20_000) for n in range(1000)}))
    peer = bench.peer(f"SELECT sum(c7) FROM {parquet}")
    yield "One of 1,000 columns", f"SELECT sum(c7) FROM {table}", "DuckDB on Parquet", peer


def checkpoint_cases(bench: Bench) -> Iterator[Case]:
    path = bench.folder / "m.safetensors"
    save_file({f"t{n}": rng.random(16, np.float32) for n in range(100_000)}, path)
    converted = bench.convert_file(path.name, "m.hry")
    sql = f"SELECT max(tensor_max(tensor)) FROM hurray_tensors({converted})"
    yield "100,000 tensors", sql, "NumPy", lambda: max(t.max() for t in load_file(path).values())


def cold_scan(bench: Bench) -> None:
    """A whole process on a file that is not cached, beside only reading that file."""
    x = rng.standard_normal((VALUES // 384, 384), np.float32)
    command = [bench.hry, "sql", nearest(bench.convert(tensors(x)), x[0])]
    path = bench.folder / "t.hry"

    def cold(work: Callable[[], object]) -> float:
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timeit.timeit(work, number=1) * 1e3

    search = partial(subprocess.check_output, command)
    ours, theirs = (
        statistics.median(cold(work) for _ in range(5)) for work in (search, path.read_bytes)
    )
    show("Nearest, float32[384], cold cache", ours, "Reading the file", theirs)


def show(name: str, ours: float, peer: str, theirs: float) -> None:
    ratio = f"{theirs / ours:.1f}\N{MULTIPLICATION SIGN}"
    print(f"| {name} | {ours:.1f} ms | {peer} {theirs:.1f} ms | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hry", required=True)
    parser.add_argument("--dir", type=Path, default=Path("target/wide"))
    arguments = parser.parse_args()
    folder = arguments.dir / "data"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    bench = Bench(arguments.hry, folder)
    groups = [vector_cases(bench, length) for length in (3, 100, 768, 1537)]
    groups += [function_cases(bench), list_cases(bench), image_cases(bench)]
    groups += [scalar_cases(bench), checkpoint_cases(bench)]
    print("| Work | hry | Peer | Ratio |\n|---|--:|---|--:|")
    cold_scan(bench)
    for name, sql, peer_name, peer in (case for group in groups for case in group):
        (ours, answer), times = bench.query(sql), []
        for _ in range(REPEATS - 1):
            start = time.perf_counter()
            np.testing.assert_allclose(answer, peer(), rtol=1e-5, err_msg=name)
            times.append((time.perf_counter() - start) * 1e3)
        show(name, ours, peer_name, statistics.median(times))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
