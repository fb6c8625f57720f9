"""One native engine for each process and each set of storage settings."""

import os
from collections.abc import Mapping

from ._hry import Engine

Path = str | os.PathLike[str]
StorageOptions = Mapping[str, str] | None

_CLOUD_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_")
_engines: dict[object, Engine] = {}


def engine(storage_options: StorageOptions) -> Engine:
    options = dict(storage_options or {})
    # Clients read the environment once, and a forked process has none of its parent's threads.
    cloud = [(name, os.environ[name]) for name in os.environ if name.startswith(_CLOUD_PREFIXES)]
    key = (os.getpid(), frozenset(options.items()), frozenset(cloud))
    if key not in _engines:
        _engines[key] = Engine(options)
    return _engines[key]
