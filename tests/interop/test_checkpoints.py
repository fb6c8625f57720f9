"""safetensors and NumPy files, in and out."""

import json
from itertools import pairwise
from pathlib import Path

import hurray
import ml_dtypes
import numpy as np
import pytest
import safetensors
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from helpers import NUMERIC, assert_stored, buffer_bytes, convert, leaves, query, sample

NARROW = {
    "bfloat16": ml_dtypes.bfloat16,
    "float8_e4m3": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
}
PLAIN = {
    **{name: sample(name, at + 1, 3) for at, name in enumerate(NUMERIC)},
    "mask": sample("float32", 3, 5) > 0,
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.float32),
}
WEIGHTS = PLAIN | {name: sample("float32", 4, 5).astype(kind) for name, kind in NARROW.items()}
CUBE = sample("float64", 2, 3, 4)
ARRAYS = {
    "c_order": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "big_endian": CUBE.astype(">f4"),
    "big_endian_fortran": np.asfortranarray(sample("int16", 3, 5).astype(">i2")),
    "bool_fortran": np.asfortranarray(CUBE > 0),
    "complex64": (CUBE + 1j * CUBE[::-1]).astype("c8"),
    "complex128_big_endian": (CUBE + 1j * CUBE[::-1]).astype(">c16"),
}


def read_safetensors(path):
    return dict(safetensors.deserialize(Path(path).read_bytes()))


def assert_catalog_holds(path, arrays):
    table = query(f"SELECT name, shape, tensor_values(tensor) AS v FROM hurray_tensors('{path}')")
    assert sorted(table["name"].to_pylist()) == sorted(arrays)
    for row in table.to_pylist():
        array = arrays[row["name"]]
        flat = array.astype(complex if array.dtype.kind == "c" else float).ravel().view(float)
        assert (row["shape"], row["v"]) == (list(array.shape), flat.tolist()), row["name"]


def assert_same_array(actual, expected):
    actual, expected = (x.astype(x.dtype.newbyteorder("=")) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("route", [["a.hry"], ["a.hry", "b.parquet", "c.hry"]], ids="-".join)
def test_safetensors(route):
    metadata = {"format": "pt", "note": "naïve"}
    save_file(WEIGHTS, "in.safetensors", metadata)
    for source, destination in pairwise(["in.safetensors", *route, "out.safetensors"]):
        convert(source, destination)
    assert_catalog_holds(route[-1], WEIGHTS)
    loaded = hurray.load(route[-1])
    for name in [*NUMERIC, *NARROW]:
        assert loaded[name].dtype.name == name
        assert buffer_bytes(loaded[name]) == WEIGHTS[name].tobytes()
        assert loaded[name].statistics.value_max == pytest.approx(float(WEIGHTS[name].max()))
    assert read_safetensors("out.safetensors") == read_safetensors("in.safetensors")
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == metadata


@pytest.mark.parametrize("source", ["model", "model/model.safetensors.index.json"])
def test_sharded_safetensors(source):
    folder = Path("model")
    folder.mkdir()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: shards[at % 2] for at, name in enumerate(WEIGHTS)}
    expected = {}
    for shard in shards:
        part = {name: WEIGHTS[name] for name in WEIGHTS if weight_map[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
        expected |= read_safetensors(folder / shard)
    size = sum(array.nbytes for array in WEIGHTS.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text("{}")
    convert(source, "model.hry")
    convert("model.hry", "out.safetensors")
    assert read_safetensors("out.safetensors") == expected


@pytest.mark.parametrize("name", ARRAYS)
def test_npy(name):
    np.save("weights.npy", ARRAYS[name])
    convert("weights.npy", "mid.hry")
    assert_catalog_holds("mid.hry", {"weights": ARRAYS[name]})
    convert("mid.hry", "out.npy")
    assert_same_array(np.load("out.npy"), ARRAYS[name])


def test_npy_is_a_table_of_its_rows():
    np.save("emb.npy", CUBE)
    convert("emb.npy", "out.hry")
    assert_stored("out.hry", "emb", CUBE)
    assert leaves(query("SELECT emb FROM 'out.hry'")["emb"]).to_pylist() == CUBE.ravel().tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save):
    arrays = PLAIN | ARRAYS | {"layer.0/bias": CUBE[0, 0]}
    save("in.npz", **arrays)
    convert("in.npz", "mid.hry")
    assert_catalog_holds("mid.hry", arrays)
    convert("mid.hry", "out.npz")
    with np.load("out.npz") as back:
        assert back.files == list(arrays)
        for name, array in arrays.items():
            assert_same_array(back[name], array)


def test_real_checkpoint():
    original = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    route = [original, "a.hry", "b.parquet", "c.hry", "d.safetensors"]
    for source, destination in pairwise(route):
        convert(source, destination)
    with (
        safetensors.safe_open(original, "numpy") as expected,
        safetensors.safe_open(route[-1], "numpy") as actual,
    ):
        names = expected.keys()
        assert (actual.keys(), actual.metadata()) == (names, expected.metadata())
        for name in names:
            assert_same_array(actual.get_tensor(name), expected.get_tensor(name))
