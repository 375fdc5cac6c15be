"""The reader of JSON Lines: one object on each line, whose keys are the column names."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
lazy from pyarrow import json as arrow_json

from idkrun.errors import InputError
from idkrun.labels import format_cell
from idkrun.tables.arrow_columns import convert_to_arrow_column
from idkrun.tables.file_content import FileContent
from idkrun.tables.raw_table import RawTable
from idkrun.tables.size_limits import check_cell_count, compute_max_sparse_cells

_SCHEMA_SAMPLE_ROWS = 1000
_BYTES_PER_CELL = 12  # A list entry and an Arrow offset.
_NONBLANK_LINE = re.compile(rb"\S[^\r\n]*")
_ARROW_TYPE_BY_VALUE_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}


def read_json_lines(content: FileContent, source_name: str) -> RawTable:
    """Parse the UTF-8 text `content`. An absent key or a null is a blank cell, and a nested value is its JSON text."""
    sample = list(islice(_iter_records(content, source_name), _SCHEMA_SAMPLE_ROWS))
    if len(sample) == 1 and all(isinstance(value, dict | list) for value in sample[0].values()):
        raise InputError(
            f"{source_name} looks like a JSON document, not JSON Lines. Write one flat object on each line, as "
            'to_json(orient="records", lines=True) does in pandas.'
        )
    arrow_table = _try_parse_typed_columns(content, sample, source_name)
    if arrow_table is None:
        arrow_table = _parse_text_columns(content, source_name)
    names = arrow_table.column_names
    columns = [convert_to_arrow_column(arrow_table[name], source_name, name) for name in names]
    return RawTable(names, columns, np.arange(len(arrow_table)), partial(_format_row_location, content))


def _try_parse_typed_columns(content: FileContent, sample: list[dict[str, Any]], source_name: str) -> pa.Table | None:
    """Parse `content` with Arrow. Return None unless every key is in `sample`, and has one scalar type throughout.

    The schema is explicit because Arrow's inference rewrites text as timestamps, and rounds long integers.
    """
    types_by_name = defaultdict(set)
    for record in sample:
        for name, value in record.items():
            types_by_name[name].add(type(value))
    sample_rows_per_byte = len(sample) / list(islice(_NONBLANK_LINE.finditer(content), len(sample)))[-1].end()
    _check_size(round(len(content) * sample_rows_per_byte), len(types_by_name), content, source_name)

    with suppress(pa.ArrowInvalid, UnicodeError):
        schema = pa.schema(
            (name, _ARROW_TYPE_BY_VALUE_TYPES.get(frozenset(types - {type(None)}), pa.string()))
            for name, types in types_by_name.items()
        )
        options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        return arrow_json.read_json(pa.BufferReader(pa.py_buffer(content)), parse_options=options)
    return None


def _parse_text_columns(content: FileContent, source_name: str) -> pa.Table:
    """Parse `content` into text columns, which can hold mixed types, such as "timeout" among numbers."""
    cells_by_name: dict[str, list[str]] = defaultdict(list)
    row_count = 0
    for record in _iter_records(content, source_name):
        _check_size(row_count + 1, len(cells_by_name), content, source_name)
        for name, value in record.items():
            cells = cells_by_name[name]
            if len(cells) < row_count:
                cells += [""] * (row_count - len(cells))
            cells.append(_format_value(value))
        row_count += 1
    try:
        return pa.table({name: cells + [""] * (row_count - len(cells)) for name, cells in cells_by_name.items()})
    except UnicodeError as error:
        raise InputError(f"{source_name} contains invalid Unicode ({error}). Remove that escape sequence.") from None


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, dict | list) else format_cell(value)


def _check_size(row_count: int, column_count: int, content: FileContent, source_name: str) -> None:
    max_cells = compute_max_sparse_cells(len(content), _BYTES_PER_CELL)
    check_cell_count(row_count, column_count, source_name, max_cells, "Use the same keys on every line.")


def _iter_records(content: FileContent, source_name: str) -> Iterator[dict[str, Any]]:
    """Yield the object on each non-blank line of `content`. Raise InputError for a line that holds anything else."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_object)
    for row_index, line in enumerate(_NONBLANK_LINE.finditer(content)):
        try:
            record = decoder.decode(line[0].decode())
            if not isinstance(record, dict):
                raise ValueError(f"it is a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{source_name}, {_format_row_location(content, row_index)}: the file looks like JSON Lines, but this "
                f"line is not one valid object ({getattr(error, 'msg', error)}). Fix or remove the line."
            ) from None
        yield record


def _build_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `items` as a dict. Raise ValueError for a duplicate key, whose first value would be lost."""
    record = dict(items)
    if len(record) < len(items):
        duplicate_key, _ = Counter(key for key, _ in items).most_common(1)[0]
        raise ValueError(f"the key {duplicate_key!r} is repeated")
    return record


def _format_row_location(content: FileContent, row_index: int) -> str:
    """Return "line N" for the non-blank line of `content` at `row_index`."""
    line = next(islice(_NONBLANK_LINE.finditer(content), row_index, None), None)
    return f"line {len(content[: line.end() if line else None].splitlines())}"
