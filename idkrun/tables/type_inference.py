"""Parsing a column as numbers, labels or booleans, and inferring whether a feature is numeric or categorical.

The same rules apply to columns from files and to arrays from Python.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError
from idkrun.labels import (
    BOOLEAN_VALUES,
    FORMULA_PREFIX_PATTERN,
    MISSING_LABELS,
    describe_case_merges,
    format_cell,
    map_to_modal_case,
    normalize_label_text,
)
from idkrun.tables.arrow_columns import (
    FactorizedColumn,
    compute_missing_mask,
    convert_to_arrow_column,
    convert_to_float64,
    factorize_as_text,
    has_numeric_type,
    match_pattern,
)
from idkrun.tables.number_formats import (
    AMBIGUOUS_SEPARATOR_PATTERN,
    DECIMAL_COMMA_PATTERN,
    INFINITY_PATTERN,
    MAX_LOW_CARDINALITY,
    MISSING_VALUE_TOKENS,
    NUMBER_PATTERN,
    is_number,
    is_quantity_column,
)

INFERENCE_ROW_COUNT = 200  # The number of leading rows from which a column's number format is inferred.
MAX_CELL_LENGTH_IN_MESSAGE = 60

# Up to this ratio of non-numeric to numeric values, the non-numeric ones are errors in a numeric column.
_MAX_NON_NUMERIC_RATIO = 0.1
_MAX_QUANTITY_SAMPLE = 5000  # The number of unique values that are tested for a repeated prefix or suffix.
_BOOLEAN_BY_TEXT = BOOLEAN_VALUES | {"1": 1, "yes": 1, "0": 0, "no": 0}
_NOT_BOOLEAN = -1

_logger = logging.getLogger(__name__)


class ParsedNumbers(NamedTuple):
    """The result of parsing cells as numbers without rejecting the non-numeric ones."""

    values: Floats  # NaN where a cell is missing or non-numeric.
    non_numeric_mask: Bools  # The cells that are neither a number nor a missing value.


@dataclass(frozen=True)
class RawColumn:
    """An untyped column, with methods that parse it and report the row of an invalid cell.

    Attributes:
        values: (n_rows,) As returned by `convert_to_arrow_column`. Whitespace is stripped only when a method needs
            it, because most columns have none.
        make_error: Returns the error for a row index and a description of the problem.
        delimiter: The field delimiter of the source, or an empty string if it is not delimited text.
        has_decimal_comma: Whether the columns that are used together with this one have decimal commas, or may have.
            It is set by `infer_decimal_separator`.
    """

    values: pa.ChunkedArray
    make_error: Callable[[int, str], InputError]
    delimiter: str = ""
    has_decimal_comma: bool = False

    @classmethod
    def from_array(cls, values: Any, name: str) -> RawColumn:
        """Wrap `values` (n_rows,), the column `name` of the `X` that is passed to an estimator."""

        def make_error(_row_index: int, problem: str) -> InputError:
            return InputError(f"Column {name!r}: {problem}")

        return cls(convert_to_arrow_column(values, "X", name), make_error)

    def get_text(self) -> list[str]:
        """Return the text of each cell, stripped and without the apostrophe that escapes a formula."""
        unique_texts, codes = factorize_as_text(self.values)
        unescaped_texts = pc.replace_substring_regex(unique_texts, f"^'({FORMULA_PREFIX_PATTERN})", r"\1")
        return unescaped_texts.take(codes).to_pylist()

    def factorize_cells(self) -> Ints:
        """Return codes (n_rows,) that are equal where the cells are equal, and -1 where a value is missing."""
        unique_texts, codes = factorize_as_text(self.values)
        unique_codes = np.where(compute_missing_mask(unique_texts), -1, np.arange(len(unique_texts)))
        return unique_codes[codes]

    def parse_numbers(self, allow_missing: bool = False, minimum: float = -np.inf, maximum: float = np.inf) -> Floats:
        """Return finite numbers (n_rows,) in [`minimum`, `maximum`]. With `allow_missing`, a missing value is NaN."""
        values, non_numeric_mask = self.coerce_to_numbers()
        alternative = ", or leave it blank" if allow_missing else ""
        self._reject_cells(
            non_numeric_mask, f"{{cell}} is not a number. Write a plain number, such as 1234.5{alternative}."
        )
        self._check_finite(values)
        if not allow_missing:
            self._reject_cells(np.isnan(values), "a number is required, but the cell contains {cell}. Fill it in.")
        valid_range = f"at least {minimum:g}" if maximum == np.inf else f"from {minimum:g} to {maximum:g}"
        out_of_range_mask = (values < minimum) | (values > maximum)
        self._reject_cells(out_of_range_mask, f"{{cell}} is out of range. Write a number that is {valid_range}.")
        return values

    def parse_labels(self, allow_missing: bool = False) -> pd.Categorical:
        """Return normalized labels (n_rows,) with sorted categories. With `allow_missing`, a blank or "?" is NaN."""
        labels = self._merge_case_variants(self.parse_literal_labels())
        if not allow_missing:
            self._reject_cells(
                labels.isna(), "a label is required, but the cell contains {cell}. Fill it in, or remove the row."
            )
        return labels

    def parse_literal_labels(self) -> pd.Categorical:
        """Return normalized labels (n_rows,) with sorted categories, keeping letter case and "?". A blank is NaN."""
        return _convert_to_labels(factorize_as_text(self.values))

    def parse_booleans(self) -> Bools:
        """Return booleans (n_rows,) from 1 and 0, true and false, or yes and no."""
        labels = self.parse_literal_labels()
        self._reject_cells(labels.isna(), "a boolean is required, but the cell contains {cell}. Write 1 or 0.")
        category_values = [_BOOLEAN_BY_TEXT.get(label.lower(), _NOT_BOOLEAN) for label in labels.categories]
        values = np.array(category_values, np.int8)[labels.codes]
        self._reject_cells(values == _NOT_BOOLEAN, "{cell} is not a boolean. Write 1 or 0.")
        return values == 1

    def parse_feature(self) -> Floats | pd.Categorical:
        """Return categories if the column is declared or inferred to be categorical, and otherwise finite numbers.

        The result has shape (n_rows,), and may contain missing values.
        """
        if pa.types.is_dictionary(self.values.type):
            return self.parse_labels(allow_missing=True)
        values = self._try_cast_to_numbers()
        if values is None:
            factorized = factorize_as_text(self.values)
            unique_numbers = self._parse_unique_texts(factorized)
            if _is_categorical(factorized, unique_numbers):
                return self._merge_case_variants(_convert_to_labels(factorized))
            self._reject_cells(
                unique_numbers.non_numeric_mask[factorized.codes],
                "{cell} is not a number. Write a plain number, such as 1234.5, or leave it blank. If the column is "
                "categorical, prefix its numeric values with a letter, or give it the pandas dtype category.",
            )
            values = unique_numbers.values[factorized.codes]
        self._check_finite(values)
        return values

    def coerce_to_numbers(self) -> ParsedNumbers:
        """Parse each row as a number, with NaN for a missing or non-numeric cell. Infinity is allowed."""
        values = self._try_cast_to_numbers()
        if values is not None:
            return ParsedNumbers(values, np.zeros(len(values), bool))
        factorized = factorize_as_text(self.values)
        unique_values, non_numeric_mask = self._parse_unique_texts(factorized)
        return ParsedNumbers(unique_values[factorized.codes], non_numeric_mask[factorized.codes])

    def _merge_case_variants(self, labels: pd.Categorical) -> pd.Categorical:
        """Return the literal `labels` (n_rows,) in their most frequent letter case, and with NaN for "?"."""
        canonical_labels = map_to_modal_case(count_labels(labels))
        merged_labels = [label for label, canonical_label in canonical_labels.items() if label != canonical_label]
        if merged_labels:
            row_index = int(labels.isin(merged_labels).argmax())
            _logger.warning("%s", self.make_error(row_index, describe_case_merges(canonical_labels)))
        elif "?" not in canonical_labels:
            return labels
        merged_texts = ["" if label in MISSING_LABELS else canonical_labels[label] for label in labels.categories]
        return _build_categorical([*merged_texts, ""], labels.codes)

    def _try_cast_to_numbers(self) -> Floats | None:
        """Return the numbers (n_rows,) if Arrow can cast every non-missing cell, and otherwise None.

        This is the fast path. The casts are tried from the fastest to the most tolerant.
        """
        if has_numeric_type(self.values):
            return convert_to_float64(self.values)
        texts = self.values.cast(pa.string())
        if self.has_decimal_comma:
            return None
        for cast in (convert_to_float64, _cast_with_missing_values, _cast_with_whitespace):
            with suppress(pa.ArrowInvalid):
                cast(texts[:INFERENCE_ROW_COUNT])  # Arrow is slow to fail on a long array, so a prefix is tried first.
                return cast(texts)
        return None

    def _parse_unique_texts(self, factorized: FactorizedColumn) -> ParsedNumbers:
        """Parse `factorized.unique_texts` as numbers in any supported format. The results have shape (n_unique,).

        Raises:
            InputError: A cell has an ambiguous separator.
        """
        texts, codes = factorized
        number_mask = match_pattern(texts, f"{NUMBER_PATTERN}|{INFINITY_PATTERN}")
        texts_with_point = pc.replace_substring(texts, ",", ".")
        castable_texts = pc.replace_substring(texts_with_point, "−", "-")
        values = convert_to_float64(pa.chunked_array([pc.if_else(number_mask, castable_texts, None)]))
        non_numeric_mask = ~number_mask & ~np.asarray(compute_missing_mask(texts))

        ambiguous_mask = self._compute_ambiguous_mask(texts)
        if ambiguous_mask.any():
            self._reject_cells(
                ambiguous_mask[codes],
                "{cell} is ambiguous: it may contain a decimal separator or a thousands separator. "
                "Use one decimal separator in the whole file, and no thousands separators.",
            )

        # In a column with no numbers other than 0 and 1, True and False are numbers too, as in Python.
        if non_numeric_mask.any() and np.isin(values[number_mask], (0, 1)).all():
            lowercase_texts = pc.utf8_lower(texts.filter(non_numeric_mask))
            boolean_values = pc.index_in(lowercase_texts, pa.array(["false", "true"]))
            if boolean_values.null_count == 0:
                values[non_numeric_mask] = boolean_values.to_numpy()
                non_numeric_mask = np.zeros_like(non_numeric_mask)
        return ParsedNumbers(values, non_numeric_mask)

    def _compute_ambiguous_mask(self, texts: pa.Array) -> Bools:
        """Return a mask of the `texts` whose separator may be a thousands separator.

        1,234 is ambiguous unless the numbers use decimal commas. 1.234 is ambiguous if they do. Decimal commas in
        other columns count only if no number in this one has an unambiguous decimal point.
        """
        candidate_mask = match_pattern(texts, AMBIGUOUS_SEPARATOR_PATTERN)
        if not candidate_mask.any():
            return candidate_mask
        point_mask = match_pattern(texts, r"\.")
        has_decimal_point = (point_mask & match_pattern(texts, NUMBER_PATTERN) & ~candidate_mask).any()
        if _contains_decimal_comma(texts, self.delimiter) or (self.has_decimal_comma and not has_decimal_point):
            return candidate_mask & point_mask
        return candidate_mask & ~point_mask

    def _check_finite(self, values: Floats) -> None:
        """Raise InputError for the first infinity in `values` (n_rows,)."""
        self._reject_cells(np.isinf(values), "{cell} is not finite. Write a finite number.")

    def _reject_cells(self, invalid_mask: Bools, message_template: str) -> None:
        """Raise InputError for the first row in `invalid_mask`, if any, with its text as {cell} in the template."""
        if invalid_mask.any():
            row_index = int(invalid_mask.argmax())
            text = format_cell(self.values[row_index].as_py()).strip()
            cell = repr(text[:MAX_CELL_LENGTH_IN_MESSAGE]) if text else "no value"
            raise self.make_error(row_index, message_template.format(cell=cell))


def infer_decimal_separator(columns: Sequence[RawColumn]) -> list[RawColumn]:
    """Return `columns`, which are used together, with `has_decimal_comma` set if any has unambiguous decimal commas.

    Semicolons imply decimal commas too, if there are whole numbers and no unambiguous decimal point: among them,
    2.400 may be a whole number.

    There is one exception. If another column has decimal points, and the delimiter is a comma or absent, a column
    with a few recurring values such as "1,2" holds lists of codes. It is returned as a categorical column.
    """
    comma_indices = [index for index, column in enumerate(columns) if _is_decimal_comma_column(column)]
    if not comma_indices:
        if columns and columns[0].delimiter == ";" and _has_integers_without_decimal_point(columns):
            return [replace(column, has_decimal_comma=True) for column in columns]
        return list(columns)

    samples = [_sample_number_texts(column) for column in columns]
    code_list_indices = set()
    if columns[0].delimiter in (",", "") and any("." in text for sample in samples for text in sample):
        code_list_indices = {index for index in comma_indices if _has_few_recurring_values(samples[index])}
    has_decimal_comma = len(code_list_indices) < len(comma_indices)
    return [
        replace(column, values=column.values.dictionary_encode())
        if index in code_list_indices
        else replace(column, has_decimal_comma=has_decimal_comma)
        for index, column in enumerate(columns)
    ]


def _has_integers_without_decimal_point(columns: Sequence[RawColumn]) -> bool:
    """Return whether the leading rows of `columns` have a whole number, and no unambiguous decimal point."""
    chunks = [chunk for column in columns for chunk in column.values[:INFERENCE_ROW_COUNT].cast(pa.string()).chunks]
    texts = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()))
    numbers = texts.filter(match_pattern(texts, NUMBER_PATTERN) & ~match_pattern(texts, AMBIGUOUS_SEPARATOR_PATTERN))
    return len(numbers) > 0 and not match_pattern(numbers, r"\.").any()


def _is_decimal_comma_column(column: RawColumn) -> bool:
    """Return whether the leading rows of `column` are all numbers, and one has an unambiguous decimal comma."""
    if column.values.type != pa.string():
        return False
    has_comma = pc.any(pc.match_substring(column.values[:INFERENCE_ROW_COUNT], ",")).as_py()
    if not has_comma:
        return False
    return _contains_decimal_comma(pa.array(_sample_number_texts(column), pa.string()), column.delimiter)


def _sample_number_texts(column: RawColumn) -> list[str]:
    """Return the non-missing cells in the leading rows of `column` if all are numbers, and otherwise an empty list."""
    texts = (format_cell(cell).strip() for cell in column.values[:INFERENCE_ROW_COUNT].to_pylist())
    non_missing_texts = [text for text in texts if text not in MISSING_VALUE_TOKENS]
    return non_missing_texts if all(map(is_number, non_missing_texts)) else []


def _contains_decimal_comma(texts: pa.Array, delimiter: str) -> bool:
    """Return whether one of `texts` has a comma that must be a decimal separator, as any is if `delimiter` is ";"."""
    comma_texts = texts.filter(match_pattern(texts, DECIMAL_COMMA_PATTERN))
    if len(comma_texts) == 0:
        return False
    return delimiter == ";" or not match_pattern(comma_texts, AMBIGUOUS_SEPARATOR_PATTERN).all()


def _has_few_recurring_values(texts: list[str]) -> bool:
    """Return whether `texts` has low cardinality, and its unique values occur at least twice on average."""
    return len(set(texts)) <= min(MAX_LOW_CARDINALITY, len(texts) / 2)


def count_labels(labels: pd.Categorical) -> Counter[str]:
    """Return the number of rows of each category of `labels`, in order of appearance, which breaks ties."""
    codes = labels.codes[labels.codes >= 0]
    row_counts = np.bincount(codes, minlength=len(labels.categories))
    order = pd.unique(np.append(pd.unique(codes), np.arange(len(row_counts))))  # Unused categories come last.
    return Counter(dict(zip(labels.categories[order], row_counts[order].tolist(), strict=True)))


def _convert_to_labels(factorized: FactorizedColumn) -> pd.Categorical:
    """Return the normalized labels (n_rows,) of `factorized`."""
    normalized_texts = [normalize_label_text(text) for text in factorized.unique_texts.to_pylist()]
    return _build_categorical(normalized_texts, factorized.codes)


def _build_categorical(texts: list[str], codes: Ints) -> pd.Categorical:
    """Return `texts[codes]` with sorted categories, and with NaN for an empty string. `texts` may have duplicates."""
    categories = pd.Index(sorted(set(texts) - {""}), dtype=str)
    code_dtype = np.min_scalar_type(-1 - len(categories))  # The smallest signed type that holds every code.
    category_codes = categories.get_indexer(texts).astype(code_dtype)
    return pd.Categorical.from_codes(category_codes.take(codes), categories, validate=False)


def _is_categorical(factorized: FactorizedColumn, unique_numbers: ParsedNumbers) -> bool:
    """Return whether a column is categorical, given `unique_numbers`, the parse of `factorized.unique_texts`.

    Non-numeric values must be frequent. Also, either the numbers have low cardinality (2, 4, more), or the non-numeric
    values have high cardinality too (the diagnosis codes 250.1, V45, E88).
    """
    values, non_numeric_mask = unique_numbers
    if not non_numeric_mask.any():
        return False
    number_mask = ~np.isnan(values)
    if number_mask.any():
        row_counts = np.bincount(factorized.codes)
        max_invalid_row_count = max(1, _MAX_NON_NUMERIC_RATIO * row_counts[number_mask].sum())
        if row_counts[non_numeric_mask].sum() <= max_invalid_row_count:
            return False

    non_numeric_texts = factorized.unique_texts.filter(non_numeric_mask)
    non_numeric_cardinality = len(non_numeric_texts)
    numeric_cardinality = len(np.unique(values[number_mask]))
    if is_quantity_column(non_numeric_texts[:_MAX_QUANTITY_SAMPLE].to_pylist(), len(factorized.codes)):
        return False
    if numeric_cardinality <= MAX_LOW_CARDINALITY:
        return True
    return non_numeric_cardinality > max(MAX_LOW_CARDINALITY, _MAX_NON_NUMERIC_RATIO * numeric_cardinality)


def _cast_with_missing_values(texts: pa.ChunkedArray) -> Floats:
    """Cast `texts` to float64, with NaN for `MISSING_VALUE_TOKENS`."""
    return convert_to_float64(pc.if_else(compute_missing_mask(texts), None, texts))


def _cast_with_whitespace(texts: pa.ChunkedArray) -> Floats:
    """Strip `texts`, and cast them to float64 with NaN for `MISSING_VALUE_TOKENS`."""
    return _cast_with_missing_values(pc.utf8_trim_whitespace(texts))
