"""Validation of the values that models return, for one input and for a batch."""

import enum
import math
from collections import namedtuple
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idkrun import ModelOutput
from idkrun.streams.output_validation import (
    is_async,
    parse_output,
    split_batch_output,
    validate_batch_output,
    validate_output,
)

Color = enum.Enum("Color", "RED")
NamedOutput = namedtuple("NamedOutput", "label confidence")


class FakeTensor:
    """The relevant behavior of a PyTorch tensor: it shares the memory of `values`, and hashes by identity."""

    def __init__(self, values):
        self.values = np.asarray(values)
        self.shape = self.values.shape
        self.dtype = object()

    def tolist(self):
        return self.values.tolist()

    def __iter__(self):
        return map(FakeTensor, self.values)


async def classify_remotely(x):
    return "cat", 0.9


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (("cat", -3.5), ("cat", -3.5)),
        ((1, -math.inf), (1, -math.inf)),
        (("cat", 97), ("cat", 97)),
        (("cat", "97%"), ("cat", 97)),
        ((np.int64(2), np.float32(0.5)), (2, 0.5)),
        ((1.0, 0.0), (1, 0)),
        ((2.5, 0.9), (2.5, 0.9)),
        (["cat", 0.9], ("cat", 0.9)),
        ([1, 0.9], (1, 0.9)),
        (NamedOutput(Color.RED, 1), (Color.RED, 1)),
        ((np.array(["cat"]), np.array([[0.9]])), ("cat", 0.9)),
        ((["cat"], [0.9]), ("cat", 0.9)),
        ((FakeTensor(3), FakeTensor([0.9])), (3, 0.9)),
        (pd.Series({"label": "cat", "score": 0.9}), ("cat", 0.9)),
    ],
)
def test_validate_output_returns_label_and_float(output, expected):
    validated = validate_output(output)
    assert validated == expected
    assert type(validated) is tuple
    assert type(validated[1]) is float


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (np.array([0.0, 1.0]), r"array\(\[0., 1.\]\), an array of scores, not \(label, confidence\). Return a tuple"),
        (np.array([0, 1]), "an array of scores"),
        (FakeTensor([0.2, 0.8]), "an array of scores"),
        ([1.0, 0.0], "a row of scores"),
        ((0.2, 0.8), "a row of scores"),
        ((FakeTensor(0.8), FakeTensor(1)), "a probability and then a class"),
        ({0: 0.2, 1: 0.8}, "a dict"),
        ({0, 1}, "a set"),
        ("10", "'10', a str"),
        (b"no", "a bytes"),
        (("cat", 0.9, 3), r"not \(label, confidence\)"),
        (None, "returned None"),
        ((None, 0.9), "None is not a label"),
        ((math.nan, 0.9), "nan is not a label"),
        ((pd.NA, 0.9), "is not a label"),
        (("cat", math.nan), "confidence is nan"),
        (("cat", np.float32("nan")), "not a number"),
        (("cat", None), "confidence is None"),
        (("cat", np.array([0.2, 0.8])), "confidence is array.*not one value"),
        ((np.array([0, 1]), 0.9), "label is array.*not one value"),
        (({"name": "cat"}, 0.9), "not one value"),
    ],
)
def test_validate_output_rejects_invalid_output_and_describes_it(output, message):
    with pytest.raises(ValueError, match=message):
        validate_output(output)


@pytest.mark.parametrize(
    "validate", [validate_output, lambda label: validate_output((label, 0.9)), partial(validate_batch_output, count=2)]
)
def test_validation_rejects_coroutine(validate):
    with pytest.raises(ValueError, match="a coroutine, which is not a label"):
        validate(classify_remotely(0))


@pytest.mark.parametrize(
    "make_view", [lambda buffer: buffer, lambda buffer: buffer.reshape(()), FakeTensor, memoryview]
)
def test_validation_copies_label_out_of_reused_buffer(make_view):
    buffer = np.array([1])
    label, _ = validate_output((make_view(buffer), 0.9))
    labels, confidences = validate_batch_output((buffer, buffer), 1)
    buffer[0] = 2
    assert label == 1
    assert labels == [1]
    assert confidences == [1]


def test_validate_batch_output_copies_lists():
    output = (["a"], [0.5])
    labels, confidences = validate_batch_output(output, 1)
    assert (labels, confidences) == output
    assert labels is not output[0]
    assert confidences is not output[1]


