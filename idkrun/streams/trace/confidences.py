"""Parsing and validation of a trace's confidence columns."""

import logging
import re
from contextlib import suppress
from functools import partial

import numpy as np

from idkrun.arrays import Floats
from idkrun.errors import InputError
from idkrun.labels import normalize_name
from idkrun.streams.trace.column_names import has_confidence_keyword, normalize_column_name
from idkrun.streams.trace.layouts import TraceLayout
from idkrun.tables.table import Table
from idkrun.tables.type_inference import MAX_CELL_LENGTH_IN_MESSAGE

# A cell such as "(0.5)" or "0.5-" is a score in an unsupported format, and must not be read as a model failure.
_MALFORMED_NUMBER = re.compile(r"\W*\d[\W\d]*")

_logger = logging.getLogger(__name__)


def read_confidences(layout: TraceLayout) -> Floats:
    """Return the confidences (n_models, n_inputs): NaN where one is missing, and 1 for a model with no such column."""
    confidences = np.ones((layout.model_count, layout.input_count))
    scored_model_indices = []
    for model_index, field_columns in enumerate(layout.field_columns):
        if "confidence" in field_columns:
            scored_model_indices.append(model_index)
        else:
            _check_no_misnamed_confidence_column(layout, model_index)
            _log_constant_confidence(layout, model_index)

    if scored_model_indices:
        parse_scores = partial(_parse_scores, layout.table)
        score_columns = layout.read_field("confidence", parse_scores, np.nan, scored_model_indices)
        for model_index, scores in zip(scored_model_indices, score_columns, strict=True):
            confidences[model_index] = scores
    return confidences


def _check_no_misnamed_confidence_column(layout: TraceLayout, model_index: int) -> None:
    """Raise InputError if an unassigned column's name is close to that of the confidence of `model_index`."""
    model_name = layout.model_names[model_index]
    expected_column = layout.get_canonical_column_name(model_index, "confidence")
    # In the wide layout, the column must contain the model's name. The underscores restrict that to whole words.
    model_token = f"_{normalize_name(model_name)}_" if layout.is_wide else "_"
    for column in layout.find_unassigned_columns():
        padded_name = f"_{normalize_column_name(column)}_"
        if model_token in padded_name and has_confidence_keyword(padded_name.replace(model_token, "_")):
            raise InputError(
                f"{layout.table.source_name} has no column {expected_column!r}, but {column!r} looks like one. If it "
                f"holds the confidence of {model_name!r}, rename it to {expected_column!r}. Otherwise remove it."
            )


def _log_constant_confidence(layout: TraceLayout, model_index: int) -> None:
    """Log that the predictions of `model_index` have no confidence. A long layout with none at all logs once."""
    has_predictions = "prediction" in layout.field_columns[model_index]
    if has_predictions and not layout.is_wide and layout.has_field("confidence"):
        _logger.info(
            "%s has no confidence for %r, so all its predictions get the same confidence.",
            layout.table.source_name,
            layout.model_names[model_index],
        )
    elif has_predictions and (layout.is_wide or model_index == 0):
        _logger.info(
            "%s has no column %r, so all those predictions get the same confidence.",
            layout.table.source_name,
            layout.get_canonical_column_name(model_index, "confidence"),
        )


def _parse_scores(table: Table, column: str) -> Floats:
    """Return `column` as real scores (n_rows,). "97%" gives 97. A missing value or text such as "timeout" gives NaN.

    Raises:
        InputError: Most values are non-numeric, one is a malformed number, or only some have a percent sign.
    """
    with suppress(InputError):
        return table.parse_numbers(column, allow_missing=True)  # The fast path, which needs none of the checks below.

    scores, non_numeric_mask = table.coerce_to_numbers(column)
    texts = table.get_text(column)
    is_mostly_non_numeric = non_numeric_mask.sum() > (~np.isnan(scores)).sum()
    for row_index in np.flatnonzero(non_numeric_mask).tolist():
        if is_mostly_non_numeric or _MALFORMED_NUMBER.fullmatch(texts[row_index]):
            cell = texts[row_index][:MAX_CELL_LENGTH_IN_MESSAGE]
            problem = f"{cell!r} is not a number. Write one plain score for each prediction, such as -0.9."
            raise table.make_error(row_index, column, problem)

    percent_mask = np.array([text.endswith("%") for text in texts])
    unitless_rows = np.flatnonzero(np.isfinite(scores) & ~percent_mask)
    if percent_mask.any() and len(unitless_rows):
        first_row = unitless_rows[0]
        problem = f"{texts[first_row]!r} has no % sign, but other cells do. Write all scores in the same unit."
        raise table.make_error(first_row, column, problem)
    return scores
