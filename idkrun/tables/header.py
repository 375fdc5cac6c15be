"""Header detection: heuristics that tell a file's header row from the titles above it and the data below it.

Throughout this module, `rows` is a sample of the file's first non-empty rows, as stripped text.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from idkrun.errors import InputError
from idkrun.labels import normalize_name
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS, is_number

type Rows = list[list[str]]
# What identifies the header: column selectors such as "age,sex,4-7", or a predicate on a row's cells.
type RequiredColumns = Sequence[str] | Callable[[list[str]], bool]

_MAX_CELLS_IN_MESSAGE = 4
_MIN_INCREASING_NAME_COUNT = 6

_logger = logging.getLogger(__name__)


class TableStart(NamedTuple):
    """The first row of a table: its header or, if it has none, its first data row."""

    row_index: int
    column_names: list[str]  # An unnamed column has an empty string.


class HeaderMatch(NamedTuple):
    """The row that contains the most required column names, and how many it contains."""

    row_index: int
    match_count: int


def find_header(rows: Rows, required_columns: RequiredColumns, format_location: Callable[[int], str]) -> TableStart:
    """Return the header among `rows`: the row that best matches `required_columns`, or else the densest row.

    `format_location` maps an index into `rows` to the file and line, for messages.

    Raises:
        InputError: No row matches `required_columns`, and the densest row looks like data.
    """
    header_index, match_count = match_required_columns(rows, required_columns, max(map(len, rows)))
    densest_index = _find_densest_row(rows)
    # A single match may be a mistyped option that happens to equal a data value.
    if match_count == 0 or (match_count == 1 and _is_match_in_data(rows, header_index, densest_index)):
        header_index = densest_index

    names = rows[header_index]
    data_rows = rows[header_index + 1 :]
    if match_count == 0 and _is_data_row(names, data_rows):
        location = format_location(header_index)
        if not _is_numeric_header(names, data_rows):
            preview = ", ".join(names[:_MAX_CELLS_IN_MESSAGE])
            if len(names) > _MAX_CELLS_IN_MESSAGE:
                preview += ", ..."
            raise InputError(
                f"{location}: {preview} looks like a row of data, not column names. If the file has no header, pass "
                "--no-header and select columns by position (1-4,7), or add a header."
            )
        _logger.info("%s: using these numbers as column names. If they are data, pass --no-header.", location)

    if _has_unnamed_row_numbers(names, data_rows):
        return TableStart(header_index, ["", *names])
    return TableStart(header_index, names)


def find_first_data_row(rows: Rows, format_location: Callable[[int], str]) -> TableStart:
    """Return the first data row among the `rows` of a file with no header, and an empty name for each column.

    `format_location` maps an index into `rows` to the file and line, for messages.

    Raises:
        InputError: That row looks like a header.
    """
    # Only a row with a single cell is certainly a title. A wider row may be data with missing values.
    first_index = next((index for index, cells in enumerate(rows) if any(cells[1:])), 0)
    if _count_named_numeric_columns(rows[first_index], rows[first_index + 1 :]) > 1:
        raise InputError(f"{format_location(first_index)}: this row looks like a header. Remove --no-header.")
    width_counts = Counter(map(len, rows[first_index:]))
    column_count, _ = width_counts.most_common(1)[0]
    return TableStart(first_index, [""] * column_count)


def extract_column_names(selectors: Sequence[str], column_count: int) -> set[str]:
    """Return the normalized names in `selectors`, such as "age,sex,4-7".

    A number or a range is excluded if it is a valid position in a table with `column_count` columns.
    """
    # A name may contain commas, so each whole selector is a candidate too.
    parts = {part.strip() for selector in selectors for part in [selector, *selector.split(",")]}
    names = set()
    for part in parts:
        position_match = re.fullmatch(r"(?:[0-9]{1,9} *- *)?([0-9]{1,9})", part)
        is_position = position_match is not None and int(position_match[1]) <= column_count
        if part and not is_position:
            names.add(normalize_name(part))
    return names


def match_required_columns(rows: Rows, required_columns: RequiredColumns, column_count: int) -> HeaderMatch:
    """Return the first of `rows` that contains the most names in `required_columns`.

    If `required_columns` is a predicate, a row that satisfies it has a match count of 1. `column_count` tells
    positions from names, as in `extract_column_names`.
    """
    if callable(required_columns):
        for index, cells in enumerate(rows):
            if required_columns(cells):
                return HeaderMatch(index, match_count=1)
        return HeaderMatch(0, match_count=0)

    required_names = extract_column_names(required_columns, column_count)
    normalized_cells = {cell: cell if is_number(cell) else normalize_name(cell) for cell in set(chain(*rows))}
    match_counts = [len(required_names.intersection(map(normalized_cells.get, cells))) for cells in rows]
    max_match_count = max(match_counts)
    return HeaderMatch(match_counts.index(max_match_count), max_match_count)


def _find_densest_row(rows: Rows) -> int:
    """Return the index of the first row with the most non-blank cells, among those above the numeric data.

    The numeric data starts at the first dense row that contains a number, where a dense row has more than half of
    the largest count of non-blank cells. If no dense row precedes it, its own index is returned.
    """
    # The first cell always counts, because a header leaves it blank above a column of row names.
    nonblank_counts = [1 + sum(map(bool, cells[1:])) for cells in rows]
    density_threshold = max(nonblank_counts) / 2
    dense_indices = [index for index, count in enumerate(nonblank_counts) if count > density_threshold]
    data_start = next((index for index in dense_indices if any(map(is_number, rows[index]))), len(rows))
    candidate_indices = [index for index in dense_indices if index < data_start]
    return max(candidate_indices, key=nonblank_counts.__getitem__, default=data_start)


def _is_match_in_data(rows: Rows, match_index: int, densest_index: int) -> bool:
    """Return whether `rows[match_index]` is a data row below a header at `densest_index`."""
    if match_index <= densest_index:
        return False
    row = rows[match_index]
    rows_below = rows[match_index + 1 :]
    # The row directly below the densest one may be the second row of a two-row header, unless its cells recur.
    if match_index == densest_index + 1 and _count_recurring_cells(row, rows_below) == 0:
        return False
    return _is_data_row(row, rows_below)


def _has_unnamed_row_numbers(names: list[str], data_rows: Rows) -> bool:
    """Return whether all `data_rows` start with a unique row number that has no cell in the header `names`.

    R's `write.table` writes this layout.
    """
    row_numbers = {cells[0] for cells in data_rows if len(cells) == len(names) + 1 and cells[0].isdecimal()}
    return len(row_numbers) == len(data_rows) and any(cells[-1] for cells in data_rows)


def _is_numeric_column(rows: Rows, column_index: int) -> bool:
    """Return whether more than half of the non-missing cells at `column_index` in `rows` are numbers."""
    cells = [row[column_index] for row in rows if column_index < len(row)]
    values = [cell for cell in cells if cell not in MISSING_VALUE_TOKENS]
    return sum(map(is_number, values)) > len(values) / 2


def _count_named_numeric_columns(row: list[str], rows_below: Rows) -> int:
    """Count the numeric columns of `rows_below` whose cell in `row` is neither a number nor a missing value."""
    return sum(
        _is_numeric_column(rows_below, column_index)
        for column_index, cell in enumerate(row)
        if not is_number(cell) and cell not in MISSING_VALUE_TOKENS
    )


def _count_recurring_cells(row: list[str], rows_below: Rows) -> int:
    """Count the non-blank, non-numeric cells of `row` that occur again in their column of `rows_below`."""
    return sum(
        any(column_index < len(other_row) and other_row[column_index] == cell for other_row in rows_below)
        for column_index, cell in enumerate(row)
        if cell and not is_number(cell)
    )


def _is_data_row(row: list[str], rows_below: Rows) -> bool:
    """Return whether `row` looks like data, and not like the header of `rows_below`."""
    number_count = sum(map(is_number, row))
    if _count_named_numeric_columns(row, rows_below) >= max(number_count, 1):
        return False
    if number_count > 0 or "?" in row:
        return True
    nonblank_count = sum(map(bool, row))
    return _count_recurring_cells(row, rows_below) > nonblank_count / 3


def _has_increasing_numbers(row: list[str]) -> bool:
    """Return whether `row` contains at least two numbers, in strictly increasing order."""
    values = [float(cell.replace(",", ".").replace("−", "-")) for cell in row if is_number(cell)]
    return len(values) > 1 and all(left < right for left, right in pairwise(values))


def _is_numeric_header(row: list[str], rows_below: Rows) -> bool:
    """Return whether the numbers in `row` are column names: indices (0, 1, 2, 3), or an axis such as wavelengths.

    The numbers must increase. Where there are few of them, or they are not consecutive indices, no data row in
    `rows_below` may increase too.
    """
    if _count_recurring_cells(row, rows_below) > 0:
        return False
    numbers = [cell for cell in row if is_number(cell)]
    index_sequences = [[str(start + offset) for offset in range(len(numbers))] for start in (0, 1)]
    if numbers in index_sequences:
        has_other_header_cell = not row[0] or _count_named_numeric_columns(row, rows_below) > 0
        min_index_count = 2 if has_other_header_cell else 4
        if len(numbers) >= min_index_count:
            return True
        # Three indices beside a non-numeric cell, as in "0,1,2,label".
        is_candidate = 2 < len(numbers) < len(row)
    else:
        is_candidate = len(numbers) >= _MIN_INCREASING_NAME_COUNT and _has_increasing_numbers(row)
    return is_candidate and not any(map(_has_increasing_numbers, rows_below))
