"""A regression model of the cost-to-go of Theorem 1, for all cost weights at once.

The *cost weight* is the Lagrange multiplier of the budget: the loss that is equivalent to one unit of acquisition
cost. The paper's reject cost δ is the cost weight times the next stage's cost. By Equation 11, a row continues
(is rejected) to the next stage if

    risk of predicting now  >  cost weight * next stage's cost + E[loss and weighted costs from the next stage on].

The left side minus the expectation is the *risk reduction*. It is regressed as a fraction of the current risk, at a
few cost weights. A row's *value per cost* (value of information per unit cost) is the cost weight at which both sides
are equal, so the row continues at any lower cost weight. With a constant fraction this reduces to the confidence
threshold of Chow's rule. Boosting starts from there, and stays there if the training set is small.
"""

from dataclasses import dataclass

import numpy as np

from idkrun.arrays import Bools, Floats
from idkrun.jit import compile_kernel
from idkrun.learners.additive import AdditiveModel
from idkrun.learners.early_stopping import BoostingProblem, EarlyStoppingBooster
from idkrun.learners.oblivious_trees import TreeHyperparameters
from idkrun.validation.folds import Split

# Rows with no predicted risk reduction are still ranked by their risk, and continue if acquisition is free.
_MIN_REDUCTION_FRACTION = 0.01
_MIN_STAGE_COST = 1e-200  # Replaces a cost of 0, so that the value per cost stays finite.
PROHIBITIVE_COST_WEIGHT = 1e100  # At this cost weight, only zero-cost stages are acquired.
_MIN_RISK_RANGE = 1e-9  # Risks that span less than this are treated as constant.
_TREE_HYPERPARAMETERS = TreeHyperparameters(
    is_softmax=False, depth=4, learning_rate=0.08, l2_penalty=15.0, subsample_fraction=0.6
)
_MAX_TREE_COUNT = 100


@dataclass(frozen=True)
class CostToGoModel:
    """Predicts the value per cost of continuing from one stage to the next.

    Attributes:
        reduction_model: Maps the cost-to-go features to the fraction of the risk that continuing removes, with one
            output per cost weight.
        cost_weights: Increasing from 0. Above the last one, no row continues beyond the next stage, so the risk
            reduction is constant.
        next_stage_cost: The acquisition cost of the next stage.
    """

    reduction_model: AdditiveModel
    cost_weights: Floats
    next_stage_cost: float

    def __post_init__(self) -> None:
        if self.cost_weights.shape != self.reduction_model.intercepts.shape or not len(self.cost_weights):
            raise ValueError("a cost-to-go model needs at least one cost weight, and one output per cost weight")

    def predict_value_per_cost(self, features: Floats) -> Floats:
        """Return each row's value per cost from `features` (n_encoded + 1, n_rows), whose last entry is the risk."""
        reduction_fractions = self.reduction_model.predict_scores(features)
        return compute_value_per_cost(reduction_fractions, features[-1], self.cost_weights, self.next_stage_cost)


