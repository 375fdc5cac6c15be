"""Tests of `read_trace` on a directory: one file for each model, or Parquet parts."""

import uuid

import numpy as np
import pytest

from idkrun import InputError
from idkrun.streams.sentinels import FAILED
from idkrun.streams.trace.reading import read_trace
from tests.streams.synthetic_traces import make_trace_frame

FRAME = make_trace_frame(40).assign(input=np.arange(40))


def select_model_frame(model_name):
    """Return the columns of `FRAME` for `model_name`, without its prefix and in shuffled order."""
    frame = FRAME.filter(regex=f"^(input|label|{model_name}_)").sample(frac=1, random_state=len(model_name))
    return frame.rename(columns=lambda name: name.removeprefix(f"{model_name}_"))


def test_model_files_in_any_format_equal_wide_layout(tmp_path):
    select_model_frame("small").to_csv(tmp_path / "gpt-4.1.csv.gz", index=False)
    medium_frame = select_model_frame("medium").rename(columns={"prediction": "pred", "input": "Input"})
    medium_frame.to_json(tmp_path / "medium.jsonl", orient="records", lines=True)
    (tmp_path / "xl").mkdir()
    select_model_frame("large").drop(columns="label").to_parquet(tmp_path / "xl" / "results.parquet")
    (tmp_path / ".DS_Store").write_bytes(b"\0")

    actual = read_trace(tmp_path)
    expected = read_trace(FRAME)
    assert actual.model_names == ("gpt-4.1", "medium", "xl")
    for attribute in ("y_true", "predictions", "confidences", "times"):
        np.testing.assert_allclose(getattr(actual, attribute), getattr(expected, attribute), atol=1e-9)


def test_model_file_may_lack_confidence_and_rows(tmp_path):
    (tmp_path / "a.csv").write_text("input,prediction\n2,y\n1,x\n")
    (tmp_path / "b.csv").write_text("input,prediction,confidence\n2,y,0.5\n")
    trace = read_trace(tmp_path, require_costs=False)
    assert trace.predictions.tolist() == [[0, 1], [FAILED, 1]]
    np.testing.assert_array_equal(trace.confidences, [[1, 1], [np.nan, 0.5]])


@pytest.mark.parametrize(
    ("second_file_text", "message"),
    [
        ("name,cost\na,1\n", r"b\.csv has no column 'prediction'"),
        ("input,prediction\n1,x\n1,y\n", r"b\.csv, line 3, column 'input': input '1' is repeated"),
    ],
)
def test_invalid_model_file_is_rejected_by_name(tmp_path, second_file_text, message):
    (tmp_path / "a.csv").write_text("input,prediction\n1,x\n2,y\n")
    (tmp_path / "b.csv").write_text(second_file_text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path, require_costs=False)


def write_uuid_parts(frame, directory):
    """Write `frame` as two parts, whose names sort in the reverse order."""
    frame[:20].to_parquet(directory / f"{uuid.UUID(int=2)}.parquet")
    frame[20:].to_parquet(directory / f"{uuid.UUID(int=1)}.parquet")


def test_uuid_parts_are_ordered_by_input(tmp_path):
    write_uuid_parts(FRAME, tmp_path)
    assert np.array_equal(read_trace(tmp_path).confidences, read_trace(FRAME).confidences)


def test_uuid_parts_without_input_are_rejected_if_order_matters(tmp_path):
    write_uuid_parts(FRAME.drop(columns="input"), tmp_path)
    with pytest.raises(InputError, match=r"random names .* column named 'input'"):
        read_trace(tmp_path)
    assert len(read_trace(tmp_path, require_order=False)) == 40
