"""Tests of whether the missing labels and missing outputs of a trace depend on what the models returned."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from idkrun.arrays import Bools, Floats
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.trace import Trace

# With 7 models there are 21 tests of the labels, and one exceeds this value for about 1% of random samples.
_CRITICAL_Z_SCORE = 3.5
# A threshold on a score gives an area under the ROC curve of 1, or about 0.9 if some other inputs are sampled too.
# Failures that are merely more frequent on hard inputs give less.
_MIN_CENSORING_AUC = 0.85


class Censoring(NamedTuple):
    """A model that was called only on some inputs, which were selected by the confidence of a cheaper model."""

    model_index: int
    gate_index: int


def has_selective_labels(trace: Trace, reference_index: int) -> bool:
    """Return whether the labeled rows differ from the others in a model's confidence or its disagreement rate."""
    if trace.labeled_mask.all() or not trace.labeled_mask.any():
        return False
    ranks = _compute_centered_ranks(trace)
    disagreement_masks = trace.predictions != trace.predictions[reference_index]
    features = np.vstack([ranks, np.abs(ranks), disagreement_masks])
    return any(abs(_compute_z_score(feature, trace.labeled_mask)) > _CRITICAL_Z_SCORE for feature in features)


def detect_censoring(trace: Trace) -> Censoring | None:
    """Return the first model whose missing outputs are predicted by a cheaper model's confidence, or None."""
    missing_masks = trace.predictions == FAILED
    incomplete_indices = np.flatnonzero(missing_masks.any(axis=1) & ~missing_masks.all(axis=1))
    if not len(incomplete_indices):
        return None
    ranks = _compute_centered_ranks(trace)
    for model_index in incomplete_indices:
        missing_mask = missing_masks[model_index]
        for gate_index in np.flatnonzero(trace.mean_costs < trace.mean_costs[model_index]):
            gate_ranks = ranks[gate_index]
            auc = 0.5 + abs(gate_ranks[missing_mask].mean() - gate_ranks[~missing_mask].mean())
            if auc >= _MIN_CENSORING_AUC and abs(_compute_z_score(gate_ranks, missing_mask)) > _CRITICAL_Z_SCORE:
                return Censoring(int(model_index), int(gate_index))
    return None


def compute_complete_mask(trace: Trace) -> Bools:
    """Return the rows (n_rows,) with an output from every model, other than models that have no output at all."""
    missing_masks = trace.predictions == FAILED
    return ~missing_masks[~missing_masks.all(axis=1)].any(axis=0)


def _compute_centered_ranks(trace: Trace) -> Floats:
    """Return the rank (n_models, n_rows) of each confidence, from -0.5 to 0.5, and 0 where it is missing."""
    ranks = pd.DataFrame(trace.confidences.T).rank(pct=True)
    return (ranks - ranks.mean()).fillna(0).to_numpy().T


def _compute_z_score(values: Floats, sample_mask: Bools) -> float:
    """Return the standardized sum of `values` (n_rows,) over `sample_mask`, if that were a random sample."""
    variance = values.var() * sample_mask.sum() * (1 - sample_mask.mean())
    return float((values - values.mean())[sample_mask].sum() / np.sqrt(variance)) if variance > 1e-12 else 0.0
