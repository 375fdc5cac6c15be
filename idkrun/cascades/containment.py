"""A comparison of the paper's policies with planning from outcomes, as classifiers go from contained to independent.

Outcomes are sampled from a Gaussian copula. An input has a standard normal difficulty for each classifier, and every
pair of difficulties has the same correlation. A classifier succeeds if its difficulty is below the quantile of its
success probability. Correlation 1 is the paper's model, and correlation 0 makes the classifiers independent.

Failure sets are bit masks, as defined in `subsets`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.finite_state_controller import FiniteStateController, validate_on_holdout
from idkrun.cascades.policy_evaluation import plan_exploration
from idkrun.cascades.scenarios import Scenarios
from idkrun.cascades.subsets import encode_failure_sets, find_optimal_orders
from idkrun.cascades.tabular_policies import build_optimal_table
from idkrun.jit import compile_kernel

CONTAINMENT_POLICIES = ("first", "opt", "joint", "joint-routes", "oracle")


class OptTable(NamedTuple):
    """Algorithm 3, precomputed. Both arrays have shape (n_classifiers, n_classifiers), by previous boundary.

    Attributes:
        cascade_masks: Whether each classifier is in the cascade.
        probes: The classifiers in the order of exploration, padded with `NO_PROBE`.
    """

    cascade_masks: Bools
    probes: Ints


@dataclass(frozen=True)
class ContainmentStudy:
    """The grid and the stream lengths on which `CONTAINMENT_POLICIES` are compared.

    Attributes:
        lambdas: The values of the dependence parameter λ.
        correlations: The values of the copula's correlation.
        training_input_count: The number of inputs, at the start of a stream, that the `joint` policies are fitted on.
        test_input_count: The number of later inputs on which every policy is evaluated.
    """

    lambdas: Sequence[float]
    correlations: Sequence[float]
    training_input_count: int
    test_input_count: int

    def evaluate_policies(self, costs: Floats, success: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Evaluate every policy on one sorted collection, with common random numbers for the whole grid.

        Returns:
            The mean response time and mean execution time, with shape (n_lambdas, n_correlations, n_policies, 2); and
            the fraction of inputs that violate containment, with shape (n_correlations,).
        """
        stream_length = self.training_input_count + self.test_input_count
        shared_noise = rng.standard_normal(stream_length)
        repeat_noise = rng.random(stream_length)
        classifier_noise = rng.standard_normal((len(costs), stream_length))
        independent_streams = [
            generate_correlated_failures(success, correlation, shared_noise, classifier_noise)
            for correlation in self.correlations
        ]
        static_table = build_optimal_table(_make_contained_scenario(costs, success, single_lambda=0.0))
        static_cascade = np.flatnonzero(static_table[0, 0])

        mean_times = np.empty((len(self.lambdas), len(self.correlations), len(CONTAINMENT_POLICIES), 2))
        for lambda_index, single_lambda in enumerate(self.lambdas):
            opt_table = build_opt_table(costs, success, single_lambda)
            # Definition 1: with probability λ, an input repeats the last one that was drawn independently.
            redrawn_mask = repeat_noise >= single_lambda
            source_indices = np.maximum.accumulate(np.arange(stream_length) * redrawn_mask)
            mean_times[lambda_index] = [
                self._evaluate_stream(costs, static_cascade, opt_table, failure_sets[source_indices])
                for failure_sets in independent_streams
            ]
        uncontained_fractions = [_compute_uncontained_fraction(failure_sets) for failure_sets in independent_streams]
        return mean_times, np.array(uncontained_fractions)

    def _evaluate_stream(
        self, costs: Floats, static_cascade: Ints, opt_table: OptTable, failure_sets: Ints
    ) -> list[tuple[float, float]]:
        """Return the mean response and execution time of each of `CONTAINMENT_POLICIES` on the test inputs."""
        training_failure_sets = failure_sets[: self.training_input_count]
        test_failure_sets = failure_sets[self.training_input_count :]

        set_counts = np.bincount(training_failure_sets, minlength=2 ** (len(costs) - 1)).astype(np.float64)
        [joint_cascade] = find_optimal_orders(costs, set_counts[None])
        joint_controller = FiniteStateController.from_cascade(joint_cascade)
        start_mask = np.zeros(len(training_failure_sets), np.bool_)
        holdout = validate_on_holdout(costs, joint_cascade, training_failure_sets, start_mask)
        fitted_controller = holdout.controller if holdout and holdout.is_significant else joint_controller

        first_time = _compute_mean_time(FiniteStateController.from_cascade(static_cascade), costs, test_failure_sets)
        joint_time = _compute_mean_time(joint_controller, costs, test_failure_sets)
        controller_time = _compute_mean_time(fitted_controller, costs, test_failure_sets)
        # The weakest classifier that succeeds is the lowest clear bit of the failure set.
        weakest_successful = np.bitwise_count(test_failure_sets ^ (test_failure_sets + 1)) - 1
        oracle_time = costs[weakest_successful].mean()
        # Only `opt` explores, so the two times of each other policy are equal.
        return [
            (first_time, first_time),
            simulate_opt_table(costs, opt_table.cascade_masks, opt_table.probes, test_failure_sets),
            (joint_time, joint_time),
            (controller_time, controller_time),
            (oracle_time, oracle_time),
        ]


