"""Policy families that filter an HMM, and run the model with the largest expected gain per unit of cost."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from idkrun.arrays import Floats
from idkrun.streams.evaluation.evaluation_trace import compute_known_error_mask
from idkrun.streams.evaluation.simulation import simulate_rule
from idkrun.streams.fitting.families import SelectionObjective, build_geometric_grid
from idkrun.streams.fitting.hmm_em import discretize_trace, fit_hmm
from idkrun.streams.rule.dtypes import HMM_STRATEGY, DecisionRule
from idkrun.validation.folds import FOLD_COUNT

_IMPURITY_WEIGHT_RATIO = 2.5  # The largest ratio between consecutive weights.
# At the lowest weight, the cheapest model runs for a reduction in Gini impurity of the first value. At the highest
# weight, the most expensive model runs for a reduction of the second.
_MAX_IMPURITY_REDUCTION = 0.25
_MIN_IMPURITY_REDUCTION = 1e-4

COST_EXPONENT = 0.6
_COST_EXPONENT_WITH_EXCLUSION = 0.8
_MAX_EXCLUDED_MODELS = 2


class HmmHyperparameters(NamedTuple):
    """The capacity and regularization of an HMM.

    Attributes:
        substate_count: The number of latent substates for each label.
        pseudo_count: The strength of the smoothing in `hmm_smoothing.py`.
        likelihood_exponent: The power of each emission probability. A value below 1 allows for correlated errors.
    """

    substate_count: int
    pseudo_count: float
    likelihood_exponent: float


class HmmPolicyFamily:
    """A `PolicyFamily` whose cost parameter is the impurity weight: the cost that one unit of Gini impurity justifies.

    `rules` comes from `fit_hmm_rules`, and `effective_costs` (n_models,) from `iter_effective_costs`. Increasing
    weights are simulated until the mean cost exceeds `max_cost`.
    """

    def __init__(
        self, objective: SelectionObjective, rules: DecisionRule, effective_costs: Floats, max_cost: float
    ) -> None:
        prepared_trace = objective.prepared_trace
        self.name = "belief"
        self._rules = rules._replace(parameters=rules.parameters.copy())
        self._rules.parameters["effective_costs"][:, : len(effective_costs)] = effective_costs

        impurity_weights = build_impurity_weight_grid(effective_costs)
        mean_costs = []
        fold_statistics = []
        for impurity_weight in impurity_weights:
            simulation = simulate_rule(self.build_rules(impurity_weight), prepared_trace.trace, prepared_trace.folds)
            error_mask = compute_known_error_mask(simulation.predictions, prepared_trace.target_labels)
            mean_costs.append(simulation.mean_cost)
            fold_statistics.append(objective.compute_fold_statistics(error_mask))
            if simulation.mean_cost > max_cost:
                break
        self.cost_parameters = impurity_weights[: len(mean_costs)]
        self.costs = np.maximum.accumulate(mean_costs)  # Interpolation needs non-decreasing costs.
        self.fold_statistics = np.array(fold_statistics)

    def build_rules(self, cost_parameter: float) -> DecisionRule:
        """Return the cross-fitted rules with an impurity weight of `cost_parameter`."""
        parameters = self._rules.parameters.copy()
        parameters["impurity_weight"] = cost_parameter
        return self._rules._replace(parameters=parameters)


def build_impurity_weight_grid(effective_costs: Floats) -> Floats:
    """Return increasing impurity weights that span the useful range for `effective_costs` (n_models,)."""
    finite_costs = effective_costs[effective_costs < np.inf]
    return build_geometric_grid(
        finite_costs.min() / _MAX_IMPURITY_REDUCTION,
        finite_costs.max() / _MIN_IMPURITY_REDUCTION,
        _IMPURITY_WEIGHT_RATIO,
    )


def fit_hmm_rules(
    objective: SelectionObjective, fallback_rule: DecisionRule, hyperparameters: HmmHyperparameters
) -> DecisionRule:
    """Return `fallback_rule` with an HMM as its main strategy, fitted without each fold and then on all rows."""
    prepared_trace = objective.prepared_trace
    discretized = discretize_trace(prepared_trace)
    hmms = [
        fit_hmm(
            prepared_trace,
            discretized,
            np.flatnonzero(prepared_trace.folds != fold),
            hyperparameters.substate_count,
            hyperparameters.pseudo_count,
        )
        for fold in range(FOLD_COUNT + 1)  # No row is in the last fold.
    ]
    priors, transitions, emissions = map(np.array, zip(*hmms, strict=True))
    emissions **= hyperparameters.likelihood_exponent
    emissions /= emissions.sum(axis=-1, keepdims=True)

    model_count, edge_count = discretized.bin_edges.shape
    parameters = fallback_rule.parameters.repeat(FOLD_COUNT + 1)
    parameters["strategy"] = HMM_STRATEGY
    parameters["is_stateful"] = True
    parameters["substate_count"] = hyperparameters.substate_count
    parameters["bin_count"] = discretized.bin_count
    parameters["bin_edges"][:, :model_count, :edge_count] = discretized.bin_edges
    parameters["prior"][:, : priors.shape[1]] = priors
    for label in range(prepared_trace.hmm_label_count + 1):
        parameters["class_weights"][:, label] = objective.error_weights[discretized.labels == label].max(initial=1)
    return DecisionRule(parameters, transitions, emissions)


def iter_effective_costs(costs: Floats, prerequisites: tuple[int, ...]) -> Iterator[Floats]:
    """Yield each variant (n_models,) of the increasing `costs` that a policy may divide its expected gains by.

    Gain per unit of cost is myopic: it repeatedly runs a weak model, whose errors are
    correlated, and undervalues an accurate one, whose output informs later inputs too. So the variants compress the
    costs, and exclude the cheapest models unless they are in `prerequisites`.
    """
    yield costs
    yield costs**COST_EXPONENT
    for last_excluded_index in range(min(len(costs) - 1, _MAX_EXCLUDED_MODELS)):
        if last_excluded_index in prerequisites:
            return
        yield np.where(np.arange(len(costs)) <= last_excluded_index, np.inf, costs**_COST_EXPONENT_WITH_EXCLUSION)
