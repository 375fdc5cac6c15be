"""`read_trace`: reads a `Trace` from a file or a DataFrame."""

import os
from collections.abc import Collection

import numpy as np
import pandas as pd

from idkrun.errors import InputError
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.audited_sample import extract_audited_sample
from idkrun.streams.trace.column_names import is_trace_header
from idkrun.streams.trace.confidences import read_confidences
from idkrun.streams.trace.costs import read_cost_file, read_prerequisites, read_times
from idkrun.streams.trace.labels import find_label_column, read_correctness, read_labels
from idkrun.streams.trace.layout_detection import detect_layout, validate_model_file
from idkrun.streams.trace.probabilities import encode_probabilities, extract_probability_columns
from idkrun.streams.trace.trace import Trace
from idkrun.tables.table import read_table

type TableSource = str | os.PathLike[str] | pd.DataFrame


def read_trace(
    source: TableSource,
    cost_file: TableSource | None = None,
    require_costs: bool = True,
    require_order: bool | None = True,
    literal_labels: Collection[str] = (),
) -> Trace:
    """Read the trace in `source`, in the wide or the long layout.

    Args:
        source: A table, or a directory with one file for each model.
        cost_file: Costs that override the times in the trace.
        require_costs: Whether to reject a trace without valid times for every model. If not, its costs are all 0.
        require_order: Whether to reject a source that does not define the order of its inputs. If None, it is
            rejected only if it has a stream column.
        literal_labels: Labels to add to `Trace.literal_labels`, such as those of a saved policy.
    """
    table = read_table(source, required_columns=is_trace_header, name="The trace", validate_part=validate_model_file)
    table = extract_audited_sample(table)
    table, probability_columns = extract_probability_columns(table)
    parsed_cost_file = None
    if cost_file is not None:
        cost_table = read_table(cost_file, required_columns=["name", "cost"], name="The cost table")
        parsed_cost_file = read_cost_file(cost_table)
    layout = detect_layout(table, () if parsed_cost_file is None else parsed_cost_file.row_by_name)
    has_stream_column = bool(table.find_column("stream"))
    if require_order is None:
        require_order = has_stream_column
    if require_order and not layout.is_sorted_by_input:
        table.require_row_order("If they are independent, fit the policy with --independent.")

    label_column = find_label_column(table)
    has_labeled_predictions = label_column is not None and layout.has_field("prediction")
    is_correctness_only = layout.has_field("correct") and not has_labeled_predictions
    has_oracle_confidence = is_correctness_only and not layout.has_field("confidence")

    confidences = read_confidences(layout)
    has_confidence_mask = ~np.isnan(confidences)
    if is_correctness_only:
        labels = read_correctness(layout, has_confidence_mask)
    else:
        labels = read_labels(layout, label_column, has_confidence_mask, literal_labels)
    if has_oracle_confidence:
        confidences[labels.predictions != labels.y_true] = 0
    confidences[labels.predictions == FAILED] = np.nan

    try:
        times = read_times(layout, parsed_cost_file)
    except InputError:
        if require_costs:
            raise
        times = np.zeros(confidences.shape)

    return Trace(
        model_names=tuple(layout.model_names),
        class_labels=labels.class_labels,
        y_true=labels.y_true,
        sequence_ids=layout.sequence_ids,
        predictions=labels.predictions,
        confidences=confidences,
        times=times,
        prerequisites=read_prerequisites(layout.model_names, parsed_cost_file),
        has_oracle_confidence=has_oracle_confidence,
        literal_labels=labels.literal_labels,
        probabilities=encode_probabilities(layout, probability_columns, labels.class_labels),
        has_stream_column=has_stream_column,
    )
