from acmekit.types import row as rows_of  # noqa: F401
