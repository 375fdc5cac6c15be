"""Tests of labels that are classes only as written: "?", and those that differ only in letter case."""

import numpy as np
import pandas as pd
import pytest

from idkrun import StreamCascade, fit_policy
from idkrun.streams.checking import check_policy
from idkrun.streams.runtime.fitted_executor import LabelCodeCache
from idkrun.streams.trace.reading import read_trace


def make_frame(labels, row_count=600):
    """Return a trace in which `large` is always correct, and `small` predicts the second of `labels` for the first."""
    y_true = pd.Series(np.random.default_rng(0).choice(labels, row_count))
    small = {"small_prediction": y_true.replace(labels[0], labels[1]), "small_confidence": 0.9, "small_time": 1}
    large = {"large_prediction": y_true, "large_confidence": 0.99, "large_time": 10}
    return pd.DataFrame({"label": y_true} | small | large)


@pytest.mark.parametrize("row_count", [6, 600])
def test_case_difference_that_model_reproduces_is_kept(row_count, caplog):
    trace = read_trace(make_frame(["Turkey", "turkey", "goose"], row_count))
    assert trace.class_labels == ("Turkey", "goose", "turkey")
    assert not caplog.messages


def test_case_difference_that_two_models_share_is_kept_without_labels():
    frame = make_frame(["Turkey", "turkey", "goose"])
    frame = frame.assign(small_prediction=frame.label).drop(columns="label")
    assert read_trace(frame).literal_labels == ("Turkey", "turkey")


def test_random_case_is_merged_and_reported(caplog):
    frame = make_frame(["yes", "yes", "no"])
    rng = np.random.default_rng(1)
    for column in ("label", "large_prediction"):
        frame[column] = frame[column].mask(rng.random(len(frame)) < 0.3, frame[column].str.upper())
    trace = read_trace(frame)
    assert trace.class_labels == ("no", "yes")
    assert not trace.error_mask.any()
    assert "'NO' with 'no'" in caplog.text
    assert "'YES' with 'yes'" in caplog.text


def test_random_case_of_many_rare_labels_is_merged():
    frame = make_frame([f"answer {index}" for index in range(200)])
    rng = np.random.default_rng(1)
    for column in ("label", "large_prediction"):
        frame[column] = frame[column].mask(rng.random(len(frame)) < 0.3, frame[column].str.title())
    assert read_trace(frame).literal_labels == ()


def test_question_mark_that_no_model_reproduces_is_missing():
    frame = make_frame(["a", "a", "b"])
    frame.loc[:99, "label"] = "?"
    frame.loc[::10, "large_prediction"] = "?"
    trace = read_trace(frame)
    assert trace.class_labels == ("a", "b")
    assert trace.labeled_mask.sum() == 500


@pytest.mark.parametrize("labels", [["Turkey", "turkey", "goose"], ["?", "!", "."]])
def test_saved_policy_serves_and_checks_literal_labels(tmp_path, labels):
    frame = make_frame(labels)
    fit_policy(frame, independent=True, jobs=1).save(tmp_path / "policy.json")
    models = {
        "small": lambda index: (frame.small_prediction[index], 0.9),
        "large": lambda index: (frame.large_prediction[index], 0.99),
    }
    cascade = StreamCascade.load(tmp_path / "policy.json", models)
    assert [cascade.classify(index).label for index in frame.index] == frame.label.tolist()
    assert not cascade.usage().alarms

    # No model reproduces the difference any longer, which must count as errors.
    frame.assign(large_prediction=frame.small_prediction).to_csv(tmp_path / "degraded.csv", index=False)
    result = check_policy(tmp_path / "policy.json", tmp_path / "degraded.csv")
    assert result.current_statistics.error.rate == pytest.approx((frame.label == labels[0]).mean())


def test_live_question_mark_is_failure_unless_trace_had_it():
    policy = fit_policy(make_frame(["a", "b", "c"]), independent=True, jobs=1)
    cascade = StreamCascade(policy, dict.fromkeys(["small", "large"], lambda _: ("?", 0.99)))
    answer = cascade.classify(0)
    assert answer.label is None
    assert answer.failures


def test_label_codes_separate_literal_labels_that_rule_does_not_name():
    codes = LabelCodeCache(["goose"], literal_labels=("Turkey", "turkey"))
    assert codes["Turkey"] != codes["turkey"]
    assert codes["Duck"] == codes["duck"]
