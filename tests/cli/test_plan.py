"""Tests of `idkrun plan` on a file of success rates."""

import json
import re
from contextlib import chdir
from pathlib import Path

import pytest
from click.testing import CliRunner

import idkrun
from idkrun.cli.main import cli

FIGURE_2_CSV = "name,cost,success\nK3,100,0.9\nK1,1,0.1\nK4,200,1\nK2,11,0.2\n"
# Equation 1 at λ = 0.75, with the rows and the columns in two different orders.
TRANSITIONS_CSV = """,K2,K1,K3,K4
K4,.025,.025,.175,.775
K1,.025,.775,.175,.025
K2,.775,.025,.175,.025
K3,.025,.025,.925,.025
"""
LAMBDA_ARGUMENTS = ["--lambda", "0.75"]
TRANSITIONS_ARGUMENTS = ["--transitions", "psi.csv"]


@pytest.fixture
def run_plan(tmp_path):
    """Yield a function that writes the two input files and runs `idkrun plan` in `tmp_path`."""

    def invoke_command(*arguments, classifiers=FIGURE_2_CSV, transitions=TRANSITIONS_CSV):
        Path("classifiers.csv").write_text(classifiers)
        Path("psi.csv").write_text(transitions)
        return CliRunner().invoke(cli, ["plan", "classifiers.csv", *arguments])

    with chdir(tmp_path):
        yield invoke_command


def append_column(csv_text, name, value):
    """Return `csv_text` with a last column `name` that has `value` in every row."""
    header, *rows = csv_text.splitlines()
    lines = [f"{header},{name}", *(f"{row},{value}" for row in rows)]
    return "\n".join(lines) + "\n"


def assert_input_error(result, expected_fragments):
    assert result.exit_code == 2
    for fragment in expected_fragments:
        assert fragment in result.stderr


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        pytest.param(LAMBDA_ARGUMENTS, {}, id="lambda option"),
        pytest.param(TRANSITIONS_ARGUMENTS, {}, id="transitions"),
        pytest.param(TRANSITIONS_ARGUMENTS, {"transitions": "previous" + TRANSITIONS_CSV}, id="named first column"),
        pytest.param(
            TRANSITIONS_ARGUMENTS,
            {"transitions": append_column(TRANSITIONS_CSV.replace("K", "k", 6), "note", "note")},
            id="mixed case and extra column",
        ),
        pytest.param(
            TRANSITIONS_ARGUMENTS,
            {"transitions": re.sub(r"(?m)^(.*?),(.*)", r"\2,\1", "from" + TRANSITIONS_CSV)},
            id="row names in last column",
        ),
        pytest.param([], {"classifiers": append_column(FIGURE_2_CSV, "Lambda", 0.75)}, id="lambda column"),
        pytest.param(
            LAMBDA_ARGUMENTS, {"classifiers": append_column(FIGURE_2_CSV, "lambda", 0)}, id="option overrides column"
        ),
        pytest.param(
            LAMBDA_ARGUMENTS, {"classifiers": FIGURE_2_CSV.replace(",", ";").replace(".", ",")}, id="decimal commas"
        ),
    ],
)
def test_plan_reproduces_example_2_from_all_input_formats(run_plan, arguments, files):
    summary = json.loads(run_plan("--json", *arguments, **files).stdout)
    assert summary["static"] == {"cascade": ["K1", "K2", "K3", "K4"], "expected_time": 110.9, "worst_case": 312}
    assert summary["after"]["K3"] == {"cascade": ["K1", "K3", "K4"], "expected_time": 103.5, "worst_case": 301}
    assert summary["expected_time"] == pytest.approx(0.1 * 28.475 + 0.1 * 36 + 0.7 * 103.5 + 0.1 * 196)


def test_plan_sorts_lambda_column_with_classifiers(run_plan):
    classifiers = "name,cost,success,lambda\nlarge,10,1,1\nsmall,4,0.5,0\n"
    summary = json.loads(run_plan("--json", classifiers=classifiers).stdout)
    assert summary["after"]["small"]["cascade"] == ["small", "large"]
    assert summary["after"]["large"]["cascade"] == ["large"]
    # The boundary `large` is absorbing, and there the static cascade runs both classifiers.
    assert summary["expected_time"] == 10
    assert summary["static_time"] == 14


