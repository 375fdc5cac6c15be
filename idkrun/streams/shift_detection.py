"""The state of the shift test in `rule.output_shift`, and its alarms. The runtime and `idkrun check` share it."""

import numpy as np

from idkrun.arrays import Ints
from idkrun.streams.policy import Policy
from idkrun.streams.rule.dtypes import DEFERRAL_EVENT, EVENT_COUNT, FIRST_CONFIDENCE_EVENT, FIRST_LABEL_EVENT
from idkrun.streams.rule.output_shift import create_shift_tests, update_shift_tests

# For each alarm code, the events that raise it and what they measure.
_SIGNAL_BY_CODE = {
    "label_shift": (slice(FIRST_LABEL_EVENT, EVENT_COUNT), "label frequencies"),
    "confidence_shift": (slice(FIRST_CONFIDENCE_EVENT, FIRST_LABEL_EVENT), "confidence distribution"),
    "deferral_shift": (slice(DEFERRAL_EVENT, FIRST_CONFIDENCE_EVENT), "deferral rate"),
}


class ShiftDetector:
    """Compares the outputs of the models of `policy` with `policy.output_rates`.

    Attributes:
        message_by_code: The active alarms.
        shifted_model_names: The models that they name.
    """

    def __init__(self, policy: Policy) -> None:
        self._model_names = [model.name for model in policy.models]
        # The minimum rates, maximum rates and weights. A model without stored rates has the weight 0.
        parameters = np.zeros((3, len(policy.models), EVENT_COUNT))
        for model_index, name in enumerate(self._model_names):
            if rates := policy.output_rates.get(name):
                parameters[:, model_index] = rates.min_rates, rates.max_rates, rates.weights
        self._tests = create_shift_tests(*parameters)
        self.message_by_code: dict[str, str] = {}
        self.shifted_model_names: set[str] = set()

    def observe_window(self, event_counts: Ints) -> bool:
        """Consume and zero `event_counts` (n_models, EVENT_COUNT). Return whether the rate of a new event shifted."""
        raised_count, cleared_count = update_shift_tests(self._tests, event_counts)
        if raised_count or cleared_count:
            self._update_messages()
        return raised_count > 0

    def _update_messages(self) -> None:
        self.message_by_code = {}
        self.shifted_model_names = set()
        for code, (events, description) in _SIGNAL_BY_CODE.items():
            model_indices = np.flatnonzero(self._tests["alarms"][:, events].any(axis=(1, 2)))
            names = [self._model_names[index] for index in model_indices]
            if names:
                self.message_by_code[code] = (
                    f"The {description} of {' and '.join(map(repr, names))} changed since the fit."
                )
                self.shifted_model_names.update(names)
