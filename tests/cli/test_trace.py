"""Tests of `idkrun trace`."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from idkrun.cli.main import cli
from idkrun.experiments.demo_trace.features import build_feature_matrix
from idkrun.experiments.demo_trace.tree_models import MODEL_SUITE, fit_model_suite, record_model_outputs
from idkrun.streams.trace.reading import read_trace
from idkrun.tables.table import read_table

TRAIN_ROW_COUNT = 120  # The default --train-share of the 400 rows of `make_sensor_table`.


def make_sensor_table(row_count=400):
    """Return a table with two timestamp columns, two features, a sequence ID and the label `state`."""
    rng = np.random.default_rng(0)
    row_indices = np.arange(row_count)
    state_codes = row_indices // 15 % 3
    missing_mask = rng.random(row_count) < 0.05
    readings = state_codes + rng.normal(0, 0.3, row_count)
    return pd.DataFrame(
        {
            "date": pd.date_range("2020-01-01", periods=row_count, freq="min"),
            "tick": row_indices,
            "x": np.where(missing_mask, np.nan, readings),
            "kind": np.where(state_codes == 2, "hot", "cold"),
            "stream": row_indices // 200,
            "state": np.array(["None", "=walk", "run"])[state_codes],
        }
    )


@pytest.fixture
def run_trace_command(tmp_path):
    """A function that runs `idkrun trace` on a DataFrame, with the output in `tmp_path / "trace.csv"`."""

    def invoke_command(table, *arguments):
        table_path = tmp_path / "table.csv"
        table.to_csv(table_path, index=False)
        file_options = ["--data", str(table_path), "--out", str(tmp_path / "trace.csv")]
        return CliRunner().invoke(cli, ["trace", *file_options, "--label", "state", *arguments])

    return invoke_command


def test_trace_records_held_out_rows_without_leakage(run_trace_command, tmp_path):
    table = make_sensor_table()
    assert run_trace_command(table).exit_code == 0
    trace = read_trace(tmp_path / "trace.csv")
    assert trace.model_names == tuple(MODEL_SUITE)
    assert [trace.class_labels[code] for code in trace.y_true] == table.state[TRAIN_ROW_COUNT:].tolist()
    assert trace.sequence_start_mask.sum() == 2
    error_rates = trace.error_mask.mean(axis=1)
    assert error_rates[-1] < 0.1
    assert error_rates[0] > 0.1

    assert "exists" in run_trace_command(table).stderr

    # The held-out rows must affect neither training nor the selection of features.
    table.loc[TRAIN_ROW_COUNT:, ["state", "tick"]] = ["run", 0]
    assert run_trace_command(table, "--force").exit_code == 0
    assert np.array_equal(read_trace(tmp_path / "trace.csv").predictions, trace.predictions)


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y%m%d"])
def test_feature_matrix_excludes_repeating_dates_and_times_of_day(date_format):
    timestamps = pd.date_range("2020-03-01", periods=400, freq="h")
    feature = (timestamps.hour % 2).to_numpy()
    frame = pd.DataFrame({"Date": timestamps.strftime(date_format), "at": timestamps.strftime("%H:%M"), "x": feature})
    table = read_table(frame)
    feature_matrix = build_feature_matrix(table, table.column_names, np.zeros(TRAIN_ROW_COUNT, int))
    np.testing.assert_array_equal(feature_matrix, feature[:, None])


@pytest.mark.parametrize(
    ("values", "is_timestamp"),
    [
        pytest.param(-np.arange(400), True, id="decreasing"),
        pytest.param(np.arange(400) % 200, True, id="restarts in each sequence"),
        pytest.param(np.where(np.arange(400) % 9, np.arange(400), np.nan), True, id="with missing values"),
        pytest.param([f"{row // 8 + 1}/1/2020" for row in range(400)], True, id="repeating dates"),
        pytest.param(np.arange(400) % 24, False, id="hour of the day"),
        pytest.param(np.arange(400) // 100, False, id="rarely changing"),
    ],
)
def test_trace_excludes_only_timestamp_columns(run_trace_command, values, is_timestamp):
    table = make_sensor_table().assign(clock=values)
    result = run_trace_command(table, "--ignore", "x,kind", "--train-share", "0.6")
    is_excluded = "no feature column" in result.stderr
    assert is_excluded == is_timestamp


def test_record_model_outputs_matches_predict_proba():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 4)).astype(np.float32)
    labels = 2 * rng.integers(3, size=300)  # 0, 2 and 4, so that a label differs from its class index.
    for _, model in fit_model_suite(features[:100], labels[:100], seed=0):
        outputs = record_model_outputs(model, features[100:])
        probabilities = model.predict_proba(features[100:])
        max_probabilities = probabilities.max(axis=1)
        assert outputs.confidences == pytest.approx(max_probabilities, abs=1e-5)
        assert probabilities[np.arange(200), outputs.predictions // 2] == pytest.approx(max_probabilities)


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (make_sensor_table(30), [], "split into 9 training rows"),
        (make_sensor_table().sort_values("state"), [], "at least two classes"),
        (make_sensor_table(), ["--label", "tick"], "400 distinct labels"),
        (make_sensor_table(), ["--label", "stat"], "Did you mean 'state'"),
        (make_sensor_table(), ["--ignore", "x,kind"], "no feature column"),
        (make_sensor_table(), ["--train-share", "nan"], "--train-share"),
    ],
)
def test_trace_exits_2_on_invalid_input(run_trace_command, table, arguments, message):
    result = run_trace_command(table, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
