"""Whole queries, each of which has one right answer and a small one."""

from dataclasses import dataclass
from random import Random

from .columns import COLUMNS, NESTED, Kind
from .expressions import Draft, Expressions
from .relations import (
    JOINS,
    SHARED_KEYS,
    Relation,
    any_relation,
    dependent_rows,
    dependent_value,
    joined,
    scalar_subquery,
    scan,
    source,
    subquery_test,
    top_k,
    where,
)
from .tables import BIG, MID, SMALL, TABLES, TINY

FORMATS = ["hurray", "parquet", "hurray-hive", "parquet-hive", "mixed"]
ZONES = ["America/New_York", "Asia/Tokyo", "Europe/Berlin"]
MOST_ROWS = 400


@dataclass(frozen=True)
class Query:
    number: int
    template: str
    format: str
    # `None` leaves `hry` at its default, which must act as UTC.
    zone: str | None
    partitions: int
    ordered: bool
    approximate: bool
    may_overflow: bool


def generate(seed: int, number: int) -> Query:
    """It does not depend on the queries before it, so it can be repeated alone."""
    draft = Draft(Random(f"{seed}/{number}"))
    (shape,) = draft.random.choices(list(SHAPES), list(SHAPES.values()))
    template = shape(draft)
    if draft.ctes:
        template = f"WITH {', '.join(draft.ctes)} {template}"
    return Query(
        number=number,
        template=template,
        format=draft.pick(["hurray", *FORMATS]),
        zone=draft.pick(ZONES) if draft.chance(0.2) else None,
        partitions=draft.pick([1, 2, 4]),
        ordered=draft.ordered,
        approximate=draft.approximate,
        may_overflow=draft.may_overflow,
    )


def select(items: list[str], rest: str) -> str:
    named = [f"{item} AS c{index}" for index, item in enumerate(items)]
    return f"SELECT {', '.join(named)} FROM {rest}"


def limit(draft: Draft) -> str:
    return f"LIMIT {draft.pick([1, 5, 20, 100])}{draft.pick(['', '', '', ' OFFSET 3'])}"


def bounded(draft: Draft, statement: str, width: int, rows: int) -> str:
    """Keeps a result small. Sorted by all its columns, only equal rows tie."""
    if rows <= MOST_ROWS and draft.chance(0.7):
        return statement
    draft.ordered = True
    scope = Expressions(draft, [])
    keys = [scope.sort_key(f"c{index}") for index in range(width)]
    return f"{statement} ORDER BY {', '.join(keys)} {limit(draft)}"


def result(draft: Draft, relation: Relation, clauses: str, extra: list[str]) -> str:
    """Some rows of a relation, or totals to which every row contributes."""
    scope = Expressions(draft, relation.aliases)
    ids = [f"{alias}.id" for alias in relation.aliases]
    items = [*ids, *extra, *(scope.value().sql for _ in draft.repeat(0, 2))]
    statement = select(items, relation.sql + clauses)
    if relation.rows <= MOST_ROWS or draft.chance(0.4):
        return bounded(draft, statement, len(items), relation.rows)
    totals = ["count(*)", *(f"sum(c{index})" for index in range(len(ids)))]
    for index in range(len(ids), len(items)):
        totals += [f"count(c{index})", f"min(c{index})", f"max(c{index})"]
    return select(totals, f"({statement}) r")


def filtered_scan(draft: Draft) -> str:
    relation = scan(draft, BIG) if draft.chance(0.6) else source(draft)
    return result(draft, relation, where(draft, relation, 1), [])


def projection(draft: Draft) -> str:
    relation = source(draft, [MID, SMALL, TINY])
    scope = Expressions(draft, relation.aliases)
    items = [scope.named("id"), scope.computed(scope.column())]
    items.append(draft.pick([scope.guarded(), scope.condition(0), scope.named(*NESTED)]))
    return select(items, relation.sql + where(draft, relation, 0.3))


def joins(draft: Draft) -> str:
    relation = joined(draft, draft.pick([2, 2, 3, 3, 4]))
    return result(draft, relation, where(draft, relation), [])


