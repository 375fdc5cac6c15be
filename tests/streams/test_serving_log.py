"""The serving log: its records, its random sample, its failures, and the refit from it."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from idkrun import InputError, StreamCascade, fit_policy
from idkrun.streams.checking import check_policy
from idkrun.streams.trace.reading import read_trace
from tests.streams.synthetic_traces import (
    MODEL_SUITE,
    classify_trace,
    compute_excess_error,
    fit_default_policy,
    make_replay_models,
    make_trace_frame,
)

TRACE_FRAME = make_trace_frame(8000, stay_probability=0, seed=11)
MODELS = make_replay_models(TRACE_FRAME)
SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples" / "policies"


def fit_stateless_policy():
    return fit_default_policy(independent=True, max_drop=0.03)


def load_seeded_cascade(policy, models, log_path, sample_rate):
    cascade = StreamCascade.load(policy, models, log_path=log_path, sample_rate=sample_rate)
    cascade._log.rng.seed(0)
    return cascade


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_log_has_all_outputs_and_sample_runs_every_model(tmp_path):
    cascade = load_seeded_cascade(fit_stateless_policy(), MODELS, tmp_path / "log.jsonl", 0.2)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda row: cascade.classify(row, input_id=row), range(1500)))
    expected_answers = classify_trace(fit_stateless_policy(), TRACE_FRAME, range(1500))
    assert [answer[:2] for answer in answers] == [answer[:2] for answer in expected_answers]

    records = sorted(read_records(tmp_path / "log.jsonl"), key=lambda record: record["input"])
    for row, (record, answer) in enumerate(zip(records, answers, strict=True)):
        assert {name for name in MODEL_SUITE if f"{name}_prediction" in record} == set(answer.models)
        assert all(record[f"{name}_confidence"] == MODELS[name](row)[1] for name in answer.models)
        assert record["answer"] == str(answer.label)
        assert record["audit_probability"] == 0.2
        assert len(answer.models) == 3 or not record["audited"]
    assert np.mean([record["audited"] for record in records]) == pytest.approx(0.2, abs=0.04)
    assert cascade.usage().mean_cost == pytest.approx(cascade.usage().expected_cost, rel=0.15)


def test_log_omits_input_even_from_exception_messages(tmp_path):
    cascade = load_seeded_cascade(fit_stateless_policy(), dict.fromkeys(MODEL_SUITE, int), tmp_path / "log.jsonl", 1)
    assert "private" in str(cascade.classify("private text").failures)
    (record,) = read_records(tmp_path / "log.jsonl")
    assert record["large_failure"] == "ValueError"
    assert "private" not in str(record)


def test_log_with_joined_labels_supports_check_and_refit(tmp_path):
    cascade = load_seeded_cascade(fit_stateless_policy(), MODELS, tmp_path / "log.jsonl", 0.4)
    cascade.classify_batch(range(6000), input_ids=range(6000))
    log = pd.read_json(tmp_path / "log.jsonl", lines=True).join(TRACE_FRAME.label, on="input")
    log.to_csv(tmp_path / "labeled.csv", index=False)

    cascade.policy.save(tmp_path / "policy.json")
    assert check_policy(tmp_path / "policy.json", tmp_path / "log.jsonl").violations == []
    result = check_policy(tmp_path / "policy.json", tmp_path / "labeled.csv")
    assert result.violations == []
    reference_error = (TRACE_FRAME.label != TRACE_FRAME.large_prediction).mean()
    assert result.model_results[-1].current_statistics.error.rate == pytest.approx(reference_error, abs=0.006)

    cascade.replace_policy(fit_policy(log, max_drop=0.01, jobs=1))
    answers = cascade.classify_batch(range(6000, 8000))
    assert compute_excess_error(answers, TRACE_FRAME[6000:]) < 0.012
    assert cascade.policy.expected_cost < 30


def test_check_reports_reference_that_only_failed_in_log(tmp_path):
    cascade = load_seeded_cascade(fit_stateless_policy(), MODELS | {"large": str}, tmp_path / "log.jsonl", 0.5)
    cascade.classify_batch(range(600))
    cascade.policy.save(tmp_path / "policy.json")
    assert "no output on 100%" in check_policy(tmp_path / "policy.json", tmp_path / "log.jsonl").violations[-1]


def test_log_keeps_class_probabilities(tmp_path):
    models = dict.fromkeys(MODEL_SUITE, lambda label: {label: 0.75, 1 - label: 0.25})
    load_seeded_cascade(fit_stateless_policy(), models, tmp_path / "log.jsonl", 1).classify_batch([0, 1])
    assert read_trace(tmp_path / "log.jsonl").probabilities[0].tolist() == [[0.75, 0.25], [0.25, 0.75]]


def test_stateful_policy_samples_blocks_of_consecutive_inputs(tmp_path):
    frame = make_trace_frame(6000, seed=11)
    cascade = load_seeded_cascade(fit_default_policy(), make_replay_models(frame), tmp_path / "log.jsonl", 0.5)
    cascade.classify_batch(range(6000))
    trace = read_trace(tmp_path / "log.jsonl")
    assert set(np.bincount(trace.sequence_ids)) == {200}
    assert (trace.predictions >= 0).all()
    assert fit_policy(tmp_path / "log.jsonl", max_drop=0.03, jobs=1).rule.persistence_test is not None


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the file size")
def test_full_disk_raises_alarm_and_leaves_whole_lines(tmp_path):
    code = """
import resource, sys
from idkrun import StreamCascade
models = dict.fromkeys(["small", "medium", "large"], lambda x: (1, 0.99))
cascade = StreamCascade.load(sys.argv[1], models, log_path=sys.argv[2])
original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for limits in ((1000, original_limits[1]), original_limits):
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    print({cascade.classify(0).label for _ in range(20)}, cascade.usage().active_alarms)
"""
    command = [sys.executable, "-c", code, SAMPLE_DIRECTORY / "chain-1.json", tmp_path / "log.jsonl"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["{1} ('log_failure',)", "{1} ()"]
    assert 20 < len(read_records(tmp_path / "log.jsonl")) < 30


def test_log_continues_after_rotation_and_pickling(tmp_path):
    path = tmp_path / "log.jsonl"
    cascade = StreamCascade.load(fit_stateless_policy(), dict.fromkeys(MODEL_SUITE, tuple), log_path=path)
    cascade.classify([1, 0.9])
    path.rename(tmp_path / "rotated.jsonl")
    pickle.loads(pickle.dumps(cascade)).classify([1, 0.9])
    assert len(read_records(path)) == 1


def test_log_without_sample_is_rejected_as_trace(tmp_path):
    load_seeded_cascade(fit_stateless_policy(), MODELS, tmp_path / "log.jsonl", 0).classify_batch(range(50))
    with pytest.raises(InputError, match="none of its 50 inputs ran every model"):
        fit_policy(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    ("file_name", "sample_rate", "message"),
    [("absent/log.jsonl", 0.01, "cannot be opened"), ("log.jsonl", 5, "sample_rate is 5")],
)
def test_load_rejects_invalid_log_settings(tmp_path, file_name, sample_rate, message):
    with pytest.raises(InputError, match=message):
        StreamCascade.load(fit_stateless_policy(), MODELS, log_path=tmp_path / file_name, sample_rate=sample_rate)
