"""Tables that share their column names, but not their values, types or column order."""

import datetime as dt
import itertools
import math
from dataclasses import dataclass
from decimal import Decimal
from random import Random
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    key_type: pa.DataType
    unit: str
    zone: str


# A zone map covers 8,192 rows, so `big` has five.
BIG = Table("big", 40_000, pa.int32(), "us", "America/New_York")
MID = Table("mid", 300, pa.int64(), "ns", "Asia/Tokyo")
SMALL = Table("small", 40, pa.int16(), "ms", "Europe/Berlin")
TINY = Table("tiny", 7, pa.int64(), "us", "UTC")
TABLES = [BIG, MID, SMALL, TINY]

LABELS = ["", "a", "ab", "b", "cat", "Cat", "dog", "dog%", "x_y", "zebra", "été"]
NUMERALS = ["0", "1", "2", "9", "10", "007", "-3", "-20", "100", "3000000000", "n/a", ""]
LONG_PREFIX = "a prefix that is longer than any bound that statistics keep of a string, "
SPECIAL_FLOATS = [math.nan, -math.nan, 0.0, -0.0, math.inf, -math.inf]

# Clocks changed in New York on the first and last of these days, and in Berlin on the others.
CLOCK_CHANGES = [dt.datetime(2024, *day) for day in [(3, 10), (3, 31), (10, 27), (11, 3)]]

# Norms are 0, 3 or 6, so distances that are equal in theory are equal as floats.
VECTORS = [
    [scale * value for value in vector]
    for base in [(1, 2, 2), (-1, 2, 2), (1, -2, 2), (0, 0, 3)]
    for vector in sorted(set(itertools.permutations(base)))
    for scale in (1, 2)
] + [[0, 0, 0]]


def schema(table: Table) -> dict[str, pa.DataType]:
    deep = pa.struct({"x": pa.float64(), "y": pa.int64()})
    return {
        "id": pa.int64(),
        "ref": pa.int64(),
        "k": table.key_type,
        "userId": pa.int32(),
        "run": pa.int32(),
        "i8": pa.int8(),
        "i32": pa.int32(),
        "i64": pa.int64(),
        "u8": pa.uint8(),
        "u64": pa.uint64(),
        "f32": pa.float32(),
        "f64": pa.float64(),
        "score": pa.float64(),
        "price": pa.decimal128(9, 2),
        "amount": pa.decimal128(24, 4),
        "label": pa.string(),
        "body": pa.string(),
        "numeral": pa.string(),
        "flag": pa.bool_(),
        "born": pa.date32(),
        "ts": pa.timestamp(table.unit),
        "tz": pa.timestamp(table.unit, table.zone),
        "st": pa.struct({"a": pa.int32(), "s": pa.string(), "deep": deep}),
        "tags": pa.list_(pa.int32()),
        "ragged": pa.list_(pa.float64()),
        "emb": pa.list_(pa.float32(), 3),
        "part": pa.int64(),
    }


def generate(table: Table, seed: int) -> pa.Table:
    random = Random(f"{seed}/{table.name}")
    fields = list(schema(table).items())
    random.shuffle(fields)
    ids = list(range(table.rows))
    if table != BIG:
        random.shuffle(ids)
    rows = [
        {"id": key, **scattered(random), **clustered(random, position / table.rows)}
        for position, key in enumerate(ids)
    ]
    return pa.Table.from_pylist(rows, pa.schema(fields))


def nullable(random: Random, value: Any, share: float = 0.1) -> Any:
    return None if random.random() < share else value


def integer(random: Random, low: int, high: int) -> int | None:
    """Usually small, so that only some rows overflow."""
    if random.random() < 0.1:
        return random.choice([low, low + 1, high // 2 + 1, high - 1, high])
    return nullable(random, random.randint(max(low, -20), 20))


def quarter(random: Random) -> float | None:
    """Sums of quarters are exact in any order."""
    if random.random() < 0.2:
        return random.choice(SPECIAL_FLOATS)
    return nullable(random, random.randint(-20, 20) / 4)


def scattered(random: Random) -> dict[str, Any]:
    """Values that do not depend on the row's position."""
    deep = {"x": quarter(random), "y": nullable(random, random.randint(1, 9))}
    struct = {
        "a": nullable(random, random.randint(1, 9)),
        "s": nullable(random, random.choice(LABELS)),
        "deep": nullable(random, deep, 0.2),
    }
    tags = [nullable(random, random.randint(0, 5)) for _ in range(random.randint(0, 3))]
    ragged = [random.randint(-2, 2) for _ in range(random.randint(1, 3))]
    return {
        "ref": nullable(random, random.randrange(random.choice(TABLES).rows)),
        "k": nullable(random, random.randint(-2, 9)),
        "userId": random.randint(0, 49),
        "i8": integer(random, -(2**7), 2**7 - 1),
        "i32": integer(random, -(2**31), 2**31 - 1),
        "i64": integer(random, -(2**63), 2**63 - 1),
        "u8": integer(random, 0, 2**8 - 1),
        "u64": integer(random, 0, 2**64 - 1),
        "f32": quarter(random),
        "f64": quarter(random),
        "price": nullable(random, Decimal(random.randint(-100, 100)) / 20),
        "label": nullable(random, random.choice(LABELS)),
        "numeral": nullable(random, random.choice(NUMERALS)),
        "flag": nullable(random, random.random() < 0.5),
        "st": nullable(random, struct, 0.2),
        "tags": nullable(random, tags),
        "ragged": nullable(random, ragged),
        "emb": nullable(random, random.choice(VECTORS), 0.05),
    }


def clustered(random: Random, progress: float) -> dict[str, Any]:
    """Values that grow as `progress` goes from 0 to 1, so that statistics can prune."""
    # The fourth zone of `big` holds only NULL in `run`, and the second has the only odd scores.
    run = None if 0.6 < progress < 0.83 else int(progress * 400) - 100
    score = 1 + progress * 100 + random.random()
    if 0.25 < progress < 0.35 and random.random() < 0.2:
        score = random.choice(SPECIAL_FLOATS)
    return {
        "run": run,
        "score": nullable(random, score),
        "amount": nullable(random, Decimal(int(progress * 2000) - 500) / 16),
        "body": nullable(random, f"{LONG_PREFIX}{int(progress * 100):02}"),
        "born": nullable(random, moment(progress).date()),
        "ts": nullable(random, moment(progress)),
        "tz": nullable(random, moment(progress).replace(tzinfo=dt.timezone.utc)),
        "part": [0, 1, 2, 10, None][int(progress * 5)],
    }


def moment(progress: float) -> dt.datetime:
    """A half hour within a day of a change of clocks."""
    change, half_hours = divmod(int(progress * len(CLOCK_CHANGES) * 96), 96)
    return CLOCK_CHANGES[change] + dt.timedelta(minutes=30 * half_hours, days=-1)
