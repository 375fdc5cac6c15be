"""Custom cascade policies, loaded from a user's Python file that defines `POLICIES`.

A function defines a tabular policy: it returns the cascade for each previous boundary. A class defines a stateful
policy: it is instantiated once per stream, runs the classifiers through a callback, and may keep any state.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from idkrun.arrays import Bools, Floats
from idkrun.cascades.policies import PolicyEvaluator, StreamPolicy
from idkrun.cascades.scenarios import Scenarios
from idkrun.cascades.simulation import BoundaryStreams
from idkrun.cascades.tabular_policies import TabularPolicy
from idkrun.errors import InputError
from idkrun.experiments.sweeps.settings import is_built_in_policy
from idkrun.runs.user_code import UserCode

_EXPECTED_INTERFACE = (
    'Define POLICIES = {"name": policy}. A policy is a function(costs, success, transitions, previous) that returns a '
    "cascade, or a class with a constructor (costs, success, transitions) and a method classify(run)."
)


@dataclass(frozen=True)
class PolicyFile:
    """A user's policy file, with adapters from its policies to the interfaces of `PolicyEvaluator`."""

    code: UserCode

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the source code at `path`, without executing it."""
        return cls(UserCode.from_file(path, "policy_file", _EXPECTED_INTERFACE))

    def load_policies(self) -> dict[str, TabularPolicy | StreamPolicy]:
        """Execute the file, once per process, and return its adapted policies by name."""
        policies: dict[str, TabularPolicy | StreamPolicy] = {}
        for name, definition in self.code.load_functions("POLICIES", is_built_in_policy).items():
            if _is_stateful_policy(definition):
                policies[name] = partial(self._simulate_stateful_policy, name, definition)
            else:
                policies[name] = TabularPolicy(partial(self._build_policy_table, name, definition))
        return policies

    def _build_policy_table(self, name: str, choose_cascade: Callable[..., Any], scenarios: Scenarios) -> Bools:
        """Call `choose_cascade` for each of `scenarios` and each previous boundary.

        Returns:
            A mask (n_scenarios, n_boundaries, n_classifiers) of the classifiers in each cascade.
        """
        cascade_mask = np.zeros(scenarios.transitions.shape, np.bool_)
        with self.code.convert_errors():
            for scenario_index, classifier_count in enumerate(scenarios.sizes.tolist()):
                scenario_arrays = _get_read_only_arrays(scenarios, scenario_index)
                for previous_boundary in range(classifier_count):
                    return_value = choose_cascade(*scenario_arrays, previous_boundary)
                    cascade = self._validate_cascade(name, return_value, classifier_count)
                    cascade_mask[scenario_index, previous_boundary, cascade] = True
        return cascade_mask

    def _validate_cascade(self, name: str, return_value: Any, classifier_count: int) -> list[int]:
        """Convert the `return_value` of the policy `name` to a list of classifier indices.

        Raise `InputError` unless the indices are non-negative, strictly increasing, and end with the last classifier.
        """
        try:
            cascade = [operator.index(item) for item in return_value]
        except TypeError:
            cascade = []
        last_index = classifier_count - 1
        is_increasing = all(lower < upper for lower, upper in pairwise([-1, *cascade]))
        if not cascade or cascade[-1] != last_index or not is_increasing:
            raise InputError(
                f"{self.code.path}: for {classifier_count} classifiers, policy {name!r} returned "
                f"{cascade or return_value!r:.80}. Return classifier indices in increasing order, ending with "
                f"{last_index}, the deterministic classifier."
            )
        return cascade

    def _simulate_stateful_policy(
        self, name: str, policy_class: Callable[..., Any], evaluator: PolicyEvaluator, streams: BoundaryStreams
    ) -> Floats:
        """Run one instance of `policy_class` on each of `streams`.

        Returns:
            An array (n_scenarios, 3): the sum of response times, and the sum and maximum of total execution times.
        """
        pool = evaluator.best_pool
        scenarios = pool.scenarios
        error_prefix = f"{self.code.path}: policy {name!r}"
        with self.code.convert_errors():
            simulators = []
            for scenario_index, classifier_count in enumerate(scenarios.sizes):
                policy = policy_class(*_get_read_only_arrays(scenarios, scenario_index))
                costs = scenarios.costs[scenario_index, :classifier_count].tolist()
                simulators.append(_StatefulPolicySimulator(error_prefix, policy.classify, costs))
            for boundary_chunk in map(pool.map_boundaries, streams.iter_boundary_chunks()):
                for simulator, boundaries in zip(simulators, boundary_chunk, strict=True):
                    simulator.process_inputs(boundaries.tolist())
        return np.array(
            [
                [simulator.response_time_sum, simulator.execution_time_sum, simulator.max_execution_time]
                for simulator in simulators
            ]
        )


@dataclass
class _StatefulPolicySimulator:
    """Passes the inputs of one stream to a stateful policy, and accumulates the cost of the classifiers that it runs.

    Attributes:
        error_prefix: The file and the policy name, for error messages.
        classify: The policy's `classify` method. Its argument runs one classifier and returns whether it succeeded.
        costs: The execution time of each classifier.
    """

    error_prefix: str
    classify: Callable[[Callable[[int], bool]], object]
    costs: list[float]
    response_time_sum: float = 0.0
    execution_time_sum: float = 0.0
    max_execution_time: float = 0.0

    def process_inputs(self, boundaries: list[int]) -> None:
        """Call `classify` once per input. `boundaries` holds the index of each input's first successful classifier."""
        cost_by_index = dict(enumerate(self.costs))
        last_index = len(self.costs) - 1
        execution_time = 0.0
        response_time: float | None = None  # The execution time at the first success.

        def run_classifier(classifier_index: int) -> bool:
            nonlocal execution_time, response_time
            if classifier_index not in remaining_costs:
                raise ValueError(
                    f"run({classifier_index!r}): the index is out of range, or that classifier has already run. "
                    f"On each input, run each of 0 to {last_index} at most once"
                )
            execution_time += remaining_costs.pop(classifier_index)
            if classifier_index < boundary:
                return False
            if response_time is None:
                response_time = execution_time
            return True

        for boundary in boundaries:  # noqa: B007 (`run_classifier` reads it)
            remaining_costs = cost_by_index.copy()
            execution_time = 0.0
            response_time = None
            self.classify(run_classifier)
            if response_time is None:
                raise InputError(
                    f"{self.error_prefix} returned before any classifier succeeded. In classify, call run until it "
                    f"returns True, as run({last_index}) always does."
                )
            self.response_time_sum += response_time
            self.execution_time_sum += execution_time
            self.max_execution_time = max(self.max_execution_time, execution_time)


def _is_stateful_policy(definition: Callable[..., Any]) -> bool:
    """Return whether `definition` is a class with a `classify` method, or a `functools.partial` of one."""
    if isinstance(definition, partial):
        definition = definition.func
    return hasattr(definition, "classify")


def _get_read_only_arrays(scenarios: Scenarios, scenario_index: int) -> tuple[Floats, Floats, Floats]:
    """Return views of the costs (n,), success probabilities (n,) and transition matrix (n, n) of one scenario."""
    classifier_count = scenarios.sizes[scenario_index]
    costs = scenarios.costs[scenario_index, :classifier_count]
    success = scenarios.success[scenario_index, :classifier_count]
    transitions = scenarios.transitions[scenario_index, :classifier_count, :classifier_count]
    for array in (costs, success, transitions):
        array.flags.writeable = False  # The other policies read the same memory.
    return costs, success, transitions
