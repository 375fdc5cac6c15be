"""Values, labels and column names are interpreted identically in a file and in Python objects."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from idkrun import InputError, MultiStageClassifier
from idkrun.cli.train import train
from idkrun.labels import LabelIndex, match_names, normalize_label
from idkrun.stages.preprocessing.columns import FeatureColumn
from idkrun.stages.preprocessing.encoding import encode_training_data
from idkrun.stages.preprocessing.staged_table import read_staged_table

ROW_COUNT = 24
COLUMN_DOMAINS = [
    [0.5, -1.25, 1.125, np.nan],
    [1, 2, 2**40],
    [True, False],
    [True, False, None],
    ["Yes", "yes", "No", "no", "?"],
    ["a", "A", " a", "Süd", "Su\u0308d", None],
    ["2", "4.0", "4", "more", "most"],
    ["1.5", "NA", "none", "2", ""],
    ["1,2", "2,3"],
    [1, 2.0, "x", "01"],
    ["1.5 kg", "2.5 kg"],
]
LABEL_DOMAINS = [[0, 1], [True, False], ["Yes", "yes", "No", "no"], ["a", "A"], [1.0, 2.0]]


def sample_column(domain, rng):
    """Return `ROW_COUNT` values in random order, with each value of `domain` about equally often."""
    return [domain[index] for index in rng.permutation(ROW_COUNT) % len(domain)]


def encode_file(path, stages):
    table = read_staged_table(path, "y", [",".join(stage) for stage in stages])
    return encode_training_data(table.features, table.typed_labels, stages)


@settings(max_examples=60)
@given(
    column_domains=st.lists(st.sampled_from(COLUMN_DOMAINS), min_size=2, max_size=4),
    label_domain=st.sampled_from(LABEL_DOMAINS),
    seed=st.integers(0, 99),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
)
def test_file_and_data_frame_encode_to_same_dataset(
    tmp_path_factory, column_domains, label_domain, seed, line_terminator
):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({f"x{index}": sample_column(domain, rng) for index, domain in enumerate(column_domains)})
    y = sample_column(label_domain, rng)
    stages = [["x0"], list(frame)[1:]]
    path = tmp_path_factory.getbasetemp() / "schema.csv"
    frame.assign(y=y).to_csv(path, index=False, lineterminator=line_terminator)

    try:
        file_dataset, file_schema, file_classes = encode_file(path, stages)
    except InputError:
        with pytest.raises(InputError):
            encode_training_data(frame, y, stages)
        return
    frame_dataset, frame_schema, frame_classes = encode_training_data(frame, y, stages)
    assert frame_schema == file_schema
    assert frame_classes.tolist() == file_classes.tolist()
    np.testing.assert_array_equal(frame_dataset.features, file_dataset.features)
    np.testing.assert_array_equal(frame_dataset.labels, file_dataset.labels)


def test_train_command_and_fit_produce_same_model(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {f"x{index}": rng.choice(np.array(COLUMN_DOMAINS[index], object), 200) for index in (0, 3, 4, 5, 6, 7)}
    )
    label_noise_mask = rng.random(200) < 0.1
    sick_mask = frame.x4.isin(["Yes", "yes"]) ^ label_noise_mask
    y = np.where(sick_mask, "sick", rng.choice(["well", "Well"], 200))
    frame.assign(y=y).to_csv(tmp_path / "table.csv", index=False)

    arguments = f"--data {tmp_path}/table.csv --label y --stage 1-2 --stage 3-6 --out {tmp_path}/model.json"
    assert CliRunner().invoke(train, arguments).exit_code == 0
    command_model = MultiStageClassifier.load(tmp_path / "model.json")
    python_model = MultiStageClassifier([["x0", "x3"], ["x4", "x5", "x6", "x7"]]).fit(frame, y)
    assert len(python_model.classes_) == 2
    assert np.mean(python_model.predict(frame) == "sick") > 0.2
    np.testing.assert_array_equal(command_model.predict(frame), python_model.predict(frame))
    np.testing.assert_array_equal(command_model.predict_proba(frame), python_model.predict_proba(frame))


@pytest.mark.parametrize("row_count", [12, 1200])  # Small and large DataFrames take different code paths.
def test_reader_distinguishes_integer_categories_beyond_float_precision(row_count):
    codes = 2**60 + np.arange(row_count) % 3
    frame = pd.DataFrame({"code": codes, "x": 0.5})
    _, schema, _ = encode_training_data(frame.astype({"code": "category"}), np.arange(row_count) % 2)
    read_stage = schema.make_reader(frame.assign(code=codes + 1))
    np.testing.assert_array_equal(read_stage(0, np.arange(3))[:, 0], [1, 2, np.nan])


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("is_list_of_rows", [False, True])
def test_masked_value_is_missing(dtype, is_list_of_rows):
    X = np.ma.masked_equal(np.array([[1, -999], [2, 3]] * 6, dtype), -999)
    dataset, schema, _ = encode_training_data(list(X) if is_list_of_rows else X, [0, 1] * 6, [[0], [1]])
    np.testing.assert_array_equal(dataset.features[:2], [[1, np.nan], [2, 3]])
    np.testing.assert_array_equal(schema.read_stage(1, X[:2, 1], row_count=2), [[np.nan], [3]])
    with pytest.raises(InputError, match="y is masked in row 1"):
        encode_training_data(X, np.ma.masked_equal([0, 9, 1] * 4, 9))


def test_reader_matches_columns_by_name_and_warns_when_matching_by_position():
    frame = pd.DataFrame({"Blood Pressure": np.arange(12.0), "t": 1.0, "T": 2.0})
    y = [0, 1] * 6
    _, named_schema, _ = encode_training_data(frame, y, [["blood_pressure", "t"], ["T"]])
    _, unnamed_schema, _ = encode_training_data(frame.to_numpy(), y)
    reordered_frame = frame.rename(columns={"Blood Pressure": "blood-pressure"}).iloc[:, ::-1]
    read_stage = named_schema.make_reader(reordered_frame)
    assert read_stage(0, np.array([3])).tolist() == [[3, 1]]
    with pytest.raises(InputError, match="no column 't'"):
        named_schema.make_reader(frame.drop(columns="t"))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        named_schema.make_reader(frame.to_numpy())
    with pytest.warns(UserWarning, match="fitted without feature names"):
        unnamed_schema.make_reader(frame)


def test_class_lookup_accepts_equivalent_label_representations():
    label_index = LabelIndex(["1", "Yes", "a", "False"])
    labels = [1.0, np.int8(1), True, "1.0", "YES", b"a", "A", 0, "01"]
    assert list(map(label_index.find_index, labels)) == [0, 0, 0, 0, 1, 2, None, 3, None]
    dataset, _, _ = encode_training_data(np.zeros((12, 1)), [0, 1] * 6, class_weight={"1": 5})
    assert dataset.class_weights.tolist() == [1, 5]


@pytest.mark.parametrize("missing_value", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, " ", "?"])
def test_missing_value_is_rejected_as_label(missing_value):
    if str(missing_value) != "?":  # A trace may have "?" as a class.
        with pytest.raises(ValueError, match="label"):
            normalize_label(missing_value)
    with pytest.raises(InputError, match=r"row 0.* not a label"):
        encode_training_data(np.zeros((12, 1)), np.array([missing_value, *"ab" * 5, "a"], object))


def test_match_names_rejects_ambiguous_name():
    with pytest.raises(InputError, match="'AGE' and 'Age'"):
        match_names(["age"], ["AGE", "Age"], "X")


def test_label_normalization_imports_neither_pandas_nor_pyarrow():
    code = f"import sys, {normalize_label.__module__}; sys.exit('pandas' in sys.modules or 'pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("value", ["45 minutes", "45"])
def test_unknown_number_among_categories_with_unit_is_rejected(value):
    column = FeatureColumn("duration", 0, ("30 minutes", "60 minutes"))
    assert column.encode_category("60 Minutes") == 1
    assert np.isnan(column.encode_category("unknown"))
    with pytest.raises(InputError, match=f"'duration' contains '{value}'"):
        column.encode_category(value)


def test_unknown_code_among_categories_with_word_prefix_is_missing():
    assert np.isnan(FeatureColumn("ward", 0, ("Ward 1", "Ward 2")).encode_category("Ward 3"))
