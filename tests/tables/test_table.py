"""Tests of `read_table` across file formats, of column selection, and of CSV output."""

import bz2
import gzip
import io
import lzma
import os
import weakref
import zipfile
from compression import zstd
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idkrun.errors import InputError
from idkrun.tables import size_limits
from idkrun.tables.table import read_table
from idkrun.tables.writing import format_csv, read_result_csv

# These constants, and the values of CONTENT_BY_VARIANT, all represent the same table.
PLAIN_CSV = "age,weight,town,label\n31,70.5,Añón,None\n45,,Big Sur,NA\n-2,0.25,Añón,None\n"
SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame(
    {
        "age": [31, 45, -2],
        "weight": [70.5, None, 0.25],
        "town": ["Añón", "Big Sur", "Añón"],
        "label": ["None", "NA", "None"],
    }
)
ARFF = """% A comment
@RELATION people
@attribute 'age' numeric
@attribute weight real
@attribute town {Añón, 'Big Sur'}
@attribute label string
@data
31,70.5,Añón,None
45,?, 'Big Sur',NA
-2,0.25,Añón,None
"""


def make_workbook_content():
    """Return an xlsx file with `FRAME` on its second sheet, offset from the corner and below a title."""
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer) as writer:
        pd.DataFrame([["Read me first"]]).to_excel(writer, sheet_name="notes", header=False, index=False)
        FRAME.to_excel(writer, sheet_name="data", startrow=2, startcol=1, index=False)
        writer.sheets["data"]["A1"] = "A title"
    return buffer.getvalue()


