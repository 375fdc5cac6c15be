"""`StreamCascade.load`, `classify` and `explore`, on the sample policies."""

import gc
import json
import math
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from idkrun import InputError, StreamCascade
from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.planning import plan_policy
from idkrun.streams.policy import build_boundary_policy
from tests.streams.synthetic_traces import classify_trace, make_replay_models, make_trace_frame

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples" / "policies"
FITTED_POLICY_PATH = SAMPLE_DIRECTORY / "chain-1.json"
BOUNDARY_POLICY_PATH = SAMPLE_DIRECTORY / "boundary-1.json"
MODEL_NAMES = ("small", "medium", "large")  # Of the fitted policy.
TRACE_FRAME = make_trace_frame(300, class_count=2, seed=5)

# The classifiers of the streams paper's Figure 2. An input is its own boundary. The label 0 is falsy, and must not be
# confused with "I don't know".
IDK_CLASSIFIERS = {f"K{rank}": lambda boundary, rank=rank: 0 if rank >= boundary else None for rank in (1, 2, 3, 4)}


def make_constant_models(*outputs):
    """Return models for `MODEL_NAMES` that return their entry of `outputs`, or raise it if it is an exception."""

    def make_model(output):
        def run_model(_):
            if isinstance(output, Exception):
                raise output
            return output

        return run_model

    return dict(zip(MODEL_NAMES, map(make_model, outputs), strict=True))


@pytest.mark.parametrize("convert_label", [float, str, bool, np.int64, np.float32, np.bool_, "{}.0".format])
def test_classify_returns_label_as_model_returned_it(convert_label):
    integer_answers = classify_trace(FITTED_POLICY_PATH, TRACE_FRAME, range(300))
    answers = classify_trace(FITTED_POLICY_PATH, TRACE_FRAME, range(300), convert_label)
    expected_labels = [convert_label(answer.label) for answer in integer_answers]
    assert [repr(answer.label) for answer in answers] == [repr(label) for label in expected_labels]
    assert [answer[1:] for answer in answers] == [answer[1:] for answer in integer_answers]


def test_belief_state_saves_model_calls_until_reset():
    cascade = StreamCascade.load(FITTED_POLICY_PATH, make_constant_models((1, 0.99), (1, 0.999), (1, 0.99)))
    first_answer = cascade.classify(None)
    assert first_answer.models == ("small", "medium")
    assert cascade.classify(None).models == ("small",)
    cascade.reset()
    assert cascade.classify(None) == first_answer

    usage = cascade.usage(restart=True)
    assert usage.inputs == 3
    assert usage.mean_cost == 5
    assert usage.shares == {"small": 1, "medium": 2 / 3, "large": 0}
    assert cascade.usage().inputs == 0
    assert cascade.explore() == ()


@pytest.mark.parametrize(
    "invalid_output", [OSError("down"), (1, math.nan), (math.nan, 0.9), ("", 0.9), (None, 0.9), None, 1, ([1, 0], 0.9)]
)
def test_model_failure_falls_through_and_keeps_state_valid(invalid_output):
    replay_models = make_replay_models(TRACE_FRAME)
    failing_models = make_constant_models(invalid_output, (0, 0.999), invalid_output)

    def make_model(name):
        return lambda row: failing_models[name](row) if row < 0 else replay_models[name](row)

    cascade = StreamCascade.load(FITTED_POLICY_PATH, {name: make_model(name) for name in MODEL_NAMES})
    cascade.classify(0)
    answer = cascade.classify(-1)
    assert answer.label == 0
    assert answer.models[:2] == ("small", "medium")
    assert answer.failures[0][0] == "small"
    assert cascade.usage().failures["small"] == 1

    later_answers = [cascade.classify(row) for row in range(300)]
    assert all(0 < answer.confidence < 1 for answer in later_answers)
    assert not any(answer.failures for answer in later_answers)
    assert np.mean(TRACE_FRAME.label != [answer.label for answer in later_answers]) < 0.05


def test_classify_returns_no_label_when_all_models_fail():
    cascade = StreamCascade.load(FITTED_POLICY_PATH, dict.fromkeys(MODEL_NAMES, lambda output: output))
    first_answer = cascade.classify((1, 0.99))
    answer = cascade.classify("invalid")
    assert answer.label is None
    assert len(answer.failures) == 3
    assert answer.cost == 47
    assert cascade.classify((1, 0.99)) == first_answer


def test_classify_uses_first_output_when_later_models_fail():
    cascade = StreamCascade.load(FITTED_POLICY_PATH, make_constant_models((1, 0.55), OSError(), OSError()))
    answer = cascade.classify(None)
    assert answer.label == 1
    assert len(answer.failures) == 2


