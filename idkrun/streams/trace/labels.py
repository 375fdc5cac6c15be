"""Parsing and validation of a trace's true labels and predictions, and their encoding as class indices."""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from idkrun.arrays import Bools, Ints
from idkrun.errors import InputError
from idkrun.labels import LabelIndex, describe_case_merges, make_label_key, normalize_name
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.column_names import LABEL_COLUMN_NAMES, has_label_keyword
from idkrun.streams.trace.label_equivalence import (
    find_literal_labels,
    has_significant_agreement,
    map_to_canonical_labels,
)
from idkrun.streams.trace.layouts import ABSENT_ROW, TraceLayout
from idkrun.streams.trace.trace import UNLABELED
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS
from idkrun.tables.table import Table

_MISSING_CODE = -1  # As in `pandas.Categorical.codes`.
_MAX_SAMPLE_INPUTS = 2000

_logger = logging.getLogger(__name__)


class EncodedLabels(NamedTuple):
    """The label fields of a `Trace`, which documents them."""

    class_labels: tuple[str, ...] | None
    y_true: Ints  # (n_inputs,)
    predictions: Ints  # (n_models, n_inputs)
    literal_labels: tuple[str, ...] = ()


def find_label_column(table: Table) -> str | None:
    """Return the column of true labels in `table`, or None. If several have such a name, they must be equal."""
    columns = [column for column in map(table.find_column, LABEL_COLUMN_NAMES) if column]
    if not columns:
        return None
    label_column, *other_columns = columns
    for other_column in other_columns:
        other_keys = _convert_to_label_keys(table.parse_literal_labels(other_column))
        if not other_keys.equals(_convert_to_label_keys(table.parse_literal_labels(label_column))):
            raise InputError(
                f"{table.source_name}: both {label_column!r} and {other_column!r} could be the true label, and they "
                "differ. Remove or rename one."
            )
    return label_column


def read_labels(
    layout: TraceLayout, label_column: str | None, has_confidence_mask: Bools, known_literal_labels: Collection[str]
) -> EncodedLabels:
    """Encode the true labels in `label_column` and every model's predictions over one sorted set of classes.

    Without `label_column`, every input is `UNLABELED`. A prediction is `FAILED` if it is missing, or if it is outside
    `has_confidence_mask` (n_models, n_inputs). `known_literal_labels` are classes whatever this trace shows.
    """
    if label_column:
        true_labels = _read_true_labels(layout, label_column)
    else:
        true_labels = pd.Categorical.from_codes(np.full(layout.input_count, _MISSING_CODE), [])
    predicted_labels = layout.read_field("prediction", layout.table.parse_literal_labels, np.nan)
    columns = [true_labels, *predicted_labels]
    literal_labels = find_literal_labels(columns).union(known_literal_labels)
    canonical_labels = map_to_canonical_labels(columns, literal_labels)
    merge_message = describe_case_merges(canonical_labels)
    if merge_message:
        _logger.warning("%s: %s", layout.table.source_name, merge_message)

    # In `codes` and `occurrence_mask`, row 0 is the true label, and each later row is one model's prediction.
    candidate_labels, codes = _encode_jointly(columns, canonical_labels)
    codes[1:][~has_confidence_mask] = _MISSING_CODE
    occurrence_mask = _compute_occurrence_mask(codes, len(candidate_labels))
    class_mask = _compute_class_mask(candidate_labels, occurrence_mask[0], occurrence_mask[1:].any(axis=0))
    class_mask[candidate_labels == "?"] = "?" in literal_labels
    class_labels = candidate_labels[class_mask]
    _check_labels_overlap(layout, label_column, class_labels, occurrence_mask[:, class_mask])

    class_indices = np.where(class_mask, class_mask.cumsum() - 1, FAILED)
    recoding = np.append(class_indices, FAILED).astype(np.int32)  # _MISSING_CODE selects the appended entry.
    codes = recoding[codes]
    y_true = np.where(codes[0] == FAILED, UNLABELED, codes[0])
    predictions = codes[1:]
    if (y_true == UNLABELED).all():
        _check_no_misnamed_label_column(layout, class_labels, predictions)
        _logger.info(
            "%s has no true labels. If any are available, put them in a column named 'label'.", layout.table.source_name
        )
    return EncodedLabels(tuple(class_labels), y_true, predictions, tuple(sorted(literal_labels)))


