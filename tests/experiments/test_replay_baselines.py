"""The baselines of `idkrun replay`, each against a brute-force or analytical result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idkrun.experiments.replay.grid_baseline import build_baseline_grid, evaluate_baseline_grid
from idkrun.experiments.replay.paper_baselines import find_precision_thresholds, iter_paper_curve
from idkrun.streams.fitting.prepared_trace import prepare_trace
from idkrun.streams.trace.reading import read_trace
from tests.streams.synthetic_traces import make_trace_frame

CONFIDENCES_AND_ERRORS = st.lists(st.tuples(st.sampled_from([0, 0.2, 0.5, 0.9, 1.0]), st.booleans()), min_size=1)


def prepare_frame(frame):
    return prepare_trace(read_trace(frame), reference_name=None, deadline=np.inf, is_independent=False)


def simulate_baseline_naively(parameters, trace, sequence_length):
    """Return the predictions and costs of one record of the baseline grid, with an explicit vote for each class."""
    model_indices = parameters["models"][: parameters["length"]]
    predictions = []
    costs = np.zeros(len(trace))
    for row_index in range(len(trace)):
        position = row_index % sequence_length
        if position == 0:
            votes = np.zeros(len(trace.class_labels))
        if position % parameters["stride"] == 0:
            for model_index, threshold in zip(model_indices, parameters["thresholds"], strict=False):
                costs[row_index] += trace.mean_costs[model_index]
                if trace.confidences[model_index, row_index] > threshold:
                    break
            votes *= parameters["temporal_decay"]
            votes[trace.predictions[model_index, row_index]] += trace.confidences[model_index, row_index]
        predictions.append(votes.argmax())
    return np.array(predictions), costs


def test_grid_baseline_matches_naive_implementation():
    prepared_trace = prepare_frame(make_trace_frame(300, 4, 0.9).assign(stream=np.arange(300) // 70))
    trace = prepared_trace.trace
    for parameters in build_baseline_grid(prepared_trace)[::37]:
        expected_predictions, expected_costs = simulate_baseline_naively(parameters, trace, sequence_length=70)

        fold_statistics, predictions, costs = evaluate_baseline_grid(parameters[None], prepared_trace)

        assert predictions.tolist() == expected_predictions.tolist()
        assert costs.tolist() == expected_costs.tolist()
        error_count, total_cost = fold_statistics.sum(axis=(0, 1))
        assert error_count == (expected_predictions != trace.y_true).sum()
        assert total_cost == expected_costs.sum()


@given(CONFIDENCES_AND_ERRORS, st.floats(0, 1))
def test_precision_threshold_is_lowest_that_reaches_precision(outputs, precision):
    confidences = np.array([confidence for confidence, _ in outputs], float)
    error_mask = np.array([is_error for _, is_error in outputs])
    valid_thresholds = [
        threshold for threshold in confidences if np.mean(~error_mask[confidences >= threshold]) >= precision
    ]
    thresholds = find_precision_thresholds(confidences, error_mask, np.array([precision]))
    assert thresholds[0] == min(valid_thresholds, default=np.inf)


def test_paper_policies_have_analytical_cost_on_alternating_runs():
    """Runs of 10 easy and 10 hard inputs alternate. Model a costs 4 and classifies the easy ones, and b costs 10."""
    is_hard = np.arange(400) // 10 % 2
    frame = make_trace_frame(400, model_suite={"a": (1, 4), "b": (1, 10)})
    frame = frame.assign(b_prediction=frame.label, a_prediction=frame.label + is_hard, a_confidence=1 - is_hard / 2)
    training_trace = prepare_frame(frame[:200])
    held_out_trace = training_trace.prepare_held_out(read_trace(frame[200:]))

    _, error_mask, (response_times, total_times) = list(iter_paper_curve(training_trace, held_out_trace, "first"))[-1]
    assert response_times.mean() == 9
    assert total_times.mean() == 9
    assert not error_mask.any()

    _, _, (response_times, total_times) = list(iter_paper_curve(training_trace, held_out_trace, "opt"))[-1]
    # Each of the 10 hard runs starts by wasting 4 on a. Each of the 9 later easy runs starts with 10 instead of 4.
    assert response_times.mean() == pytest.approx(7 + (10 * 4 + 9 * 6) / 200)
    assert (total_times - response_times).mean() == pytest.approx((90 + 9) * 4 / 200)
