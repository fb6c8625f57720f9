"""Compares `hry`, which the variable HRY names, with DuckDB on random queries."""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from .queries import FORMATS, generate
from .verdicts import Verdict, outcomes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the tables and the queries")
    parser.add_argument("--queries", type=int, default=1000, help="how many to run")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run just these queries")
    parser.add_argument("--format", choices=FORMATS, help="read every table in this format")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the data files here")
    parser.add_argument("--verbose", action="store_true", help="also show what is not a fault")
    return parser.parse_args()


def run(arguments: argparse.Namespace, folder: Path) -> int:
    numbers = arguments.only or range(arguments.queries)
    queries = [generate(arguments.seed, number) for number in numbers]
    if arguments.format:
        queries = [replace(query, format=arguments.format) for query in queries]
    counts: Counter[Verdict] = Counter()
    for outcome in outcomes(arguments.seed, queries, folder):
        counts[outcome.verdict] += 1
        if outcome.is_fault or (arguments.verbose and outcome.verdict != Verdict.AGREED):
            print(outcome.report(arguments.seed), flush=True)
    print(", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict))
    return 1 if counts[Verdict.REFUSED] or counts[Verdict.DIFFERED] else 0


def main() -> int:
    arguments = parse_arguments()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        return run(arguments, arguments.keep.resolve())
    with tempfile.TemporaryDirectory() as folder:
        return run(arguments, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