def read_correctness(layout: TraceLayout, has_confidence_mask: Bools) -> EncodedLabels:
    """Encode a correctness-only trace: every true label is 0, and a prediction is 0 if correct and 1 if not.

    A prediction outside `has_confidence_mask` (n_models, n_inputs) is `FAILED`.
    """

    def parse_error_indicator(column: str) -> Ints:
        return (~layout.table.parse_booleans(column)).astype(np.int32)

    error_indicators = layout.read_field("correct", parse_error_indicator, FAILED)
    predictions = np.where(has_confidence_mask, error_indicators, FAILED).astype(np.int32)
    return EncodedLabels(None, np.zeros(layout.input_count, np.int32), predictions)


def _read_true_labels(layout: TraceLayout, label_column: str) -> pd.Categorical:
    """Return the true labels (n_inputs,). In the long layout, any row of an input may have it, and all must agree."""
    row_labels = layout.table.parse_literal_labels(label_column)
    row_indices = layout.row_indices
    if row_indices is None:
        return row_labels

    row_keys = _convert_to_label_keys(row_labels).codes
    keys = np.where(row_indices == ABSENT_ROW, _MISSING_CODE, row_keys[row_indices])  # (n_models, n_inputs)
    labeled_mask = keys != _MISSING_CODE
    # Each input takes its first row with a label, or else with "?", or else any row.
    present_mask = row_indices != ABSENT_ROW
    nonblank_mask = present_mask & ~row_labels.isna()[row_indices]
    priorities = np.sum([present_mask, nonblank_mask, labeled_mask], axis=0, dtype=np.int8)
    first_rows = row_indices[priorities.argmax(axis=0), np.arange(layout.input_count)]
    conflicts = np.argwhere(labeled_mask & (keys != row_keys[first_rows]))
    if len(conflicts):
        model_index, input_index = conflicts[0]
        row_index = row_indices[model_index, input_index]
        problem = (
            f"{row_labels[row_index]!r} differs from {row_labels[first_rows[input_index]]!r} in another row for the "
            "same input. Give each input one label."
        )
        raise layout.table.make_error(row_index, label_column, problem)
    return row_labels[first_rows]


def _convert_to_label_keys(labels: pd.Categorical) -> pd.Categorical:
    """Return `make_label_key` of the literal `labels` (n_rows,), with NaN for "?"."""
    keys = pd.Categorical([None if label == "?" else make_label_key(label) for label in labels.categories])
    return keys.take(labels.codes, allow_fill=True)


def _encode_jointly(columns: list[pd.Categorical], canonical_labels: dict[str, str]) -> tuple[pd.Index, Ints]:
    """Return the sorted `canonical_labels` of `columns`, and indices (n_columns, n_inputs) into them."""
    labels = pd.Index(sorted(set(canonical_labels.values())), dtype=object)
    codes = np.empty((len(columns), len(columns[0])), np.int32)
    for column_index, column in enumerate(columns):
        category_codes = labels.get_indexer(column.categories.map(canonical_labels))
        recoding = np.append(category_codes, _MISSING_CODE)  # _MISSING_CODE selects the appended entry.
        codes[column_index] = recoding[column.codes]
    return labels, codes


def _compute_occurrence_mask(codes: Ints, label_count: int) -> Bools:
    """Return a mask (n_columns, label_count) of the labels that occur in each row of `codes` (n_columns, n_inputs)."""
    occurrence_mask = np.zeros((len(codes), label_count + 1), bool)  # _MISSING_CODE selects the extra entry.
    for column_index, column_codes in enumerate(codes):
        occurrence_mask[column_index][column_codes] = True
    return occurrence_mask[:, :-1]


