"""Normalization of class labels and column names, whether they come from a file, a DataFrame or a model's output.

The stream runtime imports this module, so it must not import pandas or Arrow.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from idkrun.errors import InputError

MISSING_LABELS = ["", "?"]
BOOLEAN_VALUES = {"true": 1, "false": 0}

# A spreadsheet evaluates a cell with this prefix as a formula, so such a cell is escaped with a leading apostrophe.
# The pattern includes leading apostrophes, which makes the escaping reversible.
FORMULA_PREFIX_PATTERN = r"'*[=+\-@\t\r]"

_ESCAPED_FORMULA = re.compile("'" + FORMULA_PREFIX_PATTERN)
# Float notations in which an integer may be written, such as 1.0, 1,00 and 1e+00.
_INTEGER_IN_FLOAT_NOTATION = re.compile(r"-?(0|[1-9][0-9]*)([.,]0{1,2}|\.0*|([.,][0-9]+)?[eE][-+][0-9]{1,2})")
_MAX_CASE_SENSITIVE_LENGTH = 2
_MAX_LISTED_MERGES = 20


def unescape_formula(text: str) -> str:
    """Remove the leading apostrophe that stops a spreadsheet from evaluating `text` as a formula."""
    return text[1:] if _ESCAPED_FORMULA.match(text) else text


def normalize_text(text: str) -> str:
    """Return `text` unescaped, in Unicode NFC, stripped, and with each run of whitespace replaced by one space."""
    composed = unicodedata.normalize("NFC", unescape_formula(text))
    return " ".join(composed.split())


def normalize_name(name: str) -> str:
    """Return the column or model `name` case-folded, with each run of whitespace, "_" and "-" replaced by "_"."""
    return re.sub(r"[\s_-]+", "_", normalize_text(name).casefold())


def match_names(requested_names: Iterable[str], available_names: Collection[str], source: str) -> list[str | None]:
    """Return the match in `available_names` for each of `requested_names`, or None where there is none.

    An exact match is preferred to a match under `normalize_name`. An available name that is requested exactly matches
    no other request: if "T" and "t" are requested and only "T" is available, "t" has no match.

    Raises:
        InputError: A requested name matches several available names. The message starts with `source`.
    """
    requested = list(requested_names)
    available = set(available_names)
    if available.issuperset(requested):
        return [*requested]

    exact_matches = available.intersection(requested)
    candidates_by_key: dict[str, list[str]] = {}
    for name in available_names:
        if name not in exact_matches:
            candidates_by_key.setdefault(normalize_name(name), []).append(name)

    matches: list[str | None] = []
    for name in requested:
        candidates = [name] if name in available else candidates_by_key.get(normalize_name(name), [])
        if len(candidates) > 1:
            raise InputError(f"{source}: both {candidates[0]!r} and {candidates[1]!r} could be {name!r}. Rename one.")
        matches.append(candidates[0] if candidates else None)
    return matches


def format_cell(value: Any) -> str:
    """Return the text of a CSV cell for the Python or numpy scalar `value`. None and NaN give an empty string."""
    if isinstance(value, float | np.floating):
        if value.is_integer():
            return str(int(value))
        return "" if math.isnan(value) else str(value)
    if hasattr(value, "item"):
        value = value.item()
    if value is None:
        return ""
    return value.decode() if isinstance(value, bytes) else str(value)


def normalize_label(label: Any) -> str:
    """Return the canonical text of `label`: 1, 1.0, "1", True and their numpy equivalents all give "1".

    Raises:
        ValueError: `label` is None, NaN or blank. "?" is returned, because only a trace shows whether it is a class.
    """
    value = label.item() if hasattr(label, "item") else label
    if isinstance(value, bool):
        value = int(value)
    text = normalize_label_text(format_cell(value))
    # Comparing pandas.NA with itself gives NA, which has no truth value.
    if not text or (value == value) is not True:
        raise ValueError(f"{label!r} is not a label")
    return text


def normalize_label_text(text: str) -> str:
    """Return the canonical label for the cell `text`: "1", "1.0" and "1e+00" give "1", but the code "01" is kept."""
    text = normalize_text(text)
    if _INTEGER_IN_FLOAT_NOTATION.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if value == int(value):
            return str(int(value))
    return text


def _normalize_case(label: str) -> str:
    """Return `label` in lowercase if it is a conventionally cased word (yes, Yes, YES), and otherwise unchanged.

    Short codes are case-sensitive (a and A, Aa and AA), except for the word "no".
    """
    lowercase = label.lower()
    is_conventionally_cased = label in (lowercase, label.upper(), label.title(), label.capitalize())
    is_word = len(label) > _MAX_CASE_SENSITIVE_LENGTH or lowercase == "no"
    return lowercase if is_conventionally_cased and is_word else label


def map_to_modal_case(label_counts: Counter[str]) -> dict[str, str]:
    """Map each label in `label_counts` to the most frequent of its case variants, such as yes, Yes and YES."""
    modal_variant_by_key: dict[str, str] = {}
    for label, _ in label_counts.most_common():
        modal_variant_by_key.setdefault(_normalize_case(label), label)
    return {label: modal_variant_by_key[_normalize_case(label)] for label in label_counts}


def describe_case_merges(canonical_labels: Mapping[str, str]) -> str:
    """Return a message that lists the labels that `canonical_labels` maps to another case, or an empty string."""
    merges = [
        f"{label!r} with {canonical_label!r}"
        for label, canonical_label in canonical_labels.items()
        if label != canonical_label and label.lower() == canonical_label.lower()
    ]
    if not merges:
        return ""
    if len(merges) > _MAX_LISTED_MERGES:
        merges[_MAX_LISTED_MERGES:] = [f"and {len(merges) - _MAX_LISTED_MERGES:,} more"]
    return f"ignoring letter case, which merges {', '.join(merges)}. If they are different classes, rename one."


def make_label_key(text: str) -> str:
    """Return a lookup key that is equal for all representations of the label `text`, such as "1.0", "1" and "True"."""
    key = _normalize_case(normalize_label_text(text))
    return str(BOOLEAN_VALUES.get(key, key))


class LabelIndex:
    """A lookup of values in `labels` that ignores representation: 1.0 finds "1", "YES" finds "Yes", 1 finds True."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self._index_by_text = {format_cell(label): index for index, label in enumerate(labels)}
        self._index_by_key: dict[str, int | None] = {}
        for text, index in self._index_by_text.items():
            key = make_label_key(text)
            is_ambiguous = key in self._index_by_key
            self._index_by_key[key] = None if is_ambiguous else index

    def find_index(self, value: Any) -> int | None:
        """Return the index of the label that `value` represents, or None if it matches no label or is ambiguous."""
        text = format_cell(value)
        if text not in self._index_by_text:
            text = normalize_label_text(text)
        if text in self._index_by_text:
            return self._index_by_text[text]
        return self._index_by_key.get(make_label_key(text))