def make_zip_content(*member_names):
    """Return a zip archive in which each of `member_names` holds `PLAIN_CSV`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in member_names:
            archive.writestr(name, PLAIN_CSV)
    return buffer.getvalue()


JSON_LINES = FRAME.to_json(orient="records", lines=True)
CONTENT_BY_VARIANT = {
    "plain": PLAIN_CSV,
    "decimal commas": SEMICOLON_CSV,
    "quoted decimal commas": PLAIN_CSV.replace("70.5", '"70,5"').replace("0.25", '"0,25"'),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "vertical bars": PLAIN_CSV.replace(",", "|"),
    "spaces": 'age  weight town label \n31 70.5 Añón None \n 45 ? "Big Sur" NA \n-2 0.25 Añón None \n',
    "spaces and decimal commas": 'age weight town label\n31 70,5 Añón None\n45 ? "Big Sur" NA\n-2 0,25 Añón None\n',
    "space after commas": PLAIN_CSV.replace("Big Sur", '"Big Sur"').replace(",", ", "),
    "utf-8 with byte order mark": PLAIN_CSV.encode("utf-8-sig"),
    "utf-16": PLAIN_CSV.encode("utf-16"),
    "windows-1252": PLAIN_CSV.encode("cp1252"),
    "decomposed accents": PLAIN_CSV.replace("ñ", "n\u0303", 1),
    "unicode minus sign": PLAIN_CSV.replace("-", "−"),
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "no final newline": PLAIN_CSV.strip(),
    "title": "Survey of 2024, second wave\n\n" + PLAIN_CSV,
    "padded title": "Survey,,,\nRows,3,,\n,,,\n" + PLAIN_CSV,
    "excel sep line": "sep=;\n" + SEMICOLON_CSV,
    "two header rows": ",body,,\n" + PLAIN_CSV,
    "blank rows": PLAIN_CSV.replace("\n45", "\n\n   \n,,,\n45") + ",,,\n\n",
    "trailing delimiters": PLAIN_CSV.replace("\n", ",\n"),
    "header case and spaces": PLAIN_CSV.replace("age,weight", " AGE ,Weight "),
    "question mark": PLAIN_CSV.replace(",,", ",?,"),
    "NA": PLAIN_CSV.replace(",,", ",NA,"),
    "R write.csv": (
        '"","age","weight","town","label"\n'
        '"1",31,70.5,"Añón","None"\n'
        '"2",45,NA,"Big Sur","NA"\n'
        '"3",-2,0.25,"Añón","None"\n'
    ),
    "R write.table": (
        '"age" "weight" "town" "label"\n"1" 31 70.5 "Añón" "None"\n"2" 45 NA "Big Sur" "NA"\n'
        '"3" -2 0.25 "Añón" "None"\n'
    ),
    "gzip": gzip.compress(SEMICOLON_CSV.encode()),
    "bzip2": bz2.compress(PLAIN_CSV.encode()),
    "xz": lzma.compress(PLAIN_CSV.encode()),
    "zstandard": zstd.compress(PLAIN_CSV.encode()),
    "zip": make_zip_content("t.csv"),
    "zip with macOS metadata": make_zip_content("__MACOSX/._t.csv", "t.csv"),
    "json lines": JSON_LINES,
    "json lines in utf-16 with crlf": JSON_LINES.replace("\n", "\r\n").encode("utf-16"),
    "json lines with absent key": JSON_LINES.replace('"weight":null,', ""),
    "json lines with mixed types": JSON_LINES.replace("45", '"45"'),
    "arff": ARFF,
    "gzipped arff": gzip.compress(ARFF.encode()),
    "xlsx": make_workbook_content(),
    "parquet": FRAME.to_parquet(),
    "parquet with index": FRAME.astype({"town": "category"}).set_axis([7, 3, 4]).to_parquet(),
}


@pytest.mark.parametrize("variant", CONTENT_BY_VARIANT)
@pytest.mark.parametrize("required_columns", [(), ["label", "age,weight"]])
def test_read_table_gives_same_result_for_all_variants(read_content, variant, required_columns):
    table = read_content(CONTENT_BY_VARIANT[variant], required_columns=required_columns)
    assert [name.lower() for name in table.column_names] == ["age", "weight", "town", "label"]
    features = table.parse_features(table.select_columns("1-3"))
    np.testing.assert_array_equal(features.iloc[:, :2], [[31, 70.5], [45, np.nan], [-2, 0.25]])
    assert list(features.iloc[:, 2]) == ["Añón", "Big Sur", "Añón"]
    assert list(table.parse_labels("Label")) == ["None", "NA", "None"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,x\n\n2,y\noops,x\n4,y\n", "line 5, column 'a': 'oops' is not a number"),
        ('a,b\n1,"x\ny"\ninf,y\n', "line 4, column 'a': 'inf' is not finite"),
        ("a,b\n1,x\n2\n3,y\n", "line 3: the row has 1 value"),
        ("a,b\n1,x\n2,5,y\n3,y\n", "line 3: the row has 3 values"),
        ("name,cost\nsmall,1,5\nlarge,2,5\n", "line 2: the row has 3 values"),
        ('a,b\n1,x\n2,"y\n3,x\n', "line 3: a quote"),
        ('a,b\r\n1,"x\r\nz"\r\n"2,y', "line 4: a quote"),
        ('a,b\r1,"x\ny"\rinf,y\r', "line 4, column 'a': 'inf' is not finite"),
        ('a,b\n"1,234",x\n"5,678",y\n', "line 2, column 'a': '1,234' is ambiguous.*decimal separator or a thousands"),
        ("a;b\n1.234;0,5\n17;0,25\n", "'1.234' is ambiguous"),
        ("a,b\n1.5 kg,x\n2.5 kg,y\n", "'1.5 kg' is not a number"),
        ("a,b\nkg,\n1,x\n2,y\n3,x\n", "line 2, column 'a': 'kg'"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        (b"\x1f\x8b broken", "corrupt gzip"),
        (bz2.compress(b"a,b")[:20], "corrupt bzip2"),
        (lzma.compress(b"a,b")[:20], "corrupt xz"),
        (make_zip_content("a.csv", "b.csv"), "zip archive of 2 files"),
        (FRAME.to_json(), "looks like a JSON document"),
        (FRAME.to_json(orient="records"), "looks like a JSON document"),
        (FRAME.to_json(indent=2), "looks like a JSON document"),
        (FRAME.to_html(), "looks like HTML"),
        (FRAME.to_parquet()[:100], "looks like a truncated Parquet file"),
        (b"\x80\x05\x95", "looks like a Python pickle"),
        ('{"a": 1}\n\n{"a": 2\n', "line 3: .* not one valid object"),
        ('{"a": 1}\n[2]\n', "line 2: .*it is a list"),
        ('{"a": 1, "a": 2}\n', "line 1: .* 'a' is repeated"),
        ('{"a": 1}\n\n{"a": 2}\n{"a": "oops"}\n', "line 4, column 'a': 'oops' is not a number"),
        (b"PAR1 broken PAR1", "corrupt Parquet"),
        (b"PK\x03\x04 broken", "not a readable workbook"),
        (b"\x81\x8d\x90\xff\x00", "UTF-8"),
        ("@relation r\n@attribute a {x}\n@data\ny\n", "not valid ARFF"),
    ],
)
def test_invalid_content_is_reported_with_location(read_content, content, message):
    with pytest.raises(InputError, match=message):
        table = read_content(content)
        table.parse_features(table.column_names)


@pytest.mark.parametrize("cell", ["0;1;2;7", "a|b|c", "p q r s", "w" * 200_000], ids=lambda cell: cell[:7])
def test_cell_may_contain_other_delimiters_or_be_long(read_content, cell):
    table = read_content(f"x,note\n1,{cell}\n2,{cell}\n", required_columns=["note"])
    assert table.get_text("note") == [cell, cell]


def test_rows_of_different_widths_keep_order_and_line_numbers(read_content):
    table = read_content('Title\na,b,\n1,x,\n2,"y\nz"\n\n3,x,,,\n4,y,\n')
    assert list(table.parse_numbers("a")) == [1, 2, 3, 4]
    for row_index, line_number in enumerate([3, 4, 7, 8]):
        error = table.make_error(row_index, None, "problem")
        assert str(error).endswith(f"line {line_number}: problem")


def test_single_column_is_not_split_at_spaces_or_commas(read_content):
    text_table = read_content("soil\ngrey soil\nred soil\ngrey soil\n", required_columns=["soil"])
    assert text_table.get_text("soil") == ["grey soil", "red soil", "grey soil"]
    decimal_comma_table = read_content("age\n1,5\n2,25\n", required_columns=["age"])
    assert list(decimal_comma_table.parse_numbers("age")) == [1.5, 2.25]
    decimal_point_table = read_content("age\n1.5\n2.25\n")
    assert list(decimal_point_table.parse_numbers("age")) == [1.5, 2.25]


def test_select_columns_accepts_names_positions_and_ranges(read_content):
    table = read_content("Blood Pressure,b,c,2-3\n1,2,3,4\n")
    assert table.select_columns("blood_pressure, 2") == ["Blood Pressure", "b"]
    assert table.select_columns("1-3") == ["Blood Pressure", "b", "c"]
    assert table.select_columns("2-3") == ["2-3"]


@pytest.mark.parametrize(
    ("selector", "message"), [("blood presure", "Did you mean 'Blood Pressure'"), ("3-1", "reversed"), ("9", "1 to 4")]
)
def test_select_columns_rejects_invalid_selector(read_content, selector, message):
    table = read_content("Blood Pressure,b,c,2-3\n1,2,3,4\n")
    with pytest.raises(InputError, match=message):
        table.select_columns(selector)


@pytest.mark.parametrize("file_ending", ["", "\n", "\r\n", "\r", "\n\n"])
def test_last_cell_may_end_in_quoted_newline(read_content, file_ending):
    table = read_content(f'a,b\n1,x\n2,"y\n"{file_ending}', required_columns=["b"])
    assert table.get_text("b") == ["x", "y"]


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="/dev/fd is required to refer to a pipe by path.")
def test_read_table_reads_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"):
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(PLAIN_CSV.encode())
        table = read_table(f"/dev/fd/{read_descriptor}", required_columns=["age,label"])
        assert table.get_text("age") == ["31", "45", "-2"]


def test_table_is_freed_without_garbage_collection(read_content):
    table = read_content(PLAIN_CSV)
    table.parse_numbers("age")
    table_reference = weakref.ref(table)
    del table
    assert table_reference() is None


def test_file_that_decompresses_past_size_limit_is_rejected(read_content, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="limit of 10,000 bytes"):
        read_content(gzip.compress(b"a,b\n" + b"1,2\n" * 10_000))


def test_format_csv_escapes_formulas_reversibly_and_not_numbers(read_content, tmp_path):
    texts = ["=1+1", "@cmd", "-x", "'=a", "-1", "+2.5", "plain"]
    csv_text = format_csv(pd.DataFrame({"=name": texts, "value": [-1.5] * 7}))
    first_cells = [line.split(",")[0] for line in csv_text.splitlines()]
    assert first_cells == ["'=name", "'=1+1", "'@cmd", "'-x", "''=a", "-1", "+2.5", "plain"]

    table = read_content(csv_text)
    assert table.get_text("=name") == texts
    assert list(table.parse_labels("=name")) == texts

    result_path = tmp_path / "results.csv"
    result_path.write_text(csv_text)
    assert list(read_result_csv(result_path)["=name"]) == texts


ROW_STRATEGY = st.tuples(
    st.floats(-1e9, 1e9), st.integers(-99, 99), st.sampled_from(["NA", "é ñ", "a;b", "x,y", 'q"t', "€5x"])
)


@given(
    rows=st.lists(ROW_STRATEGY, min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t "),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Results\n\n"]),
)
def test_read_table_round_trips_pandas_csv(read_content, rows, delimiter, encoding, title):
    frame = pd.DataFrame(rows, columns=["x", "n", "label"])
    csv_text = frame.to_csv(index=False, sep=delimiter, decimal="," if delimiter == ";" else ".")
    table = read_content((title + csv_text).encode(encoding))
    columns = [table.parse_numbers("x"), table.parse_numbers("n"), table.parse_labels("label")]
    assert list(zip(*columns, strict=True)) == rows


FUZZ_TOKENS = [b",", b",", b";", b"\t", b" ", b"\n", b"\n", b"\r", b'"', b"1", b"2.5", b"a", b"b", b"?", b"\xe9", b"\0"]


@settings(max_examples=400)
@given(
    prefix=st.sampled_from([b"", b"x,y\n1,a\n", b"@relation r\n@attribute a real\n@data\n", b"\xff\xfe"]),
    body=st.lists(st.sampled_from(FUZZ_TOKENS), max_size=25).map(b"".join) | st.binary(max_size=40),
    header=st.booleans(),
)
def test_arbitrary_bytes_give_table_or_input_error(read_content, prefix, body, header):
    with suppress(InputError):
        table = read_content(prefix + body, header)
        assert len(table) > 0
        assert len(table.parse_features(table.column_names)) == len(table)
