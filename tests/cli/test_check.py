"""`idkrun check`: its exit status and its report, on unchanged and on degraded models."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

from idkrun import ModelOutput, StreamCascade, fit_policy
from idkrun.cli.main import cli
from tests.streams.synthetic_traces import (
    MODEL_SUITE,
    classify_trace,
    fit_default_policy,
    make_replay_models,
    make_trace_frame,
    write_trace_csv,
)

TEST_FRAME = make_trace_frame(4000, seed=60)
PERMUTED_FRAME = TEST_FRAME.assign(small_prediction=(TEST_FRAME.small_prediction + 1) % 3)
STUCK_FRAME = TEST_FRAME.assign(small_prediction=0, small_confidence=0.99)

SATISFIED_TEXT = "No violation"
UNCHANGED_TEXT = "No model has changed"
CHANGED_TEXT = "Changed since the fit:"


def run_check(policy, frame, directory):
    """Return the exit status and the output, with its line wrapping removed."""
    policy_path = directory / "policy.json"
    policy.save(policy_path)
    result = CliRunner().invoke(cli, ["check", str(policy_path), str(write_trace_csv(frame, directory))])
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize("dropped_columns", [[], ["label"], ["small_time", "medium_time", "large_time"]])
def test_check_exits_0_in_distribution(tmp_path, dropped_columns):
    status, output = run_check(fit_default_policy(), TEST_FRAME.drop(columns=dropped_columns), tmp_path)
    assert status == 0
    assert SATISFIED_TEXT in output
    assert UNCHANGED_TEXT in output


@pytest.mark.parametrize("dropped_columns", [[], ["label"]])
@pytest.mark.parametrize("frame", [PERMUTED_FRAME, STUCK_FRAME], ids=["permuted", "stuck"])
def test_check_exits_3_and_names_changed_model(tmp_path, frame, dropped_columns):
    status, output = run_check(fit_default_policy(), frame.drop(columns=dropped_columns), tmp_path)
    assert status == 3
    assert f"{CHANGED_TEXT} small." in output


def test_check_tests_disagreement_for_policy_fitted_without_labels(tmp_path):
    policy = fit_policy(make_trace_frame(3000).drop(columns="label"), max_drop=0.03)
    unchanged_status, _ = run_check(policy, TEST_FRAME.drop(columns="label"), tmp_path)
    permuted_status, _ = run_check(policy, PERMUTED_FRAME.drop(columns="label"), tmp_path)
    assert unchanged_status == 0
    assert permuted_status == 3


def test_check_exits_3_when_budget_is_exceeded(tmp_path):
    frame = make_trace_frame(4000, seed=3).assign(small_confidence=0.4)
    status, output = run_check(fit_default_policy(budget=4, independent=True), frame, tmp_path)
    assert status == 3
    assert re.search(r"the mean cost is \d", output)


def test_check_has_low_false_positive_rate(tmp_path):
    false_positives = []
    for seed in range(100, 130):
        status, output = run_check(fit_default_policy(), make_trace_frame(1000, seed=seed), tmp_path)
        false_positives.append(status != 0 or CHANGED_TEXT in output)
    assert np.mean(false_positives) <= 0.1


def test_check_exits_2_and_names_missing_model(tmp_path):
    status, output = run_check(fit_default_policy(), TEST_FRAME.filter(regex="^(?!medium)"), tmp_path)
    assert status == 2
    assert "no outputs of the model 'medium'" in output


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(TEST_FRAME.assign(large_prediction=0), id="stuck"),
        pytest.param(TEST_FRAME.drop(columns="label").assign(large_confidence=[0.9] + [np.nan] * 3999), id="failing"),
    ],
)
def test_check_exits_3_when_reference_degrades(tmp_path, frame):
    status, output = run_check(fit_default_policy(), frame, tmp_path)
    assert status == 3
    assert "the reference model large has degraded" in output


@pytest.mark.parametrize("dropped_columns", [[], ["label"]])
def test_check_exits_3_when_reference_never_answers(tmp_path, dropped_columns):
    frame = TEST_FRAME.assign(large_prediction=np.nan, large_confidence=np.nan).drop(columns=dropped_columns)
    status, output = run_check(fit_default_policy(independent=True, max_drop=0.03), frame, tmp_path)
    assert status == 3
    assert "no output on 100% of inputs" in output


def test_check_exits_3_when_cost_more_than_doubles(tmp_path):
    frame = TEST_FRAME.assign(small_confidence=0.4, medium_confidence=0.4)
    status, output = run_check(fit_default_policy(independent=True, max_drop=0.03), frame, tmp_path)
    assert status == 3
    assert "over 2 times the expected cost" in output


def test_check_uses_recorded_costs_only_in_unit_of_policy(tmp_path):
    policy = fit_default_policy(independent=True, max_drop=0.03)
    frame = TEST_FRAME.assign(large_time=np.where(TEST_FRAME.medium_confidence < 0.9, 60, 40))
    models = make_replay_models(frame)
    cascade = StreamCascade.load(
        policy, models | {"large": lambda row: ModelOutput(*models["large"](row), cost=frame.large_time[row])}
    )
    served_cost = np.mean([cascade.classify(row).cost for row in range(len(frame))])
    assert f"inputs is {served_cost:.3g}," in run_check(policy, frame, tmp_path)[1]

    status, output = run_check(policy, frame.assign(small_time=300, medium_time=900, large_time=7000), tmp_path)
    assert status == 0
    assert "mean cost in the policy" in output


def censor_outputs(policy, frame):
    """Return `frame` with only the outputs that `policy` requests."""
    answers = classify_trace(policy.model_copy(update={"output_rates": {}}), frame)
    censored_frame = frame.copy()
    for name in MODEL_SUITE:
        called_mask = np.array([name in answer.models for answer in answers])
        for column in frame.filter(like=f"{name}_"):
            censored_frame[column] = frame[column].where(called_mask)
    return censored_frame


def test_check_does_not_count_uncalled_model_as_failing(tmp_path):
    policy = fit_default_policy(independent=True, max_drop=0.03)
    frame = censor_outputs(policy, TEST_FRAME)
    status, output = run_check(policy, frame, tmp_path)
    assert status == 0
    called_rows = frame.dropna(subset="large_prediction")
    assert f" {(called_rows.large_prediction != called_rows.label).mean():.2%} " in output
    assert "where it ran" in output

    assert run_check(policy, frame.assign(label=frame.label.mask(frame.index % 10 == 0, 0)), tmp_path)[0] == 3
    status, output = run_check(policy, frame.drop(columns="label"), tmp_path)
    assert status == 2
    assert "only where the cascade called it" in output


def test_check_names_shift_alarms(tmp_path):
    frame = TEST_FRAME.assign(medium_confidence=TEST_FRAME.medium_confidence**0.05)
    _, output = run_check(fit_default_policy(independent=True, max_drop=0.03), frame, tmp_path)
    assert re.search("would raise an alarm: .*confidence_shift", output)
