"""Inference of a table's `TraceLayout`: whether it is wide or long, which models it has, and the order of inputs."""

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun.arrays import Ints
from idkrun.errors import InputError
from idkrun.labels import normalize_name
from idkrun.streams.trace.column_names import (
    AMBIGUOUS_PREDICTION_ALIASES,
    INPUT_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    MODEL_COLUMN_NAMES,
    ColumnNameSplit,
    find_field,
    group_probability_columns,
    normalize_column_name,
    split_column_name,
)
from idkrun.streams.trace.input_ids import (
    check_unique_keys,
    factorize_input_ids,
    log_input_id_jumps,
    order_inputs_by_appearance,
    order_inputs_by_numeric_id,
    read_sequence_ids,
    try_parse_numeric_ids,
)
from idkrun.streams.trace.layouts import ABSENT_ROW, FieldColumns, TraceLayout
from idkrun.tables.table import Table

_MAX_MODELS = 100
_MAX_LISTED_COLUMNS = 8
_OUTCOME_FIELDS = ("prediction", "correct")
# Other dots are part of a model's name, as in "gpt-4.1.csv.gz".
_FILE_EXTENSIONS = re.compile(r"(\.[a-z]+)?(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


def detect_layout(table: Table, cost_file_names: Collection[str]) -> TraceLayout:
    """Return the layout of the trace in `table`.

    `cost_file_names` has the normalized model names in the cost file, which help to tell models from other columns.

    Raises:
        InputError: `table` is not a trace.
    """
    long_field_columns = _find_long_field_columns(table.column_names)
    model_column = table.find_column("classifier")
    if model_column:
        return _build_long_layout(table, table.parse_labels(model_column), long_field_columns)

    # An alias of "classifier", such as "model", implies the long layout only beside a field other than the time.
    if long_field_columns.keys() - {"time"}:
        model_column = _find_aliased_column(table, MODEL_COLUMN_NAMES)
    wide_models = _find_wide_models(table, cost_file_names)
    if all(_is_long_prediction(columns, long_field_columns) for columns in wide_models.values()):
        if model_column:
            return _build_long_layout(table, table.parse_labels(model_column), long_field_columns)
        if table.row_paths is not None and long_field_columns.keys() & _OUTCOME_FIELDS:
            return _build_long_layout(table, _extract_model_names(table.row_paths), long_field_columns)
    if wide_models:
        return _build_wide_layout(table, wide_models)
    listed_columns = ", ".join(table.column_names[:_MAX_LISTED_COLUMNS])
    if long_field_columns.keys() & _OUTCOME_FIELDS:
        remedy = "It looks like one model's outputs: pass the directory that has one such file for each model."
    else:
        remedy = "If it is a table of features, run idkrun trace to create a trace from it."
    raise InputError(
        f"{table.source_name} is not a trace: no column is named NAME_prediction, NAME_correct or classifier "
        f"(its first columns are {listed_columns}). {remedy}"
    )


def validate_model_file(path: Path, column_names: list[str]) -> None:
    """Raise InputError unless `column_names`, those of the file `path` in a directory, hold one model's outputs."""
    has_probabilities = "" in group_probability_columns(column_names)
    if not has_probabilities and not _find_long_field_columns(column_names).keys() & _OUTCOME_FIELDS:
        raise InputError(
            f"{path} has no column 'prediction'. A trace directory holds Parquet parts, or one file for each model "
            "with the columns input and prediction. Rename the column, or move the file out of the directory."
        )


def _extract_model_names(row_paths: pd.Categorical) -> pd.Categorical:
    """Return the model of each of the relative `row_paths` (n_rows,): its top directory, or else its file's stem."""
    names = [
        path.parts[0] if path.parent.name else _FILE_EXTENSIONS.sub("", path.name) for path in row_paths.categories
    ]
    return pd.Categorical(names).take(row_paths.codes)


def _find_aliased_column(table: Table, aliases: Sequence[str]) -> str | None:
    """Return the column named `aliases[0]`, or else the only column named by one of `aliases`, or else None."""
    canonical_name = aliases[0]
    canonical_column = table.find_column(canonical_name)
    if canonical_column:
        return canonical_column
    columns = [column for column in map(table.find_column, aliases) if column]
    if len(columns) > 1:
        raise InputError(
            f"{table.source_name}: both {columns[0]!r} and {columns[1]!r} could be the {canonical_name} column. "
            f"Rename the one to use to {canonical_name!r}."
        )
    return columns[0] if columns else None


def _find_long_field_columns(column_names: list[str]) -> FieldColumns:
    """Return the `column_names` whose whole name is a field alias, as in the long layout."""
    field_columns: FieldColumns = {}
    for column in column_names:
        alias = normalize_column_name(column)
        field = find_field(alias)
        if field and alias not in AMBIGUOUS_PREDICTION_ALIASES:
            field_columns.setdefault(field, {})[column] = alias
    return field_columns


def _is_long_prediction(wide_field_columns: FieldColumns, long_field_columns: FieldColumns) -> bool:
    """Return whether an apparent wide-layout model has prediction columns, all of which fit the long layout too.

    Beside a column "model", the column "y_pred" is the prediction, and not the prediction of a model named "y".
    """
    if "prediction" not in wide_field_columns:
        return False
    return wide_field_columns["prediction"].keys() <= long_field_columns.get("prediction", {}).keys()


def _find_wide_models(table: Table, cost_file_names: Collection[str]) -> dict[str, FieldColumns]:
    """Return the field columns of each model that the MODEL_FIELD column names of `table` define."""
    splits_by_column: dict[str, list[ColumnNameSplit]] = {}
    for column in table.column_names:
        splits = split_column_name(column)
        if splits and normalize_name(column) not in LABEL_COLUMN_NAMES:
            splits_by_column[column] = splits

    # "a_inference_time" is the time of "a", unless a model is named "a_inference". The prediction and correct columns
    # resolve this ambiguity.
    known_model_keys = set()
    for splits in splits_by_column.values():
        known_model_keys.update(_extract_outcome_model_keys(splits))

    model_name_by_key: dict[str, str] = {}
    candidate_models: dict[str, FieldColumns] = {}
    for column, splits in splits_by_column.items():
        known_splits = [split for split in splits if normalize_name(split.model_name) in known_model_keys]
        best_split = (known_splits or splits)[0]
        model_name = model_name_by_key.setdefault(normalize_name(best_split.model_name), best_split.model_name)
        field_columns = candidate_models.setdefault(model_name, {})
        field_columns.setdefault(best_split.field, {})[column] = best_split.alias

    table_has_canonical_names = any(map(_has_canonical_name, candidate_models.values()))
    return {
        name: field_columns
        for name, field_columns in candidate_models.items()
        if _is_model(field_columns, normalize_name(name) in cost_file_names, table_has_canonical_names)
    }


def _extract_outcome_model_keys(splits: list[ColumnNameSplit]) -> set[str]:
    """Return the normalized model names for which the column with these `splits` is a prediction or correct column.

    A split counts if its alias is the field's own name, or if it has the shortest model name.
    """
    model_keys = {normalize_name(split.model_name) for split in splits if split.alias in _OUTCOME_FIELDS}
    shortest_split = splits[-1]
    if shortest_split.field in _OUTCOME_FIELDS:
        model_keys.add(normalize_name(shortest_split.model_name))
    return model_keys


def _has_canonical_name(field_columns: FieldColumns) -> bool:
    """Return whether one of `field_columns` ends in "prediction", "confidence" or "correct", not in another alias."""
    return any(field in field_columns.get(field, {}).values() for field in ("prediction", "confidence", "correct"))


def _is_model(field_columns: FieldColumns, is_in_cost_file: bool, table_has_canonical_names: bool) -> bool:
    """Return whether `field_columns` belong to a model, and do not merely end in a field alias.

    A lone "start_time", "risk_score" or "user_class" is not a model, nor is a lone "last_pred" beside "a_prediction".
    """
    if _has_canonical_name(field_columns):
        return True
    if "prediction" not in field_columns:
        return False
    if AMBIGUOUS_PREDICTION_ALIASES.issuperset(field_columns["prediction"].values()):
        return is_in_cost_file or "confidence" in field_columns
    return is_in_cost_file or len(field_columns) > 1 or not table_has_canonical_names


def _build_wide_layout(table: Table, models: dict[str, FieldColumns]) -> TraceLayout:
    """Return the wide layout of `models`, with the inputs in file order. An "input" column is only validated."""
    _check_model_count(table, len(models))
    sequence_ids = read_sequence_ids(table)
    input_column = table.find_column("input")
    if input_column:
        numeric_ids = try_parse_numeric_ids(table, input_column)
        input_codes = factorize_input_ids(table, input_column, numeric_ids, sequence_ids)
        check_unique_keys(table, input_column, input_codes, is_per_model=False)
        if numeric_ids is not None:
            log_input_id_jumps(table, input_column, numeric_ids, np.arange(len(table)), sequence_ids)
    return TraceLayout(table, list(models), list(models.values()), sequence_ids)


def _build_long_layout(table: Table, row_model_names: pd.Categorical, field_columns: FieldColumns) -> TraceLayout:
    """Return the long layout whose rows belong to `row_model_names` (n_rows,), and have `field_columns`.

    Models are in order of appearance. Inputs are in order of their IDs if those are numeric, and else of appearance.
    """
    model_codes, category_indices = pd.factorize(row_model_names.codes)
    model_names = list(row_model_names.categories[category_indices])
    model_count = len(model_names)
    _check_model_count(table, model_count)

    input_column = _find_aliased_column(table, INPUT_COLUMN_NAMES) or table.require_column("input")
    row_sequence_ids = read_sequence_ids(table)
    numeric_ids = try_parse_numeric_ids(table, input_column)
    input_codes = factorize_input_ids(table, input_column, numeric_ids, row_sequence_ids)
    check_unique_keys(table, input_column, input_codes * model_count + model_codes, is_per_model=True)

    # The codes are in order of appearance, so their running maximum increases at each input's first row.
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(input_codes), prepend=-1))
    row_indices = np.full((model_count, len(first_rows)), ABSENT_ROW)
    row_indices[model_codes, input_codes] = np.arange(len(table))
    has_absent_rows = row_indices.size > len(table)
    if has_absent_rows:
        _check_models_share_inputs(table, input_column, model_names, row_indices)

    if numeric_ids is None:
        time_order = order_inputs_by_appearance(input_codes, first_rows, row_indices[0] != ABSENT_ROW)
    else:
        time_order = order_inputs_by_numeric_id(numeric_ids[first_rows], row_sequence_ids[first_rows])
    ordered_first_rows = first_rows[time_order]
    sequence_ids = row_sequence_ids[ordered_first_rows]
    if numeric_ids is not None:
        log_input_id_jumps(table, input_column, numeric_ids, ordered_first_rows, sequence_ids)
    return TraceLayout(
        table,
        model_names,
        _assign_field_columns(table, field_columns, model_codes, model_count),
        sequence_ids,
        row_indices[:, time_order],
        is_sorted_by_input=numeric_ids is not None,
    )


