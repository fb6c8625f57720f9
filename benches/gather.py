"""Times a gather by observation id beside NumPy indexing with a dictionary of ids."""

import statistics
import subprocess
import sys
import time

import numpy as np

ROWS, VALUES = 1_000_000, 128


def main() -> None:
    command = sys.argv[1:] or ["cargo", "bench", "--quiet", "--bench", "gather"]
    ours, first = map(float, subprocess.check_output(command).split())

    data = np.arange(ROWS, dtype=np.float32).repeat(VALUES).reshape(ROWS, VALUES)
    positions = {f"observation-{row}": row for row in range(ROWS)}
    random, times = np.random.default_rng(0), []
    for _ in range(201):
        rows = random.integers(ROWS, size=1000)
        ids, start = [f"observation-{row}" for row in rows], time.perf_counter()
        gathered = data[[positions[name] for name in ids]]
        times.append((time.perf_counter() - start) * 1e3)
        assert gathered[0, 0] == rows[0]
    theirs = statistics.median(times)
    print(f"hry {ours:.3f} ms (the first, with indexing, {first:.0f} ms); NumPy {theirs:.3f} ms")


if __name__ == "__main__":
    main()
