"""Small synthetic tables for the tests of the estimator and its commands."""

import numpy as np
import pandas as pd

STAGES = [["age", "ward"], ["blood"], ["scan"]]
COSTS = [1, 4, 10]


def make_clinic_table(row_count=300, seed=0):
    """Return a table with an ID, a text category, missing values and the text label `outcome`.

    The later stages are discrete, so that every method applies.
    """
    rng = np.random.default_rng(seed)
    age = rng.normal(size=row_count)
    ward = rng.choice(["north", "south", "None"], row_count)
    blood, scan = rng.integers(0, 5, (2, row_count)).astype(float)
    severity = age + (ward == "south") + 0.7 * blood + 0.5 * scan + rng.normal(0, 0.5, row_count)
    blood[rng.random(row_count) < 0.05] = np.nan
    return pd.DataFrame(
        {
            "id": [f"{row_index:04}" for row_index in range(row_count)],
            "scan": scan,
            "age": age.round(3),
            "ward": ward,
            "blood": blood,
            "outcome": np.where(severity > 2.8, "sick", "well"),
        }
    )


def make_numeric_data(row_count=300, seed=0, class_count=2):
    """Return `X` (row_count, 4), whose columns are all informative, and the class indices `y` (row_count,)."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    score = X.sum(axis=1) + rng.normal(0, 0.5, row_count)
    class_boundaries = np.linspace(-3, 3, class_count + 1)[1:-1]
    return X, np.digitize(score, class_boundaries)