def join_using(draft: Draft) -> str:
    key = draft.pick(["id", "id", *SHARED_KEYS])
    left = source(draft, TABLES if key == "id" else [MID, SMALL])
    right = source(draft, [MID, SMALL, TINY])
    sql = f"{left.sql} {draft.pick(JOINS)} {right.sql} USING ({key})"
    relation = Relation(sql, left.aliases + right.aliases, left.rows * right.rows)
    return result(draft, relation, where(draft, relation, 0.3), [key])


def subquery_filter(draft: Draft) -> str:
    relation = source(draft)
    condition = subquery_test(draft, relation)
    if draft.chance(0.3):
        other = Expressions(draft, relation.aliases).condition(0)
        condition += f" {draft.pick(['AND', 'OR'])} {other}"
    return result(draft, relation, f" WHERE {condition}", [])


def subquery_column(draft: Draft) -> str:
    relation = source(draft, [MID, SMALL, TINY])
    scope = Expressions(draft, relation.aliases)
    subquery = scalar_subquery(draft, scope, draft.pick(list(COLUMNS)))
    return result(draft, relation, where(draft, relation, 0.3), [subquery])


def dependent_column(draft: Draft) -> str:
    relation = source(draft, [SMALL, TINY])
    value = dependent_value(draft, Expressions(draft, relation.aliases))
    return result(draft, relation, where(draft, relation, 0.3), [value])


def lateral(draft: Draft) -> str:
    outer = source(draft, [SMALL, TINY])
    rows, inner = dependent_rows(draft, Expressions(draft, outer.aliases))
    alias = draft.new_name()
    best = f"(SELECT * FROM {rows} ORDER BY {inner.total_order()} LIMIT 2) {alias}"
    sql = f"{outer.sql} {draft.pick(['JOIN', 'LEFT JOIN'])} LATERAL {best} ON true"
    relation = Relation(sql, [*outer.aliases, alias], 2 * outer.rows)
    return result(draft, relation, where(draft, relation, 0.3), [])


def shared_cte(draft: Draft) -> str:
    """One subquery that is read twice, under different filters."""
    inner = source(draft)
    name = draft.new_name()
    draft.ctes.append(f"{name} AS (SELECT * FROM {inner.sql}{where(draft, inner)})")
    sql = f"{name} a {draft.pick(JOINS)} {name} b ON a.{draft.pick(['ref', 'k'])} = b.id"
    relation = Relation(sql, ["a", "b"], inner.rows)
    return result(draft, relation, where(draft, relation), [])


def set_operation(draft: Draft) -> str:
    columns = draft.random.sample(list(COLUMNS), draft.pick([1, 1, 2]))
    operator = draft.pick(["UNION", "INTERSECT", "EXCEPT"]) + draft.pick(["", " ALL"])
    relations = [source(draft), source(draft)]
    branches = []
    for relation in relations:
        items = [f"{relation.aliases[0]}.{column}" for column in columns]
        branches.append(select(items, relation.sql + where(draft, relation)))
    rows = sum(relation.rows for relation in relations)
    return bounded(draft, f" {operator} ".join(branches), len(columns), rows)


def aggregates(draft: Draft, scope: Expressions) -> list[str]:
    calls = [scope.aggregate() for _ in draft.repeat(1, 3)]
    if draft.chance(0.25):
        calls.append(f"count(DISTINCT {scope.value().sql})")
    if draft.chance(0.05):
        calls.append(f"sum(DISTINCT {scope.column(Kind.INTEGER, Kind.DECIMAL).sql})")
    return calls


def totals(draft: Draft) -> str:
    relation = any_relation(draft)
    calls = aggregates(draft, Expressions(draft, relation.aliases))
    return select(calls, relation.sql + where(draft, relation))


def groups(draft: Draft) -> str:
    relation = any_relation(draft)
    scope = Expressions(draft, relation.aliases)
    rollup = draft.chance(0.2)
    values = [scope.column() if rollup else scope.value() for _ in draft.repeat(1, 2)]
    keys = list(dict.fromkeys(value.sql for value in values))
    grouping = ", ".join(keys)
    if rollup:
        grouping = f"{draft.pick(['ROLLUP', 'ROLLUP', 'CUBE'])} ({grouping})"
        # A subtotal's NULL must not tie with a NULL key.
        keys += [f"grouping({key})" for key in keys]
    clauses = f"{where(draft, relation)} GROUP BY {grouping}"
    if draft.chance(0.25):
        column = scope.column()
        tests = ["count(*) > 1", f"max({column.sql}) >= {scope.literal(column)}"]
        clauses += f" HAVING {draft.pick(tests)}"
    statement = select(keys + aggregates(draft, scope), relation.sql + clauses)
    return bounded(draft, statement, len(keys), relation.rows)


