"""The conversion of one model's outputs to the columns of a recorded trace."""

import math
from typing import Any

from idkrun.labels import normalize_label
from idkrun.streams.output_validation import MissingOutputError, ParsedOutput, parse_output, try_format_label
from idkrun.streams.trace.recording_journal import CallRecord

_FAILED_OUTPUT: ParsedOutput = (None, math.nan, None, None)


def build_call_record(outputs: list[Any], microseconds: float) -> CallRecord:
    """Validate and copy the `outputs` of one call, one for each input. Raise ValueError if one is malformed."""
    record = CallRecord([], [], microseconds, [], [])
    for output in outputs:
        try:
            label, confidence, probabilities, cost = parse_output(output)
        except MissingOutputError:
            label, confidence, probabilities, cost = _FAILED_OUTPUT
        if probabilities is not None:
            probabilities = {normalize_label(key): value for key, value in probabilities.items()}
        prediction = try_format_label(label)
        record.predictions.append(prediction)
        record.confidences.append(math.nan if prediction is None else confidence)
        record.probabilities.append(probabilities)
        record.costs.append(cost)
    return record


def build_model_columns(model_name: str, records: list[CallRecord]) -> dict[str, list[Any]]:
    """Return the columns of `model_name` in the wide layout, by name, from its consecutive `records`.

    If every valid output has probabilities, they replace the prediction and the confidence. If none has a confidence,
    that column is omitted; otherwise an output without one is a failure. Stated costs replace the times.
    """
    predictions = [prediction for record in records for prediction in record.predictions]
    confidences = [confidence for record in records for confidence in record.confidences]
    probabilities = [entry for record in records for entry in record.probabilities]
    costs = [cost for record in records for cost in record.costs]
    valid_indices = [index for index, prediction in enumerate(predictions) if prediction is not None]

    columns: dict[str, list[Any]] = {}
    labels = dict.fromkeys(label for entry in probabilities if entry for label in entry)
    if len(labels) > 1 and all(probabilities[index] for index in valid_indices):
        for label in labels:
            columns[f"prob_{label}"] = [entry.get(label, 0.0) if entry else math.nan for entry in probabilities]
    elif valid_indices and all(confidences[index] is None for index in valid_indices):
        columns["prediction"] = predictions
    else:
        columns["prediction"] = [
            None if confidence is None else prediction
            for prediction, confidence in zip(predictions, confidences, strict=True)
        ]
        columns["confidence"] = [math.nan if confidence is None else confidence for confidence in confidences]

    if any(cost is not None for cost in costs):
        columns["cost"] = [math.nan if cost is None else cost for cost in costs]
    else:  # Each input gets an equal fraction of its call's time.
        columns["time"] = [record.microseconds / len(record.costs) for record in records for _ in record.costs]
    return {f"{model_name}_{field}": values for field, values in columns.items()}
