"""Times a catalog query over 1,000 files, and a scan, with 30 ms added to each S3 request.

python benches/latency.py --hry target/release/hry --minio PATH
"""

import argparse
import asyncio
import os
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from checks import BenchmarkError
from hry_command import Hry, json_rows
from minio_server import BUCKET, HOST, free_port, running_minio

DELAY_SECONDS = 0.03
FILES, ROWS = 1000, 200_000


async def relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    try:
        while data := await source.read(1 << 20):
            await asyncio.sleep(delay)
            sink.write(data)
            await sink.drain()
    except ConnectionError:
        pass
    sink.close()


async def delay_requests(port: int, server_port: int | None) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection(HOST, server_port, limit=1 << 22)
        await asyncio.gather(relay(reader, requests, DELAY_SECONDS), relay(replies, writer, 0))

    await (await asyncio.start_server(connect, HOST, port, backlog=1024)).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hry", type=Path, required=True)
    parser.add_argument("--minio", type=Path, required=True)
    arguments = parser.parse_args()
    hry, root = Hry(arguments.hry), f"s3://{BUCKET}"
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_minio(arguments.minio, Path(scratch)) as options,
    ):
        source = Path(scratch, "t.parquet")
        vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 384), np.float32))
        pq.write_table(pa.table({"part": np.arange(ROWS) % FILES, "emb": vectors}), source)
        hry.convert(source, f"{root}/many/", "--partition-by", "part")
        hry.convert(source, f"{root}/one.hry")

        port, direct = free_port(), options["aws_endpoint_url"]
        proxy = delay_requests(port, urlsplit(direct).port)
        threading.Thread(target=asyncio.run, args=[proxy], daemon=True).start()
        for work, query in {
            f"{FILES:,} footers": f"sum(elements) AS n FROM hurray_tensors('{root}/many/')",
            "Scan of 307 MB": f"sum(tensor_sum(emb)) AS n FROM '{root}/one.hry'",
        }.items():
            times = []
            for endpoint in [direct, f"http://{HOST}:{port}"]:
                os.environ["AWS_ENDPOINT_URL"] = endpoint
                seconds, output = hry.time_process(f"SELECT {query}", "json")
                if json_rows(output) != [{"n": ROWS * 384}]:
                    raise BenchmarkError(f"{work}: {output!r}")
                times.append(seconds * 1e3)
            print(f"{work}: {times[0]:.0f} ms direct, {times[1]:.0f} ms with the delay")


if __name__ == "__main__":
    main()
