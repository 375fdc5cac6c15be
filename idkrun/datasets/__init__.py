"""The bundled datasets, with their stages and acquisition costs. docs/data.md gives the credits.

`--help` lists the datasets, so this module imports pandas lazily.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pandas as pd

from idkrun.errors import InputError, suggest_choice

DATA_DIRECTORY = Path(__file__).with_name("bundled")


@dataclass(frozen=True)
class DatasetSpec:
    """The definition of a bundled dataset.

    Attributes:
        title: The name that reports and figures show.
        file_name: The file in `DATA_DIRECTORY`, or None for a synthetic Gaussian mixture, whose rows are sampled.
        label_column: The column of true labels.
        stages: A column selector for each stage, in the syntax of `--stage`.
        costs: The acquisition cost of each stage.
        positive_label_suffix: If set, the task is binary: 1 for the labels with this suffix, and 0 for the others.
    """

    title: str
    file_name: str | None
    label_column: str
    stages: tuple[str, ...]
    costs: tuple[float, ...]
    positive_label_suffix: str | None = None

    def transform_labels(self, labels: Iterable[Any]) -> list[Any]:
        """Return `labels` binarized by `positive_label_suffix`, or unchanged if that is not set."""
        if not self.positive_label_suffix:
            return list(labels)
        return [int(label.endswith(self.positive_label_suffix)) for label in labels]


DATASETS = {
    "pima": DatasetSpec(
        title="Pima diabetes",
        file_name="pima.csv.gz",
        label_column="diabetes",
        stages=("pregnancies,blood_pressure,skin_thickness,bmi,pedigree,age", "glucose,insulin"),
        costs=(6, 40.39),
    ),
    "mammogram": DatasetSpec(
        title="Mammographic masses",
        file_name="mammogram.csv.gz",
        label_column="severity",
        stages=("shape,margin,density", "birads"),
        costs=(0, 1),
    ),
    "heart": DatasetSpec(
        title="Cleveland heart disease",
        file_name="heart.csv.gz",
        label_column="disease",
        stages=("age,sex,cp,trestbps", "chol,fbs,restecg", "exang,oldpeak,slope", "thalach,thal,ca"),
        costs=(4, 25.87, 89.3, 204.8),
    ),
    "sonar": DatasetSpec(
        title="Sonar (stand-in for the private polyp data)",
        file_name="sonar.csv.gz",
        label_column="object",
        stages=("1-6", "7-66"),
        costs=(0, 1),
    ),
    "landsat": DatasetSpec(
        title="Landsat by band",
        file_name="landsat.csv.gz",
        label_column="soil",
        stages=("1-9", "10-18", "19-27", "28-36"),
        costs=(1, 1, 1, 1),
    ),
    "landsat-grey": DatasetSpec(
        title="Landsat grey soils (stand-in for the private threat data)",
        file_name="landsat.csv.gz",
        label_column="soil",
        stages=("1-9", "10-36"),
        costs=(1, 3),
        positive_label_suffix="grey soil",
    ),
    "landsat-grey-3": DatasetSpec(
        title="Landsat grey soils (stand-in for the private threat data)",
        file_name="landsat.csv.gz",
        label_column="soil",
        stages=("1-9", "10-18", "19-36"),
        costs=(1, 1, 2),
        positive_label_suffix="grey soil",
    ),
    "letter": DatasetSpec(
        title="Letter recognition",
        file_name="letter.csv.gz",
        label_column="letter",
        stages=("1-5", "6-12", "13-16"),
        costs=(1, 1, 1),
    ),
    "gaussian": DatasetSpec(
        title="Two Gaussians, quantized to 20 levels",
        file_name=None,
        label_column="label",
        stages=("x1", "x2"),
        costs=(0, 1),
    ),
    "complementary": DatasetSpec(
        title="Complementary sensors",
        file_name=None,
        label_column="label",
        stages=("x1", "x2"),
        costs=(0, 1),
    ),
}


def dataset_path(name: str) -> Path:
    """Return the path of the bundled dataset `name`. Both `--data` and `pandas.read_csv` can read the file."""
    file_names = {dataset_name: spec.file_name for dataset_name, spec in DATASETS.items() if spec.file_name}
    if name not in file_names:
        raise InputError(f"No bundled dataset file is named {name!r}. {suggest_choice(name, file_names)}")
    return DATA_DIRECTORY / file_names[name]


def load_dataset(name: str) -> pd.DataFrame:
    """Return the bundled dataset `name` as a DataFrame, with the label in the last column."""
    frame = pd.read_csv(dataset_path(name))
    spec = DATASETS[name]
    labels = spec.transform_labels(frame[spec.label_column])
    return frame.assign(**{spec.label_column: labels})
