"""Tests of header detection."""

import pytest

from idkrun.errors import InputError


@pytest.mark.parametrize(
    "content",
    [
        "1,2,0\n3,4,1\n",
        "0,1,2\n1,1,0\n",
        "0.3,0.5,1\n0.9,0.2,0\n",
        "5.1,3.5,rare\n4.9,3.0,setosa\n4.7,3.2,setosa\n",
        "?,?,x\n1,2,y\n3,4,x\n",
        "1,,,x\n1,2,3,x\n4,5,6,y\n",
        "low,red,yes\nhigh,red,no\nlow,blue,yes\n",
        "1,5;2,5\n3,5;4,5\n",
        "1 2 a\n3 4 b\n",
    ],
)
def test_data_row_is_rejected_as_header(read_content, content):
    with pytest.raises(InputError, match=r"looks like a row of data.*--no-header"):
        read_content(content)
    assert len(read_content(content, header=False)) == content.count("\n")


@pytest.mark.parametrize("short_row", ["", "1,2\n"])
def test_no_header_keeps_column_that_is_blank_throughout_sample(read_content, short_row):
    table = read_content("1,2,,,\n" * 300 + short_row + "3,4,,5,\n", header=False)
    assert table.column_names == ["1", "2", "3", "4"]
    assert table.parse_numbers("4", allow_missing=True)[-1] == 5


def test_no_header_rejects_file_with_header(read_content):
    content = "age,weight,town,label\n31,70.5,Añón,None\n45,,Big Sur,NA\n-2,0.25,Añón,None\n"
    with pytest.raises(InputError, match="Remove --no-header"):
        read_content(content, header=False)


@pytest.mark.parametrize("header", ["0,1,2,3", "0,1,2,label", "age,bmi,2020,label"])
def test_header_may_contain_numbers(read_content, header):
    table = read_content(f"{header}\n5.5,4,3,1\n9.5,8,7,0\n")
    assert table.column_names == header.split(",")


@pytest.mark.parametrize("required_columns", [["y", "1-2"], ["2019,2020", "3"], lambda cells: "y" in cells])
@pytest.mark.parametrize("title", ["", "Sales,2024,7\n", "Region,North,South\n\n"])
def test_header_is_first_row_with_required_columns(read_content, title, required_columns):
    table = read_content(f"{title}2019,2020,y\n1,2,a\n3,4,b\n", required_columns=required_columns)
    assert table.column_names == ["2019", "2020", "y"]
    assert table.get_text("y") == ["a", "b"]


@pytest.mark.parametrize("mistyped_name", ["run", "walk"])
def test_data_row_that_contains_mistyped_name_is_not_header(read_content, mistyped_name):
    table = read_content("a,b,y\n1,2,run\n3,4,walk\n5,6,run\n", required_columns=[mistyped_name, "1-2"])
    assert table.column_names == ["a", "b", "y"]


def test_column_position_is_not_matched_as_name(read_content):
    table = read_content("Table 3\na,b,c\n1-2,3,x\n3-4,4,y\n", required_columns=["3", "1-2"])
    assert table.column_names == ["a", "b", "c"]


@pytest.mark.parametrize("required_columns", [[], ["y"]])
def test_duplicate_name_is_rejected_even_if_data_row_could_be_header(read_content, required_columns):
    with pytest.raises(InputError, match="two columns are named 'color'"):
        read_content("color,color,y\nred,round,yes\nblue,square,no\n", required_columns=required_columns)
