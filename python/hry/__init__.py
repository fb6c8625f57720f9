"""SQL over Hurray tensor files, and conversion to and from Arrow and Parquet.

A path is a file, a directory, a glob or an ``s3://`` URL. Every function takes
``storage_options``, such as ``{"aws_region": "eu-west-1"}``, which win over the environment.
"""

from ._datafusion import register
from ._hry import ConflictError, Error, __version__
from ._index import Indexing, index
from ._query import Result, sql, tensors
from ._table import Table, open
from ._write import Compaction, Report, compact, convert, write

__all__ = [
    "Compaction",
    "ConflictError",
    "Error",
    "Indexing",
    "Report",
    "Result",
    "Table",
    "__version__",
    "compact",
    "convert",
    "index",
    "open",
    "register",
    "sql",
    "tensors",
    "write",
]
