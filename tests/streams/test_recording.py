"""Tests of `record_trace`."""

import numpy as np
import pandas as pd
import pytest

from idkrun import InputError, ModelOutput, record_trace
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace import model_calls
from idkrun.streams.trace.reading import read_trace
from idkrun.streams.trace.trace import UNLABELED
from tests.streams.synthetic_traces import make_replay_models, make_trace_frame, round_trip_trace


def test_recorded_trace_round_trips_model_outputs(tmp_path):
    frame = make_trace_frame(50, class_count=2, stay_probability=0.5)
    frame["small_confidence"] = np.random.default_rng(0).random(50)
    path = tmp_path / "recorded.csv"
    streams = ["=a"] * 20 + ["b"] * 30
    models = make_replay_models(frame, np.bool_)
    record_trace(models, iter(range(50)), frame.label.astype(float), path, streams=streams)

    actual = read_trace(path)
    expected = round_trip_trace(frame.assign(stream=streams), tmp_path)
    assert actual.model_names == expected.model_names
    assert actual.class_labels == expected.class_labels
    for attribute in ("y_true", "sequence_ids", "predictions", "confidences"):
        assert np.array_equal(getattr(actual, attribute), getattr(expected, attribute))
    assert actual.mean_costs.min() > 0
    with pytest.raises(InputError, match="exists"):
        record_trace(make_replay_models(frame), range(50), frame.label, path)


def test_record_trace_iterates_over_data_frame_rows():
    inputs = pd.DataFrame({"x": [1, 2], "p": [0.5, 1]})
    frame = record_trace({"m": lambda row: (row.x, row.p)}, inputs, [1, 1])
    assert frame.m_prediction.tolist() == ["1", "2"]


def test_labels_are_optional_and_missing_output_is_failure(tmp_path):
    outputs = [("a", -0.1), ("a", np.nan), None, ("", 1.0), ("b", -np.inf)]
    models = {"m": lambda index: outputs[index]}
    assert "label" not in record_trace(models, range(5))

    path = tmp_path / "trace.csv"
    frame = record_trace(models, range(5), ["a", None, np.nan, pd.NA, "b"], path)
    for trace in (read_trace(frame), read_trace(path)):
        assert trace.y_true.tolist() == [0, UNLABELED, UNLABELED, UNLABELED, 1]
        assert trace.predictions.tolist() == [[0, FAILED, FAILED, FAILED, 1]]
        assert trace.confidences[0, [0, 4]].tolist() == [-0.1, -np.inf]


def test_batch_time_is_divided_equally_among_inputs(monkeypatch, capsys):
    clock_nanoseconds = 0
    monkeypatch.setattr(model_calls.time, "perf_counter_ns", lambda: clock_nanoseconds)
    output_buffer = np.empty(4, int)

    def predict_batch(batch):
        """Take 12 µs, reuse the output buffer and clear `batch`, as a real model may."""
        nonlocal clock_nanoseconds
        clock_nanoseconds += 12_000
        input_count = len(batch)
        output_buffer[:input_count] = batch
        batch.clear()
        return output_buffer[:input_count], output_buffer[:input_count] / 10

    frame = record_trace({"a": predict_batch, "b": predict_batch}, iter(range(7)), batch_size=4)
    assert frame.b_prediction.tolist() == list("0123456")
    assert frame.b_confidence.tolist() == [index / 10 for index in range(7)]
    assert frame.b_time.tolist() == [3, 3, 3, 3, 4, 4, 4]
    assert capsys.readouterr() == ("", "")


def test_batch_output_of_wrong_length_is_rejected():
    with pytest.raises(InputError, match=r"'m', on inputs 0 to 3: .*1 labels for 4 inputs"):
        record_trace({"m": lambda batch: ([1], [1])}, range(7), batch_size=4)


def test_zero_batch_size_is_rejected():
    with pytest.raises(InputError, match="batch_size is 0"):
        record_trace({"m": lambda batch: (batch, batch)}, range(7), batch_size=0)


def test_known_lengths_are_checked_before_calling_models():
    with pytest.raises(InputError, match="2 labels and 3 inputs"):
        record_trace({"m": lambda x: pytest.fail("The model was called.")}, range(3), [1, 1])


async def predict_scalar_async(x):
    return 1


@pytest.mark.parametrize(
    ("models", "labels", "message"),
    [
        ({"m": lambda x: (1, [1] * (x or 1))}, [1, 1, 1], r"'m', on input 2: .*confidence.*\[1, 1\]"),
        ({"m": lambda x: (0.9, "cat")}, [1, 1, 1], "'m' returned no label, or a non-numeric confidence, on every"),
        ({"remote": predict_scalar_async}, [1, 1, 1], r"'remote', on input \d: .*\(label, confidence\)"),
        ({"m": lambda x: {}[x]}, [1, 1, 1], r"'m' failed on every input. Its first exception was KeyError\(0\)"),
        ({"m": lambda x: (1, 1)}, "trace.csv", "pass it as path="),
        ({"m": lambda x: 1}, [1, 1, 1], r"'m', on input 0: .*\(label, confidence\)"),
        ({"m": lambda x: (1, 1)}, [1, 1], "2 labels and more inputs"),
        ({"m": lambda x: (1, 1)}, [1] * 4, "4 labels and 3 inputs"),
        ({"m": lambda x: (1, 1)}, [1, [1, 2], 1], r"Input 1 has the label \[1, 2\]"),
        ({"a b": abs, "A_B": abs}, [1, 1, 1], "differ only in case"),
        ({}, [1, 1, 1], "dict of functions"),
    ],
)
def test_record_trace_rejects_invalid_arguments_and_outputs(models, labels, message):
    with pytest.raises(InputError, match=message):
        record_trace(models, iter(range(3)), labels)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_record_trace_records_probabilities_bare_labels_and_costs(batch_size, tmp_path):
    outputs_by_name = {
        "scored": [ModelOutput({"a": 0.25, "b": 0.75}, cost=2), None, ModelOutput({"a": 1.0}, cost=4)],
        "bare": [ModelOutput("a", cost=1), ModelOutput("b", cost=1), ModelOutput("b", cost=1)],
    }

    def make_model(outputs):
        return (lambda batch: [outputs[index] for index in batch]) if batch_size else outputs.__getitem__

    models = {name: make_model(outputs) for name, outputs in outputs_by_name.items()}
    frame = record_trace(models, range(3), ["b", "b", "a"], tmp_path / "trace.csv", batch_size=batch_size)
    assert list(frame) == ["label", "scored_prob_a", "scored_prob_b", "scored_cost", "bare_prediction", "bare_cost"]
    trace = read_trace(tmp_path / "trace.csv")
    assert trace.predictions.tolist() == [[1, -2, 0], [0, 1, 1]]
    assert trace.probabilities[0].tolist() == [[0.25, 0.75], [0, 0], [1, 0]]
    assert trace.times.tolist() == [[2, 3, 4], [1, 1, 1]]
