"""Custom cascade policies from `policy_file`."""

import re

import numpy as np
import pytest

from idkrun import InputError
from tests.experiments.in_memory_runs import compute_sweep_results

# A stateful equivalent of the built-in `boundary` policy, with and without exploration.
STATEFUL_POLICY_SOURCE = """
from functools import partial

class FromBoundary:
    def __init__(self, costs, success, transitions, is_exploring):
        self.boundary = 0
        self.is_exploring = is_exploring

    def classify(self, run):
        previous_boundary = self.boundary
        while not run(self.boundary):
            self.boundary += 1
        if self.is_exploring and self.boundary == previous_boundary:
            while self.boundary > 0 and run(self.boundary - 1):
                self.boundary -= 1

POLICIES = {
    "exploring": partial(FromBoundary, is_exploring=True),
    "non-exploring": partial(FromBoundary, is_exploring=False),
}
"""


def write_policy_file(directory, source):
    """Write `source` to a Python file in `directory`, and return its path."""
    path = directory / "custom.py"
    path.write_text(source)
    return path


def make_stateful_policy_source(classify_body):
    """Return the source of a file with one stateful policy, "a", whose `classify` is `classify_body` on line 3."""
    return (
        "class A:\n"
        "    def __init__(self, *args): pass\n"
        f"    def classify(self, run): {classify_body}\n"
        "POLICIES = {'a': A}"
    )


def test_tabular_policy_matches_equivalent_built_in_policy(tmp_path):
    source = "POLICIES = {'custom': lambda costs, success, transitions, previous: range(previous, len(costs))}"
    policy_file = write_policy_file(tmp_path, source)

    results = compute_sweep_results(lambdas=[0.5], scenarios=100, deadline=150, policy_file=policy_file)

    assert results.loc[0.5, "custom"].equals(results.loc[0.5, "boundary"])


@pytest.mark.parametrize("deadline", [None, 150])
def test_stateful_policy_keeps_state_and_explores_on_shared_streams(deadline, tmp_path):
    policy_file = write_policy_file(tmp_path, STATEFUL_POLICY_SOURCE)

    results = compute_sweep_results(
        lambdas=[0.5], scenarios=20, inputs=1100, deadline=deadline, policy_file=policy_file
    )

    exploring = results.loc[0.5, "exploring"]
    non_exploring = results.loc[0.5, "non-exploring"]
    built_in = results.loc[0.5, "boundary"]
    assert exploring["mean_time"] == pytest.approx(built_in["mean_time"])
    assert exploring["std"] == pytest.approx(built_in["std"])
    # The custom policy explores by linear search, which costs more than the built-in exploration.
    assert exploring["busy_time"] > built_in["busy_time"] > built_in["mean_time"]
    assert non_exploring["busy_time"] == pytest.approx(non_exploring["mean_time"])
    assert non_exploring["mean_time"] != exploring["mean_time"]
    assert exploring["worst_case"] <= (deadline or np.inf)


@pytest.mark.parametrize(("success", "expected_response_time"), [(0, 14), (1 - 1e-12, 7)])
def test_stateful_policy_times_count_every_classifier_run(success, expected_response_time, tmp_path):
    policy_file = write_policy_file(tmp_path, make_stateful_policy_source("run(0), run(2), run(1)"))

    results = compute_sweep_results(
        lambdas=0.5, scenarios=2, classifiers=[3, 3], wcet=[7, 7], success=[success, success], policy_file=policy_file
    )

    row = results.loc[0.5, "a"]
    assert row["mean_time"] == expected_response_time
    assert row["busy_time"] == 21
    assert row["worst_case"] == 21


def test_stateful_policy_rejects_exact_evaluation(tmp_path):
    policy_file = write_policy_file(tmp_path, make_stateful_policy_source("run(0), run(2), run(1)"))

    with pytest.raises(InputError, match="'a' is stateful, so it has no exact evaluation"):
        compute_sweep_results(lambdas=0.5, scenarios=2, classifiers=[3, 3], evaluation="exact", policy_file=policy_file)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("x = 1", "Define POLICIES"),
        ("x = 1\ndef (", "line 2: SyntaxError"),
        ("import sys\nsys.exit()", "line 2: SystemExit"),
        ("POLICIES = {'opt': max}", "built-in"),
        ("POLICIES = {'a': 1}", "'a' of POLICIES"),
        ("POLICIES = {'a': lambda costs: [0]}", "function(costs, success, transitions, previous)"),
        ("def a(*args):\n    return 1 / 0\nPOLICIES = {'a': a}", "line 2: ZeroDivisionError"),
        ("def a(costs, *args):\n    costs[0] = 0\nPOLICIES = {'a': a}", "read-only"),
        ("POLICIES = {'a': lambda *args: [0]}", "ending with 2"),
        ("POLICIES = {'a': lambda *args: [1, 0, 2]}", "increasing order"),
        ("POLICIES = {'a': lambda *args: [-1, 2]}", "increasing order"),
        (make_stateful_policy_source("run(0)"), "'a' returned before any classifier succeeded"),
        (make_stateful_policy_source("run(3)"), "line 3: ValueError: run(3)"),
        (make_stateful_policy_source("run(-1)"), "each of 0 to 2"),
        (make_stateful_policy_source("run(2), run(2)"), "at most once"),
        (make_stateful_policy_source("1 / 0"), "line 3: ZeroDivisionError"),
        (make_stateful_policy_source("pass").replace(": A}", ": A()}"), "a class with a constructor"),
        ("POLICIES = {'a': lambda *args: None}", "returned None"),
        ("import numpy\nPOLICIES = {'a': lambda *args: numpy.ones(3)}", "returned array"),
    ],
)
def test_invalid_policy_file_raises_input_error(source, expected_message, tmp_path):
    policy_file = write_policy_file(tmp_path, source)

    with pytest.raises(InputError, match=re.escape(expected_message)):
        compute_sweep_results(lambdas=[0.5], scenarios=3, classifiers=[3, 3], policy_file=policy_file)
