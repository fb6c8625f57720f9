"""The scalar values that a query can read from a table, and literals that fall among them."""

import datetime as dt
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from .tables import LABELS, LONG_PREFIX, NUMERALS, TABLES, moment


class Kind(Enum):
    INTEGER = auto()
    # Integers that come near the limits of their type.
    EXTREME = auto()
    FLOAT = auto()
    DECIMAL = auto()
    TEXT = auto()
    BOOLEAN = auto()
    DATE = auto()
    NAIVE = auto()
    ZONED = auto()


INTEGERS = (Kind.INTEGER, Kind.EXTREME)
TIMES = (Kind.DATE, Kind.NAIVE, Kind.ZONED)


@dataclass(frozen=True)
class Value:
    sql: str
    kind: Kind
    # The entry of `COLUMNS` whose literals suit this value.
    origin: str


COLUMNS = {
    "id": Kind.INTEGER,
    "ref": Kind.INTEGER,
    "k": Kind.INTEGER,
    "userId": Kind.INTEGER,
    "run": Kind.INTEGER,
    "part": Kind.INTEGER,
    "st['a']": Kind.INTEGER,
    "st['deep']['y']": Kind.INTEGER,
    "tags[1]": Kind.INTEGER,
    "i8": Kind.EXTREME,
    "i32": Kind.EXTREME,
    "i64": Kind.EXTREME,
    "u8": Kind.EXTREME,
    "u64": Kind.EXTREME,
    "f32": Kind.FLOAT,
    "f64": Kind.FLOAT,
    "score": Kind.FLOAT,
    "st['deep']['x']": Kind.FLOAT,
    "price": Kind.DECIMAL,
    "amount": Kind.DECIMAL,
    "label": Kind.TEXT,
    "body": Kind.TEXT,
    "numeral": Kind.TEXT,
    "st['s']": Kind.TEXT,
    "flag": Kind.BOOLEAN,
    "born": Kind.DATE,
    "ts": Kind.NAIVE,
    "tz": Kind.ZONED,
}
NESTED = ["st", "tags", "ragged", "emb"]

RANGES = {"userId": (0, 49), "run": (-100, 300), "score": (0, 101), "amount": (-32, 94)}
LIMITS = [127, 128, -128, 255, 256, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63) + 1]


def literal(random: Random, value: Value) -> str:
    low, high = RANGES.get(value.origin, (-3, 9))
    match value.kind:
        case Kind.INTEGER if value.origin in ("id", "ref"):
            edge = 8192 * random.randint(1, 4) - random.randint(0, 1)
            return str(random.choice([edge, *(random.randrange(each.rows) for each in TABLES)]))
        case Kind.EXTREME if random.random() < 0.3:
            return str(random.choice(LIMITS))
        case Kind.INTEGER | Kind.EXTREME:
            return str(random.randint(low, high))
        case Kind.FLOAT if random.random() < 0.3:
            special = random.choice(["NaN", "Infinity", "-Infinity", "0.0", "-0.0"])
            return f"'{special}'::DOUBLE"
        case Kind.FLOAT | Kind.DECIMAL:
            number = random.randint(low * 4, high * 4) / 4
            forms = [f"{number}{{double}}", str(int(number)), f"'{number}'::DECIMAL(9, 2)"]
            return random.choice(forms)
        case Kind.TEXT if value.origin == "body":
            return f"'{LONG_PREFIX}{random.randrange(100):02}'"
        case Kind.TEXT:
            return f"'{random.choice(NUMERALS if value.origin == 'numeral' else LABELS)}'"
        case Kind.BOOLEAN:
            return random.choice(["true", "false"])
        case _:
            return time_literal(random, value.kind)


def time_literal(random: Random, kind: Kind) -> str:
    time = moment(random.random())
    if kind == Kind.DATE:
        return f"DATE '{time.date()}'"
    if kind == Kind.NAIVE:
        return f"TIMESTAMP '{time}'"
    if random.random() < 0.2:
        # Without an offset, it is in the session's zone.
        return f"TIMESTAMPTZ '{time}'"
    offset = dt.timezone(dt.timedelta(hours=random.choice([0, 9, -5, 5.5])))
    return f"TIMESTAMPTZ '{time.replace(tzinfo=dt.timezone.utc).astimezone(offset)}'"
