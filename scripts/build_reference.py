"""Rebuild results/reference/: the full runs that the manual shows, and the small runs that the tests repeat."""

import shutil
import tempfile
from pathlib import Path

import idkrun

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "results" / "reference"
FULL_RUNS = {
    "papers": {"experiment": "reproduce"},
    "sweep-online": {"experiment": "sweep-lambda", "config": "sweep-online.yaml"},
    "sweep-containment": {"experiment": "sweep-containment"},
    "replay": {"experiment": "replay", "max_drop": 0.05},
}
SMALL_RUNS = {
    "sweep-lambda": {"scenarios": 200, "lambdas": [0, 0.6, 0.9], "policies": ["first", "opt", "learned", "no-explore"]},
    "sweep-classifiers": {"scenarios": 200, "sizes": [2, 6], "dependence": "markov", "deadline": 150},
    "msrc": {"dataset": "pima", "trials": 2},
}


def rebuild_reference_run(name: str, file_patterns: list[str], **run_arguments: object) -> None:
    """Call `idkrun.run(**run_arguments)`, and copy the files that match `file_patterns` to the reference run `name`.

    `idkrun plot` can redraw the other files from these.
    """
    print(name, flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = idkrun.run(out=temporary_directory, **run_arguments).folder
        shutil.rmtree(REFERENCE_DIRECTORY / name, ignore_errors=True)
        for pattern in file_patterns:
            for source_path in output_directory.rglob(pattern):
                destination_path = REFERENCE_DIRECTORY / name / source_path.relative_to(output_directory)
                destination_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source_path, destination_path)


if __name__ == "__main__":
    for name, run_arguments in FULL_RUNS.items():
        rebuild_reference_run(name, ["*.csv", "*.yaml", "*.json", "*.png"], **run_arguments)
    for name, settings in SMALL_RUNS.items():
        rebuild_reference_run(f"small/{name}", ["results.csv", "config.yaml"], experiment=name, **settings)