def _assign_field_columns(
    table: Table, field_columns: FieldColumns, model_codes: Ints, model_count: int
) -> list[FieldColumns]:
    """Return the long layout's `field_columns` that each model uses, given the model of each row (n_rows,).

    Models from different files may use different aliases, and a model may have no confidence.
    """
    columns_by_model: list[FieldColumns] = [{} for _ in range(model_count)]
    for field, alias_by_column in field_columns.items():
        for column, alias in alias_by_column.items():
            value_counts = np.bincount(model_codes[~table.get_blank_mask(column)], minlength=model_count)
            for model_index in np.flatnonzero(value_counts):
                columns_by_model[model_index].setdefault(field, {})[column] = alias
        # Any other absence is reported by the field's reader.
        is_optional = field == "confidence" and any(field in model_columns for model_columns in columns_by_model)
        if not is_optional:
            for model_columns in columns_by_model:
                model_columns.setdefault(field, alias_by_column)
    return columns_by_model


def _check_models_share_inputs(table: Table, input_column: str, model_names: list[str], row_indices: Ints) -> None:
    """Raise InputError if two models have no input in common in `row_indices` (n_models, n_inputs).

    An absent row is read as a model failure. Without this check, a mistyped model name would be accepted as another
    model, and a row number as an input ID.
    """
    present_mask = row_indices != ABSENT_ROW
    present_bits = np.packbits(present_mask, axis=1)
    for first, second in combinations(range(len(model_names)), 2):
        if not (present_bits[first] & present_bits[second]).any():
            first_rows = [row_indices[index][present_mask[index]].min() for index in (first, second)]
            problem = (
                f"{model_names[first]!r} and {model_names[second]!r} have no input in common. If they are the same "
                f"model, use one name. Otherwise, record both on the same inputs, with the same {input_column!r} in "
                "both rows."
            )
            raise table.make_error(max(first_rows), None, problem)


def _check_model_count(table: Table, model_count: int) -> None:
    if model_count > _MAX_MODELS:
        raise InputError(
            f"{table.source_name} has {model_count:,} models, and the limit is {_MAX_MODELS}. Keep only the most "
            "promising ones."
        )
