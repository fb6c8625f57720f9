"""The memory of a query follows its work, not the bytes that pass through it."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import convert, setting

# A child starts with the peak of its parent, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""
SETTINGS = "SET hurray.map_files = false; SET datafusion.execution.target_partitions = 2;"


def value_and_megabytes(query):
    command = [setting("HRY"), "sql", "--format", "json", SETTINGS + query]
    row, peak = subprocess.check_output([sys.executable, "-c", MEASURE, *command]).splitlines()
    return json.loads(row)["value"], int(peak)


def write_vectors(rows):
    values = np.random.default_rng(0).random((rows, 384), np.float32)
    np.savez("v.npz", id=np.random.default_rng(1).permutation(rows), e=values)
    convert("v.npz", "v.hry")
    return values


def test_a_window_over_distances_leaves_the_vectors_behind():
    """The pairs have 6 GB of vectors."""
    write_vectors(20_000)
    value, megabytes = value_and_megabytes("""
        SELECT count(*) AS value FROM (
            SELECT a.id FROM 'v.hry' a, 'v.hry' b WHERE a.id < 100
            QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY cosine_distance(a.e, b.e)) <= 3
        )""")
    assert value == 300
    assert megabytes < 800


def test_averages_of_many_groups_stay_near_their_state():
    """The sums take 92 MB."""
    values = write_vectors(120_000)
    value, megabytes = value_and_megabytes("""
        SELECT sum(tensor_sum(mean)) AS value
        FROM (SELECT tensor_avg(e) AS mean FROM 'v.hry' GROUP BY id % 30000)""")
    assert value == pytest.approx(values.sum(dtype=np.float64) / 4)
    assert megabytes < 600


@pytest.mark.parametrize("path", ["s.parquet", "s.hry"])
@pytest.mark.parametrize("short_rows", [0, 200_000])
def test_repeated_long_strings_come_in_small_batches(path, short_rows):
    """Spelled out, they take 2 GB."""
    codes = np.repeat(np.array([0, 1], np.int32), [short_rows, 20_000])
    texts = pa.DictionaryArray.from_arrays(codes, ["y", "x" * 100_000])
    pq.write_table(pa.table({"s": texts}), "s.parquet", store_schema=False)
    convert("s.parquet", "s.hry")
    value, megabytes = value_and_megabytes(f"SELECT sum(octet_length(s)) AS value FROM '{path}'")
    assert value == short_rows + 20_000 * 100_000
    assert megabytes < 600
