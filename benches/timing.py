"""Medians of repeated work, and the records that hold them."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

QUERY_REPEATS = 15
MINIMUM_REPEATS = 3
# Slow queries stop repeating after this long, which keeps a full run to a few minutes.
QUERY_BUDGET_SECONDS = 3.0

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Comparison:
    """One row of the report. Times are medians in seconds."""

    work: str
    hry: float
    hry_process: float | None
    peers: dict[str, float]
    baseline: str
    goal: float

    @property
    def ratio(self) -> float:
        return self.peers[self.baseline] / self.hry

    @property
    def meets_goal(self) -> bool:
        return self.ratio >= self.goal


def time_query(query: Callable[[], Answer]) -> tuple[float, Answer]:
    """Return the median time and the answer, after one run that warms the caches."""
    answer = query()
    samples: list[float] = []
    while len(samples) < MINIMUM_REPEATS or (
        len(samples) < QUERY_REPEATS and sum(samples) < QUERY_BUDGET_SECONDS
    ):
        start = time.perf_counter()
        answer = query()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples), answer


def time_conversion(convert: Callable[[Path], object], output: Path) -> float:
    """Return the median time to write `output` and have it on the disk."""
    samples = []
    for _ in range(MINIMUM_REPEATS):
        remove(output)
        # Earlier write-back must not compete with this run's.
        os.sync()
        start = time.perf_counter()
        convert(output)
        sync_to_disk(output)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def sync_to_disk(output: Path) -> None:
    for path in [*output.rglob("*"), output, output.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
