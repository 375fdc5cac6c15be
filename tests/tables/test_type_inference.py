"""Tests of parsing columns as numbers, booleans, labels and features."""

import numpy as np
import pytest

from idkrun.errors import InputError


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_comma_in_unused_column_does_not_affect_numbers(read_content, delimiter):
    content = "x;pair\n" + '1.125;"0,1"\n2.250;"1,2"\n' * 3
    table = read_content(content.replace(";", delimiter), required_columns=["x"])
    assert list(table.parse_numbers("x")[:2]) == [1.125, 2.25]
    assert list(table.parse_features(["x"]).x[:2]) == [1.125, 2.25]


def test_recurring_code_lists_beside_decimal_points_are_categorical(read_content):
    table = read_content("x,pair\n" + '1.125,"1,1"\n2.250,"1,10"\n' * 3)
    features = table.parse_features(["x", "pair"])
    assert features[:2].to_numpy().tolist() == [[1.125, "1,1"], [2.25, "1,10"]]


def test_decimal_comma_in_required_column_disambiguates_another(read_content):
    table = read_content("a\tb\n1,234\t0,5\n2,345\t0,25\n", required_columns=["a,b"])
    assert list(table.parse_numbers("a")) == [1.234, 2.345]


def test_parse_booleans_accepts_only_boolean_tokens(read_content):
    table = read_content("a,b\nYes,1\nfalse,2\n1.0,0\n")
    assert list(table.parse_booleans("a")) == [True, False, True]
    with pytest.raises(InputError, match="line 3, column 'b': '2' is not a boolean"):
        table.parse_booleans("b")


def test_parse_labels_merges_equivalent_representations(read_content):
    cells = ["1", "1.0", "1.000e+00", "01", "-1", "1.5", "Yes", "yes", "yes", "a", "A", "hid", "hId"]
    expected_labels = ["1", "1", "1", "01", "-1", "1.5", "yes", "yes", "yes", "a", "A", "hid", "hId"]
    table = read_content("row,label\n" + "".join(f"0,{cell}\n" for cell in cells))
    assert list(table.parse_labels("label")) == expected_labels


def test_frequent_text_among_few_numbers_is_categorical(read_content):
    table = read_content("doors,y\n" + "2,a\n4,b\nmore,a\n" * 5)
    feature = table.parse_features(["doors"])["doors"]
    assert list(feature.cat.categories) == ["2", "4", "more"]


@pytest.mark.parametrize(("cell", "expected_value"), [("?", np.nan), ("\xa07 ", 7), ("−2", -2), ('"0,5"', 0.5)])
def test_parse_numbers_handles_unusual_cell_after_inference_rows(read_content, cell, expected_value):
    table = read_content("a,b\n" + "1,x\n" * 3000 + f"{cell},x\n")
    numbers = table.parse_numbers("a", allow_missing=True)
    np.testing.assert_array_equal(numbers[-2:], [1, expected_value])
    assert numbers.flags.writeable


def test_whitespace_around_cells_is_ignored(read_content):
    table = read_content("id,x\np1, 1\n p1 ,2 \n \xa0, ?\np2,  \n")
    assert table.get_text("id") == ["p1", "p1", "", "p2"]
    assert list(table.factorize_column("id")) == [0, 0, -1, 2]
    assert list(table.get_blank_mask("x")) == [False, False, False, True]
    np.testing.assert_array_equal(table.parse_numbers("x", allow_missing=True), [1, 2, np.nan, np.nan])


def test_missing_and_out_of_range_values_are_rejected(read_content):
    table = read_content("a,b\n,0.5\n?,1.5\n")
    assert list(table.get_blank_mask("a")) == [True, False]
    with pytest.raises(InputError, match="line 2, column 'a': a number is required"):
        table.parse_numbers("a")
    with pytest.raises(InputError, match="line 2, column 'a': a label is required"):
        table.parse_labels("a")
    with pytest.raises(InputError, match=r"line 3, column 'b': '1.5' is out of range"):
        table.parse_numbers("b", minimum=0, maximum=1)


def parse_feature(read_content, cells):
    table = read_content("x\ty\n" + "".join(f"{cell}\ta\n" for cell in cells), required_columns=["x,y"])
    return table.parse_features(["x"]).x


@pytest.mark.parametrize(
    "template",
    ["{}.5 kg/m2", "{} minutes", "¥{}", "R$ {}", "USD {}", "{} mL/min/1.73m²", "<{}", "-${}.50", "{} 000 km", "{}°C"],
)
def test_number_with_repeated_affix_is_rejected(read_content, template):
    cells = [template.format(number) for number in range(100, 400, 7)]
    with pytest.raises(InputError, match=r"line 2, column 'x': .* is not a number"):
        parse_feature(read_content, [*cells, "unknown"])


@pytest.mark.parametrize(
    "template", ["c{}", "site-{}", "Ward {}", "#{}", "E11.{}", "{0}-{0}9 years", "{}:00", "{} Mar 2020", "2020-01-{}"]
)
def test_code_date_or_range_is_categorical(read_content, template):
    cells = [template.format(number) for number in range(1, 25)]
    assert parse_feature(read_content, cells * 3).tolist() == cells * 3


@pytest.mark.parametrize("cells", [["36 months", "60 months"], ["Python 3.14", "Python 3.15"]])
def test_few_values_with_affix_are_categorical(read_content, cells):
    assert parse_feature(read_content, cells * 9).tolist() == cells * 9


@pytest.mark.parametrize("rows", ["950;3\n2.400;3\n", "2.400;3\n"])
def test_point_among_whole_numbers_between_semicolons_is_ambiguous(read_content, rows):
    with pytest.raises(InputError, match=r"column 'a': '2\.400' is ambiguous"):
        read_content("a;b\n" + rows).parse_numbers("a")


@pytest.mark.parametrize("content", ["a,b\n950,3\n2.400,3\n", "a;b\n950;0.5\n2.400;3\n", "a;b\n9.5;3\n2.400;3\n"])
def test_point_is_decimal_between_commas_or_beside_decimal_point(read_content, content):
    assert read_content(content).parse_numbers("a")[1] == 2.4


def test_parse_labels_warns_of_case_merge(read_content, caplog):
    read_content("row,label\n0,yes\n1,Yes\n2,yes\n").parse_labels("label")
    assert "line 3, column 'label': ignoring letter case, which merges 'Yes' with 'yes'" in caplog.text
