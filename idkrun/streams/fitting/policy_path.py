"""Cross-validated model selection along the cost axis, which joins several policy families into one sequence."""

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.streams.evaluation.simulation import SimulationResult, simulate_rule
from idkrun.streams.fitting.families import (
    BUDGET_RATIO,
    BUDGET_ROUNDING_FACTOR,
    PolicyFamily,
    SelectionObjective,
    build_geometric_grid,
)
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.dtypes import DecisionRule
from idkrun.validation.folds import FOLD_COUNT

_KERNEL_BANDWIDTH = 0.3  # Of the Gaussian kernel that smooths the risks, in log-cost.
# Below its lowest cost, the risk of a family is extrapolated as the cost to the power of minus this value.
_EXTRAPOLATION_EXPONENT = 0.2


class PolicyPath:
    """A sequence of policies that is indexed by a budget, which is a target for the mean cost.

    At each budget, a fold uses the family with the lowest risk on the other folds, so selection is cross-fitted too.

    Attributes:
        families: The families to select from.
        budgets: (n_budgets,) An increasing geometric grid over the costs of all families.
    """

    def __init__(self, objective: SelectionObjective, families: list[PolicyFamily]) -> None:
        self.families = families
        self._min_costs = np.array([family.costs[0] for family in families])
        max_cost = max(family.costs[-1] for family in families)
        self.budgets = build_geometric_grid(self._min_costs.min(), max_cost, BUDGET_RATIO)

        log_budgets = np.log(self.budgets)
        kernel = np.exp(-0.5 * ((log_budgets[:, None] - log_budgets) / _KERNEL_BANDWIDTH) ** 2)
        # (n_families, n_budgets, FOLD_COUNT + 1). Only families are compared, so the kernel is not normalized.
        self._smoothed_log_risks = np.array(
            [kernel @ _interpolate_log_risks(objective, family, log_budgets) for family in families]
        )

    def select_families(self, budget: float) -> Ints:
        """Return the index (FOLD_COUNT + 1,) of the family at `budget`: for each fold, and then the one to deploy."""
        nearest_index = np.abs(np.log(self.budgets / budget)).argmin()
        feasible_mask = self._min_costs <= max(budget * BUDGET_ROUNDING_FACTOR, self._min_costs.min())
        return np.where(feasible_mask[:, None], self._smoothed_log_risks[:, nearest_index], np.inf).argmin(axis=0)

    def build_rules(self, family_index: int, budget: float) -> DecisionRule:
        """Return the cross-fitted rules of `family_index`, at the cost parameter that is interpolated for `budget`."""
        family = self.families[family_index]
        # Of several parameters with the same cost, the last is the safest, so it is the one that keeps that cost.
        strictly_increasing_log_costs = _compute_log_costs(family) - 1e-9 * np.arange(len(family.costs))[::-1]
        log_parameter = np.interp(np.log(budget), strictly_increasing_log_costs, np.log(family.cost_parameters))
        return family.build_rules(float(np.exp(log_parameter)))

    def simulate_out_of_fold(self, budget: float, prepared_trace: PreparedTrace) -> SimulationResult:
        """Decide each input of `prepared_trace` by the rule at `budget`, fitted and selected without its fold."""
        family_by_fold = self.select_families(budget)[:FOLD_COUNT]

        def simulate_family(family_index: int) -> SimulationResult:
            return simulate_rule(self.build_rules(family_index, budget), prepared_trace.trace, prepared_trace.folds)

        first_index, *other_indices = np.unique(family_by_fold)
        result = simulate_family(first_index)
        for family_index in other_indices:
            row_mask = (family_by_fold == family_index)[prepared_trace.folds]
            np.copyto(result.records, simulate_family(family_index).records, where=row_mask)
        return result


def _interpolate_log_risks(objective: SelectionObjective, family: PolicyFamily, log_budgets: Floats) -> Floats:
    """Return the log-risk (n_budgets, FOLD_COUNT + 1) of `family` at each of `log_budgets`."""
    log_costs = _compute_log_costs(family)
    log_risks = np.log(objective.compute_risks(family.fold_statistics) + 1)
    interpolated = np.transpose([np.interp(log_budgets, log_costs, fold_log_risks) for fold_log_risks in log_risks.T])
    return interpolated + np.maximum(log_costs[0] - log_budgets, 0)[:, None] * _EXTRAPOLATION_EXPONENT


def _compute_log_costs(family: PolicyFamily) -> Floats:
    return np.log(np.maximum(family.costs, 1e-300))  # A policy can be free.
