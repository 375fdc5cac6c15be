"""The speed of what all commands share: startup, compilation, parallel execution and reading each file format."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun.tables.table import read_table
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison, Timing
from scripts.benchmarks.timing import measure_command, measure_program, time_call

MAKE_RUN_COMMANDS = [["sweep-lambda"], ["overhead"], ["msrc", "--dataset", "pima"]]
LONG_COMMAND = ["msrc", "--dataset", "pima", "--trials", "350"]  # Long enough for startup to be negligible.
ROW_COUNTS = (20_000, 200_000)
USAGE_ERROR_STATUS = 2
READ_PROGRAM = """
import sys
from idkrun.tables.table import read_table
table = read_table(sys.argv[1])
table.parse_features(table.column_names)
"""


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the timings of startup, compilation, `reproduce`, two jobs and each file format."""
    yield Timing("`idkrun --help`", "", *measure_command(["--help"], repeat_count=5))
    measurement = measure_command(["msrc", "--dataest", "pima"], repeat_count=5, expected_status=USAGE_ERROR_STATUS)
    yield Timing("Rejecting an unknown option", "", *measurement)
    yield from _time_compilation()
    yield Timing("`idkrun reproduce --quick`", "default", *measure_command(["reproduce", "--quick"], repeat_count=2))
    yield Timing("`idkrun reproduce`", "default", *measure_command(["reproduce"]))
    yield _compare_job_counts()
    with tempfile.TemporaryDirectory() as directory:
        for row_count in ROW_COUNTS:
            yield from _time_file_formats(Path(directory), row_count)


def _time_compilation() -> Iterator[Timing]:
    """Time the commands of `make run` with an empty and then a warm kernel cache. The difference is compilation."""

    def time_make_run(cache_directory: str) -> float:
        return sum(measure_command(command, NUMBA_CACHE_DIR=cache_directory).seconds for command in MAKE_RUN_COMMANDS)

    with tempfile.TemporaryDirectory() as cache_directory:
        cold_seconds = time_make_run(cache_directory)
        warm_seconds = time_make_run(cache_directory)
    yield Timing("The commands of `make run`, with cached kernels", "default", warm_seconds)
    yield Timing("Kernel compilation in the first `make run`", "default", cold_seconds - warm_seconds)


def _compare_job_counts() -> SpeedComparison:
    """Compare `LONG_COMMAND` at two jobs and at one. The runs alternate, since machine speed drifts over minutes."""
    one_job_seconds = []
    two_job_seconds = []
    for _ in range(2):
        one_job_seconds.append(measure_command([*LONG_COMMAND, "--jobs", 1]).seconds)
        two_job_seconds.append(measure_command([*LONG_COMMAND, "--jobs", 2]).seconds)
    workload = f"`idkrun {' '.join(LONG_COMMAND)} --jobs 2`"
    return SpeedComparison(workload, min(two_job_seconds), "`--jobs 1`", min(one_job_seconds))


def _time_file_formats(directory: Path, row_count: int) -> Iterator[Timing]:
    """Time the reading of one table of `row_count` rows in each format, written to `directory`."""
    rng = np.random.default_rng(row_count)
    frame = pd.DataFrame(rng.normal(size=(row_count, 15)).round(4)).add_prefix("x")
    frame["label"] = rng.choice(["walk", "run", "sit"], row_count)
    write_csv = partial(frame.to_csv, index=False)
    writer_by_format: dict[str, Callable[[Path], object]] = {
        "CSV": write_csv,
        "semicolons, decimal commas, UTF-16": partial(write_csv, sep=";", decimal=",", encoding="utf-16"),
        "space-delimited": partial(write_csv, sep=" "),
        "gzip": partial(write_csv, compression={"method": "gzip", "compresslevel": 1}),
        "Parquet": frame.to_parquet,
        "xlsx": partial(frame.to_excel, index=False, engine="openpyxl"),
        "ARFF": partial(_write_arff, frame),
    }
    # pandas requires this suffix for a workbook. `read_table` detects the format from the content.
    path = directory / "table.xlsx"
    for format_name, writer in writer_by_format.items():
        writer(path)
        peak_megabytes = measure_program(READ_PROGRAM, path).peak_megabytes
        seconds = time_call(partial(_read_all_columns, path), repeat_count=2)
        yield Timing(f"Reading a table: {format_name}", f"{row_count:,} x 16", seconds, peak_megabytes)


def _read_all_columns(path: Path) -> pd.DataFrame:
    table = read_table(path)
    return table.parse_features(table.column_names)


def _write_arff(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame`, whose last column is the label and whose other columns are numeric, to `path` as ARFF."""
    attribute_types = ["numeric"] * (frame.shape[1] - 1) + ["{walk,run,sit}"]
    attributes = "".join(
        f"@attribute {name} {attribute_type}\n" for name, attribute_type in zip(frame, attribute_types, strict=True)
    )
    data = frame.to_csv(index=False, header=False)
    path.write_text(f"@relation synthetic\n{attributes}@data\n{data}")