def generate_correlated_failures(
    success: Floats, correlation: float, shared_noise: Floats, classifier_noise: Floats
) -> Ints:
    """Return the failure sets (n_inputs,) of independent inputs under the Gaussian copula with `correlation`.

    `shared_noise` (n_inputs,) and `classifier_noise` (n_classifiers, n_inputs) hold standard normal samples.
    """
    difficulties = np.sqrt(correlation) * shared_noise + np.sqrt(1 - correlation) * classifier_noise
    success_mask = difficulties < ndtri(success)[:, None]
    return encode_failure_sets(success_mask.T)


def build_opt_table(costs: Floats, success: Floats, single_lambda: float) -> OptTable:
    """Return the `opt` policy that `idkrun plan` builds from `costs`, `success` and `single_lambda`."""
    scenario = _make_contained_scenario(costs, success, single_lambda)
    cascade_masks = build_optimal_table(scenario)
    exploration = plan_exploration(scenario, cascade_masks, scenario.pair_frequencies)
    return OptTable(cascade_masks[0], exploration.probes)


@compile_kernel(_nrt=False)
def simulate_opt_table(costs: Floats, cascade_masks: Bools, probes: Ints, failure_sets: Ints) -> tuple[float, float]:
    """Return the mean response time and mean execution time of Algorithm 3 on `failure_sets` (n_inputs,).

    `cascade_masks` and `probes` are the fields of an `OptTable`. Exploration assumes containment, so it can miss a
    weaker classifier that succeeds.
    """
    total_response_time = 0.0
    total_exploration_time = 0.0
    boundary = 0
    for input_index in range(len(failure_sets)):
        failure_set = failure_sets[input_index]
        previous_boundary = boundary
        low = 0  # Under containment, the true boundary is in the interval from `low` to `boundary`.
        for boundary in range(len(costs)):
            if cascade_masks[previous_boundary, boundary]:
                total_response_time += costs[boundary]
                if not (failure_set >> boundary) & 1:
                    break
                low = boundary + 1
        for probe_index in range(len(costs)):
            probe = probes[previous_boundary, probe_index]
            if low <= probe < boundary:
                total_exploration_time += costs[probe]
                if (failure_set >> probe) & 1:
                    low = probe + 1
                else:
                    boundary = probe
    total_execution_time = total_response_time + total_exploration_time
    return total_response_time / len(failure_sets), total_execution_time / len(failure_sets)


def _make_contained_scenario(costs: Floats, success: Floats, single_lambda: float) -> Scenarios:
    """Return the one scenario that the paper's model assumes for `costs`, `success` and `single_lambda`."""
    transitions = build_lambda_transitions(success, single_lambda)
    return Scenarios(costs[None], success[None], np.array([len(costs)]), transitions[None], is_stationary=True)


def _compute_mean_time(controller: FiniteStateController, costs: Floats, failure_sets: Ints) -> float:
    """Return the mean response time of `controller` on `failure_sets` (n_inputs,), taken as one sequence."""
    start_mask = np.zeros(len(failure_sets), np.bool_)
    return controller.simulate_stream(costs, failure_sets, start_mask).response_times.mean()


def _compute_uncontained_fraction(failure_sets: Ints) -> float:
    """Return the fraction of `failure_sets` (n_inputs,) in which a classifier fails although a weaker one succeeds."""
    # Under containment the set bits are the lowest ones, so adding 1 clears them all.
    return np.mean((failure_sets & (failure_sets + 1)) != 0)
