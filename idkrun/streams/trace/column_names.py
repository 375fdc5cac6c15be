"""The column names that a trace may use.

A model's output has four fields: prediction, confidence, correct and time. Each field has several aliases, such as
"pred" or "latency_ms". All names in this module's tables are in the form that `normalize_name` returns.
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from idkrun.labels import normalize_name

# In each tuple, the first name is the canonical one.
LABEL_COLUMN_NAMES = (
    "label", "labels", "true_label", "label_true", "true_class", "truth", "ground_truth", "groundtruth",
    "ground_truth_label", "gt_label", "y_true", "gold_label", "actual_label", "actual_class",
)  # fmt: skip
MODEL_COLUMN_NAMES = ("classifier", "model", "model_name", "classifier_name")
INPUT_COLUMN_NAMES = ("input", "input_id", "sample_id", "example_id", "request_id", "id")

# The first alias of each field is the field's own name, which takes precedence over the others.
_ALIASES_BY_FIELD = {
    "prediction": (
        "prediction", "pred", "preds", "predictions", "predicted", "predicted_label", "pred_label",
        "predicted_class", "pred_class", "y_pred", "label", "class",
    ),
    "confidence": (
        "confidence", "conf", "confidences", "confidence_score", "score", "prob", "proba", "probability", "max_prob",
        "logprob", "log_prob", "log_probability", "logit", "margin", "entropy", "uncertainty", "y_prob", "y_proba",
        "y_score", "pred_prob", "pred_score", "pred_confidence", "prediction_score", "prediction_confidence",
    ),
    "correct": ("correct",),
    "time": ("time", "inference_time", "latency", "duration", "elapsed", "runtime", "cost"),
}  # fmt: skip
# These aliases of the prediction are also common names for the true label and for unrelated columns.
AMBIGUOUS_PREDICTION_ALIASES = frozenset({"label", "class"})

_COST_UNIT_BY_SUFFIX = {
    "ns": "ns", "us": "µs", "μs": "µs", "ms": "ms", "millis": "ms", "s": "s", "sec": "s", "secs": "s", "seconds": "s",
    "usd": "USD", "eur": "EUR",
}  # fmt: skip
_PERCENT_SUFFIXES = ("pct", "percent", "%")

_FIELD_BY_ALIAS = {alias: field for field, aliases in _ALIASES_BY_FIELD.items() for alias in aliases}
_FIELD_BY_ALIAS |= {
    f"{alias}_{suffix}": "time" for alias in _ALIASES_BY_FIELD["time"] for suffix in _COST_UNIT_BY_SUFFIX
}
_FIELD_BY_ALIAS |= {
    f"{alias}_{suffix}": "confidence" for alias in _ALIASES_BY_FIELD["confidence"] for suffix in _PERCENT_SUFFIXES
}

_PROBABILITY_COLUMN_NAME = re.compile(r"(?:(?P<model_name>.+?)_)??prob_(?P<label>.+)", re.IGNORECASE)

_LABEL_KEYWORDS = ("label", "labels", "truth", "true", "gold", "gt", "actual", "target", "class", "annotation")
_MIN_KEYWORD_SIMILARITY = 0.8  # As measured by `difflib.SequenceMatcher.ratio`.


class ColumnNameSplit(NamedTuple):
    """A column name split into a model's name and a field's alias, such as "small" and "latency_ms"."""

    model_name: str  # As written in the header.
    alias: str  # Normalized.

    @property
    def field(self) -> str:
        """The field that `alias` denotes."""
        return _FIELD_BY_ALIAS[self.alias]


def normalize_column_name(column_name: str) -> str:
    """Apply `normalize_name` to `column_name` without its brackets: "Latency (ms)" gives "latency_ms"."""
    return normalize_name(re.sub(r"[][()]", " ", column_name))


def find_field(alias: str) -> str | None:
    """Return the field that the normalized `alias` denotes, or None."""
    return _FIELD_BY_ALIAS.get(alias)


def split_column_name(column_name: str) -> list[ColumnNameSplit]:
    """Return every split of `column_name` into a model name and a field alias, with the longest model name first."""
    splits = []
    for separator in re.finditer(r"[\s_-]+", column_name):
        model_name = column_name[: separator.start()]
        alias = normalize_column_name(column_name[separator.end() :])
        if model_name and alias in _FIELD_BY_ALIAS:
            splits.append(ColumnNameSplit(model_name, alias))
    return splits[::-1]


def group_probability_columns(column_names: list[str]) -> dict[str, dict[str, str]]:
    """Return the column of each label, for each model name that has at least two probability columns."""
    columns_by_model: dict[str, dict[str, str]] = {}
    for column in column_names:
        if match := _PROBABILITY_COLUMN_NAME.fullmatch(column):
            columns_by_model.setdefault(match["model_name"] or "", {})[match["label"]] = column
    return {model_name: columns for model_name, columns in columns_by_model.items() if len(columns) > 1}


def is_trace_header(cells: list[str]) -> bool:
    """Return whether `cells` name a prediction or correct column and another column of a trace. A title does not."""
    has_outcome_column = False
    recognized_count = 0
    for cell in cells:
        name = normalize_column_name(cell)
        splits = split_column_name(name)
        field = splits[-1].field if splits else find_field(name)
        if field in ("prediction", "correct"):
            has_outcome_column = True
        if field or name in (*LABEL_COLUMN_NAMES, *MODEL_COLUMN_NAMES, *INPUT_COLUMN_NAMES):
            recognized_count += 1
    return (has_outcome_column and recognized_count > 1) or bool(group_probability_columns(cells))


def infer_cost_unit(column_name: str) -> str:
    """Return the unit that the suffix of a time column's name states, or an empty string.

    The suffix "cost" counts as a unit of its own, because a cost need not be a time.
    """
    suffix = normalize_column_name(column_name).rpartition("_")[2]
    if suffix == "cost":
        return "cost"
    return _COST_UNIT_BY_SUFFIX.get(suffix, "")


def has_label_keyword(column_name: str) -> bool:
    """Return whether a word of `column_name` is close to a term for the true label, as "lable" and "Target" are."""
    return _has_close_match(normalize_column_name(column_name), _LABEL_KEYWORDS)


def has_confidence_keyword(normalized_name: str) -> bool:
    """Return whether a word of `normalized_name` is close to an alias of the confidence, as "confidnce" is."""
    return _has_close_match(normalized_name, _ALIASES_BY_FIELD["confidence"])


def _has_close_match(normalized_name: str, keywords: Sequence[str]) -> bool:
    words = normalized_name.split("_")
    return any(get_close_matches(word, keywords, n=1, cutoff=_MIN_KEYWORD_SIMILARITY) for word in words)
