"""Converting files, and writing data."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import pyarrow as pa
from typing_extensions import Unpack

from ._arrays import narrow_type, to_column
from ._engine import Path, StorageOptions, engine
from ._hry import ConflictError, Error
from ._table import names

_RETRIES = 29


class WriteOptions(TypedDict, total=False):
    """The options of ``hry convert``."""

    mode: Literal["create", "overwrite", "append"]
    """What to do about data at the destination. ``"append"`` adds to a directory's rows."""
    overwrite: bool
    """Replace the data that is at the destination."""
    shape: Mapping[str, Sequence[int]]
    """Columns to make into tensors, such as ``{"image": (3, 32, 32)}``."""
    cast: Mapping[str, str]
    """Types to store columns as, such as ``{"emb": "bfloat16"}``."""
    quantize: Mapping[str, str]
    """Schemes to store columns with, such as ``{"emb": "int8"}``."""
    partition_by: Sequence[str]
    """Columns whose values become Hive directories."""
    to: str
    """The format of a directory's parts, such as ``"parquet"``."""
    max_file_size: int | str
    """The size at which a new part starts, such as ``"256MiB"``."""
    temp_dir: Path
    """Where to keep what does not fit in memory."""


@dataclass(frozen=True)
class Report:
    """What a write did."""

    rows: int
    """Rows of a table, or tensors of a checkpoint."""
    files: int
    bytes: int
    max_errors: dict[str, float]
    """The largest error in each column or tensor that was cast or quantized."""


@dataclass(frozen=True)
class Compaction:
    """What a compaction did."""

    rows: int
    """Rows that were written again."""
    files_removed: int
    files: int
    bytes: int


class _Destination:
    def __init__(self, path: Path, options: WriteOptions) -> None:
        rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        for unknown in rest.keys() - WriteOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown!r}")
        mode = rest.pop("mode", "create")
        if mode not in ("create", "overwrite", "append"):
            raise Error(f'mode is "create", "overwrite" or "append", not {mode!r}')
        if mode != "create":
            rest[mode] = True
        self.path = os.fspath(path)
        self.format = rest.pop("to", None)
        self.partition_by = names(rest.pop("partition_by", None))
        shapes = rest.get("shape", {})
        rest["shape"] = {column: ",".join(map(str, shape)) for column, shape in shapes.items()}
        self.settings: list[tuple[str, str]] = []
        for name, value in rest.items():
            if isinstance(value, Mapping):
                self.settings += [(name, f"{column}={text}") for column, text in value.items()]
            else:
                self.settings.append((name, str(value)))


def _named_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return to_column(values)
    except (ValueError, TypeError, OverflowError, NotImplementedError) as cause:
        raise Error(f"column `{name}`: {cause}") from cause


def convert(
    source: Path,
    destination: Path,
    *,
    raw: bool = False,
    storage_options: StorageOptions = None,
    **options: Unpack[WriteOptions],
) -> Report:
    """Converts between Hurray, Parquet, Arrow, safetensors and NumPy files, as ``hry convert``.

    A destination with a known extension is one file, and any other a directory of parts. It
    appears whole or not at all. ``raw`` copies tensors as they are stored, not as values.
    """
    target = _Destination(destination, options)
    return Report(**engine(storage_options).convert(os.fspath(source), target, raw))


def write(
    destination: Path,
    data: Any,
    *,
    storage_options: StorageOptions = None,
    **options: Unpack[WriteOptions],
) -> Report:
    """Writes any Arrow stream, or a mapping of column names to arrays, as :func:`convert` would.

    Axis 0 of a NumPy array or PyTorch tensor runs over the rows. Masked values become nulls, and
    types such as ``bfloat16`` are stored as they are.
    """
    stored_as = {}
    if isinstance(data, Mapping):
        stored_as = {name: kind for name, values in data.items() if (kind := narrow_type(values))}
        data = pa.table({name: _named_column(name, values) for name, values in data.items()})
    elif not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(f"expected a mapping of columns or an Arrow stream, not {type(data)}")
    target = _Destination(destination, options)

    def attempt() -> Report:
        # pyarrow accepts more producers' streams than arrow-rs does, such as Polars' null columns.
        batches = pa.RecordBatchReader.from_stream(data)
        return Report(**engine(storage_options).write(batches, target, stored_as))

    # Anything but a table may give its rows only once.
    for _ in range(_RETRIES if isinstance(data, pa.Table) else 0):
        with suppress(ConflictError):
            return attempt()
    return attempt()


def compact(
    directory: Path,
    *,
    max_file_size: int | str | None = None,
    sort_by: str | Sequence[str] | None = None,
    temp_dir: Path | None = None,
    storage_options: StorageOptions = None,
) -> Compaction:
    """Merges a directory's small parts and removes what killed writes left, as ``hry compact``."""
    options: Any = {"max_file_size": max_file_size, "temp_dir": temp_dir}
    target = _Destination(directory, options)
    return Compaction(*engine(storage_options).compact(target, names(sort_by)))
