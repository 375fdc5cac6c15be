"""Tests of `read_trace`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idkrun import InputError
from idkrun.streams.fitting.fit import split_trace
from idkrun.streams.fitting.options import FitOptions
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.reading import read_trace
from idkrun.streams.trace.trace import UNLABELED
from tests.streams.synthetic_traces import make_trace_frame, round_trip_trace, write_trace_csv

WIDE_CSV = """label,a_prediction,a_confidence,a_time,b_prediction,b_confidence,b_time
1,1.0,0.9,2,1,0.8,5
None,1.0,0.6,4,None,0.7,5
"""
LONG_CSV = """input,label,classifier,prediction,confidence,time
1,x,a,x,0.9,1
1,x,b,x,0.8,2
2,y,a,x,0.6,1
2,y,b,y,0.7,2
"""


@pytest.fixture
def read_trace_text(tmp_path):
    """A function that calls `read_trace` on the CSV text of a trace and, optionally, of a cost file."""

    def write_and_read(trace_text, cost_text=None):
        trace_path = tmp_path / "trace.csv"
        trace_path.write_text(trace_text)
        if cost_text is None:
            return read_trace(trace_path)
        cost_path = tmp_path / "costs.csv"
        cost_path.write_text(cost_text)
        return read_trace(trace_path, cost_path)

    return write_and_read


def test_labels_match_across_columns_in_any_representation(read_trace_text):
    trace = read_trace_text(WIDE_CSV.replace("a_prediction", " A Prediction"))
    assert trace.model_names == ("A", "b")
    assert trace.class_labels == ("1", "None")
    assert trace.error_mask.tolist() == [[False, True], [False, False]]
    assert trace.mean_costs.tolist() == [3, 5]
    assert trace.worst_case_costs.tolist() == [4, 5]


def test_cost_file_overrides_times_of_listed_models(read_trace_text, caplog):
    caplog.set_level("INFO", "idkrun")
    assert read_trace_text(WIDE_CSV, "Name,Cost\nB,70\nunused,1\na,8\n").mean_costs.tolist() == [8, 70]
    assert read_trace_text(WIDE_CSV, "Name,Cost\nB,70\n").mean_costs.tolist() == [3, 70]
    assert len(caplog.messages) == 1
    assert "no cost for 'a'" in caplog.messages[0]


def test_jump_in_consecutive_input_ids_is_logged_with_location(tmp_path, caplog):
    caplog.set_level("INFO", "idkrun")
    round_trip_trace(make_trace_frame(6).assign(input=[1, 2, 3, 1, 2, 9], stream=list("pppqqq")), tmp_path)
    assert "line 7, column 'input': the input IDs jump from 2 to 9" in caplog.text


@pytest.mark.parametrize(
    "input_ids", [[1, 2, 3, 7, 8, 9], [10, 25, 31, 47, 50, 66]], ids=["between sequences", "timestamps"]
)
def test_jump_between_sequences_or_timestamps_is_not_logged(tmp_path, caplog, input_ids):
    caplog.set_level("INFO", "idkrun")
    round_trip_trace(make_trace_frame(6).assign(input=input_ids, stream=list("pppqqq")), tmp_path)
    assert not caplog.text


def test_na_is_class_if_both_true_and_predicted(read_trace_text):
    assert read_trace_text(WIDE_CSV.replace("None", "NA")).class_labels == ("1", "NA")


def test_long_layout_in_any_row_order_equals_wide_layout(tmp_path):
    wide_frame = make_trace_frame(60).assign(stream=np.repeat(["p", "q"], 30))
    model_frames = []
    for name in ("small", "medium", "large"):
        fields = {field: wide_frame[f"{name}_{field}"] for field in ("prediction", "confidence", "time")}
        model_frames.append(wide_frame[["stream", "label"]].assign(input=np.arange(60) % 30, classifier=name, **fields))
    shuffled_frame = pd.concat(model_frames).sample(frac=1, random_state=0)
    # Sorting keeps the order in which sequences and models first appear, and leaves the inputs shuffled.
    long_frame = shuffled_frame.sort_values(["stream", "classifier"], ascending=[True, False])

    wide_trace = round_trip_trace(wide_frame, tmp_path)
    long_trace = read_trace(write_trace_csv(long_frame, tmp_path))
    assert long_trace.model_names == wide_trace.model_names
    for attribute in ("y_true", "sequence_ids", "predictions", "confidences", "times"):
        assert np.array_equal(getattr(long_trace, attribute), getattr(wide_trace, attribute))


@pytest.mark.parametrize("output", [",0.7", "NaN,0.7", "NA,NA", "None,", "None,nan", "None,timeout", ","])
def test_missing_prediction_or_confidence_is_failure(read_trace_text, output):
    trace = read_trace_text(WIDE_CSV.replace("None,0.7", output))
    failure_mask = trace.predictions == FAILED
    assert failure_mask.tolist() == [[False, False], [False, True]]
    assert np.array_equal(np.isnan(trace.confidences), failure_mask)


def test_absent_row_is_failure_with_mean_time(read_trace_text):
    trace = read_trace_text(LONG_CSV.replace("1,x,a,x,0.9,1\n", "") + "3,,a,x,0.5,4\n3,y,b,y,0.5,\n")
    assert trace.model_names == ("b", "a")
    assert trace.predictions.tolist() == [[0, 1, 1], [FAILED, 0, 0]]
    assert trace.times.tolist() == [[2, 2, 2], [2.5, 1, 4]]
    assert trace.y_true.tolist() == [0, 1, 1]


def test_input_absent_for_first_model_keeps_time_order(read_trace_text):
    lines = ["model,id,y_pred,latency"]
    lines += [f"a,{input_id},{input_id},1" for input_id in "prs"]
    lines += [f"b,{input_id},{input_id},1" for input_id in "pqrs"]
    trace = read_trace_text("\n".join(lines))
    assert trace.predictions.tolist() == [[0, FAILED, 2, 3], [0, 1, 2, 3]]


def test_header_is_detected_below_title(read_trace_text):
    trace = read_trace_text(
        "Model,ResNet,Site,Leeds,Run,first,final\n" + WIDE_CSV, "Costs,today\nname,cost\na,1\nb,2\n"
    )
    assert trace.model_names == ("a", "b")
    assert len(trace) == 2
    assert trace.mean_costs.tolist() == [1, 2]


def test_input_ids_beyond_float_precision_are_distinct():
    frame = make_trace_frame(3).assign(input=2**60 + np.arange(3))
    assert len(read_trace(frame)) == 3


def test_integer_predictions_match_boolean_labels():
    frame = make_trace_frame(50, class_count=2, stay_probability=0.5)
    trace = read_trace(frame.assign(label=frame.label == 1))
    assert trace.class_labels == ("False", "True")
    assert np.array_equal(trace.predictions, read_trace(frame).predictions)


@pytest.mark.parametrize("missing_token", ["", "?", "NA", "nan"])
def test_missing_true_label_is_unlabeled(read_trace_text, missing_token):
    trace = read_trace_text(WIDE_CSV + f"{missing_token},1,0.5,1,1,0.5,1\n")
    assert trace.class_labels == ("1", "None")
    assert trace.y_true.tolist() == [0, 1, UNLABELED]


def test_unlabeled_trace_ignores_unrelated_columns():
    frame = make_trace_frame(300, class_count=2).assign(
        weekend=np.arange(300) % 2, risk_score=0.5, last_pred="x", start_time=3
    )
    for unlabeled_frame in (frame.drop(columns="label"), frame.assign(label=None)):
        trace = read_trace(unlabeled_frame)
        assert trace.model_names == ("small", "medium", "large")
        assert trace.class_labels == ("0", "1")
        assert (trace.y_true == UNLABELED).all()


@pytest.mark.parametrize("column_name", ["lable", "Target", "human label", "y", "species"])
def test_misnamed_label_column_is_rejected(column_name):
    frame = make_trace_frame(200, stay_probability=0.5).rename(columns={"label": column_name})
    with pytest.raises(InputError, match=f"no column 'label', but '{column_name}' looks like one"):
        read_trace(frame)


@pytest.mark.parametrize(
    ("first_cell", "second_cell", "expected_scores"),
    [("-0.1", "-inf", [-0.1, -np.inf]), ("97%", "8.5 %", [97, 8.5]), ("2.3", "Infinity", [2.3, np.inf])],
)
def test_confidence_may_be_any_real_score(read_trace_text, first_cell, second_cell, expected_scores):
    trace = read_trace_text(WIDE_CSV.replace("0.9", first_cell).replace("0.6", second_cell))
    assert trace.confidences[0].tolist() == expected_scores


def test_confidence_defaults_to_one(read_trace_text):
    trace = read_trace_text(WIDE_CSV.replace("b_confidence", "note"))
    assert trace.confidences.tolist() == [[0.9, 0.6], [1, 1]]


@pytest.mark.parametrize(
    "aliases",
    [
        {"label": "true_label", "prediction": "pred", "confidence": "score", "time": "inference_time"},
        {"label": "Ground Truth", "prediction": "predicted_label", "confidence": "log_prob", "time": "latency_ms"},
        {"label": "y_true", "prediction": "label", "confidence": "entropy", "time": "Latency (ms)"},
        {"label": "label", "prediction": "prediction", "confidence": "prob", "time": "cost"},
    ],
)
@pytest.mark.parametrize("layout", ["wide", "long"])
def test_column_aliases_give_same_trace(read_trace_text, layout, aliases):
    text = WIDE_CSV if layout == "wide" else LONG_CSV.replace("classifier", "model")
    expected = read_trace_text(text)
    # In the long layout, a column named "label" is the true label, so it cannot be the prediction.
    if layout == "wide" or aliases["prediction"] != "label":
        for canonical_name, alias in aliases.items():
            text = text.replace(canonical_name, alias)

    actual = read_trace_text(text)
    assert actual.model_names == expected.model_names
    assert actual.class_labels == expected.class_labels
    for attribute in ("y_true", "predictions", "confidences", "times"):
        assert np.array_equal(getattr(actual, attribute), getattr(expected, attribute))


def test_model_name_may_end_in_alias_and_canonical_field_takes_precedence():
    model_suite = {"a": (1, 1), "a_inference": (2, 2), "low_cost": (1, 3)}
    frame = make_trace_frame(20, model_suite=model_suite).assign(a_entropy=7, a_cost=9)
    trace = read_trace(frame)
    assert trace.model_names == ("a", "a_inference", "low_cost")
    assert trace.mean_costs.tolist() == [1, 2, 3]
    assert np.array_equal(trace.confidences[0], frame.a_confidence)


def test_cost_file_defines_prerequisites():
    costs = pd.DataFrame({"name": ["large", "small", "medium"], "cost": 1, "needs": ["Medium", None, "small"]})
    assert read_trace(make_trace_frame(20), costs).prerequisites == (-1, 0, 1)
    assert read_trace(make_trace_frame(20)).prerequisites == (-1, -1, -1)


def test_correctness_only_trace_has_no_class_labels(read_trace_text):
    trace = read_trace_text("a_correct,b_correct\nTrue,1\nfalse,1.0\n", "name,cost\na,1\nb,2\n")
    assert trace.class_labels is None
    assert trace.has_oracle_confidence
    assert trace.error_mask.tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize(
    ("trace_text", "cost_text", "message"),
    [
        (WIDE_CSV, "name,cost\na,1\nbb,2\n", "no cost for the model 'b', and lists 'bb'"),
        (WIDE_CSV, "name,cost,needs\na,1,\nb,2,c\n", "line 3, column 'needs': 'b' needs 'c', which is not"),
        (WIDE_CSV, "name,cost,needs\na,1,b\nb,2,a\n", "'b' needs 'a' needs 'b'"),
        (WIDE_CSV, "name,cost,needs\na,1,a\nb,2,\n", "'a' needs 'a'"),
        (WIDE_CSV.replace("b_time", "note"), "name,cost\na,1\n", "costs.csv has no cost for the model 'b'"),
        (WIDE_CSV, "name,cost\na,1\na,2\n", "line 3.*'a' is listed twice"),
    ],
)
def test_invalid_cost_file_is_rejected_with_location(read_trace_text, trace_text, cost_text, message):
    with pytest.raises(InputError, match=message):
        read_trace_text(trace_text, cost_text)


@pytest.mark.parametrize(
    ("trace_text", "message"),
    [
        (WIDE_CSV.replace("a_time", "a_time_s").replace("b_time", "b_time_ms"), "different units"),
        (WIDE_CSV.replace("a_confidence,a_time", "a_score,a_prob"), "both 'a_score' and 'a_prob'"),
        (WIDE_CSV.replace("b_time", "true_label"), "both 'label' and 'true_label'"),
        (WIDE_CSV.replace("0.9", "90%"), "line 3, column 'a_confidence': '0.6' has no % sign"),
        (WIDE_CSV.replace("0.9", "high").replace("0.6", "low"), "'high' is not a number"),
        (WIDE_CSV.replace("label", "x").replace("1.0", "cat"), "'a' predicts labels such as 'cat'.*no other"),
        (LONG_CSV.replace("1,x,b", "3,x,b").replace("2,y,b", "4,y,b"), "'a' and 'b' have no input in common"),
        (LONG_CSV.replace("2,y,a", "2,y,a."), "line 4: 'a' and 'a.' have no input in common"),
        (WIDE_CSV.replace("0.6", "(0.6)"), r"line 3, column 'a_confidence': '\(0.6\)' is not a number"),
        ("label,a_pred,a_time,b_pred\nx,x,1,x\n", "'b' has no cost"),
        (LONG_CSV.replace("2,y,b", ",y,b"), "line 5, column 'input': the input has no ID"),
        (WIDE_CSV.replace(",4,", ",-4,"), "line 3, column 'a_time'"),
        (WIDE_CSV.replace("b_time", "note"), "'b' has no cost.*--cost-file"),
        (WIDE_CSV.replace("b_confidence", "b_confidnce"), "no column 'b_confidence'"),
        (WIDE_CSV.replace("label", "lable"), "no column 'label'"),
        (WIDE_CSV.replace("b_time", "input"), "line 3, column 'input': input '5' is repeated"),
        ("x,y,label\n1,2,a\n", "not a trace.*idkrun trace"),
        (LONG_CSV + "2,y,b,y,0.7,2\n", "line 6.*input '2' is repeated for this classifier"),
        (LONG_CSV.replace("2,y,b", "2,x,b"), "line 5, column 'label': 'x' differs from 'y'"),
        ("a_correct,a_time\n1,1\n2,1\n", "line 3, column 'a_correct': '2' is not a boolean"),
    ],
)
def test_invalid_trace_is_rejected_with_location(read_trace_text, trace_text, message):
    with pytest.raises(InputError, match=message):
        read_trace_text(trace_text)


REPLACEMENT_CELLS = ["", "?", "-1", "inf", "x", "a", "7", "stream", "input", "classifier", "a_correct", "correct"]


@settings(max_examples=150)
@given(
    trace_text=st.sampled_from([WIDE_CSV, LONG_CSV]),
    row_index=st.integers(0, 4),
    column_index=st.integers(0, 5),
    replacement=st.sampled_from(REPLACEMENT_CELLS),
)
def test_corrupt_cell_gives_trace_or_input_error(tmp_path_factory, trace_text, row_index, column_index, replacement):
    rows = [line.split(",") for line in trace_text.splitlines()]
    rows[row_index % len(rows)][column_index] = replacement
    path = tmp_path_factory.getbasetemp() / "corrupt.csv"
    path.write_text("\n".join(map(",".join, rows)))
    try:
        trace = read_trace(path)
    except InputError as error:
        assert "corrupt.csv" in str(error)
    else:
        expected_shape = (len(trace.model_names), len(trace))
        assert trace.confidences.shape == expected_shape
        assert trace.times.shape == expected_shape


def test_split_trace_groups_interleaved_sequences(tmp_path):
    frame = make_trace_frame(40, model_suite={"m": (1, 1)}).assign(
        label=list("bbabbazz" * 5), m_prediction="b", stream=list("pq" * 20)
    )
    fit_trace, held_out_trace = split_trace(round_trip_trace(frame, tmp_path), FitOptions(fit_share=0.75))
    leading_codes = fit_trace.y_true[[0, 1, 2, 15, 16, 17]]  # The first three inputs of each sequence.
    assert [fit_trace.class_labels[code] for code in leading_codes] == list("babbba")
    assert np.flatnonzero(fit_trace.sequence_start_mask).tolist() == [0, 15]
    assert len(held_out_trace) == 10


@pytest.mark.parametrize("header", ["need", "Depends on", "requires"])
def test_misnamed_prerequisite_column_is_rejected(read_trace_text, header):
    with pytest.raises(InputError, match=f"no column 'needs', but '{header}' looks like one"):
        read_trace_text(WIDE_CSV, f"name,cost,{header}\na,1,\nb,2,a\n")


def test_unknown_cost_file_column_is_logged(read_trace_text, caplog):
    caplog.set_level("INFO", "idkrun")
    read_trace_text(WIDE_CSV, "name,cost,notes\na,1,\nb,2,slow\n")
    assert "ignoring the unknown column(s) 'notes'" in caplog.text


def test_read_trace_accepts_other_label_names_unless_every_model_has_them(caplog):
    frame = pd.DataFrame({"label": [0, 1], "a_prediction": "cat", "a_time": 1, "b_prediction": [0, 1], "b_time": 2})
    assert read_trace(frame).class_labels == ("0", "1", "cat")
    assert "'a' predicts labels such as 'cat'" in caplog.text
    with pytest.raises(InputError, match=r"'a' predicts labels such as 'cat'.*Use the same label names"):
        read_trace(frame.assign(b_prediction="dog"))
