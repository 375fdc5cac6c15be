"""The speed of the streams paper's algorithms: cascade synthesis, the sweeps and `idkrun plan`."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun import optimal_cascade
from idkrun.arrays import Floats
from idkrun.cascades.quadratic import solve_batch_quadratic
from scripts.benchmarks.direct_simulation import simulate_policies
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison, TableRow, Timing
from scripts.benchmarks.timing import measure_command, time_call

# The defaults of `idkrun sweep-lambda`.
LAMBDAS = [step / 20 for step in range(20)]
SCENARIO_COUNT = 10_000
INPUT_COUNT = 1_000
# The mean response time of `opt` in that sweep at λ = 0.5, which the baseline must reproduce.
EXPECTED_OPT_TIME = 59.9
RELATIVE_TOLERANCE = 0.015


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the comparisons and timings of synthesis and of the commands."""
    yield from _compare_default_sweep()
    yield _compare_synthesis()
    yield from _time_large_synthesis()
    yield from _time_synthesis_with_deadline()
    yield from _time_sweeps()
    yield from _time_plan()


def _generate_classifiers(classifier_count: int, seed: int = 0) -> tuple[Floats, Floats]:
    """Return ascending costs and success rates (classifier_count,). The last classifier always succeeds."""
    rng = np.random.default_rng(seed)
    costs = np.sort(rng.uniform(0, 100, classifier_count))
    success = np.append(np.sort(rng.random(classifier_count - 1)), 1.0)
    return costs, success


def _compare_default_sweep() -> Iterator[BenchmarkRow]:
    """Compare `idkrun sweep-lambda` with a direct simulation of the same sweep."""
    rng = np.random.default_rng(0)
    simulate_policies(rng, 0.5, 1, 1)  # Compile before timing.
    start_time = time.perf_counter()
    mean_times = {value: simulate_policies(rng, value, SCENARIO_COUNT, INPUT_COUNT) for value in LAMBDAS}
    baseline_seconds = time.perf_counter() - start_time
    opt_time, _ = mean_times[0.5]
    assert abs(opt_time / EXPECTED_OPT_TIME - 1) < RELATIVE_TOLERANCE, (
        f"The baseline's mean time of opt at λ = 0.5 is {opt_time}, expected {EXPECTED_OPT_TIME}."
    )

    measure_command(["sweep-lambda", "--scenarios", 10])  # Compile before timing.
    measurement = measure_command(["sweep-lambda"], repeat_count=3)
    yield SpeedComparison(
        workload="`idkrun sweep-lambda`, from startup to saved figures",
        seconds=measurement.seconds,
        baseline="Algorithm 3, compiled",
        baseline_seconds=baseline_seconds,
        note="the baseline excludes imports and figures",
    )
    yield Timing("`idkrun sweep-lambda`", "default", *measurement)


def _compare_synthesis() -> SpeedComparison:
    """Compare `optimal_cascade` with the O(n²) dynamic program."""
    # Repeating a single collection would train the branch predictor.
    collections = [_generate_classifiers(1_000, seed) for seed in range(50)]

    def solve_quadratic(costs: Floats, success: Floats) -> float:
        return solve_batch_quadratic(costs[None], success[None])[0]

    def time_solver(solver: Callable[[Floats, Floats], object]) -> float:
        return time_call(lambda: [solver(*collection) for collection in collections]) / len(collections)

    assert np.isclose(optimal_cascade(*collections[0]).expected_time, solve_quadratic(*collections[0]))
    return SpeedComparison(
        workload="`optimal_cascade`, 1,000 sorted classifiers",
        seconds=time_solver(optimal_cascade),
        baseline="O(n²) dynamic program, compiled and vectorized",
        baseline_seconds=time_solver(solve_quadratic),
        note="the baseline returns the expected time, but not the cascade",
    )


