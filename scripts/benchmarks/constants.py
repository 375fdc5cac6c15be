"""The sensitivity of `fit_policy` to its underived constants, each of which is halved and doubled in turn."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.stats import gmean

from idkrun import fit_policy
from idkrun.streams.checking import simulate_policy
from idkrun.streams.fitting import (
    calibration,
    hmm_em,
    hmm_policies,
    hmm_smoothing,
    monitor_thresholds,
    policy_path,
    prepared_trace,
    search,
    threshold_cascades,
)
from idkrun.streams.trace.reading import read_trace
from idkrun.streams.trace.trace import Trace
from scripts.benchmarks.rows import BenchmarkRow, TableRow
from scripts.benchmarks.synthetic_traces import TraceDistribution

DISTRIBUTIONS = (
    TraceDistribution(repeat_probability=0),
    TraceDistribution(),
    TraceDistribution(class_count=5, noise_autocorrelation=0.7),
    TraceDistribution(repeat_probability=0.98, sequence_length=100),
)
TRACES_PER_DISTRIBUTION = 3
TRAINING_ROW_COUNT = 3000
TEST_ROW_COUNT = 20_000
TEST_SEED = 99
MAX_DROP = 0.02


def _scale_value(value: Any, factor: float) -> Any:
    """Multiply the number `value`, or each value of a dict, by `factor`. An integer stays an integer."""
    if isinstance(value, dict):
        return {key: _scale_value(item, factor) for key, item in value.items()}
    if isinstance(value, int):
        return round(value * factor)
    return value * factor


def _scale_pseudo_counts(grid: list, factor: float) -> list:
    return [point._replace(pseudo_count=factor * point.pseudo_count) for point in grid]


def _scale_log_likelihood_exponents(grid: list, factor: float) -> list:
    return [point._replace(likelihood_exponent=point.likelihood_exponent**factor) for point in grid]


def _scale_log_decays(grid: list, factor: float) -> list:
    return [
        point._replace(stage_decay=point.stage_decay**factor, temporal_decay=point.temporal_decay**factor)
        for point in grid
    ]


class Constant(NamedTuple):
    """The attribute `name` of `module`. `scaler(value, factor)` scales it, or the `part` of it that is named."""

    module: ModuleType
    name: str
    part: str = ""
    scaler: Callable[[Any, float], Any] = _scale_value

    @property
    def description(self) -> str:
        module_name = self.module.__name__.rpartition(".")[2]
        qualified_name = f"`{module_name}.{self.name}`"
        return f"{qualified_name}: {self.part}" if self.part else qualified_name


CONSTANTS = (
    Constant(hmm_em, "_EM_ITERATION_COUNT"),
    Constant(hmm_em, "_ROWS_PER_BIN"),
    Constant(hmm_smoothing, "_LABEL_CHANGE_PSEUDO_COUNT_MULTIPLIER"),
    Constant(policy_path, "_KERNEL_BANDWIDTH"),
    Constant(policy_path, "_EXTRAPOLATION_EXPONENT"),
    Constant(hmm_policies, "_MIN_IMPURITY_REDUCTION"),
    Constant(threshold_cascades, "_THRESHOLD_COUNT_BY_STRATEGY"),
    Constant(calibration, "_HINGE_PENALTY"),
    Constant(prepared_trace, "_MIN_ROWS_PER_HMM_LABEL"),
    Constant(monitor_thresholds, "_PSEUDO_COUNT"),
    Constant(search, "HMM_HYPERPARAMETER_GRID", "pseudo-counts", _scale_pseudo_counts),
    Constant(search, "HMM_HYPERPARAMETER_GRID", "log of the likelihood exponents", _scale_log_likelihood_exponents),
    Constant(search, "VOTING_PARAMETER_GRID", "log of the decays", _scale_log_decays),
)


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the change in cost and in error rate for each of `CONSTANTS`."""
    trace_pairs = []
    for distribution in DISTRIBUTIONS:
        test_trace = read_trace(distribution.generate_trace(TEST_ROW_COUNT, TEST_SEED))
        for seed in range(TRACES_PER_DISTRIBUTION):
            trace_pairs.append((distribution.generate_trace(TRAINING_ROW_COUNT, seed), test_trace))

    default_cost, default_error = _evaluate_fits(trace_pairs)
    title = (
        f"Change in cost (%) and in error (percentage points), over {len(trace_pairs)} traces "
        f"at `--max-drop {MAX_DROP}`"
    )
    for constant in CONSTANTS:
        cells = {"Constant": constant.description}
        for header, factor in (("Halved", 0.5), ("Doubled", 2)):
            scaled_value = constant.scaler(getattr(constant.module, constant.name), factor)
            with patch.object(constant.module, constant.name, scaled_value):
                cost, error = _evaluate_fits(trace_pairs)
            cells[header] = f"{cost / default_cost - 1:+.1%}, {100 * (error - default_error):+.2f}"
        yield TableRow(title, cells)


def _evaluate_fits(trace_pairs: list[tuple[pd.DataFrame, Trace]]) -> tuple[float, float]:
    """Return the geometric mean cost and the mean error rate over `trace_pairs` of (training trace, test trace)."""
    mean_costs = []
    error_rates = []
    for training_trace, test_trace in trace_pairs:
        simulation = simulate_policy(fit_policy(training_trace, max_drop=MAX_DROP, sequential=True), test_trace)
        mean_costs.append(simulation.mean_cost)
        error_rates.append((simulation.predictions != simulation.trace.y_true).mean())
    return gmean(mean_costs), float(np.mean(error_rates))
