"""The speed of `idkrun train`, staged prediction and group detection, against LightGBM where it is comparable."""

import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import Booster, LGBMClassifier
from sklearn.datasets import make_classification
from threadpoolctl import threadpool_limits

from idkrun import MultiStageClassifier, load_dataset
from idkrun.arrays import Bools, Floats
from idkrun.datasets import DATASETS
from idkrun.validation.folds import make_stratified_split
from idkrun.validation.group_detection import detect_groups
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison, Timing
from scripts.benchmarks.timing import measure_command, measure_program, time_call

SMALL_ROW_COUNT = 600  # Used only in the comparison with LightGBM.
ROW_COUNTS = (3000, 30_000)
TEST_ROW_COUNT = 10_000
FEATURE_COUNT = 18
STAGES = [range(6), range(6, 12), range(12, 18)]
TRAIN_OPTIONS = ["--label", "y", "--stage", "1-6", "--stage", "7-12", "--stage", "13-18", "--budget", "0.8", "--force"]
BASELINE_ROUND_COUNTS = (12, 25, 50, 100)
BASELINE_ERROR_TOLERANCE = 0.01
BASELINE_TRAINING_PROGRAM = """
import sys, pandas
from lightgbm import LGBMClassifier
from sklearn.model_selection import cross_val_predict

table = pandas.read_csv(sys.argv[1])
for width in (6, 12, 18):
    X = table.iloc[:, :width]
    model = LGBMClassifier(verbose=-1)
    cross_val_predict(model, X, table.y, cv=5, method="predict_proba")
    model.fit(X, table.y).booster_.save_model(f"{width}.txt")
"""


@dataclass(frozen=True)
class LightgbmCascade:
    """A two-stage threshold cascade. It calls `Booster.predict`, which is LightGBM's fastest interface."""

    first_booster: Booster
    second_booster: Booster
    first_stage_width: int
    margin_threshold: float

    def predict(self, X: Floats) -> Bools:
        """Classify `X` (n_rows, n_features), deferring rows whose probability is within `margin_threshold` of 0.5."""
        probabilities = np.asarray(self.first_booster.predict(X[:, : self.first_stage_width], num_threads=1))
        (deferred_indices,) = np.nonzero(np.abs(probabilities - 0.5) < self.margin_threshold)
        if len(deferred_indices):
            probabilities[deferred_indices] = self.second_booster.predict(X[deferred_indices], num_threads=1)
        return probabilities > 0.5


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the comparisons and timings of training, prediction and group detection."""
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (SMALL_ROW_COUNT, *ROW_COUNTS):
            yield from _time_commands(row_count, Path(directory))
    with threadpool_limits(1):
        yield from _compare_prediction()
    for row_count in ROW_COUNTS:
        yield from _time_group_detection(row_count)


def _generate_tables(row_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a training table of `row_count` rows and a test table. The label `y` has three classes."""
    X, y = make_classification(row_count + TEST_ROW_COUNT, FEATURE_COUNT, n_informative=8, n_classes=3, random_state=0)
    table = pd.DataFrame(X.round(4)).add_prefix("x").assign(y=y)
    return table[:row_count], table[row_count:]


def _make_lightgbm(round_count: int = 100) -> LGBMClassifier:
    return LGBMClassifier(n_estimators=round_count, n_jobs=1, verbose=-1, random_state=0)


def _time_commands(row_count: int, directory: Path) -> Iterator[BenchmarkRow]:
    """Time `idkrun train` and `idkrun predict` on `row_count` rows, with their files in `directory`."""
    data_path = directory / "table.csv"
    model_path = directory / "model.json"
    training_table, test_table = _generate_tables(row_count)
    training_table.to_csv(data_path, index=False)
    size = f"{row_count:,} x {FEATURE_COUNT}, {len(STAGES)} stages"
    repeat_count = 2 if row_count < 10_000 else 1

    train_arguments = ["train", "--data", data_path, *TRAIN_OPTIONS, "--out", model_path]
    measurement = measure_command(train_arguments, repeat_count)
    baseline_seconds = min(measure_program(BASELINE_TRAINING_PROGRAM, data_path).seconds for _ in range(repeat_count))
    error = 1 - MultiStageClassifier.load(model_path).with_budget(None).score(test_table, test_table.y)
    baseline = _make_lightgbm().fit(training_table.drop(columns="y"), training_table.y)
    baseline_error = 1 - baseline.score(test_table.drop(columns="y"), test_table.y)
    yield SpeedComparison(
        workload=f"`idkrun train`, {size}",
        seconds=measurement.seconds,
        baseline="LightGBM, 5-fold cross-validation and a refit per stage",
        baseline_seconds=baseline_seconds,
        note=f"error with all stages {error:.1%} against {baseline_error:.1%}",
    )
    if row_count == SMALL_ROW_COUNT:
        return

    yield Timing("`idkrun train`", size, *measurement)
    input_path = directory / "input.csv"
    for stage_name, columns in (("last", STAGES[2]), ("middle", STAGES[1])):
        training_table.drop(columns=training_table.columns[columns]).to_csv(input_path, index=False)
        measurement = measure_command(["predict", model_path, input_path])
        yield Timing(f"`idkrun predict`, with the {stage_name} stage not acquired", size, *measurement)
    measurement = measure_command([*train_arguments, "--min-recall", "0=0.95", "--report", directory / "report"])
    yield Timing("`idkrun train --min-recall --report`", size, *measurement)


