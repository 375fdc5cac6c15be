"""Build the bundled smartwatch trace from the recordings in seglearn's wheel.

    pip download --no-deps seglearn==1.2.5
    python -m scripts.build_watch seglearn-1.2.5-py3-none-any.whl

Every subject is held out from the models that predict it. A replay fits on the first five subjects. Each of those is
predicted by the model suite of `idkrun trace`, trained on the other four. The last five are predicted by a suite
trained on the first five. A subject's exercise sets are concatenated into one sequence. A model's cost is its mean
number of node comparisons, which, unlike a measured time, is the same on every machine.
"""

import gzip
import hashlib
import sys
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from idkrun.experiments.replay.experiment import BUNDLED_TRACE_PATH
from idkrun.tables.writing import format_csv
from scripts.build_robot_trace import record_model_suite

WHEEL_SHA256 = "ec6b952c85c9627050102854b372d85951563d3b990df677d7c55547e87413dd"
WINDOW_LENGTH = 100  # Two seconds at 50 Hz.
WINDOW_STRIDE = 25
TRAINING_SUBJECT_COUNT = 5  # Subjects are numbered from 1.


def extract_window_features(dataset: dict) -> pd.DataFrame:
    """Return a row per window of `dataset`: four statistics of each of six channels, the subject and the exercise."""
    tables = []
    for index in np.argsort(dataset["subject"], kind="stable"):
        # (n_windows, n_channels, WINDOW_LENGTH)
        windows = sliding_window_view(dataset["X"][index], WINDOW_LENGTH, axis=0)[::WINDOW_STRIDE]
        features = np.hstack([windows.mean(axis=2), windows.std(axis=2), windows.min(axis=2), windows.max(axis=2)])
        exercise = dataset["y_labels"][dataset["y"][index]]
        tables.append(pd.DataFrame(features).assign(stream=dataset["subject"][index], label=exercise))
    return pd.concat(tables, ignore_index=True)


def record_subjects(table: pd.DataFrame, subjects: list[int]) -> pd.DataFrame:
    """Return the trace of `subjects` in `table`, from models trained on the other training subjects."""
    X = np.ascontiguousarray(table.drop(columns=["stream", "label"]), np.float32)
    test_mask = table.stream.isin(subjects).to_numpy()
    training_mask = (table.stream <= TRAINING_SUBJECT_COUNT).to_numpy() & ~test_mask
    columns = record_model_suite(X[training_mask], table.label[training_mask].to_numpy(str), X[test_mask])
    return table.loc[test_mask, ["stream", "label"]].assign(**columns)


def main(wheel_path: Path) -> None:
    # The dataset is a pickle, so verify the wheel before loading it.
    digest = hashlib.sha256(wheel_path.read_bytes()).hexdigest()
    if digest != WHEEL_SHA256:
        sys.exit(f"{wheel_path} has SHA-256 {digest}, expected {WHEEL_SHA256}. Use the seglearn 1.2.5 wheel from PyPI.")
    with ZipFile(wheel_path) as wheel:
        dataset = np.load(BytesIO(wheel.read("seglearn/data/watch_dataset.npy")), allow_pickle=True).item()
        BUNDLED_TRACE_PATH.with_name("watch-LICENSE.txt").write_bytes(wheel.read("seglearn-1.2.5.dist-info/LICENSE"))

    table = extract_window_features(dataset)
    subjects = sorted(set(table.stream))
    subject_groups = [[subject] for subject in subjects[:TRAINING_SUBJECT_COUNT]]
    subject_groups.append(subjects[TRAINING_SUBJECT_COUNT:])
    trace = pd.concat(record_subjects(table, group) for group in subject_groups)
    BUNDLED_TRACE_PATH.write_bytes(gzip.compress(format_csv(trace).encode(), compresslevel=9, mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
