"""A finite-state controller that selects each input's cascade, for classifiers that need not be contained.

A *node* of the controller holds a cascade. It has an *edge* for each classifier, which leads to the node for the next
input if that classifier is the first to succeed. The choice of cascade therefore depends on which classifiers returned
IDK as well as on which one succeeded. The successful classifier alone is not a sufficient state: if the deterministic
classifier led to a cascade of only itself, no cheaper classifier would ever run again. The controller never explores.

Policy iteration on a recorded stream grows the controller from the static cascade. Throughout this module:

- `costs` (n_classifiers,) ends with the deterministic classifier, and `failure_sets` (n_inputs,) are bit masks, both as
  in `subsets`.
- `start_mask` (n_inputs,) marks the inputs that start a new sequence.
- `time_limit` bounds the sum of the costs of every cascade.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.subsets import NO_CLASSIFIER, find_optimal_orders
from idkrun.jit import compile_kernel
from idkrun.validation.constraints import is_cost_reduction_significant

MIN_INPUT_COUNT = 60  # With fewer inputs, a batch of the held-out third would be empty.
MAX_SEARCHED_CLASSIFIERS = 12  # New nodes use only this many leading classifiers, and the deterministic one.
INITIAL_NODE = 0

# These three limits bound the fitting time.
_MAX_NODES = 16
_MAX_ROUNDS = 10
_MAX_PROPOSALS_PER_ROUND = 16

_SAVING_TOLERANCE = 1e-9  # A saving below this fraction of the cost-to-go is rounding error.
_AUTOCORRELATION_Z_THRESHOLD = 4  # Independent inputs exceed it with probability 1 / 16,000 for each classifier.


class ControllerRollout(NamedTuple):
    """The result of simulating a controller on a stream. Both arrays have shape (n_inputs,)."""

    response_times: Floats
    edges: Ints  # Each input's node and successful classifier, as a flat index into `next_state`.


@dataclass(frozen=True)
class FiniteStateController:
    """A controller whose sequences start at `INITIAL_NODE`. Both arrays have shape (n_nodes, n_classifiers).

    Attributes:
        cascades: Each node's classifiers in execution order, padded with `NO_CLASSIFIER` after the deterministic one.
        next_state: `next_state[node, classifier]` is the node for the next input if `classifier` succeeds first.
    """

    cascades: Ints
    next_state: Ints

    @classmethod
    def from_cascade(cls, cascade: Ints) -> Self:
        """Return the controller with one node, which runs `cascade` on every input."""
        return cls(cascade[None], np.zeros((1, cascade.max() + 1), np.int64))

    @property
    def node_count(self) -> int:
        return len(self.next_state)

    def simulate_stream(self, costs: Floats, failure_sets: Ints, start_mask: Bools) -> ControllerRollout:
        """Return the response time and the edge of each input of `failure_sets`."""
        response_times = np.empty(len(failure_sets))
        edges = np.empty(len(failure_sets), np.int64)
        _fill_rollout(costs, self.cascades, self.next_state, failure_sets, start_mask, response_times, edges)
        return ControllerRollout(response_times, edges)

    def count_edge_traversals(self, rollout: ControllerRollout) -> Ints:
        """Return the number of inputs of `rollout` that took each edge, with shape (n_nodes, n_classifiers)."""
        return np.bincount(rollout.edges, minlength=self.next_state.size).reshape(self.next_state.shape)

    def with_redirected_edge(self, edge: int, node: int) -> FiniteStateController:
        """Return a copy in which `edge` leads to the existing `node`."""
        next_state = self.next_state.copy()
        next_state.flat[edge] = node
        return FiniteStateController(self.cascades, next_state)

    def with_new_node(self, edge: int, cascade: Ints, node_next_state: Ints) -> FiniteStateController:
        """Return a copy in which `edge` leads to a new node, with `cascade` and `node_next_state` (n_classifiers,)."""
        cascades = np.concatenate([self.cascades, cascade[None]])
        next_state = np.concatenate([self.next_state, node_next_state[None]])
        next_state.flat[edge] = self.node_count
        return FiniteStateController(cascades, next_state)

    def is_initial_node_reachable(self) -> bool:
        """Return whether every node has a path to `INITIAL_NODE`.

        Without one, a run of difficult inputs could exclude the cheap classifiers permanently.
        """
        successors_by_node = [
            {next_nodes[classifier] for classifier in cascade if classifier != NO_CLASSIFIER}
            for cascade, next_nodes in zip(self.cascades.tolist(), self.next_state.tolist(), strict=True)
        ]
        connected_nodes = {INITIAL_NODE}
        for _ in range(self.node_count):
            connected_nodes |= {
                node for node, successors in enumerate(successors_by_node) if successors & connected_nodes
            }
        return len(connected_nodes) == self.node_count

    def prune_unvisited_nodes(self, rollout: ControllerRollout) -> FiniteStateController:
        """Return a copy with only the nodes that `rollout` visited. Edges that it never took lead to `INITIAL_NODE`."""
        traversed_mask = self.count_edge_traversals(rollout) > 0
        visited_mask = traversed_mask.any(axis=1)
        new_node_indices = np.where(visited_mask, np.cumsum(visited_mask) - 1, INITIAL_NODE)
        next_state = np.where(traversed_mask, new_node_indices[self.next_state], INITIAL_NODE)
        return FiniteStateController(self.cascades[visited_mask], next_state[visited_mask])


@dataclass(frozen=True)
class HoldoutComparison:
    """A controller fitted on the first two thirds of a stream, compared with the static cascade on the last third.

    Attributes:
        controller: The fitted controller.
        controller_time: Its mean response time on the held-out inputs.
        static_time: The mean response time of the static cascade on the same inputs.
        is_significant: Whether the controller is faster at confidence level 0.9.
    """

    controller: FiniteStateController
    controller_time: float
    static_time: float
    is_significant: bool


def validate_on_holdout(
    costs: Floats, static_cascade: Ints, failure_sets: Ints, start_mask: Bools, time_limit: float = np.inf
) -> HoldoutComparison | None:
    """Fit a controller, and compare it with `static_cascade` on held-out inputs.

    Return None if there are fewer than `MIN_INPUT_COUNT` inputs, or if the training inputs show no autocorrelation.
    """
    if len(failure_sets) < MIN_INPUT_COUNT:
        return None
    training_count = 2 * len(failure_sets) // 3
    training = slice(training_count)
    holdout = slice(training_count, None)
    if not _has_autocorrelation(failure_sets[training], idk_classifier_count=len(costs) - 1):
        return None

    static_controller = FiniteStateController.from_cascade(static_cascade)
    controller = fit_controller(costs, static_controller, failure_sets[training], start_mask[training], time_limit)
    controller_times = controller.simulate_stream(costs, failure_sets[holdout], start_mask[holdout]).response_times
    static_times = static_controller.simulate_stream(costs, failure_sets[holdout], start_mask[holdout]).response_times
    return HoldoutComparison(
        controller=controller,
        controller_time=float(controller_times.mean()),
        static_time=float(static_times.mean()),
        is_significant=is_cost_reduction_significant(controller_times, static_times),
    )


def _has_autocorrelation(failure_sets: Ints, idk_classifier_count: int) -> bool:
    """Return whether the outcomes of any IDK classifier have a significant lag-1 autocorrelation."""
    repeated_failure_sets = failure_sets[1:] & failure_sets[:-1]
    pair_count = len(failure_sets) - 1
    for classifier in range(idk_classifier_count):
        classifier_bit = 1 << classifier
        idk_rate = np.count_nonzero(failure_sets & classifier_bit) / len(failure_sets)
        autocovariance = np.count_nonzero(repeated_failure_sets & classifier_bit) / pair_count - idk_rate**2
        if abs(autocovariance) * pair_count**0.5 > _AUTOCORRELATION_Z_THRESHOLD * idk_rate * (1 - idk_rate):
            return True
    return False


class _RedirectProposal(NamedTuple):
    """A proposal that `edge` should lead to the existing `node`."""

    edge: int
    node: int


class _NewNodeProposal(NamedTuple):
    """A proposal that `edge` should lead to a new node. Both arrays have shape (n_classifiers,)."""

    edge: int
    cascade: Ints
    next_state: Ints


def fit_controller(
    costs: Floats, controller: FiniteStateController, failure_sets: Ints, start_mask: Bools, time_limit: float
) -> FiniteStateController:
    """Return `controller` after policy iteration on `failure_sets`.

    Changes are tried one at a time. One is accepted if its total saving on the stream exceeds its standard error.
    """
    for _ in range(_MAX_ROUNDS):
        rollout = controller.simulate_stream(costs, failure_sets, start_mask)
        proposals = _iter_proposals(costs, controller, rollout, failure_sets, start_mask, time_limit)
        has_improved = False
        for proposal in islice(proposals, _MAX_PROPOSALS_PER_ROUND):
            if isinstance(proposal, _RedirectProposal):
                candidate = controller.with_redirected_edge(proposal.edge, proposal.node)
            elif controller.node_count < _MAX_NODES:
                candidate = controller.with_new_node(proposal.edge, proposal.cascade, proposal.next_state)
            else:
                continue
            candidate_rollout = candidate.simulate_stream(costs, failure_sets, start_mask)
            savings = rollout.response_times - candidate_rollout.response_times
            standard_error = np.sqrt(np.square(savings).sum())
            if savings.sum() > standard_error and candidate.is_initial_node_reachable():
                controller = candidate
                rollout = candidate_rollout
                has_improved = True
        if not has_improved:
            break
        controller = controller.prune_unvisited_nodes(rollout)
    return controller


def _iter_proposals(
    costs: Floats,
    controller: FiniteStateController,
    rollout: ControllerRollout,
    failure_sets: Ints,
    start_mask: Bools,
    time_limit: float,
) -> Iterator[_RedirectProposal | _NewNodeProposal]:
    """Yield changes to the edges of `controller`, in decreasing order of their estimated saving on `rollout`.

    Each edge has up to two proposals: the best existing node, and a new node with the optimal cascade for the inputs
    that follow the edge.
    """
    # Group the inputs by their incoming edge. The first input of a sequence has none.
    input_indices = np.flatnonzero(~start_mask[1:]) + 1
    incoming_edges = rollout.edges[input_indices - 1]
    traversed_mask = np.bincount(incoming_edges, minlength=controller.next_state.size) > 0
    edge_by_group = np.flatnonzero(traversed_mask)
    group_indices = (np.cumsum(traversed_mask) - 1)[incoming_edges]
    group_count = len(edge_by_group)
    cascades = _find_group_cascades(costs, failure_sets[input_indices], group_indices, group_count, time_limit)

    cost_to_go = np.zeros((len(failure_sets) + 1, controller.node_count))
    _fill_cost_to_go(costs, controller.cascades, controller.next_state, failure_sets, start_mask, cost_to_go)
    redirect_costs = np.zeros((group_count, controller.node_count))
    new_node_costs = np.zeros((group_count, len(costs), controller.node_count))
    _accumulate_group_costs(
        costs, cascades, failure_sets, input_indices, group_indices, cost_to_go, redirect_costs, new_node_costs
    )

    current_costs = redirect_costs[np.arange(group_count), controller.next_state.flat[edge_by_group]]
    min_redirect_costs = redirect_costs.min(axis=1)
    min_new_node_costs = new_node_costs.min(axis=2).sum(axis=1)
    tolerances = _SAVING_TOLERANCE * current_costs
    redirect_savings = current_costs - min_redirect_costs - tolerances
    new_node_better_mask = min_new_node_costs < min_redirect_costs - tolerances
    new_node_savings = np.where(new_node_better_mask, current_costs - min_new_node_costs, 0)

    savings = np.concatenate([redirect_savings, new_node_savings])
    ranked_indices = np.argsort(-savings, kind="stable")[: np.count_nonzero(savings > 0)]
    for proposal_index in ranked_indices.tolist():
        group = proposal_index % group_count
        edge = int(edge_by_group[group])
        if proposal_index < group_count:
            yield _RedirectProposal(edge, int(redirect_costs[group].argmin()))
        else:
            yield _NewNodeProposal(edge, cascades[group], new_node_costs[group].argmin(axis=1))


def _find_group_cascades(
    costs: Floats, failure_sets: Ints, group_indices: Ints, group_count: int, time_limit: float
) -> Ints:
    """Return the optimal cascades (group_count, n_classifiers) for the groups of inputs in `group_indices`."""
    set_count = 1 << min(len(costs) - 1, MAX_SEARCHED_CLASSIFIERS)
    searched_failure_sets = failure_sets & (set_count - 1)
    flat_indices = group_indices * set_count + searched_failure_sets
    counts = np.bincount(flat_indices, minlength=group_count * set_count).reshape(-1, set_count)
    # One pseudo-input with the pooled distribution orders the classifiers for failure sets that a group never had.
    pseudo_counts = counts.sum(axis=0) / max(len(failure_sets), 1)
    return find_optimal_orders(costs, counts + pseudo_counts, time_limit)


@compile_kernel(inline="always")
def _run_cascade(costs: Floats, cascades: Ints, row: int, failure_set: int) -> tuple[float, int]:
    """Return the response time of `cascades[row]` on an input with `failure_set`, and the classifier that succeeds."""
    position = 0
    response_time = costs[cascades[row, 0]]
    while (failure_set >> cascades[row, position]) & 1:
        position += 1
        response_time += costs[cascades[row, position]]
    return response_time, cascades[row, position]


@compile_kernel(_nrt=False)
def _fill_rollout(
    costs: Floats,
    cascades: Ints,
    next_state: Ints,
    failure_sets: Ints,
    start_mask: Bools,
    response_times: Floats,
    edges: Ints,
) -> None:
    """Simulate the controller on `failure_sets`, and fill `response_times` and `edges`, both (n_inputs,)."""
    node = INITIAL_NODE
    for input_index in range(len(failure_sets)):
        if start_mask[input_index]:
            node = INITIAL_NODE
        response_time, classifier = _run_cascade(costs, cascades, node, failure_sets[input_index])
        response_times[input_index] = response_time
        edges[input_index] = node * len(costs) + classifier
        node = next_state[node, classifier]


@compile_kernel(_nrt=False)
def _fill_cost_to_go(
    costs: Floats, cascades: Ints, next_state: Ints, failure_sets: Ints, start_mask: Bools, cost_to_go: Floats
) -> None:
    """Fill `cost_to_go` (n_inputs + 1, n_nodes), which must be zero on entry.

    `cost_to_go[input_index, node]` is the total time of that input and the rest of its sequence, starting at `node`.
    """
    for input_index in range(len(failure_sets) - 1, -1, -1):
        if start_mask[input_index]:
            continue  # The cost of a new sequence does not depend on the previous node, so it stays 0.
        for node in range(len(next_state)):
            response_time, classifier = _run_cascade(costs, cascades, node, failure_sets[input_index])
            cost_to_go[input_index, node] = response_time + cost_to_go[input_index + 1, next_state[node, classifier]]


@compile_kernel(_nrt=False)
def _accumulate_group_costs(
    costs: Floats,
    group_cascades: Ints,
    failure_sets: Ints,
    input_indices: Ints,
    group_indices: Ints,
    cost_to_go: Floats,
    redirect_costs: Floats,
    new_node_costs: Floats,
) -> None:
    """Sum the cost-to-go of the inputs `input_indices`, by their `group_indices`, into two arrays.

    `redirect_costs[group, node]` is the sum if the group's inputs start at `node`. `new_node_costs[group, classifier,
    node]` is the sum over the inputs on which `classifier` succeeds first in `group_cascades[group]`, if the following
    input starts at `node`.
    """
    for position in range(len(input_indices)):
        input_index = input_indices[position]
        group = group_indices[position]
        response_time, classifier = _run_cascade(costs, group_cascades, group, failure_sets[input_index])
        for node in range(cost_to_go.shape[1]):
            redirect_costs[group, node] += cost_to_go[input_index, node]
            new_node_costs[group, classifier, node] += response_time + cost_to_go[input_index + 1, node]