def _compare_prediction() -> Iterator[SpeedComparison]:
    """Compare `predict` on Pima with a LightGBM cascade that acquires the second stage for as many rows.

    The baseline has the fewest rounds at which its error is within `BASELINE_ERROR_TOLERANCE` of idkrun's. If there is
    no such number of rounds, it is the most accurate candidate.
    """
    table = load_dataset("pima")
    first_columns, second_columns = (stage.split(",") for stage in DATASETS["pima"].stages)
    X = np.array(table[first_columns + second_columns], float, order="C")
    y = table.diabetes.to_numpy()
    width = len(first_columns)
    rng = np.random.default_rng(0)
    train, test = make_stratified_split(y, 0.5, rng)

    model = MultiStageClassifier([range(width), range(width, X.shape[1])], budget=0.3).fit(X[train], y[train])
    error = 1 - model.score(X[test], y[test])
    acquisition_rate = model.mean_cost(X[test])

    cascades = {}
    errors = {}
    for round_count in BASELINE_ROUND_COUNTS:
        first_booster = _make_lightgbm(round_count).fit(X[train, :width], y[train]).booster_
        second_booster = _make_lightgbm(round_count).fit(X[train], y[train]).booster_
        margins = np.abs(np.asarray(first_booster.predict(X[test, :width])) - 0.5)
        cascade = LightgbmCascade(first_booster, second_booster, width, np.quantile(margins, acquisition_rate))
        cascades[round_count] = cascade
        errors[round_count] = np.mean(cascade.predict(X[test]) != y[test])
    # All errors within the tolerance tie, and `min` returns the first.
    round_count = min(errors, key=lambda count: max(errors[count], error + BASELINE_ERROR_TOLERANCE))
    cascade = cascades[round_count]
    baseline = f"LightGBM threshold cascade, {round_count} rounds"
    note = f"error {error:.1%} against {errors[round_count]:.1%}"

    single_rows = [X[[index]] for index in rng.choice(test, 200)]
    batch = X[rng.choice(test, 1_000_000)]

    def time_single_row(predict: Callable[[Floats], object]) -> float:
        return time_call(lambda: list(map(predict, single_rows))) / len(single_rows)

    seconds = time_single_row(model.predict)
    baseline_seconds = time_single_row(cascade.predict)
    yield SpeedComparison("Staged `predict`, Pima, one row", seconds, baseline, baseline_seconds, note)
    seconds = time_call(partial(model.predict, batch), repeat_count=2)
    baseline_seconds = time_call(partial(cascade.predict, batch), repeat_count=2)
    yield SpeedComparison("Staged `predict`, Pima, 1,000,000 rows", seconds, baseline, baseline_seconds, note)


def _time_group_detection(row_count: int) -> Iterator[Timing]:
    """Time `detect_groups` on `row_count` rows, and measure the memory that it allocates."""
    rng = np.random.default_rng(0)
    table, _ = _generate_tables(row_count)
    X = np.array(table.drop(columns="y"), order="C")
    y = table.y.to_numpy()
    categorical_mask = np.zeros(FEATURE_COUNT, bool)
    source_indices = rng.integers(row_count // 8, size=row_count)
    near_duplicates = X[source_indices] + 0.05 * rng.normal(size=X.shape)

    cases = [("independent rows", X, y, False), ("shuffled near-duplicates", near_duplicates, y[source_indices], True)]
    for description, features, labels, has_groups in cases:
        run_detection = partial(detect_groups, features, labels, categorical_mask)
        seconds = time_call(run_detection, repeat_count=2)
        tracemalloc.start()
        groups = run_detection()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (groups is not None) == has_groups, f"detect_groups returned {groups} for {description}."
        workload = f"Group detection, {description} (additional memory)"
        yield Timing(workload, f"{row_count:,} x {FEATURE_COUNT}", seconds, peak_bytes / 2**20)
