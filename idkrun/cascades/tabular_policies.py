"""Tabular policies, which map each previous boundary to a cascade. They differ only in how they build that table.

A table is a boolean array (n_scenarios, max_size, max_size). Entry [scenario, b, i] is whether classifier i is in the
cascade after boundary b. Entries for padding are ignored.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from idkrun.arrays import Bools
from idkrun.cascades.optbuild import build_optimal_cascades
from idkrun.cascades.scenarios import Scenarios

_SKIP_POLICY_PATTERN = re.compile(r"skip-(0|[1-9][0-9]{0,5})")


@dataclass(frozen=True)
class TabularPolicy:
    """A policy whose only state is the previous boundary.

    Attributes:
        build_table: Returns the policy's table for the scenarios of a pool.
        uses_static_pool: Whether the pool is the static cascade.
        dependence_model: The simpler model of dependence that the policy assumes, fitted to the true Ψ. With None, the
            policy knows the true Ψ.
    """

    build_table: Callable[[Scenarios], Bools]
    uses_static_pool: bool = False
    dependence_model: str | None = None


def build_skip_table(pool: Scenarios, skip_factor: int | None) -> Bools:
    """Return the table of Section 3.1: each cascade starts `skip_factor` classifiers before the previous boundary.

    With `skip_factor=None`, each cascade starts at the first classifier of `pool`.
    """
    indices = np.arange(pool.max_size)
    start_by_boundary = indices - (pool.max_size if skip_factor is None else skip_factor)
    table = indices >= start_by_boundary[:, None]
    return np.repeat(table[None], len(pool), axis=0)


def build_optimal_table(pool: Scenarios) -> Bools:
    """Return the table of Algorithm 3: the result of OptBuild for each row of the Ψ of `pool`."""
    return build_optimal_cascades(pool.costs, pool.sizes, pool.transitions)


TABULAR_POLICIES = {
    "first": TabularPolicy(partial(build_skip_table, skip_factor=None), uses_static_pool=True),
    "boundary": TabularPolicy(partial(build_skip_table, skip_factor=0)),
    "opt": TabularPolicy(build_optimal_table),
    "opt-static": TabularPolicy(build_optimal_table, uses_static_pool=True),
    "opt-single": TabularPolicy(build_optimal_table, dependence_model="single"),
    "opt-per-classifier": TabularPolicy(build_optimal_table, dependence_model="per-classifier"),
}


def parse_skip_factor(name: str) -> int | None:
    """Return k if `name` is `skip-k`, and None otherwise."""
    match = _SKIP_POLICY_PATTERN.fullmatch(name)
    return int(match[1]) if match else None


def get_tabular_policy(name: str) -> TabularPolicy:
    """Return the policy for `name`, which is `skip-k` or a key of `TABULAR_POLICIES`."""
    skip_factor = parse_skip_factor(name)
    if skip_factor is None:
        return TABULAR_POLICIES[name]
    return TabularPolicy(partial(build_skip_table, skip_factor=skip_factor), uses_static_pool=True)
