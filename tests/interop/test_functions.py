"""SQL functions against NumPy, on every form that a tensor can take."""

import hurray
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import convert, error_of, json_rows, lists, quote, sample, sql, tensors

T, U = (sample("float32", 4, 2, 3, 4, seed=seed) for seed in (1, 2))
T[0, 0, 1] = 0
SPECIAL = T.copy()
SPECIAL[1, 0, 2, 1], SPECIAL[2, 1, 0, 3] = np.nan, -np.inf
DATA = {"t": T, "u": U, "special": SPECIAL, "whole": sample("int16", *T.shape)}

REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "abs_max": lambda x, axis: np.abs(x).max(axis),
    "argmax": np.argmax,
    "norm": lambda x, axis: np.sqrt(np.square(x).sum(axis)),
    "nnz": np.count_nonzero,
    "has_nan": lambda x, axis: np.isnan(x).any(axis),
    "has_inf": lambda x, axis: np.isinf(x).any(axis),
}
DISTANCES = {
    "cosine_distance": lambda a, b: 1 - np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b),
    "inner_product": np.vdot,
    "array_distance": lambda a, b: np.linalg.norm(a - b),
}
OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
BUILDERS = {
    "tensor": tensors,
    "nested_list": lists,
    "list": lists,
    "fixed_size_list": lambda array: tensors(array).storage,
}


def assert_close(actual, expected, context):
    actual, expected = np.array(actual, np.float64), np.array(expected, np.float64)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=context, strict=True)


class Source:
    """DATA in one form: a relation with a row for each tensor, and the same in float64."""

    def __init__(self, form, folder):
        self.form, self.flat = form, form in ("list", "fixed_size_list")
        arrays = {name: x.reshape(4, -1) if self.flat else x for name, x in DATA.items()}
        self.data = {name: array.astype(np.float64) for name, array in arrays.items()}
        if form == "catalog":
            catalogs = {}
            for name, array in arrays.items():
                path = str(folder / f"{name}.hry")
                hurray.save(path, {str(at): hurray.from_numpy(x) for at, x in enumerate(array)})
                catalogs[name] = f"hurray_tensors({quote(path)}) of_{name}"
            select = ", ".join(f"of_{name}.tensor AS {name}" for name in DATA)
            joined = catalogs.pop("t")
            for name, catalog in catalogs.items():
                joined += f" JOIN {catalog} ON of_{name}.name = of_t.name"
            self.relation = f"(SELECT of_t.name AS id, {select} FROM {joined})"
        else:
            columns = {name: BUILDERS[form](array) for name, array in arrays.items()}
            pq.write_table(pa.table({"id": range(4), **columns}), folder / "data.parquet")
            convert(folder / "data.parquet", folder / "data.hry")
            self.relation = quote(folder / "data.hry")

    def check(self, cases):
        """Compares each expression with its expected result for each row, and returns them."""
        statements = []
        for call, rows in cases.items():
            parts = f"tensor_values({call}) AS v, tensor_shape({call}) AS shape"
            select = parts if np.ndim(rows[0]) else f"{call} AS v"
            statements.append(f"SELECT {select} FROM {self.relation} ORDER BY id")
        tables = dict(zip(cases, sql(*statements), strict=True))
        for call, rows in cases.items():
            if np.ndim(rows[0]):
                assert tables[call]["shape"].to_pylist() == [list(x.shape) for x in rows], call
                rows = [row.ravel() for row in rows]
            assert tables[call]["v"].null_count == 0, call
            assert_close(tables[call]["v"].to_pylist(), rows, call)
        return {call: table["v"] for call, table in tables.items()}


