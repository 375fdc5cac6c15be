"""State is opt-in, and a trace of independent inputs is fitted as a multiset of requests."""

import numpy as np
import pandas as pd
import pytest

from idkrun import fit_policy
from idkrun.experiments.replay.settings import ReplaySettings
from idkrun.streams.fitting.independent_inputs import order_independent_inputs
from idkrun.streams.trace.reading import read_trace
from tests.streams.synthetic_traces import MODEL_SUITE, make_trace_frame


def round_confidences(frame, decimals):
    return frame.round(dict.fromkeys(frame.filter(like="_confidence"), decimals))


def count_requests(frame):
    return order_independent_inputs(read_trace(frame)).request_ids.max() + 1


@pytest.mark.parametrize(
    ("columns", "settings", "is_stateful"),
    [
        ({}, {}, False),
        ({}, {"sequential": True}, True),
        ({"stream": "a"}, {}, True),
        ({"stream": "a"}, {"independent": True}, False),
    ],
)
def test_policy_is_stateful_only_if_order_is_declared(columns, settings, is_stateful):
    policy = fit_policy(make_trace_frame(1500).assign(**columns), max_drop=0.05, jobs=1, **settings)
    assert (policy.rule.persistence_test is not None) == is_stateful


@pytest.mark.parametrize("decimals", [0, 6])
def test_policy_is_invariant_to_row_order(decimals):
    frame = round_confidences(make_trace_frame(1000), decimals)
    frame["large_time"] = np.random.default_rng(0).uniform(30, 50, len(frame))
    frames = (frame, frame.sort_values("label"), frame.sample(frac=1, random_state=0))
    assert len({fit_policy(rows, max_drop=0.03, jobs=1).to_json() for rows in frames}) == 1


@pytest.mark.parametrize("decimals", [2, 6])
def test_copies_of_request_share_id(decimals):
    frame = round_confidences(make_trace_frame(500, stay_probability=0), decimals)
    assert count_requests(pd.concat([frame] * 6, ignore_index=True)) == pytest.approx(500, rel=0.2)


@pytest.mark.parametrize("model_names", [["small"], list(MODEL_SUITE)])
@pytest.mark.parametrize("decimals", [0, 1, 2, 3, 6])
def test_rows_with_equal_rounded_scores_are_distinct_requests(decimals, model_names):
    model_suite = {name: MODEL_SUITE[name] for name in model_names}
    frame = round_confidences(make_trace_frame(3000, stay_probability=0, model_suite=model_suite), decimals)
    assert count_requests(frame) > 0.95 * len(frame)


@pytest.mark.parametrize(
    ("values", "is_sequential"), [({}, True), ({"independent": False}, True), ({"independent": True}, False)]
)
def test_migrated_settings_keep_serving_order(values, is_sequential):
    assert ReplaySettings.migrate(values, 2)["sequential"] is is_sequential
