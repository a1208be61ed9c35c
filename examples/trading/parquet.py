"""Read a user's own price bars from a Parquet file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trading.bars import BAR_COUNT, Bars

if TYPE_CHECKING:
    import pyarrow as pa

MIN_BARS = 2_000
VALUE_COLUMNS = ("open", "high", "low", "close", "volume")
TIME_COLUMNS = ("timestamp", "datetime", "date", "time", "ts", "open_time")


class BarsError(ValueError):
    """The file cannot be used as price bars."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")


def read_bars(path: Path) -> Bars:
    """Return the latest `BAR_COUNT` bars of the file, or all of them if it has fewer.

    Column names match whatever their case and surrounding spaces. Rows are sorted by the time
    columns, and are taken to be oldest first when there is none.
    """
    table = _read_table(path)
    columns = _find_columns(path, table)
    if table.num_rows < MIN_BARS:
        raise BarsError(path, f"too few rows: {table.num_rows:,}, and {MIN_BARS:,} are needed")

    rows = _time_order(path, table, columns)[-BAR_COUNT:]
    values = {name: _values(path, name, columns[name], rows) for name in VALUE_COLUMNS}
    if values["close"].min() == values["close"].max():
        raise BarsError(path, "column 'close' never changes, so there is nothing to learn")
    return Bars(source=path.name, **values)


def _read_table(path: Path) -> pa.Table:
    if not path.is_file():
        raise BarsError(path, "is not a file" if path.exists() else "no such file")
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise BarsError(path, "reading Parquet needs pyarrow: pip install pyarrow") from error
    try:
        with pq.ParquetFile(path) as file:
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise BarsError(path, f"cannot be read as a Parquet file ({error})") from error


def _find_columns(path: Path, table: pa.Table) -> dict[str, pa.ChunkedArray]:
    columns = {}
    for label, column in zip(table.column_names, table.columns, strict=True):
        name = "_".join(label.lower().split())
        if name in columns:
            raise BarsError(path, f"more than one column is named {name!r}")
        if name in VALUE_COLUMNS + TIME_COLUMNS:
            columns[name] = column
    if missing := [name for name in VALUE_COLUMNS if name not in columns]:
        names = ", ".join(map(repr, missing))
        raise BarsError(path, f"missing column {names}; the file has {table.column_names}")
    return columns


def _time_order(path: Path, table: pa.Table, columns: dict[str, pa.ChunkedArray]) -> list[int]:
    """Row numbers, oldest first. A date and a time of day in separate columns sort together."""
    import pyarrow as pa
    import pyarrow.compute as pc

    keys = {name: _times(path, name, columns[name]) for name in TIME_COLUMNS if name in columns}
    if not keys:
        return list(range(table.num_rows))
    try:
        order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys])
    except pa.ArrowException as error:
        raise BarsError(path, f"cannot sort by {', '.join(keys)} ({error})") from error
    return list(order.to_pylist())


def _times(path: Path, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.null_count:
        raise BarsError(path, f"column {name!r} has a null, so the rows cannot be sorted")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        # Text such as 12/31/2024 would sort without complaint, into the wrong order.
        sortable = pc.match_substring_regex(column, r"^(\d{4}[-/.]?\d\d[-/.]?\d\d|\d\d:\d\d)")
        if unsortable := column.filter(pc.invert(sortable)):
            example = unsortable[0].as_py()
            raise BarsError(path, f"column {name!r} has {example!r}, which is not ISO 8601")
    return column


def _values(path: Path, name: str, column: pa.ChunkedArray, rows: list[int]) -> Tensor:
    import pyarrow as pa

    try:
        numbers = column.take(rows).cast(pa.float64(), safe=False).to_pylist()
    except pa.ArrowException as error:
        raise BarsError(path, f"column {name!r} holds {column.type}, not numbers") from error
    if None in numbers:
        raise BarsError(path, f"column {name!r} has a null at row {rows[numbers.index(None)]}")

    values = torch.tensor(numbers, dtype=torch.float64)
    if name == "volume":
        in_range, rule = values >= 0, "a volume must be finite and not negative"
    else:
        in_range, rule = values > 0, "a price must be finite and positive"
    if bad := (~(in_range & values.isfinite())).nonzero().flatten().tolist():
        raise BarsError(
            path, f"column {name!r} has {numbers[bad[0]]} at row {rows[bad[0]]}: {rule}"
        )
    return values
