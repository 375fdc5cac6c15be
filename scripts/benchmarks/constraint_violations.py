"""How often a policy violates its risk constraint on new inputs, and its cost against one certified threshold.

Takes about 15 minutes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean

from idkrun import InputError, fit_policy
from idkrun.streams.checking import simulate_policy
from idkrun.streams.policy import Policy
from idkrun.streams.risk_constraint import MIN_RECALL_RATIO
from idkrun.streams.trace.reading import read_trace
from idkrun.streams.trace.trace import Trace
from idkrun.validation.bounds import compute_upper_bound
from scripts.benchmarks.rows import BenchmarkRow, TableRow
from scripts.benchmarks.synthetic_traces import (
    DEFAULT_MODELS,
    ModelSuite,
    SyntheticModel,
    TraceDistribution,
    compute_error_rate,
    run_policy,
)
from scripts.benchmarks.trace_defects import ViolationCase, list_defect_cases

TRACE_COUNT = 100
BASELINE_TRACE_COUNT = 30
SHIFT_TRACE_COUNT = 20
TEST_ROW_COUNT = 150_000
TEST_SEED = 100  # Training traces use the seeds below this, and test traces this one and above.

REFERENCE_MODEL = "large"
BASELINE_MAX_DROP = 0.01
HIGH_CONFIDENCE = 0.95
# (rows of a training trace, arguments of `fit_policy`)
CONSTRAINT_CASES: list[tuple[int, dict[str, float]]] = [
    (400, {"max_error": 0.05}),
    (4000, {}),
]

# Error rates from about 1/3 to 1/6, like those of language models.
WEAK_MODELS = {"small": SyntheticModel(1.1, 1), "medium": SyntheticModel(1.5, 8), "large": SyntheticModel(1.9, 60)}
TWO_MODELS = {"small": SyntheticModel(2.2, 6), "large": SyntheticModel(3, 60)}
BASELINE_CASES = {
    "accurate, 3 classes": (TraceDistribution(repeat_probability=0), DEFAULT_MODELS),
    "weak, 4 classes": (TraceDistribution(repeat_probability=0, class_count=4, shared_noise_fraction=0.7), WEAK_MODELS),
    "weak, 2 classes": (TraceDistribution(repeat_probability=0, class_count=2, shared_noise_fraction=0.7), WEAK_MODELS),
    "two models": (TraceDistribution(repeat_probability=0, shared_noise_fraction=0.5), TWO_MODELS),
}


class PolicyResult(NamedTuple):
    """A policy on the test trace. `error_violation` is the error rate minus its limit, and `is_violated` covers all."""

    mean_cost: float
    error_violation: float
    is_violated: bool


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the violation counts, the comparison with the baseline, and the results under distribution shift."""
    jobs = [delayed(count_violations)(case) for case in [*list_clean_cases(), *list_defect_cases()]]
    for description, (distribution, models) in BASELINE_CASES.items():
        jobs.append(delayed(_compare_with_baseline)(description, distribution, models))
    yield from Parallel(n_jobs=-1)(jobs)
    yield from _evaluate_distribution_shifts()


def list_clean_cases() -> list[ViolationCase]:
    """Return each of `CONSTRAINT_CASES` on random samples with increasing dependence."""
    cases = []
    for row_count, constraint in CONSTRAINT_CASES:
        distribution_by_description = {
            "independent": TraceDistribution(repeat_probability=0),
            "autocorrelated labels": TraceDistribution(repeat_probability=0.93),
            "autocorrelated labels and errors, 20 sequences": TraceDistribution(
                repeat_probability=0.93, sequence_length=row_count // 20
            ),
        }
        for description, distribution in distribution_by_description.items():
            settings = constraint | {"sequential": distribution.repeat_probability > 0}
            cases.append(ViolationCase(description, row_count, settings, distribution.generate_trace))
    # An absolute limit on few sequences is the hardest case, because the reference's own errors cluster too.
    few_sequences = cases[-1]
    return [*cases, replace(few_sequences, settings=few_sequences.settings | {"max_error": 0.03})]


