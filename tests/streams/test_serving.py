"""`classify_batch`, `classify_async` and an unpickled `StreamCascade` give the same predictions as `classify`."""

import asyncio
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from idkrun import InputError, StreamCascade
from tests.streams.synthetic_traces import (
    MODEL_SUITE,
    classify_trace,
    compute_excess_error,
    fit_default_policy,
    fit_fusion_policy,
    make_biased_trace_frame,
    make_replay_models,
    make_trace_frame,
)

TRACE_FRAME = make_trace_frame(1200, seed=7)
MODELS = make_replay_models(TRACE_FRAME)
BOUNDARY_POLICY_PATH = Path(__file__).parents[1] / "samples" / "policies" / "boundary-1.json"


class FakeRemoteModels:
    """Async versions of `MODELS` that complete out of order, and count their concurrent calls."""

    def __init__(self):
        self.concurrency = 0
        self.max_concurrency = 0
        self.models = {name: partial(self.run_model, name) for name in MODEL_SUITE}

    async def run_model(self, name, row):
        self.concurrency += 1
        self.max_concurrency = max(self.max_concurrency, self.concurrency)
        for _ in range(row * 7 % 5 + 1):
            await asyncio.sleep(0)
        self.concurrency -= 1
        return MODELS[name](row)


def fit_static_policy():
    """Return a stateless threshold cascade whose first model is `medium`."""
    return fit_default_policy(independent=True, max_drop=0.03)


def make_batched_models(calls=None):
    """Return batched versions of `MODELS`. Each call appends (model name, batch size) to the list `calls`."""

    def run_model(name, rows):
        if calls is not None:
            calls.append((name, len(rows)))
        labels, confidences = zip(*map(MODELS[name], rows), strict=True)
        return np.array(labels), np.array(confidences)

    return {name: partial(run_model, name) for name in MODEL_SUITE}


def extract_predictions(answers):
    """Return the label and the confidence of each answer. Its `models` depend on the audit schedule."""
    return [(answer.label, answer.confidence) for answer in answers]


def test_classify_batch_calls_models_once_for_stateless_policy():
    policy = fit_static_policy()
    calls = []
    cascade = StreamCascade.load(policy, make_batched_models(calls), batched=True)
    answers = cascade.classify_batch(range(1200))
    assert extract_predictions(answers) == extract_predictions(classify_trace(policy, TRACE_FRAME))
    assert calls == [(name, sum(name in answer.models for answer in answers)) for name in cascade.usage().shares]
    _, last_batch_size = calls[-1]
    assert last_batch_size < 600
    assert cascade.usage().mean_cost == pytest.approx(np.mean([answer.cost for answer in answers]))


