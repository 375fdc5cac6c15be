"""Whether the error estimate and the recall constraint of `idkrun train` hold for its saved model on new rows."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from idkrun import InputError, MultiStageClassifier
from idkrun.arrays import Floats
from idkrun.experiments.train.settings import TrainSettings
from idkrun.experiments.train.training import run_training
from scripts.benchmarks.rows import BenchmarkRow, TableRow

FEATURE_NAMES = ["a1", "a2", "b1", "b2"]
STAGES = ["a1,a2", "b1,b2"]
STAGE_COSTS = [1, 10]
BUDGET = 5
TEST_SEED = 10**6  # Training tables use the seeds from 0.
TABLE_COUNT = 40
ABLATION_TABLE_COUNT = 5
EPISODE_LENGTH = 25
RARE_DISEASE_INTERCEPT = -4.5  # Gives a prevalence of about 2%.
MAX_NEGATIVE_TEST_ROWS = 5000

type TableGenerator = Callable[[np.random.Generator], pd.DataFrame]


class TrainingOutput(NamedTuple):
    """The row of results that `idkrun train` prints for its model, and that model as loaded from its file."""

    printed_row: pd.Series
    model: MultiStageClassifier


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the accuracy of the error estimates, then how often the recall constraints are satisfied."""
    rng = np.random.default_rng(TEST_SEED)
    test_patients = _generate_patients(rng, 10_000)
    rare_test_patients = _generate_patients(rng, 200_000, intercept=RARE_DISEASE_INTERCEPT)
    test_episodes = _generate_episodes(rng, 2000)

    # (description, generator of training tables, test table)
    dependent_cases: list[tuple[str, TableGenerator, pd.DataFrame]] = [
        ("150 patients, 8 visits each", partial(_generate_patients, patient_count=150, visit_count=8), test_patients),
        (
            "The same, shuffled, with no ID",
            lambda rng: _shuffle_without_ids(_generate_patients(rng, 150, 8)),
            test_patients,
        ),
        ("300 rows, each 4 times", lambda rng: _shuffle_without_ids(_generate_patients(rng, 300), 4), test_patients),
        ("60 episodes of autocorrelated readings", partial(_generate_episodes, episode_count=60), test_episodes),
    ]
    for description, generator, test_table in dependent_cases:
        yield _evaluate_error_estimate(description, generator, test_table, TABLE_COUNT)
        # A separate group for each row disables group detection.
        yield _evaluate_error_estimate(
            "... without group detection", generator, test_table, ABLATION_TABLE_COUNT, group_column="row"
        )

    independent_cases: dict[str, TableGenerator] = {
        "150 independent rows": partial(_generate_patients, patient_count=150),
        "600 rows sorted by label": lambda rng: _generate_patients(rng, 600).sort_values("y"),
    }
    for description, generator in independent_cases.items():
        yield _evaluate_error_estimate(description, generator, test_patients, TABLE_COUNT)

    generator = partial(_generate_patients, patient_count=600)
    yield _evaluate_recall("600 rows, 50% positive", generator, test_patients, min_recall=0.95, table_count=100)
    generator = partial(_generate_patients, patient_count=3000, intercept=RARE_DISEASE_INTERCEPT)
    yield _evaluate_recall("3,000 rows, 2% positive", generator, rare_test_patients, min_recall=0.9, table_count=50)
    generator = partial(_generate_patients, patient_count=200, visit_count=4)
    yield _evaluate_recall("200 patients, 4 visits each", generator, test_patients, min_recall=0.9, table_count=150)


def _generate_patients(
    rng: np.random.Generator, patient_count: int, visit_count: int = 1, intercept: float = 0.0
) -> pd.DataFrame:
    """Return `visit_count` near-duplicate rows for each of `patient_count` patients.

    The label follows a logistic model with `intercept`, in which one feature of each stage is informative.
    """
    patient_features = rng.normal(size=(patient_count, len(FEATURE_NAMES)))
    signal = patient_features[:, 0] + 1.5 * patient_features[:, 2]
    sick_mask = signal + 0.7 * rng.logistic(size=patient_count) + intercept > 0

    patient_indices = np.repeat(np.arange(patient_count), visit_count)
    visit_noise = 0.01 * rng.normal(size=(len(patient_indices), len(FEATURE_NAMES)))
    table = pd.DataFrame(patient_features[patient_indices] + visit_noise, columns=FEATURE_NAMES).round(4)
    return table.assign(patient=patient_indices, y=np.where(sick_mask[patient_indices], "sick", "well"))


