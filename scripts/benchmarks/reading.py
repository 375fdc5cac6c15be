"""The speed of reading large CSV and JSON Lines files into typed columns, against pandas and Arrow."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from idkrun.tables.table import read_table
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison
from scripts.benchmarks.timing import time_call

ROW_COUNT = 1_000_000


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield a comparison for each generated table, after verifying that idkrun reads it correctly."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for description, frame in _generate_tables(ROW_COUNT):
            _write_csv(frame, path)
            pd.testing.assert_frame_equal(_read_all_columns(path), frame, check_dtype=False, check_categorical=False)
            yield SpeedComparison(
                workload=f"Reading {ROW_COUNT:,} rows: {description}",
                seconds=time_call(partial(_read_all_columns, path)),
                baseline=f"`read_csv` of pandas {pd.__version__}",
                baseline_seconds=time_call(partial(pd.read_csv, path)),
            )

        # The last table is the trace.
        json_path = path.with_suffix(".jsonl")
        frame.to_json(json_path, orient="records", lines=True)
        pd.testing.assert_frame_equal(_read_all_columns(json_path), frame, check_dtype=False, check_categorical=False)
        yield SpeedComparison(
            workload=f"Reading {ROW_COUNT:,} rows of JSON Lines: {description}",
            seconds=time_call(partial(_read_all_columns, json_path)),
            baseline=f"`json.read_json` of pyarrow {pa.__version__}",
            baseline_seconds=time_call(partial(pyarrow.json.read_json, json_path)),
        )


def _generate_tables(row_count: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield (description, table) pairs, with `row_count` rows in each table."""
    rng = np.random.default_rng(0)

    def sample_labels() -> np.ndarray:
        return rng.choice(["walk", "run", "sit", "stand"], row_count)

    features = pd.DataFrame(rng.normal(size=(row_count, 15))).add_prefix("x")
    yield "15 numbers of 4 decimals and a label", features.round(4).assign(label=sample_labels())
    yield "15 numbers in full precision and a label", features.assign(label=sample_labels())

    trace_columns = {"label": sample_labels()}
    for model_name in ("small", "medium", "large"):
        trace_columns[f"{model_name}_prediction"] = sample_labels()
        trace_columns[f"{model_name}_confidence"] = rng.random(row_count).round(4)
        trace_columns[f"{model_name}_time"] = rng.random(row_count).round(4)
    yield "a trace of 3 models", pd.DataFrame(trace_columns)


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` to `path` in the format of `DataFrame.to_csv`, using pyarrow, which is several times faster."""
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(f"{','.join(frame)}\n".encode())
        pyarrow.csv.write_csv(pa.Table.from_pandas(frame), file, options)


def _read_all_columns(path: Path) -> pd.DataFrame:
    table = read_table(path, required_columns=["label"])
    return table.parse_features(table.column_names)
