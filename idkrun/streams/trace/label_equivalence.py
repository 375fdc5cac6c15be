"""Which of a trace's label texts denote the same class.

"Yes" and "yes" are usually one class, and "?" is usually a missing value. A model that reproduces the difference in
the true labels shows otherwise: ImageNet has both "Cardigan" and "cardigan".
"""

from collections import Counter
from collections.abc import Collection
from itertools import combinations

import numpy as np
import pandas as pd

from idkrun.arrays import Ints
from idkrun.labels import LabelIndex, map_to_modal_case
from idkrun.tables.type_inference import count_labels

_MIN_KAPPA = 0.4  # The lower end of Landis and Koch's "moderate" agreement.
_MIN_KAPPA_STANDARD_ERRORS = 3  # For independent labels, the standard error of kappa is about 1 / sqrt(n) or less.


def find_literal_labels(columns: list[pd.Categorical]) -> set[str]:
    """Return the case variants in `columns` that are distinct classes, and "?" if it is a class.

    `columns` has the true labels (n_inputs,), and then each model's predictions.
    """
    literal_labels = _find_distinct_case_variants(columns)
    true_labels, *predictions = columns
    if "?" in true_labels.categories:
        labeled_mask = ~true_labels.isna()
        true_mask = (true_labels == "?")[labeled_mask]
        predicted_masks = (column.isin(["?"])[labeled_mask] for column in predictions)
        single_group = np.zeros(len(true_mask), np.int64)
        if any(_find_reproduced_groups(true_mask, mask, single_group) for mask in predicted_masks):
            literal_labels.add("?")
    return literal_labels


def map_to_canonical_labels(columns: list[pd.Categorical], literal_labels: Collection[str]) -> dict[str, str]:
    """Map each label in `columns` to its equivalent in the first column that has labels, or else to its usual case.

    For example, a model's "1" maps to "True" if the true labels are "False" and "True". Each of `literal_labels` maps
    to itself.
    """
    counts_by_column = [count_labels(column) for column in columns]
    label_counts: Counter[str] = Counter()
    for column_counts in counts_by_column:
        label_counts.update(column_counts)
    first_counts = next((counts for counts in counts_by_column if counts.keys() - {"?"}), Counter())
    preferred_labels = sorted(set(map_to_modal_case(first_counts).values()))
    label_index = LabelIndex(preferred_labels)

    canonical_labels = map_to_modal_case(label_counts)
    for label in label_counts:
        index = label_index.find_index(label)
        if label in literal_labels:
            canonical_labels[label] = label
        elif index is not None:
            canonical_labels[label] = preferred_labels[index]
    return canonical_labels


def has_significant_agreement(first_codes: Ints, second_codes: Ints) -> bool:
    """Return whether Cohen's kappa between two code arrays (n,) is at least moderate, and significant for n inputs."""
    if len(first_codes) == 0:
        return False
    second_counts = Counter(second_codes.tolist())
    matching_pair_count = sum(count * second_counts[code] for code, count in Counter(first_codes.tolist()).items())
    expected_agreement = matching_pair_count / len(first_codes) ** 2
    observed_agreement = (first_codes == second_codes).mean()
    min_kappa = max(_MIN_KAPPA, _MIN_KAPPA_STANDARD_ERRORS / len(first_codes) ** 0.5)
    # kappa = (observed - expected) / (1 - expected). The denominator may be 0, so the test multiplies by it.
    return bool(observed_agreement - expected_agreement > min_kappa * (1 - expected_agreement))


def _find_distinct_case_variants(columns: list[pd.Categorical]) -> set[str]:
    """Return each group of case variants in `columns` for which a model reproduces the variant of the true label.

    If no variant of a group is a true label, two models must agree with each other.
    """
    label_counts = Counter(label for column in columns for label in column.categories)
    modal_labels = pd.Series(map_to_modal_case(label_counts), dtype=object)
    modal_labels = modal_labels[modal_labels.duplicated(keep=False)]
    if modal_labels.empty:
        return set()
    variants = modal_labels.index
    variant_groups, _ = pd.factorize(modal_labels)

    # Both have shape (n_columns, n_inputs), and -1 for a label that has no variants.
    codes = np.array([column.set_categories(variants).codes for column in columns])
    groups = np.append(variant_groups, -1)[codes]
    distinct_groups = set()
    for first, second in combinations(range(len(columns)), 2):
        shared_mask = (groups[first] == groups[second]) & (groups[first] >= 0)
        if first > 0:
            shared_mask &= ~np.isin(groups[first], groups[0])
        distinct_groups |= _find_reproduced_groups(
            codes[first, shared_mask], codes[second, shared_mask], groups[first, shared_mask]
        )
    return set(variants[np.isin(variant_groups, list(distinct_groups))])


def _find_reproduced_groups(first_codes: Ints, second_codes: Ints, groups: Ints) -> set[int]:
    """Return the `groups` (n,) within which two code arrays (n,) both vary and agree.

    A rare class has too few inputs for significant agreement, so exact agreement counts too. It does so only if most
    groups have it, because some of many small groups agree by chance.
    """
    significant_groups = set()
    identical_groups = set()
    varying_group_count = 0
    for group, indices in pd.Series(groups).groupby(groups).indices.items():
        first_group_codes = first_codes[indices]
        second_group_codes = second_codes[indices]
        if len(set(first_group_codes.tolist())) < 2 or len(set(second_group_codes.tolist())) < 2:
            continue
        varying_group_count += 1
        if has_significant_agreement(first_group_codes, second_group_codes):
            significant_groups.add(group)
        if np.array_equal(first_group_codes, second_group_codes):
            identical_groups.add(group)
    if len(identical_groups) > varying_group_count / 2:
        return significant_groups | identical_groups
    return significant_groups