@pytest.fixture(scope="module", params=[*BUILDERS, "catalog"])
def source(request, tmp_path_factory):
    return Source(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(source, name):
    calls = [("t", None), ("special", None), ("whole", None)]
    calls += [] if source.flat else [("t", 0), ("special", 1), ("whole", 2)]
    cases = {}
    for column, axis in calls:
        arguments = column if axis is None else f"{column}, {axis}"
        rows = [REDUCTIONS[name](row, axis) for row in source.data[column]]
        cases[f"tensor_{name}({arguments})"] = rows
    result = source.check(cases)[f"tensor_{name}(t)"]
    if name.startswith("has_"):
        assert result.type == pa.bool_()
    elif name in ("argmax", "nnz"):
        assert result.type == pa.int64()
    elif name in ("sum", "mean", "std", "norm") or source.form == "catalog":
        assert result.type == pa.float64()


def test_distances(source):
    pairs = list(zip(source.data["t"], source.data["u"], strict=True))
    cases = {f"{name}(t, u)": [f(a, b) for a, b in pairs] for name, f in DISTANCES.items()}
    needle = source.data["u"][0]
    for name, f in DISTANCES.items():
        cases[f"{name}(t, {needle.tolist()})"] = [f(a, needle) for a, _ in pairs]
    assert {column.type for column in source.check(cases).values()} == {pa.float64()}


def test_shape_functions(source):
    t = source.data["t"]
    cases = {
        "t": t,
        "tensor_reshape(t, [4, 6])": t.reshape(-1, 4, 6),
        "tensor_transpose(t)": [row.T for row in t],
        "tensor_slice(tensor_reshape(t, [4, 6]), '0, 2:5')": t.reshape(-1, 4, 6)[:, 0, 2:5],
    }
    if source.flat:
        cases["tensor_slice(t, '2:5')"] = t[:, 2:5]
    else:
        cases["tensor_slice(t, '1')"] = t[:, 1]
        cases["tensor_slice(t, ':, 1:, 2')"] = t[:, :, 1:, 2]
        cases["tensor_transpose(t, [1, 2, 0])"] = [row.transpose(1, 2, 0) for row in t]
    source.check({**cases, "tensor_cast(t, 'float16')": t.astype(np.float16)})


def test_element_wise(source):
    t, u = source.data["t"], source.data["u"]
    with_tensor = {f"tensor_{name}(t, u)": f(t, u) for name, f in OPERATORS.items()}
    with_scalar = {f"tensor_{name}(t, 2.5)": f(t, 2.5) for name, f in OPERATORS.items()}
    source.check(with_tensor | with_scalar)


def test_average_over_rows(source):
    mean = f"SELECT tensor_avg(t) AS mean FROM {source.relation}"
    (row,) = json_rows(f"SELECT tensor_values(mean) AS v, tensor_shape(mean) AS s FROM ({mean})")
    assert_close(np.reshape(row["v"], row["s"]), source.data["t"].mean(axis=0), "tensor_avg")


@pytest.fixture
def awkward_vectors():
    vectors = pa.array([[3, 4], None, [0, 0], [np.nan, 1]], pa.list_(pa.float32()))
    pq.write_table(pa.table({"v": vectors}), "in.parquet")
    convert("in.parquet", "v.hry")
    return "'v.hry'"


def test_distances_without_a_number_are_null(awkward_vectors):
    calls = ", ".join(f"{name}(v, [3.0, 4.0])" for name in DISTANCES)
    (table,) = sql(f"SELECT {calls} FROM {awkward_vectors}")
    cosine, inner, distance = (column.to_pylist() for column in table.columns)
    assert cosine == [pytest.approx(0, abs=1e-6), None, None, None]
    assert (inner, distance) == ([25, None, 0, None], [0, None, 5, None])


@pytest.mark.parametrize(
    "call",
    [*(f"{name}(v, [1.0, 2.0, 3.0])" for name in DISTANCES), "tensor_reshape(v, [3])"],
)
def test_unequal_lengths_are_an_error(awkward_vectors, call):
    assert call.split("(")[0] in error_of("sql", f"SELECT {call} FROM {awkward_vectors}")


@pytest.fixture
def unequal_shapes():
    array = sample("float32", 1, 2, 3)
    columns = {"a": tensors(array), "b": tensors(array.reshape(1, 3, 2))}
    pq.write_table(pa.table({**columns, "flat": lists(array.reshape(1, 6))}), "in.parquet")
    convert("in.parquet", "t.hry")


@pytest.mark.parametrize("statement", ["{}", "COPY ({}) TO 'out.hry'"])
@pytest.mark.parametrize(("column", "shape"), [("b", "[3, 2]"), ("flat", "no shape")])
def test_union_of_unequal_shapes_is_an_error(unequal_shapes, statement, column, shape):
    union = f"SELECT a FROM 't.hry' UNION ALL SELECT {column} FROM 't.hry'"
    assert f"`a` [2, 3] and {shape}" in error_of("sql", statement.format(union))


@pytest.mark.parametrize(
    "other",
    [
        "[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]",
        "tensor_reshape([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2])",
        "(SELECT b FROM 't.hry')",
    ],
)
def test_distance_to_a_constant_of_another_shape_is_an_error(unequal_shapes, other):
    message = error_of("sql", f"SELECT cosine_distance(a, {other}) FROM 't.hry'")
    assert "[2, 3]" in message and "[3, 2]" in message
