"""`read_table` and `Table`: the single reader of data tables, traces, classifier lists and cost files."""

import copy
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError, suggest_choice
from idkrun.labels import match_names, normalize_name, normalize_text
from idkrun.tables.arrow_columns import compute_nonblank_mask
from idkrun.tables.directory_reader import PartValidator, read_directory, reject_non_parquet_part
from idkrun.tables.formats import convert_frame_to_raw_table, read_file
from idkrun.tables.header import RequiredColumns, extract_column_names
from idkrun.tables.raw_table import RawTable
from idkrun.tables.type_inference import ParsedNumbers, RawColumn, infer_decimal_separator

_TOTAL_ROW_NAMES = {"total", "totals", "sum", "grand total"}
_MIN_NAME_SIMILARITY = 0.75  # As measured by `difflib.SequenceMatcher.ratio`: one wrong letter in four.

_logger = logging.getLogger(__name__)


def read_table(
    source: str | os.PathLike[str] | pd.DataFrame,
    header: bool = True,
    required_columns: RequiredColumns = (),
    name: str = "The DataFrame",
    keep_blank_rows: bool = False,
    validate_part: PartValidator = reject_non_parquet_part,
) -> Table:
    """Read a table from a file in any supported format, or from a DataFrame under the same parsing rules.

    Args:
        source: A DataFrame, or the path of a file, a pipe or a directory of parts.
        header: Whether the file has a header. If not, the columns are named "1", "2" and so on.
        required_columns: Identifies the header row. Given selectors, as in `Table.select_columns`, the header is the
            first row that contains the most of their names. Given a predicate on a row's cells, it is the first row
            that satisfies it.
        name: What messages call `source` if it is a DataFrame.
        keep_blank_rows: Whether to keep a row with no values, as a case with no acquired features.
        validate_part: Accepts or rejects each file of a directory that is not Parquet.
    """
    if isinstance(source, pd.DataFrame):
        raw_table = convert_frame_to_raw_table(source, name)
        return Table(name, raw_table, required_columns=required_columns, keep_blank_rows=keep_blank_rows)
    if Path(source).is_dir():
        raw_table = read_directory(Path(source), required_columns, validate_part)
    else:
        raw_table = read_file(Path(source), header, required_columns)
    return Table(str(source), raw_table, header, required_columns, keep_blank_rows)


class _NamedColumn(NamedTuple):
    """A column's normalized header cell, which is empty if it is unnamed, and its values."""

    name: str
    values: pa.ChunkedArray


@dataclass(frozen=True)
class _CellErrorFactory:
    """A builder of errors that name the source, row and column of a cell.

    It is separate from `Table` because each column refers to it. A reference to the table would form a cycle, which
    would keep the file's text in memory after the table's last use.
    """

    source_name: str
    format_location: Callable[[int], str]
    row_numbers: Ints  # (n_rows,) The number in the source of each row of the table.

    def make_error(self, column_name: str | None, row_index: int, problem: str) -> InputError:
        """Return an error that gives the location of `row_index` and `column_name`, followed by `problem`."""
        location = self.format_location(self.row_numbers[row_index])
        if column_name:
            location += f", column {column_name!r}"
        return InputError(f"{self.source_name}, {location}: {problem}")