def _time_large_synthesis() -> Iterator[BenchmarkRow]:
    """Time `optimal_cascade` on a million classifiers, and relate that to its time on a tenth as many."""
    small_collection = _generate_classifiers(100_000)
    large_collection = _generate_classifiers(1_000_000)
    small_seconds = time_call(partial(optimal_cascade, *small_collection))
    large_seconds = time_call(partial(optimal_cascade, *large_collection))
    cells = {
        "Workload": "`optimal_cascade`, 100,000 to 1,000,000 sorted classifiers",
        "Time ratio": f"{large_seconds / small_seconds:.1f}x",
    }
    yield TableRow("Scaling", cells)
    yield Timing("`optimal_cascade`, sorted", "1,000,000 classifiers", large_seconds)

    shuffled_collection = np.random.default_rng(0).permuted(large_collection, axis=1)
    shuffled_seconds = time_call(partial(optimal_cascade, *shuffled_collection))
    yield Timing("`optimal_cascade`, unsorted", "1,000,000 classifiers", shuffled_seconds)


def _time_synthesis_with_deadline() -> Iterator[Timing]:
    """Time `optimal_cascade` with a deadline that the unconstrained optimum exceeds."""
    for classifier_count in (300, 3_000):
        costs, success = _generate_classifiers(classifier_count)
        # Exponentially growing costs and exponentially decaying failure rates make the optimal cascade long.
        costs = np.exp(costs / 10)
        success = np.append(1 - np.exp(-10 * success[:-1]), 1)
        deadline = (costs[-1] + optimal_cascade(costs, success).worst_case) / 2
        seconds = time_call(partial(optimal_cascade, costs, success, deadline))
        yield Timing("`optimal_cascade` with a binding deadline", f"{classifier_count:,} classifiers", seconds)


def _time_sweeps() -> Iterator[Timing]:
    """Time the sweep commands at their default and at larger sizes, and `idkrun overhead`."""
    two_lambda_sweep = ["sweep-lambda", "--set", "lambdas=[0.6, 0.9]"]
    # Compile before timing.
    measure_command([*two_lambda_sweep, "--scenarios", 10, "--policies", "learned,no-explore", "--deadline", 200])

    # (workload, size, arguments)
    cases = [
        ("`idkrun sweep-lambda`", "100,000 scenarios", ["sweep-lambda", "--scenarios", "100000"]),
        ("`idkrun sweep-lambda`", "10,000 inputs", ["sweep-lambda", "--inputs", "10000"]),
        ("`idkrun sweep-lambda --deadline 200`", "default", ["sweep-lambda", "--deadline", "200"]),
        ("`idkrun sweep-classifiers`", "default", ["sweep-classifiers"]),
        ("`idkrun sweep-classifiers`", "100 classifiers", ["sweep-classifiers", "--set", "sizes=[100]"]),
    ]
    for policy in ("learned", "no-explore"):
        workload = f"`{policy}` at two values of λ"
        arguments = [*two_lambda_sweep, "--policies", policy]
        cases.append((workload, "10,000 scenarios", arguments))
        cases.append((workload, "10,000 scenarios, 10,000 inputs", [*arguments, "--inputs", "10000"]))
    cases.append(("`idkrun overhead`", "default", ["overhead"]))
    for workload, size, arguments in cases:
        yield Timing(workload, size, *measure_command(arguments))


def _time_plan() -> Iterator[Timing]:
    """Time `idkrun plan` on a table of costs and success rates, with and without a deadline."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "classifiers.csv")
        for classifier_count, deadline_options in ((10, []), (300, []), (300, ["--deadline", 400])):
            costs, success = _generate_classifiers(classifier_count)
            names = [f"K{index}" for index in range(classifier_count)]
            pd.DataFrame({"name": names, "cost": costs, "success": success}).to_csv(path, index=False)
            measurement = measure_command(["plan", path, "--lambda", 0.75, *deadline_options], repeat_count=2)
            workload = "`idkrun plan --deadline`" if deadline_options else "`idkrun plan`"
            yield Timing(workload, f"{classifier_count} classifiers", *measurement)
