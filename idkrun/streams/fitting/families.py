"""The interface of a policy family, and the objective by which its members are compared.

A family has one hyperparameter, the cost parameter, which sets its mean cost. For each value it gives cross-fitted
rules: one for each fold, fitted without that fold, and then the rule to deploy, fitted in the same way on all rows.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.dtypes import DecisionRule
from idkrun.validation.folds import FOLD_COUNT

BUDGET_RATIO = 1.2  # The largest ratio between consecutive mean costs of a grid.
BUDGET_ROUNDING_FACTOR = 1 + 1e-9  # A cost is within a budget if it exceeds it by rounding error alone.

_MIN_GRID_END = 1e-290  # A geometric grid must be positive, even if all models are free.
_MIN_GRID_START_FRACTION = 1e-8


class PolicyFamily(Protocol):
    """Policies of one type, indexed by a cost parameter.

    Attributes:
        name: The value of the column `plan` in summary.csv.
        cost_parameters: (n_values,) The values that were evaluated, in increasing order.
        costs: (n_values,) The mean cost at each value.
        fold_statistics: (n_values, FOLD_COUNT, 2) The out-of-fold `SelectionObjective.compute_fold_statistics`.
    """

    name: str
    cost_parameters: Floats
    costs: Floats
    fold_statistics: Floats

    def build_rules(self, cost_parameter: float) -> DecisionRule:
        """Return the cross-fitted rules at `cost_parameter`, with FOLD_COUNT + 1 entries."""


@dataclass(frozen=True)
class SelectionObjective:
    """The risk that model selection minimizes: the loss, plus the width that a confidence bound on it will have.

    Attributes:
        prepared_trace: The rows on which policies are compared.
        error_weights: (n_rows,) The loss of an error on each row.
        z_score: The width, in standard deviations of the excess error count.
    """

    prepared_trace: PreparedTrace
    error_weights: Floats
    z_score: float

    def compute_fold_statistics(self, error_mask: Bools) -> Floats:
        """Return (FOLD_COUNT, 2): the loss of `error_mask` (n_rows,), and its rows discordant with the reference."""
        folds = self.prepared_trace.folds
        losses = np.bincount(folds, error_mask * self.error_weights, FOLD_COUNT)
        discordant_counts = np.bincount(folds, error_mask != self.prepared_trace.reference_error_mask, FOLD_COUNT)
        return np.transpose([losses, discordant_counts])

    def compute_risks(self, fold_statistics: Floats) -> Floats:
        """Return the risk (..., FOLD_COUNT + 1) without each fold and then with all, from (..., FOLD_COUNT, 2)."""
        totals = fold_statistics.sum(axis=-2, keepdims=True)
        training_statistics = np.concatenate([totals - fold_statistics, totals], axis=-2).clip(0)
        losses, discordant_counts = np.moveaxis(training_statistics, -1, 0)
        return losses + self.z_score * np.sqrt(discordant_counts + 1)


def find_pareto_front(costs: Floats, errors: Floats) -> Ints:
    """Return the indices, cheapest first, of the points with a lower error than all others that cost no more.

    `costs` and `errors` are (n_points,).
    """
    by_cost = np.lexsort((errors, costs))
    min_cheaper_errors = np.minimum.accumulate(np.append(np.inf, errors[by_cost][:-1]))
    return by_cost[errors[by_cost] < min_cheaper_errors]


def build_geometric_grid(start: float, end: float, max_ratio: float) -> Floats:
    """Return at least two positive values from `start` up to `end`, with consecutive ratios below `max_ratio`."""
    end = max(end, _MIN_GRID_END)
    start = min(max(start, end * _MIN_GRID_START_FRACTION), end)
    return np.geomspace(start, end, int(np.log(end / start) / np.log(max_ratio)) + 2)
