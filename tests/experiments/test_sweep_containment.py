"""The `sweep-containment` experiment and its generator of correlated classifiers."""

import re
from itertools import product

import numpy as np
import pytest

from idkrun import InputError
from idkrun.cascades.containment import build_opt_table, generate_correlated_failures, simulate_opt_table
from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.planning import plan_policy
from idkrun.cascades.subsets import encode_failure_sets
from idkrun.experiments import run
from tests.cascades import reference
from tests.experiments.in_memory_runs import compute_results, compute_sweep_results


def compute_containment_results(**settings):
    """Return the results.csv table of `sweep-containment`, indexed by λ, correlation and policy."""
    results = compute_results("sweep-containment", **settings)
    return results.set_index(["lambda", "correlation", "policy"]).sort_index()


@pytest.mark.parametrize(("correlation", "expected_joint_success"), [(1, 0.5), (0.5, 1 / 3), (0, 0.25)])
def test_generate_correlated_failures_matches_marginals_and_correlation(correlation, expected_joint_success):
    """Two standard normals with correlation ρ are both negative with probability 1/4 + arcsin(ρ) / 2π."""
    rng = np.random.default_rng(0)
    success = np.array([0, 0.2, 0.5, 0.5, 1])
    shared_noise = rng.normal(size=50_000)
    classifier_noise = rng.normal(size=(5, 50_000))

    failure_bits = generate_correlated_failures(success, correlation, shared_noise, classifier_noise)

    success_mask = ((failure_bits[:, None] >> np.arange(5)) & 1) == 0
    assert success_mask.mean(axis=0) == pytest.approx(success, abs=0.01)
    assert np.mean(success_mask[:, 2] & success_mask[:, 3]) == pytest.approx(expected_joint_success, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_opt_table_matches_plan_policy(seed):
    rng = np.random.default_rng(seed)
    costs = np.sort(rng.uniform(1, 100, 7))
    success = np.append(np.sort(rng.random(6)), 1)
    outcomes = reference.sample_autocorrelated_outcomes(rng, success[:-1], 0.7, 300)
    plan = plan_policy(costs, success, build_lambda_transitions(success, 0.7))

    actual_times = simulate_opt_table(costs, *build_opt_table(costs, success, 0.7), encode_failure_sets(outcomes))

    assert actual_times == pytest.approx(reference.simulate_plan_on_outcomes(plan, costs, outcomes))


def test_sweep_containment_matches_sweep_lambda_at_correlation_1():
    lambdas = [0, 0.8]
    results = compute_containment_results(correlations=1, lambdas=lambdas, scenarios=100, inputs=5000, logged=50)
    expected_times = compute_sweep_results(lambdas=lambdas, scenarios=100, evaluation="exact")["mean_time"]

    for lambda_value, policy in product(lambdas, ["first", "opt", "oracle"]):
        row = results.loc[lambda_value, 1, policy]
        assert row["mean_time"] == pytest.approx(expected_times[lambda_value, policy], rel=0.005)
        assert row["uncontained"] == 0


def test_joint_planners_save_time_only_with_uncontained_or_dependent_inputs():
    results = compute_containment_results(correlations=[1, 0], lambdas=[0, 0.9], scenarios=60, classifiers=[4, 8])

    saving = results["saving"]
    assert abs(saving[0, 1, "joint"]) < 0.002
    assert saving[0, 0, "joint"] > 0.02
    for correlation in (1, 0):
        assert saving[0, correlation, "joint-routes"] == saving[0, correlation, "joint"]
        assert saving[0.9, correlation, "joint-routes"] > saving[0.9, correlation, "joint"] + 0.04
        assert saving[0.9, correlation].idxmax() == "oracle"


@pytest.mark.parametrize(
    "settings",
    [{}, {"scenarios": 1, "inputs": 1, "logged": 1}, {"wcet": [0, 0], "lambdas": 1, "correlations": 0.5}],
)
def test_sweep_containment_writes_results_and_figure(settings, tmp_path):
    run_result = run("sweep-containment", out=tmp_path, jobs=1, **{"scenarios": 4, **settings})

    results = run_result.tables["results.csv"]
    assert (tmp_path / "sweep-containment.png").exists()
    assert results["mean_time"].notna().all()
    non_exploring_rows = results[results["policy"] != "opt"]
    assert (non_exploring_rows["busy_time"] == non_exploring_rows["mean_time"]).all()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"correlations": [1.5]}, "'correlations' cannot be 1.5"),
        ({"classifiers": [1, 14]}, "'classifiers' cannot be 14"),
        ({"lambdas": [0, 0.1, 0.2, 0.3, 0.4]}, "'lambdas'"),
        ({"scenarios": 10**5, "logged": 10**6, "correlations": np.linspace(0, 1, 50).tolist()}, "core-hours"),
    ],
)
def test_sweep_containment_rejects_invalid_settings(settings, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        compute_containment_results(**settings)
