"""Numeric encoding of one feature column. `tables.type_inference` defines how its values are parsed."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from idkrun.arrays import Floats
from idkrun.errors import InputError
from idkrun.labels import BOOLEAN_VALUES, format_cell, normalize_label_text
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS, find_shared_affixes, is_number, split_quantity
lazy from idkrun.tables.type_inference import INFERENCE_ROW_COUNT, RawColumn, infer_decimal_separator

NUMERIC_DTYPE_KINDS = "biuf"  # Boolean, signed integer, unsigned integer and float.
_UNSUPPORTED_DTYPE_KINDS = "mMc"  # Timedelta, datetime and complex.


@dataclass(frozen=True)
class FeatureColumn:
    """A column that a model uses.

    Attributes:
        name: The column's name, or its position as text if the training table had no names.
        position: The zero-based index of the column in the training table.
        categories: The categories in the order of their codes, or None for a numeric column.
    """

    name: str
    position: int
    categories: tuple[str, ...] | None

    @cached_property
    def _code_by_category(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories or ())}

    @cached_property
    def _code_by_normalized_category(self) -> dict[str | float, float]:
        """The code is NaN for a key that is ambiguous, such as that of the two categories "a" and "A"."""
        codes: dict[str | float, float] = {}
        for code, category in enumerate(self.categories or ()):
            key = _normalize_category(category)
            codes[key] = np.nan if key in codes else code
        return codes

    @cached_property
    def _shared_affixes(self) -> tuple[str, str] | None:
        return find_shared_affixes(self.categories or ())

    def encode_category(self, value: Any) -> float:
        """Return the code of the category that equals `value`, or that alone matches it after normalization, or NaN.

        Raises:
            InputError: The categories are numbers with a unit, and `value` is another number.
        """
        text = format_cell(value)
        if text in self._code_by_category:
            return self._code_by_category[text]
        code = self._find_normalized_code(str(value))
        if not np.isnan(code):
            return code
        label_text = normalize_label_text(text)
        if label_text in self._code_by_category:
            return self._code_by_category[label_text]
        code = self._find_normalized_code(label_text)
        if np.isnan(code) and self._shared_affixes:
            self._reject_unknown_quantity(label_text)
        return code

    def encode_values(self, values: Any) -> Floats:
        """Return `values` (n_rows,) as numbers or category codes. A missing value or an unknown category is NaN."""
        if self.categories is not None:
            value_indices, distinct_values = pd.factorize(values)
            codes = np.array([*map(self.encode_category, distinct_values), np.nan])
            return codes[value_indices]  # A missing value has index -1, which selects the final NaN.
        _reject_unsupported_dtype(self.name, values)
        with suppress(TypeError, ValueError):
            return np.asarray(values, np.float64)
        return RawColumn.from_array(values, self.name).parse_numbers(allow_missing=True)

    def _reject_unknown_quantity(self, text: str) -> None:
        """Raise InputError if `text` is a number, alone or with `_shared_affixes`. It must not count as missing."""
        quantity = split_quantity(text)
        if is_number(text) or (quantity and quantity.affixes == self._shared_affixes):
            raise InputError(
                f"Column {self.name!r} contains {text!r}, but the model learned this column as categories, such as "
                f"{next(iter(self._code_by_category))!r}, because its numbers had a prefix or a suffix. Use one of "
                "those values, or write plain numbers in the training data and train again."
            )

    def _find_normalized_code(self, text: str) -> float:
        return self._code_by_normalized_category.get(_normalize_category(text), np.nan)


def infer_categories(names: Sequence[str], columns: Sequence[Any]) -> list[tuple[str, ...] | None]:
    """Return the categories of each of `columns`, or None for a numeric one, by the rules that apply to a file."""
    numeric_flags = [values.dtype.kind in NUMERIC_DTYPE_KINDS for values in columns]
    if all(numeric_flags):
        return [None] * len(columns)
    for name, values in zip(names, columns, strict=True):
        _reject_unsupported_dtype(name, values)

    # A numeric column only contributes to the inference of the decimal separator, for which its first rows suffice.
    raw_columns = [
        RawColumn.from_array(values[:INFERENCE_ROW_COUNT] if is_numeric else values, name)
        for name, values, is_numeric in zip(names, columns, numeric_flags, strict=True)
    ]
    raw_columns = infer_decimal_separator(raw_columns)
    return [
        None if is_numeric else _sort_categories_by_frequency(raw_column.parse_feature())
        for raw_column, is_numeric in zip(raw_columns, numeric_flags, strict=True)
    ]


def _sort_categories_by_frequency(feature: Any) -> tuple[str, ...] | None:
    """Return the categories of the pandas Categorical `feature`, most frequent first, or None if it is an array.

    The order matters because the paper's methods distinguish only a limited number of the lowest codes.
    """
    if isinstance(feature, np.ndarray):
        return None
    counts = np.bincount(feature.codes[feature.codes >= 0], minlength=len(feature.categories))
    return tuple(feature.categories[np.argsort(-counts, kind="stable")])


def _normalize_category(text: str) -> str | float:
    """Return a lookup key for `text` that ignores whitespace, letter case and number formatting.

    This is looser than the normalization of labels, because an unmatched category silently becomes a missing value,
    and pandas reads "01" as 1.
    """
    token = text.strip().lower()
    if token not in MISSING_VALUE_TOKENS:
        for number_type in (int, float):  # `int` comes first, because `float` would merge long integer codes.
            with suppress(ValueError):
                return number_type(BOOLEAN_VALUES.get(token, token))
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _reject_unsupported_dtype(name: str, values: Any) -> None:
    if values.dtype.kind in _UNSUPPORTED_DTYPE_KINDS:
        raise InputError(f"Column {name!r} has dtype {values.dtype}, which is unsupported. Convert it to real numbers.")
