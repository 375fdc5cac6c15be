"""The speed of the stump booster against LightGBM, and of the stages paper's commands at two sizes."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import lightgbm
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from idkrun import MultiStageClassifier
from idkrun.arrays import Floats, Ints
from idkrun.experiments import build_experiment
from idkrun.learners.stumps.boosting import StumpBooster
from idkrun.learners.stumps.model import StumpEnsemble
from idkrun.runs.config_loading import ConfigSource
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison, Timing
from scripts.benchmarks.timing import measure_command, time_call

LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "num_leaves": 2,
    "learning_rate": 0.5,  # At the default, 0.1, 50 stumps would be much less accurate than idkrun's.
    "num_threads": 1,
    "force_col_wise": True,
    "verbose": -1,
}
ROUND_COUNT = 50
TEST_ROW_COUNT = 20_000
# (rows, columns)
CONTINUOUS_SHAPES = ((500, 10), (5000, 20), (50_000, 40), (500_000, 40))
# (rows, columns, fraction of ones)
BINARY_SHAPES = ((50_000, 40, 0.5), (50_000, 100, 0.1), (5000, 100, 0.02), (50_000, 100, 0.02), (20_000, 500, 0.005))
COMMAND_ROW_COUNTS = (2000, 20_000)


class BoostingSubproblem(NamedTuple):
    """One call of `StumpBooster.fit`. `signed_weights` (n_rows,) holds each row's weight, signed by its label."""

    booster: StumpBooster
    signed_weights: Floats
    stump_count: int


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the comparisons with LightGBM, then the timings of the commands."""
    for row_count, column_count in CONTINUOUS_SHAPES:
        X, y = _generate_continuous_dataset(row_count + TEST_ROW_COUNT, column_count)
        yield _compare_myopic_fit(f"{row_count:,} x {column_count}", X, y)
    for row_count, column_count, density in BINARY_SHAPES:
        X, y = _generate_binary_dataset(row_count + TEST_ROW_COUNT, column_count, density)
        yield _compare_myopic_fit(f"{row_count:,} x {column_count}, binary with {100 * density:g}% ones", X, y)
    yield from _compare_global_fit()

    yield Timing("`idkrun msrc`", "Pima, all methods", *measure_command(["msrc"]))
    yield Timing("`idkrun msrc-roc`", "Pima", *measure_command(["msrc-roc"]))
    measurement = measure_command(["msrc-roc", "--method", "lookahead"])
    yield Timing("`idkrun msrc-roc --method lookahead`", "Pima", *measurement)
    yield Timing("`idkrun msrc-map`", "two-class Landsat", *measure_command(["msrc-map"]))
    for row_count in COMMAND_ROW_COUNTS:
        yield from _time_commands_on_file(row_count)


def _generate_continuous_dataset(row_count: int, column_count: int) -> tuple[Floats, Ints]:
    """Return features (row_count, column_count), half of which are informative, and binary labels."""
    X, y = make_classification(row_count, column_count, n_informative=column_count // 2, random_state=0)
    return np.ascontiguousarray(X), y


def _generate_binary_dataset(row_count: int, column_count: int, density: float) -> tuple[Floats, Ints]:
    """Return informative 0/1 features (row_count, column_count) with mean `density`, and binary labels."""
    rng = np.random.default_rng(0)
    X = (rng.random((row_count, column_count)) < density).astype(float)
    scores = (X - density) @ rng.normal(size=column_count)
    noise = rng.normal(0, scores.std() / 2, row_count)
    return X, (scores + noise > 0).astype(int)


def _compare_myopic_fit(size: str, X: Floats, y: Ints) -> SpeedComparison:
    """Time both boosters on `X` and `y`, and compare their accuracy on the last `TEST_ROW_COUNT` rows."""
    X_train, X_test = np.split(X, [-TEST_ROW_COUNT])
    y_train, y_test = np.split(y, [-TEST_ROW_COUNT])

    def fit_idkrun() -> MultiStageClassifier:
        return MultiStageClassifier(method="myopic", rounds=ROUND_COUNT).fit(X_train, y_train)

    def fit_lightgbm() -> lightgbm.Booster:
        return lightgbm.train(LIGHTGBM_PARAMETERS, lightgbm.Dataset(X_train, y_train), ROUND_COUNT)

    def compute_accuracy(model: Any) -> float:
        return np.mean(model.predict(X_test).round() == y_test)

    return SpeedComparison(
        workload=f"`myopic` fit, {size}",
        seconds=time_call(fit_idkrun),
        baseline=f"LightGBM, {ROUND_COUNT} stumps",
        baseline_seconds=time_call(fit_lightgbm, repeat_count=2),
        note=f"accuracy {compute_accuracy(fit_idkrun()):.1%} against {compute_accuracy(fit_lightgbm()):.1%}",
    )


def _compare_global_fit() -> Iterator[SpeedComparison]:
    """Compare `global` with LightGBM on the same boosting subproblems, which are recorded from Algorithm 1."""
    experiment = build_experiment("msrc", [ConfigSource("benchmark", {"methods": ["global"]})])
    original_fit = StumpBooster.fit
    subproblems = []

    def fit_and_record(booster: StumpBooster, signed_weights: Floats) -> tuple[StumpEnsemble, Floats]:
        ensemble, probabilities = original_fit(booster, signed_weights)
        subproblems.append(BoostingSubproblem(booster, signed_weights, int(np.count_nonzero(ensemble.masks))))
        return ensemble, probabilities

    def run_all_tasks() -> None:
        for task in experiment.list_tasks():
            experiment.run_task(task)

    with patch.object(StumpBooster, "fit", fit_and_record):
        run_all_tasks()
    stump_count = sum(subproblem.stump_count for subproblem in subproblems)
    baseline = f"LightGBM, the same {stump_count:,} stumps"
    baseline_seconds = _time_lightgbm(subproblems)

    command_seconds = measure_command(["msrc", "--methods", "global", "--jobs", 1], repeat_count=3).seconds
    note = "one core; includes startup and figures"
    yield SpeedComparison("`idkrun msrc --methods global`", command_seconds, baseline, baseline_seconds, note)
    task_seconds = time_call(run_all_tasks, repeat_count=1)
    yield SpeedComparison("`global`, fitting and evaluation only", task_seconds, baseline, baseline_seconds)


def _time_lightgbm(subproblems: list[BoostingSubproblem]) -> float:
    """Return the seconds that LightGBM takes to solve `subproblems`, binning each stage of a split only once."""
    start_time = time.perf_counter()
    dataset_by_booster_id = {}
    for booster, signed_weights, stump_count in subproblems:
        if id(booster) not in dataset_by_booster_id:
            features = booster.binned.T.astype(float)
            dataset_by_booster_id[id(booster)] = lightgbm.Dataset(features, params=LIGHTGBM_PARAMETERS).construct()
        if stump_count:
            dataset = dataset_by_booster_id[id(booster)]
            dataset.set_label(signed_weights > 0)
            dataset.set_weight(np.abs(signed_weights))
            lightgbm.train(LIGHTGBM_PARAMETERS, dataset, stump_count)
    return time.perf_counter() - start_time


def _time_commands_on_file(row_count: int) -> Iterator[Timing]:
    """Time each `msrc` command on a CSV file of `row_count` rows."""
    X, y = _generate_continuous_dataset(row_count, 12)
    size = f"{row_count:,} x 12, 3 stages, 2 trials"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(path, index=False)
        options = ["--data", path, "--label", "y", "--stage", "1-4", "--stage", "5-8", "--stage", "9-12", "--trials", 2]
        for command in ("msrc", "msrc-roc", "msrc-map"):
            yield Timing(f"`idkrun {command} --data`", size, *measure_command([command, *options]))
