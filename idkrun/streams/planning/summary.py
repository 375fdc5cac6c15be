"""The summary of a plan: `idkrun plan --json` prints it, and the command's tables are formatted from it."""

from collections.abc import Sequence
from typing import Any

from idkrun.cascades.synthesis import Cascade

type PlanSummary = dict[str, Any]

_SIGNIFICANT_DIGITS = 13
_SAVING_DECIMALS = 12


def summarize_plan(
    names: list[str],
    static_cascade: Cascade,
    next_cascades: Sequence[Cascade],
    expected_time: float,
    static_time: float,
) -> PlanSummary:
    """Return the entries that are common to plans from success rates and plans from outcomes.

    Args:
        names: The name of each classifier.
        static_cascade: The optimal cascade for independent inputs.
        next_cascades: For each classifier, the cascade for the next input.
        expected_time: The mean response time of the plan.
        static_time: The mean response time of `static_cascade` on the same inputs.
    """
    saving = 1 - expected_time / static_time if static_time else 0.0
    return {
        "static": summarize_cascade(names, static_cascade),
        "after": {name: summarize_cascade(names, cascade) for name, cascade in zip(names, next_cascades, strict=True)},
        "expected_time": round_significant_digits(expected_time),
        "static_time": round_significant_digits(static_time),
        "saving": round(saving, _SAVING_DECIMALS) + 0.0,  # Adding 0.0 converts -0.0 to 0.0.
    }


def summarize_cascade(names: list[str], cascade: Cascade) -> PlanSummary:
    """Return the times of `cascade`, and its classifiers by their `names`."""
    return {
        "cascade": [names[classifier] for classifier in cascade.order],
        "expected_time": round_significant_digits(cascade.expected_time),
        "worst_case": cascade.worst_case,
    }


def round_significant_digits(value: float) -> float:
    """Round `value` to `_SIGNIFICANT_DIGITS`, which hides floating-point error in its last digits."""
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
