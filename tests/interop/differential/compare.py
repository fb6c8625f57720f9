"""Whether two results hold the same values, whatever their types."""

import datetime as dt
import math
from collections import Counter
from decimal import Decimal
from typing import Any

import pyarrow as pa

from .queries import Query

TOLERANCE = 1e-11
SHOWN_ROWS = 3

Row = tuple[Any, ...]


def plain(value: Any) -> Any:
    """A hashable value that equals another exactly if they mean the same."""
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, dt.datetime) and value.tzinfo:
        return value.astimezone(dt.timezone.utc).isoformat()
    if isinstance(value, dt.date):
        return value.isoformat()
    if isinstance(value, dict):
        return tuple((name, plain(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(plain, value))
    return value


def rows_of(table: pa.Table) -> list[Row]:
    columns = [map(plain, column.to_pylist()) for column in table.columns]
    return list(zip(*columns, strict=True))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal)


def same_value(left: Any, right: Any, approximate: bool) -> bool:
    if isinstance(left, Decimal) and isinstance(right, float):
        # The average of decimals is a decimal, cut after four more places than they have.
        last_place = Decimal(1).scaleb(int(left.as_tuple().exponent))
        return math.isclose(left, right, rel_tol=TOLERANCE, abs_tol=last_place * approximate)
    has_float = isinstance(left, float) or isinstance(right, float)
    if has_float and is_number(left) and is_number(right):
        # A decimal such as 0.05 equals the float that is nearest to it.
        return math.isclose(left, right, rel_tol=TOLERANCE if approximate else 0)
    return bool(left == right)


def same_row(left: Row, right: Row, approximate: bool) -> bool:
    pairs = zip(left, right, strict=True)
    return left == right or all(same_value(a, b, approximate) for a, b in pairs)


def sort_key(row: Row) -> list[tuple[int, Any]]:
    """Keys come before approximate values in a row, so rounding cannot change this order."""
    return [(0, value) if is_number(value) else (1, str(value)) for value in row]


def difference(query: Query, actual: pa.Table, expected: pa.Table) -> str | None:
    """A few lines that show how the results differ, if they do."""
    if actual.num_columns != expected.num_columns:
        return f"hry has {actual.num_columns} columns, DuckDB {expected.num_columns}"
    ours = rows_of(actual)
    theirs = rows_of(expected)
    if len(ours) != len(theirs):
        lines = [f"hry has {len(ours)} rows, DuckDB {len(theirs)}"]
        lines += [f"only hry:    {row}" for row in surplus(ours, theirs)]
        lines += [f"only DuckDB: {row}" for row in surplus(theirs, ours)]
        return "\n".join(lines)
    if not query.ordered:
        ours.sort(key=sort_key)
        theirs.sort(key=sort_key)
    pairs = enumerate(zip(ours, theirs, strict=True))
    wrong = [index for index, (a, b) in pairs if not same_row(a, b, query.approximate)]
    if not wrong:
        return None
    lines = [f"{len(wrong)} of {len(ours)} rows differ"]
    for index in wrong[:SHOWN_ROWS]:
        lines += [f"row {index}, hry:    {ours[index]}", f"row {index}, DuckDB: {theirs[index]}"]
    return "\n".join(lines)


def surplus(rows: list[Row], others: list[Row]) -> list[Row]:
    return list(Counter(rows) - Counter(others))[:SHOWN_ROWS]
