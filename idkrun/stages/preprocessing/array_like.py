"""Normalization of a user's array-like `X` into a *table*: a pandas DataFrame or a two-dimensional NumPy array.

Types are detected by their attributes, so that prediction on an array imports neither pandas nor `numpy.ma`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import pandas as pd

from idkrun.errors import InputError

_MAX_EXACT_FLOAT_INTEGER = 2**53


def is_data_frame(table: Any) -> bool:
    return hasattr(table, "iloc")


def has_column_names(table: Any) -> bool:
    """Return whether `table` is a DataFrame whose column labels are all strings."""
    return is_data_frame(table) and all(isinstance(name, str) for name in table.columns)


def is_masked_array(values: Any) -> bool:
    return hasattr(values, "recordmask")


def is_keyed_by_column(X: Any) -> bool:
    """Return whether `X` is a mapping or a list of mappings."""
    return isinstance(X, Mapping) or (_is_non_empty_list(X) and isinstance(X[0], Mapping))


def get_column_values(table: Any, position: int) -> Any:
    """Return the column of `table` at `position`, as a NumPy array or a pandas extension array."""
    return table.iloc[:, position].values if is_data_frame(table) else table[:, position]


def convert_to_table(X: Any) -> Any:
    """Return `X` as a DataFrame if it has named columns, and otherwise as a two-dimensional array."""
    # The wording of both errors includes the phrases that scikit-learn's estimator checks match.
    table = X if type(X) is np.ndarray else _convert_array_like(X)
    if table.ndim != 2:
        raise InputError(
            f"X has shape {table.shape}, but must be two-dimensional. Reshape your data: "
            "[row] is one row, and X.reshape(-1, 1) is one column."
        )
    if type(table) is np.ndarray and table.dtype.kind == "c":
        raise InputError("Complex data not supported. Pass the real and imaginary parts of X as separate columns.")
    return table


def fill_masked_values(X: Any) -> Any:
    """Return a masked array or a list of masked rows with NaN for the masked values. Return any other `X` unchanged."""
    if _is_non_empty_list(X) and is_masked_array(X[0]):
        X = np.ma.stack(X)
    if not is_masked_array(X):
        return X
    dtype_with_nan = X.dtype if X.dtype.kind in "fc" else object
    return X.astype(dtype_with_nan).filled(np.nan)


def _is_non_empty_list(X: Any) -> bool:
    return isinstance(X, list | tuple) and bool(X)


def _convert_array_like(X: Any) -> Any:
    """Return `X` as a DataFrame or as an array with any number of dimensions."""
    X = fill_masked_values(X)
    if type(X) is np.ndarray or is_data_frame(X):
        return X
    if hasattr(X, "toarray"):
        raise InputError("X is sparse, which is not supported. Pass X.toarray().")
    if hasattr(X, "to_pandas"):
        return X.to_pandas()
    return _convert_to_data_frame(X) if is_keyed_by_column(X) else _convert_to_array(X)


def _convert_to_data_frame(X: Any) -> pd.DataFrame:
    """Convert one row as a dict, a list of such rows, or a dict of columns."""
    is_single_row = isinstance(X, Mapping) and all(np.ndim(value) == 0 for value in X.values())
    try:
        return pd.DataFrame([X] if is_single_row else X)
    except ValueError:
        raise InputError("The columns of X differ in length. Use NaN for a missing value.") from None


def _convert_to_array(X: Any) -> Any:
    """Convert nested sequences, using the object dtype where a common dtype would alter the values."""
    try:
        array = np.asarray(X)
    except ValueError:
        raise InputError("The rows of X differ in length. Use NaN for a missing value.") from None
    if array.dtype.kind == "U":  # NumPy has converted any numbers to text.
        return np.asarray(X, dtype=object)
    is_float_list = isinstance(X, list | tuple) and array.dtype.kind == "f"
    if is_float_list and (abs(array) >= _MAX_EXACT_FLOAT_INTEGER).any():  # Long integer codes have lost digits.
        return np.asarray(X, dtype=object)
    return array
