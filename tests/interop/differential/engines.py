"""Giving both engines the same tables, and getting their answers."""

import subprocess
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import helpers

from . import dialects
from .queries import Query
from .tables import BIG, MID, SMALL, TABLES, TINY, Table

PATHS = {
    "hurray": "{}.hry",
    "parquet": "{}.parquet",
    "hurray-hive": "{}-hurray/",
    "parquet-hive": "{}-parquet/",
}
MIXED = {BIG: "hurray", MID: "parquet", SMALL: "hurray-hive", TINY: "parquet-hive"}

# A script that takes longer than this, in seconds, has a query that hangs.
PATIENCE = 120
LONGEST_MESSAGE = 400


@dataclass(frozen=True)
class Failure:
    message: str


class Invalid(Failure):
    """DuckDB does not understand the query."""


Answer = pa.Table | Failure


def path_of(table: Table, format: str) -> str:
    return PATHS[MIXED[table] if format == "mixed" else format].format(table.name)


def position_column(format: str) -> str:
    return "position_in_" + format.replace("-", "_")


class Hry:
    def __init__(self, folder: Path, data: dict[Table, pa.Table]) -> None:
        self.folder = folder
        for table, rows in data.items():
            self.write(table, rows)

    def write(self, table: Table, rows: pa.Table) -> None:
        paths = {format: self.folder / path_of(table, format) for format in PATHS}
        group_size = table.rows // 6 + 1
        pq.write_table(rows, paths["parquet"], row_group_size=group_size)
        pq.write_to_dataset(
            rows,
            paths["parquet-hive"],
            partition_cols=["part"],
            basename_template="part-{i}.parquet",
            existing_data_behavior="delete_matching",
            row_group_size=group_size // 2 + 1,
            use_threads=False,
        )
        helpers.convert(paths["parquet"], paths["hurray"], "--overwrite")
        helpers.convert(
            paths["parquet"], paths["hurray-hive"], "--overwrite", "--partition-by=part"
        )

    def scan_order(self, table: Table, format: str) -> pa.ChunkedArray:
        path = helpers.quote(self.folder / path_of(table, format))
        return helpers.query(f"SELECT id FROM {path}")["id"]

    @staticmethod
    def settings(query: Query) -> str:
        text = f"SET datafusion.execution.target_partitions = {query.partitions};"
        if query.zone:
            text += f" SET datafusion.execution.time_zone = '{query.zone}';"
        return text

    @staticmethod
    def spell(query: Query) -> str:
        names = {table.name: f"'{path_of(table, query.format)}'" for table in TABLES}
        return query.template.format(**dialects.HRY, **names, then_position="")

    def answers(self, queries: list[Query]) -> dict[Query, Answer]:
        """Queries with the same settings share a process, until one of them fails."""
        scripts = defaultdict(list)
        for query in queries:
            scripts[self.settings(query)].append(query)
        answers: dict[Query, Answer] = {}
        for pending in scripts.values():
            while pending:
                answered = self.run(pending)
                answers.update(zip(pending, answered, strict=False))
                pending = pending[len(answered) :]
        return answers

    def run(self, queries: list[Query]) -> list[Answer]:
        """The answers up to and including the first failure."""
        settings = self.settings(queries[0])
        output, log, problem = self.execute(settings + ";\n".join(map(self.spell, queries)))
        # A query can fail after it has printed rows, so only its timing shows that it finished.
        lines = log.splitlines()
        finished = sum(line.startswith("Elapsed:") for line in lines) - settings.count(";")
        if finished < 0 and len(queries) > 1:
            # One syntax error stops a script before it starts.
            return self.run(queries[: len(queries) // 2])
        reader = pa.BufferReader(output)
        answers: list[Answer] = [pa.ipc.open_stream(reader).read_all() for _ in range(finished)]
        if problem:
            causes = [line for line in lines if not line.startswith("Elapsed:")]
            message = textwrap.shorten(" ".join(causes), LONGEST_MESSAGE)
            answers.append(Failure(f"{message} ({problem})"))
        return answers

    def execute(self, script: str) -> tuple[bytes, str, str | None]:
        """Standard output, standard error, and how the process failed if it did."""
        try:
            done = subprocess.run(
                [helpers.setting("HRY"), "sql", "--format", "arrow", "--timing"],
                input=script.encode(),
                cwd=self.folder,
                env={"AWS_EC2_METADATA_DISABLED": "true"},
                capture_output=True,
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired as expired:
            return expired.stdout or b"", (expired.stderr or b"").decode(), "timed out"
        problem = f"status {done.returncode}" if done.returncode else None
        return done.stdout, done.stderr.decode(), problem


class DuckDB:
    """Its tables are in memory, because its own pruning of Parquet can lose NaN."""

    def __init__(self, data: dict[Table, pa.Table], hry: Hry) -> None:
        self.connection = helpers.duck()
        self.connection.execute("SET threads = 1")
        for macro in dialects.MACROS:
            self.connection.execute(macro)
        for table, rows in data.items():
            self.load(table, rows, hry)

    def load(self, table: Table, rows: pa.Table, hry: Hry) -> None:
        for format in [*PATHS, "mixed"]:
            # A single file keeps the order of its rows, but a partitioned write need not.
            is_folder = path_of(table, format).endswith("/")
            order = hry.scan_order(table, format) if is_folder else rows["id"]
            positions = pc.index_in(rows["id"], order.combine_chunks())
            rows = rows.append_column(position_column(format), positions)
        self.connection.register("loaded", rows)
        # Its other units have fewer functions and casts, and these hold every value.
        types = "ts::TIMESTAMP AS ts, tz::TIMESTAMPTZ AS tz, emb::DOUBLE[] AS emb"
        self.connection.execute(
            f"CREATE TABLE {table.name} AS SELECT * REPLACE ({types}) FROM loaded"
        )
        self.connection.unregister("loaded")

    @staticmethod
    def spell(query: Query, dialect: dict[str, str] = dialects.DUCKDB) -> str:
        names = {table.name: table.name for table in TABLES}
        position = f", {position_column(query.format)}"
        return query.template.format(**dialect, **names, then_position=position)

    def answer(self, query: Query, widened: bool = False, optimized: bool = True) -> Answer:
        self.connection.execute(f"SET TimeZone = '{query.zone or 'UTC'}'")
        self.connection.execute(f"PRAGMA {'enable' if optimized else 'disable'}_optimizer")
        text = self.spell(query, dialects.WIDENED if widened else dialects.DUCKDB)
        try:
            return self.connection.sql(text).to_arrow_table()
        except (duckdb.OutOfRangeException, duckdb.ConversionException) as error:
            return Failure(str(error))
        except duckdb.Error as error:
            return Invalid(str(error))
