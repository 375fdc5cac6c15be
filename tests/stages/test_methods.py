"""Sequential inference with each of the paper's methods, and the decision rules of its baselines."""

from dataclasses import replace

import numpy as np
import pytest

from idkrun import InputError
from idkrun.learners.stumps.binning import assign_bins
from idkrun.stages.decisions import STOP
from idkrun.stages.methods import require_method
from idkrun.stages.paper.boosted_stages import convert_to_probabilities
from idkrun.stages.paper.utility import compute_expected_utility
from idkrun.stages.protocols import AcquisitionPolicy, MethodOptions
from tests.stages.problems import make_dataset, make_noisy_sensors

parametrize_paper_methods = pytest.mark.parametrize("method", ["global", "myopic", "utility", "centralized"])


def fit_policy(method, dataset):
    return require_method(method, dataset).fit(dataset, MethodOptions())


def run_reference_inference(policy, operating_point, dataset):
    """Return the lists of class indices and exit stages for `dataset`, computed one row at a time."""
    labels = []
    exit_stages = []
    for row in dataset.features:
        for stage, column_count in enumerate(dataset.cumulative_widths):
            observed_features = row[None, :column_count]
            probabilities, continue_mask = policy.predict_stage(stage, observed_features, np.array([operating_point]))
            if not continue_mask.item():
                labels.append(probabilities.argmax())
                exit_stages.append(stage)
                break
        else:
            raise AssertionError("a row continued past the last stage")
    return labels, exit_stages


@parametrize_paper_methods
def test_batch_inference_matches_reference_implementation(method):
    policy = fit_policy(method, make_noisy_sensors(is_discrete=True))
    test_set = make_noisy_sensors(1, 40, is_discrete=True)
    labels_by_point, exit_stages_by_point = policy.predict_at_operating_points(policy.operating_points, test_set)
    assert set(exit_stages_by_point.ravel()) == ({2} if method == "centralized" else {0, 1, 2})
    for point_index, operating_point in enumerate(policy.operating_points):
        expected_labels, expected_exit_stages = run_reference_inference(policy, operating_point, test_set)
        assert labels_by_point[point_index].tolist() == expected_labels
        assert exit_stages_by_point[point_index].tolist() == expected_exit_stages

        decisions = policy.decide_on_dataset(operating_point, test_set)
        assert decisions.labels.tolist() == expected_labels
        assert decisions.exit_stages.tolist() == expected_exit_stages


@parametrize_paper_methods
def test_one_pass_evaluation_matches_general_evaluation(method):
    policy = fit_policy(method, make_noisy_sensors(is_discrete=True))
    test_set = make_noisy_sensors(1, 40, is_discrete=True)
    actual = policy.evaluate_operating_points(policy.operating_points, test_set)
    expected = AcquisitionPolicy.evaluate_operating_points(policy, policy.operating_points, test_set)
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values)


def test_recommend_next_stages_requests_first_incomplete_stage_that_is_reached():
    dataset = make_noisy_sensors(is_discrete=True)
    policy = fit_policy("myopic", dataset)
    operating_point = np.median(policy.operating_points)
    unacquired_mask = np.zeros(dataset.features.shape, bool)
    unacquired_mask[:, dataset.cumulative_widths[0] :] = True
    features = np.where(unacquired_mask, np.nan, dataset.features)
    _, next_stages = policy.recommend_next_stages(operating_point, dataset.layout, features, unacquired_mask)
    exit_stages = policy.decide_on_dataset(operating_point, dataset).exit_stages
    assert set(next_stages) == {STOP, 1}
    assert next_stages.tolist() == np.where(exit_stages > 0, 1, STOP).tolist()