def _generate_episodes(rng: np.random.Generator, episode_count: int) -> pd.DataFrame:
    """Return `episode_count` slow random walks, each with one label that is independent of the features."""
    feature_count = len(FEATURE_NAMES)
    origins = rng.normal(size=(episode_count, 1, feature_count))
    random_walks = origins + 0.05 * rng.normal(size=(episode_count, EPISODE_LENGTH, feature_count)).cumsum(axis=1)
    labels = rng.choice(["sick", "well"], episode_count).repeat(EPISODE_LENGTH)
    return pd.DataFrame(random_walks.reshape(-1, feature_count), columns=FEATURE_NAMES).assign(y=labels)


def _shuffle_without_ids(table: pd.DataFrame, copy_count: int = 1) -> pd.DataFrame:
    """Return `copy_count` copies of each row of `table`, shuffled and without the patient ID."""
    return pd.concat([table] * copy_count).drop(columns="patient").sample(frac=1, random_state=0)


def _train_model(table: pd.DataFrame, **options: Any) -> TrainingOutput:
    """Run `idkrun train` with `options` on `table`, to which a column `row` of unique IDs is added."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "table.csv")
        model_path = Path(directory, "model.json")
        table.assign(row=range(len(table))).to_csv(data_path, index=False)
        settings = TrainSettings(data_path, "y", STAGES, STAGE_COSTS, budget=BUDGET, out=model_path, **options)
        printed_table = next(section.table for section in run_training(settings) if section.table is not None)
        return TrainingOutput(printed_table.iloc[0], MultiStageClassifier.load(model_path))


def _evaluate_error_estimate(
    description: str,
    generator: TableGenerator,
    test_table: pd.DataFrame,
    table_count: int,
    group_column: str | None = None,
) -> TableRow:
    """Train on `table_count` tables from `generator`, and compare the printed error with that on `test_table`."""
    results = []
    for seed in range(table_count):
        printed_row, model = _train_model(generator(np.random.default_rng(seed)), group=group_column)
        estimated_error = float(printed_row["error"].rstrip("%"))
        lower_bound, upper_bound = map(float, printed_row["95% interval"].rstrip("%").split("-"))
        test_error = 100 * (1 - model.score(test_table, test_table.y))
        is_covered = lower_bound <= test_error <= upper_bound
        results.append((estimated_error, test_error, is_covered, model.mean_cost(test_table)))
    estimated_errors, test_errors, covered_mask, costs = np.transpose(results)

    cells = {
        "Dataset": description,
        "Estimated error, %": _format_mean_and_std(estimated_errors),
        "Test error, %": _format_mean_and_std(test_errors),
        "Coverage of the 95% interval": f"{np.count_nonzero(covered_mask)} of {table_count}",
        f"Cost, at a budget of {BUDGET}": _format_mean_and_std(costs),
    }
    return TableRow("Estimated error and test error: mean ± standard deviation over training tables", cells)


def _evaluate_recall(
    description: str, generator: TableGenerator, test_table: pd.DataFrame, min_recall: float, table_count: int
) -> TableRow:
    """Train with `min_recall` on `table_count` tables from `generator`, and measure the recall on `test_table`.

    The baseline is trained without the constraint. Its decision threshold is set to give the same test recall.
    """
    positive_rows = test_table[test_table.y == "sick"]
    negative_rows = test_table[test_table.y == "well"][:MAX_NEGATIVE_TEST_ROWS]
    results = []
    for seed in range(table_count):
        table = generator(np.random.default_rng(seed))
        try:
            model = _train_model(table, min_recall={"sick": min_recall}).model
        except InputError:  # The constraint cannot be certified on this table.
            continue
        recall = model.score(positive_rows, positive_rows.y)
        false_positive_rate = 1 - model.score(negative_rows, negative_rows.y)

        # Column 0 of the probabilities is "sick".
        baseline = _train_model(table).model
        threshold = np.quantile(baseline.predict_proba(positive_rows)[:, 0], 1 - recall)
        baseline_false_positive_rate = np.mean(baseline.predict_proba(negative_rows)[:, 0] >= threshold)
        results.append((recall, false_positive_rate, baseline_false_positive_rate))
    recalls, false_positive_rates, baseline_false_positive_rates = 100 * np.transpose(results)

    cells = {
        "Dataset": description,
        "Minimum recall": f"{min_recall:g}",
        "Satisfied": f"{np.sum(recalls >= 100 * min_recall)} of {len(recalls)}",
        "Recall, %": _format_mean_and_std(recalls),
        "False positive rate, %": _format_mean_and_std(false_positive_rates),
        "Baseline's false positive rate at that recall, %": _format_mean_and_std(baseline_false_positive_rates),
    }
    return TableRow("`--min-recall` on new rows", cells)


def _format_mean_and_std(values: Floats) -> str:
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"
