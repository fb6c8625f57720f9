"""The Python package, with the libraries that its users hold their data in."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import duckdb
import hry
import hurray
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

ROWS = 3000


@pytest.fixture
def images():
    return np.random.default_rng(0).standard_normal((ROWS, 3, 8, 8), np.float32)


@pytest.fixture
def table(images):
    labels = [f"c{row % 7}" for row in range(ROWS)]
    hry.write("t.hry", {"id": np.arange(ROWS), "label": labels, "image": images})
    return hry.open("t.hry")


def as_numpy(column):
    return pa.chunked_array([column]).combine_chunks().to_numpy_ndarray()


def test_what_is_written_is_one_tensor_to_the_public_package(table, images):
    assert np.array_equal(np.asarray(hurray.load("t.hry")["image"]), images)
    assert len(table) == ROWS
    assert table.schema.field("image").type.shape == [3, 8, 8]


def test_other_libraries_read_tables_and_results_more_than_once(table):
    result = hry.sql("SELECT id, label, image FROM 't.hry'")
    for rows in [table, result] * 2:
        assert pa.table(rows)["id"].to_pylist() == list(range(ROWS))
        assert duckdb.sql("SELECT count(*), max(label) FROM rows").fetchall() == [(ROWS, "c6")]
        assert pl.DataFrame(rows)["id"].sum() == sum(range(ROWS))
        assert pd.DataFrame.from_arrow(rows)["label"].nunique() == 7


@pytest.mark.parametrize("frame", [pa.table, pd.DataFrame, pl.DataFrame])
def test_frames_are_written(frame):
    data = {"id": [1, None, 3], "text": ["a", "b", None], "v": [[1.0], [], [2.0, 3.0]]}
    assert hry.write("t.hry", frame(data)).rows == 3
    assert hry.open("t.hry").to_arrow().to_pydict() == data


def test_numpy_is_a_view_of_the_file_that_outlives_it(table, images):
    view = table.numpy("image")
    del table
    Path("t.hry").unlink()
    gc.collect()
    assert not view.flags.writeable
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [
        [int(end, 16) for end in line[0].split("-")] for line in mappings if "t.hry" in str(line)
    ]
    assert any(start <= view.ctypes.data < end for start, end in ranges)
    tensor = torch.from_dlpack(view)
    assert tensor.data_ptr() == view.ctypes.data
    assert np.array_equal(tensor.numpy(), images)


def test_changing_a_view_in_pytorch_changes_nothing_else(table, images):
    tensor = torch.from_dlpack(table.numpy("image"))
    tensor += 1
    assert np.array_equal(tensor.numpy(), images + 1)
    assert np.array_equal(table.numpy("image"), images)
    assert np.array_equal(hry.open("t.hry").numpy("image"), images)


@pytest.mark.parametrize("path", ["parts/", "t.parquet", "t.arrow"])
def test_numpy_joins_files_and_reads_other_formats(path, images):
    hry.write(path, {"image": images, "id": np.arange(ROWS)}, max_file_size="200KiB")
    table = hry.open(path)
    assert len(table) == ROWS
    assert np.array_equal(table.numpy("image"), images)
    assert np.array_equal(table.numpy("id"), np.arange(ROWS))


def test_quantized_columns_come_back_as_values(images):
    vectors = images.reshape(ROWS, -1)
    report = hry.write("t.hry", {"v": vectors}, quantize={"v": "int8"})
    error = np.abs(hry.open("t.hry").numpy("v") - vectors).max()
    assert 0 < error < 0.03
    assert report.max_errors["v"] == pytest.approx(error)


BLOCK = np.arange(60).reshape(5, 4, 3)


@pytest.mark.parametrize(
    "array",
    [
        BLOCK[::-2, 1:, ::2],
        np.asfortranarray(BLOCK.astype(np.float32)),
        BLOCK.transpose(0, 2, 1).astype(">f8"),
        BLOCK[:, 0, 0].astype(">u2"),
        BLOCK % 3 == 0,
        BLOCK.astype(np.float16),
        np.broadcast_to(np.int8(7), (5, 2)),
        np.empty((0, 4), np.float32),
        np.empty((4, 0, 2), np.float32),
        np.array(["a", "bc"]),
        np.array(["2020-01-01T01"], "datetime64[us]"),
        torch.arange(12.0, requires_grad=True).reshape(3, 4).T,
        torch.eye(3).to_sparse(),
        list(BLOCK),
    ],
)
def test_arrays_are_taken_as_they_come(array):
    hry.write("t.hry", {"x": array})
    expected = array.detach().to_dense().numpy() if torch.is_tensor(array) else np.asarray(array)
    found = hry.open("t.hry").numpy("x")
    assert np.array_equal(found, expected)
    assert found.dtype == (
        object if expected.dtype.kind == "U" else expected.dtype.newbyteorder("=")
    )


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (np.array([b"\x01\x00\x02", b"\x00ab"]), [b"\x01\x00\x02", b"\x00ab"]),
        (np.array(["a\0b"]), ["a\0b"]),
        (np.array(["a"], np.dtypes.StringDType()), ["a"]),
        ([np.ma.array([1, 2], mask=[1, 0]), np.arange(3), None], [[None, 2], [0, 1, 2], None]),
        (list(np.ma.array([1, 2], mask=[1, 0])), [None, 2]),
        ([torch.ones(1, 2), torch.zeros(2, 1)], [[[1, 1]], [[0], [0]]]),
        ([np.arange(1, dtype=">i4"), np.arange(2, dtype=">i4")], [[0], [0, 1]]),
    ],
)
def test_awkward_columns_keep_their_values(column, expected):
    hry.write("t.hry", {"x": column})
    assert hry.open("t.hry").to_arrow()["x"].to_pylist() == expected


@pytest.mark.parametrize(
    "column",
    ["abc", {"k": 1}, [np.array([2**63 + 1], np.uint64), np.array([-1])], [1, "a"]],
)
def test_what_is_no_column_is_named(column):
    with pytest.raises(hry.Error, match="column `x`"):
        hry.write("t.hry", {"x": column})


def test_a_null_column_of_polars_is_written():
    hry.write("t.hry", pl.DataFrame({"n": [None, None]}))
    assert hry.open("t.hry").to_arrow()["n"].to_pylist() == [None, None]


def test_a_glob_is_relative_to_any_directory(monkeypatch):
    hry.write("k[1]/t.hry", {"x": [1, 2]})
    monkeypatch.chdir("k[1]")
    assert len(hry.open("*.hry")) == len(hry.open("t.hry")) == 2


@pytest.mark.parametrize("path", ["t.hry", "t.safetensors"])
def test_rows_of_a_narrow_type_stay_narrow(path):
    hry.write(path, {"x": list(torch.ones(2, 3, dtype=torch.bfloat16))})
    assert hry.tensors(path).to_arrow()["dtype"].to_pylist() == ["bfloat16"]


def test_complex_numbers_gain_an_axis():
    hry.write("t.hry", {"x": np.array([1 + 2j, 3 - 4j], np.complex64)})
    assert hry.open("t.hry").numpy("x").tolist() == [[1, 2], [3, -4]]


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (ml_dtypes.bfloat16, "bfloat16"),
        (ml_dtypes.float8_e4m3fn, "float8_e4m3"),
        (ml_dtypes.float8_e5m2, "float8_e5m2"),
        (ml_dtypes.float8_e4m3fnuz, "float32"),
        (ml_dtypes.float4_e2m1fn, "float4_e2m1"),
        (ml_dtypes.int4, "int4"),
        (torch.bfloat16, "bfloat16"),
        (torch.float8_e4m3fn, "float8_e4m3"),
    ],
)
def test_narrow_types_stay_narrow(dtype, stored):
    values = np.array([[1, -2, 3, 0], [4, 6, -6, 2]], np.float32)
    is_torch = isinstance(dtype, torch.dtype)
    narrow = torch.from_numpy(values).to(dtype) if is_torch else values.astype(dtype)
    for path in ["t.hry", "t.parquet"]:
        hry.write(path, {"x*": narrow, "x1": values})
        assert np.array_equal(hry.open(path).numpy("x*"), values)
    catalog = hry.tensors("t.hry").to_arrow().to_pydict()
    assert dict(zip(catalog["name"], catalog["dtype"], strict=True)) == {
        "x*": stored,
        "x1": "float32",
    }
    assert "tensor" not in catalog


def test_nulls_are_never_numbers():
    mask = np.zeros(BLOCK.shape, bool)
    mask[1], mask[3, 2, 1] = True, True
    columns = {
        "t": np.ma.array(BLOCK, mask=mask),
        "n": np.ma.array(BLOCK[:, 0, 0], mask=mask[:, 0, 0]),
    }
    hry.write("t.hry", columns)
    table = hry.open("t.hry")
    assert table.to_arrow()["t"].is_null().to_pylist() == [False, True, False, False, False]
    for name, expected in columns.items():
        with pytest.raises(ValueError, match="nulls"):
            table.numpy(name)
        assert table.numpy(name, masked=True).tolist() == expected.tolist()


def test_structs_are_no_array():
    hry.write("t.hry", {"s": [{"a": 2**60 + 1}, {"a": None}]})
    with pytest.raises(hry.Error, match="`s`"):
        hry.open("t.hry").numpy("s")


def test_lists_become_an_array_only_if_they_have_one_length():
    hry.write("t.hry", {"even": [[1, 2], None, [3, 4]], "ragged": [[1], [2], [3, 4]]})
    table = hry.open("t.hry")
    assert table.numpy("even", masked=True).tolist() == [[1, 2], [None, None], [3, 4]]
    with pytest.raises(ValueError, match=r"`ragged`.*row 2"):
        table.numpy("ragged")


@pytest.mark.parametrize("path", ["t.hry", "parts"])
def test_rows_by_position(path, table, images):
    hry.convert("t.hry", "parts", to="hry", max_file_size=200_000)
    table = hry.open(path)
    taken = table.take([2999, 5, 2, 5, -3000])
    assert taken["id"].to_pylist() == [2999, 5, 2, 5, 0]
    assert np.array_equal(
        taken["image"].combine_chunks().to_numpy_ndarray(), images[[2999, 5, 2, 5, 0]]
    )
    assert table.take([], ["label"]).schema.names == ["label"]
    with pytest.raises(IndexError, match="3000"):
        table.take([3000])

    def epoch(**options):
        batches = list(table.batches(256, ["image", "id"], **options))
        assert [len(batch) for batch in batches] == [256] * 11 + [184]
        for batch in batches:
            assert np.array_equal(as_numpy(batch["image"]), images[batch["id"]])
        return np.concatenate([batch["id"] for batch in batches]).tolist()

    assert epoch() == list(range(ROWS))
    shuffled = epoch(shuffle=True, seed=0)
    assert sorted(shuffled) == list(range(ROWS))
    assert max(shuffled[:256]) - min(shuffled[:256]) > ROWS * 0.9
    assert shuffled == epoch(shuffle=True, seed=0) != epoch(shuffle=True, seed=1)
    assert epoch(shuffle=True) != epoch(shuffle=True)


@pytest.mark.parametrize(
    "kind", [np.asarray, np.ndarray.tolist, pa.array, torch.from_numpy, pd.Series, pl.Series]
)
def test_a_vector_is_a_parameter(kind, table, images):
    vectors = images.reshape(ROWS, -1).astype(np.float64)
    nearest = np.argsort(-vectors @ vectors[9] / np.linalg.norm(vectors, axis=1))[:5]
    query = "SELECT id FROM 't.hry' ORDER BY cosine_distance(image, $q) LIMIT $k"
    found = hry.sql(query, q=kind(images[9].reshape(-1)), k=5)
    assert found.to_arrow()["id"].to_pylist() == nearest.tolist()


def test_parameters_stay_values(table, images):
    hostile = "c1' OR '1'='1\\'; --"
    query = "SELECT count(*) AS n, $text AS text FROM read_hurray($path) WHERE label = $text"
    rows = hry.sql(query, text=hostile, path=Path("t.hry")).to_arrow().to_pylist()
    assert rows == [{"n": 0, "text": hostile}]
    values = {"a": -5, "b": 0.1, "c": None, "d": True, "e": b"\0", "f": np.float32(0.5), "g": "$a"}
    query = "SELECT " + ", ".join(f"${name} AS {name}" for name in values)
    assert hry.sql(query, **values).to_arrow().to_pylist() == [values]
    query = "SELECT tensor_sum(tensor_sub(image, $x), $axis) AS d FROM 't.hry' WHERE id = 4"
    found = hry.sql(query, x=images[3], axis=-1).to_arrow()["d"].combine_chunks().to_numpy_ndarray()
    assert np.allclose(found[0], (images[4] - images[3]).sum(-1), atol=1e-5)


def test_statements_with_effects_run_once(table):
    result = hry.sql("COPY (SELECT * FROM 't.hry' WHERE id < $n) TO 'few.parquet'", n=10)
    assert pq.read_table("few.parquet").num_rows == 10
    assert result.to_arrow().to_pylist() == result.to_arrow().to_pylist() == [{"count": 10}]


def test_errors_are_ordinary_exceptions(table):
    Path("bad.hry").write_bytes(b"not a tensor file")
    for kind, mention, call in [
        (FileNotFoundError, "absent.hry", lambda: hry.open("absent.hry")),
        (FileExistsError, "t.hry", lambda: hry.write("t.hry", {"x": [1]})),
        (hry.Error, "bad.hry", lambda: hry.convert("bad.hry", "x.parquet")),
        (hry.Error, "nothing", lambda: hry.sql("SELECT nothing FROM 't.hry'")),
        (hry.Error, "nothing", lambda: table.numpy("nothing")),
        (ValueError, "zero", lambda: hry.sql("SELECT 1 / (id - 5) FROM 't.hry'").to_arrow()),
        (ValueError, "length", lambda: hry.write("u.hry", {"x": [1], "y": [1, 2]})),
        (TypeError, "quantise", lambda: hry.write("u.hry", {"x": [1]}, quantise={})),
    ]:
        with pytest.raises(kind, match=mention):
            call()


def test_a_failing_stream_leaves_nothing():
    def batches():
        yield pa.record_batch({"x": [1]})
        raise RuntimeError("the source broke")

    with pytest.raises(ValueError, match="the source broke"):
        hry.write(
            "t.hry", pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())
        )
    assert not list(Path().iterdir())


ENDLESS = "SELECT max(value % 7) FROM range(1000000000000000)"


@pytest.mark.parametrize("query", [ENDLESS, f"COPY ({ENDLESS}) TO 'never.hry'"])
def test_ctrl_c_interrupts_while_other_threads_run(query):
    # The timer's thread runs only if the query has let go of the GIL.
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        hry.sql(query).to_arrow()
    deadline = time.monotonic() + 30
    while list(Path().iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Images(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return self.table.take([row], ["image"])["image"].chunk(0).to_numpy_ndarray()[0].copy()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_tables_reach_the_workers_of_a_data_loader(start, table, images, monkeypatch):
    assert len(pickle.dumps(table)) < 1000
    table.take([0])
    monkeypatch.chdir("/")
    loader = torch.utils.data.DataLoader(
        Images(table), 8, num_workers=2, multiprocessing_context=start, timeout=120
    )
    assert np.array_equal(torch.cat(list(loader)).numpy(), images[:40])


def test_a_running_query_does_not_hang_a_forked_process():
    result = hry.sql("SELECT * FROM range(100000)")

    def read():
        with pytest.raises(hry.Error, match="forked"):
            result.to_arrow()

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert (child.exitcode, len(result.to_arrow())) == (0, 100000)


def test_notebooks_show_data_as_text():
    attack = "<script>alert(1)</script>"
    hry.write("t.hry", {attack: [attack] * 20, "t": np.zeros((20, 50)), "s": [{attack: 1}] * 20})
    for rows in [
        hry.open("t.hry"),
        hry.sql("SELECT * FROM 't.hry'"),
        hry.tensors("t.hry", data=True),
    ]:
        assert "<script" not in rows._repr_html_()
        assert "&lt;script&gt;" in rows._repr_html_()
    assert "double[50]" in repr(hry.open("t.hry"))


@pytest.mark.parametrize("options", [{}, {"cast": {"v": "float16"}}], ids=str)
def test_an_arrow_file_holds_nothing_that_its_rows_do_not_show(options):
    secret = "Rumpelstiltskin is my name"
    words = pa.array([secret, "shown", secret, None, secret])
    is_hidden = pa.array([True, False, True, False, True])
    numbers = np.frombuffer(b"Rumpel.." * 5, np.int64)
    offsets = pa.array(range(6), pa.int32())

    def hidden(values):
        return pa.StructArray.from_arrays([values], ["x"], mask=is_hidden)

    table = pa.table(
        {
            "number": pa.array(numbers, mask=np.ones(5, bool)),
            "text": hidden(words),
            "view": hidden(words.cast(pa.string_view())),
            "category": hidden(words.dictionary_encode()),
            "list": pa.ListArray.from_arrays(offsets, words.dictionary_encode(), mask=is_hidden),
            "fixed": pa.FixedSizeListArray.from_arrays(words, 1, mask=is_hidden),
            "v": pa.ListArray.from_arrays(offsets, [1e30, 1, 1e30, 2, 1e30], mask=is_hidden),
        }
    ).slice(0, 4)
    hry.write("t.arrow", table, **options)
    assert b"Rumpel" not in Path("t.arrow").read_bytes()
    written = pa.ipc.open_file("t.arrow").read_all()
    written.validate(full=True)
    assert written.to_pylist() == table.to_pylist()
