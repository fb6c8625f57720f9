"""Running queries on both engines, and deciding which outcomes are faults."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from . import tables
from .compare import difference
from .engines import Answer, DuckDB, Failure, Hry, Invalid
from .queries import Query

# How many queries are answered before any is judged.
BATCH = 400

# What `hry` says of an integer that does not fit, in arithmetic or in a narrowing cast.
OVERFLOW = re.compile(
    r"(?<!stack )overflow(?!ed its stack)|Can't cast value .* to type U?Int", re.I
)


class Verdict(Enum):
    AGREED = "agreed"
    BOTH_FAILED = "both failed"
    # Only `hry` overflowed. Its sums are narrower, and it may compute rows that DuckDB skips.
    OVERFLOWED = "hry overflowed"
    # DuckDB has no answer to compare with, which is the generator's fault.
    INVALID = "invalid"
    REFUSED = "hry refused"
    DIFFERED = "differed"


@dataclass(frozen=True)
class Outcome:
    query: Query
    verdict: Verdict
    detail: str = ""
    has_rows: bool = False

    @property
    def is_fault(self) -> bool:
        return self.verdict in (Verdict.REFUSED, Verdict.DIFFERED)

    def report(self, seed: int) -> str:
        query = self.query
        heading = f"{self.verdict.value}: seed {seed}, query {query.number}, {query.format}"
        body = f"{Hry.settings(query)}\n{Hry.spell(query)}\n{textwrap.indent(self.detail, '  ')}"
        return f"{heading}\n{textwrap.indent(body, '  ')}\n"


def outcomes(seed: int, queries: list[Query], folder: Path) -> Iterator[Outcome]:
    data = {table: tables.generate(table, seed) for table in tables.TABLES}
    hry = Hry(folder, data)
    duckdb = DuckDB(data, hry)
    for start in range(0, len(queries), BATCH):
        batch = queries[start : start + BATCH]
        answers = hry.answers(batch)
        for query in batch:
            yield judge(duckdb, query, answers[query])


def judge(duckdb: DuckDB, query: Query, actual: Answer) -> Outcome:
    expected = duckdb.answer(query)
    if isinstance(expected, Invalid):
        return Outcome(query, Verdict.INVALID, expected.message)
    if isinstance(actual, Failure):
        return judge_failure(query, actual, expected)
    if isinstance(expected, Failure):
        expected = duckdb.answer(query, widened=True)
    if isinstance(expected, Failure):
        return Outcome(query, Verdict.INVALID, expected.message)
    has_rows = expected.num_rows > 0
    detail = difference(query, actual, expected)
    if detail is None:
        return Outcome(query, Verdict.AGREED, has_rows=has_rows)
    # The judge has an optimizer too, and is right only where it agrees with itself.
    unoptimized = duckdb.answer(query, widened=True, optimized=False)
    if not isinstance(unoptimized, Failure) and difference(query, actual, unoptimized) is None:
        return Outcome(query, Verdict.INVALID, f"DuckDB's optimizer changes its answer\n{detail}")
    return Outcome(query, Verdict.DIFFERED, detail, has_rows)


def judge_failure(query: Query, actual: Failure, expected: Answer) -> Outcome:
    excused = query.may_overflow and OVERFLOW.search(actual.message) is not None
    # A panic is never the right way to fail.
    excused = excused and "panicked" not in actual.message
    if isinstance(expected, Failure):
        verdict = Verdict.BOTH_FAILED if excused else Verdict.REFUSED
        return Outcome(query, verdict, f"{actual.message}\nDuckDB fails too: {expected.message}")
    verdict = Verdict.OVERFLOWED if excused else Verdict.REFUSED
    return Outcome(query, verdict, actual.message, expected.num_rows > 0)
