"""Runs and times the `hry` binary."""

import json
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from checks import BenchmarkError
from timing import QUERY_REPEATS, time_query

ELAPSED = re.compile(rb"^Elapsed: ([0-9.]+) ms$", re.MULTILINE)


@dataclass(frozen=True)
class Hry:
    binary: Path

    def version(self) -> str:
        return self._run("--version").stdout.decode().strip()

    def convert(self, source: Path | str, destination: Path | str, *options: str) -> None:
        self._run("convert", str(source), str(destination), *options)

    def read_table(self, path: Path) -> pa.Table:
        output = self._run("sql", f"SELECT * FROM {quote(path)}", "--format", "arrow").stdout
        table = arrow_rows(output)
        # A query without ORDER BY promises no order, and pyarrow cannot reorder string views.
        labels = table["label"].cast(pa.string())
        return table.set_column(table.column_names.index("label"), "label", labels).sort_by("id")

    def time_process(self, query: str, output_format: str) -> tuple[float, bytes]:
        """Return the median time from start to exit of one `hry sql`, and what it printed."""
        return time_query(lambda: self._run("sql", query, "--format", output_format).stdout)

    def time_statement(self, query: str, output_format: str) -> float:
        """Return the median time to parse, plan, run and print in a process that is running."""
        statements = 1 + QUERY_REPEATS
        with tempfile.NamedTemporaryFile("w", suffix=".sql") as script:
            script.write(f"{query};\n" * statements)
            script.flush()
            log = self._run("sql", "-f", script.name, "--format", output_format, "--timing").stderr
        milliseconds = [float(elapsed) for elapsed in ELAPSED.findall(log)]
        if len(milliseconds) != statements:
            raise BenchmarkError(f"hry timed {len(milliseconds)} of {statements} statements")
        # The first run warms the caches, as it does for the peers.
        return statistics.median(milliseconds[1:]) / 1000

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        process = subprocess.run(
            [self.binary, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if process.returncode != 0:
            cause = process.stderr.decode(errors="replace").strip()
            raise BenchmarkError(f"hry {arguments[0]} exited with {process.returncode}: {cause}")
        return process


def quote(text: Path | str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def json_rows(output: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output.splitlines()]


def arrow_rows(output: bytes) -> pa.Table:
    return pa.ipc.open_stream(output).read_all()
