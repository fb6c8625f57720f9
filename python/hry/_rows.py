"""What tables and results share: the Arrow stream protocol, and how they are shown."""

import html
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from ._hry import Stream

_SHOWN_ROWS = 10
_SHOWN_VALUES = 4
_SHOWN_CHARACTERS = 80


class Rows(ABC):
    """Rows that pyarrow, DuckDB, Polars and pandas read batch by batch, any number of times."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns."""

    @abstractmethod
    def _stream(self) -> Stream: ...

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._stream().__arrow_c_stream__(requested_schema)

    def to_arrow(self) -> pa.Table:
        """All rows."""
        return pa.RecordBatchReader.from_stream(self).read_all()

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name!r}: {_type_name(field.type)!r}" for field in self.schema)
        return f"hry.{type(self).__name__}({{{columns}}})"

    def _repr_html_(self) -> str:
        rows: list[list[str]] = []
        for batch in pa.RecordBatchReader.from_stream(self):
            head = batch.slice(0, _SHOWN_ROWS + 1 - len(rows))
            rows += ([_text(column[row]) for column in head.columns] for row in range(len(head)))
            if len(rows) > _SHOWN_ROWS:
                rows[-1] = ["…"] * len(self.schema)
                break
        names = [field.name for field in self.schema]
        types = [_type_name(field.type) for field in self.schema]
        lines = [_html_row("th", names), *(_html_row("td", row) for row in [types, *rows])]
        return f"<table>{''.join(lines)}</table>"


def _html_row(tag: str, cells: list[str]) -> str:
    shortened = (
        cell if len(cell) <= _SHOWN_CHARACTERS else cell[:_SHOWN_CHARACTERS] + "…" for cell in cells
    )
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in shortened)}</tr>"


def _type_name(data_type: pa.DataType) -> str:
    if isinstance(data_type, pa.FixedShapeTensorType):
        return f"{data_type.value_type}{data_type.shape}"
    return str(data_type)


def _text(cell: Any) -> str:
    if not cell.is_valid:
        return "null"
    if isinstance(cell, pa.ExtensionScalar):
        return _text(cell.value)
    if isinstance(cell, pa.StructScalar):
        return "{" + ", ".join(f"{name}: {_text(value)}" for name, value in cell.items()) + "}"
    if isinstance(cell, pa.ListScalar):
        shown = [_text(value) for value in cell.values[:_SHOWN_VALUES]]
        return "[" + ", ".join(shown + ["…"] * (len(cell) > _SHOWN_VALUES)) + "]"
    if isinstance(cell, pa.BinaryScalar) and not isinstance(cell, pa.StringScalar):
        return f"{cell.as_buffer().size} bytes"
    return str(cell)
