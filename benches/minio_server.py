"""A throwaway MinIO server on loopback."""

import http.client
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

from checks import BenchmarkError

BUCKET = "bench"
HOST = "127.0.0.1"
REGION = "us-east-1"
ACCESS_KEY = "benchkey"
SECRET_KEY = "benchsecret"
START_TIMEOUT_SECONDS = 30


@contextmanager
def running_minio(binary: Path, scratch: Path) -> Iterator[dict[str, str]]:
    """Serve an empty `BUCKET`, point the AWS variables at it, and yield Lance's options."""
    port = free_port()
    options = {
        "aws_access_key_id": ACCESS_KEY,
        "aws_secret_access_key": SECRET_KEY,
        "aws_region": REGION,
        "aws_endpoint_url": f"http://{HOST}:{port}",
        "aws_allow_http": "true",
    }
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        data = Path(home, "data")
        # MinIO takes each top-level directory for a bucket.
        (data / BUCKET).mkdir(parents=True)
        with subprocess.Popen(
            [binary, "server", data, "--address", f"{HOST}:{port}", "--quiet"],
            stdout=subprocess.DEVNULL,
            env={
                "HOME": home,
                "MINIO_ROOT_USER": ACCESS_KEY,
                "MINIO_ROOT_PASSWORD": SECRET_KEY,
                "MINIO_SITE_REGION": REGION,
                "MINIO_UPDATE": "off",
                "MINIO_CALLHOME_ENABLE": "off",
                "MINIO_BROWSER": "off",
            },
        ) as server:
            try:
                wait_until_ready(server, port)
                with mock.patch.dict(os.environ, client_environment(options), clear=True):
                    yield options
            finally:
                server.kill()


def client_environment(options: dict[str, str]) -> dict[str, str]:
    """The caller's own AWS settings and proxies must not send a request elsewhere."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("AWS_") and not name.upper().endswith("_PROXY")
    }
    settings = {name.upper(): value for name, value in options.items()}
    return inherited | settings | {"AWS_EC2_METADATA_DISABLED": "true"}


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        return listener.getsockname()[1]


def wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=1)) as probe:
            # Unlike `ready`, `cluster` succeeds only once the server accepts writes.
            probe.request("GET", "/minio/health/cluster")
            if probe.getresponse().status == http.HTTPStatus.OK:
                return
        time.sleep(0.1)
    raise BenchmarkError("MinIO did not start")
