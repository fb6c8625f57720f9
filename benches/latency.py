"""Times a catalog query over 1,000 files, and a scan, with 30 ms added to each S3 request.

python benches/latency.py --hry target/release/hry --minio PATH
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from checks import BenchmarkError
from hry_command import Hry, json_rows
from minio_server import BUCKET, running_minio
from slow_network import delayed

FILES, ROWS = 1000, 200_000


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

        direct = options["aws_endpoint_url"]
        slow = delayed(direct)
        for work, query in {
            f"{FILES:,} footers": f"sum(elements) AS n FROM hurray_tensors('{root}/many/')",
            "Scan of 307 MB": f"sum(tensor_sum(emb)) AS n FROM '{root}/one.hry'",
        }.items():
            times = []
            for endpoint in [direct, slow]:
                os.environ["AWS_ENDPOINT_URL"] = endpoint
                seconds, output = hry.time_process(f"SELECT {query}", "json")
                if json_rows(output) != [{"n": ROWS * 384}]:
                    raise BenchmarkError(f"{work}: {output!r}")
                times.append(seconds * 1e3)
            print(f"{work}: {times[0]:.0f} ms direct, {times[1]:.0f} ms with the delay")


if __name__ == "__main__":
    main()
