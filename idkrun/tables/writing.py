"""CSV output that is safe from formula injection in a spreadsheet, and the reader that undoes its escaping."""

import re
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype

from idkrun.labels import FORMULA_PREFIX_PATTERN, unescape_formula
from idkrun.tables.number_formats import is_number


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV text, with formulas escaped, floats at full precision and missing values blank."""
    column_count = frame.shape[1]
    escaped_frame = pd.DataFrame({index: _escape_column(frame.iloc[:, index]) for index in range(column_count)})
    header = [_escape_formula(str(name)) for name in frame.columns]
    return escaped_frame.to_csv(index=False, header=header, lineterminator="\n")


def read_result_csv(path: Path) -> pd.DataFrame:
    """Read a file that holds the output of `format_csv`, and unescape its cells. Only a blank cell is missing."""
    frame = pd.read_csv(path, keep_default_na=False, na_values=[""])
    for name, column in frame.items():
        if not is_numeric_dtype(column):
            frame[name] = column.map(lambda cell: unescape_formula(cell) if isinstance(cell, str) else cell)
    return frame.rename(columns=unescape_formula)


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it. A number, such as -1, is not escaped."""
    if re.match(FORMULA_PREFIX_PATTERN, text) and not is_number(text):
        return f"'{text}"
    return text


def _escape_column(column: pd.Series) -> pd.Series:
    """Apply `_escape_formula` to the cells of `column`, unless its dtype is numeric."""
    if is_numeric_dtype(column):
        return column
    texts = column.astype("string")
    formula_mask = texts.str.match(FORMULA_PREFIX_PATTERN, na=False)
    if not formula_mask.any():
        return texts
    return texts.mask(formula_mask, texts[formula_mask].map(_escape_formula))
