"""Planning from outcomes: the static cascade, or a finite-state controller if it is cheaper on held-out rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from idkrun.arrays import Bools, Ints
from idkrun.cascades.finite_state_controller import (
    INITIAL_NODE,
    MIN_INPUT_COUNT,
    ControllerRollout,
    FiniteStateController,
    validate_on_holdout,
)
from idkrun.cascades.outcomes import ClassifierOutcomes
from idkrun.cascades.subsets import NO_CLASSIFIER, encode_failure_sets
from idkrun.cascades.synthesis import (
    Cascade,
    evaluate_cascade_on_outcomes,
    optimal_cascade,
    optimize_cascade_on_outcomes,
)
from idkrun.streams.planning.outcome_file import OutcomeFile, read_outcome_file
from idkrun.streams.planning.summary import PlanSummary, round_significant_digits, summarize_cascade, summarize_plan
from idkrun.streams.policy import BoundaryTable, BoundaryTableEntry, ModelSpec, Policy


@dataclass(frozen=True)
class ControllerNode:
    """One node of a planned controller. Classifiers are indices into `OutcomesPlan.names`.

    Attributes:
        cascade: The node's cascade, with its mean response time on the rows that reach the node.
        next_state: For each classifier of the cascade, the node for the next input if it is the first to succeed.
        success_counts: For each classifier of the cascade, the number of rows on which it is the first to succeed. It
            is empty if the plan is the static cascade.
    """

    cascade: Cascade
    next_state: dict[int, int]
    success_counts: dict[int, int]


@dataclass(frozen=True)
class OutcomesPlan:
    """A plan from outcomes.

    Attributes:
        names: The name of each classifier.
        outcomes: The outcomes that the plan was fitted on.
        deadline: The maximum worst-case time of a cascade, or None.
        static_cascade: The optimal cascade for independent inputs.
        nodes: The nodes of the controller. There is only one if the plan is the static cascade.
        expected_time: The mean response time of the plan; for a fitted controller, on the held-out rows.
        static_time: The mean response time of `static_cascade` on the same rows.
        explanation: Why the plan is the static cascade, or else what the controller assumes.
    """

    names: list[str]
    outcomes: ClassifierOutcomes
    deadline: float | None
    static_cascade: Cascade
    nodes: list[ControllerNode]
    expected_time: float
    static_time: float
    explanation: str

    def build_summary(self) -> PlanSummary:
        """Return the document that `idkrun plan --json` prints."""
        next_cascades = [self._find_most_frequent_next_cascade(classifier) for classifier in range(len(self.names))]
        summary = summarize_plan(self.names, self.static_cascade, next_cascades, self.expected_time, self.static_time)
        return summary | {
            "busy_time": round_significant_digits(self.expected_time),  # A controller never explores.
            "pool": [self.names[classifier] for classifier in self._pool],
            "assumes_containment": False,
            "inputs": round_significant_digits(self.outcomes.counts.sum()),
            "contained": self._summarize_contained_cascade(),
            "routes": [self._summarize_node(node) for node in self.nodes],
            "verdict": self.explanation,
        }

    def build_policy(self) -> Policy:
        """Return the policy that `StreamCascade` runs."""
        models = [
            ModelSpec(name=self.names[classifier], cost=self.outcomes.costs[classifier]) for classifier in self._pool
        ]
        entry_by_state = {
            str(node_index): BoundaryTableEntry(
                cascade=[self.names[classifier] for classifier in node.cascade.order],
                probes=[],
                next_state={self.names[classifier]: str(target) for classifier, target in node.next_state.items()},
            )
            for node_index, node in enumerate(self.nodes)
        }
        table = BoundaryTable(initial_entry=entry_by_state[str(INITIAL_NODE)], entry_by_state=entry_by_state)
        return Policy(models=models, expected_cost=self.expected_time, rule=table)

    @property
    def _pool(self) -> list[int]:
        """The classifiers that are in the cascade of any node."""
        return sorted({classifier for node in self.nodes for classifier in node.cascade.order})

    def _summarize_node(self, node: ControllerNode) -> PlanSummary:
        next_state = {self.names[classifier]: target for classifier, target in node.next_state.items()}
        return summarize_cascade(self.names, node.cascade) | {"then": next_state}

    def _find_most_frequent_next_cascade(self, classifier: int) -> Cascade:
        """Return the cascade that most often follows an input on which `classifier` is the first to succeed."""
        if len(self.nodes) == 1:
            return self.static_cascade
        row_counts = np.zeros(len(self.nodes))
        for node in self.nodes:
            if classifier in node.next_state:
                row_counts[node.next_state[classifier]] += node.success_counts[classifier]
        return self.nodes[row_counts.argmax()].cascade

    def _summarize_contained_cascade(self) -> PlanSummary | None:
        """Return the cascade that is optimal if containment is assumed, or None if no classifier is deterministic.

        The summary has its measured time on the outcomes, and in `claimed_time` the time that the assumption predicts.
        """
        if self.outcomes.deterministic_index is None:
            return None
        predicted = optimal_cascade(self.outcomes.costs, self.outcomes.success_rates, self.deadline)
        measured = evaluate_cascade_on_outcomes(np.array(predicted.order), self.outcomes, self.deadline)
        predicted_time = round_significant_digits(predicted.expected_time)
        return summarize_cascade(self.names, measured) | {"claimed_time": predicted_time}


def plan_from_outcomes(path: Path, cost_path: Path, deadline: float | None, is_independent: bool) -> OutcomesPlan:
    """Return the plan for the outcomes at `path` and the costs at `cost_path`.

    With `is_independent`, the plan is always the static cascade.
    """
    outcome_file = read_outcome_file(path, cost_path)
    static_cascade = optimize_cascade_on_outcomes(outcome_file.outcomes, deadline)
    static_node = ControllerNode(static_cascade, dict.fromkeys(static_cascade.order, INITIAL_NODE), success_counts={})
    static_plan = OutcomesPlan(
        names=outcome_file.names,
        outcomes=outcome_file.outcomes,
        deadline=deadline,
        static_cascade=static_cascade,
        nodes=[static_node],
        expected_time=static_cascade.expected_time,
        static_time=static_cascade.expected_time,
        explanation="",
    )
    skip_reason = "--independent was given" if is_independent else _find_reason_to_skip_controller(outcome_file)
    if skip_reason:
        return _with_static_explanation(static_plan, skip_reason)
    sequence_ids = outcome_file.sequence_ids
    start_mask = np.append(True, sequence_ids[1:] != sequence_ids[:-1])
    return _plan_controller(static_plan, start_mask)


def _find_reason_to_skip_controller(outcome_file: OutcomeFile) -> str | None:
    """Return why no controller can be fitted on `outcome_file`, or None if one can."""
    if outcome_file.unordered_reason:
        return outcome_file.unordered_reason
    if len(outcome_file.sequence_ids) < MIN_INPUT_COUNT:
        return f"validating a finite-state controller requires at least {MIN_INPUT_COUNT} rows"
    if outcome_file.outcomes.deterministic_index is None:
        return "a finite-state controller requires a deterministic classifier, and none succeeds on every input"
    return None


def _with_static_explanation(static_plan: OutcomesPlan, reason: str) -> OutcomesPlan:
    return replace(static_plan, explanation=f"The static cascade is used for every input, because {reason}.")


def _plan_controller(static_plan: OutcomesPlan, start_mask: Bools) -> OutcomesPlan:
    """Return the plan of a fitted controller if it is significantly faster on held-out rows, or else `static_plan`.

    `start_mask` (n_rows,) marks the rows that start a sequence.
    """
    outcomes = static_plan.outcomes
    *static_prefix, deterministic_index = static_plan.static_cascade.order
    # The search uses only the leading classifiers, so the static cascade comes first and the rest by cost per success.
    other_candidates = sorted(
        set(outcomes.candidate_indices.tolist()) - set(static_prefix),
        key=lambda classifier: (outcomes.costs[classifier] / outcomes.success_rates[classifier], classifier),
    )
    search_order = np.array([*static_prefix, *other_candidates, deterministic_index])

    # From here on, the controller's classifiers are indices into `search_order`.
    costs = outcomes.costs[search_order]
    failure_sets = encode_failure_sets(outcomes.success_mask[:, search_order])
    padding = [NO_CLASSIFIER] * len(other_candidates)
    static_cascade = np.array([*range(len(static_prefix)), len(search_order) - 1, *padding])
    time_limit = outcomes.compute_time_limit(static_plan.deadline)
    holdout = validate_on_holdout(costs, static_cascade, failure_sets, start_mask, time_limit)
    if holdout is None:
        return _with_static_explanation(static_plan, "the outcomes show no significant autocorrelation")
    if not holdout.is_significant:
        reason = "a finite-state controller was not significantly faster on held-out rows"
        return _with_static_explanation(static_plan, reason)

    rollout = holdout.controller.simulate_stream(costs, failure_sets, start_mask)
    return replace(
        static_plan,
        nodes=_build_nodes(holdout.controller, rollout, search_order, outcomes, static_plan.deadline),
        expected_time=holdout.controller_time,
        static_time=holdout.static_time,
        explanation=(
            "The finite-state controller assumes that the rows are in time order. "
            "If inputs will arrive in arbitrary order, pass --independent."
        ),
    )


def _build_nodes(
    controller: FiniteStateController,
    rollout: ControllerRollout,
    search_order: Ints,
    outcomes: ClassifierOutcomes,
    deadline: float | None,
) -> list[ControllerNode]:
    """Return the nodes of `controller` with their statistics on `rollout`.

    `search_order` maps the controller's classifiers to the columns of `outcomes`.
    """
    edge_counts = controller.count_edge_traversals(rollout)
    node_by_row = rollout.edges // len(search_order)
    mean_times = np.bincount(node_by_row, rollout.response_times) / edge_counts.sum(axis=1)
    nodes = []
    for node_index, padded_cascade in enumerate(controller.cascades):
        search_indices = padded_cascade[padded_cascade != NO_CLASSIFIER]
        order = search_order[search_indices]
        cascade = Cascade(order.tolist(), float(mean_times[node_index]), outcomes.compute_worst_case(order, deadline))
        next_nodes = controller.next_state[node_index, search_indices].tolist()
        success_counts = edge_counts[node_index, search_indices].tolist()
        nodes.append(
            ControllerNode(
                cascade=cascade,
                next_state=dict(zip(cascade.order, next_nodes, strict=True)),
                success_counts=dict(zip(cascade.order, success_counts, strict=True)),
            )
        )
    return nodes
