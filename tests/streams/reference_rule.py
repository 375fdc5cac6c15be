"""A plain Python implementation of the decision rule in docs/streams-method.md, to test the kernels against.

It reads the stored form of a policy, and supports neither deadlines nor prerequisites.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from idkrun.streams.rule.drift_monitor import (
    AUDIT_RATE_MULTIPLIER,
    DISAGREEMENT_CAP_FACTOR,
    MIN_PERSISTENCE_THRESHOLD,
    MIN_STUCK_OUTPUT_COUNT,
)

GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


class RecordedOutput(NamedTuple):
    """The valid output of one model on one input."""

    label: str
    score: float


class Vote(NamedTuple):
    """A label with its weight, or with its margin over the other labels."""

    label: str | None
    margin: float


NO_VOTE = Vote(None, 0)


class ReferenceCascade:
    """The counterpart of `StreamCascade` for one stream."""

    def __init__(self, policy):
        self.rule = policy.rule
        self.model_names = [model.name for model in policy.models]
        self.monitor = None
        if self.rule.disagreement_test:
            self.monitor = ReferenceDisagreementMonitor(self.rule.disagreement_test, self.model_names)
        self.previous = NO_VOTE
        self.prediction_age = 0
        self.last_output_support = 0
        self.observed_labels = set()
        self.belief_state = None
        self.persistence_cusum = 0
        self.is_fallback_active = False
        # The current input.
        self.outputs = {}
        self.executed_models = []

    def classify(self, outputs):
        """Return the label, its confidence and the executed models.

        `outputs` maps every model's name to its `RecordedOutput`, or to None for a failure.
        """
        self.outputs = outputs
        self.executed_models = []
        self.prediction_age += 1
        is_audit_due = self.monitor is not None and self.monitor.schedule_audit(self.is_fallback_active)
        if not self.rule.persistence_test:
            self.observed_labels = set()
        if self.rule.hmm:
            self.propagate_belief_state()

        strategy, prediction = self.run_strategy()
        label = prediction.label
        valid_models = self.list_valid_models()
        confidence = self.compute_confidence(strategy, prediction, valid_models)
        if self.rule.persistence_test:
            first_label = outputs[valid_models[0]].label if valid_models else None
            self.update_persistence_cusum(label if self.is_fallback_active else first_label)
            self.previous = prediction

        if self.monitor:
            reference = self.rule.disagreement_test.reference_model
            reference_label = outputs[reference].label if outputs[reference] else None
            if (is_audit_due or label is None) and reference not in self.executed_models:
                self.executed_models.append(reference)
            self.monitor.update_stuck_models({name: outputs[name].label for name in valid_models})
            if is_audit_due:
                self.monitor.update_cusum(label, reference_label)
            should_override = label is None or (self.monitor.is_alarm_on and not self.monitor.is_reference_stuck)
            if should_override and reference in self.executed_models and reference_label is not None:
                label = reference_label
                confidence = apply_sigmoid(self.calibrate_score(reference))
        return label, confidence, tuple(self.executed_models)

    def run_strategy(self):
        """Return the stored strategy that made the prediction, and the prediction as a `Vote`."""
        rule = self.rule
        if rule.fusion and (prediction := self.run_fusion_strategy()).label is not None:
            return rule.fusion, prediction
        primary_strategy = rule.hmm or rule.voting_cascade
        is_label_untracked = rule.hmm and self.previous.label not in (None, *rule.labels)
        if primary_strategy and not self.is_fallback_active and not is_label_untracked:
            prediction = self.run_hmm_strategy() if rule.hmm else self.run_threshold_cascade(rule.voting_cascade)
            if prediction.label is not None:
                return primary_strategy, prediction
        return rule.static_cascade, self.run_threshold_cascade(rule.static_cascade)

    def compute_confidence(self, strategy, prediction, valid_models):
        if valid_models:
            log_odds = self.calibrate_score(valid_models[-1])
            is_match = self.outputs[valid_models[-1]].label == prediction.label
            self.last_output_support = log_odds if is_match else -max(log_odds, 0)
            self.prediction_age = 0
        features = [1, prediction.margin, self.last_output_support, math.log1p(self.prediction_age)]
        return apply_sigmoid(np.dot(strategy.confidence_weights, features))

    def list_valid_models(self):
        return [name for name in self.executed_models if self.outputs[name]]

    def calibrate_score(self, model_name):
        curve = self.rule.calibration_curves[self.model_names.index(model_name)]
        return np.interp(self.outputs[model_name].score, curve.confidences, curve.log_odds)

    def get_class_index(self, label):
        labels = self.rule.labels
        return labels.index(label) if label in labels else len(labels)

    def run_model(self, model_name):
        """Return the output of `model_name`. Its first call on an input also updates the belief state."""
        output = self.outputs[model_name]
        if model_name not in self.executed_models:
            self.executed_models.append(model_name)
            hmm = self.rule.hmm
            if output and hmm:
                model_index = self.model_names.index(model_name)
                bin_index = sum(self.calibrate_score(model_name) > np.array(hmm.bin_edges[model_index]))
                symbol = self.get_class_index(output.label) * hmm.bin_count + bin_index
                self.belief_state *= np.array(hmm.emissions[model_index])[:, symbol]
                self.belief_state /= self.belief_state.sum()
                self.observed_labels.add(output.label)
        return output

    def run_threshold_cascade(self, cascade):
        has_history = cascade is self.rule.voting_cascade and self.previous.label is not None
        if has_history and self.prediction_age < cascade.stride:
            return self.previous
        history = Vote(self.previous.label, self.previous.margin * cascade.temporal_decay) if has_history else NO_VOTE
        thresholds_include_history = has_history and cascade.thresholds_include_history
        total = history if thresholds_include_history else NO_VOTE
        has_vote = False
        for model_name, threshold in zip(cascade.order, [*cascade.thresholds, 0], strict=True):
            output = self.run_model(model_name)
            if output:
                if has_vote:
                    total = Vote(total.label, total.margin * cascade.stage_decay)
                weight = max(self.calibrate_score(model_name) + self.rule.log_odds_offset, 0)
                total = combine_votes(total, Vote(output.label, weight))
                has_vote = True
                if total.margin >= threshold:
                    break
        if not has_vote:
            return NO_VOTE
        return total if thresholds_include_history else combine_votes(history, total)

    def run_fusion_strategy(self):
        """Run the fusion strategy, for models that return no probabilities and no auxiliary labels."""
        fusion = self.rule.fusion
        while True:
            valid_models = self.list_valid_models()
            if any(self.outputs[name].label not in fusion.labels for name in valid_models):
                return NO_VOTE
            subset = sum(2 ** fusion.models.index(name) for name in valid_models)
            posterior = self.compute_fusion_posterior(subset, valid_models)
            masses = posterior * fusion.class_weights
            best_class, second_class = np.argsort(-masses[:-1], kind="stable")[:2]
            risk = masses.sum() - masses[best_class]
            context_features = risk * np.eye(len(fusion.labels))[best_class]
            features = [1, risk, math.sqrt(risk), risk**2, masses[second_class], *context_features]
            values = dict(zip(fusion.models, np.dot(fusion.value_weights[subset], features), strict=True))
            best_model = max(values.keys() - self.executed_models, key=values.get, default=None)
            if best_model is None or (valid_models and values[best_model] <= 0):
                break
            self.run_model(best_model)
        if not valid_models:
            return NO_VOTE
        probability = posterior[best_class]
        return Vote(fusion.labels[best_class], math.log((probability + 1e-9) / (1 + 1e-9 - probability)))

    def compute_fusion_posterior(self, subset, valid_models):
        fusion = self.rule.fusion
        logits = fusion.prior_weights[subset] * np.array(fusion.log_prior)
        for name in valid_models:
            slot = fusion.models.index(name)
            label = fusion.labels.index(self.outputs[name].label)
            knots = self.rule.calibration_curves[self.model_names.index(name)].confidences
            normal_score = np.interp(self.outputs[name].score, knots, fusion.knot_normal_scores[slot])
            likelihood = np.dot([1, normal_score], fusion.likelihood_weights[slot][label])
            likelihood[label] += self.calibrate_score(name)
            likelihood_weight, match_weight, *_ = fusion.term_weights[subset][slot]
            logits += likelihood_weight * likelihood
            logits[label] += match_weight
        return softmax(logits)

    def propagate_belief_state(self):
        if self.previous.label in self.rule.labels:
            self.belief_state = self.belief_state @ np.array(self.rule.hmm.transitions)
        else:
            self.belief_state = np.array(self.rule.hmm.prior)

    def run_hmm_strategy(self):
        hmm = self.rule.hmm
        labels = self.rule.labels
        while True:
            valid_models = self.list_valid_models()
            if valid_models and self.outputs[valid_models[-1]].label not in labels:
                return NO_VOTE
            is_model_required = not valid_models and (self.executed_models or self.previous.label is None)
            gain_per_cost = self.compute_gains_per_cost()
            if not gain_per_cost:
                break
            best_model = max(gain_per_cost, key=gain_per_cost.get)
            if gain_per_cost[best_model] <= 1 / hmm.impurity_weight and not is_model_required:
                break
            self.run_model(best_model)

        probabilities = self.belief_state.reshape(-1, hmm.substate_count).sum(axis=1)
        candidates = [index for index, label in enumerate(labels) if label in self.observed_labels]
        if is_model_required or not candidates:
            return NO_VOTE
        best_class = max(candidates, key=lambda index: probabilities[index] * hmm.class_weights[index])
        probability = probabilities[best_class]
        return Vote(labels[best_class], math.log((probability + 1e-9) / (1 + 1e-9 - probability)))

    def compute_gains_per_cost(self):
        """Return the expected impurity reduction per unit of effective cost of each available model, by name."""
        hmm = self.rule.hmm
        state_weights = np.repeat(hmm.class_weights, hmm.substate_count)

        def compute_impurity(state_probabilities):
            class_masses = (state_weights * state_probabilities).reshape(-1, hmm.substate_count).sum(axis=1)
            return class_masses.sum() - class_masses @ class_masses / class_masses.sum()

        significant_mask = state_weights * self.belief_state > 1e-3 * compute_impurity(self.belief_state)
        belief_state = self.belief_state * significant_mask
        gain_per_cost = {}
        for name, emissions, cost in zip(self.model_names, hmm.emissions, hmm.effective_costs, strict=True):
            if name not in self.executed_models and cost < math.inf:
                symbol_likelihoods = np.array(emissions).T
                expected_impurity = sum(compute_impurity(belief_state * row) for row in symbol_likelihoods)
                gain_per_cost[name] = (compute_impurity(belief_state) - expected_impurity) / cost
        return gain_per_cost

    def update_persistence_cusum(self, current_label):
        if self.previous.label is None or current_label is None:
            return
        test = self.rule.persistence_test
        increments = test.increments[self.is_fallback_active][self.get_class_index(self.previous.label)]
        cusum = max(self.persistence_cusum + increments[current_label == self.previous.label], 0)
        self.is_fallback_active = cusum > 0 if self.is_fallback_active else cusum >= test.threshold
        self.persistence_cusum = min(cusum, MIN_PERSISTENCE_THRESHOLD) if self.is_fallback_active else cusum


class ReferenceDisagreementMonitor:
    """The audit schedule, the detection of stuck models, and the disagreement test."""

    def __init__(self, test, model_names):
        self.test = test
        self.max_run_length_by_model = dict(zip(model_names, test.max_run_lengths, strict=True))
        self.input_count = 0
        self.audit_count = 0
        self.last_audit_input = 0
        self.audit_interval = test.audit_periods[0]
        self.cusum = 0
        self.is_alarm_on = False
        # Each model's current run of equal labels: the label, and the inputs on which the model returned it.
        self.run_label_by_model = {}
        self.run_inputs_by_model = {}
        self.stuck_models = set()
        self.stuck_models_at_alarm = set()
        self.reference_run = []
        self.is_reference_stuck = False

    def schedule_audit(self, is_fallback_active):
        """Count a new input, and return whether it is audited."""
        self.input_count += 1
        period = self.test.audit_periods[is_fallback_active]
        if not self.is_alarm_on and self.input_count - self.last_audit_input < min(self.audit_interval, 1.5 * period):
            return False
        self.audit_count += 1
        self.last_audit_input = self.input_count
        self.audit_interval = period * (0.5 + self.audit_count * GOLDEN_RATIO_CONJUGATE % 1)
        if self.cusum:
            self.audit_interval /= AUDIT_RATE_MULTIPLIER
        return True

    def update_stuck_models(self, label_by_model):
        """Extend the runs with `label_by_model`, the strategy's valid outputs on this input."""
        if label_by_model:
            self.stuck_models = set()
        for name, label in label_by_model.items():
            if label != self.run_label_by_model.get(name):
                self.run_label_by_model[name] = label
                self.run_inputs_by_model[name] = []
            run_inputs = self.run_inputs_by_model[name]
            run_inputs.append(self.input_count)
            run_length = self.input_count - run_inputs[0]
            if run_length > self.max_run_length_by_model[name] and len(run_inputs) >= MIN_STUCK_OUTPUT_COUNT:
                self.stuck_models.add(name)
                self.audit_interval = min(self.audit_interval, 1 if self.cusum else run_length / AUDIT_RATE_MULTIPLIER)

    def update_cusum(self, predicted_label, reference_label):
        """Take one step of the test. `reference_label` is None if the reference model failed."""
        test = self.test
        self.reference_run = [label for label in self.reference_run if label == reference_label] + [reference_label]
        is_long_run = len(self.reference_run) > test.max_reference_run_length
        self.is_reference_stuck = is_long_run and self.stuck_models <= {test.reference_model}
        if reference_label is None or self.is_reference_stuck:
            return
        compared_labels = [predicted_label, *(self.run_label_by_model[name] for name in self.stuck_models)]
        is_disagreement = any(label not in (None, reference_label) for label in compared_labels)
        if is_disagreement or not self.stuck_models & self.stuck_models_at_alarm:
            increment = test.increments[0 if is_disagreement else 1]
            self.cusum = min(max(self.cusum + increment, 0), DISAGREEMENT_CAP_FACTOR * test.threshold)
        self.is_alarm_on = self.cusum >= test.threshold / (2 if self.is_alarm_on else 1)
        self.stuck_models_at_alarm = self.stuck_models_at_alarm | self.stuck_models if self.is_alarm_on else set()
        if self.cusum:
            self.audit_interval = min(self.audit_interval, test.audit_periods[0] / AUDIT_RATE_MULTIPLIER)


def combine_votes(earlier, later):
    """Return the winner of two votes and its margin. A tie goes to `later`."""
    if earlier.label == later.label:
        return Vote(earlier.label, earlier.margin + later.margin)
    winner = later if later.margin >= earlier.margin else earlier
    return Vote(winner.label, abs(earlier.margin - later.margin))


def apply_sigmoid(log_odds):
    return 1 / (1 + math.exp(-log_odds))
