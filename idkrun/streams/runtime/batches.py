"""Batch scheduling: advances many streams together, so that each model call receives as many inputs as possible."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from idkrun.errors import InputError
from idkrun.streams.runtime.executor import Answer, PolicyExecutor, StreamState
from idkrun.streams.sentinels import NONE

# Bounds the memory, and the number of inputs that are classified before an alarm can take effect.
_MAX_ROUND_SIZE = 10_000


class Batch(NamedTuple):
    """The inputs of one call, with the stream name and the log ID of each. Either may be None."""

    inputs: list[Any]
    stream_names: list[Hashable]
    input_ids: list[Any]

    def split_at(self, index: int) -> tuple[Batch, Batch]:
        """Return the inputs before `index`, and the others."""
        return Batch(*(values[:index] for values in self)), Batch(*(values[index:] for values in self))


def create_batch(inputs: Iterable[Any], streams: Iterable[Hashable] | None, input_ids: Iterable[Any] | None) -> Batch:
    """Return the arguments of `StreamCascade.classify_batch` as lists, or raise InputError if their lengths differ."""
    inputs = [row for _, row in inputs.iterrows()] if hasattr(inputs, "iterrows") else list(inputs)
    return Batch(
        inputs, _list_per_input(streams, "streams", len(inputs)), _list_per_input(input_ids, "input_ids", len(inputs))
    )


def _list_per_input(values: Iterable[Any] | None, parameter_name: str, input_count: int) -> list[Any]:
    """Return `values` as a list of `input_count` entries, which are all None if `values` is None."""
    entries = [None] * input_count if values is None else list(values)
    if len(entries) != input_count:
        raise InputError(
            f"inputs has {input_count} entries, but {parameter_name} has {len(entries)}. Pass one for each input."
        )
    return entries


class BatchSchedule:
    """An iterable of (model index, inputs) to run for one batch. Call `record_outputs` after each.

    It calls no model itself, so blocking and asynchronous callers share it.

    Args:
        executor: Selects the models.
        batch: The inputs.
        get_stream: Returns the state for a stream's name. For a stateless policy, that is a new state on every call.
    """

    def __init__(self, executor: PolicyExecutor, batch: Batch, get_stream: Callable[[Hashable], StreamState]) -> None:
        self._executor = executor
        self._inputs = batch.inputs
        self._stream_names = batch.stream_names
        self._input_ids = batch.input_ids
        self._get_stream = get_stream
        self._answer_by_index: dict[int, Answer] = {}
        self._stream_by_index: dict[int, StreamState] = {}
        # The indices of the inputs that wait for each model. The extra last queue, at NONE, collects finished inputs.
        self._queues: list[list[int]] = [[] for _ in range(len(executor.model_names) + 1)]
        self._running_model = NONE
        self._running_indices: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        for input_indices in self._split_into_rounds():
            self._start_round(input_indices)
            while any(self._queues[:NONE]):
                # Models are listed cheapest first, so the queues of the expensive ones grow while the cheap ones run.
                self._running_model = next(index for index, queue in enumerate(self._queues) if queue)
                self._running_indices = sorted(self._queues[self._running_model])
                self._queues[self._running_model] = []
                yield self._running_model, [self._inputs[index] for index in self._running_indices]
            for input_index, stream in self._stream_by_index.items():
                self._answer_by_index[input_index] = stream.build_answer()

    def record_outputs(self, outputs: Iterable[Any]) -> None:
        """Consume the output, or the exception, for each input of the current model call."""
        for input_index, output in zip(self._running_indices, outputs, strict=True):
            stream = self._stream_by_index[input_index]
            if isinstance(output, Exception):
                next_model = self._executor.observe_failure(stream, self._running_model, output)
            else:
                next_model = self._executor.observe_output(stream, self._running_model, output)
            self._queues[next_model].append(input_index)

    def list_answers(self) -> list[Answer]:
        """Return the prediction for each input, once the iteration has ended."""
        return [self._answer_by_index[index] for index in range(len(self._inputs))]

    def _split_into_rounds(self) -> Iterable[Sequence[int]]:
        """Return the indices of the inputs that advance together: the first of each stream, then the second, etc."""
        indices = range(len(self._inputs))
        if not self._executor.is_stateful:
            return [indices[start : start + _MAX_ROUND_SIZE] for start in indices[::_MAX_ROUND_SIZE]]
        input_indices_by_round: dict[int, list[int]] = defaultdict(list)
        input_count_by_stream: Counter[Hashable] = Counter()
        for input_index, name in enumerate(self._stream_names):
            input_indices_by_round[input_count_by_stream[name]].append(input_index)
            input_count_by_stream[name] += 1
        return input_indices_by_round.values()

    def _start_round(self, input_indices: Sequence[int]) -> None:
        """Start the inputs at `input_indices`, and queue each for its first model."""
        self._queues[NONE].clear()
        self._stream_by_index = {index: self._get_stream(self._stream_names[index]) for index in input_indices}
        for input_index, stream in self._stream_by_index.items():
            stream.input_id = self._input_ids[input_index]
            self._queues[self._executor.start_input(stream)].append(input_index)
