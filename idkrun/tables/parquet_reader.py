"""The reader of Parquet files."""

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq

from idkrun.errors import InputError
from idkrun.tables.arrow_columns import convert_to_arrow_column
from idkrun.tables.raw_table import RawTable
from idkrun.tables.size_limits import check_cell_count

# pandas and Dask store an unnamed index as the last column, under these names.
_UNNAMED_INDEX_COLUMNS = ("__index_level_0__", "__null_dask_index__")


def read_parquet(content: bytes, source_name: str) -> RawTable:
    """Parse the Parquet file `content`. A pandas index that has a name is a column."""
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        check_cell_count(file.metadata.num_rows, len(file.schema_arrow), source_name)
        arrow_table = _append_named_range_index(file.read())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source_name} is a corrupt Parquet file ({error}). Download or save it again.") from None

    # An unnamed index holds row names, which `Table` expects in an unnamed first column.
    names = ["" if name in _UNNAMED_INDEX_COLUMNS else name for name in arrow_table.column_names]
    column_order = sorted(range(len(names)), key=lambda index: names[index] != "")
    columns = [convert_to_arrow_column(arrow_table.column(index), source_name, names[index]) for index in column_order]
    row_numbers = np.arange(1, len(arrow_table) + 1)
    return RawTable([names[index] for index in column_order], columns, row_numbers, is_parquet=True)


def _append_named_range_index(arrow_table: pa.Table) -> pa.Table:
    """Return `arrow_table` with a column for its named `RangeIndex`, which pandas stores only in the metadata."""
    pandas_metadata = arrow_table.schema.pandas_metadata or {}
    for index in pandas_metadata.get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in (None, *arrow_table.column_names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == len(arrow_table):  # A slice of an Arrow table keeps the metadata of the whole table.
                return arrow_table.append_column(str(index["name"]), pa.array(values, pa.int64()))
    return arrow_table
