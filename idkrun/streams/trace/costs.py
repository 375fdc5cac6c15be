"""Each model's cost on each input, from a cost file or from the trace's time columns, and its prerequisite."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from idkrun.arrays import Floats
from idkrun.errors import InputError, suggest_choice
from idkrun.labels import normalize_name
from idkrun.streams.sentinels import NONE
from idkrun.streams.trace.column_names import infer_cost_unit
from idkrun.streams.trace.layouts import TraceLayout
from idkrun.tables.number_formats import MISSING_VALUE_TOKENS
from idkrun.tables.table import Table

_MAX_COST = 1e100
_NO_PREREQUISITE_TOKENS = (*MISSING_VALUE_TOKENS, "-", "none")
_PREREQUISITE_TERMS = ("requires", "depends", "dependency", "prerequisite", "after", "parent")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CostFile:
    """A table with the columns `name` and `cost`, and optionally `needs`, which names a model's prerequisite.

    Attributes:
        table: The source table.
        row_by_name: The row index of each normalized model name.
        costs: (n_rows,) The cost in each row.
    """

    table: Table
    row_by_name: dict[str, int]
    costs: Floats


def read_cost_file(table: Table) -> CostFile:
    """Parse `table` as a cost file. Raise InputError for a blank or duplicate name, or an invalid cost."""
    table.report_unknown_columns(["name", "cost"], {"needs": _PREREQUISITE_TERMS})
    row_by_name: dict[str, int] = {}
    for row_index, name in enumerate(table.get_text("name")):
        if not name:
            problem = "the model has no name. Fill it in, or remove the row."
            raise table.make_error(row_index, table.find_column("name"), problem)
        normalized_name = normalize_name(name)
        if normalized_name in row_by_name:
            raise table.make_error(row_index, table.find_column("name"), f"{name!r} is listed twice. Remove one row.")
        row_by_name[normalized_name] = row_index
    return CostFile(table, row_by_name, table.parse_numbers("cost", minimum=0, maximum=_MAX_COST))


def read_prerequisites(model_names: list[str], cost_file: CostFile | None) -> tuple[int, ...]:
    """Return the index in `model_names` of each model's prerequisite in the column `needs` of `cost_file`, or NONE.

    Raises:
        InputError: A prerequisite is not in `model_names`, or the prerequisites form a cycle.
    """
    prerequisites = [NONE] * len(model_names)
    needs_column = None if cost_file is None else cost_file.table.find_column("needs")
    if cost_file is None or not needs_column:
        return tuple(prerequisites)

    index_by_name = {normalize_name(name): index for index, name in enumerate(model_names)}
    prerequisite_names = cost_file.table.get_text(needs_column)
    for normalized_name, model_index in index_by_name.items():
        row_index = cost_file.row_by_name.get(normalized_name)
        if row_index is None:
            continue
        prerequisite_name = prerequisite_names[row_index]
        prerequisite_index = index_by_name.get(normalize_name(prerequisite_name))
        if prerequisite_index is not None:
            prerequisites[model_index] = prerequisite_index
        elif prerequisite_name not in _NO_PREREQUISITE_TOKENS:
            problem = (
                f"{model_names[model_index]!r} needs {prerequisite_name!r}, which is not a model in the trace. "
                f"Name one model, or leave the cell blank. {suggest_choice(prerequisite_name, model_names)}"
            )
            raise cost_file.table.make_error(row_index, needs_column, problem)

        cycle = _find_cycle(prerequisites, model_index)
        if cycle is not None:
            cycle_text = " needs ".join(repr(model_names[index]) for index in cycle)
            problem = f"{cycle_text}, which is a cycle. Leave the cell blank for the model that runs first."
            raise cost_file.table.make_error(row_index, needs_column, problem)
    return tuple(prerequisites)


def _find_cycle(prerequisites: list[int], model_index: int) -> list[int] | None:
    """Return the path in `prerequisites` from `model_index` back to itself, or None. No other cycle may exist."""
    path = [model_index]
    while prerequisites[path[-1]] != NONE:
        path.append(prerequisites[path[-1]])
        if path[-1] == model_index:
            return path
    return None


def read_times(layout: TraceLayout, cost_file: CostFile | None) -> Floats:
    """Return the cost (n_models, n_inputs) of each model on each input.

    A model's cost in `cost_file` overrides its time column. A missing time is replaced by the model's mean time.
    """
    times = np.empty((layout.model_count, layout.input_count))
    timed_model_indices = []
    for model_index, name in enumerate(layout.model_names):
        if cost_file is not None and normalize_name(name) in cost_file.row_by_name:
            times[model_index] = cost_file.costs[cost_file.row_by_name[normalize_name(name)]]
        elif "time" in layout.field_columns[model_index]:
            timed_model_indices.append(model_index)
        elif cost_file is not None:
            raise InputError(
                f"{cost_file.table.source_name} has no cost for the model {name!r}. Add a row. "
                f"{suggest_choice(name, cost_file.row_by_name)}"
            )
        else:
            raise _make_missing_cost_error(layout, model_index)
    if not timed_model_indices:
        return times

    _check_same_unit(layout, timed_model_indices)
    if cost_file is not None:
        _check_partial_cost_file(layout, cost_file, layout.model_names[timed_model_indices[0]])
    parse_times = partial(layout.table.parse_numbers, allow_missing=True, minimum=0, maximum=_MAX_COST)
    time_columns = layout.read_field("time", parse_times, np.nan, timed_model_indices)
    for model_index, recorded_times in zip(timed_model_indices, time_columns, strict=True):
        missing_mask = np.isnan(recorded_times)
        if missing_mask.all():
            raise _make_missing_cost_error(layout, model_index)
        times[model_index] = recorded_times
        if missing_mask.any():
            known_times = recorded_times[~missing_mask]
            # Clipping removes the rounding error from the mean of a constant, so that the cost stays constant.
            times[model_index, missing_mask] = np.clip(known_times.mean(), known_times.min(), known_times.max())
    return times


def _make_missing_cost_error(layout: TraceLayout, model_index: int) -> InputError:
    """Return the error for the model at `model_index`, whose time column is absent or has no value."""
    action = "Fill in its" if "time" in layout.field_columns[model_index] else "Add a"
    time_column = layout.get_canonical_column_name(model_index, "time")
    return InputError(
        f"{layout.table.source_name}: the model {layout.model_names[model_index]!r} has no cost. {action} column "
        f"{time_column!r}, or pass --cost-file with the columns name and cost."
    )


def _check_same_unit(layout: TraceLayout, model_indices: list[int]) -> None:
    """Raise InputError if the names of the time columns of `model_indices` imply more than one unit."""
    time_columns = [layout.require_field_column(index, "time") for index in model_indices]
    column_by_unit = {infer_cost_unit(column): column for column in time_columns}
    if len(column_by_unit) > 1:
        first_column, second_column, *_ = column_by_unit.values()
        raise InputError(
            f"{layout.table.source_name}: the column names {first_column!r} and {second_column!r} imply different "
            "units. Record every model's cost in the same unit, in columns with the same suffix."
        )


def _check_partial_cost_file(layout: TraceLayout, cost_file: CostFile, unlisted_name: str) -> None:
    """Log that `cost_file` omits the model `unlisted_name`, or raise InputError if it also lists an unknown model.

    The unknown name is then probably mistyped, and the model would keep its recorded times, perhaps in another unit.
    """
    source_name = cost_file.table.source_name
    unknown_names = set(cost_file.row_by_name) - set(map(normalize_name, layout.model_names))
    if unknown_names:
        raise InputError(
            f"{source_name} has no cost for the model {unlisted_name!r}, and lists {min(unknown_names)!r}, which is "
            "not in the trace. Correct the name, or remove its row."
        )
    _logger.info(
        "%s has no cost for %r, so its times in the trace are used. Check that both files use the same unit.",
        source_name,
        unlisted_name,
    )
