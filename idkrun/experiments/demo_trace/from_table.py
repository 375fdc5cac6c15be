"""The work of `idkrun trace`: splits a table in time order, fits the reference model suite, and records its trace."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from idkrun.errors import InputError
from idkrun.experiments.demo_trace.features import build_feature_matrix
from idkrun.experiments.demo_trace.tree_models import MODEL_SUITE, fit_model_suite, record_model_outputs
from idkrun.tables.table import Table

_MIN_SPLIT_ROWS = 20
_MAX_CLASSES = 200

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoTraceOptions:
    """The options of `idkrun trace`.

    Attributes:
        label_column: The name or position of the column of true labels.
        sequence_column: The column that identifies each row's sequence. If None, a column named "stream" is used.
        ignored_columns: A selector, such as "id,notes" or "1-2", of the columns that are not features.
        train_fraction: The fraction of the rows, from the start, to train on.
        seed: The random seed of the models.
    """

    label_column: str
    sequence_column: str | None
    ignored_columns: str | None
    train_fraction: float
    seed: int


class ModelSummaryRow(NamedTuple):
    """One model's row in the printed summary of a trace, as text."""

    model_name: str
    mean_time: str
    error_rate: str


def build_demo_trace(table: Table, options: DemoTraceOptions, make_progress_bar: Callable[[int], Any]) -> pd.DataFrame:
    """Fit the model suite on the leading rows of `table`, and return its wide-layout trace on the remaining rows.

    `make_progress_bar` returns a tqdm progress bar for a given number of models.
    """
    table.require_row_order()
    label_column = table.require_column(options.label_column)
    sequence_column = (
        table.require_column(options.sequence_column) if options.sequence_column else table.find_column("stream")
    )
    if not 0 < options.train_fraction < 1:  # click's FloatRange accepts NaN.
        raise InputError(f"--train-share is {options.train_fraction}. It must be a fraction between 0 and 1.")
    labels = table.parse_labels(label_column)
    train_row_count = round(options.train_fraction * len(table))
    _validate_split(table, label_column, labels, train_row_count)

    ignored_columns = table.select_columns(options.ignored_columns) if options.ignored_columns else []
    non_feature_columns = {label_column, sequence_column, *ignored_columns}
    feature_columns = [name for name in table.column_names if name not in non_feature_columns]
    trace_columns = {"label": labels[train_row_count:]}
    sequence_ids = np.zeros(len(table), int)
    if sequence_column:
        sequence_names = table.parse_labels(sequence_column)
        sequence_ids = sequence_names.codes
        trace_columns["stream"] = sequence_names[train_row_count:]
    else:  # The column declares that the rows are in serving order.
        trace_columns["stream"] = np.ones(len(table) - train_row_count, np.int64)

    features = build_feature_matrix(table, feature_columns, sequence_ids[:train_row_count])
    train_features = features[:train_row_count]
    test_features = features[train_row_count:]
    with make_progress_bar(len(MODEL_SUITE)) as progress_bar:
        for name, model in fit_model_suite(train_features, labels.codes[:train_row_count], options.seed):
            outputs = record_model_outputs(model, test_features)
            trace_columns[f"{name}_prediction"] = pd.Categorical.from_codes(outputs.predictions, labels.categories)
            trace_columns[f"{name}_confidence"] = outputs.confidences
            trace_columns[f"{name}_time"] = outputs.microseconds
            progress_bar.update()
    return pd.DataFrame(trace_columns)


def summarize_models(trace: pd.DataFrame) -> list[ModelSummaryRow]:
    """Return the mean time and error rate of each model in `trace`, a result of `build_demo_trace`."""
    rows = []
    for name in MODEL_SUITE:
        mean_time = trace[f"{name}_time"].mean()
        error_rate = (trace[f"{name}_prediction"] != trace["label"]).mean()
        rows.append(ModelSummaryRow(name, f"{mean_time:.3g}", f"{error_rate:.1%}"))
    return rows


def _validate_split(table: Table, label_column: str, labels: pd.Categorical, train_row_count: int) -> None:
    """Raise InputError if a split at `train_row_count` has too few rows or `labels` has an unusable number of classes.

    Also log the number of test rows whose class is absent from the training rows.
    """
    test_row_count = len(table) - train_row_count
    if min(train_row_count, test_row_count) < _MIN_SPLIT_ROWS:
        raise InputError(
            f"{table.source_name} is split into {train_row_count} training rows and {test_row_count} trace rows, and "
            f"each part needs at least {_MIN_SPLIT_ROWS}. Provide a longer table, or change --train-share."
        )
    class_count = len(labels.categories)
    if class_count > min(_MAX_CLASSES, len(table) / 2):
        raise InputError(
            f"{table.source_name}, column {label_column!r}: {class_count:,} distinct labels exceed the limit of "
            f"{_MAX_CLASSES} or of half the rows. Pass the column of class labels as --label."
        )

    train_codes = labels.codes[:train_row_count]
    test_codes = labels.codes[train_row_count:]
    if len(np.unique(train_codes)) < 2:
        raise InputError(
            f"{table.source_name}, column {label_column!r}: the first {train_row_count} rows are all {labels[0]!r}, "
            "and training needs at least two classes. Sort the rows by time, or increase --train-share."
        )
    unseen_row_count = np.count_nonzero(~np.isin(test_codes, train_codes))
    if unseen_row_count:
        _logger.info(
            "%d trace rows have a label that is absent from the training rows. A higher --train-share may help.",
            unseen_row_count,
        )