def test_plan_prints_saving_and_classifiers_excluded_by_deadline(run_plan):
    output = run_plan(*LAMBDA_ARGUMENTS, "--deadline", "305").stdout
    assert "after K3  K1, K3, K4" in output
    unwrapped_output = " ".join(output.split())
    assert "a saving of 5.2%" in unwrapped_output
    assert "excluded by --deadline): K2." in unwrapped_output
    assert "assumes containment" in unwrapped_output


def test_saved_policy_runs_in_stream_cascade(run_plan):
    assert run_plan(*LAMBDA_ARGUMENTS, "--out", "policy.json").exit_code == 0
    called_indices = []

    def make_classifier(index):
        def classify(boundary):
            called_indices.append(index)
            return "cat" if index >= boundary else None

        return classify

    runtime = idkrun.StreamCascade.load("policy.json", {f"K{index}": make_classifier(index) for index in range(1, 5)})
    runtime.classify(3)
    runtime.explore()
    called_indices.clear()
    assert runtime.classify(2).label == "cat"
    assert called_indices == [1, 3]


def test_plan_overwrites_policy_only_with_force(run_plan):
    assert run_plan(*LAMBDA_ARGUMENTS, "--out", "policy.json").exit_code == 0
    assert run_plan("--out", "policy.json").exit_code == 2
    assert run_plan("--out", "policy.json", "--force").exit_code == 0


@pytest.mark.parametrize(
    ("classifiers", "expected_fragments"),
    [
        (FIGURE_2_CSV.replace("0.1", "1.1"), ["line 3", "1.1"]),
        (FIGURE_2_CSV.replace("11", "-11"), ["line 5", "-11"]),
        (FIGURE_2_CSV.replace("K4", "K3"), ["line 4", "'K3' is repeated"]),
        (FIGURE_2_CSV.replace("K4", ""), ["line 4", "blank"]),
        (FIGURE_2_CSV.replace("200,1", "200,0.99"), ["line 4", "always succeeds"]),
        (FIGURE_2_CSV.replace("cost", "costs"), ["no column", "'cost'"]),
    ],
)
def test_plan_rejects_invalid_classifier_file(run_plan, classifiers, expected_fragments):
    assert_input_error(run_plan(classifiers=classifiers), expected_fragments)


@pytest.mark.parametrize(
    ("arguments", "expected_fragment"),
    [
        (["--lambda", "nan"], "--lambda cannot be nan"),
        (["--deadline", "199"], "smallest feasible deadline is 200"),
        (["--lambda", "0", *TRANSITIONS_ARGUMENTS], "not both"),
    ],
)
def test_plan_rejects_invalid_options(run_plan, arguments, expected_fragment):
    assert_input_error(run_plan(*arguments), [expected_fragment])


@pytest.mark.parametrize(
    ("transitions", "expected_fragments"),
    [
        (TRANSITIONS_CSV.replace(".925", ".915"), ["line 5", "'K3' sums to 0.99"]),
        (TRANSITIONS_CSV.replace("K3,.025,.025", "K3,-.025,.075"), ["line 5", "025"]),
        (TRANSITIONS_CSV.replace("\nK3", "\nK5"), ["line 5", "'K5' is not a classifier"]),
        (TRANSITIONS_CSV.replace("\nK3", "\nK1"), ["line 5", "repeated"]),
        (TRANSITIONS_CSV.replace(",K3,", ",K5,"), ["no column for 'K3'", "K5"]),
        (re.sub(r"(?m)^(K.)?,", "", TRANSITIONS_CSV), ["no column of row names"]),
        (TRANSITIONS_CSV + "k3,0,0,1,0\n", ["psi.csv"]),
        (TRANSITIONS_CSV.split("\nK3")[0], ["no row for 'K3'"]),
    ],
)
def test_plan_rejects_invalid_transitions_file(run_plan, transitions, expected_fragments):
    assert_input_error(run_plan(*TRANSITIONS_ARGUMENTS, transitions=transitions), expected_fragments)
