"""Learns a policy while serving: keeps the audited records of the serving log, and refits on them on a schedule.

Every refit is an ordinary `fit_policy`. The data are tested repeatedly, but no test is selected for its result: the
refit times depend only on the input count, and each refit replaces the last, even by the reference alone. The
disagreement rate of a run is then a weighted mean of its policies' rates, and the standard error of a mean is at most
the mean of the standard errors. So in the normal approximation, the run keeps the confidence level of one fit. That
ignores the dependence of the sample rate on earlier fits, so scripts/benchmarks/online.py counts the violations.
"""

import logging
import math
import os
from collections import deque
from collections.abc import Mapping
from typing import Any

lazy import pandas as pd

from idkrun.errors import InputError, suggest_choice
from idkrun.streams.log_columns import AUDITED_COLUMN
from idkrun.streams.policy import ModelSpec, Policy
from idkrun.streams.risk_constraint import DEFAULT_MAX_DROP, RiskConstraint
from idkrun.streams.rule.drift_monitor import MAX_AUDIT_PERIOD
from idkrun.streams.rule.dtypes import KNOT_COUNT
from idkrun.streams.rule_schema import CalibrationCurveSpec, FittedRule, ThresholdCascadeSpec
from idkrun.streams.runtime.serving_log import DEFAULT_SAMPLE_RATE, ServingLog
lazy from idkrun.streams.fitting.fit import fit_policy, parse_fit_settings

_SUPPORTED_SETTINGS = ("max_drop", "min_recall", "confidence", "reference", "independent")

# The first refit follows this many inputs, divided by `max_drop`. At a confidence level of 0.9, 3.9 is the lowest value
# that certifies a policy with one disagreement.
_WARM_UP_FACTOR = 4.0
_MIN_WARM_UP_LENGTH = 40
# The input count grows by this factor between refits, so their number is logarithmic until the interval is capped.
_REFIT_GROWTH_FACTOR = 1.4
_MAX_REFIT_INTERVAL = 100_000
# An audit costs the same under any policy, but the saving from n audits is proportional to the remaining cost times
# 1 / sqrt(n). So the best n grows with this power of the policy's cost, as a fraction of the reference's.
_SAMPLE_RATE_EXPONENT = 2 / 3
_INITIAL_COST_FRACTION = 0.5  # Assumed before the first fit.
# The unused part of the limit is spread over the inputs up to this multiple of the input count at the next refit.
_ALLOWANCE_HORIZON_FACTOR = 2
_MAX_RECORD_COUNT = 10_000  # The newest are kept, which bounds the memory.
_CERTAIN_LOG_ODDS = 20.0  # Of the reference model's agreement with itself.

_logger = logging.getLogger(__name__)


