"""Files as a table."""

import glob
import os
import pathlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from . import _hry
from ._arrays import to_vectors
from ._engine import Path, StorageOptions, engine
from ._rows import Rows

Columns = Sequence[str] | None


def names(columns: Columns) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or [])


def _absolute(path: str) -> str:
    is_glob = glob.escape(path) != path and not pathlib.Path(path).exists()
    directory = str(pathlib.Path.cwd())
    # A `Path` would drop the slash that marks a directory.
    return os.path.join(glob.escape(directory) if is_glob else directory, path)  # noqa: PTH118


class Table(Rows):
    """The files that a path named when it was opened, in source order. See :func:`open`.

    A table that is pickled, or inherited by a forked process, opens its path again there.
    """

    def __init__(
        self, path: Path, tensors: Columns = None, storage_options: StorageOptions = None
    ) -> None:
        path = os.fspath(path)
        # The working directory may change, here or in a worker.
        self._path = path if "://" in path else _absolute(path)
        self._tensors = names(tensors)
        self._storage_options = dict(storage_options or {})
        self._opened: dict[int, _hry.Table] = {}
        self._schema = pa.schema(self._native)
        self._length: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._path, self._tensors, self._storage_options)

    @property
    def _native(self) -> _hry.Table:
        if os.getpid() not in self._opened:
            opened = engine(self._storage_options).open(self._path, self._tensors)
            self._opened[os.getpid()] = opened
        return self._opened[os.getpid()]

    @property
    def schema(self) -> pa.Schema:
        """The columns. Those of tensors have the type ``arrow.fixed_shape_tensor``."""
        return self._schema

    def __len__(self) -> int:
        if self._length is None:
            self._length = self._native.rows()
        return self._length

    def _stream(self) -> _hry.Stream:
        return self._native.scan([])

    def __datafusion_table_provider__(self, session: object) -> object:
        return self._native.provider(session)

    def numpy(self, column: str, *, masked: bool = False) -> npt.NDArray[Any]:
        """A whole column, with the rows on axis 0.

        A plain tensor in one local file is a read-only view of the mapped file, which stays valid
        for as long as it is referenced. Quantized and narrow types come back as values.

        Nulls are an error, unless ``masked`` asks for a masked array.
        """
        shape, exported = self._native.values(column)
        values = pa.array(exported)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if pa.types.is_nested(values.type):
            raise _hry.Error(f"column `{column}` holds {values.type}, which NumPy has no type for")
        if not masked:
            if values.null_count:
                raise _hry.Error(f"column `{column}` has nulls; use masked=True")
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        mask = values.is_null().to_numpy(zero_copy_only=False)
        present = values.drop_null().to_numpy(zero_copy_only=False)
        data = np.zeros(len(values), present.dtype)
        data[~mask] = present
        return np.ma.masked_array(data, mask).reshape(shape)

    def take(self, rows: npt.ArrayLike, columns: Columns = None) -> pa.Table:
        """The rows at some positions, in that order. Negative ones count from the end."""
        positions, length = np.atleast_1d(rows), len(self)
        are_integers = positions.dtype.kind in "iu" and not np.ma.is_masked(positions)
        if positions.ndim != 1 or (positions.size and not are_integers):
            raise TypeError("rows must be a sequence of integers")
        outside = positions[(positions >= length) | (positions < -length)]
        if outside.size:
            raise IndexError(f"a table of {length} rows has no row {outside[0]}")
        wrapped = (positions.astype(np.int64) % max(length, 1)).astype(np.uint64)
        taken = self._native.take(pa.array(wrapped), names(columns))
        return pa.RecordBatchReader.from_stream(taken).read_all()

    def search(
        self,
        column: str,
        query: npt.ArrayLike,
        k: int = 10,
        *,
        metric: str = "cosine",
        recall: float = 1.0,
        where: str | None = None,
        columns: Columns = None,
    ) -> pa.Table:
        """The ``k`` rows whose ``column`` is nearest to ``query``, with their ``distance``.

        A matrix is one query for each row, and adds the column ``query``, that row's number.
        ``metric`` is ``"cosine"``, ``"l2"`` or ``"dot"``, whose largest products are nearest.
        With an :func:`index`, a ``recall`` below 1 may miss that share of the rows, and is faster.
        ``where`` is an SQL condition.
        """
        vectors = to_vectors(query)
        if k < 0:
            raise _hry.Error(f"k must not be negative, but is {k}")
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[-1])
        wanted = None if columns is None else names(columns)
        found = pa.record_batch(
            self._native.search(column, lists, (k, metric, recall, where), wanted)
        )
        return pa.Table.from_batches([found if vectors.ndim == 2 else found.remove_column(0)])

    def batches(
        self, size: int, columns: Columns = None, *, shuffle: bool = False, seed: int | None = None
    ) -> pa.RecordBatchReader:
        """Every row once, in record batches of ``size`` rows that are read ahead on all cores.

        ``shuffle`` permutes all rows, the same way for the same ``seed``.
        """
        if seed is None:
            seed = secrets.randbits(64)
        batches = self._native.batches(max(size, 0), names(columns), seed if shuffle else None)
        return pa.RecordBatchReader.from_stream(batches)


def open(path: Path, tensors: Columns = None, *, storage_options: StorageOptions = None) -> Table:
    """Opens a file, directory, glob or URL as a table whose columns are its tensors.

    ``tensors`` picks some of them, such as from a checkpoint.
    """
    return Table(path, tensors, storage_options)
