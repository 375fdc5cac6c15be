"""The training and prediction times of dynamic feature selection, from the command line and in Python."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun import MultiStageClassifier
from scripts.benchmarks.rows import BenchmarkRow, Timing
from scripts.benchmarks.timing import measure_command, time_call

ROW_COUNTS = (4000, 40_000)
FEATURE_COUNT = 60  # Each feature is a stage of cost 1.
BUDGET = 6
COMPONENT_COUNT = 16


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the timings at each of `ROW_COUNTS`."""
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            yield from _time_training_and_prediction(row_count, Path(directory))


def _generate_table(row_count: int) -> pd.DataFrame:
    """Generate `row_count` rows from a Gaussian mixture whose components alternate between two classes."""
    rng = np.random.default_rng(0)
    component_means = rng.normal(size=(COMPONENT_COUNT, FEATURE_COUNT)) * rng.random(FEATURE_COUNT)
    component_indices = rng.integers(COMPONENT_COUNT, size=row_count)
    features = component_means[component_indices] + rng.normal(size=(row_count, FEATURE_COUNT))
    return pd.DataFrame(features.round(3)).add_prefix("test").assign(label=component_indices % 2)


def _time_training_and_prediction(row_count: int, directory: Path) -> Iterator[Timing]:
    """Time `train` and `predict` on a table of `row_count` rows, with their files in `directory`."""
    data_path = directory / "data.csv"
    costs_path = directory / "prices.csv"
    model_path = directory / "model.json"
    table = _generate_table(row_count)
    table.to_csv(data_path, index=False)
    X = table.drop(columns="label")
    pd.DataFrame({"column": X.columns, "cost": 1}).to_csv(costs_path, index=False)

    size = f"{row_count:,} rows, {FEATURE_COUNT} stages"
    options = ["--data", data_path, "--label", "label", "--prices", costs_path, "--budget", BUDGET]
    yield Timing("`idkrun train --prices`", size, *measure_command(["train", *options, "--out", model_path]))

    size += f", {BUDGET} acquired"
    measurement = measure_command(["predict", model_path, data_path, "--simulate"])
    yield Timing("`idkrun predict --simulate`", size, *measurement)
    model = MultiStageClassifier.load(model_path)
    yield Timing("`predict` in Python", size, time_call(lambda: model.predict(X), repeat_count=1))
