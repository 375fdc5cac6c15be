"""The journal of `record_trace`: a JSON Lines file of finished calls, from which an interrupted recording resumes.

Each entry holds a hash of its model's code and a hash of its inputs, so it is reused only for the same call.
"""

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, BinaryIO, NamedTuple

import joblib
from filelock import FileLock, Timeout

from idkrun.errors import InputError
from idkrun.streams.output_validation import ModelCallable

_JOURNAL_SUFFIX = ".idkrun-journal"
_RESUME_HINT = "If the saved outputs are still valid, pass resume=True. "


class CallRecord(NamedTuple):
    """The outputs of one call, with a list item for each input. A failure has the prediction None."""

    predictions: list[str | None]
    confidences: list[float | None]
    microseconds: float
    probabilities: list[dict[str, float] | None]
    costs: list[float | None]


class _JournalEntry(NamedTuple):
    """One line of the journal: the call of `model_name` on the inputs that start at `first_index`."""

    model_name: str
    code_hash: str
    batch_size: int | None
    first_index: int
    input_hash: str | None
    record: CallRecord


class RecordingOptions(NamedTuple):
    """The arguments of `record_trace` that determine which entries of a journal are reused."""

    models: Mapping[str, ModelCallable]
    batch_size: int | None
    force: bool
    resume: bool


class RecordingJournal:
    """The locked journal at `path`. An entry of another recording raises `InputError`, or with `force` is ignored."""

    def __init__(self, path: Path, file: BinaryIO, options: RecordingOptions) -> None:
        self.path = path
        self._file = file
        self._options = options
        self._code_hashes = {name: _hash_model_code(model) for name, model in options.models.items()}
        self._entries: dict[tuple[str, int], _JournalEntry] = {}
        self.is_finished = False

    @property
    def saved_call_count(self) -> int:
        """The number of loaded entries that `take_record` has yet to be asked for."""
        return len(self._entries)

    def load_entries(self) -> None:
        """Load the entries that match the models and the batch size."""
        self._file.seek(0)
        # A later entry for the same call replaces an earlier one.
        entries = {(entry.model_name, entry.first_index): entry for entry in _parse_entries(self._file)}
        # A model that never succeeded is misconfigured, so it starts again, and its code may have changed.
        working_names = {entry.model_name for entry in entries.values() if any(entry.record.predictions)}
        for key, entry in entries.items():
            name = entry.model_name
            if name not in working_names:
                continue
            if name not in self._code_hashes:
                self._reject_entry(f"it has the model {name!r}")
            elif entry.batch_size != self._options.batch_size:
                self._reject_entry(f"it has batch_size={entry.batch_size}")
            elif entry.code_hash != self._code_hashes[name] and not self._options.resume:
                self._reject_entry(f"the code of the model {name!r} has changed", _RESUME_HINT)
            else:
                self._entries[key] = entry

    def take_record(
        self, model_name: str, first_index: int, input_count: int, input_hash: str | None
    ) -> CallRecord | None:
        """Return the saved call of `model_name` on the `input_count` inputs from `first_index`, or None."""
        entry = self._entries.pop((model_name, first_index), None)
        if entry is None:
            return None
        if len(entry.record.predictions) != input_count:
            self._reject_entry("it has a different number of inputs")
        elif self._options.resume or (input_hash is not None and input_hash == entry.input_hash):
            return entry.record
        elif input_hash is None:
            self._reject_entry(f"input {first_index} cannot be pickled, so it cannot be compared", _RESUME_HINT)
        else:
            subject = f"input {first_index}" if input_count == 1 else f"the batch at input {first_index}"
            self._reject_entry(f"{subject} differs", _RESUME_HINT)
        return None

    def check_all_taken(self) -> None:
        """Reject the entries that remain after the last input."""
        if self._entries:
            self._reject_entry("it has more inputs")

    def append_record(self, model_name: str, first_index: int, input_hash: str | None, record: CallRecord) -> None:
        """Save `record` so that it survives the death of this process. This method is thread-safe."""
        code_hash = self._code_hashes[model_name]
        entry = _JournalEntry(model_name, code_hash, self._options.batch_size, first_index, input_hash, record)
        # The newline comes first, so that an entry never continues a line that a crash truncated.
        self._file.write(f"\n{json.dumps(entry)}".encode())
        self._file.flush()

    def _reject_entry(self, reason: str, hint: str = "") -> None:
        if not self._options.force:
            raise InputError(
                f"{self.path} holds an unfinished recording that does not match this one: {reason}. {hint}"
                "To discard the outputs that do not match, pass force=True. To keep them, choose another path."
            )


def get_journal_path(trace_path: Path) -> Path:
    """Return the path of the journal of the trace file `trace_path`, which may be a symlink."""
    return Path(os.path.realpath(trace_path) + _JOURNAL_SUFFIX)


@contextmanager
def open_journal(trace_path: Path, options: RecordingOptions) -> Iterator[RecordingJournal]:
    """Lock and load the journal of `trace_path`. On exit, delete it if it is empty or its `is_finished` is set."""
    path = get_journal_path(trace_path)
    with _lock_journal(path):
        file = path.open("a+b")
        journal = RecordingJournal(path, file, options)
        try:
            with file:
                journal.load_entries()
                yield journal
        finally:
            if journal.is_finished or not path.stat().st_size:
                path.unlink()


def hash_inputs(batch: tuple[Any, ...]) -> str | None:
    """Return a hash of the content of `batch` that is equal across processes, or None if it cannot be pickled."""
    try:
        return joblib.hash(batch)
    except Exception:  # Pickling runs the inputs' own code, which can raise any exception.
        return None


@contextmanager
def _lock_journal(path: Path) -> Iterator[None]:
    """Lock the journal `path`. The operating system releases the lock even if the process is killed."""
    lock_path = Path(f"{path}.lock")
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another recording is writing {path}. Wait for it, or choose another path.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_path.unlink()


def _parse_entries(file: BinaryIO) -> Iterator[_JournalEntry]:
    """Yield the entries in `file`, and skip the lines that a crash truncated."""
    for line in file:
        with suppress(ValueError, TypeError):
            entry = _JournalEntry(*json.loads(line))
            yield entry._replace(record=CallRecord(*entry.record))


def _hash_model_code(model: ModelCallable) -> str:
    """Return a hash of the bytecode of `model`. It does not cover the model's state, or the functions that it calls."""
    while isinstance(model, partial):
        model = model.func
    function = inspect.unwrap(model if inspect.isroutine(model) else type(model).__call__)
    return joblib.hash(_describe_code(getattr(function, "__code__", None)))


def _describe_code(value: Any) -> Any:
    """Return a code object or a constant `value` as nested lists, without file names, line numbers and set order."""
    if isinstance(value, CodeType):
        return [value.co_code.hex(), list(value.co_names), [_describe_code(constant) for constant in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
