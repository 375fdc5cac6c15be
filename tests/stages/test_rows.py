"""Groups, sample weights, and the labels and weights that a custom estimator receives."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from idkrun import InputError, MultiStageClassifier
from tests.stages.clinic import make_numeric_data
from tests.validation.test_group_detection import make_patient_visits

STAGES = [[0, 1], [2, 3]]


@pytest.mark.parametrize("has_explicit_groups", [False, True])
def test_fit_on_repeated_visits_matches_fit_on_one_visit_per_patient(has_explicit_groups):
    visit_count = 8
    X, y, patient_ids = make_patient_visits(0, 150, visit_count=visit_count)
    X_test, y_test, _ = make_patient_visits(1, 5000)
    groups = patient_ids if has_explicit_groups else None
    model = MultiStageClassifier(STAGES, [1, 10], budget=5).fit(X, y, groups=groups)
    single_visit_model = MultiStageClassifier(STAGES, [1, 10], budget=5).fit(X[::visit_count], y[::visit_count])

    assert single_visit_model.groups_ is None
    groups_by_patient = model.groups_.reshape(-1, visit_count)
    assert (groups_by_patient == groups_by_patient[:, :1]).all()
    accuracy = model.score(X_test, y_test)
    assert accuracy > single_visit_model.score(X_test, y_test) - 0.02
    assert model.mean_cost(X_test) < 5.6
    mean_confidence = model.predict_proba(X_test).max(axis=1).mean()
    assert mean_confidence < accuracy + 0.05


def test_fit_detects_groups_from_id_column_outside_stages():
    X, y, patient_ids = make_patient_visits(0, 60, visit_count=5, jitter=0.8)
    table = pd.DataFrame(X, columns=list("abcd")).assign(patient=patient_ids, y=y).sample(frac=1, random_state=0)
    model = MultiStageClassifier([["a"], ["c"]], method="myopic").fit(table, table.y)
    assert len(set(model.groups_)) == 60
    assert len(set(zip(model.groups_, table.patient, strict=True))) == 60


@pytest.mark.parametrize(
    "parameters",
    [{}, {"method": "myopic"}, {"estimator": make_pipeline(StandardScaler(), LogisticRegression())}],
    ids=["lookahead", "myopic", "pipeline"],
)
def test_sample_weight_suppresses_mislabeled_majority(parameters):
    X, y = make_numeric_data(600)
    mislabeled_mask = np.arange(600) >= 250
    noisy_labels = np.where(mislabeled_mask, 1 - y, y)
    sample_weight = np.where(mislabeled_mask, 0.02, 1)
    model = MultiStageClassifier(STAGES, **parameters).fit(X, noisy_labels, sample_weight=sample_weight)
    assert model.score(*make_numeric_data(seed=1)) > 0.8


def test_sample_weight_of_zero_drops_row_and_scale_is_irrelevant():
    X, y = make_numeric_data()
    sample_weight = np.where(np.arange(300) < 200, 8, 0)
    weighted_model = MultiStageClassifier(STAGES, budget=0.5).fit(X, y, sample_weight=sample_weight)
    subset_model = MultiStageClassifier(STAGES, budget=0.5).fit(X[:200], y[:200])
    np.testing.assert_allclose(weighted_model.predict_proba(X), subset_model.predict_proba(X))


def test_budget_limits_sample_weighted_mean_cost():
    X, y = make_numeric_data(1500)
    uncertain_mask = np.abs(X[:, :2].sum(axis=1)) < 0.7
    sample_weight = np.where(uncertain_mask, 10, 1)
    model = MultiStageClassifier(STAGES, budget=0.3).fit(X, y, sample_weight=sample_weight)
    assert np.average(model.measured(X)[:, 1], weights=sample_weight) == pytest.approx(0.3, abs=0.04)


def test_custom_estimator_class_weight_refers_to_original_labels():
    X, class_indices = make_numeric_data()
    y = class_indices + 1
    estimator = LogisticRegression(class_weight={1: 20})
    labels = MultiStageClassifier(estimator=estimator).fit(X, y).predict(X)
    np.testing.assert_array_equal(labels, estimator.fit(X, y).predict(X))


class OneVsOneSVC(SVC):
    """An SVC with one score per pair of classes, and no constructor parameter that reveals it."""

    def __init__(self):
        super().__init__(decision_function_shape="ovo")


@pytest.mark.parametrize("class_count", [3, 5])
@pytest.mark.parametrize(
    "estimator", [make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo")), OneVsOneSVC()]
)
def test_one_vs_one_scores_are_not_treated_as_class_scores(estimator, class_count):
    X, y = make_numeric_data(class_count=class_count)
    labels = MultiStageClassifier(estimator=estimator).fit(X, y).predict(X)
    assert np.mean(labels == estimator.fit(X, y).predict(X)) > 0.98


@pytest.mark.parametrize(
    ("fit_arguments", "message"),
    [
        ({"groups": np.arange(5)}, "one for each row"),
        ({"groups": np.zeros(300)}, "only one group"),
        ({"groups": [None, *range(299)]}, "row 0 is missing"),
        ({"sample_weight": -np.ones(300)}, "non-negative"),
        ({"sample_weight": ["a"] * 300}, "Provide a number"),
        ({"sample_weight": np.arange(300)}, "KNeighborsClassifier.*sample_weight"),
    ],
)
def test_fit_rejects_invalid_groups_or_sample_weight(fit_arguments, message):
    model = MultiStageClassifier(STAGES, estimator=KNeighborsClassifier())
    with pytest.raises(InputError, match=message):
        model.fit(*make_numeric_data(), **fit_arguments)
