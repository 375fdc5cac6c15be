"""Build traces of paid prediction services from the data of FrugalML (Chen, Zaharia and Zou, 2020; Apache-2.0).

    python -m scripts.build_service_traces SOURCE OUTPUT_DIRECTORY

SOURCE is the directory `dataset` of https://github.com/lchen001/FrugalML, or a tar archive that contains it. Each of
its subdirectories gives one trace, such as expw.csv. A model's cost is its price for 10,000 calls, in US dollars.
"""

import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from idkrun import storage
from idkrun.tables.writing import format_csv

DIRECTORY_PREFIX = "mlserviceperformance_"


def build_service_trace(directory: Path) -> pd.DataFrame:
    """Return the trace of one task. `directory` has meta.csv, and three files for each model that it lists."""
    columns = {}
    for model_id, service_name, price, *_ in pd.read_csv(directory / "meta.csv").itertuples(index=False):
        true_labels = np.loadtxt(directory / f"Model{model_id}_TrueLabel.txt").astype(int)
        if not np.array_equal(columns.setdefault("label", true_labels), true_labels):
            raise ValueError(f"{directory}: Model{model_id}_TrueLabel.txt differs from that of the first model.")
        model_name = "local" if service_name.startswith("GitHub") else service_name.lower()
        columns[f"{model_name}_prediction"] = np.loadtxt(directory / f"Model{model_id}_PredictedLabel.txt").astype(int)
        columns[f"{model_name}_confidence"] = np.loadtxt(directory / f"Model{model_id}_Confidence.txt")
        columns[f"{model_name}_cost"] = np.full(len(true_labels), price)
    return pd.DataFrame(columns)


def build_service_traces(source: Path) -> dict[str, pd.DataFrame]:
    """Return the trace of each task in the directory or tar archive `source`, by its lowercase name."""
    if source.is_file():
        with TemporaryDirectory() as directory, tarfile.open(source) as archive:
            archive.extractall(directory, filter="data")
            return build_service_traces(Path(directory))
    task_directories = sorted(source.rglob(f"{DIRECTORY_PREFIX}*/"))
    if not task_directories:
        raise ValueError(f"{source} has no directory named {DIRECTORY_PREFIX}*. Pass FrugalML's directory `dataset`.")
    return {path.name.removeprefix(DIRECTORY_PREFIX).lower(): build_service_trace(path) for path in task_directories}


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        sys.exit(__doc__)
    source, output_directory = map(Path, arguments)
    traces = build_service_traces(source)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, trace in traces.items():
        storage.write_file_atomically(output_directory / f"{name}.csv", format_csv(trace))


if __name__ == "__main__":
    main(sys.argv[1:])
