"""The HMM strategy: a forward filter over the class, and greedy model selection by expected impurity reduction.

State `class_index * substate_count + substate` is a latent sub-state of a class. Emission symbol
`class_index * bin_count + bin_index` is a predicted class and a confidence bin. Class `rule.label_count` pools the
labels that the policy does not name.
"""

import math

from idkrun.arrays import Floats
from idkrun.jit import compile_kernel
from idkrun.streams.rule.bit_masks import has_bit
from idkrun.streams.rule.dtypes import MARGIN_FEATURE, Record
from idkrun.streams.rule.models import find_next_prerequisite
from idkrun.streams.sentinels import NONE

# States whose weighted probability is at most this fraction of the impurity are left out of the expected gain.
_MIN_RELATIVE_STATE_WEIGHT = 1e-3
_MIN_STATE_PROBABILITY = 1e-9  # The transition step skips states at or below this.
_PROBABILITY_EPSILON = 1e-9  # Keeps the log-odds of the probabilities 0 and 1 finite.
_MIN_DENOMINATOR = 1e-300

# Reassociation lets LLVM vectorize the sums.
_compile_vectorized_kernel = compile_kernel(_nrt=False, fastmath={"reassoc"})


@_compile_vectorized_kernel
def propagate_belief_state(rule: Record, transitions: Floats, scratch: Floats, state: Record) -> None:
    """Advance `state.belief_state` by one input through `transitions` (n_states, n_states).

    The belief state restarts from the prior if there is no previous label, or if the policy does not name it.
    """
    state_count = len(transitions)
    if not 0 <= state.previous_label < rule.label_count:
        for target in range(state_count):
            state.belief_state[target] = rule.prior[target]
        return
    propagated = scratch[0]
    for target in range(state_count):
        propagated[target] = 0.0
    for source in range(state_count):
        probability = state.belief_state[source]
        if probability > _MIN_STATE_PROBABILITY:
            for target in range(state_count):
                propagated[target] += probability * transitions[source, target]
    for target in range(state_count):
        state.belief_state[target] = propagated[target]


@compile_kernel(_nrt=False)
def update_belief_state(rule: Record, emissions: Floats, state: Record, model_index: int) -> None:
    """Condition `state.belief_state` on the output of `model_index`, by Bayes' rule.

    `emissions` has the shape (n_models, n_states, n_symbols).
    """
    log_odds = state.output_log_odds[model_index]
    bin_index = 0
    while bin_index < rule.bin_count - 1 and log_odds > rule.bin_edges[model_index, bin_index]:
        bin_index += 1
    class_index = min(state.output_labels[model_index], rule.label_count)
    symbol = class_index * rule.bin_count + bin_index

    state_count = emissions.shape[1]
    normalizer = 0.0
    for state_index in range(state_count):
        state.belief_state[state_index] *= emissions[model_index, state_index, symbol]
        normalizer += state.belief_state[state_index]
    for state_index in range(state_count):
        state.belief_state[state_index] /= normalizer


@_compile_vectorized_kernel
def _compute_expected_gain(
    rule: Record, model_emissions: Floats, scratch: Floats, state: Record, min_state_weight: float
) -> float:
    """Return the expected reduction in class-weighted Gini impurity from observing one model's output.

    The impurity of class masses m is sum(m) - sum(m²) / sum(m). An observation splits the masses by symbol and
    conserves their sum, so the gain is the increase in the second term. `model_emissions` has the shape
    (n_states, n_symbols). States with a weighted probability of at most `min_state_weight` are ignored.
    """
    joint_masses = scratch[0]  # Of the current class and each symbol.
    symbol_masses = scratch[1]
    symbol_squared_masses = scratch[2]
    symbol_count = model_emissions.shape[1]
    for symbol in range(symbol_count):
        joint_masses[symbol] = 0.0
        symbol_masses[symbol] = _MIN_DENOMINATOR
        symbol_squared_masses[symbol] = 0.0

    total_mass = 0.0
    total_squared_mass = 0.0
    for class_index in range(rule.label_count + 1):
        class_mass = 0.0
        for state_index in range(class_index * rule.substate_count, (class_index + 1) * rule.substate_count):
            state_weight = rule.class_weights[class_index] * state.belief_state[state_index]
            if state_weight > min_state_weight:
                class_mass += state_weight
                for symbol in range(symbol_count):
                    joint_masses[symbol] += state_weight * model_emissions[state_index, symbol]
        if class_mass:
            total_mass += class_mass
            total_squared_mass += class_mass * class_mass
            for symbol in range(symbol_count):
                symbol_masses[symbol] += joint_masses[symbol]
                symbol_squared_masses[symbol] += joint_masses[symbol] * joint_masses[symbol]
                joint_masses[symbol] = 0.0

    expected_purity = 0.0
    for symbol in range(symbol_count):
        expected_purity += symbol_squared_masses[symbol] / symbol_masses[symbol]
    return expected_purity - total_squared_mass / total_mass