class Table:
    """A table whose columns are parsed on demand, so that an invalid cell is reported with its line and column.

    Create one with `read_table`. A method that takes a column's `name` resolves it with `require_column`.

    Attributes:
        source_name: What messages call the file or the DataFrame.
        column_names: The names of the columns. An unnamed column is named by its position, counted from 1.
        row_paths: (n_rows,) If the source is a directory, the relative path of each row's file, and otherwise None.
        unordered_reason: Why the order of the rows is arbitrary, or None if it is that of the source.
    """

    def __init__(
        self,
        source_name: str,
        raw_table: RawTable,
        has_header: bool = True,
        required_columns: RequiredColumns = (),
        keep_blank_rows: bool = False,
    ) -> None:
        self.source_name = source_name
        self._required_selectors = () if callable(required_columns) else required_columns

        row_mask = _select_data_rows(source_name, raw_table, keep_blank_rows)
        self._row_count = int(row_mask.sum())
        if self._row_count == 0:
            raise InputError(f"{source_name} has no rows. Provide a table with at least one row.")
        self._error_factory = _CellErrorFactory(source_name, raw_table.format_location, raw_table.row_numbers[row_mask])
        self.row_paths = None if raw_table.row_paths is None else raw_table.row_paths[row_mask]
        self.unordered_reason = raw_table.unordered_reason
        self._merged_row_numbers = {
            normalize_text(raw_table.column_names[index]): row_numbers
            for index, row_numbers in raw_table.merged_row_numbers.items()
        }

        named_columns = _select_data_columns(raw_table, row_mask, has_header)
        # R and pandas write row names as an unnamed first column, which is not part of the data.
        self._row_name_column: RawColumn | None = None
        if any(raw_table.column_names) and len(named_columns) > 1 and not named_columns[0].name:
            row_names = named_columns.pop(0).values
            self._row_name_column = RawColumn(row_names, partial(self._error_factory.make_error, None))

        self.column_names = [column.name or str(position) for position, column in enumerate(named_columns, 1)]
        self._columns_by_name = {
            name: RawColumn(column.values, partial(self._error_factory.make_error, name), raw_table.delimiter)
            for name, column in zip(self.column_names, named_columns, strict=True)
        }
        self._check_unique_column_names()
        self._check_no_totals_row()

    def __len__(self) -> int:
        return self._row_count

    @property
    def row_names(self) -> list[str] | None:
        """The text of the first column if the header leaves it unnamed. That column is not in `column_names`."""
        return None if self._row_name_column is None else self._row_name_column.get_text()

    def find_column(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring letter case and word separators, or None."""
        if name in self._columns_by_name:
            return name
        return match_names([name], self.column_names, self.source_name)[0]

    def require_column(self, name: str) -> str:
        """Return the column name that matches `name`, or else the one at that position, counted from 1.

        Raises:
            InputError: There is no such column.
        """
        name = name.strip()
        column_name = self.find_column(name)
        if column_name:
            return column_name
        if not re.fullmatch("[0-9]{1,9}", name):
            raise InputError(f"{self.source_name} has no column {name!r}. {suggest_choice(name, self.column_names)}")
        position = int(name)
        column_count = len(self.column_names)
        if not 1 <= position <= column_count:
            raise InputError(f"{self.source_name} has no column {name}. Use a position from 1 to {column_count}.")
        return self.column_names[position - 1]

    def select_columns(self, selector: str) -> list[str]:
        """Return the column names in `selector`, a list of names, positions and ranges such as "age,bmi,4-7"."""
        is_single_name = bool(self.find_column(selector))  # A name may contain commas.
        parts = [selector] if is_single_name else [part for part in selector.split(",") if part.strip()]
        if not parts:
            suggestion = suggest_choice("", self.column_names)
            raise InputError(f"{selector!r} names no column of {self.source_name}. {suggestion}")
        return [name for part in parts for name in self._expand_selector_part(part.strip())]

    def extract_subtable(self, row_indices: Ints, column_names: list[str]) -> Table:
        """Return the table of `row_indices` and `column_names`. Its errors still locate cells in the source."""
        error_factory = replace(self._error_factory, row_numbers=self._error_factory.row_numbers[row_indices])
        subtable = copy.copy(self)
        vars(subtable).pop("_required_columns_by_name", None)
        subtable.column_names = column_names
        subtable.row_paths = None if self.row_paths is None else self.row_paths[row_indices]
        subtable._row_count = len(row_indices)
        subtable._row_name_column = None
        subtable._error_factory = error_factory
        subtable._columns_by_name = {
            name: RawColumn(column.values.take(row_indices), partial(error_factory.make_error, name), column.delimiter)
            for name, column in self._columns_by_name.items()
            if name in column_names
        }
        return subtable

    def report_unknown_columns(self, known_names: Sequence[str], synonyms: Mapping[str, Sequence[str]]) -> None:
        """Log the non-blank columns that are not in `known_names` or among the keys of `synonyms`, which are ignored.

        `synonyms` maps the name of each optional column to other terms for it.

        Raises:
            InputError: An optional column is absent, and an unknown name starts with a word that resembles it.
        """
        known_columns = {self.find_column(name) for name in (*known_names, *synonyms)}
        unknown_names = [
            name for name in self.column_names if name not in known_columns and not self.get_blank_mask(name).all()
        ]
        for name in unknown_names:
            first_word, _, _ = normalize_name(name).partition("_")
            for optional_name, terms in synonyms.items():
                is_similar = get_close_matches(first_word, [optional_name, *terms], cutoff=_MIN_NAME_SIMILARITY)
                if is_similar and not self.find_column(optional_name):
                    raise InputError(
                        f"{self.source_name} has no column {optional_name!r}, but {name!r} looks like one. "
                        f"Rename it to {optional_name!r}, or remove it."
                    )
        if unknown_names:
            _logger.info(
                "%s: ignoring the unknown column(s) %s. The known columns are %s.",
                self.source_name,
                ", ".join(map(repr, unknown_names)),
                ", ".join([*known_names, *synonyms]),
            )

    def require_row_order(self, remedy: str = "") -> None:
        """Raise InputError if the order of the rows is arbitrary. `remedy` is appended to the message."""
        if self.unordered_reason:
            message = f"{self.source_name}: {self.unordered_reason}. Number the rows in a column named 'input'."
            raise InputError(f"{message} {remedy}".rstrip())

    def parse_numbers(
        self, name: str, allow_missing: bool = False, minimum: float = -np.inf, maximum: float = np.inf
    ) -> Floats:
        """Return the column `name` as finite numbers (n_rows,) in [`minimum`, `maximum`].

        With `allow_missing`, a missing value (a blank, "?" or "NA") gives NaN.
        """
        return self._get_column_with_decimal_separator(name).parse_numbers(allow_missing, minimum, maximum)

    def coerce_to_numbers(self, name: str) -> ParsedNumbers:
        """Parse the column `name` as numbers, with NaN for a missing or non-numeric cell. "97%" gives 97."""
        column = self._get_column_with_decimal_separator(name)
        if column.values.type == pa.string():
            texts_without_percent = pc.utf8_rtrim(pc.utf8_rtrim_whitespace(column.values), "%")
            column = replace(column, values=texts_without_percent)
        return column.coerce_to_numbers()

    def parse_booleans(self, name: str) -> Bools:
        """Return the column `name` as booleans (n_rows,), from 1 and 0, true and false, or yes and no."""
        return self._get_column(name).parse_booleans()

    def parse_labels(self, name: str, allow_missing: bool = False) -> pd.Categorical:
        """Return the column `name` as normalized text labels (n_rows,), with sorted categories.

        Only a blank or "?" is missing, which is an error without `allow_missing`. "NA" and "None" are labels. Labels
        that differ only in letter case are merged, with a warning.
        """
        return self._get_column(name).parse_labels(allow_missing)

    def parse_literal_labels(self, name: str) -> pd.Categorical:
        """Return the column `name` as `parse_labels` does, but keep letter case and "?". A blank is missing."""
        return self._get_column(name).parse_literal_labels()

    def get_text(self, name: str, max_rows: int | None = None) -> list[str]:
        """Return the unparsed text of the column `name`, for the first `max_rows` rows or for all."""
        column = self._get_column(name)
        return replace(column, values=column.values[:max_rows]).get_text()

    def get_blank_mask(self, name: str) -> Bools:
        """Return a mask (n_rows,) of the blank cells in the column `name`. "?" and "NA" are not blank."""
        return ~compute_nonblank_mask([self._get_column(name).values], len(self))

    def get_merged_mask(self, name: str) -> Bools:
        """Return a mask (n_rows,) of the cells of `name` that repeat the one above, because a workbook merges them."""
        return np.isin(self._error_factory.row_numbers, self._merged_row_numbers.get(self.require_column(name), []))

    def factorize_column(self, name: str) -> Ints:
        """Return codes (n_rows,) that are equal where the cells of `name` are equal, and -1 for a missing value.

        Unlike `parse_labels`, this accepts any cell and does not normalize, so it is fast on a column of IDs.
        """
        return self._get_column(name).factorize_cells()

    def parse_features(self, names: list[str]) -> pd.DataFrame:
        """Return the columns `names` as a DataFrame of features, each of which is float64 or categorical."""
        columns = infer_decimal_separator([self._get_column(name) for name in names])
        with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow's conversions release the GIL.
            features = pool.map(RawColumn.parse_feature, columns)
            return pd.DataFrame(dict(zip(names, features, strict=True)), copy=False)

    def replace_columns(self, removed_names: Collection[str], new_columns: Mapping[str, pa.Array]) -> Table:
        """Return a copy without `removed_names`, and with `new_columns`, which replace any columns of equal names."""
        table = copy.copy(self)
        vars(table).pop("_required_columns_by_name", None)
        table._columns_by_name = {
            name: column for name, column in self._columns_by_name.items() if name not in removed_names
        }
        for name, values in new_columns.items():
            make_error = partial(self._error_factory.make_error, name)
            table._columns_by_name[name] = RawColumn(pa.chunked_array([values]), make_error)
        table.column_names = list(table._columns_by_name)
        return table

    def make_error(self, row_index: int, column_name: str | None, problem: str) -> InputError:
        """Return an error that reports `problem` at the source line of `row_index`, and in `column_name` if given."""
        return self._error_factory.make_error(column_name, row_index, problem)

    def _get_column(self, name: str) -> RawColumn:
        return self._columns_by_name[self.require_column(name)]

    @cached_property
    def _required_columns_by_name(self) -> dict[str, RawColumn]:
        """The columns named in `required_columns`, or else all, with their decimal separator inferred jointly."""
        required_names = extract_column_names(self._required_selectors, len(self.column_names))
        names = [name for name in self.column_names if normalize_name(name) in required_names] or self.column_names
        columns = infer_decimal_separator([self._columns_by_name[name] for name in names])
        return dict(zip(names, columns, strict=True))

    def _get_column_with_decimal_separator(self, name: str) -> RawColumn:
        """Return the column `name`, with its decimal separator inferred jointly with the required columns."""
        name = self.require_column(name)
        required_columns = self._required_columns_by_name
        if name in required_columns:
            return required_columns[name]
        return infer_decimal_separator([self._columns_by_name[name], *required_columns.values()])[0]

    def _expand_selector_part(self, part: str) -> list[str]:
        """Return the column names for `part`: one name, one position, or an inclusive range such as "4-7"."""
        range_match = None if self.find_column(part) else re.fullmatch(r"([0-9]{1,9})\s*-\s*([0-9]{1,9})", part)
        if range_match is None:
            return [self.require_column(part)]
        first, last = range_match.groups()
        first_index = self.column_names.index(self.require_column(first))
        last_index = self.column_names.index(self.require_column(last))
        if first_index > last_index:
            raise InputError(f"The column range {part} is reversed. Write {last}-{first}.")
        return self.column_names[first_index : last_index + 1]

    def _check_unique_column_names(self) -> None:
        if len(self._columns_by_name) < len(self.column_names):
            duplicate_name, _ = Counter(self.column_names).most_common(1)[0]
            raise InputError(
                f"{self.source_name}: two columns are named {duplicate_name!r}. Rename one, or pass --no-header if "
                "the first row is data."
            )

    def _check_no_totals_row(self) -> None:
        """Raise InputError if the last row, and no other, starts with a cell such as "Total"."""
        first_column = self._row_name_column or self._columns_by_name[self.column_names[0]]
        last_cell = str(first_column.values[-1].as_py()).strip()
        is_total_name = last_cell.lower().rstrip(":") in _TOTAL_ROW_NAMES
        if is_total_name and len(self) > 1 and first_column.get_text().count(last_cell) == 1:
            problem = f"{last_cell!r} looks like a row of totals, not data. Remove the row."
            raise self.make_error(len(self) - 1, None, problem)


def _select_data_rows(source_name: str, raw_table: RawTable, keep_blank_rows: bool) -> Bools:
    """Return a mask of the rows of `raw_table` to keep: those with a value and, with `keep_blank_rows`, blank cases."""
    nonblank_mask = compute_nonblank_mask(raw_table.columns, len(raw_table.row_numbers))
    if not keep_blank_rows or nonblank_mask.all():
        return nonblank_mask
    if raw_table.is_spreadsheet_format:
        return nonblank_mask | _find_blank_cases(source_name, raw_table, nonblank_mask)
    return np.ones_like(nonblank_mask)


def _find_blank_cases(source_name: str, raw_table: RawTable, nonblank_mask: Bools) -> Bools:
    """Return a mask of the blank rows that represent cases: all but empty lines and the rows after the last value.

    This is a heuristic, so each decision is logged.
    """

    def log_rows(row_mask: Bools, message: str) -> None:
        if not row_mask.any():
            return
        location = raw_table.format_location(raw_table.row_numbers[row_mask.argmax()])
        other_row_count = row_mask.sum() - 1
        if other_row_count:
            location += f" and {other_row_count:,} more"
        _logger.info("%s, %s: %s", source_name, location, message)

    empty_line_mask = np.isin(raw_table.row_numbers, raw_table.find_empty_lines())
    trailing_mask = np.zeros_like(nonblank_mask)
    if nonblank_mask.any():
        last_nonblank_index = np.flatnonzero(nonblank_mask)[-1]
        trailing_mask[last_nonblank_index + 1 :] = True
    case_mask = ~(nonblank_mask | empty_line_mask | trailing_mask)

    log_rows(case_mask, "a blank row is read as a case with no acquired features. Delete it if it is only a spacer.")
    log_rows(
        trailing_mask & ~empty_line_mask,
        "a blank row at the end is skipped, because spreadsheets append such rows. If it is a case, give it an ID.",
    )
    if len(raw_table.column_names) == 1:
        log_rows(empty_line_mask & ~trailing_mask, 'an empty line is skipped. If it is a case, write "" on it.')
    return case_mask


def _select_data_columns(raw_table: RawTable, row_mask: Bools, has_header: bool) -> list[_NamedColumn]:
    """Return the columns of `raw_table`, restricted to `row_mask`, without those that are unnamed and blank."""
    column_values = raw_table.columns if row_mask.all() else [values.filter(row_mask) for values in raw_table.columns]
    columns = [
        _NamedColumn(normalize_text(name), values)
        for name, values in zip(raw_table.column_names, column_values, strict=True)
    ]
    used_indices = [index for index, column in enumerate(columns) if column.name or not _is_blank_column(column.values)]
    if has_header:
        return [columns[index] for index in used_indices]
    # Without a header, columns are identified by position, so only trailing ones can be dropped.
    return columns[: max(used_indices, default=0) + 1]


def _is_blank_column(values: pa.ChunkedArray) -> bool:
    """Return whether all `values` are blank. The scan stops at the first chunk that has a value."""
    return not any(compute_nonblank_mask([chunk], len(chunk)).any() for chunk in values.chunks)
