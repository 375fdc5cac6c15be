"""Tests of telling the quotes that a writer added from those that are part of the text."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idkrun.errors import InputError

RAW_TEXTS = ['"said', 'size 5"', '"Hi" she said', "plain", 'a "b" c', '"', '"""x']


@given(
    rows=st.lists(st.tuples(st.sampled_from(RAW_TEXTS), st.sampled_from(RAW_TEXTS)), min_size=1, max_size=8),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_unquoted_tsv_keeps_every_row_and_quote(read_content, rows, line_ending):
    lines = ["a\tid\tb", *(f"{first}\t{index}\t{second}" for index, (first, second) in enumerate(rows))]
    table = read_content(line_ending.join(lines), required_columns=["a,id,b"])
    assert list(zip(table.get_text("a"), table.get_text("b"), strict=True)) == rows


@given(
    texts=st.lists(st.sampled_from([*RAW_TEXTS, "two\nlines", "Dear Sir,\nthanks", "a\tb"]), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    column_names=st.permutations(["id", "text", "label"]),
)
def test_quoted_file_round_trips(read_content, texts, delimiter, column_names):
    frame = pd.DataFrame({"id": range(len(texts)), "text": texts, "label": "y"})[column_names]
    table = read_content(frame.to_csv(index=False, sep=delimiter), required_columns=column_names)
    assert table.get_text("text") == texts


@pytest.mark.parametrize("delimiter", [",", ";", "|", " "])
@pytest.mark.parametrize("closing_text", ['size"', '"other"'])
def test_stray_quote_that_merges_rows_is_rejected(read_content, delimiter, closing_text):
    content = f'id,text,label\n1,plain,x\n2,"said,y\n3,plain,x\n4,{closing_text},y\n5,plain,x\n'
    with pytest.raises(InputError, match=r"line 3: a quote .* is closed 2 line\(s\) later"):
        read_content(content.replace(",", delimiter), required_columns=["id,text,label"])


def test_value_that_spans_lines_is_logged(read_content, caplog):
    caplog.set_level("INFO", "idkrun")
    table = read_content('text,label\nhello,x\n"Dear Sir,\nthanks",y\n', required_columns=["text,label"])
    assert len(table) == 2
    assert "line 3: a quoted value spans several lines" in caplog.text
