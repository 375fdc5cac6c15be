"""The registry of staged methods.

To add a method, list its fit function here and the codec of its policy in `serialization/policy_codecs.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from idkrun.errors import InputError, suggest_choice
from idkrun.stages.any_order.method import cross_fit_any_order, fit_any_order
from idkrun.stages.dataset import StagedDataset
from idkrun.stages.lookahead.method import cross_fit_lookahead, fit_lookahead
from idkrun.stages.lookahead.threshold import cross_fit_threshold, fit_threshold
from idkrun.stages.out_of_fold import CrossValidatedPredictions, OutOfFoldPredictions
from idkrun.stages.paper.centralized import fit_centralized
from idkrun.stages.paper.myopic import fit_myopic
from idkrun.stages.paper.surrogate import fit_global
from idkrun.stages.paper.utility import MAX_OUTCOME_COUNT, find_continuous_stage, fit_utility
from idkrun.stages.protocols import AcquisitionPolicy, MethodOptions


@dataclass(frozen=True)
class MethodSpec:
    """The fit functions and the capabilities of one method.

    Attributes:
        fit: Fits a policy.
        find_incompatibility: Returns the reason why the method does not apply to a dataset, or None if it does.
            `msrc` writes this text to left_out.csv.
        cross_fit: Fits a policy and returns its out-of-fold predictions too. Set only for a method whose fit already
            holds out every row.
        accepts_estimator: Whether the method uses `MethodOptions.estimator`.
        can_classify_at_any_stage: Whether each stage's classifier is valid for all rows, rather than only for the
            rows that exit at that stage.
    """

    fit: Callable[[StagedDataset, MethodOptions], AcquisitionPolicy]
    find_incompatibility: Callable[[StagedDataset], str | None] = lambda _: None
    cross_fit: Callable[[StagedDataset, MethodOptions], tuple[AcquisitionPolicy, OutOfFoldPredictions]] | None = None
    accepts_estimator: bool = False
    can_classify_at_any_stage: bool = True

    def fit_with_out_of_fold_predictions(
        self, dataset: StagedDataset, options: MethodOptions
    ) -> tuple[AcquisitionPolicy, OutOfFoldPredictions]:
        """Return the policy for `dataset` and its out-of-fold predictions, from `cross_fit` or by cross-validation."""
        if self.cross_fit is not None:
            return self.cross_fit(dataset, options)
        policy = self.fit(dataset, options)
        return policy, CrossValidatedPredictions(self.fit, dataset, options, policy.operating_points)


def _find_multiclass_incompatibility(dataset: StagedDataset) -> str | None:
    """Return the reason why a binary method does not apply to `dataset`, or None."""
    if dataset.class_count <= 2:
        return None
    return f"it needs two classes, and there are {dataset.class_count}"


def _find_utility_incompatibility(dataset: StagedDataset) -> str | None:
    """Return the reason why `utility` does not apply to `dataset`, or None."""
    multiclass_reason = _find_multiclass_incompatibility(dataset)
    if multiclass_reason is not None:
        return multiclass_reason
    stage = find_continuous_stage(dataset)
    if stage is None:
        return None
    stage_description = "the second stage" if stage == 1 else "a later stage"
    return (
        f"it needs discrete measurements, and {stage_description} takes more than {MAX_OUTCOME_COUNT} different values"
    )


METHODS: dict[str, MethodSpec] = {
    "global": MethodSpec(fit_global, _find_multiclass_incompatibility, can_classify_at_any_stage=False),
    "myopic": MethodSpec(fit_myopic),
    "utility": MethodSpec(fit_utility, _find_utility_incompatibility),
    "centralized": MethodSpec(fit_centralized, can_classify_at_any_stage=False),
    "lookahead": MethodSpec(fit_lookahead, cross_fit=cross_fit_lookahead, accepts_estimator=True),
    "threshold": MethodSpec(fit_threshold, cross_fit=cross_fit_threshold, accepts_estimator=True),
}
ANY_ORDER_METHODS: dict[str, MethodSpec] = {
    "lookahead": MethodSpec(fit_any_order, cross_fit=cross_fit_any_order),
}
METHODS_BY_ORDER: dict[str, dict[str, MethodSpec]] = {"fixed": METHODS, "any": ANY_ORDER_METHODS}


def require_method(name: str, dataset: StagedDataset, order: str = "fixed") -> MethodSpec:
    """Return the method `name` for `order`. Raise `InputError` if it is unknown or does not apply to `dataset`."""
    if not isinstance(order, str) or order not in METHODS_BY_ORDER:
        raise InputError(f"order: {order!r} is unknown. {suggest_choice(order, METHODS_BY_ORDER)}")
    methods = METHODS_BY_ORDER[order]
    if not isinstance(name, str) or name not in methods | METHODS:
        raise InputError(f"method: {name!r} is unknown. {suggest_choice(name, methods)}")

    reason = methods[name].find_incompatibility(dataset) if name in methods else "it needs the stages in a fixed order"
    if reason is None:
        return methods[name]

    message = f"The method {name!r} does not apply to this table: {reason}."
    if reason == _find_multiclass_incompatibility(dataset):
        message += " Only binary classification is supported."  # scikit-learn's estimator checks match this sentence.
    alternatives = [other_name for other_name, method in methods.items() if not method.find_incompatibility(dataset)]
    raise InputError(f"{message} Choose from: {', '.join(alternatives)}.")
