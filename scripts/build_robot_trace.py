"""Build a trace from the wall-following robot dataset of Freire, Veloso and Barreto (UCI 194, CC BY 4.0).

    python -m scripts.build_robot_trace wall_robot.csv trace.csv

The source has a row per time step: 24 ultrasound readings, then the steering command. A header is optional.
The model suite of `idkrun trace` is trained on the first 30% of the rows and recorded on the rest. A model's cost is
its mean number of node comparisons, which, unlike a measured time, is the same on every machine.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun import storage
from idkrun.experiments.demo_trace.tree_models import fit_model_suite, get_trees, record_model_outputs
from idkrun.tables.writing import format_csv

SENSOR_COUNT = 24
TRAINING_FRACTION = 0.3


def record_model_suite(
    X_train: np.ndarray, y_train: np.ndarray, X_test: np.ndarray, seed: int = 0
) -> dict[str, np.ndarray]:
    """Train the model suite on `X_train` and `y_train`, and return its trace columns on `X_test`.

    Both feature arrays are float32, with shape (n_rows, n_features).
    """
    columns: dict[str, np.ndarray] = {}
    for name, model in fit_model_suite(X_train, y_train, seed):
        predictions, confidences, _ = record_model_outputs(model, X_test)
        mean_path_lengths = [tree.decision_path(X_train).sum() / len(X_train) for tree in get_trees(model)]
        # A decision path ends at a leaf, which makes no comparison.
        comparison_count = sum(length - 1 for length in mean_path_lengths)
        columns[f"{name}_prediction"] = predictions
        columns[f"{name}_confidence"] = confidences.round(3)
        columns[f"{name}_time"] = np.full(len(X_test), round(comparison_count, 1))
    return columns


def build_robot_trace(source_path: Path, seed: int = 0) -> pd.DataFrame:
    """Return the trace of the dataset at `source_path`, with models trained from `seed`."""
    table = pd.read_csv(source_path, header=None, dtype=str)
    if table.shape[1] != SENSOR_COUNT + 1:
        raise ValueError(
            f"{source_path} has {table.shape[1]} columns, expected {SENSOR_COUNT + 1}. "
            f"Use the file with {SENSOR_COUNT} sensor readings and a command."
        )
    # UCI's file has no header, but its mirrors do.
    has_header = table.iat[0, 0][0].isalpha()
    if has_header:
        table = table[1:]

    X = np.ascontiguousarray(table.iloc[:, :SENSOR_COUNT].astype(float), np.float32)
    y = table[SENSOR_COUNT].to_numpy(str)
    training_row_count = int(TRAINING_FRACTION * len(table))
    X_train, X_test = np.split(X, [training_row_count])
    y_train, y_test = np.split(y, [training_row_count])
    return pd.DataFrame({"label": y_test} | record_model_suite(X_train, y_train, X_test, seed))


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        sys.exit(__doc__)
    source_path, output_path = arguments
    storage.write_file_atomically(output_path, format_csv(build_robot_trace(Path(source_path))))


if __name__ == "__main__":
    main(sys.argv[1:])
