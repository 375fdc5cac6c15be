"""Terminal output: text and tables on standard output, and progress on standard error."""

import io
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import click
lazy from tqdm import tqdm

_NUMERIC_CELL = re.compile(r"[-+]?[\d.]|-?$")  # Starts like a number, or is a placeholder: empty or "-".
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # C0 except newline, DEL, and C1.
_MAX_TEXT_WIDTH = 110
_MAX_PROGRESS_LINES = 10
_MIN_SECONDS_BETWEEN_PROGRESS_LINES = 5
_TERMINAL_PROGRESS_FORMAT = "{desc}: {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
_LINE_PROGRESS_FORMAT = "{desc}: {percentage:.0f}% ({n_fmt}/{total_fmt}), {elapsed} elapsed, {remaining} remaining"


class _ErrorRecordingFile(io.FileIO):
    """A raw output file that records its last write error, since the caller may suppress the exception."""

    write_error: OSError | None = None

    def __init__(self, descriptor: int, display_name: str) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.name = display_name

    @override
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            error.filename = self.name
            self.write_error = error
            raise


@contextmanager
def use_checked_standard_streams() -> Iterator[None]:
    """Replace `sys.stdout` and `sys.stderr` with UTF-8 streams, and raise `OSError` on exit if any write failed.

    The streams are buffered even under PYTHONUNBUFFERED, where Python discards the remainder of a short write.
    """
    raw_files = [_ErrorRecordingFile(1, "Standard output"), _ErrorRecordingFile(2, "Standard error")]
    text_streams = [
        io.TextIOWrapper(io.BufferedWriter(raw_file), "utf-8", "backslashreplace", line_buffering=True)
        for raw_file in raw_files
    ]
    sys.stdout, sys.stderr = text_streams
    try:
        yield
    finally:
        for text_stream, raw_file in zip(text_streams, raw_files, strict=True):
            text_stream.flush()
            if raw_file.write_error:
                raise raw_file.write_error


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with control characters backslash-escaped, so that user data cannot control the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), str(text))


def print_text(text: str) -> None:
    """Print each line of `text` as a paragraph, wrapped to the terminal width."""
    terminal_width = shutil.get_terminal_size(fallback=(_MAX_TEXT_WIDTH, 24)).columns
    width = min(terminal_width, _MAX_TEXT_WIDTH)
    for paragraph in escape_control_characters(text).splitlines():
        click.echo(textwrap.fill(paragraph, width, break_long_words=False, break_on_hyphens=False))


def print_table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under the header `columns`. Numeric columns are right-aligned, and the others left-aligned."""
    text_rows = [[escape_control_characters(cell).replace("\n", " ") for cell in row] for row in [columns, *rows]]
    padded_columns = []
    for column in zip(*text_rows, strict=True):
        is_numeric = all(_NUMERIC_CELL.match(cell) for cell in column[1:])
        width = max(map(len, column))
        padded_columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in column])
    for row in zip(*padded_columns, strict=True):
        click.echo("  ".join(row).rstrip())


def make_progress_bar(total: int | None, description: str, initial: int = 0) -> Any:
    """Return a tqdm progress bar over `total` steps, of which `initial` are already complete.

    If standard error is not a terminal, the bar writes at most one plain line per 10% of progress.
    """
    if sys.stderr.isatty():
        return tqdm(total=total, initial=initial, desc=description, bar_format=_TERMINAL_PROGRESS_FORMAT)

    # A module-level subclass would import tqdm at start-up.
    class LineProgressBar(tqdm):
        """A progress bar for log files, which appends lines and never redraws them."""

        last_reported_decile = 0

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if not self.total:
                return
            decile = _MAX_PROGRESS_LINES * self.n // self.total
            if decile > self.last_reported_decile:
                self.last_reported_decile = decile
                click.echo(str(self), err=True)

        def clear(self, nolock: bool = False) -> None:
            pass

    return LineProgressBar(
        total=total,
        initial=initial,
        desc=description,
        bar_format=_LINE_PROGRESS_FORMAT,
        leave=False,
        mininterval=_MIN_SECONDS_BETWEEN_PROGRESS_LINES,
    )