def count_violations(case: ViolationCase) -> TableRow:
    """Fit a policy on each training trace of `case`, and count those that violate their constraint on new inputs."""
    test_trace = read_trace(case.generate_trace(TEST_ROW_COUNT, TEST_SEED))
    results = []
    for seed in range(TRACE_COUNT):
        defect_rng = np.random.default_rng([seed, 1])  # Independent of the trace's generator.
        trace = case.apply_defect(case.generate_trace(case.row_count, seed), defect_rng)
        try:
            policy = fit_policy(trace, jobs=1, **case.settings)
        except InputError:  # No policy can be certified on this trace.
            continue
        results.append(_evaluate_policy(policy, test_trace))

    limits = {name: value for name, value in case.settings.items() if name != "sequential"}
    options = " ".join(f"`--{name.replace('_', '-')} {value}`" for name, value in limits.items())
    cells = {
        "Inputs": case.description,
        "Rows": f"{case.row_count:,}",
        "Risk constraint": options or "default",
        "Violated": str(sum(result.is_violated for result in results)),
        "Rejected": str(TRACE_COUNT - len(results)),
        "Largest violation, percentage points": "",
        "Cost, median (10% to 90%)": "",
    }
    if results:
        max_violation = max(0, *(result.error_violation for result in results))
        median_cost, low_cost, high_cost = np.quantile([result.mean_cost for result in results], [0.5, 0.1, 0.9])
        cells["Largest violation, percentage points"] = f"{100 * max_violation:.1f}"
        cells["Cost, median (10% to 90%)"] = f"{median_cost:.1f} ({low_cost:.1f} to {high_cost:.1f})"
    return TableRow(f"Violations in {TRACE_COUNT} traces per row, at a reference cost of about 60", cells)


def _evaluate_policy(policy: Policy, test_trace: Trace) -> PolicyResult:
    """Simulate `policy` on `test_trace`, and compare the result with each limit that its constraint states."""
    constraint = policy.promise
    assert constraint is not None
    simulation = simulate_policy(policy, test_trace)
    trace = simulation.trace
    costs = test_trace.times[[test_trace.model_names.index(name) for name in trace.model_names]]
    mean_cost = (costs * simulation.executed_mask).sum(axis=0).mean()
    error_mask = simulation.predictions != trace.y_true
    reference_error_mask = test_trace.error_mask[test_trace.model_names.index(REFERENCE_MODEL)]
    if constraint.budget is not None:
        return PolicyResult(mean_cost, 0, mean_cost > constraint.budget)

    error_limit = constraint.max_error or reference_error_mask.mean() + constraint.max_drop
    is_violated = error_mask.mean() > error_limit
    for code, label in enumerate(trace.class_labels or ()):
        if label not in (constraint.uncertified_labels or ()):
            recall = 1 - error_mask[trace.y_true == code].mean()
            reference_recall = 1 - reference_error_mask[trace.y_true == code].mean()
            min_recall = max(reference_recall - constraint.max_recall_drop, MIN_RECALL_RATIO * reference_recall)
            is_violated |= recall < min_recall
    return PolicyResult(mean_cost, error_mask.mean() - error_limit, is_violated)


def _compare_with_baseline(description: str, distribution: TraceDistribution, models: ModelSuite) -> TableRow:
    """Compare the cost and the violations of idkrun and of one certified threshold, on traces of `models`."""
    test_trace = distribution.generate_trace(30_000, TEST_SEED, models)
    error_limit = compute_error_rate(REFERENCE_MODEL, test_trace) + BASELINE_MAX_DROP
    results = []
    for seed in range(BASELINE_TRACE_COUNT):
        trace = distribution.generate_trace(1500, seed, models)
        outputs = run_policy(fit_policy(trace, max_drop=BASELINE_MAX_DROP), test_trace)
        model_name, threshold = _fit_baseline(trace, models)
        baseline_cost = _compute_baseline_cost(test_trace, model_name, threshold)
        baseline_error = _compute_baseline_error_mask(test_trace, model_name, threshold).mean()
        results.append((outputs.cost.mean(), outputs.is_error.mean(), baseline_cost, baseline_error))
    costs, errors, baseline_costs, baseline_errors = np.transpose(results)

    cost_ratios = baseline_costs / costs
    low_ratio, high_ratio = np.quantile(cost_ratios, [0.1, 0.9])
    cells = {
        "Models": description,
        "idkrun cost": f"{gmean(costs):.1f}",
        "Baseline cost": f"{gmean(baseline_costs):.1f}",
        "Baseline / idkrun, mean (10% to 90%)": f"{gmean(cost_ratios):.2f}x ({low_ratio:.2f} to {high_ratio:.2f})",
        "Violated: idkrun, baseline": f"{np.sum(errors > error_limit)}, {np.sum(baseline_errors > error_limit)}",
    }
    title = f"`--max-drop {BASELINE_MAX_DROP}` on {BASELINE_TRACE_COUNT} traces of 1,500 independent inputs"
    return TableRow(title, cells)


