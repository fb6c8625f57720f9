"""The results as a Markdown table and as a chart."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from dataset import DIMENSIONS
from timing import Comparison

PEER_PACKAGES = ["duckdb", "pylance", "pyarrow", "safetensors", "numpy"]
TIMES = "\N{MULTIPLICATION SIGN}"


def markdown_table(comparisons: list[Comparison]) -> str:
    lines = [
        "| Work | hry | hry, whole process | Peers | Ratio | Goal |",
        "|---|--:|--:|---|---|---|",
    ]
    for row in comparisons:
        cells = [
            row.work,
            milliseconds(row.hry),
            milliseconds(row.hry_process) if row.hry_process else "",
            "; ".join(f"{peer} {milliseconds(seconds)}" for peer, seconds in row.peers.items()),
            f"**{row.ratio:.2f}{TIMES}** {row.baseline}",
            f"{row.goal:g}{TIMES}, {'met' if row.meets_goal else 'missed'}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.001 else 1 if seconds < 0.1 else 0}f} ms"


def conditions(rows: int, hry_version: str) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ", ".join(f"{package} {version(package)}" for package in PEER_PACKAGES)
    return (
        f"- Data: {rows:,} rows of float32[{DIMENSIONS}]; medians with a warm cache\n"
        f"- Hardware: {processor()}, {cores} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}\n"
        f"- Versions: {hry_version}, {packages}, Python {platform.python_version()}"
    )


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown processor"


def write_chart(comparisons: list[Comparison], path: Path) -> None:
    positions = range(len(comparisons))
    figure = Figure(figsize=(8, 1 + 0.4 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    axes.barh(positions, [row.ratio for row in comparisons], height=0.6, color="#3b78b5")
    axes.scatter(
        [row.goal for row in comparisons], positions, s=260, marker="|", color="black", label="Goal"
    )
    for position, row in enumerate(comparisons):
        axes.annotate(
            f"{row.ratio:.1f}{TIMES} {row.baseline}",
            (max(row.ratio, row.goal), position),
            xytext=(6, 0),
            textcoords="offset points",
            verticalalignment="center",
        )
    axes.set_yticks(positions, [row.work for row in comparisons])
    axes.invert_yaxis()
    # The labels need room to the right of the longest bar.
    axes.set_xlim(0, 1.5 * max(max(row.ratio, row.goal) for row in comparisons))
    axes.set_xlabel("Times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", frameon=False)

    path.parent.mkdir(parents=True, exist_ok=True)
    # Text as text, fixed ids and no date keep the file small and its diffs readable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hry"}):
        figure.savefig(path, metadata={"Date": None})
