"""A table's columns before type inference, and their extraction from the rows of a text file or a worksheet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import merge
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from idkrun.arrays import Ints
from idkrun.errors import InputError
from idkrun.tables.arrow_columns import compute_nonblank_mask
from idkrun.tables.header import RequiredColumns, find_first_data_row, find_header

# Header detection samples the first rows: as many as fit in _MAX_SAMPLE_CELLS, clipped to this range.
_MIN_SAMPLE_ROWS = 20
_MAX_SAMPLE_ROWS = 200
_MAX_SAMPLE_CELLS = 100_000
_MAX_CELL_LENGTH_IN_MESSAGE = 30


@dataclass(frozen=True)
class RawTable:
    """The columns of a file or a DataFrame, before type inference.

    Attributes:
        column_names: The header's cells. An unnamed column has an empty string.
        columns: Arrays of length n_rows. They hold text, or numbers or declared categories if the format stores those.
        row_numbers: (n_rows,) The number of each row in the source.
        format_location: Maps a row number to its location in the source, such as "line 7", for messages.
        delimiter: The field delimiter of a text file, and an empty string for other formats.
        is_spreadsheet_format: Whether the source is delimited text or a workbook, where a spreadsheet may have left
            trailing blank rows.
        find_empty_lines: Returns the numbers of the rows that do not contain even a delimiter.
        is_parquet: Whether the source is one Parquet file.
        merged_row_numbers: For a column index, the rows whose cell continues a merged cell, and repeats its value.
        row_paths: (n_rows,) If the source is a directory, the relative path of each row's file.
        unordered_reason: Why the order of the rows is arbitrary, or None if it is that of the source.
    """

    column_names: list[str]
    columns: list[pa.ChunkedArray]
    row_numbers: Ints
    format_location: Callable[[int], str] = "row {}".format
    delimiter: str = ""
    is_spreadsheet_format: bool = False
    find_empty_lines: Callable[[], Sequence[int]] = tuple
    is_parquet: bool = False
    merged_row_numbers: dict[int, list[int]] = field(default_factory=dict)
    row_paths: pd.Categorical | None = None
    unordered_reason: str | None = None


class NumberedRow(NamedTuple):
    """A row's number in the source, and its cells as stripped text."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class RowBlock:
    """The rows of a file that have the same number of cells, as string columns with ascending `row_numbers`."""

    columns: list[pa.ChunkedArray]
    row_numbers: Ints

    def iter_nonblank_rows(self, batch_size: int) -> Iterator[NumberedRow]:
        """Yield the rows that have a non-blank cell, converting `batch_size` rows at a time from Arrow."""
        for start in range(0, len(self.row_numbers), batch_size):
            batch_columns = [column[start : start + batch_size].to_pylist() for column in self.columns]
            batch_rows = zip(*batch_columns, strict=True)
            for row_number, row in zip(self.row_numbers[start:], batch_rows, strict=False):
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield NumberedRow(int(row_number), cells)

    def select_rows_after(self, row_number: int) -> RowBlock:
        """Return the rows whose number is greater than `row_number`."""
        start = int(np.searchsorted(self.row_numbers, row_number, side="right"))
        return RowBlock([column[start:] for column in self.columns], self.row_numbers[start:])


