"""Seeded random queries, answered by `hry` and judged by DuckDB.

`tables` makes the data, and `queries` builds statements from `relations` and `expressions`.
`dialects` spells a statement for each engine, `engines` runs it, and `compare` gives the verdict.
From `tests/interop`, with `HRY` naming the binary:

    python -m differential --seed 1 --queries 20000
    python -m differential --seed 1 --only 4711 --keep /tmp/data
"""
