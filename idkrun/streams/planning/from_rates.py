"""Planning from a file of success rates: the paper's cascade for each previous boundary. It assumes containment."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from idkrun.arrays import Floats
from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.planning import CascadePlan, plan_policy
from idkrun.errors import InputError, suggest_choice
from idkrun.labels import match_names
from idkrun.streams.planning.outcome_file import has_outcome_column
from idkrun.streams.planning.summary import PlanSummary, round_significant_digits, summarize_plan
from idkrun.streams.policy import Policy, build_boundary_policy
from idkrun.tables.table import Table, read_table

MAX_RATE_CLASSIFIERS = 2_000
_MAX_COST = 1e100
_ROW_SUM_TOLERANCE = 1.001e-3  # Accepts three thirds that are each written as 0.333.
_TRANSITIONS_FORMAT_HINT = "List the classifier names in the header row and in the first column."

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RatesPlan:
    """A `CascadePlan` with the `names` and `costs` of its classifiers, weakest first."""

    names: list[str]
    costs: Floats
    cascade_plan: CascadePlan

    def build_summary(self) -> PlanSummary:
        """Return the document that `idkrun plan --json` prints."""
        plan = self.cascade_plan
        summary = summarize_plan(
            self.names, plan.static_cascade, plan.cascade_by_boundary, plan.expected_time, plan.static_time
        )
        return summary | {
            "busy_time": round_significant_digits(plan.execution_time),
            "pool": [self.names[classifier] for classifier in plan.pool],
            "assumes_containment": True,
        }

    def build_policy(self) -> Policy:
        """Return the policy that `StreamCascade` runs."""
        return build_boundary_policy(self.names, self.costs.tolist(), self.cascade_plan)


def plan_from_rates(
    path: Path, single_lambda: float | None, transitions_path: Path | None, deadline: float | None
) -> RatesPlan:
    """Return the plan for the classifiers at `path`.

    `transitions_path` or `single_lambda` overrides the file's `lambda` column. With none of the three, inputs are
    assumed to be independent.
    """
    if single_lambda is not None and not 0 <= single_lambda <= 1:
        raise InputError(f"--lambda cannot be {single_lambda:g}. It must be a probability from 0 to 1.")
    table = read_table(path, required_columns=["name", "cost", "success", "lambda"])
    names, costs, success = _parse_classifiers(table)
    table.report_unknown_columns(["name", "cost", "success"], {"lambda": ["λ"]})
    weakest_first = np.lexsort((costs, success))
    names = [names[row] for row in weakest_first]
    costs = costs[weakest_first]
    success = success[weakest_first]

    if transitions_path:
        transitions = _parse_transitions(read_table(transitions_path, required_columns=names), names)
    elif single_lambda is not None:
        transitions = build_lambda_transitions(success, single_lambda)
    elif table.find_column("lambda"):
        lambdas = table.parse_numbers("lambda", minimum=0, maximum=1)
        transitions = build_lambda_transitions(success, lambdas[weakest_first])
    else:
        _logger.info(
            "Inputs are assumed to be independent. "
            "To model temporal dependence, pass --lambda or --transitions, or add a lambda column."
        )
        transitions = build_lambda_transitions(success, 0.0)
    return RatesPlan(names, costs, plan_policy(costs, success, transitions, deadline))


def _parse_classifiers(table: Table) -> tuple[list[str], Floats, Floats]:
    """Return the validated names, costs and success probabilities in `table`, in the order of its rows."""
    if not table.find_column("success") and has_outcome_column(table.column_names):
        raise InputError(
            f"{table.source_name} contains outcomes, which require a cost file. "
            "Pass --cost-file with the columns name and cost."
        )
    if len(table) > MAX_RATE_CLASSIFIERS:
        raise InputError(
            f"{table.source_name} has {len(table):,} classifiers, but the limit is {MAX_RATE_CLASSIFIERS:,}. "
            "Remove some rows."
        )
    has_implicit_names = table.row_names and not table.find_column("name")
    name_column = None if has_implicit_names else table.require_column("name")
    names = _parse_unique_names(table, name_column)
    costs = table.parse_numbers("cost", minimum=0)
    success = table.parse_numbers("success", minimum=0, maximum=1)
    if costs.max() > _MAX_COST:
        problem = f"{costs.max():g} exceeds the maximum cost, {_MAX_COST:g}. Use a larger unit."
        raise table.make_error(int(costs.argmax()), "cost", problem)
    if success.max() < 1:
        problem = (
            f"the maximum is {success.max()}, so no classifier always succeeds. "
            "Add a deterministic classifier, with success 1."
        )
        raise table.make_error(int(success.argmax()), "success", problem)
    return names, costs, success


def _parse_unique_names(table: Table, column: str | None) -> list[str]:
    """Return the names in `column`, or in the unnamed first column if it is None. Blanks and duplicates raise."""
    names = table.get_text(column) if column else (table.row_names or [])
    previous_names = set()
    for row, name in enumerate(names):
        if not name or name in previous_names:
            problem = f"the name {name!r} is repeated" if name else "the name is blank"
            raise table.make_error(row, column, f"{problem}. Give each classifier a unique name.")
        previous_names.add(name)
    return names


def _parse_transitions(table: Table, names: list[str]) -> Floats:
    """Return Ψ from `table`, with its rows normalized, and with rows and columns in the order of `names`."""
    row_names = _match_transition_rows(table, _find_row_name_column(table, names), names)
    transitions = np.column_stack([table.parse_numbers(name, minimum=0, maximum=1) for name in names])
    row_sums = transitions.sum(axis=1)
    invalid_mask = abs(row_sums - 1) > _ROW_SUM_TOLERANCE
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        problem = (
            f"the row of {row_names[row]!r} sums to {row_sums[row]:.6g}. "
            "It is the probability distribution of the next boundary, so it must sum to 1."
        )
        raise table.make_error(row, None, problem)
    row_order = [row_names.index(name) for name in names]
    return (transitions / row_sums[:, None])[row_order]


def _find_row_name_column(table: Table, names: list[str]) -> str | None:
    """Return the column that names the rows of a transitions `table`, or None if it is the unnamed first column.

    Raise an `InputError` if there is no such column, or if one of the classifiers in `names` has no column.
    """
    classifier_columns = [table.find_column(name) for name in names]
    if None in classifier_columns:
        missing_name = names[classifier_columns.index(None)]
        suggestion = suggest_choice(missing_name, table.column_names)
        raise InputError(
            f"{table.source_name} has no column for {missing_name!r}. {_TRANSITIONS_FORMAT_HINT} {suggestion}"
        )
    if table.row_names:
        return None
    other_columns = [column for column in table.column_names if column not in classifier_columns]
    if not other_columns:
        raise InputError(f"{table.source_name} has no column of row names. {_TRANSITIONS_FORMAT_HINT}")
    return other_columns[0]


def _match_transition_rows(table: Table, name_column: str | None, names: list[str]) -> list[str]:
    """Return the classifier of each row of a transitions `table`. Each of `names` must have exactly one row."""
    raw_names = _parse_unique_names(table, name_column)
    matched_names = match_names(raw_names, names, table.source_name)
    row_names = [matched or raw for matched, raw in zip(matched_names, raw_names, strict=True)]
    for row, name in enumerate(row_names):
        if name not in names:
            problem = f"{name!r} is not a classifier. {_TRANSITIONS_FORMAT_HINT} {suggest_choice(name, names)}"
            raise table.make_error(row, name_column, problem)
    missing_names = set(names) - set(row_names)
    if missing_names:
        raise InputError(f"{table.source_name} has no row for {min(missing_names)!r}. {_TRANSITIONS_FORMAT_HINT}")
    if len(row_names) > len(names):
        duplicate_name = next(name for name in row_names if row_names.count(name) > 1)
        raise InputError(
            f"{table.source_name} has two rows whose names both match the classifier {duplicate_name!r}. Remove one."
        )
    return row_names