@pytest.mark.parametrize("is_batched", [True, False])
def test_classify_batch_keeps_state_per_named_stream(is_batched):
    stream_length = 60
    policy = fit_default_policy()
    calls = []
    cascade = StreamCascade.load(policy, make_batched_models(calls) if is_batched else MODELS, batched=is_batched)
    rows_by_stream = np.arange(1200).reshape(-1, stream_length)
    interleaved_rows = rows_by_stream.T.ravel()
    answers = []
    for rows in np.split(interleaved_rows, 6):
        answers += cascade.classify_batch(rows, rows // stream_length)

    expected_by_row = [answer for rows in rows_by_stream for answer in classify_trace(policy, TRACE_FRAME, rows)]
    assert extract_predictions(answers) == extract_predictions([expected_by_row[row] for row in interleaved_rows])
    assert len(calls) <= 4 * stream_length
    cascade.reset(0)
    assert extract_predictions(cascade.classify_batch([0], [0])) == extract_predictions(expected_by_row[:1])


def test_classify_batch_without_streams_continues_default_stream():
    cascade = StreamCascade.load(fit_default_policy(), make_batched_models(), batched=True)
    answers = [cascade.classify(row) for row in range(50)]
    answers += cascade.classify_batch(range(50, 300))
    answers += cascade.classify_batch([])
    assert answers == classify_trace(fit_default_policy(), TRACE_FRAME, range(300))


@pytest.mark.parametrize(
    "failing_model", [lambda rows: 1 / 0, lambda rows: ([0], [0.9]), lambda rows: np.ones((len(rows), 3))]
)
def test_failed_batch_falls_through_to_next_model(failing_model):
    cascade = StreamCascade.load(fit_static_policy(), make_batched_models() | {"medium": failing_model}, batched=True)
    answers = cascade.classify_batch(range(100))
    assert all(answer.failures[0][0] == "medium" for answer in answers)
    assert np.mean(TRACE_FRAME.label[:100] != [answer.label for answer in answers]) < 0.05


def test_classify_batch_is_unaffected_by_reused_output_buffer():
    buffer = np.zeros(1, int)

    def run_model_into_buffer(name, row):
        buffer[0], confidence = MODELS[name](row)
        return buffer, np.array([confidence])

    for policy in (fit_default_policy(), fit_static_policy()):
        cascade = StreamCascade.load(policy, {name: partial(run_model_into_buffer, name) for name in MODEL_SUITE})
        expected_answers = classify_trace(policy, TRACE_FRAME, range(300))
        assert extract_predictions(cascade.classify_batch(range(300))) == extract_predictions(expected_answers)


@pytest.mark.parametrize(("settings", "expected_concurrency"), [({"independent": True}, 100), ({}, 1)])
def test_classify_async_runs_concurrently_only_for_stateless_policy(settings, expected_concurrency):
    policy = fit_default_policy(**settings)
    remote = FakeRemoteModels()
    cascade = StreamCascade.load(policy, remote.models)

    async def classify_concurrently(rows):
        return await asyncio.gather(*map(cascade.classify_async, rows))

    # Each `asyncio.run` has its own event loop.
    answers = asyncio.run(classify_concurrently(range(100)))
    answers += asyncio.run(classify_concurrently(range(100, 200)))
    assert extract_predictions(answers) == extract_predictions(classify_trace(policy, TRACE_FRAME, range(200)))
    assert remote.max_concurrency == expected_concurrency


def test_classify_async_treats_timeout_as_failure():
    async def wait_forever(_):
        await asyncio.Event().wait()

    cascade = StreamCascade.load(fit_static_policy(), MODELS | {"medium": wait_forever})
    answer = asyncio.run(cascade.classify_async(0, timeout=0.01))
    assert answer.label == TRACE_FRAME.label[0]
    _, error = answer.failures[0]
    assert type(error) is TimeoutError


def test_classify_rejects_async_model_by_name():
    cascade = StreamCascade.load(fit_default_policy(), MODELS | {"medium": FakeRemoteModels().models["medium"]})
    for classify in (cascade.classify, cascade.classify_batch):
        with pytest.raises(InputError, match="'medium' is an `async def`"):
            classify([0])


def test_unpickled_cascade_resumes_with_same_state():
    # `small` is stuck from row 400, so the pickle includes an alarm.
    frame = TRACE_FRAME.assign(small_prediction=TRACE_FRAME.small_prediction.where(TRACE_FRAME.index < 400, 0))
    outputs_by_model = {name: [model(row) for row in range(1200)] for name, model in make_replay_models(frame).items()}
    picklable_models = {name: outputs.__getitem__ for name, outputs in outputs_by_model.items()}
    cascade = StreamCascade.load(fit_default_policy(), picklable_models)
    cascade.classify_batch(range(700))
    restored = pickle.loads(pickle.dumps(cascade))
    assert [restored.classify(row) for row in range(700, 1200)] == [cascade.classify(row) for row in range(700, 1200)]
    assert restored.usage() == cascade.usage()
    assert restored.usage().alarms


def test_boundary_policy_supports_batched_and_async_calls():
    def run_idk_classifier(rank, boundaries):
        return ["yes" if rank >= boundary else None for boundary in boundaries]

    def load_cascade():
        models = {f"K{rank}": partial(run_idk_classifier, rank) for rank in range(1, 5)}
        return StreamCascade.load(BOUNDARY_POLICY_PATH, models, batched=True)

    inputs = [3, 2, 4, 1, 1]
    sequential_cascade = load_cascade()
    expected_models = [sequential_cascade.classify(x).models for x in inputs]
    assert len(set(expected_models)) > 2
    assert [answer.models for answer in load_cascade().classify_batch(inputs)] == expected_models
    async_cascade = load_cascade()
    assert [asyncio.run(async_cascade.classify_async(x)).models for x in inputs] == expected_models


def test_classify_batch_matches_classify_for_fusion():
    policy = fit_fusion_policy()
    assert policy.rule.fusion is not None
    assert policy.rule.persistence_test is None
    frame = make_biased_trace_frame(2000, 1)
    answers = StreamCascade.load(policy, make_replay_models(frame)).classify_batch(range(len(frame)))
    assert extract_predictions(answers) == extract_predictions(classify_trace(policy, frame))


def test_classify_batch_isolates_invalid_input():
    """A model raises TypeError for any batch that contains None."""
    cascade = StreamCascade.load(fit_default_policy(independent=True), make_batched_models(), batched=True)
    answers = cascade.classify_batch([*range(100), None, *range(100, 256)])
    failed_indices = [index for index, answer in enumerate(answers) if answer.label is None or answer.failures]
    assert failed_indices == [100]


def test_persistence_test_pools_short_streams():
    frame = make_trace_frame(6000, stay_probability=0, seed=3)
    cascade = StreamCascade.load(fit_default_policy(), make_replay_models(frame))
    answers = []
    for rows in np.arange(6000).reshape(-1, 100):
        answers += cascade.classify_batch(rows, rows // 10)
    assert compute_excess_error(answers, frame) < 0.015


def test_large_batches_do_not_flag_healthy_models_as_stuck():
    frame = make_trace_frame(20_000, stay_probability=0, seed=4)
    cascade = StreamCascade.load(fit_static_policy(), make_replay_models(frame))
    for rows in np.arange(20_000).reshape(-1, 500):
        cascade.classify_batch(rows)
    usage = cascade.usage()
    assert usage.checking_cost < 0.06 * usage.mean_cost
