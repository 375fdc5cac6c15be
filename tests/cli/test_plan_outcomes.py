"""Tests of `idkrun plan` on a file of outcomes."""

import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import idkrun
from idkrun.cli.main import cli
from tests.cascades.reference import sample_autocorrelated_outcomes

# A and B succeed on disjoint inputs, and `final` is deterministic.
DISJOINT_CSV = "count,A_success,B_success,final_success\n45,1,0,1\n45,0,1,1\n10,0,0,1\n"
DISJOINT_COSTS_CSV = "name,cost\nfinal,100\nB,1\nA,1\n"

STREAM_NAMES = ["A", "B", "C", "final"]
STREAM_COSTS_CSV = "name,cost\nA,5\nB,8\nC,12\nfinal,40\n"


@pytest.fixture
def run_plan(tmp_path):
    """Yield a function that writes the input files and runs `idkrun plan` in `tmp_path`.

    A DataFrame of `outcomes` uses `STREAM_COSTS_CSV`. With `costs=None`, --cost-file is omitted.
    """

    def invoke_command(*arguments, outcomes=DISJOINT_CSV, costs=DISJOINT_COSTS_CSV):
        if isinstance(outcomes, pd.DataFrame):
            outcomes = outcomes.to_csv(index=False)
            costs = STREAM_COSTS_CSV
        Path("outcomes.csv").write_text(outcomes)
        command = ["plan", "outcomes.csv"]
        if costs is not None:
            Path("costs.csv").write_text(costs)
            command += ["--cost-file", "costs.csv"]
        return CliRunner().invoke(cli, [*command, *arguments])

    with chdir(tmp_path):
        yield invoke_command


def sample_outcome_frame(seed=0, single_lambda=0.9, input_count=3000):
    rng = np.random.default_rng(seed)
    success_mask = sample_autocorrelated_outcomes(rng, [0.3, 0.4, 0.6], single_lambda, input_count)
    return pd.DataFrame(success_mask, columns=STREAM_NAMES).add_suffix("_success")


def measure_saved_policy_costs(frame):
    """Return the cost of policy.json on each row of `frame`, and assert that it classifies all without exploring."""
    models = {name: lambda row, column=column: row[column] or None for column, name in enumerate(STREAM_NAMES)}
    runtime = idkrun.StreamCascade.load("policy.json", models)
    predictions = [runtime.classify(row) for row in frame.to_numpy().tolist()]
    assert all(prediction.label for prediction in predictions)
    assert not runtime.explore()
    return np.array([prediction.cost for prediction in predictions])


@pytest.mark.parametrize(
    "outcomes",
    [
        pytest.param(DISJOINT_CSV, id="counts"),
        pytest.param(DISJOINT_CSV.replace("_success", " Correct").replace("count", "Counts"), id="other column names"),
        pytest.param(DISJOINT_CSV.replace(",1", ",yes").replace(",0", ",FALSE") + "0,no,no,no\n", id="boolean words"),
        pytest.param(
            DISJOINT_CSV.replace("\n", ",0\n").replace("final_success,0", "final_success,A_correct"),
            id="success overrides correct",
        ),
        pytest.param(
            "A_success,B_success,final_success\n" + "1,0,1\n" * 45 + "0,1,1\n" * 45 + "0,0,1\n" * 10,
            id="one row per input",
        ),
    ],
)
def test_plan_includes_both_disjoint_classifiers(run_plan, outcomes):
    summary = json.loads(run_plan("--json", outcomes=outcomes).stdout)
    expected_cascade = {"cascade": ["A", "B", "final"], "expected_time": 11.55, "worst_case": 102}
    assert summary["static"] == expected_cascade
    assert summary["after"] == dict.fromkeys(["A", "B", "final"], expected_cascade)
    for key in ("expected_time", "busy_time", "static_time"):
        assert summary[key] == 11.55
    assert summary["saving"] == 0
    assert summary["contained"] == {
        "cascade": ["A", "final"],
        "expected_time": 56,
        "worst_case": 101,
        "claimed_time": 56,
    }


def test_plan_prints_overhead_of_assuming_containment(run_plan):
    assert "mean response time by 384.8%" in run_plan().stdout


def test_plan_prints_time_predicted_by_containment(run_plan):
    # B succeeds on 60% of inputs, but on none of A's 40%. Containment predicts 1 + 0.6 * 10 + 0.4 * 100 = 47.
    outcomes = "count,A_success,B_success,final_success\n40,1,0,1\n60,0,1,1\n"
    result = run_plan(outcomes=outcomes, costs=DISJOINT_COSTS_CSV.replace("B,1", "B,10"))
    output = " ".join(result.stdout.split())
    assert "on 100 inputs" in output
    assert "assuming containment A, B, final 7 111" in output
    assert "mean response time by 0.0%" in output
    assert "predict 47 for" in output


