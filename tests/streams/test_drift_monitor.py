"""The alarms of a served policy: what raises them, what they protect, when they clear, and how they are logged."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from idkrun import ModelOutput, StreamCascade, fit_policy
from tests.streams.synthetic_traces import (
    compute_error_mask,
    fit_default_policy,
    make_replay_models,
    make_trace_frame,
    serve_trace,
)


def make_binary_frame(input_count, prevalence=0.5, bias=-3, noise=1.7, seed=0):
    """Return a trace in which `large` is always correct, and the logit of `small` is offset by `bias`."""
    rng = np.random.default_rng(seed)
    y_true = (rng.random(input_count) < prevalence).astype(int)
    logits = rng.normal(6 * y_true + bias, noise)
    small = {"small_prediction": (logits > 0).astype(int), "small_confidence": 1 / (1 + np.exp(-np.abs(logits)))}
    large = {"large_prediction": y_true, "large_confidence": 1.0}
    return pd.DataFrame({"label": y_true, **small, **large, "small_time": 1, "large_time": 100})


@cache
def fit_binary_policy():
    return fit_policy(make_binary_frame(4000), jobs=1)


def rescale_confidence(frame, exponent):
    return frame.assign(small_confidence=frame.small_confidence**exponent)


def test_stationary_inputs_raise_no_alarm():
    _, usage = serve_trace(fit_binary_policy(), make_binary_frame(60_000, seed=1))
    assert usage.alarms == ()
    assert usage.mean_cost == pytest.approx(usage.expected_cost, rel=0.15)


def test_bursts_of_one_label_raise_no_shift_alarm_under_stateless_policy():
    _, usage = serve_trace(fit_default_policy(independent=True), make_trace_frame(40_000, seed=1))
    assert not any("since the fit" in message for message in usage.alarms)


def test_inflated_confidences_keep_error_limit():
    frame = rescale_confidence(make_binary_frame(30_000, seed=1), 0.2)
    answers, usage = serve_trace(fit_binary_policy(), frame)
    assert compute_error_mask(answers, frame).mean() < 0.005
    assert "confidence_shift" in usage.active_alarms

    unmonitored_answers, _ = serve_trace(fit_binary_policy().model_copy(update={"output_rates": {}}), frame[:5000])
    assert compute_error_mask(unmonitored_answers, frame[:5000]).mean() > 0.01


def test_deflated_confidences_raise_alarms():
    _, usage = serve_trace(fit_binary_policy(), rescale_confidence(make_binary_frame(5000, seed=1), 50))
    assert usage.active_alarms == ("confidence_shift", "deferral_shift", "cost_increase")


def test_model_that_drops_rare_class_is_overridden_for_as_long_as_it_does():
    policy = fit_policy(make_binary_frame(12_000, 0.01, -4, 1), jobs=1)
    frame = make_binary_frame(30_000, 0.01, -4, 1, seed=1)
    frame["small_prediction"] = 0
    frame["small_confidence"] = np.random.default_rng(0).choice(frame.small_confidence[frame.label == 0], len(frame))
    answers, usage = serve_trace(policy, frame)
    assert compute_error_mask(answers, frame)[frame.label == 1].mean() < 0.2
    assert not compute_error_mask(answers, frame)[10_000:].any()
    assert "label_shift" in usage.active_alarms


def test_harmless_shift_keeps_alarm_but_restores_saving():
    policy = fit_policy(make_binary_frame(4000, noise=0.8), max_drop=0.02, jobs=1)
    answers, usage = serve_trace(policy, make_binary_frame(12_000, prevalence=0.9, noise=0.8, seed=1))
    assert "label_shift" in usage.active_alarms
    assert np.mean([answer.cost for answer in answers[6000:]]) < 2 * usage.expected_cost


def test_expensive_reference_is_audited_within_1000_inputs_at_expected_cost():
    frame = make_binary_frame(24_000, noise=0.6).assign(large_time=5000)
    answers, usage = serve_trace(fit_policy(frame[:4000], jobs=1), frame, range(4000, 24_000))
    audit_indices = np.flatnonzero(["large" in answer.models for answer in answers])
    assert np.diff(audit_indices, prepend=0).max() <= 1000
    assert usage.mean_cost == pytest.approx(usage.expected_cost, rel=0.1)


def test_disagreement_alarm_stays_on_under_moderate_fault(caplog):
    policy = fit_policy(make_binary_frame(4000, noise=0.6), jobs=1)
    frame = make_binary_frame(60_000, noise=0.6, seed=1)
    frame["small_prediction"] ^= np.random.default_rng(0).random(len(frame)) < 0.06
    serve_trace(policy, frame)
    assert [record.alarm_active for record in caplog.records if record.alarm_code == "disagreement"] == [True]


def test_alarm_changes_are_logged_once_with_their_codes(caplog):
    frames = [rescale_confidence(make_binary_frame(3000, seed=1), 0.2), make_binary_frame(4000, seed=2)]
    _, usage = serve_trace(fit_binary_policy(), pd.concat(frames, ignore_index=True))
    assert [record.alarm_active for record in caplog.records if record.alarm_code == "confidence_shift"] == [
        True,
        False,
    ]
    assert "confidence_shift" not in usage.active_alarms
    assert any("confidence distribution of 'small'" in message for message in usage.alarms)


def test_stated_costs_raise_cost_alarm_until_policy_is_replaced():
    models = make_replay_models(make_binary_frame(3000, seed=1))
    expensive_models = models | {"large": lambda row: ModelOutput(*models["large"](row), cost=1000)}
    cascade = StreamCascade.load(fit_binary_policy(), expensive_models)
    cascade.classify_batch(range(3000))
    assert cascade.usage().active_alarms == ("cost_increase",)
    cascade.replace_policy(fit_binary_policy(), models)
    assert cascade.usage().active_alarms == ()


def test_free_text_answers_raise_no_alarm():
    frame = make_binary_frame(9000).rename(columns={"label": "y"})
    for name in ("small", "large"):
        frame[f"{name}_correct"] = frame[f"{name}_prediction"] == frame.y
        frame[f"{name}_prediction"] = [f"{name} says {row}" for row in frame.index]
    policy = fit_policy(frame.drop(columns="y")[:3000], jobs=1)
    _, usage = serve_trace(policy, frame, range(3000, 9000))
    assert usage.alarms == ()
    assert usage.mean_cost < 1.2 * usage.expected_cost < 50


def test_batch_of_many_streams_costs_as_expected():
    stream_count = 400
    frame = make_trace_frame(stream_count * 60, seed=8)
    cascade = StreamCascade.load(fit_default_policy(), make_replay_models(frame))
    for rows in np.arange(len(frame)).reshape(stream_count, -1).T:
        cascade.classify_batch(rows, range(stream_count))
    assert cascade.usage().alarms == ()
    assert cascade.usage().mean_cost < 1.25 * cascade.usage().expected_cost
