"""`MultiStageClassifier` in a fixed order, through its public interface."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from idkrun import InputError, MultiStageClassifier
from tests.stages.clinic import COSTS, STAGES, make_clinic_table, make_numeric_data

TRAIN_TABLE = make_clinic_table()
TEST_TABLE = make_clinic_table(5000, seed=1)  # More rows than one prediction chunk.


def fit_classifier(**parameters):
    return MultiStageClassifier(STAGES, COSTS, **parameters).fit(TRAIN_TABLE, TRAIN_TABLE.outcome)


@pytest.fixture(scope="module", params=["lookahead", "global", "myopic", "utility"])
def model(request):
    return fit_classifier(method=request.param, budget=7)


@parametrize_with_checks(
    [
        MultiStageClassifier([[0], [1]], budget=0.7),
        MultiStageClassifier(method="myopic"),
        MultiStageClassifier(method="global"),
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Folds and samples are drawn by row, as in a random forest."
    },
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_predict_on_demand_acquires_each_stage_once_for_rows_that_reach_it(model):
    calls = []

    def acquire_stage(stage, row_indices):
        calls.append((stage, row_indices.tolist()))
        values = TEST_TABLE.iloc[row_indices][STAGES[stage]]
        row_indices[:] = 0  # The callback may modify its argument.
        return values

    labels = model.predict_on_demand(TEST_TABLE[STAGES[0]], acquire_stage)
    exit_stages = model.exit_stage(TEST_TABLE)
    assert labels.tolist() == model.predict(TEST_TABLE).tolist()
    assert calls == [(stage, np.flatnonzero(exit_stages >= stage).tolist()) for stage in (1, 2)]
    assert 0 < np.mean(exit_stages == 2) < 1


def test_predict_does_not_read_cells_of_unacquired_stages(model):
    exit_stages = model.exit_stage(TEST_TABLE)
    unparsable_table = TEST_TABLE.astype(object)
    unparsable_table.loc[exit_stages < 1, "blood"] = "pending"
    unparsable_table.loc[exit_stages < 2, "scan"] = "pending"
    np.testing.assert_array_equal(model.predict_proba(unparsable_table), model.predict_proba(TEST_TABLE))


def test_predict_is_independent_of_batch_container_and_column_order(model):
    rows = TEST_TABLE[:20]
    expected = model.predict_proba(TEST_TABLE)[:20]
    single_row_results = [model.predict_proba(rows[index : index + 1]) for index in range(20)]
    np.testing.assert_array_equal(np.vstack(single_row_results), expected)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(model.predict_proba(rows.to_numpy().tolist()), expected)
    np.testing.assert_array_equal(model.predict_proba(rows[["blood", "ward", "scan", "age"]]), expected)
    assert model.predict(TEST_TABLE[:0]).shape == (0,)


def test_with_budget_equals_refit_and_leaves_original_unchanged(model):
    original_cost = model.mean_cost(TEST_TABLE)
    cheaper_model = model.with_budget(3)
    refitted_model = fit_classifier(method=model.method, budget=3)
    np.testing.assert_array_equal(cheaper_model.predict_proba(TEST_TABLE), refitted_model.predict_proba(TEST_TABLE))
    assert cheaper_model.budget == 3
    assert model.budget == 7
    assert cheaper_model.mean_cost(TEST_TABLE) < original_cost
    assert model.mean_cost(TEST_TABLE) == original_cost
    assert model.with_budget(1).mean_cost(TEST_TABLE) == 1


@pytest.mark.parametrize("method", ["lookahead", "myopic", "global"])
@pytest.mark.parametrize("has_ties", [False, True], ids=["continuous", "tied"])
def test_budget_holds_on_new_rows(method, has_ties):
    costs = [2, 3, 7]
    budgets = np.array([2, 3, 5, 8, 11])
    costs_by_seed = []
    for seed in range(8):
        X, y = make_numeric_data(2150, seed)
        if has_ties:
            X[:, 0] = X[:, 0].round().clip(-1, 1)
        model = MultiStageClassifier([[0], [1], [2, 3]], costs, method=method).fit(X[:150], y[:150])
        costs_by_seed.append([model.with_budget(budget).mean_cost(X[150:]) for budget in budgets])
    mean_costs = np.mean(costs_by_seed, axis=0)
    assert (mean_costs <= budgets + 0.03 * sum(costs)).all()
    if not has_ties and method != "global":  # These methods have continuous thresholds, so they use the whole budget.
        assert (mean_costs >= budgets - 0.07 * sum(costs)).all()


@pytest.mark.parametrize("method", ["lookahead", "myopic"])
def test_error_cost_selects_near_optimal_operating_point(method):
    model = fit_classifier(method=method)

    def compute_total_cost(candidate, error_cost):
        error_rate = 1 - candidate.score(TEST_TABLE, TEST_TABLE.outcome)
        return candidate.mean_cost(TEST_TABLE) + error_cost * error_rate

    candidates = [model.with_budget(budget) for budget in (1, 3, 5, 8, 11, 15)]
    for error_cost in (0, 10, 80, 1000):
        min_total_cost = min(compute_total_cost(candidate, error_cost) for candidate in candidates)
        assert compute_total_cost(model.with_error_cost(error_cost), error_cost) <= 1.1 * min_total_cost
    assert fit_classifier(method=method, error_cost=1000, budget=2).mean_cost(TEST_TABLE) < 2.5


def test_default_target_acquires_all_stages_unless_error_increases():
    assert fit_classifier().mean_cost(TEST_TABLE) == sum(COSTS)
    X, y = make_numeric_data(400)
    model = MultiStageClassifier([[0, 1, 2], [3]], estimator=[None, DummyClassifier()]).fit(X, y)
    assert model.score(*make_numeric_data(seed=1)) > 0.75


def test_class_weight_reduces_false_negative_rate(model):
    weighted_model = fit_classifier(method=model.method, budget=7, class_weight={"sick": 8})
    sick_rows = TEST_TABLE[TEST_TABLE.outcome == "sick"]
    unweighted_rate = np.mean(model.predict(sick_rows) != "sick")
    weighted_rate = np.mean(weighted_model.predict(sick_rows) != "sick")
    assert weighted_rate < 0.6 * unweighted_rate


@pytest.mark.parametrize("estimator", [LogisticRegression(), RidgeClassifier(), RandomForestClassifier(15)])
def test_custom_estimator_handles_missing_values_and_text(estimator):
    model = fit_classifier(estimator=estimator, budget=9)
    assert model.score(TEST_TABLE, TEST_TABLE.outcome) > 0.82
    assert not hasattr(estimator, "classes_")
    refitted_model = fit_classifier(estimator=estimator, budget=9)
    unpickled_model = pickle.loads(pickle.dumps(model))
    expected = model.predict_proba(TEST_TABLE)
    np.testing.assert_array_equal(refitted_model.predict_proba(TEST_TABLE), expected)
    np.testing.assert_array_equal(unpickled_model.predict_proba(TEST_TABLE), expected)


def test_single_stage_predicts_labels_of_custom_estimator():
    X, y = make_numeric_data(class_count=3)
    labels = MultiStageClassifier(estimator=LogisticRegression()).fit(X, y).predict(X)
    np.testing.assert_array_equal(labels, LogisticRegression().fit(X, y).predict(X))


def test_grid_search_selects_larger_budget():
    search = GridSearchCV(MultiStageClassifier(STAGES, COSTS, method="myopic"), {"budget": [1, 15]}, cv=3)
    search.fit(TRAIN_TABLE, TRAIN_TABLE.outcome)
    assert search.best_params_ == {"budget": 15}
    assert search.best_estimator_.feature_names_in_.tolist() == TRAIN_TABLE.columns.tolist()


def test_predict_on_demand_accepts_flat_nested_and_full_width_values():
    X, y = make_numeric_data()
    stages = [[3, 1], [2], [0]]
    model = MultiStageClassifier(stages, budget=1).fit(X, y)
    expected = model.predict(X)

    def acquire_flat_array(stage, row_indices):
        return X[row_indices, stages[stage][0]]

    def acquire_series(stage, row_indices):
        return pd.Series(acquire_flat_array(stage, row_indices))

    def acquire_nested_list(stage, row_indices):
        return [[value] for value in acquire_flat_array(stage, row_indices)]

    for acquire in (acquire_flat_array, acquire_series, acquire_nested_list):
        np.testing.assert_array_equal(model.predict_on_demand(X[:, stages[0]], acquire), expected)
    np.testing.assert_array_equal(model.predict_on_demand(X, lambda _, row_indices: X[row_indices]), expected)
    with pytest.raises(InputError, match=r"Stage 1 received values of shape \(300, 1\)"):
        model.predict_on_demand(X, lambda *_: X[:, [2]])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"budget": 0.5}, "below the first stage's cost"),
        ({"budget": np.nan}, "finite"),
        ({"budget": True}, "finite"),
        ({"error_cost": -1}, "non-negative"),
        ({"method": "lookahed"}, "Did you mean 'lookahead'"),
        ({"method": "centralized", "budget": 5}, "below 15"),
        ({"rounds": 10**9}, "from 1 to 10,000"),
        ({"random_state": -1}, "from 0"),
        ({"estimator": LinearRegression()}, "scikit-learn classifier"),
        ({"estimator": LogisticRegression}, "scikit-learn classifier"),
        ({"estimator": [LogisticRegression()]}, "one for each stage"),
        ({"estimator": LogisticRegression(), "method": "global"}, "Use 'lookahead'"),
    ],
)
def test_fit_rejects_invalid_parameter(parameters, message):
    with pytest.raises(InputError, match=message):
        fit_classifier(**parameters)


@pytest.mark.parametrize("orient", ["records", "list"])
def test_predict_and_acquire_accept_dicts(model, orient):
    rows = TEST_TABLE[:40]
    expected = model.predict(rows).tolist()

    def acquire_dict(stage, row_indices):
        return rows.iloc[row_indices][STAGES[stage]].to_dict(orient)

    assert model.predict(rows.to_dict(orient)).tolist() == expected
    assert model.predict(rows.iloc[0].to_dict()).tolist() == expected[:1]
    assert model.predict_on_demand(rows, acquire_dict).tolist() == expected


def test_predict_rejects_datetime_and_duplicate_columns(model):
    with pytest.raises(InputError, match="'age' has dtype datetime"):
        model.predict(TEST_TABLE.assign(age=pd.Timestamp(0)))
    with pytest.raises(InputError, match="two columns named 'age'"):
        model.predict(pd.concat([TEST_TABLE, TEST_TABLE.age], axis=1))