@given(st.lists(st.tuples(st.sampled_from(["a", 1, None, np.array([2])]), st.floats() | st.none()), max_size=4))
def test_validate_batch_output_matches_validate_output(outputs):
    batch_output = ([label for label, _ in outputs], [confidence for _, confidence in outputs])
    labels, confidences = validate_batch_output(batch_output, len(outputs))
    for (raw_label, raw_confidence), label, confidence in zip(outputs, labels, confidences, strict=True):
        if raw_label is None or raw_confidence is None or math.isnan(raw_confidence):
            assert math.isnan(confidence)
        else:
            assert (label, confidence) == validate_output((raw_label, raw_confidence))


def test_validate_batch_output_accepts_column_vectors_tensors_and_iterators():
    assert validate_batch_output((np.array([[1], [0]]), FakeTensor([0.5, 2])), 2) == ([1, 0], [0.5, 2])
    assert validate_batch_output((FakeTensor(1), FakeTensor(0.5)), 1) == ([1], [0.5])
    assert validate_batch_output(zip(*[(1.0, 0.5), (0.0, 0.5)], strict=True), 2) == ([1, 0], [0.5, 0.5])


@pytest.mark.parametrize(
    ("output", "input_count", "message"),
    [
        ((["a"], [0.5, 0.5]), 2, "1 labels for 2 inputs"),
        (("ab", [0.5, 0.5]), 2, "its labels are 'ab'"),
        (("a", 0.5), 1, "each a list or an array"),
        ([(1, 0.9), (0, 0.8)], 2, "an output for each input"),
        ([(1, 0.9)] * 3, 3, r"not \(labels, confidences\)"),
        ([[0.1, 0.9], [0.3, 0.7]], 2, "an output for each input"),
        (np.full((2, 2), 0.5), 2, "an array of scores"),
        (([0, 1], np.full((2, 3), 0.3)), 2, "confidence is .* not one value"),
        ((FakeTensor([0.6, 0.7, 1.0]), FakeTensor([0, 1, 1])), 3, "a probability and then a class"),
    ],
)
def test_validate_batch_output_rejects_wrong_structure(output, input_count, message):
    with pytest.raises(ValueError, match=message):
        validate_batch_output(output, input_count)


def test_is_async_detects_coroutine_callables():
    class AsyncClient:
        async def __call__(self, x): ...

    client = AsyncClient()
    async_models = [classify_remotely, partial(classify_remotely), client, client.__call__, partial(client, 1)]
    assert all(map(is_async, async_models))
    assert not any(map(is_async, [abs, lambda x: x, partial(abs), AsyncClient]))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (("cat", 0.9), ("cat", 0.9, None, None)),
        (["cat", "97%"], ("cat", 97, None, None)),
        ((np.array([2]), None), (2, None, None, None)),
        ({"cat": np.float32(0.25), "dog": 0.75}, ("dog", 0.75, {"cat": 0.25, "dog": 0.75}, None)),
        (ModelOutput("cat"), ("cat", None, None, None)),
        (ModelOutput("cat", confidence=0.9, cost=2), ("cat", 0.9, None, 2)),
        (ModelOutput({0: 1, 1: 0}, cost=0), (0, 1, {0: 1, 1: 0}, 0)),
    ],
)
def test_parse_output_returns_label_confidence_probabilities_and_cost(output, expected):
    assert parse_output(output) == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ((None, None), "None is not a label"),
        ({}, "an empty dict"),
        ({"cat": math.nan, "dog": 0.5}, "probability of 'cat' is nan"),
        ({"cat": -0.1, "dog": -2.3}, "value for 'cat' is not a probability"),
        ({"label": "cat", "score": 0.9}, "value for 'label' is not a probability"),
        ({"label": 1, "score": 0.9}, "a dict of fields"),
        (ModelOutput({"cat": 1.0}, confidence=0.9), "both probabilities and a confidence"),
        (ModelOutput("cat", 0.9, cost=-1), "cost is -1"),
        (ModelOutput("cat", 0.9, cost=math.nan), "cost is nan"),
    ],
)
def test_parse_output_rejects_invalid_output_and_describes_it(output, message):
    with pytest.raises(ValueError, match=message):
        parse_output(output)


def test_split_batch_output_returns_one_output_per_input():
    outputs = [{"a": 1.0}, None, ModelOutput("b", cost=1)]
    assert split_batch_output(outputs, 3) == outputs
    assert split_batch_output((np.array([1, 0]), None), 2) == [(1, None), (0, None)]
    assert split_batch_output((["a"], [0.5]), 1) == [("a", 0.5)]
    with pytest.raises(ValueError, match="3 outputs for 2 inputs"):
        split_batch_output(outputs, 2)
