"""Random `FROM` and `WHERE` clauses: tables, derived tables, joins and subqueries.

Each source has all the columns of a table and a unique `id`. So any expression suits any source,
and the ids of a join's sources break all its ties.
"""

from dataclasses import dataclass

from .columns import COLUMNS, INTEGERS, NESTED, Kind
from .expressions import COMPARISONS, Draft, Expressions
from .tables import BIG, MID, SMALL, TABLES, TINY, Table

# A join on a key with duplicates is made only if the product of its sides is below this.
MOST_PAIRS = 100_000

PLAIN_COLUMNS = [name for name in COLUMNS if name.isidentifier()] + NESTED
SWAPS = [("k", "userId"), ("ref", "run"), ("label", "body"), ("f32", "f64")]
SHARED_KEYS = ["k", "userId", "f32", "f64", "price", "label", "born", "ts", "tz", "i8", "part"]
JOINS = ["JOIN", "JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]


@dataclass
class Relation:
    sql: str
    aliases: list[str]
    # Roughly the most rows that it can have.
    rows: int


def scan(draft: Draft, table: Table) -> Relation:
    alias = draft.new_name()
    return Relation(f"{{{table.name}}} {alias}", [alias], table.rows)


def source(draft: Draft, tables: list[Table] = TABLES) -> Relation:
    relation = scan(draft, draft.pick(tables))
    while draft.chance(0.25):
        relation = draft.pick([filtered, filtered, top_k, swapped, halves])(draft, relation)
    return relation


def derived(draft: Draft, select: str, rows: int) -> Relation:
    alias = draft.new_name()
    if draft.chance(0.3):
        name = draft.new_name()
        draft.ctes.append(f"{name} AS ({select})")
        return Relation(f"{name} {alias}", [alias], rows)
    return Relation(f"({select}) {alias}", [alias], rows)


def filtered(draft: Draft, inner: Relation) -> Relation:
    condition = Expressions(draft, inner.aliases).condition(1)
    return derived(draft, f"SELECT * FROM {inner.sql} WHERE {condition}", inner.rows)


def top_k(draft: Draft, inner: Relation) -> Relation:
    scope = Expressions(draft, inner.aliases)
    condition = f" WHERE {scope.condition(0)}" if draft.chance(0.3) else ""
    limit = draft.pick([3, 10, 50])
    offset = draft.pick(["", "", " OFFSET 2"])
    order = f"ORDER BY {scope.total_order()} LIMIT {limit}{offset}"
    return derived(draft, f"SELECT * FROM {inner.sql}{condition} {order}", min(limit, inner.rows))


def swapped(draft: Draft, inner: Relation) -> Relation:
    first, second = draft.pick(SWAPS)
    others = [name for name in PLAIN_COLUMNS if name not in (first, second)]
    items = [f"{first} AS {second}", f"{second} AS {first}", *others]
    return derived(draft, f"SELECT {', '.join(items)} FROM {inner.sql}", inner.rows)


def halves(draft: Draft, inner: Relation) -> Relation:
    """A union of two parts that share no row."""
    condition = Expressions(draft, inner.aliases).condition(0)
    select = f"SELECT * FROM {inner.sql} WHERE"
    return derived(draft, f"{select} {condition} UNION ALL {select} NOT {condition}", inner.rows)


def joined(draft: Draft, count: int) -> Relation:
    relation = source(draft)
    for _ in range(count - 1):
        relation = join(draft, relation, source(draft))
    return relation


def join(draft: Draft, left: Relation, right: Relation) -> Relation:
    old = Expressions(draft, left.aliases)
    new = Expressions(draft, right.aliases)
    pairs = left.rows * right.rows
    if pairs < MOST_PAIRS and draft.chance(0.6):
        condition = shared_key(draft, old, new)
        rows = max(pairs // 4, left.rows, right.rows)
    elif len(left.aliases) == 1 and draft.chance(0.4):
        condition = f"{old.named('id')} = {new.named('ref', 'userId', 'run')}"
        rows = max(left.rows, right.rows)
    else:
        key = old.named("id", "id", "ref", "ref", "userId", "k", "st['a']")
        condition = f"{key} = {new.named('id')}"
        rows = max(left.rows, right.rows)
    aliases = left.aliases + right.aliases
    if draft.chance(0.25):
        condition += f" AND {Expressions(draft, aliases).condition(0)}"
    if draft.chance(0.15):
        kind = draft.pick(["SEMI JOIN", "ANTI JOIN"])
        return Relation(f"{left.sql} {kind} {right.sql} ON {condition}", left.aliases, left.rows)
    return Relation(f"{left.sql} {draft.pick(JOINS)} {right.sql} ON {condition}", aliases, rows)


def shared_key(draft: Draft, old: Expressions, new: Expressions) -> str:
    key = draft.pick(SHARED_KEYS)
    left = old.named(key)
    right = new.named(key)
    forms = [
        f"{left} = {right}",
        f"{left} = {right}",
        f"({left} IS NOT DISTINCT FROM {right})",
        f"{left} = {right} AND {old.named('id')} < {new.named('id')}",
        f"({left} = {right} OR {old.named('ref')} = {new.named('id')})",
        f"{old.column(Kind.FLOAT).sql} = {new.column(Kind.FLOAT).sql}",
        f"{old.column(*INTEGERS).sql} = {new.column(*INTEGERS).sql}",
    ]
    return draft.pick(forms)


def any_relation(draft: Draft) -> Relation:
    if draft.chance(0.3):
        return scan(draft, BIG)
    return joined(draft, draft.pick([1, 1, 1, 2, 2, 3]))


def where(draft: Draft, relation: Relation, share: float = 0.5) -> str:
    if not draft.chance(share):
        return ""
    return f" WHERE {Expressions(draft, relation.aliases).condition()}"


def correlation(draft: Draft, outer: Expressions, inner: Expressions) -> str:
    key = draft.pick(["id", "ref", *SHARED_KEYS])
    return f"{inner.named(key)} = {outer.named(key)}"


def scalar_subquery(draft: Draft, outer: Expressions, column: str) -> str:
    """One value that can be compared with `column`."""
    relation = source(draft)
    inner = Expressions(draft, relation.aliases)
    value = inner.named(column)
    if draft.chance(0.25):
        return f"(SELECT {value} FROM {relation.sql} ORDER BY {inner.total_order()} LIMIT 1)"
    calls = [f"min({value})", f"max({value})"]
    if COLUMNS[column] == Kind.INTEGER:
        calls += ["count(*)", f"count({value})"]
    condition = correlation(draft, outer, inner) if draft.chance(0.5) else inner.condition(0)
    return f"(SELECT {draft.pick(calls)} FROM {relation.sql} WHERE {condition})"


def dependent_rows(draft: Draft, outer: Expressions) -> tuple[str, Expressions]:
    """`FROM` and `WHERE` of a subquery that is tied to the outer row in some way."""
    relation = source(draft, [SMALL, TINY])
    inner = Expressions(draft, relation.aliases)
    key = draft.pick(["id", *SHARED_KEYS])
    ties = [
        correlation(draft, outer, inner),
        f"{inner.named(key)} {draft.pick(COMPARISONS)} {outer.named(key)}",
        f"({correlation(draft, outer, inner)} OR {inner.condition(0)})",
        f"{correlation(draft, outer, inner)} AND {outer.condition(0)}",
    ]
    return f"{relation.sql} WHERE {draft.pick(ties)}", inner


def dependent_value(draft: Draft, outer: Expressions) -> str:
    """A correlated subquery of a shape that no rule of thumb makes into a join."""
    rows, inner = dependent_rows(draft, outer)
    column = outer.column()
    value = inner.named(column.origin)
    first = f"ORDER BY {inner.total_order()} LIMIT 1{draft.pick(['', ' OFFSET 1'])}"
    forms = [
        f"(SELECT {inner.exact_aggregate()} FROM {rows})",
        f"(SELECT {value} FROM {rows} {first})",
        f"(SELECT count(*) + {outer.named('id')} FROM {rows} HAVING count(*) < 3)",
        f"(SELECT max(n) FROM (SELECT count(*) AS n FROM {rows} GROUP BY {value}) g)",
        f"(SELECT max(r) FROM (SELECT rank() OVER (ORDER BY {value}) AS r FROM {rows}) w)",
        f"(SELECT count(*) FROM (SELECT {value} FROM {rows} UNION SELECT {column.sql}) u)",
        f"({draft.pick(['', 'NOT '])}EXISTS (SELECT 1 FROM {rows}))",
        f"({column.sql} {draft.pick(['IN', 'NOT IN'])} (SELECT {value} FROM {rows}))",
        f"({column.sql} {draft.pick(['> ALL', '<= ANY'])} (SELECT {value} FROM {rows}))",
    ]
    return draft.pick(forms)


def subquery_test(draft: Draft, outer_relation: Relation) -> str:
    outer = Expressions(draft, outer_relation.aliases)
    column = outer.column()
    if draft.chance(0.3):
        subquery = scalar_subquery(draft, outer, column.origin)
        return f"{column.sql} {draft.pick(COMPARISONS)} {subquery}"
    # Keys repeat, so two large sides would make many pairs.
    relation = source(draft, [SMALL, TINY] if outer_relation.rows > MID.rows else TABLES)
    inner = Expressions(draft, relation.aliases)
    conditions = [inner.condition(0)]
    negation = draft.pick(["", "NOT "])
    if draft.chance(0.5):
        conditions.append(correlation(draft, outer, inner))
        if draft.chance(0.3):
            conditions.append(f"{inner.named('userId')} < {outer.named('userId')}")
        return f"{negation}EXISTS (SELECT 1 FROM {relation.sql} WHERE {' AND '.join(conditions)})"
    value = inner.named(column.origin)
    if draft.chance(0.3):
        conditions.append(correlation(draft, outer, inner))
    # One NULL makes `NOT IN` reject every row.
    if draft.chance(0.6):
        conditions.append(f"{value} IS NOT NULL")
    select = f"SELECT {value} FROM {relation.sql} WHERE {' AND '.join(conditions)}"
    return f"{column.sql} {negation}IN ({select})"
