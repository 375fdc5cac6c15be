"""Validation of the values that users' models return. `record_trace` and `StreamCascade` share it.

The message of every ValueError raised here is a clause that can follow the model's name.
"""

import inspect
import math
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from idkrun.labels import normalize_label

type ModelCallable = Callable[[Any], Any]
# The label, the confidence, the class probabilities and the cost. All but the label may be None. A plain tuple is
# several times faster to create than a named one.
type ParsedOutput = tuple[Any, float | None, dict[Any, float] | None, float | None]

# Immutable scalar types, whose values need no copy and no further validation.
_SIMPLE_LABEL_TYPES = frozenset({str, int, bool, np.str_, np.int64, np.int32, np.bool_})
_SIMPLE_NUMBER_TYPES = frozenset({int, float, np.float64, np.float32})
_FLOAT_TYPES = (float, np.floating)

_PROBABILITY_SUM_TOLERANCE = 1e-3  # The rounding error in the sum of two half-precision probabilities.
MAX_PROBABILITY = 1 + _PROBABILITY_SUM_TOLERANCE

_SINGLE_FORMAT = "(label, confidence)"
_BATCH_FORMAT = "(labels, confidences)"
_EXAMPLE_BY_FORMAT = {_SINGLE_FORMAT: "(p.argmax(), p.max())", _BATCH_FORMAT: "(p.argmax(axis=1), p.max(axis=1))"}


class MissingOutputError(ValueError):
    """The output has the right structure, but it or one of its values is None or NaN."""


@dataclass(frozen=True, slots=True)
class ModelOutput:
    """The output of one model call, with its actual cost.

    Attributes:
        label: The predicted label, which need not be a class of the task, or a dict of probabilities by label.
        confidence: The score of `label`. None for probabilities, and for a model that was fitted with no confidence.
        cost: The cost of this call, in the unit of the trace. None means the model's mean cost.
    """

    label: Any
    confidence: float | None = None
    cost: float | None = None


def try_format_label(label: Any) -> str | None:
    """Return the normalized text of `label` as a trace stores it, or None if `label` is a missing value."""
    try:
        return normalize_label(label)
    except ValueError:
        return None


def is_async(model: ModelCallable) -> bool:
    """Return whether `model` is an `async def` function, method or `__call__`, or a `partial` of one."""
    while isinstance(model, partial):
        model = model.func
    return inspect.iscoroutinefunction(model) or inspect.iscoroutinefunction(type(model).__call__)


def parse_output(output: Any) -> ParsedOutput:
    """Return the parts of a model's `output` for one input, or raise ValueError.

    `output` is (label, confidence), (label, None), a dict of probabilities by label, or a `ModelOutput`. Probabilities
    give the most probable label, with its probability as the confidence.
    """
    if type(output) is tuple and len(output) == 2:
        label, confidence = output
        if type(confidence) is float and type(label) in _SIMPLE_LABEL_TYPES and confidence == confidence:
            return label, confidence, None, None
        if confidence is None:
            return _validate_label(label), None, None, None
    elif type(output) is dict or isinstance(output, Mapping):
        values = _validate_probabilities(output)
        label = max(values, key=values.__getitem__)
        return _validate_label(label), float(values[label]), values, None
    elif isinstance(output, ModelOutput):
        has_probabilities = isinstance(output.label, Mapping)
        if has_probabilities and output.confidence is not None:
            raise ValueError("its ModelOutput has both probabilities and a confidence. Omit the confidence")
        content = output.label if has_probabilities else (output.label, output.confidence)
        label, confidence, probabilities, _ = parse_output(content)
        return label, confidence, probabilities, _validate_cost(output.cost)
    return *validate_output(output), None, None


def split_batch_output(output: Any, count: int) -> list[Any]:
    """Return an argument of `parse_output` for each of the `count` inputs of a batched model's `output`.

    `output` is (labels, confidences), (labels, None), or a list with a dict or a `ModelOutput` for each input. Raise
    ValueError if it has none of these structures.
    """
    if isinstance(output, list) and any(isinstance(entry, Mapping | ModelOutput) for entry in output):
        return copy_batch_values(output, "outputs", count)
    if isinstance(output, tuple) and len(output) == 2 and output[1] is None:
        return [(label, None) for label in copy_batch_values(output[0], "labels", count)]
    return list(zip(*validate_batch_output(output, count), strict=True))


