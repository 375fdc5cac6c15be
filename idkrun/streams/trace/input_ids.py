"""The `input` and `stream` columns of a trace, which identify each row's input and sequence and define time order."""

import logging

import numpy as np
import pandas as pd

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError
from idkrun.tables.table import Table

_MAX_EXACT_INTEGER = 2**53  # From here on, a float64 cannot tell consecutive integers apart.

_logger = logging.getLogger(__name__)


def read_sequence_ids(table: Table) -> Ints:
    """Return each row's sequence (n_rows,), numbered in order of appearance. With no `stream` column, all are 0."""
    if not table.find_column("stream"):
        return np.zeros(len(table), np.int64)
    sequence_ids, _ = pd.factorize(table.parse_labels("stream").codes)
    return sequence_ids


def try_parse_numeric_ids(table: Table, input_column: str) -> Floats | None:
    """Return `input_column` as numbers (n_rows,), or None if any cell is not a number."""
    try:
        return table.parse_numbers(input_column)
    except InputError:
        return None


def factorize_input_ids(table: Table, input_column: str, numeric_ids: Floats | None, sequence_ids: Ints) -> Ints:
    """Return each row's input (n_rows,), numbered in order of appearance.

    An input is identified by its sequence and its ID, because sequences may reuse IDs. `numeric_ids` is the result of
    `try_parse_numeric_ids`, and `sequence_ids` has shape (n_rows,).
    """
    has_integer_ids = numeric_ids is not None and _are_exact_integers(numeric_ids)
    if has_integer_ids:
        id_codes, _ = pd.factorize(np.asarray(numeric_ids, np.int64))
    else:
        # Other IDs are compared as text, because rounding to float64 could make two of them equal.
        id_codes = table.factorize_column(input_column)

    missing_rows = np.flatnonzero(id_codes < 0)
    if len(missing_rows):
        raise table.make_error(missing_rows[0], input_column, "the input has no ID. Fill it in, or remove the row.")
    if has_integer_ids and not sequence_ids.any():
        return id_codes
    input_codes, _ = pd.factorize(sequence_ids * len(table) + id_codes)
    return input_codes


def _are_exact_integers(values: Floats) -> bool:
    """Return whether all `values` are integers that float64 represents without rounding."""
    return bool(np.abs(values).max() < _MAX_EXACT_INTEGER and (values == values.round()).all())


def check_unique_keys(table: Table, input_column: str, row_keys: Ints, is_per_model: bool) -> None:
    """Raise InputError for the first duplicate in `row_keys` (n_rows,).

    A key is a non-negative code for the row's input or, if `is_per_model`, for its input and model.
    """
    if np.bincount(row_keys).max() <= 1:
        return
    row_index = pd.Index(row_keys).duplicated().argmax()
    input_id = table.get_text(input_column)[row_index]
    scope = " for this classifier" if is_per_model else ""
    problem = f"input {input_id!r} is repeated{scope}. Remove one row, or add a stream column to separate sequences."
    raise table.make_error(row_index, input_column, problem)


def order_inputs_by_appearance(input_codes: Ints, first_rows: Ints, first_model_mask: Bools) -> Ints:
    """Return the permutation (n_inputs,) that sorts the inputs of a long-layout trace by their first row.

    An input that the first model lacks is placed after the input in the row above it. Otherwise it would come last
    in a file that lists all rows of one model before those of the next.

    Args:
        input_codes: (n_rows,) The input of each row.
        first_rows: (n_inputs,) The first row of each input.
        first_model_mask: (n_inputs,) The inputs for which the first model has a row.
    """
    row_sort_keys = pd.Series(first_rows[input_codes]).where(first_model_mask[input_codes]).ffill()
    return np.argsort(row_sort_keys.to_numpy()[first_rows], kind="stable")


def order_inputs_by_numeric_id(numeric_ids: Floats, sequence_ids: Ints) -> Ints:
    """Return the permutation (n_inputs,) that sorts each sequence by `numeric_ids` and keeps their interleaving."""
    order = np.empty(len(numeric_ids), np.int64)
    positions_by_sequence = np.argsort(sequence_ids, kind="stable")
    order[positions_by_sequence] = np.lexsort((numeric_ids, sequence_ids))
    return order


def log_input_id_jumps(
    table: Table, input_column: str, numeric_ids: Floats, input_rows: Ints, sequence_ids: Ints
) -> None:
    """Log the first jump in IDs that mostly increase by 1 within a sequence, which suggests lost or reordered rows.

    `numeric_ids` has shape (n_rows,). `input_rows` and `sequence_ids` have a table row and the sequence of each input,
    in time order (n_inputs,).
    """
    increments = pd.Series(numeric_ids[input_rows]).groupby(sequence_ids).diff().dropna()
    jumps = increments[increments != 1]
    if not 0 < len(jumps) < len(increments) / 2:
        return
    row_index = input_rows[jumps.index[0]]
    input_id = numeric_ids[row_index]
    previous_id = input_id - jumps.iloc[0]
    problem = (
        f"the input IDs jump from {previous_id:.15g} to {input_id:.15g} (total jumps: {len(jumps):,}). These inputs "
        "are treated as consecutive. If a long interval separates them, start a new sequence in a stream column."
    )
    _logger.info("%s", table.make_error(row_index, input_column, problem))
