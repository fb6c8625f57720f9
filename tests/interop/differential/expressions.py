"""Random scalar expressions, conditions and aggregates over the columns that are in scope."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TypeVar

from .columns import COLUMNS, INTEGERS, TIMES, Kind, Value, literal, time_literal
from .tables import VECTORS

T = TypeVar("T")

COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]
PATTERNS = ["a%", "%a%", "_at", "c_t", "%", "", "dog%", "%1", "a prefix%5", "C%", "%é"]


@dataclass
class Draft:
    """The source of one query's choices, and what those choices mean for its verdict."""

    random: Random
    may_overflow: bool = False
    # Some result is a sum or an average whose last digits depend on the order of rows.
    approximate: bool = False
    # The result has a total order.
    ordered: bool = False
    ctes: list[str] = field(default_factory=list)
    names: int = 0

    def pick(self, options: Sequence[T]) -> T:
        return self.random.choice(options)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def repeat(self, low: int, high: int) -> range:
        return range(self.random.randint(low, high))

    def new_name(self) -> str:
        self.names += 1
        return f"t{self.names}"


class Expressions:
    """Expressions over relations that each have all the columns of a table."""

    def __init__(self, draft: Draft, aliases: Sequence[str]) -> None:
        self.draft = draft
        self.aliases = aliases

    def named(self, *names: str) -> str:
        return f"{self.draft.pick(self.aliases)}.{self.draft.pick(names)}"

    def column(self, *kinds: Kind) -> Value:
        names = [name for name, kind in COLUMNS.items() if not kinds or kind in kinds]
        name = self.draft.pick(names)
        return Value(self.named(name), COLUMNS[name], name)

    def literal(self, value: Value) -> str:
        return literal(self.draft.random, value)

    def constant(self, value: Value) -> str:
        """A literal that takes part in the type of a result."""
        text = self.literal(value)
        if value.kind in INTEGERS:
            return f"({text}){{bigint}}"
        return text

    def value(self, *kinds: Kind) -> Value:
        """A column, or something of the same kind that is computed from it."""
        column = self.column(*kinds)
        if self.draft.chance(0.65):
            return column
        if self.draft.chance(0.3):
            return replace(column, sql=self.choice(column))
        return replace(column, sql=self.computed(column))

    def choice(self, column: Value) -> str:
        other = self.named(column.origin)
        constant = self.constant(column)
        forms = [
            f"coalesce({column.sql}, {constant})",
            f"nullif({column.sql}, {constant})",
            f"greatest({column.sql}, {constant})",
            f"least({other}, {column.sql}, {constant})",
            f"CASE WHEN {self.test(self.column())} THEN {column.sql} END",
            f"CASE WHEN {self.test(column)} THEN {constant} ELSE {other} END",
        ]
        return self.draft.pick(forms)

    def computed(self, column: Value) -> str:
        x = column.sql
        match column.kind:
            case Kind.INTEGER:
                return self.arithmetic(column) if self.draft.chance(0.5) else self.guarded()
            case Kind.EXTREME:
                return self.overflowing(column)
            case Kind.FLOAT:
                y = self.named("f32", "f64")
                forms = [f"(-{x})", f"abs({x})", f"floor({x})", f"({x} * 0)", f"({x} / 2)"]
                forms += [f"({x} + {y})", f"({x} - {y})", f"({x} * {y})", f"({x} / 0.0{{double}})"]
            case Kind.DECIMAL:
                y = self.named("price")
                forms = [f"(-{x})", f"abs({x})", f"round({x}, 1)", f"({x} + {y})", f"({x} * {y})"]
                forms += [f"({x} * {self.named('k')})", f"CAST({x} AS DECIMAL(12, 1))"]
            case Kind.TEXT:
                y = self.named("label")
                forms = [f"upper({x})", f"lower({x})", f"substr({x}, 2, 2)", f"right({x}, 2)"]
                forms += [f"({x} || {y})", f"concat({x}, {y})", f"replace({x}, 'a', '')"]
            case Kind.BOOLEAN:
                return f"({self.test(self.column())})"
            case Kind.DATE:
                forms = [f"CAST({self.named('ts')} AS DATE)", f"({x} + 1)"]
            case _:
                forms = [f"({x} + INTERVAL '90 minutes')", f"({x} - INTERVAL '1 day')"]
                forms += [f"date_trunc('month', {x})", f"date_trunc('day', {x})"]
        return self.draft.pick(forms)

    def arithmetic(self, column: Value) -> str:
        """A small integer, which cannot overflow."""
        x = column.sql
        number = f"({self.draft.pick([-3, 2, 7, 100])}){{bigint}}"
        forms = [
            f"({x} + {number})",
            f"({number} - {x})",
            f"({x} * {number})",
            f"({x} % {number})",
            f"({x} {{div}} {number})",
            f"({x} - {self.column(Kind.INTEGER).sql})",
            f"abs({x})",
            f"length({self.column(Kind.TEXT).sql})",
            f"array_length({self.named('tags', 'ragged')})",
            f"extract({self.draft.pick(['hour', 'day', 'dow'])} FROM {self.named('ts', 'tz')})",
        ]
        return self.draft.pick(forms)

    def overflowing(self, column: Value) -> str:
        self.draft.may_overflow = True
        x = f"{column.sql}{{wide}}"
        y = self.draft.pick([self.named(column.origin), self.named("k"), "2{bigint}"])
        forms = [f"({x} + {y})", f"({x} - {y})", f"({x} * {self.named('k')})", f"abs({x})"]
        forms += [f"CAST({column.sql} AS {{TINYINT}})", f"CAST({column.sql} AS {{INTEGER}})"]
        if not column.origin.startswith("u"):
            forms += [f"(-{x})", f"({x} {{div}} (-1){{bigint}})"]
        return self.draft.pick(forms)

    def guarded(self) -> str:
        """A small integer, from a call that would fail on the rows that its guard excludes."""
        x = self.named("id", "userId")
        k = self.named("k")
        text = self.named("numeral")
        wide = self.named("i32", "i64")
        real = self.named("f64")
        ragged = self.named("ragged")
        to_origin = f"CAST({{trunc}}(array_distance({ragged}, [0, 0])) AS INTEGER)"
        forms = [
            f"CASE WHEN {k} <> 0 THEN {x} {{div}} {k} END",
            f"CASE {k} WHEN 0 THEN -1 ELSE {x} % {k} END",
            f"({x} {{div}} nullif({k}, 0))",
            f"coalesce(CASE WHEN {k} = 0 THEN 0 END, {x} {{div}} {k})",
            f"CASE WHEN {text} NOT IN ('n/a', '', '3000000000') THEN CAST({text} AS INTEGER) END",
            f"CASE WHEN {wide} BETWEEN -100 AND 100 THEN CAST({wide} AS TINYINT) END",
            f"CASE WHEN {wide} BETWEEN -100 AND 100 THEN {wide} * {wide} ELSE 0 END",
            f"CASE WHEN {real} BETWEEN -9 AND 9 THEN CAST({{trunc}}({real}) AS INTEGER) END",
            f"CASE WHEN array_length({ragged}) = 2 THEN {to_origin} END",
            f"coalesce(CASE WHEN array_length({ragged}) <> 2 THEN -1 END, {to_origin})",
        ]
        return self.draft.pick(forms)

    def distance(self) -> str:
        function = self.draft.pick(["array_distance", "cosine_distance"])
        return f"{function}({self.named('emb')}, {self.draft.pick(VECTORS[:-1])})"

    def condition(self, depth: int = 2) -> str:
        if depth > 0 and self.draft.chance(0.35):
            left = self.condition(depth - 1)
            right = self.condition(depth - 1)
            forms = [f"({left} AND {right})", f"({left} OR {right})", f"(NOT ({left} AND {right}))"]
            return self.draft.pick(forms)
        if self.draft.chance(0.2):
            return f"({self.cast_test()})"
        if self.draft.chance(0.08):
            return f"({self.nested_test()})"
        return f"({self.test(self.value())})"

    def test(self, value: Value) -> str:
        x = value.sql
        comparison = self.draft.pick(COMPARISONS)
        negation = self.draft.pick(["", "NOT "])
        # Engines look long lists up in a set, and turn short ones into comparisons.
        items = [self.literal(value) for _ in range(self.draft.pick([1, 2, 3, 5, 12]))]
        if self.draft.chance(0.1):
            items.append("NULL")
        forms = [
            f"{x} {comparison} {self.literal(value)}",
            f"{self.literal(value)} {comparison} {x}",
            f"{x} {comparison} {self.comparable(value)}",
            f"{x} {negation}IN ({', '.join(items)})",
            f"{x} {negation}BETWEEN {self.literal(value)} AND {self.literal(value)}",
            f"{x} IS {negation}DISTINCT FROM {items[-1]}",
            f"{x} IS {negation}NULL",
        ]
        if value.kind == Kind.TEXT:
            forms += [f"{x} {negation}LIKE '{self.draft.pick(PATTERNS)}'"] * 2
            forms.append(f"{x} {negation}ILIKE '{self.draft.pick(PATTERNS)}'")
        if value.kind == Kind.BOOLEAN:
            forms += [f"{negation}{x}", f"{x} IS {negation}TRUE", f"{x} IS {negation}FALSE"]
        if value.kind == Kind.FLOAT:
            forms.append(f"{negation}isnan({x})")
        return self.draft.pick(forms)

    def comparable(self, value: Value) -> str:
        """Something to compare with, which may have another type."""
        if value.kind in TIMES:
            other = time_literal(self.draft.random, self.draft.pick(TIMES))
            return self.draft.pick([other, self.column(*TIMES).sql])
        if value.kind in INTEGERS:
            fraction = f"{self.draft.random.randint(-3, 9)}.5{{double}}"
            return self.draft.pick([fraction, self.column(*INTEGERS).sql])
        if value.kind in (Kind.FLOAT, Kind.DECIMAL):
            return self.column(Kind.FLOAT, Kind.DECIMAL, Kind.INTEGER).sql
        return self.column(value.kind).sql

    def cast_test(self) -> str:
        """A comparison through a cast, which statistics may or may not be able to see through."""
        random = self.draft.random
        integer = self.column(*INTEGERS)
        sorted_integer = self.named("id", "run")
        fraction = self.column(Kind.FLOAT, Kind.DECIMAL)
        small = str(random.randint(-3, 99))
        date = time_literal(random, Kind.DATE)
        pairs = [
            (f"CAST({self.named('ts')} AS TIME)", f"TIME '{random.randrange(24):02}:30:00'"),
            (f"CAST({self.named('ts', 'tz')} AS DATE)", date),
            (f"CAST({self.named('born', 'tz')} AS TIMESTAMP)", time_literal(random, Kind.NAIVE)),
            (f"CAST({self.named('born', 'ts')} AS TIMESTAMPTZ)", time_literal(random, Kind.ZONED)),
            (f"CAST({self.named('run', 'k', 'id')} AS BOOLEAN)", random.choice(["true", "false"])),
            (f"CAST({self.named('flag')} AS INTEGER)", random.choice("01")),
            (f"TRY_CAST({sorted_integer} AS TINYINT)", small),
            (f"TRY_CAST({integer.sql} AS {random.choice(['SMALLINT', 'INTEGER'])})", small),
            (f"CAST({sorted_integer} AS VARCHAR)", f"'{small}'"),
            (f"CAST({self.named('price', 'i64')} AS VARCHAR)", f"'{small}'"),
            (f"TRY_CAST({self.named('numeral')} AS {random.choice(['INTEGER', 'DOUBLE'])})", small),
            (f"CAST({integer.sql} AS DOUBLE)", self.literal(integer)),
            (f"CAST({fraction.sql} AS REAL)", small),
            (f"TRY_CAST({{trunc}}({fraction.sql}) AS INTEGER)", small),
        ]
        cast, bound = self.draft.pick(pairs)
        if self.draft.chance(0.1):
            return f"{cast} IS NULL"
        return f"{cast} {self.draft.pick(COMPARISONS)} {bound}"

    def nested_test(self) -> str:
        whole = self.named("st", "st['deep']", "tags", "emb")
        forms = [
            f"{whole} IS NULL",
            f"{whole} IS NOT NULL",
            f"array_has({self.named('tags')}, {self.draft.random.randint(0, 5)})",
            # No distance is close to these bounds.
            f"{self.distance()} < {self.draft.pick([0.3, 0.95, 4.1])}{{double}}",
        ]
        return self.draft.pick(forms)

    def exact_aggregate(self) -> str:
        """An aggregate whose result does not depend on the order of rows."""
        match self.draft.pick(["rows", "count", "extreme", "extreme", "sum", "sum", "logic"]):
            case "rows":
                return "count(*)"
            case "count":
                return f"count({self.value().sql})"
            case "extreme":
                return f"{self.draft.pick(['min', 'max'])}({self.value().sql})"
            case "logic":
                return f"{self.draft.pick(['bool_and', 'bool_or'])}({self.condition(0)})"
        if self.draft.chance(0.2):
            self.draft.may_overflow = True
            return f"sum({self.column(Kind.EXTREME).sql})"
        if self.draft.chance(0.3):
            return f"sum({self.named('f32', 'f64')})"
        return f"sum({self.value(Kind.INTEGER, Kind.DECIMAL).sql})"

    def aggregate(self) -> str:
        """An aggregate for the final result, the only place where rounding can be forgiven."""
        if self.draft.chance(0.8):
            call = self.exact_aggregate()
        else:
            self.draft.approximate = True
            column = self.column(Kind.INTEGER, Kind.FLOAT, Kind.DECIMAL)
            call = f"{self.draft.pick(['avg', 'avg', 'sum'])}({column.sql})"
        if self.draft.chance(0.15):
            return f"{call} FILTER (WHERE {self.condition(0)})"
        return call

    def sort_key(self, key: str) -> str:
        direction = self.draft.pick(["", " DESC"])
        nulls = self.draft.pick(["", "", " NULLS FIRST", " NULLS LAST"])
        return f"{key}{direction}{nulls}"

    def ranking(self) -> str:
        """The leading keys of an `ORDER BY`, which leave ties."""
        if self.draft.chance(0.25):
            return self.sort_key(self.distance())
        keys = [self.sort_key(self.value().sql) for _ in self.draft.repeat(1, 2)]
        return ", ".join(keys)

    def total_order(self) -> str:
        ids = [self.sort_key(f"{alias}.id") for alias in self.aliases]
        return ", ".join([self.ranking(), *ids])

    def partition(self) -> str:
        return f"PARTITION BY {self.column().sql} " if self.draft.chance(0.6) else ""

    def rank(self) -> str:
        function = self.draft.pick(["row_number", "rank", "dense_rank"])
        order = self.total_order() if function == "row_number" else self.ranking()
        return f"{function}() OVER ({self.partition()}ORDER BY {order})"

    def window(self) -> str:
        partition = self.partition()
        total = f"{partition}ORDER BY {self.total_order()}"
        start = self.draft.pick(["UNBOUNDED PRECEDING", "3 PRECEDING", "CURRENT ROW"])
        end = self.draft.pick(["CURRENT ROW", "2 FOLLOWING"])
        frame = f"BETWEEN {start} AND {end}"
        match self.draft.pick(["rank", "shift", "edge", "rows", "range", "peers", "share"]):
            case "rank":
                return self.rank()
            case "shift":
                function = self.draft.pick(["lag", "lead"])
                return f"{function}({self.value().sql}, {self.draft.pick([1, 3])}) OVER ({total})"
            case "edge":
                function = self.draft.pick(["first_value", "last_value"])
                nulls = self.draft.pick(["", " IGNORE NULLS"])
                return f"{function}({self.column().sql}{nulls}) OVER ({total} ROWS {frame})"
            case "rows":
                return f"{self.exact_aggregate()} OVER ({total} ROWS {frame})"
            case "range":
                key = self.sort_key(self.named("k", "run", "userId", "f64"))
                return f"{self.exact_aggregate()} OVER ({partition}ORDER BY {key} RANGE {frame})"
            case "peers":
                order = self.draft.pick(["", f"ORDER BY {self.ranking()}"])
                return f"{self.exact_aggregate()} OVER ({partition}{order})"
        function = self.draft.pick(["ntile(3)", "percent_rank()", "cume_dist()"])
        return f"{function} OVER ({total})"