def validate_output(output: Any) -> tuple[Any, float]:
    """Return the label and the confidence in a model's `output`, which must be such a pair, or raise ValueError.

    The label shares no memory with `output`. The confidence is any float except NaN.
    """
    # The runtime calls this after every model, so the common types return early. `x == x` is a fast test for NaN.
    if type(output) is tuple and len(output) == 2:
        label, confidence = output
        if type(confidence) is float and type(label) in _SIMPLE_LABEL_TYPES and confidence == confidence:
            return output
    else:
        is_list_pair = type(output) is list and len(output) == 2
        label, confidence = output if is_list_pair else _unpack_pair(output, _SINGLE_FORMAT)
        if isinstance(label, _FLOAT_TYPES) and isinstance(confidence, _FLOAT_TYPES) and not isinstance(output, tuple):
            raise _make_format_error(output, "a row of scores", _SINGLE_FORMAT)
    is_simple_label = type(label) in _SIMPLE_LABEL_TYPES or (type(label) in _SIMPLE_NUMBER_TYPES and label.is_integer())
    if is_simple_label and type(confidence) in _SIMPLE_NUMBER_TYPES and confidence == confidence:
        return label, float(confidence)

    confidence = unwrap_scalar(confidence, "confidence")
    label = _validate_label(label)
    score = _parse_confidence(confidence)
    if isinstance(label, _FLOAT_TYPES) and 0 < label < 1:
        if isinstance(confidence, Integral):
            raise _make_format_error(output, "a probability and then a class", _SINGLE_FORMAT)
        if _are_complementary_probabilities(float(label), score):
            raise _make_format_error(output, "a row of scores", _SINGLE_FORMAT)
    return label, score


def validate_batch_output(output: Any, count: int) -> tuple[list[Any], list[float]]:
    """Return the labels and the confidences in a batched model's `output` for `count` inputs.

    An invalid entry has the label None and the confidence NaN. Raise ValueError if `output` as a whole has the wrong
    structure.
    """
    raw_labels, raw_confidences = _unpack_pair(output, _BATCH_FORMAT)
    labels = copy_batch_values(raw_labels, "labels", count)
    confidences = copy_batch_values(raw_confidences, "confidences", count)
    # With two inputs, a list of per-input outputs has the same shape as (labels, confidences).
    if count == 2 and _is_single_output(*labels):
        raise _make_format_error(output, "an output for each input", _BATCH_FORMAT)
    if _SIMPLE_LABEL_TYPES.issuperset(map(type, labels)) and _SIMPLE_NUMBER_TYPES.issuperset(map(type, confidences)):
        return labels, list(map(float, confidences))

    format_errors = []
    for index, entry in enumerate(zip(labels, confidences, strict=True)):
        try:
            labels[index], confidences[index] = validate_output(entry)
        except ValueError as error:
            labels[index] = None
            confidences[index] = math.nan
            if not isinstance(error, MissingOutputError):
                format_errors.append(error)
    # If most entries are malformed, the others have the same defect and pass validation by coincidence.
    if len(format_errors) > count / 2:
        raise format_errors[0]
    return labels, confidences


def unwrap_scalar(value: Any, role: str) -> Any:
    """Return `value`, or a copy of its element if it is an array, a tensor or a list of one element.

    Raise ValueError if it holds several values. `role` names the value in the message, such as "label".
    """
    if isinstance(value, np.generic) and not isinstance(value, np.void):  # `np.void` is a view into its array.
        return value
    _reject_awaitable(value)
    scalar = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(scalar, list) and len(scalar) == 1:
        element = scalar[0]
        scalar = element.tolist() if hasattr(element, "tolist") else element
    if isinstance(scalar, bytearray):
        return bytes(scalar)
    if not isinstance(scalar, Hashable):
        raise ValueError(f"its {role} is {_format_value(value)}, not one value. Return a single {role} for each input")
    return scalar


def copy_batch_values(values: Any, role: str, count: int) -> list[Any]:
    """Return `values` from a batched model as a new list, or raise ValueError unless it has `count` entries.

    `role` names the values in the message: "labels" or "confidences".
    """
    _reject_awaitable(values)
    is_array = hasattr(values, "tolist")
    builtin_values = values.tolist() if is_array else values
    if isinstance(builtin_values, str | bytes | Mapping | Set) or not isinstance(builtin_values, Iterable):
        if count == 1 and is_array:  # `squeeze` turns a batch of one into a zero-dimensional array.
            return [builtin_values]
        raise ValueError(f"its {role} are {_format_value(values)}. Return {_BATCH_FORMAT}, each a list or an array")
    entries = list(builtin_values)
    if len(entries) != count:
        raise ValueError(f"it returned {len(entries):,} {role} for {count:,} inputs. Return one per input, in order")
    return entries


def _validate_label(label: Any) -> Any:
    """Return `label` as a scalar. Raise ValueError if it holds several values, or is a missing value."""
    if type(label) in _SIMPLE_LABEL_TYPES:
        return label
    label = unwrap_scalar(label, "label")
    if try_format_label(label) is None:
        raise MissingOutputError(f"{label!r} is not a label")
    return label


