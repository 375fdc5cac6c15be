"""Small seeded runs reproduce the values in results/reference/."""

import pandas as pd
import pytest

import idkrun
from scripts.build_reference import REFERENCE_DIRECTORY, SMALL_RUNS


@pytest.mark.parametrize("experiment", SMALL_RUNS)
def test_small_run_matches_reference_results(experiment, tmp_path):
    """If a change is intended to alter the results, run `make results`."""
    run_directory = REFERENCE_DIRECTORY / "small" / experiment
    run = idkrun.run(experiment, config=run_directory / "config.yaml", out=tmp_path, jobs=1)
    expected = pd.read_csv(run_directory / "results.csv")
    # Processors differ in the last digits of a sum.
    pd.testing.assert_frame_equal(run.tables["results.csv"], expected, rtol=1e-6, atol=1e-9)
