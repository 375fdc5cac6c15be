"""The threshold cascade strategies: models vote in a fixed order until the vote margin reaches a threshold.

The static cascade classifies every input independently. The voting cascade adds a stride and a decaying vote over
earlier inputs.
"""

from idkrun.jit import compile_kernel
from idkrun.streams.rule.bit_masks import has_bit
from idkrun.streams.rule.dtypes import MARGIN_FEATURE, VOTE_STRATEGY, Record
from idkrun.streams.rule.models import find_next_prerequisite
from idkrun.streams.rule.voting import add_vote
from idkrun.streams.sentinels import FAILED, NONE


@compile_kernel(_nrt=False)
def run_threshold_cascade(rule: Record, state: Record) -> int:
    """Evaluate the cascade of `state.strategy` on the outputs so far, and return the next model to run.

    Each call restarts at the first stage. Stages that failed, or that would exceed the deadline, are skipped. When the
    cascade exits, the result is NONE and `state` holds the margin and the predicted label (NONE if no stage voted).
    """
    strategy = state.strategy
    history_margin = 0.0
    if strategy == VOTE_STRATEGY and state.previous_label != NONE:
        if state.prediction_age < rule.stride and state.evaluated_mask == 0:
            # Between two evaluations, repeat the previous prediction.
            state.predicted_label = state.previous_label
            state.confidence_features[MARGIN_FEATURE] = state.previous_margin
            return NONE
        history_margin = state.previous_margin * rule.temporal_decay

    leading_label = state.previous_label
    margin = history_margin if rule.thresholds_include_history else 0.0
    decay = 1.0  # The stage decay applies between stages, so not to the history.
    has_vote = False
    for stage in range(rule.cascade_lengths[strategy]):
        model_index = rule.cascade_orders[strategy, stage]
        if not has_bit(state.evaluated_mask, model_index):
            next_model, _ = find_next_prerequisite(rule, state, model_index)
            if next_model != NONE:
                return next_model
        elif state.output_labels[model_index] != FAILED:
            weight = max(state.output_log_odds[model_index] + rule.log_odds_offset, 0.0)
            leading_label, margin = add_vote(leading_label, decay * margin, state.output_labels[model_index], weight)
            decay = rule.stage_decays[strategy]
            has_vote = True
            if margin >= rule.thresholds[strategy, stage]:
                break

    if not rule.thresholds_include_history:
        leading_label, margin = add_vote(state.previous_label, history_margin, leading_label, margin)
    state.predicted_label = leading_label if has_vote else NONE
    state.confidence_features[MARGIN_FEATURE] = margin
    return NONE
