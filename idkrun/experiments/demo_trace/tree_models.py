"""The reference model suite: tree models of increasing cost, for a first estimate of a cascade's savings on a table."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from sklearn.ensemble import RandomForestClassifier
lazy from sklearn.tree import DecisionTreeClassifier

from idkrun.arrays import Floats, Ints


class TreeModelSize(NamedTuple):
    """The size of a decision tree (`tree_count` 1) or of a random forest."""

    tree_count: int
    max_depth: int


class RecordedOutputs(NamedTuple):
    """One model's outputs, each of shape (n_rows,)."""

    predictions: Ints
    confidences: Floats
    microseconds: Floats


MODEL_SUITE = {
    "stump": TreeModelSize(tree_count=1, max_depth=1),
    "tree": TreeModelSize(tree_count=1, max_depth=4),
    "forest3": TreeModelSize(tree_count=3, max_depth=6),
    "forest8": TreeModelSize(tree_count=8, max_depth=8),
    "forest25": TreeModelSize(tree_count=25, max_depth=12),
    "forest80": TreeModelSize(tree_count=80, max_depth=20),
}
_MAX_BOOTSTRAP_ROWS = 20_000
_TIMING_BATCH_SIZE = 2_000
_TIMING_REPEAT_COUNT = 3
_CONFIDENCE_DECIMALS = 5


def fit_model_suite(features: Floats, labels: Ints, seed: int) -> Iterator[tuple[str, Any]]:
    """Fit each model of `MODEL_SUITE` on `features` (n_rows, n_features) and `labels`, and yield (name, estimator)."""
    max_samples = _MAX_BOOTSTRAP_ROWS if len(labels) > _MAX_BOOTSTRAP_ROWS else None
    for name, (tree_count, max_depth) in MODEL_SUITE.items():
        if tree_count == 1:
            model = DecisionTreeClassifier(max_depth=max_depth, random_state=seed)
        else:
            model = RandomForestClassifier(
                tree_count, max_depth=max_depth, max_samples=max_samples, random_state=seed, n_jobs=-1
            )
        yield name, model.fit(features, labels)


def get_trees(model: Any) -> list[Any]:
    """Return the decision trees of `model`, which is a fitted random forest or a single tree."""
    return getattr(model, "estimators_", [model])


def record_model_outputs(model: Any, features: Floats) -> RecordedOutputs:
    """Return the prediction, confidence and time of `model` for each row of float32 `features` (n_rows, n_features).

    Rows are timed in batches, and the trees are called directly. On a single row, scikit-learn's input validation
    takes a thousand times as long as a tree, and would hide the differences in cost between the models.
    """
    batch_count = max(len(features) // _TIMING_BATCH_SIZE, 1)
    batch_outputs = [_record_batch_outputs(model, batch) for batch in np.array_split(features, batch_count)]
    return RecordedOutputs(*map(np.concatenate, zip(*batch_outputs, strict=True)))


def _record_batch_outputs(model: Any, batch: Floats) -> RecordedOutputs:
    """Return the outputs of `model` on `batch`. Each row gets an equal fraction of the fastest repetition's time."""
    min_seconds = np.inf
    for _ in range(_TIMING_REPEAT_COUNT):
        start_time = time.perf_counter()
        class_votes: Any = sum(tree.tree_.predict(batch) for tree in get_trees(model))
        min_seconds = min(min_seconds, time.perf_counter() - start_time)

    predictions = model.classes_[class_votes.argmax(axis=1)]
    confidences = (class_votes.max(axis=1) / class_votes.sum(axis=1)).round(_CONFIDENCE_DECIMALS)
    microseconds_per_row = 1e6 * min_seconds / len(batch)
    rounded_microseconds = float(f"{microseconds_per_row:.3g}")
    return RecordedOutputs(predictions, confidences, np.full(len(batch), rounded_microseconds))
