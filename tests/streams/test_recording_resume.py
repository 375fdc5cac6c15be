"""Tests of `record_trace` with exceptions, interruptions and asynchronous models."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

from idkrun import InputError, record_trace
from idkrun.streams.trace.recording_journal import get_journal_path

TIMEOUT_SECONDS = 60


class CountingModel:
    """A model that predicts its input, lists its finished calls, and raises `exceptions[x]` on the input x."""

    def __init__(self, exceptions=None):
        self.exceptions = exceptions or {}
        self.calls = []

    def __call__(self, x):
        if x in self.exceptions:
            raise self.exceptions[x]
        self.calls.append(x)
        return f"c{x}", x / 7


def wrap_async(model):
    async def predict_async(x):
        await asyncio.sleep(0)
        return model(x)

    return predict_async


def drop_times(trace):
    return trace.filter(regex="(?<!_time)$")


@pytest.fixture
def interrupted_path(tmp_path):
    """The trace of a recording of the model "m" that was interrupted on input 3 of range(5)."""
    path = tmp_path / "trace.csv"
    with pytest.raises(KeyboardInterrupt):
        record_trace({"m": CountingModel({3: KeyboardInterrupt()})}, range(5), path=path)
    return path


@pytest.mark.parametrize("wrap", [lambda model: model, wrap_async])
def test_exception_is_failure_of_one_model_on_one_input(wrap, caplog):
    failing_model = CountingModel({1: TimeoutError("slow"), 3: OSError()})
    trace = record_trace({"a": wrap(failing_model), "b": CountingModel()}, range(4))
    assert trace.a_prediction.fillna("").tolist() == ["c0", "", "c2", ""]
    assert trace.a_confidence.isna().tolist() == [False, True, False, True]
    assert trace.b_prediction.tolist() == ["c0", "c1", "c2", "c3"]
    assert "TimeoutError('slow') on input 1" in caplog.text
    assert "in 2 calls" in caplog.text


def test_exception_in_batch_is_failure_on_its_inputs():
    trace = record_trace({"m": lambda batch: (batch, [1 / (x - 4) for x in batch])}, range(7), batch_size=3)
    assert trace.m_prediction.fillna("").tolist() == ["0", "1", "2", "", "", "", "6"]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, wrap_async])
def test_interrupted_recording_resumes_without_repeating_calls(tmp_path, wrap, force):
    path = tmp_path / "trace.csv"
    labels = list("abcdefghijklmnopqrst")
    first_model = CountingModel({2: OSError()})
    second_model = CountingModel({6: KeyboardInterrupt()})
    models = {"a": wrap(first_model), "b": wrap(second_model)}
    with pytest.raises(KeyboardInterrupt):
        record_trace(models, range(20), labels, path, max_concurrency=1)
    assert pd.read_csv(path).label.tolist() == labels[:6]

    first_model.exceptions.clear()
    second_model.exceptions.clear()
    trace = record_trace(models, range(20), labels, path, force=force)
    assert sorted(first_model.calls) == [0, 1, *range(3, 20)]
    assert sorted(second_model.calls) == list(range(20))
    expected = record_trace({"a": CountingModel({2: OSError()}), "b": CountingModel()}, range(20), labels)
    pd.testing.assert_frame_equal(drop_times(trace), drop_times(expected), check_exact=True)
    pd.testing.assert_frame_equal(pd.read_csv(path), trace)
    assert list(tmp_path.iterdir()) == [path]


def test_rows_are_saved_while_recording_runs(tmp_path):
    path = tmp_path / "trace.csv"
    trace = record_trace({"m": lambda x: (len(pd.read_csv(path)) if x else 0, 1)}, range(2), path=path)
    assert trace.m_prediction.tolist() == ["0", "1"]


def test_killed_recording_resumes_in_another_process_despite_truncated_line(tmp_path):
    program = """
import os, sys, numpy, idkrun
def predict(x):
    if x["index"] == int(sys.argv[2]):
        os._exit(9)
    print(x["index"], flush=True)
    return x["index"] in {1, "a", "b", "c"}, 0.5
