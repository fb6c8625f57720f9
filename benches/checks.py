"""Every engine's answer is compared with the source data before its time counts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset import NEIGHBOURS, QUERY_VECTOR, embeddings

# Engines sum in different orders, so rows this close may swap places.
TIE_TOLERANCE = 1e-6


class BenchmarkError(Exception):
    """An engine failed or gave a wrong answer."""


class TensorSummary(NamedTuple):
    has_nan: bool
    mean: float
    abs_max: float


def cosine_distances(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    query = np.array(QUERY_VECTOR)
    products = np.einsum("ij,j->i", vectors, query)
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return 1 - products / (norms * np.linalg.norm(query))


def nearest_ids(distances: NDArray[np.float64]) -> list[int]:
    """`distances` is indexed by id, and infinite for rows that a filter excludes."""
    nearest = np.argsort(distances)[:NEIGHBOURS]
    return nearest[np.isfinite(distances[nearest])].tolist()


def check_neighbours(engine: str, ids: list[int], distances: NDArray[np.float64]) -> None:
    expected = nearest_ids(distances)
    if not (
        len(ids) == len(set(ids)) == len(expected)
        and np.allclose(distances[ids], distances[expected], rtol=0, atol=TIE_TOLERANCE)
    ):
        raise BenchmarkError(f"{engine} found {ids}, but the nearest rows are {expected}")


def check_rows(engine: str, actual: pa.Table, expected: pa.Table) -> None:
    """Compare values and their order, but not the choice of string or list type."""
    if actual.column_names != expected.column_names or len(actual) != len(expected):
        raise BenchmarkError(
            f"{engine} gave {len(actual)} rows of {actual.column_names}, "
            f"not {len(expected)} of {expected.column_names}"
        )
    for name in expected.column_names:
        if name == "emb":
            equal = np.array_equal(embeddings(actual), embeddings(expected))
        else:
            equal = actual[name].cast(expected[name].type).equals(expected[name])
        if not equal:
            raise BenchmarkError(f"{engine} gave wrong values in column `{name}`")


def check_approximates(
    engine: str, actual: NDArray[np.float32], expected: NDArray[np.float32], tolerance: float
) -> None:
    if actual.shape != expected.shape:
        raise BenchmarkError(f"{engine} gave shape {actual.shape}, not {expected.shape}")
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise BenchmarkError(f"{engine} has a relative error of {error:.2g}, above {tolerance}")


def check_summaries(
    actual: Mapping[str, TensorSummary], expected: Mapping[str, TensorSummary]
) -> None:
    if actual.keys() != expected.keys():
        raise BenchmarkError(f"only one engine lists {sorted(actual.keys() ^ expected.keys())}")
    for name, summary in expected.items():
        # NumPy sums float32 in float32, so its mean is only this exact.
        tolerance = 1e-6 * summary.abs_max
        if actual[name].has_nan != summary.has_nan or not np.allclose(
            [actual[name].mean, actual[name].abs_max],
            [summary.mean, summary.abs_max],
            rtol=0,
            atol=tolerance,
            equal_nan=True,
        ):
            raise BenchmarkError(f"`{name}`: hry gave {actual[name]}, NumPy {summary}")
