"""`record_trace`: runs the user's models and records their outputs as a trace."""

import io
import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import batched
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd

from idkrun import storage
from idkrun.errors import InputError
from idkrun.labels import normalize_name, normalize_text
from idkrun.streams.output_validation import (
    MissingOutputError,
    ModelCallable,
    split_batch_output,
    try_format_label,
    unwrap_scalar,
)
from idkrun.streams.trace.model_calls import CallResult, ModelCaller
from idkrun.streams.trace.recorded_columns import build_call_record, build_model_columns
from idkrun.streams.trace.recording_journal import (
    CallRecord,
    RecordingJournal,
    RecordingOptions,
    get_journal_path,
    hash_inputs,
    open_journal,
)
from idkrun.tables.writing import format_csv

_logger = logging.getLogger(__name__)

_MAX_SAVING_TIME_FRACTION = 0.05  # Of the recording's duration, for rewriting the trace file with the finished rows.


def record_trace(
    models: Mapping[str, ModelCallable],
    inputs: Iterable[Any],
    labels: Iterable[Any] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    streams: Iterable[Any] | None = None,
    batch_size: int | None = None,
    max_concurrency: int = 8,
    force: bool = False,
    resume: bool = False,
) -> pd.DataFrame:
    """Run every model on every input, and return the trace that `idkrun replay` reads. Times are in microseconds.

    Args:
        models: The models by name. Each takes one input and returns any output that `StreamCascade` accepts, and
            may be an `async def`. An exception is recorded as that model's failure on that input.
        inputs: The inputs in time order, which are not retained. For a DataFrame, each row is an input.
        labels: The true label of each input. None or NaN marks an unlabeled input.
        path: A CSV file to save the rows to as they finish. Repeating an interrupted call resumes it.
        streams: The name of the sequence that each input belongs to.
        batch_size: If set, each model takes a list of up to this many inputs and returns (labels, confidences). The
            time of a call is divided equally among its inputs.
        max_concurrency: The maximum number of calls in progress, over all models. Only asynchronous calls overlap.
        force: Whether to overwrite a finished trace at `path`, or the outputs of a different unfinished recording.
        resume: Whether to resume without checking that the inputs and the models' code are unchanged.
    """
    _validate_models(models)
    if batch_size is not None:
        batch_size = _validate_positive_integer(batch_size, "batch_size")
    max_concurrency = _validate_positive_integer(max_concurrency, "max_concurrency")
    if path is not None:
        with storage.use_input_protection(_list_open_files(inputs, labels, streams)):
            storage.check_output_path(path, force or get_journal_path(Path(path)).exists())

    columns: dict[str, list[Any]] = {}
    if labels is not None:
        columns["label"] = _format_column(labels, "label", allow_missing=True)
    if streams is not None:
        columns["stream"] = _format_column(streams, "stream", allow_missing=False)
    argument_lengths = {f"{name}s": len(values) for name, values in columns.items()}
    batches = _iter_batches(inputs, batch_size or 1, argument_lengths)

    recording = _Recording(models, columns, is_batched=batch_size is not None)
    if path is None or storage.is_pipe_or_device(Path(path)):
        recording.record_batches(batches, max_concurrency)
        return recording.finalize_trace(path)
    with open_journal(Path(path), RecordingOptions(models, batch_size, force, resume)) as journal:
        if journal.saved_call_count:
            _logger.info("Resuming: %d calls are already saved in %s.", journal.saved_call_count, journal.path)
        recording.attach_files(Path(path), journal)
        recording.record_batches(batches, max_concurrency)
        journal.check_all_taken()
        trace = recording.finalize_trace(path)
        journal.is_finished = True
        return trace


