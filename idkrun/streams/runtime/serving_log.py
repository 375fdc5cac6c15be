"""The serving log: a JSON Lines file with one record per input, in the wide layout of a trace."""

import json
import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from idkrun.errors import InputError

DEFAULT_SAMPLE_RATE = 0.01


class ServingLog:
    """Appends records to `path`. Each is one write to a newly opened file, so processes can share and rotate it.

    Attributes:
        path: The absolute path of the file, or None to write no file.
        sample_rate: The probability that an input is audited, which means that it runs every model.
        rng: Draws the audits.
        write_error: Why the last record was lost, or None if it was written.
        overriding_model_name: The model whose label is the answer on an audited input, or None for the policy's label.
    """

    overriding_model_name: str | None = None

    def __init__(self, path: str | os.PathLike[str] | None, sample_rate: float) -> None:
        if not isinstance(sample_rate, int | float) or not 0 <= sample_rate <= 1:
            raise InputError(f"sample_rate is {sample_rate!r}. Pass a fraction from 0 to 1.")
        self.path = None if path is None else Path(path).absolute()
        self.sample_rate = sample_rate
        self.write_error: str | None = None
        self.rng = random.Random()
        try:
            self._append_bytes(b"")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"log_path {str(path)!r} cannot be opened for appending: {error.strerror}.") from None
        except OSError as error:  # A full disk must not prevent a restart.
            self.write_error = str(error)

    def append_record(self, record: dict[str, Any]) -> None:
        """Write `record` as one line. If the file system refuses, the record is lost and `write_error` is set."""
        if self.path is None:
            return
        line = json.dumps(record, separators=(",", ":")) + "\n"
        try:
            self._append_bytes(line.encode())
        except OSError as error:
            self.write_error = str(error)
        else:
            self.write_error = None

    def _append_bytes(self, content: bytes) -> None:
        """Append all of `content`, or else none of it and raise OSError."""
        if self.path is None:
            return
        with self.path.open("ab", buffering=0) as file:
            written_count = file.write(content)
            if written_count < len(content):
                with suppress(OSError):
                    file.truncate(file.tell() - written_count)
                raise OSError(f"only {written_count} of {len(content)} bytes could be written")
