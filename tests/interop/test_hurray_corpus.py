"""Files written by the public Hurray release, as they are and after a raw trip through Parquet."""

import json

import hurray
import pytest

from helpers import buffer_bytes, convert, error_of, hry, leaves, quote, setting, sql

CORPUS = setting("HRY_CORPUS") / "hurray"
ENTRIES = json.loads((CORPUS / "expected.json").read_text(encoding="utf-8"))
FILES = sorted(path.name for path in CORPUS.glob("*.hrr*"))
# Whether the ambiguous cases are valid is what the specification leaves open.
VALID = [name for name in FILES if name not in ("statistics_false.hrry", "ambiguous_cases.hrry")]
DESCRIPTOR = ["name", "dtype", "shape", "layout", "quantization"]


def entries_of(file):
    return [entry for entry in ENTRIES if entry["file"] == file]


@pytest.fixture(scope="module")
def after_raw_trip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")

    def trip(file):
        parquet, back = folder / f"{file}.parquet", folder / f"{file}.hry"
        if not back.exists():
            convert(CORPUS / file, parquet, "--raw", "--overwrite")
            convert(parquet, back)
        return back

    return trip


@pytest.fixture(params=["original", "after_raw_trip"])
def locate(request, after_raw_trip):
    return CORPUS.joinpath if request.param == "original" else after_raw_trip


def comparable(values):
    """Numbers with NaN made equal to itself. Python compares integers with floats exactly."""
    numbers = (float(value) if isinstance(value, str) else value for value in values)
    return ["NaN" if number != number else number for number in numbers]


@pytest.mark.parametrize("file", FILES)
def test_catalog(file, locate):
    entries, catalog = entries_of(file), f"hurray_tensors({quote(locate(file))})"
    readable = {entry["name"]: entry["values"] for entry in entries if entry["values"] is not None}
    names = ", ".join(map(quote, readable))
    statements = [f"SELECT count(*) FROM {catalog}"]
    if entries:
        statements += [
            f"SELECT {', '.join(DESCRIPTOR)} FROM {catalog}",
            f"SELECT name, tensor_values(tensor) AS v FROM {catalog} WHERE name IN ({names})",
        ]
    count, *tables = sql(*statements)
    assert count[0].to_pylist() == [len(entries)]
    if entries:
        descriptors, values = tables
        assert {row["name"]: row for row in descriptors.to_pylist()} == {
            entry["name"]: {key: entry[key] for key in DESCRIPTOR} for entry in entries
        }
        assert leaves(values["v"]).type == "double"
        assert {row["name"]: comparable(row["v"]) for row in values.to_pylist()} == {
            name: comparable(map(float, expected)) for name, expected in readable.items()
        }


@pytest.mark.parametrize("file", sorted({entry["file"] for entry in ENTRIES}))
def test_rows(file, locate):
    path = quote(locate(file))
    entries = [entry for entry in entries_of(file) if entry["values"] is not None]
    # A query without rows prints nothing, so such tensors are counted instead.
    statements = [
        f"SELECT {'count(*)' if entry['shape'][:1] == [0] else '*'} "
        f"FROM read_hurray({path}, {quote(entry['name'])})"
        for entry in entries
    ]
    for entry, table in zip(entries, sql(*statements), strict=True):
        name, (rows, *cell) = entry["name"], entry["shape"] or [1]
        if rows == 0:
            assert table[0].to_pylist() == [0], name
            continue
        cell += [2] * entry["dtype"].startswith("complex")
        assert (table.column_names, table.num_rows) == ([name], rows)
        assert getattr(table[0].type, "shape", []) == cell, name
        assert comparable(leaves(table[0]).to_pylist()) == comparable(entry["values"]), name


@pytest.mark.parametrize(
    ("file", "name"),
    [(entry["file"], entry["name"]) for entry in ENTRIES if entry["values"] is None],
)
def test_tensor_without_values_is_an_error_that_names_it(file, name, locate):
    path = locate(file)
    for statement in (
        f"SELECT tensor_values(tensor) FROM hurray_tensors({quote(path)}) WHERE name = '{name}'",
        f"SELECT * FROM read_hurray({quote(path)}, '{name}')",
    ):
        assert name in error_of("sql", statement).replace(str(path), "")


def contents(tensor):
    if isinstance(tensor, hurray.Composite):
        parts = [contents(member) for member in tensor.members]
    else:
        parts = [buffer_bytes(tensor, index) for index in range(tensor.buffer_count)]
    return tensor.descriptor.encode(), parts


@pytest.mark.parametrize("file", FILES)
def test_raw_trip_changes_nothing_for_pyhurray(file, after_raw_trip):
    source, back = str(CORPUS / file), str(after_raw_trip(file))
    actual, kv = hurray.load(back), hurray.load_kv(back)
    kv.pop("hry.manifest", None)
    if file.endswith(".hrrys"):
        expected, expected_kv = hurray.StreamReader(source), {}
    else:
        assert list(actual) == list(hurray.load(source))
        expected, expected_kv = hurray.load(source).values(), hurray.load_kv(source)
    assert [*map(contents, actual.values())] == [*map(contents, expected)]
    # As text, True differs from 1, and order counts.
    assert repr(kv) == repr(expected_kv)


@pytest.mark.parametrize("file", VALID)
def test_verify_accepts_valid_files(file, locate):
    hry("verify", locate(file), status=0)


def test_verify_refuses_false_statistics(locate):
    path = locate("statistics_false.hrry")
    assert path.name in error_of("verify", path)
