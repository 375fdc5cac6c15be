"""The executor for a policy from `idkrun plan`: Algorithm 3 of the streams paper, on IDK classifiers.

An IDK classifier returns a label, or None for "I don't know". A failure counts as "I don't know".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from idkrun.streams.output_validation import copy_batch_values, unwrap_scalar
from idkrun.streams.policy import BoundaryTable, Policy
from idkrun.streams.runtime.executor import PolicyExecutor, StreamState
from idkrun.streams.runtime.usage import UsageTracker
from idkrun.streams.sentinels import NONE

_INITIAL_ENTRY_INDEX = -1  # The entry for the first input of a sequence is stored last.


@dataclass
class _BoundaryTableState:
    """The position of one stream in the table.

    Attributes:
        entry_index: The entry for the current input.
        next_entry_index: The entry for the next input. It stays the initial entry if no classifier returns a label.
        idk_model_indices: The classifiers that returned "I don't know" on the current input, in order.
        successful_model: The classifier that returned a label. NONE before that, and again after exploration.
    """

    entry_index: int = _INITIAL_ENTRY_INDEX
    next_entry_index: int = _INITIAL_ENTRY_INDEX
    idk_model_indices: list[int] = field(default_factory=list)
    successful_model: int = NONE


class BoundaryTableExecutor(PolicyExecutor):
    """Runs a `BoundaryTable`. A stream's `rule_state` is a `_BoundaryTableState`."""

    def __init__(self, policy: Policy, table: BoundaryTable, tracker: UsageTracker) -> None:
        super().__init__(policy, tracker)
        model_index_by_name = {name: index for index, name in enumerate(self.model_names)}
        entry_index_by_state = {state: index for index, state in enumerate(table.entry_by_state)}
        entries = (*table.entry_by_state.values(), table.initial_entry)
        # Three lists by entry index. The last maps a boundary classifier to the next entry index.
        self._cascades = [[model_index_by_name[name] for name in entry.cascade] for entry in entries]
        self._probes = [[model_index_by_name[name] for name in entry.probes] for entry in entries]
        self._transitions = [
            {
                model_index_by_name[name]: entry_index_by_state[entry.next_state.get(name, name)]
                for name in entry.cascade + entry.probes
            }
            for entry in entries
        ]
        initial_cascade = self._cascades[_INITIAL_ENTRY_INDEX]
        self.is_stateful = any(cascade != initial_cascade for cascade in self._cascades) or any(self._probes)

    def create_stream(self) -> StreamState:
        return StreamState(_BoundaryTableState())

    def start_input(self, stream: StreamState) -> int:
        with self.tracker.lock:
            self.tracker.input_count += 1
        stream.label = None
        stream.confidence = math.nan
        stream.executed_models = ()
        stream.cost = 0.0
        stream.failures = ()
        entry_index = stream.rule_state.next_entry_index
        stream.rule_state = _BoundaryTableState(entry_index)
        return self._cascades[entry_index][0]

    def observe_output(self, stream: StreamState, model_index: int, output: Any) -> int:
        try:
            stream.label = _validate_idk_output(output)
        except Exception as error:
            return self.observe_failure(stream, model_index, error)
        with self.tracker.lock:
            self.tracker.call_counts[self.model_names[model_index]] += 1
            self.tracker.total_cost += self.model_costs[model_index]
        stream.executed_models += (self.model_names[model_index],)
        stream.cost += self.model_costs[model_index]
        state = stream.rule_state
        if stream.label is not None:
            # This classifier is taken as the boundary, unless `explore_boundary` finds a weaker one.
            state.successful_model = model_index
            state.next_entry_index = self._transitions[state.entry_index][model_index]
            return NONE
        state.idk_model_indices.append(model_index)
        cascade = self._cascades[state.entry_index]
        next_stage = len(state.idk_model_indices)
        return cascade[next_stage] if next_stage < len(cascade) else NONE

    def observe_failure(self, stream: StreamState, model_index: int, error: Exception) -> int:
        stream.failures += (self.tracker.record_failure(self.model_names[model_index], error),)
        return self.observe_output(stream, model_index, None)

    def split_batch_output(self, output: Any, input_count: int) -> list[Any]:
        return copy_batch_values(output, "labels", input_count)

    def explore_boundary(self, stream: StreamState, run_model: Callable[[int], Any]) -> tuple[str, ...]:
        """Search for the boundary of the last input of `stream`, and return the names of the classifiers that ran.

        `run_model` takes a model index and returns that classifier's output on the input.
        """
        state = stream.rule_state
        # By containment, the boundary is in [lowest_candidate, weakest_success].
        lowest_candidate = state.idk_model_indices[-1] + 1 if state.idk_model_indices else 0
        weakest_success = state.successful_model
        state.successful_model = NONE
        executed_models = []
        for model_index in self._probes[state.entry_index]:
            if not lowest_candidate <= model_index < weakest_success:
                continue
            executed_models.append(self.model_names[model_index])
            with self.tracker.lock:
                self.tracker.exploration_cost += self.model_costs[model_index]
            try:
                label = _validate_idk_output(run_model(model_index))
            except Exception as error:
                label = None
                self.tracker.record_failure(self.model_names[model_index], error)
            if label is None:
                lowest_candidate = model_index + 1
            else:
                weakest_success = model_index
                state.next_entry_index = self._transitions[state.entry_index][model_index]
        return tuple(executed_models)


def _validate_idk_output(output: Any) -> Any:
    """Return the label in an IDK classifier's `output`, or None. Raise ValueError for NaN or several values."""
    label = output if output is None or type(output) in (str, int) else unwrap_scalar(output, "label")
    if label != label:
        raise ValueError("it returned NaN")
    return label