def extract_table(
    blocks: list[RowBlock],
    has_header: bool,
    required_columns: RequiredColumns,
    source_name: str,
    format_location: Callable[[int], str],
    delimiter: str = "",
) -> RawTable:
    """Return the table in `blocks`, which together hold all rows of a file, without its titles and its header row.

    `has_header` and `required_columns` are as in `read_table`. `format_location` and `delimiter` are stored in the
    result.

    Raises:
        InputError: The file is empty, or a non-blank row lacks a cell for a named column or has a value beyond the
            last column.
    """
    sample = _sample_first_rows(blocks)
    if not sample:
        raise make_empty_file_error(source_name)
    sample_rows = [row.cells for row in sample]

    def format_sample_location(index: int) -> str:
        return f"{source_name}, {format_location(sample[index].number)}"

    if has_header:
        start_index, column_names = find_header(sample_rows, required_columns, format_sample_location)
        last_skipped_row_number = sample[start_index].number
        min_width = _count_cells_to_last_nonblank(column_names)
    else:
        start_index, column_names = find_first_data_row(sample_rows, format_sample_location)
        has_titles = start_index > 0
        last_skipped_row_number = sample[start_index].number - 1 if has_titles else 0
        min_width = _count_cells_to_last_nonblank(sample_rows[start_index])

    data_blocks = [block.select_rows_after(last_skipped_row_number) for block in blocks]
    column_count = len(column_names)
    ragged_rows = [_find_first_ragged_row(block, min_width, column_count) for block in data_blocks]
    first_ragged_row = min(filter(None, ragged_rows), default=None)
    if first_ragged_row is not None:
        problem = _describe_ragged_row(first_ragged_row.cells, column_count)
        raise InputError(f"{source_name}, {format_location(first_ragged_row.number)}: {problem}")

    table_block = _merge_blocks(data_blocks, column_count)
    return RawTable(
        column_names,
        table_block.columns,
        table_block.row_numbers,
        format_location,
        delimiter,
        is_spreadsheet_format=True,
    )


def make_empty_file_error(source_name: str) -> InputError:
    """Return the error for the file `source_name`, which has no non-blank row."""
    return InputError(f"{source_name} is empty. Provide a table with a header and at least one row.")


def _sample_first_rows(blocks: list[RowBlock]) -> list[NumberedRow]:
    """Return the first non-blank rows of `blocks` in file order, for header detection."""
    max_width = max(1, *(len(block.columns) for block in blocks))
    row_count = min(max(_MAX_SAMPLE_CELLS // max_width, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    rows_in_file_order = merge(*(block.iter_nonblank_rows(row_count) for block in blocks))
    return list(islice(rows_in_file_order, row_count))


def _count_cells_to_last_nonblank(cells: Sequence[str]) -> int:
    """Return the length of `cells` without its trailing blank cells."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _find_first_ragged_row(block: RowBlock, min_width: int, max_width: int) -> NumberedRow | None:
    """Return the first non-blank row of `block` with fewer than `min_width` cells or a value beyond `max_width`."""
    is_too_narrow = len(block.columns) < min_width
    invalid_columns = block.columns if is_too_narrow else block.columns[max_width:]
    ragged_mask = compute_nonblank_mask(invalid_columns, len(block.row_numbers))
    if not ragged_mask.any():
        return None
    row_number = block.row_numbers[ragged_mask.argmax()]
    return next(block.select_rows_after(row_number - 1).iter_nonblank_rows(batch_size=1), None)


def _describe_ragged_row(cells: list[str], column_count: int) -> str:
    """Return the error text for a row of `cells` that does not fit a table with `column_count` columns."""
    if len(cells) < column_count:
        fix = "Write a delimiter for each blank value too, or remove the row."
    else:
        fix = "Quote each value that contains the delimiter."
    noun = "values" if len(cells) > 1 else "value"
    first_cell = cells[0][:_MAX_CELL_LENGTH_IN_MESSAGE]
    return (
        f"the row has {len(cells)} {noun}, but the table has {column_count} columns "
        f"(the row starts with {first_cell!r}). {fix}"
    )


def _merge_blocks(blocks: list[RowBlock], column_count: int) -> RowBlock:
    """Return the rows of all `blocks` in file order, truncated or padded with blank cells to `column_count`."""
    blocks = [block for block in blocks if len(block.row_numbers)] or blocks
    columns = [_concatenate_column(blocks, column_index) for column_index in range(column_count)]
    row_numbers = np.concatenate([block.row_numbers for block in blocks])
    if (row_numbers[1:] < row_numbers[:-1]).any():
        file_order = row_numbers.argsort()
        columns = [column.take(file_order) for column in columns]
        row_numbers = row_numbers[file_order]
    return RowBlock(columns, row_numbers)


def _concatenate_column(blocks: list[RowBlock], column_index: int) -> pa.ChunkedArray:
    """Concatenate the column at `column_index` over `blocks`, with blank cells for a block that lacks it."""
    chunks = []
    for block in blocks:
        if column_index < len(block.columns):
            chunks.extend(block.columns[column_index].chunks)
        else:
            chunks.append(pa.repeat("", len(block.row_numbers)))
    return pa.chunked_array(chunks, pa.string())
