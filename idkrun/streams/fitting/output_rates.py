"""Fits the null hypothesis of the shift test: the range of each event's rate that is consistent with the trace."""

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.streams.evaluation.simulation import count_simulated_events, simulate_rule
from idkrun.streams.fitting.monitor_thresholds import compute_cusum
from idkrun.streams.policy import OutputRates
from idkrun.streams.rule.dtypes import OUTPUT_EVENT, DecisionRule
from idkrun.streams.rule.output_shift import SHIFT_THRESHOLD, WINDOW_LENGTH, compute_shift_increments
from idkrun.streams.trace.trace import Trace
from idkrun.validation.blocks import assign_time_blocks
from idkrun.validation.bounds import compute_upper_bound, estimate_design_effect

_CONFIDENCE_LEVEL = 0.999  # High, because each model has dozens of events.
_MAX_TRACE_CUSUM = SHIFT_THRESHOLD / 2  # The weights keep every CUSUM below this on the trace itself.
_STORED_DECIMALS = 6


def fit_output_rates(rule: DecisionRule, trace: Trace, model_indices: list[int]) -> dict[str, OutputRates]:
    """Return the rates of the models at `model_indices` when `rule` runs on `trace`, by name.

    The outputs within a sequence are correlated, so each is weighted by the inverse of the event's design effect.
    """
    simulation = simulate_rule(rule, trace)
    block_counts = count_simulated_events(rule, simulation, assign_time_blocks(trace.sequence_ids))
    event_counts = np.moveaxis(block_counts, 0, -1).astype(float)  # (n_models, EVENT_COUNT, n_blocks)
    output_counts = np.broadcast_to(event_counts[:, OUTPUT_EVENT, None], event_counts.shape)
    max_rates = compute_upper_bound(output_counts, event_counts, confidence_level=_CONFIDENCE_LEVEL)
    min_rates = 1 - compute_upper_bound(output_counts, output_counts - event_counts, confidence_level=_CONFIDENCE_LEVEL)

    window_counts = count_simulated_events(rule, simulation, np.arange(len(trace)) // WINDOW_LENGTH)
    max_cusums = _compute_max_cusums(window_counts, min_rates, max_rates)
    weights = 1 / np.maximum(estimate_design_effect(output_counts, event_counts), max_cusums / _MAX_TRACE_CUSUM)
    return {
        trace.model_names[index]: OutputRates(
            min_rates=min_rates[index].round(_STORED_DECIMALS).tolist(),
            max_rates=max_rates[index].round(_STORED_DECIMALS).tolist(),
            weights=weights[index].round(_STORED_DECIMALS).tolist(),
        )
        for index in model_indices
        if output_counts[index].any()
    }


def _compute_max_cusums(window_counts: Ints, min_rates: Floats, max_rates: Floats) -> Floats:
    """Return the peak (n_models, EVENT_COUNT) of each event's unweighted CUSUMs over `window_counts`.

    `window_counts` is (n_windows, n_models, EVENT_COUNT), and the rates are (n_models, EVENT_COUNT).
    """
    increments = compute_shift_increments(min_rates, max_rates)
    absent_counts = window_counts[..., OUTPUT_EVENT, None] - window_counts
    window_increments = absent_counts[..., None] * increments[..., 0] + window_counts[..., None] * increments[..., 1]
    return compute_cusum(window_increments).max(axis=(0, -1))
