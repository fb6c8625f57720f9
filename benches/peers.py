"""The same work in DuckDB, Lance, pyarrow and NumPy, each tuned as a careful user would."""

from pathlib import Path

import duckdb
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import safe_open

from checks import TensorSummary
from dataset import DIMENSIONS, NEIGHBOURS, QUERY_VECTOR
from hry_command import quote

# Batches that stay in the processor's cache stream faster than one whole table.
BATCH_ROWS = 2048
SCALAR_COLUMNS = ["id", "label", "score"]


def open_duckdb(path: Path, *, read_only: bool = True) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        path,
        read_only=read_only,
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False},
    )
    database.execute("SET enable_progress_bar = false")
    return database


def parquet_to_duckdb(source: Path, destination: Path) -> None:
    with open_duckdb(destination, read_only=False) as database:
        database.execute(
            f"CREATE TABLE t AS SELECT id, label, score, emb::FLOAT[{DIMENSIONS}] AS emb "
            f"FROM read_parquet({quote(source)})"
        )
        database.execute("CREATE INDEX by_id ON t (id)")
        database.execute("CHECKPOINT")


def duckdb_nearest(database: duckdb.DuckDBPyConnection, condition: str | None) -> list[int]:
    where = f"WHERE {condition}" if condition else ""
    # DuckDB casts one string faster than it binds hundreds of literals.
    vector = f"'{QUERY_VECTOR}'::FLOAT[{DIMENSIONS}]"
    rows = database.execute(
        f"SELECT id FROM t {where} ORDER BY array_cosine_distance(emb, {vector}) LIMIT {NEIGHBOURS}"
    ).fetchall()
    return [row[0] for row in rows]


def duckdb_lookup(database: duckdb.DuckDBPyConnection, condition: str) -> pa.Table:
    return database.sql(f"SELECT id, emb FROM t WHERE {condition}").to_arrow_table()


def duckdb_to_parquet(database: duckdb.DuckDBPyConnection, destination: Path) -> None:
    options = "FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"
    database.execute(f"COPY t TO {quote(destination)} ({options})")


def parquet_batches(source: Path) -> pa.RecordBatchReader:
    file = pq.ParquetFile(source, memory_map=True, pre_buffer=False)
    return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches(BATCH_ROWS))


def parquet_to_ipc(source: Path, destination: Path) -> None:
    batches = parquet_batches(source)
    with pa.ipc.new_file(str(destination), batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def parquet_to_lance(
    source: Path, destination: Path | str, storage_options: dict[str, str] | None = None
) -> None:
    lance.write_dataset(parquet_batches(source), destination, storage_options=storage_options)


def parquet_to_indexed_lance(source: Path, destination: Path) -> None:
    """There is no vector index, because that would make the search approximate."""
    parquet_to_lance(source, destination)
    dataset = lance.dataset(destination)
    dataset.create_scalar_index("id", "BTREE")
    dataset.create_scalar_index("label", "BITMAP")


def lance_nearest(dataset: lance.LanceDataset, condition: str | None) -> list[int]:
    nearest = {"column": "emb", "q": QUERY_VECTOR, "k": NEIGHBOURS, "metric": "cosine"}
    table = dataset.to_table(["id", "_distance"], condition, nearest=nearest, prefilter=True)
    return table["id"].to_pylist()


def lance_lookup(dataset: lance.LanceDataset, condition: str, *, use_index: bool) -> pa.Table:
    return dataset.to_table(["id", "emb"], condition, use_scalar_index=use_index)


def lance_to_parquet(dataset: lance.LanceDataset, destination: Path) -> None:
    # Dictionaries, compression and statistics cost time and gain nothing on embeddings.
    with pq.ParquetWriter(
        destination,
        dataset.schema,
        use_dictionary=["label"],
        compression="none",
        write_statistics=SCALAR_COLUMNS,
    ) as writer:
        for batch in dataset.to_batches():
            writer.write_batch(batch)


def numpy_summaries(checkpoint: Path) -> dict[str, TensorSummary]:
    summaries = {}
    with safe_open(checkpoint, framework="numpy") as file:
        for name in file.keys():  # noqa: SIM118 (the handle is not iterable)
            tensor = file.get_tensor(name)
            # `max` propagates NaN, so neither `isnan` nor `abs` needs a temporary array.
            abs_max = float(np.maximum(tensor.max(), -tensor.min()))
            summaries[name] = TensorSummary(bool(np.isnan(abs_max)), float(tensor.mean()), abs_max)
    return summaries
