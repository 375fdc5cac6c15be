"""Reading outcome files, whose columns NAME_success or NAME_correct say which classifiers succeeded on each input."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.outcomes import ClassifierOutcomes
from idkrun.errors import InputError, suggest_choice
from idkrun.labels import normalize_name
from idkrun.streams.trace.costs import read_cost_file, read_prerequisites
from idkrun.streams.trace.labels import find_label_column
from idkrun.tables.table import Table, read_table

_OUTCOME_COLUMN_PATTERN = re.compile(r"(?P<classifier>.+?)[\s_-]+(?P<suffix>success|correct)", re.IGNORECASE)
_COUNT_COLUMN_NAMES = ("count", "counts", "frequency")
_MAX_COUNT = 1e18

# A column is considered sorted if its runs of equal values are this few and this long.
_MAX_RUNS_PER_VALUE = 2  # Two runs also detect a sorted file that was concatenated with itself.
_MIN_MEAN_RUN_LENGTH = 4
_MIN_OUTCOME_RATE = 0.05  # A rarer outcome can have so few runs without being sorted.


@dataclass(frozen=True)
class OutcomeFile:
    """The rows of an outcome file that have a positive count, grouped by sequence.

    Attributes:
        names: The name of each classifier.
        outcomes: The outcomes and costs of the classifiers.
        sequence_ids: The sequence of each row, from the column `stream`, (n_rows,).
        unordered_reason: Why the rows cannot be in time order, or None if they can.
    """

    names: list[str]
    outcomes: ClassifierOutcomes
    sequence_ids: Ints
    unordered_reason: str | None


def has_outcome_column(column_names: list[str]) -> bool:
    """Return whether any of `column_names` has the form NAME_success or NAME_correct."""
    return any(map(_OUTCOME_COLUMN_PATTERN.fullmatch, column_names))


def read_outcome_file(path: Path, cost_path: Path) -> OutcomeFile:
    """Read and validate the outcomes at `path`, with the costs at `cost_path`."""
    table = read_table(path, required_columns=has_outcome_column)
    column_by_classifier = _find_outcome_columns(table)
    if not column_by_classifier:
        raise InputError(
            f"{table.source_name} has no column named NAME_success or NAME_correct. Add one for each classifier. "
            "For a file of names, costs and success rates, omit --cost-file."
        )
    names = list(column_by_classifier)
    columns = list(column_by_classifier.values())
    success_mask = np.array([table.parse_booleans(column) for column in columns]).T
    counts = _parse_counts(table)

    unclassified_mask = ~success_mask.any(axis=1) & (counts > 0)
    if unclassified_mask.any():
        strongest_column = columns[np.argmax(counts @ success_mask)]
        problem = (
            "no classifier succeeds on this input. Add a deterministic classifier, with 1 in every row. If the last "
            f"classifier returns a label even when it is wrong, set its column, such as {strongest_column!r}, to 1."
        )
        raise table.make_error(int(unclassified_mask.argmax()), None, problem)

    sequence_ids = table.factorize_column("stream") if table.find_column("stream") else np.zeros(len(table), np.int64)
    row_indices = np.argsort(sequence_ids, kind="stable")  # Sequences may be interleaved.
    row_indices = row_indices[counts[row_indices] > 0]
    costs = _read_costs(cost_path, names)
    outcomes = ClassifierOutcomes(costs, success_mask[row_indices], counts[row_indices])
    unordered_reason = _find_unordered_reason(table, names, outcomes, row_indices)
    return OutcomeFile(names, outcomes, sequence_ids[row_indices], unordered_reason)


def _find_outcome_columns(table: Table) -> dict[str, str]:
    """Return the outcome column of `table` for each classifier name. NAME_success overrides NAME_correct."""
    match_by_classifier: dict[str, re.Match[str]] = {}
    for column in table.column_names:
        match = _OUTCOME_COLUMN_PATTERN.fullmatch(column)
        if match is None:
            continue
        classifier_key = normalize_name(match["classifier"])
        suffix = normalize_name(match["suffix"])
        previous_match = match_by_classifier.get(classifier_key)
        if previous_match and normalize_name(previous_match["suffix"]) == suffix:
            raise InputError(
                f"{table.source_name}: {column!r} duplicates the column {previous_match.string!r}. Rename one."
            )
        if previous_match is None or suffix == "success":
            match_by_classifier[classifier_key] = match
    return {match["classifier"]: match.string for match in match_by_classifier.values()}


def _parse_counts(table: Table) -> Floats:
    """Return the number of inputs that each row of `table` represents. It is 1 if there is no count column."""
    count_column = next(filter(None, map(table.find_column, _COUNT_COLUMN_NAMES)), None)
    counts = table.parse_numbers(count_column, minimum=0, maximum=_MAX_COUNT) if count_column else np.ones(len(table))
    if not counts.any():
        raise InputError(f"{table.source_name}: every count is 0. Give the number of inputs that each row represents.")
    return counts


def _read_costs(cost_path: Path, names: list[str]) -> Floats:
    """Return the cost of each classifier in `names`, from the cost file at `cost_path`."""
    table = read_table(cost_path, required_columns=["name", "cost", "needs"])
    cost_file = read_cost_file(table)
    for name in names:
        if normalize_name(name) not in cost_file.row_by_name:
            suggestion = suggest_choice(name, cost_file.row_by_name)
            raise InputError(f"{table.source_name} has no cost for {name!r}. Add a row. {suggestion}")
    has_prerequisites = max(read_prerequisites(names, cost_file)) >= 0
    if has_prerequisites:
        raise InputError(
            f"{table.source_name}: idkrun plan does not support prerequisites, which the column 'needs' declares. "
            "Use idkrun replay, or give the total cost of each classifier and remove the column."
        )
    rows = [cost_file.row_by_name[normalize_name(name)] for name in names]
    return cost_file.costs[rows]


def _find_unordered_reason(
    table: Table, names: list[str], outcomes: ClassifierOutcomes, row_indices: Ints
) -> str | None:
    """Return why `outcomes`, the rows of `table` at `row_indices`, cannot be in time order, or None if they can.

    A sorted file resembles a highly autocorrelated stream, and a controller fitted on it fails on real traffic.
    """
    if table.unordered_reason:
        return table.unordered_reason
    if (outcomes.counts != 1).any():
        return "aggregated counts have no time order"
    for name, success_mask, success_rate in zip(names, outcomes.success_mask.T, outcomes.success_rates, strict=True):
        if _MIN_OUTCOME_RATE <= success_rate <= 1 - _MIN_OUTCOME_RATE and _is_sorted(success_mask):
            return f"the rows appear to be sorted by the outcome of {name}"
    label_column = find_label_column(table)
    if label_column and _is_sorted(table.factorize_column(label_column)[row_indices]):
        return f"the rows appear to be sorted by {label_column}"
    return None


def _is_sorted(values: Ints | Bools) -> bool:
    """Return whether `values` (n_rows,) is not constant, and has so few runs that it was probably sorted."""
    run_values = values[np.append(True, values[1:] != values[:-1])]
    if len(run_values) <= 1:
        return False
    max_run_count = min(_MAX_RUNS_PER_VALUE * len(np.unique(run_values)), len(values) / _MIN_MEAN_RUN_LENGTH)
    return len(run_values) <= max_run_count
