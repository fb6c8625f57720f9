"""Real vectors, split into the rows of a table and queries that are not among them."""

import gzip
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open

Vectors = NDArray[np.float32]

QUERIES = 1000
IDX_HEADER_BYTES = 16


def load(source: str) -> Vectors:
    """From a NumPy file, from gzipped images in the format of MNIST, or a model's token table."""
    if source.endswith(".gz"):
        pixels = np.frombuffer(gzip.decompress(Path(source).read_bytes()), np.uint8)
        return pixels[IDX_HEADER_BYTES:].reshape(-1, 28 * 28).astype(np.float32)
    if Path(source).is_file():
        return np.asarray(np.load(source), np.float32)
    with safe_open(hf_hub_download(source, "model.safetensors"), "numpy") as model:
        names = model.keys()
        table = next(name for name in names if name.endswith("word_embeddings.weight"))
        return np.asarray(model.get_tensor(table), np.float32)


def split(vectors: Vectors) -> tuple[Vectors, Vectors]:
    """Zero vectors are left out, as the engines disagree on their cosines."""
    vectors = vectors[vectors.any(axis=1)]
    picked = np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)
    return np.delete(vectors, picked, axis=0), vectors[picked]


def unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)
