"""Limits on the size of a table, which are checked before it is loaded into memory."""

from idkrun.errors import InputError

MAX_BYTES = 2 * 2**30  # After decompression.
MAX_CELLS = 500_000_000
_MAX_SPARSE_TABLE_BYTES = 2**29  # The memory that a file may take if it has fewer bytes than cells.


def check_byte_count(byte_count: int, source_name: str) -> None:
    """Raise InputError if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InputError(f"{source_name} exceeds the limit of {MAX_BYTES:,} bytes. Use fewer rows or columns.")


def check_cell_count(
    row_count: int,
    column_count: int,
    source_name: str,
    max_cells: int | None = None,
    remedy: str = "Use fewer rows or columns.",
) -> None:
    """Raise InputError if a table of this shape exceeds `max_cells`, which defaults to `MAX_CELLS`."""
    max_cells = max_cells or MAX_CELLS
    if row_count * column_count > max_cells:
        raise InputError(
            f"{source_name} has {row_count:,} rows and {column_count:,} columns, which exceeds the limit of "
            f"{max_cells:,} cells. {remedy}"
        )


def compute_max_sparse_cells(byte_count: int, bytes_per_cell: int) -> int:
    """Return the cell limit for `byte_count` bytes of a format that omits cells, read with `bytes_per_cell` of memory.

    A dense file has at least one byte for each cell, so only a sparse one can exceed the result.
    """
    return min(max(byte_count, _MAX_SPARSE_TABLE_BYTES // bytes_per_cell), MAX_CELLS)
