"""Timed calls of the user's models for `record_trace`: synchronous ones inline, asynchronous ones concurrently."""

import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from typing import Any, NamedTuple, Self
lazy import asyncio

from idkrun.streams.output_validation import ModelCallable

_NANOSECONDS_PER_MICROSECOND = 1000


class CallResult(NamedTuple):
    """What a model returned, or None and the exception that it raised, and the duration of the call."""

    output: Any
    exception: BaseException | None
    microseconds: float


type ResultHandler = Callable[[CallResult], None]


class ModelCaller:
    """A context manager that calls models, with at most `max_concurrency` calls in progress.

    On exit it waits for the calls in progress, since they may be paid for. After `KeyboardInterrupt` it cancels them.
    """

    def __init__(self, max_concurrency: int) -> None:
        self._max_concurrency = max_concurrency
        self._pending_calls: set[Future[BaseException | None]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()  # Used only on the event loop's thread.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                while self._pending_calls:
                    self._wait_for_any_call()
        except Exception as call_error:
            error = call_error
            raise
        finally:
            self._stop_calls(should_wait=isinstance(error, Exception))

    def call_model(self, model: ModelCallable, argument: Any, handle_result: ResultHandler) -> None:
        """Call `model` on `argument`, and pass the result to `handle_result`.

        If the model returns an awaitable, return at once. `handle_result` then runs on the event loop's thread, and a
        later `call_model` or the exit from the context raises its exception, if any.
        """
        if len(self._pending_calls) >= self._max_concurrency:
            self._wait_for_any_call()
        output = None
        exception = None
        start_time = time.perf_counter_ns()
        try:
            output = model(argument)
        except Exception as error:
            exception = error
        microseconds = _get_microseconds_since(start_time)
        if type(output) is not tuple and inspect.isawaitable(output):  # The type test is much faster.
            coroutine = self._finish_call(output, microseconds, handle_result)
            self._pending_calls.add(asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop(os.getpid())))
        else:
            handle_result(CallResult(output, exception, microseconds))

    async def _finish_call(
        self, awaitable: Awaitable[Any], microseconds: float, handle_result: ResultHandler
    ) -> BaseException | None:
        """Await the output of a call that has taken `microseconds` so far, and pass the result to `handle_result`.

        Return the exception that must stop the recording, if any. A raised `KeyboardInterrupt` would stop the loop.
        """
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        output = None
        exception = None
        start_time = time.perf_counter_ns()
        try:
            try:
                output = await awaitable
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():  # The recording was interrupted, which is not the model's failure.
                    return None
                exception = error
            handle_result(CallResult(output, exception, microseconds + _get_microseconds_since(start_time)))
        except BaseException as error:
            return error
        return None

    def _wait_for_any_call(self) -> None:
        """Wait until a pending call finishes, and raise the exception of one that stops the recording."""
        finished_calls, self._pending_calls = wait(self._pending_calls, return_when=FIRST_COMPLETED)
        for call in finished_calls:
            if error := call.result():
                raise error

    def _stop_calls(self, should_wait: bool) -> None:
        """Cancel the pending calls, after waiting for them if `should_wait` is true. That wait can be interrupted."""
        if not self._pending_calls:
            return
        try:
            if should_wait:
                wait(self._pending_calls)
        finally:
            asyncio.run_coroutine_threadsafe(self._cancel_tasks(), _get_event_loop(os.getpid())).result()

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


@cache
def _get_event_loop(_process_id: int) -> asyncio.AbstractEventLoop:
    """Return the event loop of the process `_process_id` for asynchronous models, which runs on a daemon thread.

    On its own thread it works where the caller already runs a loop, and a synchronous model does not block it. It is
    never closed, because an HTTP client can only be reused on the loop that opened its connections.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="idkrun-event-loop", daemon=True).start()
    return loop


def _get_microseconds_since(start_time: int) -> float:
    return (time.perf_counter_ns() - start_time) / _NANOSECONDS_PER_MICROSECOND
