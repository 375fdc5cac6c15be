"""Bounds on error and excess error when only some rows are labeled, and those may not be a random sample.

Labels may have been collected for easy rows or for hard ones, so a rate over the labeled rows alone is biased. A row is
*discordant* if exactly one of the classifier and the reference is wrong. The excess error factorizes as

    excess error = d * s,
    d = P(discordant),
    s = P(the classifier is wrong | discordant) - P(the reference is wrong | discordant).

All rows estimate the discordance rate d: on an unlabeled row the reference's prediction is the target, so every
disagreement is discordant. The labeled rows estimate only the net loss s. That assumes that, among discordant rows,
labeling does not depend on which of the two is right.

Both functions take the counts of the excess error twice: `all_counts` over all rows that have a target, and
`labeled_counts` over the labeled rows.
"""

import numpy as np

from idkrun.validation.bounds import compute_upper_bound
from idkrun.validation.constraints import ErrorCounts


def compute_excess_error_bound(all_counts: ErrorCounts, labeled_counts: ErrorCounts, confidence_level: float) -> float:
    """Return the upper confidence bound on the excess error d * s, at `confidence_level`.

    To first order, an error in the estimate of d changes the product by s times as much, and an error in s by d times
    as much. The two are treated as independent, so with upper bounds U(d) and U(s) their widths add in quadrature:

        U(d * s) = d * s + sqrt((d * (U(s) - s))² + (s * (U(d) - d))²).
    """
    discordance_rate = _estimate_discordance_rate(all_counts)
    discordance_bound = compute_upper_bound(
        all_counts.row_counts, all_counts.discordant_counts, confidence_level=confidence_level
    )

    net_loss = _estimate_net_loss(labeled_counts)
    # The net loss is the excess error over the discordant rows alone.
    discordant_only_counts = labeled_counts._replace(row_counts=labeled_counts.discordant_counts)
    net_loss_bound = float(compute_upper_bound(*discordant_only_counts, confidence_level=confidence_level))
    net_loss_bound = max(net_loss_bound, net_loss)  # The pseudo-count can lift the estimate above the bound.

    width = np.hypot(discordance_rate * (net_loss_bound - net_loss), net_loss * (discordance_bound - discordance_rate))
    return discordance_rate * net_loss + float(width)


def estimate_selection_bias(all_counts: ErrorCounts, labeled_counts: ErrorCounts) -> float:
    """Return the amount by which the labeled rows understate the classifier's error rate, and at least 0.

    The error rate is the reference's error rate plus the excess error. Only the labeled rows can estimate the first
    term. For the second, they give `labeled_counts.rate`, while all rows give d * s. The difference is the bias, which
    is to be added to a bound from the labeled rows. It is clipped at 0, so that it never tightens that bound.
    """
    excess_error = _estimate_discordance_rate(all_counts) * _estimate_net_loss(labeled_counts)
    return max(excess_error - labeled_counts.rate, 0)


def _estimate_discordance_rate(all_counts: ErrorCounts) -> float:
    return all_counts.discordant_counts.sum() / all_counts.row_counts.sum()


def _estimate_net_loss(labeled_counts: ErrorCounts) -> float:
    """Return s, with one pseudo-count against the classifier, so that s = 1 if no discordant row is labeled."""
    net_error_count = (labeled_counts.error_counts - labeled_counts.reference_error_counts).sum()
    return (net_error_count + 1) / (labeled_counts.discordant_counts.sum() + 1)
