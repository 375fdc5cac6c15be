"""Measurement of the time of a function call, and of the time and peak memory of a process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_LAUNCHER_PATH = Path(__file__).with_name("launcher.py")
_BATCH_SECONDS = 0.05  # Faster calls are timed in batches of about this duration.
_MAX_TOTAL_SECONDS = 5  # Repetitions are reduced to fit in about this duration.
_TIMER_RESOLUTION_SECONDS = 1e-7
_MAX_STDERR_LENGTH = 2000


class ProcessMeasurement(NamedTuple):
    """The wall-clock time of a command, and the peak resident size of its largest process."""

    seconds: float
    peak_megabytes: float


def time_call(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the minimum seconds per call of `function` after a warm-up, over up to `repeat_count` + 1 timings."""
    function()
    first_seconds = _time_batch(function, call_count=1)
    estimated_seconds = max(first_seconds, _TIMER_RESOLUTION_SECONDS)
    call_count = max(1, int(_BATCH_SECONDS / estimated_seconds))
    batch_count = min(repeat_count, int(_MAX_TOTAL_SECONDS / estimated_seconds))
    batch_seconds = [_time_batch(function, call_count) for _ in range(batch_count)]
    return min([first_seconds, *batch_seconds])


def _time_batch(function: Callable[[], object], call_count: int) -> float:
    """Return the mean seconds of `call_count` consecutive calls of `function`."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start_time) / call_count


def measure_command(
    arguments: Sequence[object], repeat_count: int = 1, expected_status: int = 0, **environment: str
) -> ProcessMeasurement:
    """Run `idkrun` with `arguments` `repeat_count` times, and return the fastest run. See `measure_process`."""
    command = [Path(sys.executable).with_name("idkrun"), *arguments]
    return min(measure_process(command, expected_status, **environment) for _ in range(repeat_count))


def measure_program(source: str, *arguments: object) -> ProcessMeasurement:
    """Run the Python `source` with `arguments` in a new interpreter. See `measure_process`."""
    return measure_process([sys.executable, "-c", source, *arguments])


def measure_process(command: Sequence[object], expected_status: int = 0, **environment: str) -> ProcessMeasurement:
    """Run `command` with the additional `environment` variables, and return its time and peak memory.

    The working directory is empty, so that there is no earlier run to resume. Paths in `command` must be absolute.
    Raise `RuntimeError` if the exit status is not `expected_status`.
    """
    with tempfile.TemporaryDirectory() as working_directory, tempfile.TemporaryFile() as stderr_file:
        measurement_path = Path(working_directory, ".measured")
        launcher_command = [sys.executable, "-S", _LAUNCHER_PATH, measurement_path, *command]
        process = subprocess.run(
            [str(argument) for argument in launcher_command],
            cwd=working_directory,
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
        )
        if process.returncode != expected_status:
            stderr_file.seek(0)
            stderr_tail = stderr_file.read().decode()[-_MAX_STDERR_LENGTH:]
            raise RuntimeError(
                f"{command} exited with status {process.returncode}, expected {expected_status}: {stderr_tail}"
            )
        seconds, peak_megabytes = measurement_path.read_text().split()
    return ProcessMeasurement(float(seconds), float(peak_megabytes))
