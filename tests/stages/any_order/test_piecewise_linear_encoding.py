"""Tests of the networks' input encoding."""

from dataclasses import replace

import numpy as np
import pytest

from idkrun.learners.feature_encoder import NUMERIC_VALUE
from idkrun.stages.any_order.piecewise_linear_encoding import PiecewiseLinearEncoder
from tests.stages.problems import make_dataset


@pytest.fixture(scope="module")
def dataset_and_encoder():
    """A dataset whose label is a threshold on its first, skewed column, and an encoder fitted to it."""
    rng = np.random.default_rng(0)
    signal, noise = np.exp(3 * rng.normal(size=(2, 500)))
    categorical = rng.integers(3, size=500)
    binary = rng.integers(2, size=500)
    constant = np.ones(500)
    missing = np.full(500, np.nan)
    features = np.column_stack([signal, noise, categorical, binary, constant, missing])
    dataset = replace(make_dataset(features, signal > 0.2, range(1, 7)), categorical_mask=np.arange(6) == 2)
    return dataset, PiecewiseLinearEncoder.fit(dataset, rng)


def compute_reference_input(value, encoding, segment):
    """Encode one feature `value` as one network input, without the kernel."""
    if np.isnan(value):
        return 0
    if encoding != NUMERIC_VALUE:
        value = float(value == encoding)
    low, high, low_output, slope = segment
    return np.interp(value, [low, high], [low_output, low_output + slope * (high - low)])


def test_transform_matches_reference_implementation(dataset_and_encoder):
    dataset, encoder = dataset_and_encoder
    unobserved_mask = np.random.default_rng(1).random((40, 6)) < 0.3
    features = np.where(unobserved_mask, np.nan, dataset.features[:40])
    features[0, :2] = [1e300, -1e300]
    input_definitions = list(zip(encoder.source_columns, encoder.encodings, encoder.segments, strict=True))
    expected = [
        [compute_reference_input(row[column], encoding, segment) for column, encoding, segment in input_definitions]
        for row in features
    ]
    np.testing.assert_allclose(encoder.transform(features), expected, atol=1e-5)


def test_encoder_separates_values_across_class_boundary(dataset_and_encoder):
    _, encoder = dataset_and_encoder
    features = np.full((2, 6), np.nan)
    features[:, 0] = [0.17, 0.24]  # Their z-scores are almost equal.
    inputs_below, inputs_above = encoder.transform(features)
    assert np.abs(inputs_above - inputs_below).sum() > 0.5


def test_encoder_scales_down_uninformative_columns(dataset_and_encoder):
    dataset, encoder = dataset_and_encoder
    magnitudes = np.abs(encoder.transform(dataset.features)).max(axis=0)
    signal_magnitude = magnitudes[encoder.source_columns == 0].max()
    noise_magnitude = magnitudes[encoder.source_columns == 1].max()
    assert noise_magnitude < signal_magnitude / 1.3
    assert not magnitudes[encoder.source_columns >= 4].any()  # The constant and the missing column.
