"""Times appends, counts, deletes and upserts beside Lance, through each engine's Python package.

python benches/edits.py --minio PATH --dir SCRATCH
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import hry
import lance
import pyarrow as pa
import pyarrow.parquet as pq

import dataset
from checks import BenchmarkError
from minio_server import BUCKET, running_minio
from slow_network import delayed
from timing import sync_to_disk, time_query

ROWS = 500_000
CHANGED_ROWS = 100
PARTS = 100
EDITS = 9


def show(work: str, ours: float, theirs: float) -> None:
    print(f"| {work} | {ours * 1e3:,.0f} ms | {theirs * 1e3:,.0f} ms | {theirs / ours:.2f} |")


def check(work: str, found: object, expected: object) -> None:
    if found != expected:
        raise BenchmarkError(f"{work}: {found}, not {expected}")


def on_s3(minio: Path, scratch: Path, rows: pa.Table) -> None:
    ours = f"s3://{BUCKET}/hry/"
    theirs = f"s3://{BUCKET}/lance"
    with running_minio(minio, scratch) as direct:
        for _ in range(PARTS):
            hry.write(ours, rows, mode="append", storage_options=direct)
            lance.write_dataset(rows, theirs, mode="append", storage_options=direct)
        slow = direct | {"aws_endpoint_url": delayed(direct["aws_endpoint_url"])}
        time.sleep(0.5)

        hry_time, count = time_query(lambda: len(hry.open(ours, storage_options=slow)))
        check("hry's count", count, PARTS * len(rows))
        lance_time, count = time_query(
            lambda: lance.dataset(theirs, storage_options=slow).count_rows()
        )
        check("Lance's count", count, PARTS * len(rows))
        show(f"Open and count {PARTS} parts, 30 ms a request", hry_time, lance_time)

        hry_time, _ = time_query(lambda: hry.write(ours, rows, mode="append", storage_options=slow))
        lance_time, _ = time_query(
            lambda: lance.write_dataset(rows, theirs, mode="append", storage_options=slow)
        )
        show(f"Append {len(rows)} rows, 30 ms a request", hry_time, lance_time)


def time_edits(edits: dict[Path, Callable[[list[int]], object]], first_id: int) -> list[float]:
    """The median time of each edit to change rows all over its table, and have that on the disk.

    The engines take turns, since the speed of a disk drifts.
    """
    samples: dict[Path, list[float]] = {directory: [] for directory in edits}
    for start in range(first_id, first_id + EDITS):
        for directory, edit in edits.items():
            os.sync()
            began = time.perf_counter()
            edit(list(range(start, ROWS, ROWS // CHANGED_ROWS)))
            sync_to_disk(directory)
            samples[directory].append(time.perf_counter() - began)
    return [statistics.median(times) for times in samples.values()]


def on_disk(scratch: Path, source: Path, rows: pa.Table) -> None:
    ours = scratch / "hry"
    theirs = scratch / "lance"
    hry.convert(source, ours)
    lance.write_dataset(pq.read_table(source), theirs)

    def with_ids(ids: list[int]) -> pa.Table:
        return rows.set_column(0, "id", pa.array(ids))

    def purge() -> None:
        """Until then, Lance's files still hold the old rows."""
        table = lance.dataset(theirs)
        table.optimize.compact_files(materialize_deletions_threshold=0.0)
        table.cleanup_old_versions(timedelta(0), delete_unverified=True)

    def hry_delete(ids: list[int]) -> None:
        hry.sql(f"DELETE FROM '{ours}/' WHERE id = ANY($ids)", ids=ids)

    def lance_delete(ids: list[int]) -> None:
        lance.dataset(theirs).delete(f"id IN {tuple(ids)}")
        purge()

    def hry_upsert(ids: list[int]) -> None:
        hry.write(scratch / "new.hry", with_ids(ids), overwrite=True)
        hry.sql(f"""
            MERGE INTO '{ours}/' t USING '{scratch}/new.hry' s ON t.id = s.id
            WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *""")

    def lance_upsert(ids: list[int]) -> None:
        merge = lance.dataset(theirs).merge_insert("id")
        merge.when_matched_update_all().when_not_matched_insert_all().execute(with_ids(ids))
        purge()

    size = f"{CHANGED_ROWS} of {ROWS:,} rows, synced"
    show(f"Delete {size}", *time_edits({ours: hry_delete, theirs: lance_delete}, 0))
    show(f"Upsert {size}", *time_edits({ours: hry_upsert, theirs: lance_upsert}, EDITS))
    columns = ["id", "score"]
    expected = lance.dataset(theirs).to_table(columns).sort_by("id").to_pydict()
    found = hry.sql(f"SELECT id, score FROM '{ours}/'").to_arrow().to_pydict()
    check("whether the tables are equal", found == expected, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", type=Path, required=True)
    parser.add_argument("--dir", type=Path, default=Path("target"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as name:
        scratch = Path(name)
        source = scratch / "source.parquet"
        dataset.write_source(source, ROWS)
        rows = pa.table(next(pq.ParquetFile(source).iter_batches(CHANGED_ROWS)))
        print("| Work | hry | Lance | Ratio |\n|---|--:|--:|--:|")
        on_s3(arguments.minio, scratch, rows)
        on_disk(scratch, source, rows)


if __name__ == "__main__":
    main()