@compile_kernel(_nrt=False)
def _predict_from_belief_state(rule: Record, state: Record) -> float:
    """Store the class with the largest weighted posterior, and its log-odds, in `state`. Return the Gini impurity.

    Only labels that some model has returned in this sequence are candidates. With none, the prediction is NONE.
    """
    total_mass = 0.0
    total_squared_mass = 0.0
    best_mass = 0.0
    best_probability = 0.0
    state.predicted_label = NONE
    for class_index in range(rule.label_count + 1):
        probability = 0.0
        for state_index in range(class_index * rule.substate_count, (class_index + 1) * rule.substate_count):
            probability += state.belief_state[state_index]
        class_mass = probability * rule.class_weights[class_index]
        total_mass += class_mass
        total_squared_mass += class_mass * class_mass
        if class_mass > best_mass and has_bit(state.observed_label_mask, class_index):
            state.predicted_label = class_index
            best_mass = class_mass
            best_probability = probability
    odds = (best_probability + _PROBABILITY_EPSILON) / (1.0 + _PROBABILITY_EPSILON - min(best_probability, 1.0))
    state.confidence_features[MARGIN_FEATURE] = math.log(odds)
    return total_mass - total_squared_mass / total_mass


@compile_kernel(_nrt=False)
def run_hmm_strategy(rule: Record, emissions: Floats, scratch: Floats, state: Record) -> int:
    """Return the model with the largest expected gain per unit of effective cost, or its next prerequisite.

    The result is NONE if no model's gain, multiplied by `rule.impurity_weight`, exceeds its effective cost.
    `state.predicted_label` then holds the prediction, or NONE if the HMM cannot make one. `emissions` has the shape
    (n_models, n_states, n_symbols).
    """
    has_valid_output = state.last_model != NONE
    if has_valid_output and state.output_labels[state.last_model] >= rule.label_count:
        # The HMM has no class for this label.
        state.predicted_label = NONE
        return NONE

    impurity = _predict_from_belief_state(rule, state)
    best_gain_per_cost = 1.0 / rule.impurity_weight
    if not has_valid_output and (state.evaluated_mask != 0 or state.previous_label == NONE):
        # After a failure, or with no previous prediction, some model must run whatever its cost.
        state.predicted_label = NONE
        best_gain_per_cost = -1.0

    min_state_weight = _MIN_RELATIVE_STATE_WEIGHT * impurity
    next_model = NONE
    for model_index in range(rule.model_count):
        candidate_model, effective_cost = find_next_prerequisite(rule, state, model_index)
        required_gain = best_gain_per_cost * effective_cost
        # The impurity is an upper bound on the gain, and is cheaper to test.
        if candidate_model != NONE and impurity > required_gain and effective_cost < math.inf:
            gain = _compute_expected_gain(rule, emissions[model_index], scratch, state, min_state_weight)
            if gain > required_gain:
                next_model = candidate_model
                best_gain_per_cost = gain / max(effective_cost, _MIN_DENOMINATOR)
    return next_model
