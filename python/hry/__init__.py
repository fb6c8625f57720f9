"""SQL over Hurray tensor files, and conversion to and from Arrow and Parquet.

A path is a file, a directory, a glob or an ``s3://`` URL. Every function takes
``storage_options``, such as ``{"aws_region": "eu-west-1"}``, which win over the environment.
"""

from ._datafusion import register
from ._hry import Error, __version__
from ._query import Result, sql, tensors
from ._table import Table, open
from ._write import Report, convert, write

__all__ = [
    "Error",
    "Report",
    "Result",
    "Table",
    "__version__",
    "convert",
    "open",
    "register",
    "sql",
    "tensors",
    "write",
]
