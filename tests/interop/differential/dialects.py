"""The deliberate differences between the two dialects, and nothing else.

A generated query is a template for `str.format`, whose fields are table names and the keys below.
"""

HRY = {
    # `/` on integers is an integer division.
    "div": "/",
    # A cast from a float or a decimal to an integer drops the fraction.
    "trunc": "",
    # Suffixes of literals: 1.5 is a DOUBLE, and 1 is a BIGINT.
    "double": "",
    "bigint": "",
    # The suffix of an operand, and the targets of casts, that may overflow.
    "wide": "",
    "TINYINT": "TINYINT",
    "INTEGER": "INTEGER",
}

DUCKDB = HRY | {"div": "//", "trunc": "trunc", "double": "e0", "bigint": "::BIGINT"}

# Where DuckDB overflows and `hry` does not, this form gives the true values.
WIDENED = DUCKDB | {"wide": "::HUGEINT", "TINYINT": "HUGEINT", "INTEGER": "HUGEINT"}

# DuckDB has the distances under other names, and gives NaN for the cosine of a zero vector.
MACROS = [
    "CREATE MACRO array_distance(a, b) AS list_distance(a, b)",
    "CREATE MACRO cosine_distance(a, b) AS nullif(list_cosine_distance(a, b), 'NaN'::DOUBLE)",
]
