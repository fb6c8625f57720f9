"""Time hry beside DuckDB, Lance, pyarrow and NumPy, and print the ratios as Markdown.

    pip install -r benches/requirements.txt ./python
    python benches/compare.py --hry target/release/hry

Queries are timed inside a running process, for hry as for its peers. Conversions and checkpoint
statistics count hry's whole process. A wrong answer gives exit status 1; a missed goal does not.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import report
from checks import BenchmarkError
from dataset import LOOKUP_ROWS
from hry_command import Hry
from python_workloads import PYTHON_WORKLOADS
from workloads import COMMAND_WORKLOADS, Bench

WORKLOADS = COMMAND_WORKLOADS | PYTHON_WORKLOADS
DEFAULT_DIRECTORY = Path(__file__).resolve().parents[1] / "target" / "compare"


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def workload_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"`{name}` is not one of {', '.join(WORKLOADS)}")
    return list(dict.fromkeys(names))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hry", type=existing_file, required=True, help="a release build of hry")
    parser.add_argument(
        "--dir",
        type=Path,
        default=DEFAULT_DIRECTORY,
        help="where data is generated and kept: about 6 GB on a disk (default: target/compare)",
    )
    parser.add_argument("--rows", type=int, default=500_000, help="default: %(default)s")
    parser.add_argument(
        "--only", type=workload_names, metavar="NAME,...", help=f"any of {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--minio", type=existing_file, help="the MinIO server binary, for s3")
    parser.add_argument("--chart", type=Path, help="write a chart of the ratios to this SVG file")

    arguments = parser.parse_args()
    if arguments.rows < LOOKUP_ROWS:
        parser.error(f"--rows must be at least {LOOKUP_ROWS}")
    if arguments.only is None:
        arguments.only = [name for name in WORKLOADS if name != "s3" or arguments.minio]
    elif "s3" in arguments.only and not arguments.minio:
        parser.error("the s3 workload needs --minio")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    hry = Hry(arguments.hry)
    conditions = report.conditions(arguments.rows, hry.version())
    cache = arguments.dir.resolve()
    cache.mkdir(parents=True, exist_ok=True)

    comparisons = []
    with tempfile.TemporaryDirectory(prefix="run-", dir=cache) as scratch:
        bench = Bench(hry, arguments.rows, cache, Path(scratch), arguments.minio)
        for name in arguments.only:
            print(f"Running {name}", file=sys.stderr)
            try:
                comparisons.append(WORKLOADS[name](bench))
            except BenchmarkError as error:
                print(f"error: {name}: {error}", file=sys.stderr)

    print(report.markdown_table(comparisons), conditions, sep="\n\n")
    if len(comparisons) < len(arguments.only):
        return 1
    if arguments.chart:
        report.write_chart(comparisons, arguments.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
