"""A changed byte in the data of a file is an error for whatever reads it, without any setting."""

from pathlib import Path

import hry
import numpy as np
import pyarrow as pa
import pytest

from helpers import error_of, json_rows

ROWS = 20_000
DAMAGED_ROW = 15_000


def flip(path, content):
    """Flips a bit in the only place that holds `content`."""
    data = bytearray(Path(path).read_bytes())
    assert data.count(content) == 1
    data[data.find(content)] ^= 1
    Path(path).write_bytes(data)


@pytest.fixture
def emb():
    return np.random.default_rng(0).random((ROWS, 32), np.float32)


@pytest.fixture
def damaged(emb):
    hry.write("t.hry", {"id": np.arange(ROWS), "emb": emb})
    flip("t.hry", emb[DAMAGED_ROW].tobytes())


NEAREST = f"SELECT id FROM 't.hry' ORDER BY cosine_distance(emb, {[1.0] * 32}) LIMIT 1"


@pytest.mark.usefixtures("damaged")
@pytest.mark.parametrize("mapped", ["true", "false"])
@pytest.mark.parametrize(
    "statement",
    [
        "SELECT max(tensor_sum(emb)) FROM 't.hry'",
        NEAREST,
        f"SELECT emb FROM 't.hry' WHERE id = {DAMAGED_ROW}",
        f"SELECT emb FROM 't.hry' ORDER BY abs(id - {DAMAGED_ROW}) LIMIT 1",
        "SELECT tensor_mean(tensor) FROM hurray_tensors('t.hry')",
        "COPY (SELECT * FROM 't.hry') TO 'copy.hry'",
        "COPY (SELECT * FROM 't.hry') TO 'copy.parquet'",
    ],
)
def test_statements_fail(statement, mapped):
    error = error_of("sql", f"SET hurray.map_files = {mapped}; {statement}")
    assert "t.hry" in error and "checksum" in error
    assert list(Path().iterdir()) == [Path("t.hry")]


@pytest.mark.usefixtures("damaged")
@pytest.mark.parametrize(
    "read",
    [
        lambda table: table.numpy("emb"),
        lambda table: table.take([DAMAGED_ROW]),
        lambda table: table.to_arrow(),
        lambda table: table.batches(500, shuffle=True).read_all(),
        lambda _: hry.sql(NEAREST).to_arrow(),
        lambda table: hry.write("copy.hry", table),
    ],
)
def test_python_fails_every_time(read):
    table = hry.open("t.hry")
    for _ in range(2):
        with pytest.raises((hry.Error, pa.ArrowException), match="checksum"):
            read(table)


@pytest.mark.usefixtures("damaged")
def test_the_rest_of_the_file_can_be_read(emb):
    assert json_rows("SELECT sum(id) AS total FROM 't.hry'") == [{"total": sum(range(ROWS))}]
    assert hry.open("t.hry").take([7])["emb"].to_pylist() == [emb[7].tolist()]


def test_quantized_codes_are_checked(emb):
    hry.write("t.hry", {"id": np.arange(ROWS), "emb": emb}, quantize={"emb": "int8"})
    data = Path("t.hry").read_bytes()
    middle = len(data) // 2
    flip("t.hry", data[middle : middle + 32])
    assert "checksum" in error_of("sql", NEAREST)


def test_a_file_that_changes_is_checked_again(emb):
    hry.write("t.hry", {"id": np.arange(ROWS), "emb": emb})
    assert hry.sql(NEAREST).to_arrow().num_rows == 1
    flip("t.hry", emb[DAMAGED_ROW].tobytes())
    with pytest.raises((hry.Error, pa.ArrowException), match="checksum"):
        hry.sql(NEAREST).to_arrow()
