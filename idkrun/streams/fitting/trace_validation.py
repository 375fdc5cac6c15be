"""Rejects a trace whose missing outputs or labels leave a constraint impossible to test."""

from idkrun.errors import InputError
from idkrun.streams.evaluation.evaluation_trace import EvaluationTrace
from idkrun.streams.evaluation.missing_data import compute_complete_mask, detect_censoring
from idkrun.streams.risk_constraint import RiskConstraint
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.trace import Trace


def validate_missing_outputs(trace: Trace) -> None:
    """Raise InputError if the rows that have every model's output cannot represent the others."""
    missing_fractions = (trace.predictions == FAILED).mean(axis=1)
    censoring = detect_censoring(trace)
    if censoring is not None:
        name = trace.model_names[censoring.model_index]
        raise InputError(
            f"The trace is censored: {name!r} has no output on {missing_fractions[censoring.model_index]:.1%} of "
            f"inputs, and the confidence of {trace.model_names[censoring.gate_index]!r} predicts which, as in the log "
            f"of a deployed cascade. Those inputs cannot show how accurate {name!r} is. Record every model on a random "
            "sample of inputs. If a missing output is an abstention, record it as a label with the lowest confidence."
        )
    if not compute_complete_mask(trace).any():
        names = [name for name, fraction in zip(trace.model_names, missing_fractions, strict=True) if 0 < fraction < 1]
        raise InputError(
            f"No input has an output from all of the models {', '.join(map(repr, names))}, so they cannot be "
            "compared. Record every model on the same inputs."
        )


def validate_label_sample(evaluation_trace: EvaluationTrace, risk_constraint: RiskConstraint) -> None:
    """Raise InputError if `risk_constraint` limits an absolute rate, and the labeled rows are not a random sample."""
    has_min_recall = risk_constraint.min_recall or any(risk_constraint.min_recall_by_label.values())
    if (risk_constraint.max_error is not None or has_min_recall) and evaluation_trace.has_selective_labels:
        option = "--min-recall" if has_min_recall else "--max-error"
        raise InputError(
            f"{option} cannot be certified, because the labels are selective: the "
            f"{evaluation_trace.trace.labeled_mask.sum():,} labeled inputs differ from the others in the models' "
            "confidence or agreement. Label a random sample, or use only --max-drop, which needs no labels."
        )
