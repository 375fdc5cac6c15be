"""Tests of the bundled datasets."""

from typing import NamedTuple

import numpy as np
import pytest

from idkrun import InputError, dataset_path, load_dataset
from idkrun.datasets import DATASETS
from idkrun.stages.preprocessing.staged_table import read_staged_table


class DatasetShape(NamedTuple):
    """The published size of a dataset, and the number of features in each stage."""

    row_count: int
    class_count: int
    majority_class_count: int
    stage_widths: list[int]


EXPECTED_SHAPES = {
    "pima": DatasetShape(768, 2, 500, [6, 2]),
    "mammogram": DatasetShape(830, 2, 427, [3, 1]),
    "heart": DatasetShape(297, 2, 160, [4, 3, 3, 3]),
    "sonar": DatasetShape(208, 2, 111, [6, 60]),
    "landsat": DatasetShape(6435, 6, 1533, [9, 9, 9, 9]),
    "landsat-grey": DatasetShape(6435, 2, 3492, [9, 27]),
    "landsat-grey-3": DatasetShape(6435, 2, 3492, [9, 9, 18]),
    "letter": DatasetShape(20_000, 26, 813, [5, 7, 4]),
}


@pytest.mark.parametrize("name", [name for name, spec in DATASETS.items() if spec.file_name])
def test_dataset_has_published_size_and_stage_widths(name):
    spec = DATASETS[name]
    frame = load_dataset(name)
    staged_table = read_staged_table(dataset_path(name), spec.label_column, spec.stages, spec.costs)
    class_counts = frame.iloc[:, -1].value_counts()
    shape = DatasetShape(
        row_count=len(frame),
        class_count=len(class_counts),
        majority_class_count=class_counts.max(),
        stage_widths=[len(stage) for stage in staged_table.stages],
    )
    assert shape == EXPECTED_SHAPES[name]


def test_landsat_columns_are_grouped_by_band():
    band_prefixes = [name[:2] for name in load_dataset("landsat").columns[:36]]
    assert band_prefixes == ["b1"] * 9 + ["b2"] * 9 + ["b3"] * 9 + ["b4"] * 9


def test_sonar_coarse_features_are_means_of_ten_bands():
    features = load_dataset("sonar").iloc[:, :66].to_numpy()
    coarse_features = features[:, :6]
    band_means = features[:, 6:].reshape(-1, 6, 10).mean(axis=2)
    np.testing.assert_allclose(coarse_features, band_means, atol=1e-4)


def test_load_dataset_suggests_close_name():
    with pytest.raises(InputError, match="'pima'"):
        load_dataset("pime")
