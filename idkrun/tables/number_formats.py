"""The text formats of numbers and of missing values in a table's cells.

The patterns are strings because Arrow compiles them with RE2. This module must not import pandas or Arrow: modules
that predict on numpy arrays import it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from idkrun.labels import (
    MISSING_LABELS,
)

NUMBER_PATTERN = r"^[-+−]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$"
INFINITY_PATTERN = r"^[-+−]?(?i:inf|infinity)$"
DECIMAL_COMMA_PATTERN = r"^[-+−]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$"
# In 1,234 and 1.234 the separator is either a decimal or a thousands separator. Other cells must disambiguate it.
AMBIGUOUS_SEPARATOR_PATTERN = r"^[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
MAX_LOW_CARDINALITY = 10  # A column with at most this many unique values has low cardinality.

_NA_TOKENS = ["NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "None"]
_NA_TOKEN_CASE_VARIANTS = {
    variant for token in _NA_TOKENS for variant in (token, token.lower(), token.upper(), token.title())
}
MISSING_VALUE_TOKENS = MISSING_LABELS + sorted(_NA_TOKEN_CASE_VARIANTS)

_NUMBER = re.compile(NUMBER_PATTERN)
_QUANTITY = re.compile(
    r"""
    [-+−]? (?P<prefix> [^\d]*? )
    (?<![^\W_]) (?<!\w[-_./\#:])                    # A number that is joined to a word is a code: E11.9, site-4.
    (?P<number> [-+−]? [.,]? \d++ (?: [.,'’\s]\d++ )*+ )
    (?! [-–/:]\d | .*[-\s]\d+$ )                    # Dates, times and ranges have a second number.
    (?P<suffix> .* )
    """,
    re.VERBOSE,
)
_MAX_UNIT_COUNT = 3  # The number of affixes that one column may mix, as in "1 hour", "2 hours" and "30 minutes".
_MAX_CODE_SPACING = 2  # The mean gap between the sorted numbers of an enumeration, such as "Ward 1" to "Ward 30".


class Quantity(NamedTuple):
    """A number with the text around it, such as a currency, a unit or an inequality sign."""

    number: str
    affixes: tuple[str, str]  # The prefix and the suffix, in lowercase.


def is_number(text: str) -> bool:
    """Return whether `text` is a number with an optional sign, decimal point or decimal comma, and exponent."""
    return _NUMBER.match(text) is not None


def split_quantity(text: str) -> Quantity | None:
    """Return `text` as a number between a prefix and a suffix, either of which may be empty, or else None."""
    match = _QUANTITY.fullmatch(text)
    if match is None:
        return None
    return Quantity(match["number"], (match["prefix"].lower().lstrip(), match["suffix"].lower().strip()))


def _has_word_prefix(quantity: Quantity) -> bool:
    """Return whether `quantity` starts with a word and no symbol. "USD 12" has the same form as "Ward 12"."""
    prefix, _ = quantity.affixes
    return re.fullmatch(r"[\w#][\w .:#/-]*", prefix) is not None


def find_shared_affixes(categories: Sequence[str]) -> tuple[str, str] | None:
    """Return the unit or symbol that most of `categories` have around a number, as `Quantity.affixes`, or None."""
    quantities = filter(None, map(split_quantity, categories))
    affix_counts = Counter(quantity.affixes for quantity in quantities if not _has_word_prefix(quantity))
    for affixes, count in affix_counts.most_common(1):
        if any(affixes) and count > max(1, len(categories) / 2):
            return affixes
    return None


def is_quantity_column(unique_texts: Sequence[str], row_count: int) -> bool:
    """Return whether `unique_texts`, the non-numeric values of `row_count` rows, are numbers with repeated affixes.

    A few whole numbers, such as "36 months" and "60 months", are categories. So is an enumeration that follows a word.
    """
    quantities = [quantity for quantity in map(split_quantity, unique_texts) if quantity]
    is_low_cardinality = len(unique_texts) <= MAX_LOW_CARDINALITY
    affix_counts = Counter(quantity.affixes for quantity in quantities)
    common_affixes = dict(affix_counts.most_common(1 if is_low_cardinality else _MAX_UNIT_COUNT))
    quantities = [quantity for quantity in quantities if quantity.affixes in common_affixes]
    if len(quantities) <= len(unique_texts) / 2:
        return False

    numbers = {quantity.number for quantity in quantities}
    are_whole_numbers = all(number.lstrip("-+−").isdecimal() for number in numbers)
    if not _has_word_prefix(quantities[0]):
        return not (is_low_cardinality and are_whole_numbers)
    # Categories recur, so a column has fewer of them than each has rows.
    if len(numbers) <= max(MAX_LOW_CARDINALITY, row_count**0.5):
        return False
    if not are_whole_numbers:
        return True
    values = [float(number.replace("−", "-")) for number in numbers]
    return max(values) - min(values) > _MAX_CODE_SPACING * len(values)
