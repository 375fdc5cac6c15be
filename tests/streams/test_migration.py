"""A policy of format version 1 loads with the same models, and keeps about the same error rate and cost."""

import json
from pathlib import Path

import numpy as np
import pytest

from idkrun import StreamCascade
from idkrun.streams.policy import Policy
from tests.streams.synthetic_traces import compute_error_mask, make_trace_frame, serve_trace

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples" / "policies"
TWO_MODEL_SUITE = {"small": (2.4, 1.0), "large": (4.4, 40.0)}


# `released_error` and `released_cost` were measured with the runtime of release 0.1.0 on the sample's trace.
@pytest.mark.parametrize(
    ("sample_name", "trace_options", "released_error", "released_cost", "max_cost_ratio"),
    [
        ("chain-1", {"class_count": 2}, 0.0060, 4.25, 1.4),
        ("chain-1-static", {"class_count": 4, "stay_probability": 0}, 0.0485, 11.71, 1.4),
        # With more than 20 labels, the rule becomes a voting cascade instead of an HMM.
        ("chain-1-many", {"class_count": 22, "model_suite": TWO_MODEL_SUITE}, 0.0355, 5.73, 2),
    ],
)
def test_migrated_policy_keeps_error_and_cost_and_round_trips(
    sample_name, trace_options, released_error, released_cost, max_cost_ratio, tmp_path
):
    path = SAMPLE_DIRECTORY / f"{sample_name}.json"
    frame = make_trace_frame(4000, **trace_options)
    answers, usage = serve_trace(path, frame)
    assert list(usage.shares) == [model["name"] for model in json.loads(path.read_text())["models"]]
    assert compute_error_mask(answers, frame).mean() < released_error + 0.01
    assert usage.mean_cost < max_cost_ratio * released_cost
    assert usage.alarms == ()

    policy = Policy.load(path)
    policy.save(tmp_path / "migrated.json")
    assert Policy.load(tmp_path / "migrated.json") == policy


def test_migrated_policy_matches_released_predictions():
    """Each input holds the outputs of the three models, by name."""
    decisions = json.loads((SAMPLE_DIRECTORY / "chain-1-decisions.json").read_text())
    models = {name: lambda outputs, name=name: outputs[name] for name in ("small", "medium", "large")}
    cascade = StreamCascade.load(SAMPLE_DIRECTORY / "chain-1.json", models)
    match_mask = [cascade.classify(decision["input"]).label == decision["label"] for decision in decisions]
    assert np.mean(match_mask) >= 0.95


@pytest.mark.parametrize(
    "frame",
    [
        make_trace_frame(8000, class_count=2, stay_probability=0),
        make_trace_frame(8000, class_count=2).assign(small_prediction=0, small_confidence=0.995),
    ],
    ids=["shuffled inputs", "stuck model"],
)
def test_migrated_policy_has_drift_monitor(frame):
    answers, usage = serve_trace(SAMPLE_DIRECTORY / "chain-1.json", frame)
    assert compute_error_mask(answers, frame).mean() < 0.06
    assert usage.alarms
