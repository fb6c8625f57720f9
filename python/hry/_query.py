"""SQL, and the catalog."""

import os
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from ._arrays import to_parameter
from ._engine import Path, StorageOptions, engine
from ._hry import Stream
from ._rows import Rows


class Result(Rows):
    """The rows of a query. One of several batches runs again for each reading after the first."""

    def __init__(self, schema: pa.Schema, run: Callable[[], Stream]) -> None:
        self._schema = schema
        self._run = run

    @property
    def schema(self) -> pa.Schema:
        """The columns."""
        return self._schema

    def _stream(self) -> Stream:
        return self._run()


def sql(query: str, /, *, storage_options: StorageOptions = None, **parameters: Any) -> Result:
    """Runs a query, in which each ``$name`` is bound to the argument of that name.

    It returns once the first rows are there. What ``CREATE`` and ``SET`` declare lasts for later
    calls with the same storage settings.
    """
    values: dict[str, object] = {name: to_parameter(value) for name, value in parameters.items()}
    planned = engine(storage_options).sql(query, values)
    return Result(pa.schema(planned), planned.scan)


def tensors(path: Path, *, data: bool = False, storage_options: StorageOptions = None) -> Result:
    """The catalog: a row for each tensor of the files, read from their footers.

    ``data`` adds the column ``tensor``, which holds the stored tensors themselves.
    """
    catalog = engine(storage_options).catalog(os.fspath(path))
    schema = pa.schema(field for field in pa.schema(catalog) if data or field.name != "tensor")
    return Result(schema, lambda: catalog.scan(schema.names))
