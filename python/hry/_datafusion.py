"""Tables and functions for datafusion-python."""

from typing import TYPE_CHECKING

from . import _hry
from ._engine import StorageOptions, engine
from ._table import Table

if TYPE_CHECKING:
    from datafusion import Expr, SessionContext


class _Catalog:
    def __init__(self, native: _hry.Table) -> None:
        self.__datafusion_table_provider__ = native.provider


def register(context: "SessionContext", *, storage_options: StorageOptions = None) -> None:
    """Adds the tensor functions, ``read_hurray``, ``hurray_tensors`` and ``STORED AS HURRAY``.

    A :class:`Table` needs none of this to be given to ``context.register_table``.
    """
    from datafusion import AggregateUDF, ScalarUDF, udtf

    # Table functions that come in capsules get no filters, so these give their tables in Python.
    def read_hurray(path: "Expr", *tensors: "Expr") -> Table:
        names = [tensor.python_value().as_py() for tensor in tensors]
        return Table(path.python_value().as_py(), names, storage_options)

    def hurray_tensors(path: "Expr") -> _Catalog:
        return _Catalog(engine(storage_options).catalog(path.python_value().as_py()))

    for function in _hry.scalar_functions():
        context.register_udf(ScalarUDF.from_pycapsule(function))
    context.register_udaf(AggregateUDF.from_pycapsule(_hry.tensor_avg()))
    context.register_udtf(udtf(read_hurray, "read_hurray"))
    context.register_udtf(udtf(hurray_tensors, "hurray_tensors"))
    context.register_table_factory("HURRAY", engine(storage_options).table_factory())
