"""A canonical row order for a trace of independent inputs, in which the copies of one request are adjacent.

The order is a function of the rows' content, so folds, subsamples and the fitted policy do not depend on the file's
order. It is pseudo-random, so any block of rows is a random sample.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from idkrun.arrays import Bools, Ints
from idkrun.streams.trace.trace import Trace

# Outputs that are shared by more rows than both limits come from a saturated or discrete score, not from one request.
_MAX_COPY_FRACTION = 0.01
_MAX_COPY_COUNT = 20
# The confidences identify requests if they do so on at least this fraction of the rows on which a model is wrong.
_MIN_IDENTIFIED_FRACTION = 1 / 3


def order_independent_inputs(trace: Trace) -> Trace:
    """Return `trace` in the canonical order, with `request_ids` set."""
    trace = trace.reorder_class_labels(sorted(trace.class_labels or ()))
    models_by_name = np.argsort(trace.model_names)
    confidence_keys = _hash_rows(*trace.confidences[models_by_name])
    output_keys = _hash_rows(confidence_keys, *trace.predictions[models_by_name])
    row_keys = _hash_rows(output_keys, trace.y_true)
    tie_breakers = _hash_rows(*trace.times[models_by_name])

    # Rows that are equal by coincidence are numbered, so that they get different keys.
    identified_mask, copy_count = _detect_copies(trace, confidence_keys, output_keys)
    sorted_rows = np.lexsort((tie_breakers, row_keys))
    occurrences = pd.Series(sorted_rows).groupby(row_keys[sorted_rows]).cumcount().to_numpy()
    numbered_keys = _hash_rows(row_keys[sorted_rows], occurrences // copy_count)
    request_keys = np.where(identified_mask[sorted_rows], output_keys[sorted_rows], numbered_keys)

    order = np.argsort(request_keys, kind="stable")
    request_ids, _ = pd.factorize(request_keys[order])
    return replace(trace.select_inputs(sorted_rows[order]), request_ids=request_ids)


def _detect_copies(trace: Trace, confidence_keys: Ints, output_keys: Ints) -> tuple[Bools, int]:
    """Return the rows (n_rows,) whose confidences identify one request, and the typical number of its copies.

    Copies of a request have equal confidences, but so do different requests if the scores are rounded or discrete.
    Only copies always have equal predictions and labels too. Rows on which every model is correct are often equal by
    chance, so the evidence is taken from the others.
    """
    known_labels = np.where(trace.labeled_mask, trace.y_true, np.nan)
    columns = pd.DataFrame({"output": pd.factorize(output_keys)[0], "label": known_labels})
    rows_by_confidence = columns.groupby(confidence_keys, sort=False)
    is_mixed = (rows_by_confidence.transform("max") > rows_by_confidence.transform("min")).any(axis=1).to_numpy()
    copy_counts = rows_by_confidence.transform("size").to_numpy()
    identified_mask = ~is_mixed & (copy_counts <= max(_MAX_COPY_FRACTION * len(trace), _MAX_COPY_COUNT))

    informative_mask = trace.error_mask.any(axis=0) | (trace.predictions != trace.predictions[0]).any(axis=0)
    sample_mask = identified_mask & informative_mask
    if sample_mask.sum() <= _MIN_IDENTIFIED_FRACTION * informative_mask.sum():
        return np.zeros(len(trace), bool), 1
    copy_count = round(copy_counts[sample_mask].mean())
    # If the informative rows have no copies, equal rows among the others are equal by coincidence.
    return (identified_mask if copy_count > 1 else sample_mask), copy_count


def _hash_rows(*columns: np.ndarray) -> Ints:
    """Return a deterministic 64-bit hash (n_rows,) of the values in `columns`, each (n_rows,)."""
    table = pd.DataFrame(dict(enumerate(columns)), copy=False)
    return pd.util.hash_pandas_object(table, index=False).to_numpy().view(np.int64)
