"""Calls the users' models: on one input or on many, directly or from an event loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from idkrun.streams.output_validation import ModelCallable, is_async
from idkrun.streams.runtime.batch_retries import BatchRetrySchedule

# Limits the threads of each plain model, and the concurrent calls of one batch to an unbatched model.
_MAX_CONCURRENT_CALLS = 64


class ModelRunner:
    """Runs `models` by index. A call that fails gives its exception in place of an output.

    Args:
        models: The callables.
        is_batched: Whether the models take a list of inputs.
        split_batch_output: Converts a batched model's output and the number of inputs to one output per input.
    """

    def __init__(
        self, models: Sequence[ModelCallable], is_batched: bool, split_batch_output: Callable[[Any, int], list[Any]]
    ) -> None:
        self.models = models
        self.is_batched = is_batched
        self._split_batch_output = split_batch_output
        self._async_flags = [is_async(model) for model in models]
        # Each model has its own threads, so one that hangs cannot delay the others. They start on demand.
        self._thread_pools = [ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "idkrun") for _ in models]

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelRunner, (self.models, self.is_batched, self._split_batch_output)

    def run_model(self, x: Any, model_index: int) -> Any:
        """Return the output of model `model_index` on the single input `x`, or raise its exception."""
        model = self.models[model_index]
        if self.is_batched:
            return self._split_batch_output(model([x]), 1)[0]
        return model(x)

    def run_on_inputs(self, model_index: int, inputs: list[Any]) -> Iterable[Any]:
        """Return the output, or the exception, of model `model_index` on each of `inputs`."""
        model = self.models[model_index]
        if not self.is_batched:
            return _iter_outputs(model, inputs)
        schedule = BatchRetrySchedule(inputs, self._split_batch_output)
        for batch_output in _iter_outputs(model, schedule):
            schedule.record_result(batch_output)
        return schedule.outputs

    async def run_on_inputs_async(self, model_index: int, inputs: list[Any], timeout: float | None) -> list[Any]:
        """Return what `run_on_inputs` does. A call that takes over `timeout` seconds gives a TimeoutError."""
        if self.is_batched:
            schedule = BatchRetrySchedule(inputs, self._split_batch_output)
            for batch in schedule:
                schedule.record_result(await self._call_async(model_index, batch, timeout))
            return schedule.outputs
        if len(inputs) == 1:  # Saves the creation of a task.
            return [await self._call_async(model_index, inputs[0], timeout)]

        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

        async def call_with_semaphore(x: Any) -> Any:
            async with semaphore:
                return await self._call_async(model_index, x, timeout)

        return await asyncio.gather(*map(call_with_semaphore, inputs))

    async def _call_async(self, model_index: int, argument: Any, timeout: float | None) -> Any:
        """Return the output, or the exception, of one call. A plain function runs on a thread, to free the loop."""
        model = self.models[model_index]
        try:
            async with asyncio.timeout(timeout):
                if self._async_flags[model_index]:
                    return await model(argument)
                loop = asyncio.get_running_loop()
                context = contextvars.copy_context()
                output = await loop.run_in_executor(
                    self._thread_pools[model_index], context.run, _try_call, model, argument
                )
                return await output if inspect.isawaitable(output) else output
        except Exception as error:
            return error


def _iter_outputs(model: ModelCallable, arguments: Iterable[Any]) -> Iterator[Any]:
    """Yield the result of `_try_call` on each of `arguments`.

    The model is called lazily, so that each output is consumed before the model can overwrite its buffer.
    """
    for argument in arguments:
        yield _try_call(model, argument)


def _try_call(model: ModelCallable, argument: Any) -> Any:
    """Return the output of `model` on `argument`, or the exception that it raises."""
    try:
        return model(argument)
    except Exception as error:
        return error