def test_memory_is_constant_with_unbounded_distinct_labels():
    models = make_constant_models(None, (1, 0.9), (1, 0.9)) | {"small": lambda label: (label, 0.9)}
    cascade = StreamCascade.load(FITTED_POLICY_PATH, models)
    tracemalloc.start()
    allocated_bytes = []
    for start in (0, 4000):
        for index in range(start, start + 4000):
            cascade.classify(index if index % 2 else 0)
        gc.collect()
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 10_000


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"small": abs, "medium": abs, "lrage": abs}, "needs the model 'large'.*lrage"),
        ({"small": abs, "medium": abs, "large": 3}, r"models\['large'\] is not callable"),
        ([abs], "Pass a dict"),
    ],
)
def test_load_rejects_invalid_models(models, message):
    with pytest.raises(InputError, match=message):
        StreamCascade.load(FITTED_POLICY_PATH, models)


@pytest.mark.parametrize(
    ("sample_path", "modify_policy", "message"),
    [
        (FITTED_POLICY_PATH, lambda policy: policy.update(format_version=4), "Upgrade"),
        (FITTED_POLICY_PATH, lambda policy: policy["models"].pop(), "3 curves"),
        (FITTED_POLICY_PATH, lambda policy: policy["rule"]["carry"][0].pop(), "ValueError"),
        (FITTED_POLICY_PATH, lambda policy: policy["rule"].update(patience="NaN"), "rule.patience is 'NaN'"),
        (BOUNDARY_POLICY_PATH, lambda policy: policy["rule"]["first"]["cascade"].append("K9"), "uses 'K9'"),
    ],
)
def test_load_rejects_corrupt_or_newer_policy(tmp_path, sample_path, modify_policy, message):
    policy = json.loads(sample_path.read_text())
    modify_policy(policy)
    (tmp_path / "policy.json").write_text(json.dumps(policy))
    with pytest.raises(InputError, match=message):
        StreamCascade.load(tmp_path / "policy.json", {})


def test_runtime_does_not_import_slow_libraries():
    code = (
        "import sys; from idkrun import StreamCascade;"
        "StreamCascade.load(sys.argv[1], dict.fromkeys(['small', 'medium', 'large'], lambda x: (1, 1))).classify(0);"
        "print([name for name in ('matplotlib', 'sklearn', 'pandas') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, FITTED_POLICY_PATH], text=True).strip() == "[]"


def test_boundary_policy_predicts_before_exploring():
    cascade = StreamCascade.load(BOUNDARY_POLICY_PATH, IDK_CLASSIFIERS)
    assert cascade.classify(3).models == ("K1", "K2", "K3")
    # Example 2 of the streams paper.
    answer = cascade.classify(2)
    assert answer.label == 0
    assert answer.models == ("K1", "K3")
    assert answer.cost == 101
    assert cascade.explore() == ("K2",)
    assert cascade.explore() == ()
    assert "K2" in cascade.classify(2).models


def test_boundary_policy_cost_matches_plan(tmp_path):
    input_count = 60_000
    repeat_probability = 0.75
    costs = np.array([1, 11, 100, 200.0])
    success_probabilities = np.array([0.1, 0.2, 0.9, 1])
    transitions = build_lambda_transitions(success_probabilities, repeat_probability)
    plan = plan_policy(costs, success_probabilities, transitions)
    build_boundary_policy(list(IDK_CLASSIFIERS), costs.tolist(), plan).save(tmp_path / "policy.json")
    cascade = StreamCascade.load(tmp_path / "policy.json", IDK_CLASSIFIERS)

    rng = np.random.default_rng(0)
    repeat_mask = rng.random(input_count) < repeat_probability
    sampled_boundaries = np.searchsorted(success_probabilities, rng.random(input_count)) + 1
    boundary = 3
    for is_repeat, sampled_boundary in zip(repeat_mask, sampled_boundaries, strict=True):
        if not is_repeat:
            boundary = sampled_boundary
        cascade.classify(boundary)
        cascade.explore()
    assert cascade.usage().mean_cost == pytest.approx(plan.expected_time, rel=0.015)
    assert cascade.usage().busy_cost == pytest.approx(plan.execution_time, rel=0.015)


def test_boundary_policy_treats_failure_as_idk():
    failing_classifiers = {"K1": lambda _: 1 / 0, "K2": lambda _: math.nan}
    cascade = StreamCascade.load(BOUNDARY_POLICY_PATH, IDK_CLASSIFIERS | failing_classifiers)
    answer = cascade.classify(1)
    assert answer.label == 0
    assert [name for name, _ in answer.failures] == ["K1", "K2"]
    assert cascade.classify(5).label is None
    assert cascade.classify(1).models == answer.models
