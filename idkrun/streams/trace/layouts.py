"""`TraceLayout`: which cells of a table hold each model's output on each input.

In the wide layout, a row is one input, and the columns are named MODEL_FIELD. In the long layout, a row is one
model's output on one input, and the columns are named FIELD.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from idkrun.arrays import Ints
from idkrun.errors import InputError
from idkrun.labels import normalize_name
from idkrun.streams.trace.column_names import INPUT_COLUMN_NAMES, MODEL_COLUMN_NAMES
from idkrun.tables.table import Table

ABSENT_ROW = -1  # In `TraceLayout.row_indices`: the table has no row for this model and input.

# For one model, maps each field to its candidate columns, and each of those to the field alias in its name.
type FieldColumns = dict[str, dict[str, str]]


@dataclass(frozen=True)
class TraceLayout:
    """The location in `table` of each model's fields. Inputs are in time order.

    Attributes:
        table: The source table.
        model_names: (n_models,)
        field_columns: (n_models,) The candidate columns for each model's fields.
        sequence_ids: (n_inputs,) The sequence that each input belongs to.
        row_indices: None in the wide layout. In the long layout, the table row (n_models, n_inputs) of each output,
            or `ABSENT_ROW`.
        is_sorted_by_input: Whether the order of the inputs comes from their numeric IDs, and not from the rows.
    """

    table: Table
    model_names: list[str]
    field_columns: list[FieldColumns]
    sequence_ids: Ints
    row_indices: Ints | None = None
    is_sorted_by_input: bool = False

    @property
    def is_wide(self) -> bool:
        return self.row_indices is None

    @property
    def model_count(self) -> int:
        return len(self.model_names)

    @property
    def input_count(self) -> int:
        return len(self.sequence_ids)

    def has_field(self, field: str) -> bool:
        """Return whether any model has a column for `field`."""
        return any(field in columns for columns in self.field_columns)

    def get_canonical_column_name(self, model_index: int, field: str) -> str:
        """Return the column name that messages recommend for `field` of the model at `model_index`."""
        return f"{self.model_names[model_index]}_{field}" if self.is_wide else field

    def require_field_column(self, model_index: int, field: str) -> str:
        """Return the column for `field` of the model at `model_index`. The field's own name beats its other aliases.

        Raises:
            InputError: There is no such column, or several are equally preferred.
        """
        source_name = self.table.source_name
        model_name = self.model_names[model_index]
        canonical_name = self.get_canonical_column_name(model_index, field)
        if field not in self.field_columns[model_index]:
            raise InputError(
                f"{source_name} has no column {canonical_name!r}. Add it, or if {model_name!r} is not a model to "
                f"use, remove its {'columns' if self.is_wide else 'rows'}."
            )
        alias_by_column = self.field_columns[model_index][field]
        columns = [column for column, alias in alias_by_column.items() if alias == field] or list(alias_by_column)
        if len(columns) > 1:
            raise InputError(
                f"{source_name}: both {columns[0]!r} and {columns[1]!r} could be the {field} of {model_name!r}. "
                f"Remove one, or rename the one to use to {canonical_name!r}."
            )
        return columns[0]

    def read_field(
        self, field: str, parse_column: Callable[[str], Any], fill_value: Any, model_indices: Sequence[int] = ()
    ) -> list[Any]:
        """Return an array (n_inputs,) of `field` for each of `model_indices`, or for every model if that is empty.

        `parse_column` maps a column name to an array with a value for each table row. In the long layout it is
        called once for each column, and an absent row gets `fill_value`.
        """
        model_indices = model_indices or range(self.model_count)
        columns = [self.require_field_column(index, field) for index in model_indices]
        if self.row_indices is None:
            return list(map(parse_column, columns))
        values_by_column = {column: parse_column(column) for column in dict.fromkeys(columns)}
        return [
            pd.api.extensions.take(
                values_by_column[column], self.row_indices[index], allow_fill=True, fill_value=fill_value
            )
            for index, column in zip(model_indices, columns, strict=True)
        ]

    def find_unassigned_columns(self) -> list[str]:
        """Return the columns that are neither a field of a model nor the name of a model, an input or a sequence."""
        assigned_columns: set[str] = set()
        for columns_by_field in self.field_columns:
            for columns in columns_by_field.values():
                assigned_columns.update(columns)
        key_column_names = ("stream", *INPUT_COLUMN_NAMES, *MODEL_COLUMN_NAMES)
        return [
            column
            for column in self.table.column_names
            if column not in assigned_columns and normalize_name(column) not in key_column_names
        ]