class _Recording:
    """The state of one `record_trace`. `given_columns` has the columns `label` and `stream`, if any."""

    def __init__(
        self, models: Mapping[str, ModelCallable], given_columns: dict[str, list[Any]], is_batched: bool
    ) -> None:
        self._recorders = [_ModelRecorder(name, model, is_batched) for name, model in models.items()]
        self._given_columns = given_columns
        self._is_batched = is_batched
        self._path: Path | None = None
        self._journal: RecordingJournal | None = None
        self._has_new_calls = False  # Until then the trace file may belong to another recording.
        self._next_save_time = -math.inf

    def attach_files(self, path: Path, journal: RecordingJournal) -> None:
        """Reuse the calls in `journal`, append the new ones to it, and save the finished rows to `path`."""
        self._path = path
        self._journal = journal

    def record_batches(self, batches: Iterable[tuple[Any, ...]], max_concurrency: int) -> None:
        """Record every model's outputs on `batches`. If an exception stops that, save the finished rows."""
        first_index = 0
        try:
            with ModelCaller(max_concurrency) as caller:
                for batch in batches:
                    self._start_calls(caller, batch, first_index)
                    first_index += len(batch)
                    if self._path and time.monotonic() >= self._next_save_time:
                        self._save_finished_rows()
        except BaseException as error:
            self._save_finished_rows()
            if self._path and self._has_new_calls:
                error.add_note(f"The finished rows are saved in {self._path}. To resume, repeat the call.")
            raise

    def finalize_trace(self, path: str | os.PathLike[str] | None) -> pd.DataFrame:
        """Return the complete trace, and write it to `path` if that is set. Raise if a model never succeeded."""
        trace = self._build_trace()
        # The file is written before the check, so that one failing model does not discard the others' outputs.
        if path is not None:
            storage.write_file_atomically(path, format_csv(trace))
        for recorder in self._recorders:
            recorder.report_failures()
        return trace

    def _start_calls(self, caller: ModelCaller, batch: tuple[Any, ...], first_index: int) -> None:
        """Call each model on `batch`, whose first input has `first_index`, unless the journal has that call."""
        journal = self._journal
        input_count = len(batch)
        input_hash = hash_inputs(batch) if journal else None  # Before any model can mutate the inputs.
        unsaved_recorders = []
        for recorder in self._recorders:
            saved_record = journal and journal.take_record(recorder.name, first_index, input_count, input_hash)
            if saved_record:
                recorder.add_record(first_index, saved_record)
            else:
                unsaved_recorders.append(recorder)
        for recorder in unsaved_recorders:
            argument = list(batch) if self._is_batched else batch[0]  # A new list, which the model may mutate.
            handle_result = partial(self._record_result, recorder, first_index, input_count, input_hash)
            caller.call_model(recorder.model, argument, handle_result)

    def _record_result(
        self, recorder: _ModelRecorder, first_index: int, input_count: int, input_hash: str | None, result: CallResult
    ) -> None:
        record = recorder.parse_result(result, first_index, input_count)
        if self._journal:
            self._journal.append_record(recorder.name, first_index, input_hash, record)
        recorder.add_record(first_index, record)
        self._has_new_calls = True

    def _save_finished_rows(self) -> None:
        """Rewrite the trace file with the rows that every model has finished, and schedule the next rewrite."""
        if not self._path or not self._has_new_calls:
            return
        start_time = time.monotonic()
        trace = self._build_trace()
        if len(trace):
            storage.write_file_atomically(self._path, format_csv(trace), durable=False)
        self._next_save_time = start_time + (time.monotonic() - start_time) / _MAX_SAVING_TIME_FRACTION

    def _build_trace(self) -> pd.DataFrame:
        """Return the leading rows that every model has finished."""
        columns = dict(self._given_columns)
        for recorder in self._recorders:
            columns |= recorder.get_columns()
        row_count = min(map(len, columns.values()))
        return pd.DataFrame({name: values[:row_count] for name, values in columns.items()})


class _ModelRecorder:
    """One model and its recorded outputs. Where it failed, the prediction and the confidence are blank."""

    def __init__(self, name: str, model: ModelCallable, is_batched: bool) -> None:
        self.name = name
        self.model = model
        self._is_batched = is_batched
        self._records: list[CallRecord] = []
        self._input_count = 0
        self._waiting_records: dict[int, CallRecord] = {}  # By first index: calls that finished before an earlier one.
        self._lock = threading.Lock()  # The event loop's thread adds records too.
        self._first_exception: BaseException | None = None
        self._exception_count = 0

    def parse_result(self, result: CallResult, first_index: int, input_count: int) -> CallRecord:
        """Validate the `result` of a call on the `input_count` inputs from `first_index`, and copy its values."""
        if result.exception is not None:
            self._count_exception(result.exception, _describe_inputs(first_index, input_count))
        try:
            outputs = split_batch_output(result.output, input_count) if self._is_batched else [result.output]
            return build_call_record(outputs, result.microseconds)
        except MissingOutputError:  # After an exception, too, the output is None.
            return build_call_record([None] * input_count, result.microseconds)
        except ValueError as error:
            location = _describe_inputs(first_index, input_count)
            raise InputError(f"The model {self.name!r}, on {location}: {error}.") from None

    def add_record(self, first_index: int, record: CallRecord) -> None:
        """Add the `record` of the inputs from `first_index`, in any order."""
        with self._lock:
            self._waiting_records[first_index] = record
            while next_record := self._waiting_records.pop(self._input_count, None):
                self._records.append(next_record)
                self._input_count += len(next_record.predictions)

    def get_columns(self) -> dict[str, list[Any]]:
        """Return the model's columns in the wide layout, by name, for the leading inputs that it has finished."""
        return build_model_columns(self.name, self._records.copy())

    def report_failures(self) -> None:
        """Raise InputError if the model was called and never succeeded. Otherwise log its number of exceptions."""
        has_never_succeeded = bool(self._records) and not any(any(record.predictions) for record in self._records)
        if has_never_succeeded and self._first_exception is not None:
            raise InputError(
                f"The model {self.name!r} failed on every input. Its first exception was {self._first_exception!r}."
            ) from self._first_exception
        if has_never_succeeded:
            raise InputError(
                f"The model {self.name!r} returned no label, or a non-numeric confidence, on every input. "
                "It must return (label, confidence), in that order."
            )
        if self._exception_count > 1:
            _logger.warning("The model %r raised an exception in %d calls.", self.name, self._exception_count)

    def _count_exception(self, exception: BaseException, location: str) -> None:
        """Count `exception`, which the model raised on the inputs at `location`, and log it if it is the first."""
        self._exception_count += 1
        if self._first_exception is None:
            self._first_exception = exception
            _logger.warning(
                "The model %r raised %r on %s, which is recorded as a failure.", self.name, exception, location
            )


