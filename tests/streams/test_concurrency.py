"""One `StreamCascade` under threads and event loops: answers, counters, timeouts, retries and policy replacement."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from idkrun import InputError, ModelOutput, StreamCascade, fit_policy
from tests.streams.synthetic_traces import (
    MODEL_SUITE,
    classify_trace,
    compute_excess_error,
    fit_default_policy,
    make_replay_models,
    make_trace_frame,
)

THREAD_COUNT = 16
WAIT_SECONDS = 30  # Reached only if a test fails.
TRACE_FRAME = make_trace_frame(800, stay_probability=0, seed=7)
MODELS = make_replay_models(TRACE_FRAME)


def fit_stateless_policy():
    return fit_default_policy(independent=True, max_drop=0.03)


def run_yielding_model(name, row):
    """Return the output of `MODELS[name]`, after letting other threads run."""
    time.sleep(1e-5)
    return MODELS[name](row)


def run_batched_model(name, rows):
    return tuple(zip(*map(MODELS[name], rows), strict=True))


def make_models(run_model):
    return {name: partial(run_model, name) for name in MODEL_SUITE}


def test_concurrent_classify_matches_sequential_answers_and_counts():
    cascade = StreamCascade.load(fit_stateless_policy(), make_models(run_yielding_model))
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        answers = list(pool.map(cascade.classify, range(800)))
    expected_answers = classify_trace(fit_stateless_policy(), TRACE_FRAME)
    assert [answer[:2] for answer in answers] == [answer[:2] for answer in expected_answers]
    assert cascade.usage().inputs == 800
    assert cascade.usage().mean_cost == pytest.approx(np.mean([answer.cost for answer in answers]))


def test_stateless_policy_holds_no_lock_during_model_call():
    barrier = threading.Barrier(THREAD_COUNT, timeout=WAIT_SECONDS)
    first_name = classify_trace(fit_stateless_policy(), TRACE_FRAME, [0])[0].models[0]

    def wait_for_all_threads(row):
        barrier.wait()
        return MODELS[first_name](row)

    cascade = StreamCascade.load(fit_stateless_policy(), MODELS | {first_name: wait_for_all_threads})
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        assert not any(answer.failures for answer in pool.map(cascade.classify, range(THREAD_COUNT)))


def test_stateful_policy_serializes_blocking_batch_and_async_calls():
    called_rows = []

    def run_model(name, row):
        called_rows.append(row)
        return run_yielding_model(name, row)

    cascade = StreamCascade.load(fit_default_policy(), make_models(run_model))
    entry_points = [
        cascade.classify,
        lambda row: cascade.classify_batch([row])[0],
        lambda row: asyncio.run(cascade.classify_async(row)),
    ]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        answers = list(pool.map(lambda row: entry_points[row % 3](row), range(150)))
    assert np.count_nonzero(np.diff(called_rows)) == len(set(called_rows)) - 1
    assert [len(answer.models) for answer in answers] == np.bincount(called_rows, minlength=150).tolist()


def test_blocking_call_on_busy_event_loop_raises_instead_of_deadlocking():
    async def call_both():
        cascade = StreamCascade.load(fit_default_policy(), make_models(run_yielding_model))
        task = asyncio.create_task(cascade.classify_async(0))
        await asyncio.sleep(0)
        cascade.reset()
        with pytest.raises(InputError, match="deadlock"):
            cascade.classify(1)
        return await task

    assert asyncio.run(call_both())[:2] == classify_trace(fit_default_policy(), TRACE_FRAME, [0])[0][:2]


def test_classify_async_times_out_plain_function_and_frees_event_loop():
    release = threading.Event()
    models = dict.fromkeys(MODEL_SUITE, lambda row: release.wait(WAIT_SECONDS))
    cascade = StreamCascade.load(fit_stateless_policy(), models)
    answer = asyncio.run(cascade.classify_async(0, timeout=0.01))
    release.set()
    assert {type(error) for _, error in answer.failures} == {TimeoutError}


@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize("fit", [fit_stateless_policy, fit_default_policy])
def test_classify_batch_async_matches_classify_batch(fit, is_batched):
    run_model = run_batched_model if is_batched else run_yielding_model

    async def run_async_model(name, argument):
        await asyncio.sleep(0)
        return run_model(name, argument)

    rows = np.arange(200)
    expected = StreamCascade.load(fit(), make_models(run_model), batched=is_batched).classify_batch(rows, rows % 20)
    cascade = StreamCascade.load(fit(), make_models(run_async_model), batched=is_batched)
    assert asyncio.run(cascade.classify_batch_async(rows, rows % 20)) == expected


@pytest.mark.parametrize(
    ("attributes", "expected_call_count"),
    [({}, 3), ({"status_code": 429}, 1), ({"response": SimpleNamespace(status_code=503)}, 1)],
)
def test_failing_batch_is_retried_a_bounded_number_of_times(attributes, expected_call_count):
    batch_sizes = []

    def raise_client_error(rows):
        batch_sizes.append(len(rows))
        raise type("ClientError", (Exception,), attributes)()

    cascade = StreamCascade.load(
        fit_stateless_policy(), make_models(run_batched_model) | {"large": raise_client_error}, batched=True
    )
    answers = cascade.classify_batch(range(800))
    assert len(batch_sizes) == expected_call_count
    assert sum(bool(answer.failures) for answer in answers) == batch_sizes[0] > 3


@pytest.mark.parametrize("invalid_indices", [[0], [99], [0, 1, 2], [30, 70, 99]])
def test_batch_retries_isolate_invalid_inputs(invalid_indices):
    cascade = StreamCascade.load(fit_stateless_policy(), make_models(run_batched_model), batched=True)
    answers = cascade.classify_batch([None if row in invalid_indices else row for row in range(100)])
    assert [index for index, answer in enumerate(answers) if answer.label is None] == invalid_indices


def test_replace_policy_under_load_answers_from_one_policy_or_the_other():
    policies = [fit_stateless_policy(), fit_default_policy(independent=True)]
    cascade = StreamCascade.load(policies[0], make_models(run_yielding_model))

    def classify_and_replace(row):
        if row % 50 == 0:
            cascade.replace_policy(policies[row // 50 % 2])
        return cascade.classify(row)[:2]

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        predictions = list(pool.map(classify_and_replace, range(400)))
    old, new = ([answer[:2] for answer in classify_trace(policy, TRACE_FRAME, range(400))] for policy in policies)
    assert all(prediction in options for prediction, *options in zip(predictions, old, new, strict=True))
    assert old != predictions != new
    assert cascade.usage().inputs == 400


def test_replace_policy_keeps_serving_when_rejected():
    cascade = StreamCascade.load(fit_stateless_policy(), MODELS)
    with pytest.raises(InputError, match="needs the model"):
        cascade.replace_policy(fit_default_policy(), {"small": MODELS["small"]})
    assert cascade.policy is fit_stateless_policy()
    assert cascade.classify(0).label is not None


def test_usage_reports_stated_costs():
    charged_costs = []

    def run_model(name, row):
        charged_costs.append(row % 7)
        return ModelOutput(*MODELS[name](row), cost=row % 7)

    cascade = StreamCascade.load(fit_stateless_policy(), make_models(run_model))
    answers = [cascade.classify(row) for row in range(800)]
    assert sum(answer.cost for answer in answers) == sum(charged_costs)
    assert cascade.usage().mean_cost == pytest.approx(sum(charged_costs) / 800)


def test_label_without_confidence_is_valid_only_for_model_fitted_without():
    policy = fit_policy(make_trace_frame(3000, stay_probability=0).drop(columns="large_confidence"), jobs=1)
    models = MODELS | {"large": lambda row: (MODELS["large"](row)[0], None)}
    answers = StreamCascade.load(policy, models).classify_batch(range(800))
    assert not any(answer.failures for answer in answers)
    assert compute_excess_error(answers, TRACE_FRAME) < 0.01

    answers = StreamCascade.load(fit_stateless_policy(), models).classify_batch(range(800))
    assert all(bool(answer.failures) == ("large" in answer.models) for answer in answers)
