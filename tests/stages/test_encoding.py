"""Validation and encoding of training data."""

import numpy as np
import pandas as pd
import pytest

from idkrun import InputError
from idkrun.stages.preprocessing.encoding import encode_training_data
from tests.stages.clinic import COSTS, STAGES, make_clinic_table, make_numeric_data

X, Y = make_numeric_data(20)
FRAME = pd.DataFrame(X, columns=["glucose", "age", "bmi", "scan"])


def encode_new_values(training_categories, new_values):
    """Return the codes of `new_values` in a column that was fitted on the 12 `training_categories`."""
    _, schema, _ = encode_training_data(pd.DataFrame({"x": pd.Categorical(training_categories)}), [0, 1] * 6)
    read_stage = schema.make_reader(pd.DataFrame({"x": new_values}))
    return read_stage(0, np.arange(len(new_values))).ravel()


def test_encode_orders_columns_by_stage_and_encodes_categories():
    table = make_clinic_table(40)
    dataset, schema, classes = encode_training_data(table, table.outcome, STAGES, COSTS, {"sick": 3})
    ward_categories = np.array(schema.stages[0][1].categories)
    np.testing.assert_array_equal(dataset.features[:, [0, 2, 3]], table[["age", "blood", "scan"]])
    assert ward_categories[dataset.features[:, 1].astype(int)].tolist() == table.ward.tolist()
    assert ward_categories[0] == table.ward.mode()[0]
    assert classes[dataset.labels].tolist() == table.outcome.tolist()
    assert dataset.cumulative_widths == (2, 3, 4)
    assert dataset.class_weights.tolist() == [3, 1]
    assert dataset.categorical_mask.tolist() == [False, True, False, False]


def test_encode_does_not_copy_float_array_in_stage_order():
    dataset, _, _ = encode_training_data(X, Y)
    assert dataset.features is X


@pytest.mark.parametrize("row_count", [12, 1200])  # Small and large DataFrames take different code paths.
@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, None, 0], "Int64"),
        pd.array([1, None, 0], "Float32"),
        pd.arrays.SparseArray([1, np.nan, 0]),
        pd.array([True, None, False], "boolean"),
        pd.array(["1", "?", "0.0"], "string"),
        np.array([1, pd.NA, False], object),
        np.array([1, None, 0], object),
    ],
)
def test_encode_accepts_numbers_with_missing_values_in_any_dtype(values, row_count):
    table = pd.DataFrame({"x": values}).iloc[np.arange(row_count) % 3].assign(other="text")
    dataset, _, _ = encode_training_data(table, np.arange(row_count) % 2, [["x"]])
    np.testing.assert_array_equal(dataset.features[:3, 0], [1, np.nan, 0])


def test_encode_accepts_sparse_column_with_text_column():
    frame = pd.DataFrame({"x": pd.arrays.SparseArray([0.0, 1.5] * 6), "ward": ["north", "south"] * 6})
    dataset, _, _ = encode_training_data(frame, [0, 1] * 6)
    assert dataset.features[:2].tolist() == [[0, 0], [1.5, 1]]


@pytest.mark.parametrize("new_values", [[1, 2, 3], [1.0, 2.0, np.nan], ["1", "2", "new"]])
def test_reader_matches_numeric_category_in_any_type_and_maps_unknown_to_nan(new_values):
    np.testing.assert_array_equal(encode_new_values([1, 1, 2] * 4, new_values), [0, 1, np.nan])


@pytest.mark.parametrize(
    ("training_categories", "new_values", "expected_codes"),
    [
        (["FALSE", "TRUE"], [True, False, None], [1, 0, np.nan]),
        (["North", "Süd"], [" north", "SU\u0308D", "west"], [0, 1, np.nan]),
        (["01", "02"], [2, 1, 3], [1, 0, np.nan]),
        (["AB", "ab"], ["ab", "AB", "Ab"], [1, 0, np.nan]),
        (["?", "None"], ["None", "?", ""], [0, np.nan, np.nan]),
    ],
)
def test_reader_matches_normalized_category_unless_ambiguous(training_categories, new_values, expected_codes):
    np.testing.assert_array_equal(encode_new_values(training_categories * 6, new_values), expected_codes)


def test_balanced_class_weight_equalizes_class_totals():
    dataset, _, _ = encode_training_data(X, [0] * 15 + [1] * 5, class_weight="balanced")
    assert dataset.class_weights * [15, 5] == pytest.approx([10, 10])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": FRAME, "stages": [["glucse"]]}, "Did you mean 'glucose'"),
        ({"X": FRAME, "stages": [["age"], [1]]}, "'age' appears in `stages` more than once"),
        ({"X": FRAME.rename(columns={"bmi": "age"})}, "two columns named 'age'"),
        ({"X": FRAME.assign(bmi=pd.Timestamp(0))}, "'bmi' has dtype datetime"),
        ({"X": FRAME.assign(bmi=[*map(str, range(19)), "oops"])}, "'bmi'.*'oops'"),
        ({"X": np.where(X[3, 2] == X, np.inf, X)}, "'2' is infinite in row 3"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"stages": [[4]]}, "from 0 to 3"),
        ({"stages": [[-1]]}, "from 0 to 3"),
        ({"stages": [[True]]}, "from 0 to 3"),
        ({"stages": [0, 1]}, "a list of columns for each stage"),
        ({"stages": [[0], []]}, "a list of columns for each stage"),
        ({"stages": [[0], [1]], "costs": [1]}, "one cost for each stage"),
        ({"costs": [-1]}, "non-negative"),
        ({"costs": [np.nan]}, "finite"),
        ({"y": Y[:-1]}, "one label for each row"),
        ({"y": ["a"] * 20}, "only one class, 'a'"),
        ({"y": range(20)}, "like an ID"),
        ({"y": X[:, 0]}, "continuous"),
        ({"y": [None, *["a", "b"] * 9, "a"]}, "row 0"),
        ({"y": np.array([1, "a"] * 10, object)}, "mixes text and numbers"),
        ({"X": X[:6], "y": Y[:6]}, "too few rows"),
        ({"class_weight": {2: 5}}, "class 2, which no row has"),
        ({"X": FRAME.assign(bmi=["0", "1"] * 9 + ["0", "oops"])}, "'bmi'.*'oops'"),
        ({"X": FRAME.assign(sick=Y), "y": pd.Series(Y, name="sick")}, "label 'sick' is inside a stage"),
        ({"stages": [{0, 1}]}, "a list of columns for each stage"),
        ({"class_weight": {1: 0}}, "above 0"),
    ],
)
def test_encode_rejects_invalid_argument(overrides, message):
    arguments = {"X": X, "y": Y} | overrides
    with pytest.raises(InputError, match=message):
        encode_training_data(**arguments)
