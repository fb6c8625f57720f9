"""Vector indexes."""

import os
from typing import NamedTuple

from ._engine import Path, StorageOptions, engine


class Indexing(NamedTuple):
    """What :func:`index` did."""

    rows_added: int
    rows: int
    bytes: int


def index(
    path: Path,
    column: str,
    *,
    metric: str | None = None,
    drop: bool = False,
    storage_options: StorageOptions = None,
) -> Indexing:
    """Indexes the vectors of a file or directory, or those that its index lacks, as ``hry index``.

    ``metric`` is ``"cosine"``, the default, ``"dot"`` or ``"l2"``. ``drop`` removes the index.
    """
    return Indexing(*engine(storage_options).index(os.fspath(path), column, metric, drop))