def _describe_inputs(first_index: int, input_count: int) -> str:
    """Return the indices of `input_count` inputs from `first_index`, such as "inputs 4 to 7"."""
    if input_count == 1:
        return f"input {first_index}"
    return f"inputs {first_index} to {first_index + input_count - 1}"


def _list_open_files(*arguments: object) -> list[Path]:
    """Return the paths of those `arguments` that are open files, which yield their lines."""
    names = [getattr(argument, "name", None) for argument in arguments if isinstance(argument, io.IOBase)]
    return [Path(name) for name in names if isinstance(name, str | os.PathLike)]


def _validate_models(models: Mapping[str, ModelCallable]) -> None:
    """Raise InputError unless `models` maps names that survive a CSV round trip to callables."""
    if not isinstance(models, Mapping) or not models or not all(map(callable, models.values())):
        raise InputError("models must be a non-empty dict of functions by name, such as {'small': f, 'large': g}.")
    for name in models:
        if not isinstance(name, str) or not name or name != normalize_text(name).rstrip("_-"):
            raise InputError(
                f"The model name {name!r} would not be read back unchanged from the trace. Use a plain string, such "
                "as 'small'."
            )
    if len({normalize_name(name) for name in models}) < len(models):
        raise InputError(f"Two of the model names {list(models)} differ only in case or punctuation. Rename one.")


def _validate_positive_integer(value: object, name: str) -> int:
    """Return `value` as an int, or raise an InputError that names the argument `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} is {value!r}. It must be a positive integer, such as 32.")
    return int(value)


def _format_column(values: Iterable[Any], column_name: str, allow_missing: bool) -> list[str | None]:
    """Return `values`, one for each input, as the normalized text of the column `column_name`, with None if missing."""
    is_path = isinstance(values, os.PathLike) or (isinstance(values, str) and "." in values)
    if is_path:
        raise InputError(f"{column_name}s is {values!r}, a path. To save the trace there, pass it as path=.")
    texts = []
    for index, value in enumerate(values):
        try:
            text = try_format_label(unwrap_scalar(value, column_name))
        except ValueError:
            raise InputError(f"Input {index} has the {column_name} {value!r:.80}. It must be a scalar.") from None
        if text is None and not allow_missing:
            raise InputError(f"Input {index} has the {column_name} {value!r}. Every input needs a {column_name} name.")
        texts.append(text)
    return texts


def _iter_batches(
    inputs: Iterable[Any], batch_size: int, argument_lengths: dict[str, int]
) -> Iterator[tuple[Any, ...]]:
    """Yield `inputs` in batches of up to `batch_size`, and check their count against `argument_lengths`.

    `argument_lengths` has the lengths of `labels` and `streams`, if given. A mismatch raises InputError as early as
    it can be detected, which is before the first batch if `inputs` has a length.
    """
    if isinstance(inputs, Sized):
        _check_equal_lengths(argument_lengths | {"inputs": len(inputs)})
    else:
        _check_equal_lengths(argument_lengths)
    if isinstance(inputs, pd.DataFrame):
        inputs = (row for _, row in inputs.iterrows())

    max_input_count = min(argument_lengths.values(), default=math.inf)
    input_count = 0
    for batch in batched(inputs, batch_size, strict=False):
        input_count += len(batch)
        if input_count > max_input_count:
            argument_name = next(iter(argument_lengths))
            raise InputError(f"There are {max_input_count} {argument_name} and more inputs. Pass one for each input.")
        yield batch
    _check_equal_lengths(argument_lengths | {"inputs": input_count})


def _check_equal_lengths(argument_lengths: dict[str, int]) -> None:
    if len(set(argument_lengths.values())) > 1:
        description = " and ".join(f"{length} {name}" for name, length in argument_lengths.items())
        raise InputError(f"There are {description}. These arguments must have the same length.")
