"""Tests of the `hry` binary against independent tools.

HRY names the binary, HRY_CORPUS the folder that holds `hurray/` and `parquet/`, and HRY_MINIO the
MinIO server binary.
"""

import os

import pytest

# Libraries read these when they are imported.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
