"""Tests of the behavior that is specific to workbooks, ARFF, JSON Lines and Parquet."""

import io
import json
import uuid
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from idkrun.errors import InputError
from idkrun.tables.table import read_table


@pytest.fixture
def table_path(tmp_path):
    """A path with no extension, since the format is detected from the content."""
    return tmp_path / "table"


def make_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def test_workbook_error_cell_is_read_as_text(table_path):
    make_workbook([["a", "b"], [1, 2], ["#N/A", "#REF!"], [3, 4]]).save(table_path)
    table = read_table(table_path)
    np.testing.assert_array_equal(table.parse_numbers("a", allow_missing=True), [1, np.nan, 3])
    assert not table.get_blank_mask("a").any()
    with pytest.raises(InputError, match="row 3, column 'b': '#REF!' is not a number"):
        table.parse_features(["b"])


def test_workbook_formula_requires_cached_value(table_path):
    make_workbook([["a", "b"], [1, "=A2*2"]]).save(table_path)
    with pytest.raises(InputError, match="cell B2: the formula has no saved value"):
        read_table(table_path)

    # Insert the cached value, as a spreadsheet application does on saving.
    original_content = io.BytesIO(table_path.read_bytes())
    with zipfile.ZipFile(original_content) as original, zipfile.ZipFile(table_path, "w") as patched:
        for member_name in original.namelist():
            xml = original.read(member_name).replace(b"<v></v>", b"<v />")
            patched.writestr(member_name, xml.replace(b"<v />", b"<v>2</v>"))
    assert read_table(table_path).get_text("b") == ["2"]


def test_workbook_hidden_sheet_is_ignored_even_if_largest(table_path):
    workbook = make_workbook([["a", "y"], [1, "new"]])
    hidden_sheet = workbook.create_sheet("old")
    hidden_sheet.sheet_state = "hidden"
    hidden_sheet.append(["a", "y"])
    for _ in range(9):
        hidden_sheet.append(["=1+1", "old"])
    workbook.save(table_path)
    assert read_table(table_path).get_text("y") == ["new"]


def parse_arff_features(path, attribute_type, data_section, whitespace=" "):
    """Write an ARFF file with the attributes `a` of `attribute_type` and `y`, and return them as features."""
    lines = [
        f"@relation{whitespace}r",
        f"@attribute{whitespace}a{whitespace}{attribute_type}",
        "@attribute y {x,'5 %'}",
        "@data",
        data_section,
    ]
    path.write_text("\n".join(lines) + "\n")
    return read_table(path).parse_features(["a", "y"])


@pytest.mark.parametrize("whitespace", [" ", "\t"])
@pytest.mark.parametrize(
    ("attribute_type", "data_section", "expected_values"),
    [
        ("integer", "1.5,x\n-0.7,'5 %'", [1.5, -0.7]),
        ("{10,2}", "10,x\n2,'5 %'", ["10", "2"]),
        ("date 'yyyy-MM-dd'", "2020-01-01,x\n2020-01-02,'5 %'", ["2020-01-01", "2020-01-02"]),
        ("numeric % cm", "1,x % checked\n2,'5 %'", [1, 2]),
        ("numeric", "{0 3}\n{1 '5 %'}", [3, 0]),
    ],
)
def test_arff_attribute_is_read_as_declared(table_path, attribute_type, data_section, expected_values, whitespace):
    features = parse_arff_features(table_path, attribute_type, data_section, whitespace)
    assert features.to_dict("list") == {"a": expected_values, "y": ["x", "5 %"]}


@pytest.mark.parametrize(
    ("attribute_type", "data_section", "message"),
    [
        ("numeric", "1,x,{2}", "line 5: .* row weights"),
        ("relational", "1,x", "line 2: .* relational attributes"),
        ("numeric", "1,50%d", "50%d not found in nominal declaration, at line 5"),
        ("integer", "inf,x", "'inf' is not finite"),
        ("numeric", "", "no rows"),
    ],
)
def test_arff_invalid_or_unsupported_content_is_rejected(table_path, attribute_type, data_section, message):
    with pytest.raises(InputError, match=message):
        parse_arff_features(table_path, attribute_type, data_section)


@pytest.mark.parametrize(
    "values",
    [pa.array([2**62], pa.timestamp("us")), pa.array([b"\xff"]).dictionary_encode()],
    ids=["timestamp out of range", "invalid UTF-8"],
)
def test_parquet_error_names_unconvertible_column(table_path, values):
    pyarrow.parquet.write_table(pa.table({"invalid": values}), table_path)
    with pytest.raises(InputError, match="column 'invalid' cannot be read"):
        read_table(table_path)


def test_parquet_directory_is_read_in_natural_order(table_path):
    sites = ["a"] * 11 + ["b"]
    for part_index, site in enumerate(sites):
        partition_directory = table_path / f"site={site}"
        partition_directory.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame({"x": [part_index], "vector": [[1, 2]]})
        frame.to_parquet(partition_directory / f"part.{part_index}.parquet")
    (table_path / "_SUCCESS").touch()

    table = read_table(table_path)
    assert list(table.parse_numbers("x")) == list(range(12))
    assert table.get_text("site") == sites


def test_directory_without_parquet_files_is_rejected(table_path):
    table_path.mkdir()
    with pytest.raises(InputError, match="no rows"):
        read_table(table_path)
    (table_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="not of Parquet files"):
        read_table(table_path)


def write_parts(directory, frames_by_path):
    for relative_path, frame in frames_by_path.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(directory / relative_path)