def fit_cost_to_go(
    features: Floats,
    risk_reductions: Floats,
    row_weights: Floats,
    cost_weights: Floats,
    next_stage_cost: float,
    folds: list[Split],
    rng: np.random.Generator,
) -> tuple[CostToGoModel, Floats]:
    """Fit one stage's cost-to-go model: a linear term in the risk, plus boosted trees on the encoded features.

    Args:
        features: The encoded features, then the out-of-fold risk (n_encoded + 1, n_rows).
        risk_reductions: The regression targets (n_rows, n_cost_weights).
        row_weights: (n_rows,).
        cost_weights: The cost weights at which `risk_reductions` were computed (n_cost_weights,).
        next_stage_cost: The acquisition cost of the next stage.
        folds: For early stopping and out-of-fold predictions.
        rng: Subsamples the rows during boosting.

    Returns:
        The model, and each row's out-of-fold value per cost (n_rows,).
    """
    encoded_features = features[:-1]
    risks = features[-1]
    positive_risks = risks + 1e-3 * risks.mean() + 1e-12  # Avoids division by zero.
    reduction_fractions = risk_reductions / positive_risks[:, None]
    regression_weights = row_weights * positive_risks / np.mean(row_weights * positive_risks)

    # Only the risk has a linear coefficient.
    coefficients = np.zeros((len(features), len(cost_weights)))
    coefficients[-1] = _fit_risk_coefficients(reduction_fractions, risks, regression_weights)
    feature_ranges = np.zeros((len(features), 2))
    feature_ranges[-1] = (0, risks.max())
    linear_predictions = np.outer(risks, coefficients[-1])

    # The trees do not split on the risk: among identical rows, the out-of-fold risk leaks the held-out labels.
    residuals = reduction_fractions - linear_predictions
    problem = BoostingProblem(
        encoded_features, residuals, regression_weights, _TREE_HYPERPARAMETERS, max_tree_count=_MAX_TREE_COUNT
    )
    booster = EarlyStoppingBooster(problem, folds, rng)
    trees = booster.refit_trees()
    reduction_model = AdditiveModel(problem.initial_prediction, coefficients, feature_ranges, None, trees)

    out_of_fold_fractions = booster.out_of_fold_predictions + linear_predictions
    value_per_cost = compute_value_per_cost(out_of_fold_fractions, risks, cost_weights, next_stage_cost)
    return CostToGoModel(reduction_model, cost_weights, next_stage_cost), value_per_cost


def _fit_risk_coefficients(reduction_fractions: Floats, risks: Floats, weights: Floats) -> Floats:
    """Return the weighted least-squares slope of each column of `reduction_fractions` on `risks` (n_rows,).

    Slopes are clipped at 0, so that the value per cost increases with the risk.
    """
    if np.ptp(risks) <= _MIN_RISK_RANGE:
        return 0 * reduction_fractions[0]
    centered_risks = risks - np.average(risks, weights=weights)
    sum_of_squares = weights @ np.square(centered_risks)
    slopes = (weights * centered_risks) @ reduction_fractions / sum_of_squares
    return np.maximum(slopes, 0)


@compile_kernel
def compute_value_per_cost(
    reduction_fractions: Floats, risks: Floats, cost_weights: Floats, next_stage_cost: float
) -> Floats:
    """Return, for each row, the lowest cost weight at which the weighted `next_stage_cost` equals the risk reduction.

    The reduction is `risks` (n_rows,) times `reduction_fractions` (n_rows, n_cost_weights). It is interpolated
    linearly between the `cost_weights`, and is constant above the last one.
    """
    cost = max(next_stage_cost, _MIN_STAGE_COST)
    value_per_cost = np.empty(len(risks))
    for row in range(len(risks)):
        net_reduction = 0.0
        for index in range(len(cost_weights)):
            reduction = risks[row] * max(reduction_fractions[row, index], _MIN_REDUCTION_FRACTION)
            previous_net_reduction = net_reduction
            net_reduction = reduction - cost_weights[index] * cost
            value_per_cost[row] = reduction / cost  # The root if the reduction is constant from here on.
            if index > 0 and net_reduction < 0:
                step = cost_weights[index] - cost_weights[index - 1]
                root_offset = step * previous_net_reduction / (previous_net_reduction - net_reduction)
                value_per_cost[row] = cost_weights[index - 1] + root_offset
                break
    return value_per_cost


@compile_kernel
def compute_continue_mask(scores: Floats, grid_thresholds: Floats, operating_points: Floats) -> Bools:
    """Return whether each of `scores` (n_rows,) exceeds each operating point's threshold, as (n_points, n_rows).

    `grid_thresholds` belong to evenly spaced operating points from 0 to 1, to which `operating_points` are rounded up.
    """
    last_index = len(grid_thresholds) - 1
    continue_mask = np.empty((len(operating_points), len(scores)), np.bool_)
    for point in range(len(operating_points)):
        grid_index = int(np.ceil(operating_points[point] * last_index - 1e-9))
        threshold = grid_thresholds[min(max(grid_index, 0), last_index)]
        for row in range(len(scores)):
            continue_mask[point, row] = scores[row] > threshold
    return continue_mask
