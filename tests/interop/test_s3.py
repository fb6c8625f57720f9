"""Conversions and queries against a real S3 server: MinIO on loopback."""

import multiprocessing
import socket
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import hry as package
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datafusion import SessionContext
from pyarrow.fs import FileSelector, S3FileSystem

from helpers import (
    assert_stored,
    assert_tensor_column,
    convert,
    error_of,
    hry,
    leaves,
    query,
    sample,
    setting,
    sql,
    tensors,
)

SENTENCES = Path(__file__).resolve().parents[2] / "fixtures" / "sentences.parquet"
KEY, SECRET, REGION = "testkey", "testsecret", "us-east-1"


def is_ready(address):
    try:
        with closing(HTTPConnection(address, timeout=5)) as connection:
            connection.request("GET", "/minio/health/ready")
            return connection.getresponse().status == 200
    except OSError:
        return False


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {
        "HOME": str(folder / "home"),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_SITE_REGION": REGION,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [setting("HRY_MINIO"), "server", folder / "data", "--address", address, "--quiet"]
    with subprocess.Popen(command, env=env) as server:
        try:
            deadline = time.monotonic() + 60
            while not is_ready(address):
                assert server.poll() is None and time.monotonic() < deadline, "MinIO did not start"
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture(scope="session")
def s3(endpoint):
    s3 = S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    s3.create_dir("data")
    return s3


@pytest.fixture
def env(endpoint, s3):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
    }


def download(s3, key):
    with s3.open_input_stream(key) as stream:
        return stream.read()


def embeddings(table):
    return leaves(table["emb"]).to_numpy().reshape(table.num_rows, -1)


def test_round_trip(s3, env):
    expected = pq.read_table(SENTENCES)
    pq.write_table(expected, "data/trip/in.parquet", filesystem=s3)
    convert("s3://data/trip/in.parquet", "s3://data/trip/mid.hry", env=env)
    convert("s3://data/trip/mid.hry", "s3://data/trip/back.parquet", env=env)
    convert("s3://data/trip/mid.hry", "back.parquet", env=env)
    for back in (
        pq.read_table("back.parquet"),
        pq.read_table("data/trip/back.parquet", filesystem=s3),
    ):
        assert back.drop_columns("emb") == expected.drop_columns("emb")
        assert_tensor_column(back["emb"], embeddings(expected))
    Path("mid.hry").write_bytes(download(s3, "data/trip/mid.hry"))
    assert_stored("mid.hry", "emb", embeddings(expected))


@pytest.mark.parametrize("path", ["sentences.hry", "s3://data/search/sentences.hry"])
def test_search_finds_sensible_neighbours(env, path):
    convert(SENTENCES, path, env=env)
    table = pq.read_table(SENTENCES)
    vectors, needles = embeddings(table), [0, 20, 31, 70]
    statements = [
        f"SELECT id, topic FROM '{path}' ORDER BY cosine_distance(emb, {needle.tolist()}) LIMIT 3"
        for needle in vectors[needles]
    ]
    for at, found in zip(needles, sql(*statements, env=env), strict=True):
        # The embeddings have unit length, so the inner product ranks as the cosine does.
        assert found["id"].to_pylist() == np.argsort(-vectors @ vectors[at])[:3].tolist()
        assert found["topic"].to_pylist() == [table["topic"][at].as_py()] * 3


def test_directory_and_glob(s3, env):
    convert(SENTENCES, "s3://data/topics/", "--partition-by", "topic", env=env)
    convert("s3://data/topics/", "s3://data/export/", env=env)
    expected = pq.read_table(SENTENCES, columns=["id", "topic", "text"])
    everything, some = sql(
        "SELECT id, topic, text FROM read_hurray('s3://data/topics/') ORDER BY id",
        "SELECT id FROM read_hurray('s3://data/topics/topic=p*/*.hry') ORDER BY id",
        env=env,
    )
    assert everything.to_pylist() == expected.to_pylist()
    assert some["id"].to_pylist() == [
        row["id"] for row in expected.to_pylist() if row["topic"].startswith("p")
    ]
    exported = pq.read_table("data/export", filesystem=s3, columns=expected.column_names)
    assert exported.sort_by("id").to_pylist() == expected.to_pylist()


def test_nothing_is_replaced_without_overwrite(s3, env):
    url = "s3://data/kept/x.hry"
    pq.write_table(pa.table({"x": [1, 2]}), "small.parquet")
    convert(SENTENCES, url, env=env)
    before = download(s3, "data/kept/x.hry")
    message = error_of("convert", "small.parquet", url, env=env)
    assert "kept/x.hry" in message and "--overwrite" in message
    assert download(s3, "data/kept/x.hry") == before
    convert("small.parquet", url, "--overwrite", env=env)
    assert query(f"SELECT * FROM '{url}'", env=env).to_pydict() == {"x": [1, 2]}
    assert [file.base_name for file in s3.get_file_info(FileSelector("data/kept"))] == ["x.hry"]


def test_missing_object_is_an_error_that_names_it(env):
    assert "absent.hry" in error_of("convert", "s3://data/absent.hry", "out.parquet", env=env)
    assert not Path("out.parquet").exists()


def test_multipart_upload(s3, env):
    array = sample("float64", 5000, 1024)
    table = pa.table({"id": range(5000), "emb": tensors(array)})
    pq.write_table(table, "in.parquet", use_dictionary=False, compression="none")
    convert("in.parquet", "s3://data/large.hry", env=env)
    with s3.open_input_stream("data/large.hry") as stream:
        # Only a multipart upload has a part count in its ETag.
        assert b"-" in stream.metadata()["ETag"]
        Path("large.hry").write_bytes(stream.read())
    assert_stored("large.hry", "emb", array)
    hry("verify", "s3://data/large.hry", status=0, env=env)
    last = query("SELECT emb FROM 's3://data/large.hry' WHERE id = 4999", env=env)
    assert_tensor_column(last["emb"], array[-1:])


def test_python_reads_and_writes_here_and_in_forked_workers(env):
    options = {name.lower(): value for name, value in env.items()}
    vectors = np.arange(4000, dtype=np.float32).reshape(1000, 4)
    columns = {"id": np.arange(1000), "v": vectors}
    package.write("s3://data/python/", columns, storage_options=options)
    table = package.open("s3://data/python/", storage_options=options)
    assert np.array_equal(table.numpy("v"), vectors)

    context = SessionContext()
    context.register_table("t", table)
    assert context.sql("SELECT v FROM t WHERE id = 1").to_pydict() == {"v": [[4, 5, 6, 7]]}

    fork = multiprocessing.get_context("fork")
    ids = fork.Queue()
    worker = fork.Process(target=lambda: ids.put(table.take([7])["id"].to_pylist()), daemon=True)
    worker.start()
    assert ids.get(timeout=60) == [7]
    assert table.take([8])["id"].to_pylist() == [8]
