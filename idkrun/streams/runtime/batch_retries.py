"""The retries of a batch that raised an exception. They isolate an invalid input, but spare a model that is down."""

from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

# Enough to isolate three invalid inputs in a batch of 1,000.
_MAX_BATCH_SPLITS = 30
# The whole batch, and then its first and its last input alone. If all these calls fail, no input is the cause.
_MAX_FAILURES_BEFORE_SUCCESS = 3


class BatchRetrySchedule:
    """An iterable of the batches to pass to a model. Call `record_result` after each.

    The first batch is `inputs`. If it raises an exception, its first and last inputs are tried alone. If one of them
    succeeds, the others are retried in halves. `split_batch_output` is as for `ModelRunner`.

    Attributes:
        outputs: The output or the exception for each of `inputs`. It is complete when the iteration ends.
    """

    def __init__(self, inputs: list[Any], split_batch_output: Callable[[Any, int], list[Any]]) -> None:
        self.outputs: list[Any] = [None] * len(inputs)
        self._inputs = inputs
        self._split_batch_output = split_batch_output
        self._pending_ranges = [range(len(inputs))]  # A stack of input indices. The current batch is on top.
        self._split_count = 0
        self._failure_count = 0
        self._has_succeeded = False

    def __iter__(self) -> Iterator[list[Any]]:
        while self._pending_ranges:
            indices = self._pending_ranges[-1]
            yield self._inputs[indices.start : indices.stop]

    def record_result(self, result: Any) -> None:
        """Consume the model's output on the current batch, or the exception that it raised."""
        indices = self._pending_ranges.pop()
        if isinstance(result, Exception):
            self._record_exception(indices, result)
            return
        self._has_succeeded = True
        try:
            self.outputs[indices.start : indices.stop] = self._split_batch_output(result, len(indices))
        except Exception as error:  # A malformed output does not depend on a single input, so it is not retried.
            self._assign_error(indices, error)

    def _record_exception(self, indices: range, error: Exception) -> None:
        """Schedule the retries of the inputs at `indices`, or assign `error` to them."""
        self._failure_count += 1
        has_failed_every_call = not self._has_succeeded and self._failure_count >= _MAX_FAILURES_BEFORE_SUCCESS
        if has_failed_every_call or _is_service_error(error):
            for failed_indices in (indices, *self._pending_ranges):
                self._assign_error(failed_indices, error)
            self._pending_ranges.clear()
        elif len(indices) == 1 or self._split_count == _MAX_BATCH_SPLITS:
            self._assign_error(indices, error)
        else:
            middle = len(indices) // 2
            is_first_split = self._split_count == 0
            parts = (
                (indices[1:-1], indices[-1:], indices[:1]) if is_first_split else (indices[middle:], indices[:middle])
            )
            self._pending_ranges += filter(None, parts)
            self._split_count += 1

    def _assign_error(self, indices: range, error: Exception) -> None:
        self.outputs[indices.start : indices.stop] = [error] * len(indices)


def _is_service_error(error: Exception) -> bool:
    """Return whether `error` is a timeout, another OSError, or an HTTP status that asks for fewer requests."""
    status_code = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, OSError) or status_code in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
