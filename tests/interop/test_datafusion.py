"""Tables and functions inside datafusion-python."""

import re

import hry
import numpy as np
import pytest
from datafusion import SessionContext

ROWS = 20_000
VECTORS = np.random.default_rng(0).standard_normal((ROWS, 2, 4), np.float32)


@pytest.fixture
def context():
    hry.write("t.hry", {"id": np.arange(ROWS), "v": VECTORS, "other": np.zeros(ROWS)})
    context = SessionContext()
    context.register_table("t", hry.open("t.hry"))
    hry.register(context)
    return context


@pytest.mark.parametrize("source", ["t", "read_hurray('t.hry')"])
def test_projections_and_filters_reach_the_scan(context, source):
    query = f"SELECT v FROM {source} WHERE id = 19000"
    assert context.sql(query).to_pydict() == {"v": [VECTORS[19000].reshape(-1).tolist()]}
    plan = context.sql(f"EXPLAIN ANALYZE {query}").to_pydict()["plan"][0]
    assert "FilterExec" not in plan
    assert re.search(r"rows_pruned=16\.?38", plan), plan


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM t ORDER BY cosine_distance(v, [1, 2, 3, 4, 5, 6, 7, 8]) LIMIT 5",
        "SELECT id FROM t WHERE tensor_max(v) > 4 ORDER BY id",
        "SELECT id FROM t WHERE tensor_max(tensor_slice(v, '1, :2')) > 3.5 ORDER BY id",
        "SELECT tensor_sum(tensor_transpose(tensor_mul(v, 2)), 0) AS s FROM t WHERE id < 3",
        "SELECT id % 2 k, tensor_cast(tensor_avg(v), 'float32') a FROM t GROUP BY 1 ORDER BY 1",
        "SELECT name, tensor_abs_max(tensor) AS m FROM hurray_tensors('t.hry') ORDER BY 1",
    ],
)
def test_functions_answer_as_our_own_session_does(context, query):
    ours = hry.sql(re.sub(r"FROM t\b", "FROM 't.hry'", query)).to_arrow().to_pylist()
    assert ours
    assert context.sql(query).to_pylist() == ours


def test_external_tables(context):
    context.sql("CREATE EXTERNAL TABLE e STORED AS HURRAY LOCATION 't.hry'").collect()
    assert context.sql("SELECT sum(id) AS s FROM e WHERE id < 4").to_pydict() == {"s": [6]}


def test_a_query_of_the_host_is_inserted(context):
    hry.write("parts/", {"id": np.arange(5)})
    context.sql("CREATE EXTERNAL TABLE e STORED AS HURRAY LOCATION 'parts/'").collect()
    context.sql("INSERT INTO e SELECT id + 10 FROM e WHERE id < 3").collect()
    assert sorted(hry.open("parts").numpy("id")) == [0, 1, 2, 3, 4, 10, 11, 12]
