"""The reject threshold t of the `myopic` and `utility` baselines, expressed as a quantile of the training scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from idkrun.arrays import Bools, Floats
from idkrun.jit import compile_kernel
from idkrun.learners.stumps.binning import BinnedFeatures
from idkrun.stages.protocols import OPERATING_POINT_GRID

_MAX_QUANTILE_ROW_COUNT = 8192


@dataclass(frozen=True)
class QuantileThreshold:
    """One threshold for all stages. At operating point s, it is the s-quantile of the training rows' reject scores."""

    quantiles: Floats  # One for each point of `OPERATING_POINT_GRID`.

    def __post_init__(self) -> None:
        if self.quantiles.shape != OPERATING_POINT_GRID.shape:
            raise ValueError(f"'quantiles' has shape {self.quantiles.shape}, not {OPERATING_POINT_GRID.shape}")

    @classmethod
    def fit(cls, scores_by_stage: list[Floats]) -> Self:
        """Compute the quantiles of the pooled `scores_by_stage`, which has an array for each stage but the last."""
        sorted_scores = np.sort(np.concatenate(scores_by_stage)) if scores_by_stage else np.zeros(1)
        ranks = (OPERATING_POINT_GRID * (len(sorted_scores) - 1)).astype(np.intp)
        return cls(sorted_scores[ranks])

    @property
    def operating_points(self) -> Floats:
        return np.arange(41) / 40

    def compute_continue_mask(self, scores: Floats, operating_points: Floats) -> Bools:
        """Return whether each of `scores` (n_rows,) exceeds each operating point's threshold, as (n_points, n_rows).

        Every row continues at operating point 0, and none at operating point 1.
        """
        return _compare_with_quantiles(scores, self.quantiles, operating_points)


@compile_kernel
def _compare_with_quantiles(scores: Floats, quantiles: Floats, operating_points: Floats) -> Bools:
    """Compute `QuantileThreshold.compute_continue_mask`, using the nearest of `quantiles` to each operating point."""
    continue_mask = np.empty((len(operating_points), len(scores)), np.bool_)
    for point, operating_point in enumerate(operating_points):
        if operating_point <= 0:
            threshold = -np.inf
        elif operating_point < 1:
            threshold = quantiles[int(operating_point * (len(quantiles) - 1) + 0.5)]
        else:
            threshold = np.inf
        for row in range(len(scores)):
            continue_mask[point, row] = scores[row] > threshold
    return continue_mask


def subsample_rows(binned_features: BinnedFeatures) -> BinnedFeatures:
    """Return a fixed subsample of `binned_features` (n_features, n_rows) that is large enough to estimate quantiles."""
    row_count = binned_features.shape[1]
    if row_count <= _MAX_QUANTILE_ROW_COUNT:
        return binned_features
    row_indices = np.random.default_rng(0).choice(row_count, _MAX_QUANTILE_ROW_COUNT, replace=False)
    return binned_features.take(row_indices, axis=1)