class OnlineLearner(ServingLog):
    """A serving log that also fits policies. `costs` and `settings` are those of `StreamCascade.start_online`.

    Attributes:
        reference_policy: The reference model alone.
    """

    def __init__(
        self, costs: Mapping[str, float], settings: dict[str, Any], path: str | os.PathLike[str] | None
    ) -> None:
        for name in settings:
            if name not in _SUPPORTED_SETTINGS:
                raise InputError(f"start_online has no setting {name!r}. {suggest_choice(name, _SUPPORTED_SETTINGS)}")
        options = parse_fit_settings(settings, "start_online")
        self._max_drop = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
        if self._max_drop == 0:
            raise InputError("start_online: max_drop is 0, which no number of audits can certify. Raise it.")
        reference_name = options.reference or max(costs, key=costs.__getitem__)
        if reference_name not in costs:
            raise InputError(f"reference {reference_name!r} is not in models. {suggest_choice(reference_name, costs)}")
        if costs[reference_name] == 0:
            raise InputError(f"The reference model {reference_name!r} has the cost 0, so no policy can be cheaper.")

        super().__init__(path, sample_rate=1.0)
        self.overriding_model_name = reference_name
        self._costs = dict(costs)
        self._settings = settings | {"reference": reference_name, "independent": True}
        constraint = RiskConstraint(reference=reference_name, max_drop=self._max_drop, confidence=options.confidence)
        self.reference_policy = _build_reference_policy(costs, constraint)
        self._records: deque[dict[str, Any]] = deque(maxlen=_MAX_RECORD_COUNT)
        self._warm_up_length = max(math.ceil(_WARM_UP_FACTOR / self._max_drop), _MIN_WARM_UP_LENGTH)
        self._input_count = 0
        self._previous_refit_count = 0
        self._next_refit_count = self._warm_up_length
        self._cost_fraction = _INITIAL_COST_FRACTION
        self._used_allowance = 0.0  # The number of disagreements that the fits so far have allowed.

    def append_record(self, record: dict[str, Any]) -> None:
        super().append_record(record)
        if record[AUDITED_COLUMN]:
            self._records.append(record)

    def count_new_inputs(self, requested_count: int) -> tuple[int, bool]:
        """Count up to `requested_count` new inputs, stopping at the next refit. The caller serializes these calls.

        Returns:
            The number of inputs that were counted, and whether the caller must refit before it classifies them.
        """
        is_refit_due = self._input_count == self._next_refit_count
        if is_refit_due:
            self._previous_refit_count = self._input_count
            interval = math.ceil((_REFIT_GROWTH_FACTOR - 1) * self._input_count)
            self._next_refit_count += min(interval, _MAX_REFIT_INTERVAL)
        reserved_count = min(requested_count, self._next_refit_count - self._input_count)
        self._input_count += reserved_count
        return reserved_count, is_refit_due

    def refit_policy(self) -> tuple[Policy, float]:
        """Return the policy and the sample rate for the inputs until the next refit."""
        start_count = self._previous_refit_count
        end_count = self._next_refit_count
        sample_rate = self._cost_fraction**_SAMPLE_RATE_EXPONENT * self._warm_up_length / end_count
        sample_rate = max(sample_rate, DEFAULT_SAMPLE_RATE)
        # The reference answered the warm-up and answers the sample, so the other inputs may use their allowance.
        horizon = _ALLOWANCE_HORIZON_FACTOR * end_count
        period_limit = (self._max_drop * horizon - self._used_allowance) / (horizon - start_count)
        records = list(self._records)
        policy = self._fit_records(records, max_drop=min(period_limit / (1 - sample_rate), 1))

        self._cost_fraction = min(policy.expected_cost / self.reference_policy.expected_cost, 1)
        if [model.name for model in policy.models] != [self.overriding_model_name]:
            self._used_allowance += period_limit * (end_count - start_count)
        elif len(records) < _MAX_RECORD_COUNT:
            sample_rate = 1.0  # The reference runs on every input anyway, so an audit adds only the cheap models.
        return policy, sample_rate

    def _fit_records(self, records: list[dict[str, Any]], max_drop: float) -> Policy:
        """Return the policy that `records` certify for `max_drop`, or else the reference alone."""
        try:
            policy = fit_policy(pd.DataFrame(records), jobs=1, **self._settings | {"max_drop": max_drop})
        except InputError as error:
            _logger.warning("The refit on %d audits failed, so the reference answers: %s", len(records), error)
            return self.reference_policy
        rule = policy.rule
        if isinstance(rule, FittedRule) and rule.disagreement_test:
            # The refits also correct for drift, so the drift monitor audits as rarely as it may.
            test = rule.disagreement_test.model_copy(update={"audit_periods": (MAX_AUDIT_PERIOD, MAX_AUDIT_PERIOD)})
            rule = rule.model_copy(update={"disagreement_test": test})
        # A fit considers only the most promising models, but a later one may prefer others.
        used_names = {model.name for model in policy.models}
        unused_models = [
            ModelSpec(name=name, cost=cost) for name, cost in self._costs.items() if name not in used_names
        ]
        return policy.model_copy(update={"rule": rule, "unused_models": unused_models})


def validate_costs(costs: Mapping[str, float], model_names: list[str]) -> dict[str, float]:
    """Return the cost of each of `model_names`, or raise InputError unless `costs` has a valid one for each."""
    if not isinstance(costs, Mapping):
        raise InputError(f"costs has the type {type(costs).__name__}. Pass a dict of costs by model name.")
    cost_by_name = {}
    for name in model_names:
        if name not in costs:
            raise InputError(f"costs has no entry for the model {name!r}. {suggest_choice(name, costs)}")
        try:
            cost_by_name[name] = ModelSpec(name=name, cost=float(costs[name])).cost
        except TypeError, ValueError:
            raise InputError(f"costs[{name!r}] is {costs[name]!r}. Pass a finite number of at least 0.") from None
    return cost_by_name


def _build_reference_policy(costs: Mapping[str, float], constraint: RiskConstraint) -> Policy:
    """Return the policy that runs only `constraint.reference`, and lists the other models of `costs` as unused."""
    specs = {name: ModelSpec(name=name, cost=cost) for name, cost in costs.items()}
    reference = specs.pop(constraint.reference)
    curve = CalibrationCurveSpec(confidences=[1.0] * KNOT_COUNT, log_odds=[_CERTAIN_LOG_ODDS] * KNOT_COUNT)
    cascade = ThresholdCascadeSpec(
        order=[reference.name], thresholds=[], stage_decay=0, confidence_weights=[_CERTAIN_LOG_ODDS, 0, 0, 0]
    )
    rule = FittedRule(labels=[], deadline=None, calibration_curves=[curve], log_odds_offset=0, static_cascade=cascade)
    return Policy(
        models=[reference],
        expected_cost=reference.cost,
        promise=constraint,
        unused_models=list(specs.values()),
        rule=rule,
    )
