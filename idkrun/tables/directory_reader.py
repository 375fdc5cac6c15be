"""The reader of a directory whose files are the parts of one table."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from idkrun.arrays import Ints
from idkrun.errors import InputError
from idkrun.labels import match_names
from idkrun.tables.arrow_columns import factorize_as_text, has_numeric_type
from idkrun.tables.file_content import is_metadata_path
from idkrun.tables.formats import read_file
from idkrun.tables.header import RequiredColumns
from idkrun.tables.raw_table import RawTable
from idkrun.tables.size_limits import check_cell_count

# Is called with the path and the column names of a part that is not Parquet, and raises InputError to reject it.
type PartValidator = Callable[[Path, list[str]], None]

_SORT_KEY_DIGITS = 20
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def reject_non_parquet_part(path: Path, _column_names: list[str]) -> None:
    """The default `PartValidator`. Files in other formats that share a directory are rarely one table."""
    raise InputError(f"{path} is not Parquet, so its directory is not of Parquet files. Pass one table file.")


def read_directory(directory: Path, required_columns: RequiredColumns, validate_part: PartValidator) -> RawTable:
    """Concatenate the files under `directory` in natural order: part.2 before part.10.

    The result has every column of any part, and one for each Hive partition key, such as site=a. If the file names
    define no order, the rows are sorted by their numeric `input` column, or else `unordered_reason` is set.
    """
    relative_paths = [path.relative_to(directory) for path in directory.rglob("*", recurse_symlinks=True)]
    paths = [path for path in relative_paths if not is_metadata_path(path) and (directory / path).is_file()]
    paths.sort(key=_make_natural_sort_key)
    if not paths:
        raise InputError(f"{directory} has no rows: the directory contains no table file.")

    parts = []
    column_names: list[str] = []
    row_count = 0
    for path in paths:
        part = read_file(directory / path, True, required_columns)
        if not part.is_parquet:
            validate_part(directory / path, part.column_names)
        part = _append_partition_columns(part, path)
        matches = match_names(part.column_names, column_names, str(directory / path))
        part = replace(
            part, column_names=[match or name for match, name in zip(matches, part.column_names, strict=True)]
        )
        parts.append(part)
        column_names = list(dict.fromkeys(column_names + part.column_names))
        row_count += len(part.row_numbers)
        check_cell_count(row_count, len(column_names), str(directory))
    column_names.sort(key=bool)  # `Table` expects the unnamed column of row names to be the first.

    part_starts = np.cumsum([0, *(len(part.row_numbers) for part in parts)])
    part_locations = [(path, part.format_location, part.row_numbers) for path, part in zip(paths, parts, strict=True)]
    delimiters = {part.delimiter for part in parts}
    table = RawTable(
        column_names,
        [_concatenate_column(parts, name, str(directory)) for name in column_names],
        np.arange(row_count),
        partial(_format_row_location, part_locations, part_starts),
        delimiter=delimiters.pop() if len(delimiters) == 1 else "",
        row_paths=pd.Categorical.from_codes(np.arange(len(parts)).repeat(np.diff(part_starts)), paths),
    )
    unordered_reason = _find_unordered_reason(paths)
    return table if unordered_reason is None else _sort_by_input(table, unordered_reason)


def _make_natural_sort_key(path: Path) -> str:
    """Zero-pad each number in `path`, so that lexicographic order is numeric order."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(_SORT_KEY_DIGITS), path.as_posix())


def _append_partition_columns(part: RawTable, path: Path) -> RawTable:
    """Return `part` with a text column for each directory named KEY=VALUE in its `path`, unless it has that column."""
    for directory_name in path.parent.parts:
        key, separator, value = map(unquote, directory_name.partition("="))
        if separator and key not in part.column_names:
            column = pa.chunked_array([pa.repeat("" if value == _HIVE_NULL else value, len(part.row_numbers))])
            part = replace(part, column_names=[*part.column_names, key], columns=[*part.columns, column])
    return part


def _concatenate_column(parts: list[RawTable], name: str, source_name: str) -> pa.ChunkedArray:
    """Concatenate the column `name` of `parts`, with blank cells for a part that lacks it.

    Arrow unifies numeric types. Types that it cannot unify without loss become text, as they would be in a CSV file.
    """
    columns = []
    for part in parts:
        if name and part.column_names.count(name) > 1:
            raise InputError(f"{source_name}: two columns of one file are named {name!r}. Rename one.")
        if name in part.column_names:
            columns.append(part.columns[part.column_names.index(name)])
        else:
            columns.append(pa.chunked_array([pa.nulls(len(part.row_numbers))]))

    if all(has_numeric_type(column) or pa.types.is_null(column.type) for column in columns):
        tables = [pa.table([column], [name]) for column in columns]
        with suppress(pa.ArrowInvalid):
            return pa.concat_tables(tables, promote_options="permissive")[0]
    chunks = []
    for column in columns:
        if has_numeric_type(column):
            unique_texts, codes = factorize_as_text(column)
            chunks.append(unique_texts.take(codes))
        else:
            chunks.extend(column.cast(pa.string()).fill_null("").chunks)
    texts = pa.chunked_array(chunks, pa.string())
    return texts.dictionary_encode() if any(pa.types.is_dictionary(column.type) for column in columns) else texts


def _find_unordered_reason(paths: list[Path]) -> str | None:
    """Return a description of two `paths` whose order depends only on their random UUIDs, or None."""
    paths_by_prefix: dict[str, dict[str, Path]] = defaultdict(dict)  # The inner dicts have one path for each UUID.
    for path in paths:
        match = _UUID.search(path.as_posix())
        if match:
            path_by_uuid = paths_by_prefix[match.string[: match.start()]]
            path_by_uuid[match[0]] = path
            if len(path_by_uuid) > 1:
                first_path, second_path = path_by_uuid.values()
                return f"the parts {first_path} and {second_path} have random names (UUIDs), which define no order"
    return None


def _sort_by_input(table: RawTable, unordered_reason: str) -> RawTable:
    """Return `table` sorted by its column `input`, or with `unordered_reason` if that does not hold only numbers."""
    (input_name,) = match_names(["input"], table.column_names, "The directory")
    if input_name:
        input_ids = table.columns[table.column_names.index(input_name)].to_pandas()
        numeric_ids = pd.to_numeric(input_ids, errors="coerce")
        if numeric_ids.notna().all():
            order = np.argsort(numeric_ids.to_numpy(), kind="stable")
            assert table.row_paths is not None
            columns = [column.take(order) for column in table.columns]
            return replace(table, columns=columns, row_numbers=order, row_paths=table.row_paths[order])
    return replace(table, unordered_reason=unordered_reason)


def _format_row_location(
    part_locations: list[tuple[Path, Callable[[int], str], Ints]], part_starts: Ints, row_index: int
) -> str:
    """Return the file and line of `row_index`, given each part's path, location formatter, row numbers and start."""
    part_index = np.searchsorted(part_starts, row_index, side="right") - 1
    path, format_location, row_numbers = part_locations[part_index]
    return f"{path}, {format_location(row_numbers[row_index - part_starts[part_index]])}"