def top_groups(draft: Draft) -> str:
    """Groups ranked by an aggregate, which an engine may track in a heap."""
    relation = any_relation(draft)
    scope = Expressions(draft, relation.aliases)
    key = scope.column().sql
    call = scope.exact_aggregate()
    draft.ordered = True
    clauses = f"{where(draft, relation)} GROUP BY {key} ORDER BY {scope.sort_key('c0')}"
    # Without the key in the result, it does not matter which of the tied groups win.
    return f"{select([call], relation.sql + clauses)} {limit(draft)}"


def distinct(draft: Draft) -> str:
    relation = any_relation(draft)
    scope = Expressions(draft, relation.aliases)
    items = [scope.value().sql for _ in draft.repeat(1, 2)]
    statement = select(items, relation.sql + where(draft, relation))
    statement = statement.replace("SELECT", "SELECT DISTINCT", 1)
    return bounded(draft, statement, len(items), relation.rows)


def windows(draft: Draft) -> str:
    relation = source(draft, [MID, SMALL]) if draft.chance(0.7) else any_relation(draft)
    scope = Expressions(draft, relation.aliases)
    calls = [scope.window() for _ in draft.repeat(1, 2)]
    return result(draft, relation, where(draft, relation, 0.3), calls)


def qualify(draft: Draft) -> str:
    relation = any_relation(draft)
    rank = Expressions(draft, relation.aliases).rank()
    clauses = f"{where(draft, relation, 0.3)} QUALIFY {rank} {draft.pick(['= 1', '<= 3', '= 2'])}"
    return result(draft, relation, clauses, [])


def payload(draft: Draft, scope: Expressions) -> list[str]:
    """Mostly wide columns, which are fetched only for the rows that win."""
    items = [scope.named("id"), scope.named("body", *NESTED), scope.value().sql]
    if draft.chance(0.3):
        # Engines differ in the last digits of a distance.
        items.append(f"round({scope.distance()}, 4)")
    return items


def sorted_rows(draft: Draft, relation: Relation) -> str:
    scope = Expressions(draft, relation.aliases)
    draft.ordered = True
    clauses = f"{where(draft, relation, 0.3)} ORDER BY {scope.total_order()}"
    if relation.rows > MOST_ROWS or draft.chance(0.5):
        clauses += f" {limit(draft)}"
    return select(payload(draft, scope), relation.sql + clauses)


def top_rows(draft: Draft) -> str:
    return sorted_rows(draft, any_relation(draft))


def nested_top_k(draft: Draft) -> str:
    relation = top_k(draft, source(draft, [BIG, BIG, MID]))
    if draft.chance(0.3):
        relation = top_k(draft, relation)
    if draft.chance(0.6):
        return sorted_rows(draft, relation)
    return result(draft, relation, "", [Expressions(draft, relation.aliases).window()])


def page(draft: Draft) -> str:
    """Ties go to the earlier row. Only DuckDB is given the position as a key."""
    relation = scan(draft, draft.pick([BIG, BIG, MID]))
    scope = Expressions(draft, relation.aliases)
    draft.ordered = True
    key = scope.distance() if draft.chance(0.3) else scope.column().sql
    order = f"ORDER BY {scope.sort_key(key)}{{then_position}}"
    window = f"LIMIT {draft.pick([1, 10, 100])} OFFSET {draft.pick([0, 0, 10, 200])}"
    clauses = f"{where(draft, relation, 0.3)} {order} {window}"
    return select(payload(draft, scope), relation.sql + clauses)


# How often each shape is chosen.
SHAPES = {
    filtered_scan: 18,
    projection: 7,
    joins: 15,
    join_using: 3,
    subquery_filter: 9,
    subquery_column: 2,
    dependent_column: 7,
    lateral: 2,
    shared_cte: 2,
    set_operation: 4,
    totals: 5,
    groups: 9,
    top_groups: 2,
    distinct: 2,
    windows: 6,
    qualify: 3,
    top_rows: 4,
    nested_top_k: 5,
    page: 4,
}
