"""The training data of a fit: a trace of the candidate models, with its reference, folds and calibration curves."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.streams.evaluation.evaluation_trace import EvaluationTrace, assign_blocks, compute_target_labels
from idkrun.streams.fitting.autocorrelation import LabelAutocorrelation
from idkrun.streams.fitting.base_rule import build_base_rule
from idkrun.streams.fitting.calibration import apply_calibration_curves, fit_calibration_curves
from idkrun.streams.fitting.model_selection import select_candidate_models, select_reference
from idkrun.streams.fitting.trace_validation import validate_missing_outputs
from idkrun.streams.rule.dtypes import MAX_LABELS, DecisionRule
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.trace import Trace
from idkrun.validation.blocks import DEFAULT_BLOCK_COUNT
from idkrun.validation.folds import assign_interleaved_folds

_MIN_ROWS_PER_HMM_LABEL = 20  # For a label to have HMM states of its own.


@dataclass(frozen=True)
class PreparedTrace(EvaluationTrace):
    """A trace whose models are sorted by increasing cost, and whose labels by decreasing frequency.

    Attributes:
        deadline: The limit on the cost of one input, or infinity.
        is_independent: Whether the policy must be stateless.
        hmm_label_count: The number of labels that an HMM distinguishes. All rarer labels share one more index.
        calibration_curves: (2, n_models, KNOT_COUNT) The confidence scores at the knots, then the log-odds there.
        folds: (n_rows,) The cross-validation fold of each row.
    """

    deadline: float
    is_independent: bool
    hmm_label_count: int
    calibration_curves: Floats
    folds: Ints

    @cached_property
    def log_odds(self) -> Floats:
        """(n_models, n_rows) The calibrated log-odds that each prediction is correct."""
        return apply_calibration_curves(self.trace.confidences, self.calibration_curves)

    @cached_property
    def log_odds_offset(self) -> float:
        """Minus the log-probability that two wrong models, adjacent in cost, agree. It is 0 with two classes."""
        predictions = self.trace.predictions
        wrong_label_mask = (predictions != self.target_labels) & (predictions != FAILED)
        both_wrong_mask = wrong_label_mask[1:] & wrong_label_mask[:-1]
        agreement_mask = both_wrong_mask & (predictions[1:] == predictions[:-1])
        return float(np.log((both_wrong_mask.sum() + 1) / (agreement_mask.sum() + 1)))

    @property
    def label_change_mask(self) -> Bools:
        """(n_rows,) Where the target label differs from that of the previous input in the same sequence."""
        return self._autocorrelation.change_mask

    @property
    def has_label_autocorrelation(self) -> bool:
        return self._autocorrelation.is_significant

    @property
    def supports_stateful_policy(self) -> bool:
        """Whether labels are autocorrelated, and still change often enough to fit a stateful policy."""
        return self._autocorrelation.is_significant and self._autocorrelation.has_enough_changes

    @cached_property
    def _autocorrelation(self) -> LabelAutocorrelation:
        return LabelAutocorrelation(self.target_labels, self.trace.sequence_start_mask)

    def subsample_rows(self, max_row_count: int) -> Self:
        """Return at most `max_row_count` rows, in contiguous blocks. A trace that is short enough is returned as is."""
        if len(self) <= max_row_count:
            return self
        row_indices = self.trace.select_block_indices(max_row_count, DEFAULT_BLOCK_COUNT)
        return replace(self, trace=self.trace.extract_subsequences(row_indices), folds=self.folds[row_indices])

    def prepare_held_out(self, held_out: Trace) -> Self:
        """Return the trace `held_out` with this trace's models, label codes, reference and calibration curves."""
        model_indices = [held_out.model_names.index(name) for name in self.trace.model_names]
        trace = held_out.group_by_sequence().select_models(model_indices)
        trace = trace.reorder_class_labels(self.trace.class_labels or ())
        return replace(self, trace=_remove_oracle_confidence(trace), folds=_assign_folds(trace))

    def build_base_rule(self) -> DecisionRule:
        """Return a rule for these models, with no strategy yet and with the drift monitor disabled."""
        return build_base_rule(
            self.trace,
            self.calibration_curves,
            label_count=self.hmm_label_count,
            deadline=self.deadline,
            log_odds_offset=self.log_odds_offset,
        )


def prepare_trace(trace: Trace, reference_name: str | None, deadline: float, is_independent: bool) -> PreparedTrace:
    """Select the reference and the candidate models of `trace`, calibrate them, and assign the folds."""
    trace = _remove_oracle_confidence(trace.group_by_sequence())
    validate_missing_outputs(trace)
    original_reference_index = select_reference(trace, reference_name, deadline)
    model_indices = select_candidate_models(trace, original_reference_index, deadline)
    trace = trace.select_models(model_indices)
    reference_index = model_indices.index(original_reference_index)

    hmm_label_count = 0
    if trace.class_labels is not None:
        target_labels = compute_target_labels(trace, reference_index)
        class_counts = np.bincount(target_labels[target_labels >= 0], minlength=len(trace.class_labels))
        hmm_label_count = min(int(np.count_nonzero(class_counts >= _MIN_ROWS_PER_HMM_LABEL)), MAX_LABELS - 1)
        # The labels that are never a target follow, by how often the models return them.
        output_counts = np.bincount(trace.predictions[trace.predictions >= 0], minlength=len(class_counts))
        auxiliary_counts = np.where(class_counts == 0, output_counts, 0)
        by_decreasing_count = np.lexsort((np.array(trace.class_labels), -auxiliary_counts, -class_counts))
        trace = trace.reorder_class_labels([trace.class_labels[code] for code in by_decreasing_count])

    return PreparedTrace(
        trace=trace,
        reference_index=reference_index,
        deadline=deadline,
        is_independent=is_independent,
        hmm_label_count=hmm_label_count,
        calibration_curves=fit_calibration_curves(trace, reference_index),
        folds=_assign_folds(trace),
    )


def _assign_folds(trace: Trace) -> Ints:
    return assign_interleaved_folds(assign_blocks(trace, DEFAULT_BLOCK_COUNT))


def _remove_oracle_confidence(trace: Trace) -> Trace:
    """Replace confidences that were derived from correctness by a constant, since no deployed model knows those."""
    return replace(trace, confidences=np.ones_like(trace.confidences)) if trace.has_oracle_confidence else trace
