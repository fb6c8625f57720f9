"""The generated table and the query inputs, the same on every run."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from timing import remove

DIMENSIONS = 384
LABELS = 100
NEIGHBOURS = 10
LOOKUP_ROWS = 100

# Rounded, so that SQL text and Python arguments carry the same numbers.
QUERY_VECTOR: list[float] = np.random.default_rng(1).standard_normal(DIMENSIONS).round(6).tolist()


def write_source(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    labels = pa.array([f"c{number}" for number in range(LABELS)])
    values = random.standard_normal(rows * DIMENSIONS, dtype=np.float32)
    table = pa.table(
        {
            "id": np.arange(rows, dtype=np.int64),
            "label": labels.take(random.integers(LABELS, size=rows)),
            "score": random.random(rows),
            "emb": pa.FixedSizeListArray.from_arrays(values, DIMENSIONS),
        }
    )
    pq.write_table(table, path)


def lookup_ids(rows: int) -> list[int]:
    return np.random.default_rng(2).choice(rows, LOOKUP_ROWS, replace=False).tolist()


def embeddings(table: pa.Table) -> NDArray[np.float32]:
    """Return `emb` as a matrix, whichever list or tensor type an engine gave it."""
    column = table["emb"].combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.flatten().to_numpy().reshape(len(table), DIMENSIONS)


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """Write `path` unless it exists. An interrupted write is never taken for a whole one."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        remove(partial)
        write(partial)
        partial.rename(path)
    return path
