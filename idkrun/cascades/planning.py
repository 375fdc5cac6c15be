"""The paper's runtime policy (Algorithm 3), precomputed for one collection of classifiers.

There are only as many boundaries as classifiers, so no cascade needs to be rebuilt at run time.
"""

from dataclasses import dataclass

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.policy_evaluation import EXECUTION_TIME, NO_PROBE, RESPONSE_TIME, plan_exploration
from idkrun.cascades.pools import restrict_to_pool, select_best_pool
from idkrun.cascades.scenarios import Scenarios
from idkrun.cascades.synthesis import Cascade, evaluate_cascade_on_rates, optimal_cascade
from idkrun.cascades.tabular_policies import get_tabular_policy


@dataclass(frozen=True)
class CascadePlan:
    """The cascade and the exploration order after each boundary. All indices refer to the whole collection.

    After a success, the boundary is in an interval from `low` to `high`. To explore, iterate over the probes and run
    each classifier k with low <= k < high. A success sets `high` to k, and IDK sets `low` to k + 1.

    Attributes:
        static_cascade: The optimal cascade for independent inputs.
        pool: The classifiers that may run. A boundary outside the pool maps to the next stronger classifier in it.
        cascade_by_boundary: The cascade after each boundary.
        probes_by_boundary: The order of exploration after each boundary.
        initial_cascade: The cascade for the first input. It is the static cascade, unless a deadline excludes some of
            that from the pool.
        initial_probes: The order of exploration for the first input.
        expected_time: The long-run mean response time.
        execution_time: The long-run mean execution time, which includes exploration.
        static_time: The long-run mean response time of `static_cascade` on the same stream.
    """

    static_cascade: Cascade
    pool: list[int]
    cascade_by_boundary: list[Cascade]
    probes_by_boundary: list[list[int]]
    initial_cascade: Cascade
    initial_probes: list[int]
    expected_time: float
    execution_time: float
    static_time: float


def plan_policy(
    costs: Floats, success: Floats, transitions: Floats, deadline: float | None = None, policy: str = "opt"
) -> CascadePlan:
    """Return the plan of a tabular policy for one collection of contained classifiers.

    Args:
        costs: The execution times (n_classifiers,), weakest classifier first.
        success: The success probabilities (n_classifiers,). At least one must be 1.
        transitions: Ψ, with shape (n_classifiers, n_classifiers).
        deadline: The maximum execution time of any input, or None.
        policy: A name that `get_tabular_policy` accepts.
    """
    costs = np.array(costs, np.float64, order="C")
    success = np.array(success, np.float64, order="C")
    transitions = np.array(transitions, np.float64, order="C")
    static_cascade = optimal_cascade(costs, success, deadline)
    tabular_policy = get_tabular_policy(policy)

    collection = Scenarios(costs[None], success[None], np.array([len(costs)]), transitions[None])
    member_mask = np.isin(np.arange(len(costs)), static_cascade.order)[None]
    if not tabular_policy.uses_static_pool:
        member_mask = _expand_static_pool(collection, member_mask, deadline)
    pool = restrict_to_pool(collection, member_mask).scenarios
    member_indices = np.flatnonzero(member_mask[0])
    pool_boundaries = np.minimum(np.searchsorted(member_indices, np.arange(len(costs))), len(member_indices) - 1)

    def convert_cascade(cascade_mask: Bools, boundary_probabilities: Floats) -> Cascade:
        """Return the `Cascade` for a mask and a boundary distribution over the pool, both (pool_size,)."""
        conditional_success = np.zeros(len(costs))
        conditional_success[member_indices] = np.minimum(np.cumsum(boundary_probabilities), 1.0)
        return evaluate_cascade_on_rates(member_indices[cascade_mask], costs, conditional_success, deadline)

    def convert_probes(probes: Ints) -> list[int]:
        """Return padded `probes` (pool_size,) over the pool as indices into the collection."""
        return member_indices[probes[probes != NO_PROBE]].tolist()

    cascade_masks = tabular_policy.build_table(pool)
    pool_cascades = [
        convert_cascade(cascade_mask, boundary_probabilities)
        for cascade_mask, boundary_probabilities in zip(cascade_masks[0], pool.transitions[0], strict=True)
    ]
    exploration = plan_exploration(pool, cascade_masks, pool.pair_frequencies)
    initial_mask, initial_probes = _plan_first_input(pool)
    long_run_success = np.minimum(np.cumsum(collection.pair_frequencies[0].sum(axis=0)), 1.0)
    return CascadePlan(
        static_cascade=static_cascade,
        pool=member_indices.tolist(),
        cascade_by_boundary=[pool_cascades[boundary] for boundary in pool_boundaries],
        probes_by_boundary=[convert_probes(exploration.probes[boundary]) for boundary in pool_boundaries],
        initial_cascade=convert_cascade(initial_mask, pool.boundary_probabilities[0]),
        initial_probes=convert_probes(initial_probes),
        expected_time=float(exploration.metrics[RESPONSE_TIME]),
        execution_time=float(exploration.metrics[EXECUTION_TIME]),
        static_time=evaluate_cascade_on_rates(np.array(static_cascade.order), costs, long_run_success).expected_time,
    )


def _expand_static_pool(collection: Scenarios, static_mask: Bools, deadline: float | None) -> Bools:
    """Return the mask (1, n_classifiers) of every classifier up to the last one in `static_mask`.

    With a `deadline`, return the best pool among those classifiers that meets it.
    """
    member_mask = np.arange(collection.max_size)[None] <= np.flatnonzero(static_mask)[-1]
    if deadline is not None:
        candidates = restrict_to_pool(collection, member_mask).scenarios
        selected_mask = select_best_pool(candidates, static_mask[member_mask][None], deadline)
        member_mask[member_mask] = selected_mask[0]
    return member_mask


def _plan_first_input(pool: Scenarios) -> tuple[Bools, Ints]:
    """Return the cascade mask and the padded probes, both (pool_size,), for an independent input of `pool`."""
    size = pool.max_size
    cascade_mask = np.isin(np.arange(size), optimal_cascade(pool.costs[0], pool.success[0]).order)
    # As in the paper, the first input follows a hypothetical input with boundary 0.
    pair_frequencies = np.zeros((1, size, size))
    pair_frequencies[0, 0] = pool.boundary_probabilities[0]
    exploration = plan_exploration(pool, np.tile(cascade_mask, (1, size, 1)), pair_frequencies)
    return cascade_mask, exploration.probes[0]