inputs = ({"index": index, "tags": {"a", "b", "c"}, "pixels": numpy.ones(3)} for index in range(5))
idkrun.record_trace({"m": predict}, inputs, path=sys.argv[1])
"""
    path = tmp_path / "trace.csv"

    def run_until(exit_index):
        command = [sys.executable, "-c", program, path, str(exit_index)]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout.split()

    assert run_until(3) == ["0", "1", "2"]
    os.truncate(get_journal_path(path), get_journal_path(path).stat().st_size - 5)
    assert run_until(-1) == ["2", "3", "4"]
    assert len(pd.read_csv(path)) == 5


@pytest.mark.parametrize(
    ("arguments", "message", "expected_predictions"),
    [
        ({"inputs": [0, 9, 2, 3, 4]}, "input 1 differs", ["c0", "c9", "c2", "c3", "c4"]),
        ({"inputs": [0, 1]}, "it has more inputs", ["c0", "c1"]),
        ({"models": {"m": lambda x: ("new", 1)}}, "code of the model 'm' has changed", ["new"] * 5),
        ({"models": {"other": CountingModel()}}, "it has the model 'm'", ["c0", "c1", "c2", "c3", "c4"]),
        ({"models": {"m": lambda batch: (batch, batch)}, "batch_size": 1}, "batch_size=None", list("01234")),
    ],
)
def test_different_recording_is_rejected_unless_forced(interrupted_path, arguments, message, expected_predictions):
    arguments = {"models": {"m": CountingModel()}, "inputs": range(5), "path": interrupted_path} | arguments
    saved_files = {path: path.read_bytes() for path in interrupted_path.parent.iterdir()}
    with pytest.raises(InputError, match=message):
        record_trace(**arguments)
    assert {path: path.read_bytes() for path in interrupted_path.parent.iterdir()} == saved_files
    assert record_trace(**arguments, force=True).iloc[:, 0].tolist() == expected_predictions


def test_resume_keeps_outputs_of_changed_model(interrupted_path):
    trace = record_trace({"m": lambda x: ("new", 1)}, range(5), path=interrupted_path, resume=True)
    assert trace.m_prediction.tolist() == ["c0", "c1", "c2", "new", "new"]


def test_unpicklable_inputs_resume_only_on_request(tmp_path):
    inputs = [lambda: ("a", 1), sys.exit]
    arguments = ({"m": lambda function: function()}, inputs, None, tmp_path / "trace.csv")
    with pytest.raises(SystemExit):
        record_trace(*arguments)
    inputs[1] = lambda: ("b", 1)
    with pytest.raises(InputError, match="input 0 cannot be pickled"):
        record_trace(*arguments)
    assert record_trace(*arguments, resume=True).m_prediction.tolist() == ["a", "b"]


def test_model_that_never_succeeded_is_the_only_one_called_again(tmp_path):
    paid_model = CountingModel()
    with pytest.raises(InputError, match="'broken' failed on every input"):
        record_trace({"paid": paid_model, "broken": lambda x: 1 / 0}, range(3), path=tmp_path / "trace.csv")
    trace = record_trace({"paid": paid_model, "broken": lambda x: (x, 1)}, range(3), path=tmp_path / "trace.csv")
    assert trace.broken_prediction.tolist() == ["0", "1", "2"]
    assert paid_model.calls == [0, 1, 2]


def test_concurrent_recording_to_same_path_is_rejected(tmp_path):
    path = tmp_path / "trace.csv"
    with pytest.raises(InputError, match="Another recording is writing"):
        record_trace({"m": lambda x: record_trace({"m": CountingModel()}, [1], path=path)}, [1], path=path)


def test_path_that_is_open_input_file_is_rejected(tmp_path):
    path = tmp_path / "sentences.txt"
    path.write_text("one\n")
    with path.open() as lines, pytest.raises(InputError, match="would replace the input file"):
        record_trace({"m": lambda line: (line, 1)}, lines, path=path, force=True)


def test_async_calls_overlap_up_to_limit_and_keep_input_order():
    barrier = asyncio.Barrier(3)
    active_inputs = set()
    active_counts = []

    async def predict(x):
        active_inputs.add(x)
        active_counts.append(len(active_inputs))
        await asyncio.wait_for(barrier.wait(), TIMEOUT_SECONDS)  # The last to arrive finishes first.
        await asyncio.sleep(0.01)
        active_inputs.remove(x)
        return x, 0.5

    trace = record_trace({"m": predict}, range(9), max_concurrency=3)
    assert trace.m_prediction.tolist() == list("012345678")
    assert max(active_counts) == 3


def test_async_models_run_inside_running_event_loop():
    async def run_notebook_cell():
        predict = wrap_async(CountingModel())
        return record_trace({"a": predict, "b": lambda x: predict(x + 1)}, range(2))

    trace = asyncio.run(run_notebook_cell())
    assert trace.b_prediction.tolist() == ["c1", "c2"]


def test_interrupt_cancels_async_calls_without_recording_failures(tmp_path):
    cancelled_inputs = []
    should_block = True

    async def predict(x):
        if x and should_block:
            if x == 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            try:
                await asyncio.sleep(TIMEOUT_SECONDS)
            except asyncio.CancelledError:
                cancelled_inputs.append(x)
                raise
        return x, 0.5

    with pytest.raises(KeyboardInterrupt):
        record_trace({"m": predict}, range(3), path=tmp_path / "trace.csv")
    assert sorted(cancelled_inputs) == [1, 2]
    should_block = False
    assert record_trace({"m": predict}, range(3), path=tmp_path / "trace.csv").m_prediction.tolist() == list("012")


def test_error_in_inputs_waits_for_async_calls_and_saves_them(tmp_path):
    async def predict(x):
        await asyncio.sleep(0.02)
        return x, 0.5

    with pytest.raises(ZeroDivisionError):
        record_trace({"m": predict}, (6 // x for x in [3, 2, 0]), path=tmp_path / "trace.csv")
    assert pd.read_csv(tmp_path / "trace.csv").m_prediction.tolist() == [2, 3]
