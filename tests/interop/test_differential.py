"""A quick set of random queries, with DuckDB as the judge. See `differential` for longer ones."""

import math
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from differential.compare import difference
from differential.queries import generate
from differential.verdicts import Verdict, outcomes

QUERIES = 200


@pytest.mark.parametrize("seed", [1, 2])
def test_answers_agree_with_duckdb(seed, tmp_path):
    queries = [generate(seed, number) for number in range(QUERIES)]
    results = list(outcomes(seed, queries, tmp_path))

    # A generator of invalid or empty queries would agree on everything.
    invalid = [each.report(seed) for each in results if each.verdict == Verdict.INVALID]
    assert len(invalid) <= 0.03 * QUERIES, "\n".join(invalid)
    assert sum(each.has_rows for each in results) >= 0.7 * QUERIES

    faults = [each.report(seed) for each in results if each.is_fault]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize(
    ("ours", "theirs", "rules", "same"),
    [
        ([1, 2], [Decimal(2), Decimal(1)], {}, True),
        ([1, 2], [2, 1], {"ordered": True}, False),
        ([1, 1, 2], [1, 2, 2], {}, False),
        ([2**63 - 1], [2**63 - 2], {"approximate": True}, False),
        ([-0.0, -math.nan], [0.0, math.nan], {}, True),
        ([math.nan], [None], {}, False),
        ([0.1 + 0.2], [0.3], {}, False),
        ([0.1 + 0.2], [0.3], {"approximate": True}, True),
        ([{"a": None}, {"a": 1}], [None, {"a": 1}], {}, False),
        (
            pa.array([0], pa.timestamp("ns", "Asia/Tokyo")),
            pa.array([0], pa.timestamp("s", "UTC")),
            {},
            True,
        ),
        (pa.array([0], pa.timestamp("s")), pa.array([0], pa.timestamp("s", "UTC")), {}, False),
    ],
)
def test_results_are_compared_by_value(ours, theirs, rules, same):
    query = replace(generate(0, 0), **{"ordered": False, "approximate": False, **rules})
    found = difference(query, pa.table({"c": ours}), pa.table({"c": theirs}))
    assert (found is None) == same
