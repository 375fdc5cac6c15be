"""One policy in service: its executor, its models and its streams. `replace_policy` swaps this as a unit."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Any

from idkrun.errors import InputError
from idkrun.streams.output_validation import ModelCallable, is_async
from idkrun.streams.runtime.batches import Batch, BatchSchedule
from idkrun.streams.runtime.executor import Answer, PolicyExecutor, StreamState
from idkrun.streams.runtime.idk_executor import BoundaryTableExecutor
from idkrun.streams.runtime.model_runner import ModelRunner
from idkrun.streams.runtime.stream_lock import StreamLock
from idkrun.streams.sentinels import NONE


class Deployment:
    """Runs `executor` on `models`, which take a list of inputs if `is_batched`. All methods are thread-safe.

    Under a stateless policy, each input in progress has a stream state of its own, and calls run concurrently. Under
    a stateful one, a call holds the stream lock from its first model to its last.
    """

    def __init__(self, executor: PolicyExecutor, models: Mapping[str, ModelCallable], is_batched: bool) -> None:
        self.executor = executor
        callables = [models[name] for name in executor.model_names]
        self._runner = ModelRunner(callables, is_batched, executor.split_batch_output)
        self._async_model_names = [name for name in executor.model_names if is_async(models[name])]
        self._stream_lock = StreamLock() if executor.is_stateful else None
        self._default_stream = executor.create_stream()
        self._stream_by_name: dict[Hashable, StreamState] = {}
        self._idle_streams: list[StreamState] = []  # Reused by a stateless policy, which saves their allocation.
        self._supports_exploration = isinstance(executor, BoundaryTableExecutor) and executor.is_stateful
        # The last input, until `explore` consumes it. It is wrapped in a tuple because an input can be None.
        self._unexplored_input: tuple[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        for stream in (self._default_stream, *self._stream_by_name.values()):
            stream.failures = ()  # Not every exception can be pickled.
        return vars(self) | {"_idle_streams": []}

    def classify(self, x: Any, input_id: Any) -> Answer:
        """Return the prediction for `x`. This is the hot path, so it avoids a `BatchSchedule` and nested calls."""
        if self._async_model_names:
            raise self._make_async_model_error()
        executor = self.executor
        runner = self._runner
        stream_lock = self._stream_lock
        if stream_lock is None:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = executor.create_stream()
        else:
            if not stream_lock.mutex.acquire(False):
                stream_lock.wait_for_mutex()
            stream = self._default_stream
        try:
            stream.input_id = input_id
            model_index = executor.start_input(stream)
            while model_index != NONE:
                try:
                    output = runner.run_model(x, model_index) if runner.is_batched else runner.models[model_index](x)
                except Exception as error:
                    model_index = executor.observe_failure(stream, model_index, error)
                else:
                    model_index = executor.observe_output(stream, model_index, output)
            if self._supports_exploration:
                self._unexplored_input = (x,)
            return stream.build_answer()
        finally:
            if stream_lock is None:
                self._idle_streams.append(stream)
            else:
                stream_lock.mutex.release()

    def classify_batch(self, batch: Batch) -> list[Answer]:
        """Return the prediction for each input of `batch`."""
        if self._async_model_names:
            raise self._make_async_model_error()
        schedule = BatchSchedule(self.executor, batch, self._get_or_create_stream)
        with self._stream_lock or nullcontext():
            self._unexplored_input = None
            for model_index, model_inputs in schedule:
                schedule.record_outputs(self._runner.run_on_inputs(model_index, model_inputs))
        return schedule.list_answers()

    async def classify_batch_async(self, batch: Batch, timeout: float | None, is_explorable: bool) -> list[Answer]:
        """Return what `classify_batch` does, without blocking. If `is_explorable`, `explore` gets the last input."""
        schedule = BatchSchedule(self.executor, batch, self._get_or_create_stream)
        async with self._stream_lock.lock_mutex_async() if self._stream_lock else nullcontext():
            for model_index, model_inputs in schedule:
                schedule.record_outputs(await self._runner.run_on_inputs_async(model_index, model_inputs, timeout))
            self._unexplored_input = (batch.inputs[-1],) if is_explorable and self._supports_exploration else None
        return schedule.list_answers()

    def reset(self, stream_name: Hashable) -> None:
        """Start a new sequence in the stream `stream_name`, or in all for None. A call in progress is unaffected."""
        if stream_name is None:
            self._default_stream = self.executor.create_successor_stream(self._default_stream)
            self._stream_by_name.clear()
            self._unexplored_input = None
        else:
            self._stream_by_name.pop(stream_name, None)

    def explore(self) -> tuple[str, ...]:
        """Find the boundary of the last input, and return the names of the models that ran for that."""
        with self._stream_lock or nullcontext():
            unexplored_input = self._unexplored_input
            if unexplored_input is None or not isinstance(self.executor, BoundaryTableExecutor):
                return ()
            if self._async_model_names:
                raise InputError(
                    f"explore() cannot await the `async def` model {self._async_model_names[0]!r}. "
                    "Plan with --policy no-explore."
                )
            self._unexplored_input = None
            return self.executor.explore_boundary(
                self._default_stream, lambda model_index: self._runner.run_model(unexplored_input[0], model_index)
            )

    def _get_or_create_stream(self, name: Hashable) -> StreamState:
        """Return the state of stream `name`. None is the stream that `classify` uses."""
        if not self.executor.is_stateful:
            return self.executor.create_stream()
        if name is None:
            return self._default_stream
        return self._stream_by_name.get(name) or self._stream_by_name.setdefault(name, self.executor.create_stream())

    def _make_async_model_error(self) -> InputError:
        return InputError(
            f"Model {self._async_model_names[0]!r} is an `async def`. Await classify_async or classify_batch_async."
        )
