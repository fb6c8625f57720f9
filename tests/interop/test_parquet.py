"""Parquet and Arrow IPC files go to Hurray and back with nothing lost."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import (
    INTEGERS,
    NUMERIC,
    assert_same_table,
    assert_stored,
    assert_survives,
    convert,
    error_of,
    extension_table,
    hry,
    json_rows,
    leaves,
    lists,
    query,
    round_trip,
    sample,
    setting,
    tensors,
)

CORPUS = setting("HRY_CORPUS") / "parquet"
# pyarrow refuses this one, so there is nothing to compare with.
REFUSED_BY_PYARROW = CORPUS / "incorrect_map_schema.parquet"
# Its writer put a list in the footer field that now holds a bloom filter's length.
REFUSED_BY_THE_CRATE = CORPUS / "dict-page-offset-zero.parquet"
READABLE = sorted(set(CORPUS.glob("*.parquet")) - {REFUSED_BY_PYARROW, REFUSED_BY_THE_CRATE})

FLOATS = [1.0, np.nan, None, -0.0, -np.inf, 0.0]
TEXTS = ["", None, "naïve 日本", "longer than a view holds inline", "a\0b"]
POINT = pa.struct([("x", pa.float32()), ("tags", pa.list_(pa.string()))])
POINTS = [{"x": 1.5, "tags": ["a", None]}, None, {"x": None, "tags": None}, {"x": 2, "tags": []}]
VECTORS = [[1, 2], None, [None, 4]]


def dictionary(values, index_type, ordered=False):
    indices = pa.array([2, None, 0, 1, 2], index_type)
    return pa.DictionaryArray.from_arrays(indices, values, ordered=ordered)


def typed(values, *types):
    return [pa.array(values, kind) for kind in types]


def extension(kind, values):
    return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))


COLUMNS = [
    pa.nulls(3),
    pa.array([True, None, False] * 3),
    *(pa.array([np.iinfo(name).min, None, np.iinfo(name).max], name) for name in INTEGERS),
    *typed(FLOATS, pa.float16(), pa.float32(), pa.float64()),
    *typed([0, None, 86_399], pa.date32(), *map(pa.time32, ["s", "ms"])),
    *typed([0, None, 86_399_999_999], *map(pa.time64, ["us", "ns"])),
    *typed([-86_400_000, None, 0], pa.date64()),
    *(
        pa.array([-1, None, 1_700_000_001], kind)
        for unit in ("s", "ms", "us", "ns")
        for kind in (pa.timestamp(unit), pa.timestamp(unit, "Asia/Kolkata"), pa.duration(unit))
    ),
    *typed(
        [Decimal("-1234567.89"), None, Decimal("0.01")],
        *(pa.decimal32(9, 2), pa.decimal64(18, 2), pa.decimal128(38, 9), pa.decimal256(76, 40)),
    ),
    *typed(TEXTS, pa.string(), pa.large_string(), pa.string_view()),
    *typed([b"\xff\0", None, b""], pa.binary(), pa.large_binary(), pa.binary_view()),
    pa.array([b"abc", None, b"\0\0\0"], pa.binary(3)),
    dictionary(["b", "", "a"], pa.int8()),
    dictionary([b"b", b"\xff", b"a"], pa.uint16()),
    dictionary([30, 10, 20], pa.int32()),
    dictionary(["low", "medium", "high"], pa.int8(), ordered=True),
    *typed(
        [*VECTORS, []],
        *(kind(pa.int16()) for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
    ),
    pa.array(VECTORS, pa.list_(pa.float32(), 2)),
    pa.array([[], []], pa.list_(pa.float64())),
    pa.array([[True, False], [False, False]]),
    pa.array([VECTORS, None, [], [[]]]),
    pa.array([[1], [2]], pa.list_(pa.field("element", pa.uint8(), nullable=False))),
    pa.array([["a", None, "a"], None, []], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
    pa.array(POINTS, POINT),
    pa.array([POINTS, None, []], pa.list_(POINT)),
    pa.array([{"p": point} for point in POINTS] + [None], pa.struct([("p", POINT)])),
    pa.array([list(zip("abcd", POINTS, strict=True)), None, []], pa.map_(pa.string(), POINT)),
    extension(pa.uuid(), [bytes(range(16)), None]),
    extension(pa.json_(), ['{"a": 1}', None]),
    extension(pa.bool8(), [1, None, 0]),
    extension(pa.opaque(pa.binary(), "geometry", "vendor"), [b"\1", None]),
    extension(pa.fixed_shape_tensor(pa.int32(), [1, 2], dim_names=["h", "w"]), VECTORS),
    pa.StructArray.from_arrays([tensors(sample("float32", 3, 2, 2))], ["inner"]),
]


@pytest.mark.parametrize("path", READABLE, ids=lambda path: path.stem)
def test_corpus(path):
    assert_same_table(round_trip(path), pq.read_table(path))


def test_a_file_that_the_parquet_crate_cannot_read_says_so():
    assert "the parquet crate cannot read it" in error_of("convert", REFUSED_BY_THE_CRATE, "t.hry")


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_type(column):
    assert_survives(pa.table({"v": column}))
    hry("verify", "mid.hry", status=0)


def test_zero_rows_of_every_type():
    assert_survives(pa.table({f"c{at}": column[:0] for at, column in enumerate(COLUMNS)}))


def test_unknown_extension_type():
    assert_survives(extension_table(pa.array([1.5, None]), "example.celsius", "precision=1"))


def test_variable_shape_tensor():
    kind = pa.struct([("data", pa.list_(pa.float32())), ("shape", pa.list_(pa.int32(), 2))])
    rows = [{"data": [1, 2], "shape": [2, 1]}, {"data": [3, 4, 5], "shape": [1, 3]}]
    assert_survives(extension_table(pa.array(rows, kind), "arrow.variable_shape_tensor", "{}"))


def test_schema_and_field_metadata():
    fields = [
        pa.field("id", pa.int32(), nullable=False, metadata={"PARQUET:field_id": "7"}),
        pa.field("v", pa.list_(pa.float32()), metadata={"unit": "µm", "empty": ""}),
    ]
    schema = pa.schema(fields, metadata={"origin": "日本", "json": '{"a": [1]}'})
    assert_survives(pa.table([[1, 2], [[1.0], [2.0]]], schema))


def test_odd_column_names():
    companions = [f"a{mark}{part}" for mark in ".:/" for part in ("validity", "offsets", "0")]
    names = ["a", "A", "", " ", "q\"uo'te", "重み 🎉", "%2F", "select", "x" * 300, *companions]
    assert_survives(pa.table({name: [name, None, str(at)] for at, name in enumerate(names)}))


ENCODINGS = {
    "dictionary": {},
    "plain": {"use_dictionary": False},
    "dictionary_overflow": {"dictionary_pagesize_limit": 64, "write_batch_size": 16},
    "small_pages": {"use_dictionary": False, "data_page_size": 64, "write_batch_size": 16},
    "small_row_groups": {"row_group_size": 37},
    "byte_stream_split": {"use_dictionary": False, "use_byte_stream_split": True},
    "legacy_names": {"use_compliant_nested_type": False},
    "no_arrow_schema": {"store_schema": False},
    **{
        codec: {"use_dictionary": False, "compression": codec}
        for codec in ("none", "gzip", "brotli", "lz4", "zstd")
    },
}
LIST_TYPES = {"list": pa.list_, "large": pa.large_list, "fixed": lambda kind: pa.list_(kind, 7)}
HOLES = {"null_row": None, "empty_row": [], "short_row": [1], "null_element": [1] * 6 + [None]}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lists_under_parquet_options(encoding, version):
    dense = {name: sample(name, 200, 7) for name in NUMERIC}
    columns = {name: lists(array) for name, array in dense.items()}
    for name, hole in HOLES.items():
        # A late hole comes after the column has looked dense.
        for at in (0, 101, 199):
            rows = dense["float32"].tolist()
            rows[at] = hole
            columns[f"{name}_{at}"] = pa.array(rows, pa.list_(pa.float32()))
    assert_survives(pa.table(columns), data_page_version=version, **ENCODINGS[encoding])
    for name, array in dense.items():
        assert_stored("mid.hry", name, array)


@pytest.mark.parametrize("shape", [(50, 7), (5, 7, 7)], ids=["flat", "nested"])
@pytest.mark.parametrize("list_type", LIST_TYPES)
def test_lists_of_one_length_are_one_tensor(list_type, shape):
    dense = {name: sample(name, *shape) for name in NUMERIC}
    assert_survives(pa.table({name: lists(dense[name], LIST_TYPES[list_type]) for name in dense}))
    for name, array in dense.items():
        assert_stored("mid.hry", name, array)


def test_delta_encoded_lists():
    dense = {name: sample(name, 200, 7) for name in INTEGERS}
    table = pa.table({name: lists(array) for name, array in dense.items()})
    assert_survives(table, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")


def test_sql_keeps_nan_of_a_parquet_source():
    # Its statistics say that the column is constant.
    pq.write_table(pa.table({"x": [1.0, np.nan]}), "in.parquet")
    hry("sql", "COPY (SELECT * FROM 'in.parquet') TO 'out.hry'")
    assert_stored("out.hry", "x", np.array([1.0, np.nan]))
    assert json_rows("SELECT x FROM 'in.parquet' WHERE x > 5") == [{"x": "NaN"}]


def test_column_statistics_of_exports():
    scalars = {name: pa.array(sample(name, 60), mask=np.arange(60) % 7 == 0) for name in NUMERIC}
    scalars["text"] = pa.array(["pear", None, "Zebra", "éclair"] * 15)
    # These need no bounds, but any that they have must be true.
    others = {"nan": pa.array([np.nan, 2.0, -3.0] * 20), "v": tensors(sample("float32", 60, 4))}
    pq.write_table(pa.table(scalars | others), "in.parquet")
    round_trip("in.parquet")
    file = pq.ParquetFile("back.parquet")
    assert file.metadata.num_rows == 60
    for group in range(file.num_row_groups):
        table = file.read_row_group(group)
        for at, name in enumerate(table.column_names):
            statistics = file.metadata.row_group(group).column(at).statistics
            if name in others and not (statistics and statistics.has_min_max):
                continue
            values = [x for x in leaves(table[name]).to_pylist() if x is not None and x == x]
            bounds = [statistics.min, statistics.max]
            if isinstance(bounds[0], bytes):
                bounds = np.frombuffer(b"".join(bounds), np.float16).tolist()
            assert bounds == [min(values), max(values)], name
            assert statistics.null_count == table[name].null_count, name


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def test_arrow_ipc(new, compression):
    columns = {"p": pa.array(POINTS, POINT), "t": tensors(sample("int16", 4, 2, 3))}
    table = pa.table({**columns, "d": dictionary(["b", "c", "a"], pa.int8())[:4]})
    with new(
        "in.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as w:
        w.write_table(table, max_chunksize=3)
    convert("in.arrow", "mid.hry")
    convert("mid.hry", "out.arrow")
    assert_same_table(pa.ipc.open_file(Path("out.arrow").read_bytes()).read_all(), table)
    assert_same_table(query("SELECT * FROM 'mid.hry'"), table)


def write_row_groups(*columns):
    with pq.ParquetWriter("in.parquet", pa.schema({"v": columns[0].type})) as writer:
        for column in columns:
            writer.write_table(pa.table({"v": column}))
    return [value for column in columns for value in column.to_pylist()]


def test_dictionaries_that_together_outgrow_their_keys():
    kind = pa.dictionary(pa.int8(), pa.string())
    values = write_row_groups(*(pa.array([f"{g}{n}" for n in range(100)], kind) for g in "abc"))
    back = round_trip("in.parquet")["v"]
    assert (back.type, back.to_pylist()) == (kind, values)


def test_nested_dictionaries_that_differ_go_to_arrow():
    kind = pa.list_(pa.dictionary(pa.int32(), pa.string()))
    values = write_row_groups(*(pa.array([[g, g + "x"], None, []], kind) for g in "abc"))
    convert("in.parquet", "out.arrow")
    assert pa.ipc.open_file("out.arrow").read_all()["v"].to_pylist() == values


@pytest.mark.parametrize(
    ("kind", "select"),
    [
        (pa.string_view(), "v FROM 'in.parquet' WHERE id = 0"),
        (pa.list_(pa.dictionary(pa.int32(), pa.string())), "v FROM 'in.parquet' WHERE id = 0"),
        (pa.string(), "nullif(v, 'a value that is removed') AS v FROM 'in.parquet'"),
    ],
    ids=["view", "nested_dictionary", "under_null"],
)
def test_arrow_output_holds_nothing_that_was_removed(kind, select):
    values = ["a value that is kept", "a value that is removed"]
    values = [[value] for value in values] if pa.types.is_list(kind) else values
    pq.write_table(pa.table({"id": [0, 1], "v": pa.array(values, kind)}), "in.parquet")
    hry("sql", f"COPY (SELECT {select}) TO 'out.arrow'")
    assert pa.ipc.open_file("out.arrow").read_all()["v"].drop_null().to_pylist() == values[:1]
    written = Path("out.arrow").read_bytes()
    assert b"is kept" in written and b"is removed" not in written


def test_seconds_that_overflow_milliseconds_are_an_error():
    table = pa.table({"moment": pa.array([2**62], pa.timestamp("s"))})
    with pa.ipc.new_file("in.arrow", table.schema) as writer:
        writer.write_table(table)
    assert "moment" in error_of("convert", "in.arrow", "out.parquet")
    assert not Path("out.parquet").exists()


def test_two_level_lists_keep_empty_ones():
    values = [[1, 2], [], [3], []]
    kind = pa.list_(pa.field("element", pa.int32(), nullable=False))
    path = Path("in.parquet")
    pq.write_table(pa.table({"v": pa.array(values, kind)}), path, store_schema=False)
    # pyarrow writes three levels only. The pages are the same, so the footer's Thrift is edited:
    # one schema node fewer, a repeated leaf in place of the repeated group, and a shorter path.
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8]
    for old, new in [
        (b"\x19\x4c", b"\x19\x3c"),
        (b"\x35\x04\x18\x04list\x15\x02\x00\x15\x02\x25\x00", b"\x15\x02\x25\x04"),
        (b"\x38\x01v\x04list", b"\x28\x01v"),
    ]:
        assert footer.count(old) == 1
        footer = footer.replace(old, new)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    assert pq.read_table(path)["v"].to_pylist() == values
    assert round_trip(path)["v"].to_pylist() == values


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def test_arrow_message_that_claims_a_vast_body(new):
    table = pa.table({"v": np.ones(1001)})
    with new("in.arrow", table.schema) as writer:
        writer.write_table(table)
    length, vast = (size.to_bytes(8, "little") for size in (8008, 2**50))
    Path("in.arrow").write_bytes(Path("in.arrow").read_bytes().replace(length, vast))
    assert "past its end" in error_of("convert", "in.arrow", "out.hry")
