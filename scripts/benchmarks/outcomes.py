"""The speed of planning without containment: the exact optimum, `plan` from outcomes, and `sweep-containment`."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun import optimal_cascade
from idkrun.arrays import Bools, Floats
from scripts.benchmarks.rows import BenchmarkRow, Timing
from scripts.benchmarks.timing import measure_command, measure_program, time_call

# (classifiers, inputs)
OUTCOME_SHAPES = ((20, 100_000), (20, 1_000_000), (25, 100_000))
SCENARIO_COUNTS = (500, 5_000)
EQUIVALENCE_PROBABILITY = 0.9
OPTIMAL_CASCADE_PROGRAM = "import sys, numpy, idkrun; idkrun.optimal_cascade(*numpy.load(sys.argv[1]).values())"
SWEEP_PROGRAM = "import sys, idkrun; idkrun.run('sweep-containment', scenarios=int(sys.argv[1]))"


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the timings of planning at each of `OUTCOME_SHAPES`, then those of the sweep."""
    with tempfile.TemporaryDirectory() as directory:
        for classifier_count, input_count in OUTCOME_SHAPES:
            yield from _time_planning(Path(directory), classifier_count, input_count)

    measure_command(["sweep-containment", "--scenarios", 5])  # Compile before timing.
    for scenario_count in SCENARIO_COUNTS:
        size = f"{scenario_count:,} scenarios"
        measurement = measure_command(["sweep-containment", "--scenarios", scenario_count])
        yield Timing("`idkrun sweep-containment`", size, *measurement)
        yield Timing('`idkrun.run("sweep-containment")`', size, *measure_program(SWEEP_PROGRAM, scenario_count))


def _generate_outcomes(classifier_count: int, input_count: int) -> tuple[Floats, Bools]:
    """Return costs (classifier_count,) and a success mask (input_count, classifier_count).

    The classifiers are independent, and none can be pruned from the search. The last always succeeds. An input repeats
    the previous one's outcomes with `EQUIVALENCE_PROBABILITY`.
    """
    rng = np.random.default_rng(0)
    success_rates = np.append(rng.uniform(0.05, 0.4, classifier_count - 1), 1)
    independent_success_mask = rng.random((input_count, classifier_count)) < success_rates
    repeat_mask = rng.random(input_count) < EQUIVALENCE_PROBABILITY
    source_indices = np.maximum.accumulate(np.where(repeat_mask, 0, np.arange(input_count)))
    costs = np.append(rng.uniform(1, 10, classifier_count - 1), 1000)
    return costs, independent_success_mask[source_indices]


def _time_planning(directory: Path, classifier_count: int, input_count: int) -> Iterator[Timing]:
    """Time `optimal_cascade` and `idkrun plan` on generated outcomes, with their files in `directory`."""
    costs, success_mask = _generate_outcomes(classifier_count, input_count)
    size = f"{classifier_count} classifiers, {input_count:,} inputs"

    seconds = time_call(partial(optimal_cascade, costs, success_mask), repeat_count=2)
    arrays_path = directory / "outcomes.npz"
    np.savez(arrays_path, costs, success_mask)
    peak_megabytes = measure_program(OPTIMAL_CASCADE_PROGRAM, arrays_path).peak_megabytes
    yield Timing("`optimal_cascade` from outcomes", size, seconds, peak_megabytes)

    names = [f"K{index}" for index in range(classifier_count)]
    outcomes_path = directory / "outcomes.csv"
    costs_path = directory / "costs.csv"
    pd.DataFrame(success_mask.astype(np.int8), columns=names).add_suffix("_success").to_csv(outcomes_path, index=False)
    pd.DataFrame({"name": names, "cost": costs}).to_csv(costs_path, index=False)
    arguments = ["plan", outcomes_path, "--cost-file", costs_path]
    yield Timing("`idkrun plan --independent` from outcomes", size, *measure_command([*arguments, "--independent"]))
    yield Timing("`idkrun plan` from outcomes, with a controller", size, *measure_command(arguments, repeat_count=2))
