"""The feature matrix of the reference model suite, without the columns that are timestamps or row identifiers."""

import logging
import re

import numpy as np
import pandas as pd

from idkrun.arrays import Floats, Ints
from idkrun.errors import InputError
from idkrun.labels import normalize_name
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS
from idkrun.tables.table import Table

_MAX_DATE_SAMPLE_ROWS = 1000
_MAX_FEATURE_MAGNITUDE = 1e30  # Within the range of float32.
# A column that is monotonic within each sequence, and changes at least this many times, is treated as a timestamp.
_MIN_TIMESTAMP_CHANGES = 10
_TIMESTAMP_COLUMN_NAMES = {"date", "time", "datetime", "date_time", "timestamp"}  # For these, one change suffices.

_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_OR_TIME = re.compile(
    rf"""
    \d{{1,4}}([-/.])\d\d?\1\d\d         # 2020-03-01, 1.3.2020
    | \d{{4}}([-/.])\d\d?\2\d           # 2020-3-1
    | \d\d?:\d\d                        # 9:30
    | \d\d?\W{{1,2}}{_MONTH_PATTERN}\W  # 1 Mar 2020
    | {_MONTH_PATTERN}\W{{1,2}}\d\d     # March 01, 2020
    """,
    re.IGNORECASE | re.VERBOSE,
)

_logger = logging.getLogger(__name__)


def build_feature_matrix(table: Table, column_names: list[str], train_sequence_ids: Ints) -> Floats:
    """Return `column_names` of `table` as float32 (n_rows, n_features), without timestamps and row identifiers.

    `train_sequence_ids` (n_train_rows,) covers the leading rows, which are the training set. Only those rows determine
    which columns are excluded. A categorical column is encoded by its category codes.
    """
    train_row_count = len(train_sequence_ids)
    non_date_names = [name for name in column_names if not _is_date_column(table, name, train_row_count)]
    values_by_name = {
        name: _encode_column(column)
        for name, column in table.parse_features(non_date_names).items()
        if not _is_timestamp_or_id(column[:train_row_count], train_sequence_ids)
    }
    for name in column_names:
        if name not in values_by_name:
            _logger.info("Excluded the column %r, which looks like a timestamp or an ID.", name)
    if not values_by_name:
        raise InputError(f"{table.source_name} has no feature column. Provide a table with features beside the label.")
    return np.column_stack(list(values_by_name.values())).astype(np.float32)


def _encode_column(column: pd.Series) -> Floats:
    """Return the numbers or category codes in `column` as floats (n_rows,), with NaN for a missing value."""
    if column.dtype == "category":
        column = column.cat.codes.where(column.notna())
    return column.to_numpy(float).clip(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)


def _is_date_column(table: Table, column_name: str, train_row_count: int) -> bool:
    """Return whether the leading training rows of `column_name` have values, all of which are dates or times of day."""
    sample = table.get_text(column_name, min(train_row_count, _MAX_DATE_SAMPLE_ROWS))
    values = set(sample).difference(MISSING_VALUE_TOKENS)
    return bool(values) and all(map(_DATE_OR_TIME.match, values))


def _is_timestamp_or_id(column: pd.Series, sequence_ids: Ints) -> bool:
    """Return whether `column` is monotonic within each of `sequence_ids`, or is categorical and mostly unique."""
    has_timestamp_name = normalize_name(str(column.name)) in _TIMESTAMP_COLUMN_NAMES
    min_change_count = 1 if has_timestamp_name else _MIN_TIMESTAMP_CHANGES
    if column.dtype == "category":
        if column.nunique() > len(column) / 2:
            return True
        # Dates rarely sort correctly as text, but they do not recur, so codes in order of appearance are monotonic.
        appearance_codes, _ = pd.factorize(column)
        column = pd.Series(appearance_codes).where(column.notna().to_numpy())

    differences = column.groupby(sequence_ids).diff()
    decrease_count = (differences < 0).sum()
    increase_count = (differences > 0).sum()
    is_monotonic = decrease_count == 0 or increase_count == 0
    return is_monotonic and decrease_count + increase_count >= min_change_count
