"""What plans and `inspect` say about the work that is done."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import convert, hry, json_rows

ROWS = 900


@pytest.fixture(autouse=True)
def three_files(in_empty_directory):
    ids = np.arange(ROWS)
    pq.write_table(pa.table({"id": ids, "x": ids / 2, "part": ids // 300}), "t.parquet")
    convert("t.parquet", "d", "--partition-by", "part")


def scan_metrics(query):
    plan = json_rows(f"EXPLAIN ANALYZE {query}")[0]["plan"]
    return dict(re.findall(r"(\w+)=([^,\]]+)", re.search(r"HurrayScanExec.*", plan)[0]))


def test_a_scan_reports_what_it_pruned_and_read():
    metrics = scan_metrics("SELECT sum(x) FROM 'd/' WHERE id < 300")
    assert (metrics["files_pruned"], metrics["rows_pruned"]) == ("2", "600")
    assert int(metrics["requests"]) > 0
    assert metrics["bytes_read"] != "0"

    metrics = scan_metrics("SELECT sum(x) FROM 'd/' WHERE id < 0")
    assert (metrics["files_pruned"], metrics["rows_pruned"]) == ("3", str(ROWS))
    assert (metrics["requests"], metrics["bytes_read"]) == ("0", "0")


def test_reductions_of_one_tensor_share_a_pass():
    calls = "tensor_mean(tensor), tensor_abs_max(tensor), tensor_has_nan(tensor)"
    plan = json_rows(f"EXPLAIN ANALYZE SELECT {calls} FROM hurray_tensors('d/')")[0]["plan"]
    assert plan.count("tensor@") == plan.count("tensor_summary(tensor@") == 1


def test_sizes_are_in_readable_units():
    # 300 values of 8 bytes.
    assert "2.3 KiB" in hry("inspect", "d").stdout.decode()
