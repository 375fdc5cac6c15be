"""The compiled rule against its reference implementation, and the grid search's kernel against the rule."""

import math

import numpy as np
import pandas as pd
import pytest

from idkrun import fit_policy
from idkrun.streams.evaluation.simulation import simulate_rule
from idkrun.streams.fitting import search
from idkrun.streams.fitting.families import SelectionObjective
from idkrun.streams.fitting.prepared_trace import prepare_trace
from idkrun.streams.fitting.threshold_cascades import ThresholdCascadeFamily, VotingParameters, enumerate_model_orders
from idkrun.streams.rule.dtypes import STATIC_STRATEGY, VOTE_STRATEGY
from idkrun.streams.trace.reading import read_trace
from tests.streams.reference_rule import RecordedOutput, ReferenceCascade
from tests.streams.synthetic_traces import (
    MODEL_SUITE,
    fit_default_policy,
    fit_fusion_policy,
    make_trace_frame,
    serve_trace,
)

FAILURE_RATE = 0.04


def make_drifting_trace_frame(seed):
    """Return a trace with normal inputs, a new class, shuffled inputs, stuck models and a recovery, in that order.

    Every model fails on `FAILURE_RATE` of the inputs.
    """
    stuck_segment = make_trace_frame(500, seed=seed).assign(
        small_prediction=0, small_confidence=0.99, medium_prediction=0, medium_confidence=0.999
    )
    segments = [
        make_trace_frame(400, seed=seed),
        make_trace_frame(200, class_count=4, seed=seed),
        make_trace_frame(250, stay_probability=0, seed=seed),
        stuck_segment,
        make_trace_frame(450, seed=seed + 9),
    ]
    frame = pd.concat(segments, ignore_index=True)
    for name in MODEL_SUITE:
        rng = np.random.default_rng([seed, len(name)])
        frame.loc[rng.random(len(frame)) < FAILURE_RATE, f"{name}_confidence"] = np.nan
    return frame


def fit_policy_with_strategy(strategy, monkeypatch):
    """Return a policy that uses `strategy`, a parameter of the test below."""
    voting_parameters_by_strategy = {
        "vote": VotingParameters(0, 0.4),
        "vote with history in thresholds": VotingParameters(0.7, 0.6, True),
    }
    settings_by_strategy = {
        "hmm": {},
        "hmm that skips inputs": {"max_drop": 0.1},
    }
    if strategy == "fusion":
        return fit_fusion_policy()
    if strategy == "static":
        monkeypatch.setattr(search, "supports_fusion", lambda _: False)
        return fit_policy(make_trace_frame(5000), max_drop=0.03)
    if strategy in voting_parameters_by_strategy:
        monkeypatch.setattr(search, "HMM_HYPERPARAMETER_GRID", [])
        monkeypatch.setattr(search, "VOTING_PARAMETER_GRID", [voting_parameters_by_strategy[strategy]])
        return fit_policy(make_trace_frame(3000), max_drop=0.06, sequential=True)
    return fit_default_policy(**settings_by_strategy[strategy])


def read_recorded_output(row, model_name):
    """Return the output of `model_name` in a trace `row`, or None for a failure."""
    score = row[f"{model_name}_confidence"]
    return None if math.isnan(score) else RecordedOutput(str(row[f"{model_name}_prediction"]), score)


@pytest.mark.parametrize(
    ("strategy", "is_voting", "is_stateful"),
    [
        ("hmm", False, True),
        ("hmm that skips inputs", False, True),
        ("vote", True, True),
        ("vote with history in thresholds", True, True),
        ("static", False, False),
        ("fusion", False, False),
    ],
)
def test_classify_matches_reference_implementation(strategy, is_voting, is_stateful, monkeypatch):
    policy = fit_policy_with_strategy(strategy, monkeypatch)
    assert (policy.rule.voting_cascade is not None) == is_voting
    assert (policy.rule.persistence_test is not None) == is_stateful

    policy = policy.model_copy(update={"output_rates": {}})  # The shift test is outside the rule.
    frame = make_drifting_trace_frame(1)
    reference_cascade = ReferenceCascade(policy)
    answers, usage = serve_trace(policy, frame, convert_label=str)
    for row_index, (answer, row) in enumerate(zip(answers, frame.to_dict("records"), strict=True)):
        outputs = {name: read_recorded_output(row, name) for name in MODEL_SUITE}
        expected_label, expected_confidence, expected_models = reference_cascade.classify(outputs)
        assert answer.label == expected_label, row_index
        assert answer.models == expected_models, row_index
        if expected_label is not None:
            assert answer.confidence == pytest.approx(expected_confidence, abs=1e-4), row_index
    assert any("returned a constant label" in alarm for alarm in usage.alarms)


@pytest.mark.parametrize(
    ("strategy", "voting_parameters"),
    [
        (STATIC_STRATEGY, VotingParameters(0.7)),
        *((VOTE_STRATEGY, parameters) for parameters in search.VOTING_PARAMETER_GRID),
    ],
)
def test_cascade_statistics_match_simulated_rule(strategy, voting_parameters):
    frame = make_trace_frame(600, seed=3).assign(stream=np.arange(600) // 50)
    prepared_trace = prepare_trace(read_trace(frame), None, np.inf, False)
    objective = SelectionObjective(prepared_trace, np.ones(len(prepared_trace)), 0)
    base_rule = prepared_trace.build_base_rule()
    model_orders = enumerate_model_orders(prepared_trace)
    family = ThresholdCascadeFamily(objective, base_rule, strategy, [voting_parameters], model_orders)
    for cost_parameter, fold_statistics in zip(family.cost_parameters, family.fold_statistics, strict=True):
        simulation = simulate_rule(family.build_rules(cost_parameter), prepared_trace.trace, prepared_trace.folds)
        error_mask = simulation.predictions != prepared_trace.target_labels
        assert fold_statistics.tolist() == objective.compute_fold_statistics(error_mask).tolist()
    # The comparison covers several distinct cascades.
    assert len({fold_statistics.sum() for fold_statistics in family.fold_statistics}) > 4
