"""Conversions and vectorized tests on the Arrow arrays that hold a table's columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError
from idkrun.labels import format_cell
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS


class FactorizedColumn(NamedTuple):
    """A column as its unique cells and a code for each row.

    Regular expressions and Python code are too slow to run on every row, so they run on `unique_texts`.
    """

    unique_texts: pa.Array  # (n_unique,) Stripped of surrounding whitespace.
    codes: Ints  # (n_rows,) Indices into `unique_texts`.


def convert_to_arrow_column(values: Any, source_name: str, column_name: str) -> pa.ChunkedArray:
    """Convert the Arrow, pandas or numpy array `values` to the text that a file would hold for it.

    float64 and integer arrays keep their type, and declared categories stay dictionary-encoded. `source_name` and
    `column_name` are used in the error message.
    """
    try:
        if not isinstance(values, pa.ChunkedArray):
            if isinstance(values.dtype, pd.SparseDtype):
                values = np.asarray(values)
            has_arrow_equivalent = values.dtype.kind in "iuf" or isinstance(values.dtype, pd.StringDtype)
            if not has_arrow_equivalent:
                return _format_objects(values)
            # `pa.array` returns an Array or a ChunkedArray. A table's column is always the latter.
            chunks = pa.table([pa.array(values, from_pandas=True)], [column_name])[0].chunks
            values = pa.chunked_array(chunks or [[]])

        if pa.types.is_float64(values.type) or pa.types.is_integer(values.type):
            return values
        if pa.types.is_boolean(values.type):
            return pc.if_else(values, "True", "False").fill_null("")
        is_dictionary = pa.types.is_dictionary(values.type)
        if is_dictionary or values.type in (pa.string(), pa.large_string(), pa.float32()):
            texts = values.cast(pa.string()).fill_null("")
            return texts.dictionary_encode() if is_dictionary else texts
        return pa.chunked_array([[format_cell(value) for value in values.to_pylist()]], pa.string())
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"{source_name}, column {column_name!r} cannot be read ({error}). Save it as text or numbers."
        ) from None


def _format_objects(values: Any) -> pa.ChunkedArray:
    """Apply `format_cell` to the pandas or numpy array `values`, once for each unique value. Missing ones are blank."""
    try:
        codes, unique_values = pd.factorize(values)
    except TypeError:  # Unhashable values, such as lists.
        codes = np.where(pd.isna(values), -1, np.arange(len(values)))
        unique_values = values
    # The modulo maps the code -1 of a missing value to the trailing empty string.
    unique_texts = pa.array([*map(format_cell, unique_values), ""])
    texts = unique_texts.take(codes % len(unique_texts))
    return pa.chunked_array([texts.dictionary_encode() if values.dtype.name == "category" else texts])


def convert_to_float64(column: pa.ChunkedArray) -> Floats:
    """Cast `column` to a writable float64 array (n_rows,), with NaN for null. Raise ArrowInvalid for a non-number."""
    # Arrow's buffers are read-only. Concatenating the chunks makes the only copy.
    return np.concatenate([np.empty(0), *column.cast(pa.float64(), safe=False).chunks])


def has_numeric_type(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has a floating-point or an integer type."""
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type)


def compute_nonblank_mask(columns: Sequence[pa.ChunkedArray], row_count: int) -> Bools:
    """Return a mask (row_count,) of the rows in which any of `columns` has a number or text other than whitespace."""
    nonblank_mask = np.zeros(row_count, bool)
    for column in columns:
        if has_numeric_type(column):
            blank_mask = column.is_null(nan_is_null=True)
        else:
            texts = column.cast(pa.string())
            blank_mask = pc.or_(pc.equal(texts, ""), pc.utf8_is_space(texts))
        nonblank_mask |= ~np.asarray(blank_mask, bool)
        if nonblank_mask.all():
            break
    return nonblank_mask


def compute_missing_mask(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return an Arrow mask of the `texts` that are in `MISSING_VALUE_TOKENS`."""
    return pc.is_in(texts, pa.array(MISSING_VALUE_TOKENS))


def match_pattern(texts: pa.Array, pattern: str) -> Bools:
    """Return a mask of the `texts` that contain a match of the RE2 regular expression `pattern`."""
    return np.asarray(pc.match_substring_regex(texts, pattern))


def factorize_as_text(column: pa.ChunkedArray) -> FactorizedColumn:
    """Factorize the text of `column`. Cells that differ only in surrounding whitespace get the same code."""
    if has_numeric_type(column):
        unique_numbers, codes = _factorize_values(column)
        return FactorizedColumn(pa.array(map(format_cell, unique_numbers.to_pylist()), pa.string()), codes)

    unique_texts, codes = _factorize_values(column.cast(pa.string()))
    stripped_texts = pc.utf8_trim_whitespace(unique_texts)
    if stripped_texts.equals(unique_texts):
        return FactorizedColumn(stripped_texts, codes)
    unique_stripped_texts, stripped_codes = _factorize_values(pa.chunked_array([stripped_texts]))
    return FactorizedColumn(unique_stripped_texts, stripped_codes[codes])


def _factorize_values(column: pa.ChunkedArray) -> tuple[pa.Array, Ints]:
    """Return the unique values of `column`, including null, and each row's index into them."""
    encoded = column.dictionary_encode(null_encoding="encode").combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()