@parametrize_paper_methods
def test_decide_acquires_each_stage_once_for_rows_that_reach_it(method):
    dataset = make_noisy_sensors(is_discrete=True)
    policy = fit_policy(method, dataset)
    calls = []

    def acquire_stage(stage, row_indices):
        calls.append((stage, row_indices.tolist()))
        return dataset.acquire_stage(stage, row_indices)

    operating_point = policy.operating_points[len(policy.operating_points) // 4]
    exit_stages = policy.decide(operating_point, dataset.layout, len(dataset.labels), acquire_stage).exit_stages
    assert calls == [(stage, np.flatnonzero(exit_stages >= stage).tolist()) for stage in (0, 1, 2)]


@parametrize_paper_methods
@pytest.mark.parametrize("stage_count", [1, 2])
@pytest.mark.parametrize("constant", [7.0, np.nan])
def test_policy_predicts_majority_class_from_constant_features(method, stage_count, constant):
    dataset = make_dataset(np.full((20, stage_count), constant), [0] * 5 + [1] * 15, range(1, stage_count + 1))
    policy = fit_policy(method, dataset)
    labels, _ = policy.predict_at_operating_points(policy.operating_points, dataset)
    assert (labels == 1).all()


def test_myopic_shares_one_threshold_across_stages_with_multiple_classes():
    dataset = make_noisy_sensors(class_count=4)
    policy = fit_policy("myopic", dataset)
    uncertainties = np.empty((2, len(dataset.labels)))
    continue_masks = np.empty(uncertainties.shape, bool)
    for stage in (0, 1):
        probabilities, continue_mask = policy.predict_stage(stage, dataset.features[:, : stage + 1], np.array([0.6]))
        np.testing.assert_allclose(probabilities.sum(axis=2), 1)
        uncertainties[stage] = 1 - probabilities[0].max(axis=1)
        continue_masks[stage] = continue_mask[0]
    assert uncertainties[continue_masks].min() > uncertainties[~continue_masks].max()
    assert continue_masks.mean() == pytest.approx(0.4, abs=0.05)

    test_set = make_noisy_sensors(1, class_count=4)
    labels, _ = policy.predict_at_operating_points(np.array([1.0, 0.0]), test_set)
    first_stage_error, last_stage_error = (labels != test_set.labels).mean(axis=1)
    assert first_stage_error > 0.25
    assert last_stage_error < 0.25


def test_expected_utility_is_expected_change_of_normalized_margin():
    dataset = make_noisy_sensors(stage_count=2, is_discrete=True)
    policy = fit_policy("utility", dataset)
    first_stage, second_stage = policy.stages
    (outcome_model,) = policy.outcome_models
    outcomes = outcome_model.outcomes[:, 0]

    def compute_margin(stage, row):
        return stage.stumps.compute_margins(assign_bins(np.array([row]), stage.edges)).item()

    for first_value in (-1.0, 1.0, 2.0):
        binned_row = assign_bins(np.array([[first_value]]), first_stage.edges)
        outcome_probabilities = convert_to_probabilities(outcome_model.stumps.predict_scores(binned_row))[0]
        first_margin = compute_margin(first_stage, [first_value])
        margin_changes = [abs(first_margin - compute_margin(second_stage, [first_value, value])) for value in outcomes]
        utility = compute_expected_utility(binned_row, first_stage, second_stage, outcome_model).item()
        assert utility == pytest.approx(outcome_probabilities @ margin_changes)

        observed_outcomes = dataset.features[dataset.features[:, 0] == first_value, 1]
        assert outcome_probabilities @ outcomes == pytest.approx(observed_outcomes.mean(), abs=0.4)


def test_utility_treats_missing_value_as_one_outcome():
    dataset = make_noisy_sensors(stage_count=2, is_discrete=True)
    features = dataset.features.copy()
    features[:200, 1] = np.nan
    (outcome_model,) = fit_policy("utility", replace(dataset, features=features)).outcome_models
    assert np.isnan(outcome_model.outcomes).sum() == 1


@pytest.mark.parametrize(
    ("method", "class_count", "message"),
    [("global", 3, "two classes.*myopic"), ("utility", 2, "discrete"), ("globl", 2, "Did you mean 'global'")],
)
def test_require_method_rejects_unknown_or_incompatible_method(method, class_count, message):
    with pytest.raises(InputError, match=message):
        require_method(method, make_noisy_sensors(class_count=class_count))
