"""Class probabilities in a trace: the columns NAME_prob_LABEL, or prob_LABEL in the long layout.

They stand in for a model's prediction and confidence, which are then the most probable label and its probability.
"""

import logging

import numpy as np
import pyarrow as pa

from idkrun.arrays import Floats
from idkrun.labels import LabelIndex, normalize_name
from idkrun.streams.output_validation import MAX_PROBABILITY
from idkrun.streams.trace.column_names import (
    AMBIGUOUS_PREDICTION_ALIASES,
    LABEL_COLUMN_NAMES,
    find_field,
    group_probability_columns,
    normalize_column_name,
    split_column_name,
)
from idkrun.streams.trace.layouts import ABSENT_ROW, TraceLayout
from idkrun.tables.table import Table

# The probabilities (n_rows,) of each label, for each model name. The name is empty in the long layout.
type ProbabilityColumns = dict[str, dict[str, Floats]]

_logger = logging.getLogger(__name__)


def extract_probability_columns(table: Table) -> tuple[Table, ProbabilityColumns]:
    """Return `table` with a prediction and a confidence in place of each model's probabilities, and the latter.

    A blank cell is a probability of 0, and a row of blank cells is a missing output. A model that has a prediction
    column keeps it, and its probabilities are ignored.
    """
    probability_columns: ProbabilityColumns = {}
    for model_name, column_by_label in group_probability_columns(table.column_names).items():
        prediction_column = _find_prediction_column(table, model_name)
        if prediction_column:
            _logger.info(
                "%s: columns such as %r are ignored. To use class probabilities, remove the column %r.",
                table.source_name,
                next(iter(column_by_label.values())),
                prediction_column,
            )
            continue
        values = np.array([table.parse_numbers(name, True, 0, MAX_PROBABILITY) for name in column_by_label.values()])
        missing_mask = np.isnan(values).all(axis=0)
        values = np.nan_to_num(values)
        probability_columns[model_name] = dict(zip(column_by_label, values, strict=True))
        prefix = f"{model_name}_" if model_name else ""
        top_labels = np.array(list(column_by_label))[values.argmax(axis=0)]
        new_columns = {
            f"{prefix}prediction": pa.array(np.where(missing_mask, "", top_labels)),
            f"{prefix}confidence": pa.array(values.max(axis=0), mask=missing_mask),
        }
        table = table.replace_columns(column_by_label.values(), new_columns)
    return table, probability_columns


def encode_probabilities(
    layout: TraceLayout, probability_columns: ProbabilityColumns, class_labels: tuple[str, ...] | None
) -> Floats | None:
    """Return `Trace.probabilities`. A label that is not in `class_labels` is left out."""
    if not probability_columns or class_labels is None:
        return None
    label_index = LabelIndex(class_labels)
    columns_by_key = {normalize_name(name): columns for name, columns in probability_columns.items()}
    probabilities = np.zeros((layout.model_count, layout.input_count, len(class_labels)))
    for model_index, model_name in enumerate(layout.model_names):
        for label, values in columns_by_key.get(normalize_name(model_name) if layout.is_wide else "", {}).items():
            code = label_index.find_index(label)
            if code is None:
                continue
            if layout.row_indices is not None:
                row_indices = layout.row_indices[model_index]
                values = np.where(row_indices == ABSENT_ROW, 0, values[row_indices])
            probabilities[model_index, :, code] = values
    return probabilities


def _find_prediction_column(table: Table, model_name: str) -> str | None:
    """Return the prediction column of `model_name`, or else None. "a_log" also finds that of "a", and "" any."""
    model_key = f"{normalize_name(model_name)}_"
    for column in table.column_names:
        alias = normalize_column_name(column)
        if find_field(alias) == "prediction" and alias not in AMBIGUOUS_PREDICTION_ALIASES:
            return column
        for split in split_column_name(column):
            split_key = f"{normalize_name(split.model_name)}_"
            is_same_model = model_key in ("_", split_key, f"{split_key}log_")
            if split.field == "prediction" and is_same_model and alias not in LABEL_COLUMN_NAMES:
                return column
    return None