@pytest.mark.parametrize(
    ("first_values", "second_values", "expected_texts"),
    [
        ([True], [7.5], ["True", "7.5"]),
        ([1], ["007"], ["1", "007"]),
        ([1], [2.5], ["1", "2.5"]),
        ([2**60 + 1], [2.5], [str(2**60 + 1), "2.5"]),
        ([None], [2.5], ["", "2.5"]),
        (pd.Categorical(["a"]), ["b"], ["a", "b"]),
    ],
)
def test_parquet_directory_unifies_types_without_loss(table_path, first_values, second_values, expected_texts):
    first_part = pd.DataFrame({"x": first_values, "y": 0})
    second_part = pd.DataFrame({"late": "z", "x": second_values, "y": 0})
    write_parts(table_path, {"part-0": first_part, "part-1": second_part})
    table = read_table(table_path)
    assert table.get_text("x") == expected_texts
    assert table.get_text("late") == ["", "z"]
    assert "part-1, row 1, column 'x'" in str(table.make_error(1, "x", "problem"))


def test_parquet_partition_values_are_text(table_path):
    values = ["01", "1", "__HIVE_DEFAULT_PARTITION__", "a%20b"]
    write_parts(table_path, {f"site={value}/{index}": pd.DataFrame({"x": [0]}) for index, value in enumerate(values)})
    assert read_table(table_path).get_text("site") == ["01", "1", "", "a b"]


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 9, 2), pd.Index([5, 7])], ids=["range", "values"])
def test_parquet_named_index_is_column(table_path, index):
    pd.DataFrame({"x": [0, 1]}, index.rename("input")).to_parquet(table_path)
    assert read_table(table_path).get_text("input") == ["5", "7"]


@pytest.mark.parametrize(
    ("name_template", "column_name", "expected_values", "is_ordered"),
    [
        ("{uuid.hex}-0", "input", [1, 2, 3, 4], True),
        ("{uuid.hex}-0", "x", [3, 4, 1, 2], False),
        ("part-{index}-{uuid}", "x", [1, 2, 3, 4], True),
    ],
)
def test_parquet_parts_with_uuid_names_need_order(table_path, name_template, column_name, expected_values, is_ordered):
    for index, values in enumerate([[1, 2], [3, 4]]):
        file_name = name_template.format(index=index, uuid=uuid.UUID(int=9 - index))
        write_parts(table_path, {file_name: pd.DataFrame({column_name: values})})
    table = read_table(table_path)
    assert table.parse_numbers(column_name).tolist() == expected_values
    assert (table.unordered_reason is None) == is_ordered


def test_workbook_merged_cell_fills_its_rows_but_not_title_or_header(table_path):
    workbook = make_workbook([["Title"], ["x", "group"], [], [1, "a"], [2], [3], [4]])
    for cell_range in ("A1:B1", "A2:A3", "B2:B3", "B4:B6"):
        workbook.active.merge_cells(cell_range)
    workbook.save(table_path)
    table = read_table(table_path)
    assert table.get_text("group") == ["a", "a", "a", ""]
    assert table.get_merged_mask("group").tolist() == [False, True, True, False]


@pytest.mark.parametrize("column_letters", ["Z", "XFD"])
def test_workbook_stray_cell_is_rejected_unless_only_formatted(table_path, column_letters):
    workbook = make_workbook([["a", "b"], [1, 2]])
    stray_cell = workbook.active[f"{column_letters}1048576"]
    stray_cell.number_format = "0.00"
    workbook.save(table_path)
    assert len(read_table(table_path)) == 1

    stray_cell.value = "x"
    workbook.save(table_path)
    with pytest.raises(InputError, match=f"cells. Delete any stray cell in row 1048576 or column {column_letters}"):
        read_table(table_path)


def test_sparse_arff_is_rejected_by_cell_count(read_content):
    attributes = "".join(f"@attribute a{index} numeric\n" for index in range(10_000))
    with pytest.raises(InputError, match="10,000 rows and 10,000 columns"):
        read_content(f"@relation r\n{attributes}@data\n" + "{0 1}\n" * 10_000)


def test_json_lines_with_distinct_keys_is_rejected_by_cell_count(read_content):
    with pytest.raises(InputError, match="Use the same keys on every line"):
        read_content("".join(f'{{"key{index}": 1}}\n' for index in range(10_000)))


@pytest.mark.parametrize("leading_row_count", [1, 1500], ids=["within schema sample", "after schema sample"])
@pytest.mark.parametrize(
    ("leading_value", "last_record", "expected_text"),
    [
        (1, {"x": 2.5}, "2.5"),
        (1, {"x": "007"}, "007"),
        (1, {"x": 10**20 + 1}, "100000000000000000001"),
        (True, {"x": False}, "False"),
        (None, {"x": 3}, "3"),
        (0.5, {"x": float("nan")}, ""),
        (0.5, {"late": 1}, ""),
        ("2020-01-01", {"x": "2020-01-02T10:00:00Z"}, "2020-01-02T10:00:00Z"),
        ("a", {"x": {"b": [1]}}, '{"b": [1]}'),
    ],
)
def test_json_lines_preserves_values(read_content, leading_row_count, leading_value, last_record, expected_text):
    records = [{"id": 0, "x": leading_value}] * leading_row_count + [{"id": 1} | last_record]
    table = read_content("\n".join(map(json.dumps, records)))
    assert len(table) == len(records)
    assert set(table.column_names) == {"id", "x", *last_record}
    assert table.get_text("x")[-1] == expected_text