def _fit_baseline(trace: pd.DataFrame, models: ModelSuite) -> tuple[str, float]:
    """Return the name and certified threshold of the one of `models` that is cheapest on `trace`.

    No multiple-testing correction is applied for this choice, which favors the baseline.
    """
    candidates = [(name, _certify_threshold(trace, name)) for name in models if name != REFERENCE_MODEL]
    return min(candidates, key=lambda candidate: _compute_baseline_cost(trace, *candidate))


def _certify_threshold(trace: pd.DataFrame, model_name: str) -> float:
    """Return the lowest confidence threshold for `model_name` that is certified on `trace`, or infinity.

    This is fixed-sequence testing, as in BARGAIN and MAPIE, with idkrun's 90% upper bound on the excess error.
    """
    reference_error_mask = trace[f"{REFERENCE_MODEL}_prediction"] != trace.label
    certified_threshold = np.inf
    for threshold in trace[f"{model_name}_confidence"].quantile(np.linspace(0.98, 0, 50)):
        error_mask = _compute_baseline_error_mask(trace, model_name, threshold)
        baseline_only_errors = error_mask & ~reference_error_mask
        reference_only_errors = reference_error_mask & ~error_mask
        upper_bound = compute_upper_bound(1, baseline_only_errors, reference_only_errors, confidence_level=0.9)
        if upper_bound > BASELINE_MAX_DROP:
            break
        certified_threshold = threshold
    return certified_threshold


def _compute_baseline_error_mask(trace: pd.DataFrame, model_name: str, threshold: float) -> pd.Series:
    """Return the errors on `trace` if `model_name` predicts above `threshold`, and the reference model otherwise."""
    accepted_mask = trace[f"{model_name}_confidence"] > threshold
    predictions = trace[f"{model_name}_prediction"].where(accepted_mask, trace[f"{REFERENCE_MODEL}_prediction"])
    return predictions != trace.label


def _compute_baseline_cost(trace: pd.DataFrame, model_name: str, threshold: float) -> float:
    """Return the mean cost of that cascade on `trace`. At an infinite `threshold`, `model_name` does not run."""
    reference_costs = trace[f"{REFERENCE_MODEL}_time"]
    if np.isinf(threshold):
        return reference_costs.mean()
    deferred_mask = trace[f"{model_name}_confidence"] <= threshold
    return trace[f"{model_name}_time"].mean() + reference_costs.where(deferred_mask, 0).mean()


def _evaluate_distribution_shifts() -> Iterator[TableRow]:
    """Fit default policies, and yield their excess error, cost and calibration under each distribution shift."""
    results_by_shift = defaultdict(list)
    for seed in range(SHIFT_TRACE_COUNT):
        policy = fit_policy(TraceDistribution().generate_trace(5000, seed), sequential=True)
        for shift, trace in _generate_shifted_traces(8000, seed).items():
            outputs = run_policy(policy, trace)
            excess_error = outputs.is_error.mean() - compute_error_rate(REFERENCE_MODEL, trace)
            high_confidence_accuracy = 1 - outputs.is_error[outputs.confidence >= HIGH_CONFIDENCE].mean()
            results_by_shift[shift].append((100 * excess_error, outputs.cost.mean(), high_confidence_accuracy))

    title = f"Default policies from {SHIFT_TRACE_COUNT} traces of 5,000 inputs, each on 8,000 new inputs"
    for shift, results in results_by_shift.items():
        excess_errors, costs, accuracies = np.transpose(results)
        cells = {
            "Distribution shift": shift,
            "Excess error, percentage points: mean (max)": f"{excess_errors.mean():.1f} ({excess_errors.max():.1f})",
            "Cost: mean (range)": f"{costs.mean():.1f} ({costs.min():.1f} to {costs.max():.1f})",
            f"Accuracy at confidence ≥ {HIGH_CONFIDENCE}: mean (min)": (
                f"{accuracies.mean():.1%} ({accuracies.min():.1%})"
            ),
        }
        yield TableRow(title, cells)


def _generate_shifted_traces(input_count: int, seed: int) -> dict[str, pd.DataFrame]:
    """Return test traces of `input_count` inputs for the policy of `seed`, keyed by distribution shift."""
    test_seed = TEST_SEED + seed
    trace = TraceDistribution().generate_trace(input_count, test_seed)
    frequent_changes = TraceDistribution(repeat_probability=0.7)
    return {
        "None": trace,
        "Shuffled inputs": trace.sample(frac=1, random_state=seed),
        "Labels change six times as often": frequent_changes.generate_trace(input_count, test_seed),
        "A new class": TraceDistribution(class_count=4).generate_trace(input_count, test_seed),
        "`small` returns a constant": trace.assign(small_prediction=0, small_confidence=0.995),
        "`small` permutes its labels": trace.assign(small_prediction=(trace.small_prediction + 1) % 3),
    }