def _compute_class_mask(labels: pd.Index, true_mask: Bools, predicted_mask: Bools) -> Bools:
    """Return a mask of the `labels` that are classes, given masks of those that occur as true and as predicted.

    A token such as "NA" is a missing value unless it occurs as both. A predicted "None" is always a class, because it
    may be a model's "no class" output.
    """
    missing_token_mask = labels.isin(MISSING_VALUE_TOKENS)
    token_is_class_mask = predicted_mask & (true_mask | (labels == "None"))
    return np.where(missing_token_mask, token_is_class_mask, true_mask | predicted_mask)


def _check_labels_overlap(
    layout: TraceLayout, label_column: str | None, class_labels: pd.Index, occurrence_mask: Bools
) -> None:
    """Warn of a model that shares no label with the true labels or, if there are none, with the other models.

    Its outputs are then only features. Raise InputError if that holds for every model.

    `occurrence_mask` (1 + n_models, n_classes) marks the classes among the true labels, then among each model's
    predictions.
    """
    source_name = layout.table.source_name
    true_mask = occurrence_mask[0]
    predicted_masks = occurrence_mask[1:]
    if not predicted_masks.any():
        raise InputError(f"{source_name}: no model has both a prediction and a confidence on any input.")

    descriptions = []
    for model_index, predicted_mask in enumerate(predicted_masks):
        if true_mask.any():
            expected_mask = true_mask
            expected_source = f"the column {label_column!r} has none of them (it has"
        else:
            expected_mask = np.delete(predicted_masks, model_index, axis=0).any(axis=0)
            expected_source = "no other model predicts any of them (the others predict"
        if predicted_mask.any() and expected_mask.any() and not (predicted_mask & expected_mask).any():
            descriptions.append(
                f"{source_name}: the model {layout.model_names[model_index]!r} predicts labels such as "
                f"{class_labels[predicted_mask.argmax()]!r}, and {expected_source} "
                f"{class_labels[expected_mask.argmax()]!r})."
            )
    if len(descriptions) == predicted_masks.any(axis=1).sum():
        raise InputError(f"{descriptions[0]} Use the same label names in all columns.")
    for description in descriptions:
        _logger.warning("%s Its outputs are used only as features of the label.", description)


def _check_no_misnamed_label_column(layout: TraceLayout, class_labels: pd.Index, predictions: Ints) -> None:
    """Raise InputError if an unassigned column of an unlabeled trace looks like the true label.

    It does if its name is close to a label keyword, or if it agrees with one model's `predictions`
    (n_models, n_inputs) on a sample of the inputs.
    """
    table = layout.table
    label_index = LabelIndex(class_labels)
    stride = 1 + layout.input_count // _MAX_SAMPLE_INPUTS
    sample_inputs = np.arange(0, layout.input_count, stride)
    # In the long layout, the maximum selects a row that is not ABSENT_ROW.
    sample_rows = sample_inputs if layout.row_indices is None else layout.row_indices[:, sample_inputs].max(axis=0)

    def has_model_agreement(column: str) -> bool:
        # High-cardinality columns, such as features and IDs, are skipped because they are slow to parse as labels.
        cardinality = len(np.unique(table.factorize_column(column)[sample_rows]))
        if cardinality > 2 * len(class_labels) + 1:
            return False
        sample_labels = table.parse_literal_labels(column)[sample_rows]
        labeled_mask = sample_labels.codes != _MISSING_CODE
        class_indices = map(label_index.find_index, sample_labels[labeled_mask])
        codes = np.array([UNLABELED if index is None else index for index in class_indices])
        sample_predictions = predictions[:, sample_inputs[labeled_mask]]
        return any(has_significant_agreement(codes, model_predictions) for model_predictions in sample_predictions)

    for column in layout.find_unassigned_columns():
        if normalize_name(column) in LABEL_COLUMN_NAMES or table.get_blank_mask(column).all():
            continue
        if has_label_keyword(column) or has_model_agreement(column):
            raise InputError(
                f"{table.source_name} has no column 'label', but {column!r} looks like one. If it holds the true "
                "labels, rename it to 'label'. Otherwise remove it, and the trace is read as unlabeled."
            )