def _validate_probabilities(output: Mapping[Any, Any]) -> dict[Any, float]:
    """Return `output` as a dict with float values, or raise ValueError unless they are between 0 and 1.

    They need not sum to 1, because a model may return only its most probable labels.
    """
    if type(output) is dict and output and "label" not in output:  # The fast path, for a valid dict of floats.
        for value in output.values():
            if not isinstance(value, float) or not 0.0 <= value <= MAX_PROBABILITY:
                break
        else:
            return output

    probabilities = {}
    for label, value in output.items():
        probability = value if type(value) is float else unwrap_scalar(value, "probability")
        if probability is None or probability != probability:
            raise MissingOutputError(f"its probability of {label!r} is {probability}, not a number")
        is_number = type(probability) is float or isinstance(probability, Real)
        if not is_number or not 0 <= probability <= MAX_PROBABILITY:
            raise ValueError(
                f"it returned {_format_value(output)}, a dict whose value for {label!r} is not a probability. "
                f"Return a number from 0 to 1 for each label, or {_SINGLE_FORMAT}"
            )
        probabilities[label] = float(probability)
    if not probabilities:
        raise MissingOutputError("it returned an empty dict, with no label")
    if "label" in probabilities and not probabilities.keys().isdisjoint(("confidence", "score")):
        raise _make_format_error(output, "a dict of fields", _SINGLE_FORMAT)
    return probabilities


def _validate_cost(cost: Any) -> float | None:
    """Return the `cost` of a `ModelOutput` as a float, or raise ValueError if it is negative or not finite."""
    if cost is None:
        return None
    try:
        amount = float(cost)
    except TypeError, ValueError, OverflowError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"its cost is {_format_value(cost)}. Return a finite cost of at least 0")
    return amount


def _unpack_pair(output: Any, expected_format: str) -> tuple[Any, Any]:
    """Return the two elements of `output`, or raise a ValueError that names `expected_format`."""
    _reject_awaitable(output)
    if output is None:
        raise MissingOutputError(f"it returned None, not {expected_format}")
    if isinstance(output, str | bytes | bytearray | Mapping | Set):
        raise _make_format_error(output, f"a {type(output).__name__}", expected_format)
    if hasattr(output, "shape"):
        # An array of objects or strings can hold a label and a confidence. A numeric array holds scores, and so does
        # a tensor, whose dtype has no `kind`.
        dtype_kind = getattr(getattr(output, "dtype", None), "kind", "f")
        if dtype_kind not in "OU":
            raise _make_format_error(output, "an array of scores" if output.shape else "a scalar", expected_format)
    try:
        first, second = output
    except TypeError, ValueError:
        raise _make_format_error(output, f"one {type(output).__name__}", expected_format) from None
    return first, second


def _reject_awaitable(value: Any) -> None:
    """Raise ValueError if `value` has yet to be awaited."""
    if inspect.isawaitable(value):
        if inspect.iscoroutine(value):
            value.close()  # Prevents the "never awaited" RuntimeWarning.
        raise ValueError(
            f"it returned a {type(value).__name__}, which is not a label. Await it in the model, or use classify_async"
        )


def _parse_confidence(confidence: Any) -> float:
    """Return `confidence` as a float, or raise MissingOutputError. The string "97%" gives 97, as it does in a trace."""
    try:
        score = float(confidence.rstrip("% ") if isinstance(confidence, str) else confidence)
    except TypeError, ValueError, OverflowError:
        score = math.nan
    if math.isnan(score):
        raise MissingOutputError(f"its confidence is {_format_value(confidence)}, not a number")
    return score


def _is_single_output(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` look like one input's (label, confidence) or class probabilities."""
    if not isinstance(second, _FLOAT_TYPES) or math.isnan(second) or first is None:
        return False
    return not isinstance(first, _FLOAT_TYPES) or _are_complementary_probabilities(float(first), float(second))


def _are_complementary_probabilities(first: float, second: float) -> bool:
    return 0 < first < 1 and math.isclose(first + second, 1, abs_tol=_PROBABILITY_SUM_TOLERANCE)


def _make_format_error(output: Any, description: str, expected_format: str) -> ValueError:
    """Return the error for an `output` that is `description` instead of `expected_format`."""
    return ValueError(
        f"it returned {_format_value(output)}, {description}, not {expected_format}. "
        f"Return a tuple, such as {_EXAMPLE_BY_FORMAT[expected_format]}"
    )


def _format_value(value: Any) -> str:
    """Return the `repr` of `value` on one line of at most 80 characters."""
    return textwrap.shorten(repr(value)[:200], 80, placeholder="...")