def test_plan_excludes_classifier_to_meet_deadline(run_plan):
    summary = json.loads(run_plan("--json", "--deadline", "101").stdout)
    assert summary["static"]["expected_time"] == 56
    assert summary["pool"] == ["A", "final"]


def test_saved_static_policy_has_reported_cost(run_plan):
    frame = sample_outcome_frame(single_lambda=0)
    summary = json.loads(run_plan("--json", "--out", "policy.json", outcomes=frame).stdout)
    assert len(summary["routes"]) == 1
    assert "no significant autocorrelation" in summary["verdict"]
    assert measure_saved_policy_costs(frame).mean() == pytest.approx(summary["expected_time"])


@pytest.mark.parametrize("deadline", [57, 1000])
def test_saved_controller_has_reported_cost_and_saves_time_on_new_rows(run_plan, deadline):
    frame = sample_outcome_frame()
    holdout_frame = frame[2000:]
    test_frame = sample_outcome_frame(seed=1, input_count=5000)
    options = ["--deadline", str(deadline), "--out", "policy.json", "--force"]

    summary = json.loads(run_plan("--json", *options, outcomes=frame).stdout)
    assert measure_saved_policy_costs(holdout_frame).mean() == pytest.approx(summary["expected_time"])
    assert "next node" in run_plan(*options, outcomes=frame).stdout
    controller_costs = measure_saved_policy_costs(test_frame)

    run_plan("--independent", *options, outcomes=frame)
    assert measure_saved_policy_costs(holdout_frame).mean() == pytest.approx(summary["static_time"])
    assert controller_costs.mean() < 0.9 * measure_saved_policy_costs(test_frame).mean()
    assert controller_costs.max() <= deadline


def test_plan_uses_dependence_only_within_sequence(run_plan):
    sequences = [sample_outcome_frame(seed, input_count=1000).assign(stream=seed) for seed in range(3)]
    interleaved_frame = pd.concat(sequences).sort_index(kind="stable")
    assert json.loads(run_plan("--json", outcomes=interleaved_frame).stdout)["saving"] > 0.12

    frame = sample_outcome_frame()
    single_row_sequences = frame.assign(stream=frame.index)
    assert json.loads(run_plan("--json", outcomes=single_row_sequences).stdout)["saving"] == 0


@pytest.mark.parametrize(
    ("transform", "arguments", "expected_reason"),
    [
        (lambda frame: frame, ["--independent"], "--independent"),
        (lambda frame: frame.sort_values(list(frame)), [], "sorted by the outcome of A"),
        (lambda frame: pd.concat([frame.sort_values("B_success", kind="stable")] * 2), [], "by the outcome of B"),
        (lambda frame: frame.assign(label=frame.index // 100), [], "sorted by label"),
        (lambda frame: frame.assign(count=2), [], "no time order"),
        (lambda frame: frame[::50][:59], [], "at least 60 rows"),
    ],
)
def test_plan_keeps_static_cascade_without_usable_time_order(run_plan, transform, arguments, expected_reason):
    summary = json.loads(run_plan("--json", *arguments, outcomes=transform(sample_outcome_frame())).stdout)
    assert len(summary["routes"]) == 1
    assert expected_reason in summary["verdict"]


@pytest.mark.parametrize(
    ("arguments", "files", "expected_fragments"),
    [
        ([], {"costs": None}, ["--cost-file"]),
        ([], {"outcomes": "name,cost,success\nA,1,1\n"}, ["no column named NAME_success"]),
        ([], {"costs": DISJOINT_COSTS_CSV.replace("final", "fina")}, ["no cost for 'final'", "'fina'"]),
        ([], {"costs": "name,cost,needs\nA,1,\nB,1,A\nfinal,9,\n"}, ["'needs'"]),
        (
            [],
            {"outcomes": DISJOINT_CSV.replace("0,0,1", "0,0,0")},
            ["line 4", "no classifier succeeds", "final_success"],
        ),
        ([], {"outcomes": DISJOINT_CSV.replace("0,0,1", "0,0.5,1")}, ["line 4", "B_success", "0.5"]),
        ([], {"outcomes": DISJOINT_CSV.replace("0,0,1", "0,,1")}, ["line 4", "B_success"]),
        ([], {"outcomes": DISJOINT_CSV.replace("10", "-10")}, ["line 4", "-10"]),
        ([], {"outcomes": DISJOINT_CSV.replace("10", "0").replace("45", "0")}, ["every count is 0"]),
        ([], {"outcomes": DISJOINT_CSV.replace("B_success", "a success")}, ["duplicates"]),
        (["--deadline", "99"], {}, ["smallest feasible deadline is 100"]),
        (["--lambda", "0.5"], {}, ["--lambda applies only to success rates"]),
    ],
)
def test_plan_rejects_invalid_outcome_input(run_plan, arguments, files, expected_fragments):
    result = run_plan(*arguments, **files)
    assert result.exit_code == 2
    for fragment in expected_fragments:
        assert fragment in result.stderr
