"""Tests of the Gaussian mixtures and the Bayes-optimal error curve."""

from itertools import product
from statistics import NormalDist

import numpy as np
import pytest

from idkrun.stages.paper.synthetic import MIXTURES, compute_bayes_curve


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("reject_cost", [0, 0.03, 0.1, 0.5])
def test_bayes_curve_matches_exhaustive_search_over_rules(seed, reject_cost):
    joint = np.random.default_rng(seed).dirichlet(np.full(2 * 5 * 3, 0.5)).reshape(2, 5, 3)

    def compute_risk(first_reading, decision):
        if decision != "reject":
            return joint[1 - decision, first_reading].sum()
        second_stage_error = sum(min(joint[:, first_reading, second_reading]) for second_reading in range(3))
        return reject_cost * joint[:, first_reading].sum() + second_stage_error

    rules = product((0, 1, "reject"), repeat=5)  # A rule has a decision for each first reading.
    min_risk = min(sum(compute_risk(reading, decision) for reading, decision in enumerate(rule)) for rule in rules)
    reject_rates, error_rates = compute_bayes_curve(joint)
    assert (error_rates + reject_cost * reject_rates).min() == pytest.approx(min_risk)


def test_bayes_curve_of_gaussian_mixture_ends_at_analytic_error_rates():
    reject_rates, error_rates = compute_bayes_curve(MIXTURES["gaussian"].compute_joint_distribution())
    assert reject_rates[[0, -1]] == pytest.approx([0, 1])
    assert error_rates[0] == pytest.approx(NormalDist().cdf(-1))
    assert error_rates[-1] == pytest.approx(NormalDist().cdf(-(2**0.5)), abs=0.003)  # Quantization adds some error.


@pytest.mark.parametrize("name", MIXTURES)
def test_sample_dataset_matches_class_priors_and_means(name):
    mixture = MIXTURES[name]
    dataset = mixture.sample_dataset(40_000, np.random.default_rng(0))
    for label in (0, 1):
        components = [component for component in mixture.components if component.label == label]
        weights = [component.weight for component in components]
        expected_mean = np.average([component.mean for component in components], axis=0, weights=weights)
        class_mask = dataset.labels == label
        assert class_mask.mean() == pytest.approx(sum(weights), abs=0.01)
        assert dataset.features[class_mask].mean(axis=0) == pytest.approx(expected_mean, abs=0.04)
