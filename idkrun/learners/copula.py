"""A low-rank Gaussian copula, for multiple imputation of missing feature values.

Each column keeps its own marginal distribution, stored as quantiles. The dependence between columns is a factor model
of their normal scores (Zhao and Udell, 2020), which is fitted here by probabilistic PCA.
"""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Self

import numpy as np

from idkrun.arrays import Bools, Floats

_IMPUTATION_COUNT = 32
_QUANTILE_COUNT = 128
_MAX_FACTORS = 12
_MIN_ROWS_PER_FACTOR = 5
_MAX_FIT_ROWS = 2000  # Enough to estimate a correlation to within 0.05.
_MIN_NOISE_VARIANCE = 0.02  # As a fraction of a column's variance, so that the other columns never determine it.
_MIN_COLUMN_NORM = 1e-9  # Avoids dividing a constant column by zero.
_SUBSPACE_ITERATION_COUNT = 4


@dataclass(frozen=True)
class GaussianCopula:
    """The columns' marginal distributions, and the factor loadings of their normal scores."""

    quantiles: Floats  # (n_columns, n_quantiles)
    loadings: Floats  # (n_columns, n_factors)

    def __post_init__(self) -> None:
        if self.loadings.ndim != 2 or self.quantiles.shape != (len(self.loadings), _QUANTILE_COUNT):
            raise ValueError(f"the copula requires {_QUANTILE_COUNT} quantiles and one row of loadings for each column")

    @classmethod
    def fit(cls, features: Floats, rng: np.random.Generator) -> Self:
        """Fit the copula to a random subsample of `features` (n_rows, n_columns), in which NaN marks missing values."""
        subsample = features[rng.permutation(len(features))[:_MAX_FIT_ROWS]]
        quantiles = _compute_quantiles(subsample)
        normal_scores = _convert_to_normal_scores(subsample, quantiles)
        normal_scores -= normal_scores.mean(axis=0)
        normal_scores /= np.maximum(np.linalg.norm(normal_scores, axis=0), _MIN_COLUMN_NORM)
        return cls(quantiles, _fit_loadings(normal_scores, rng))

    def sample_imputations(self, features: Floats, imputation_mask: Bools) -> Floats:
        """Return imputed copies (n_rows, n_imputations, n_columns) of `features` (n_rows, n_columns).

        `features` holds the copula's first `n_columns` columns. The values where `imputation_mask` (n_rows, n_columns)
        is true are sampled conditional on the row's non-NaN values. All rows use the same random numbers, so a row's
        imputations do not depend on the other rows.
        """
        column_count = features.shape[1]
        factor_count = self.loadings.shape[1]
        loadings = self.loadings[:column_count]
        noise_variances = np.maximum(1 - np.square(loadings).sum(axis=1), _MIN_NOISE_VARIANCE)

        # The Gaussian posterior of each row's factors. A missing value has precision 0.
        precisions = ~np.isnan(features) / noise_variances
        factor_covariances = np.linalg.inv(np.eye(factor_count) + (loadings.T * precisions[:, None]) @ loadings)
        weighted_scores = precisions * _convert_to_normal_scores(features, self.quantiles)
        factor_means = factor_covariances @ (weighted_scores @ loadings)[:, :, None]
        cholesky_factors = np.linalg.cholesky(factor_covariances)

        normal_draws = np.random.default_rng(0).standard_normal((factor_count + column_count, _IMPUTATION_COUNT))
        factor_draws = normal_draws[:factor_count]
        noise_draws = normal_draws[factor_count:]
        quantile_boundaries = _compute_normal_quantiles(2 * _QUANTILE_COUNT)[2::2]
        imputations = features[:, None].repeat(_IMPUTATION_COUNT, axis=1)
        for column in np.flatnonzero(imputation_mask.any(axis=0)):
            row_indices = np.flatnonzero(imputation_mask[:, column])
            posterior_loadings = loadings[column] @ cholesky_factors[row_indices]
            deviations = posterior_loadings @ factor_draws + np.sqrt(noise_variances[column]) * noise_draws[column]
            # Latin hypercube sampling: keep only the ranks, and space the values evenly to reduce the variance.
            ranks = deviations.argsort(axis=1).argsort(axis=1)
            stratified_deviations = _compute_normal_quantiles(_IMPUTATION_COUNT)[ranks]
            score_means = loadings[column] @ factor_means[row_indices]
            score_variances = np.square(posterior_loadings).sum(axis=1, keepdims=True) + noise_variances[column]
            normal_scores = score_means + np.sqrt(score_variances) * stratified_deviations
            quantile_indices = quantile_boundaries.searchsorted(normal_scores)
            imputations[row_indices, :, column] = self.quantiles[column, quantile_indices]
        return imputations


def _compute_quantiles(features: Floats) -> Floats:
    """Return the quantiles (n_columns, n_quantiles) of the non-NaN values in `features` (n_rows, n_columns)."""
    levels = (np.arange(_QUANTILE_COUNT)[:, None] + 0.5) / _QUANTILE_COUNT
    observed_counts = (~np.isnan(features)).sum(axis=0)
    ranks = (levels * observed_counts).astype(np.intp)
    sorted_features = np.sort(features, axis=0)  # NaN sorts last.
    return np.ascontiguousarray(np.take_along_axis(sorted_features, ranks, axis=0).T)


def _fit_loadings(normal_scores: Floats, rng: np.random.Generator) -> Floats:
    """Return the probabilistic PCA loadings (n_columns, n_factors) of `normal_scores` (n_rows, n_columns).

    The columns must be centered and have unit norm.
    """
    row_count, column_count = normal_scores.shape
    factor_count = min(column_count - 1, _MAX_FACTORS, row_count // _MIN_ROWS_PER_FACTOR)
    # Randomized subspace iteration avoids forming the (n_columns, n_columns) correlation matrix.
    basis = rng.standard_normal((column_count, min(column_count, 2 * _MAX_FACTORS)))
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        basis = np.linalg.qr(normal_scores.T @ (normal_scores @ basis)).Q
    _, singular_values, right_vectors = np.linalg.svd(normal_scores @ basis, full_matrices=False)
    components = basis @ right_vectors[:factor_count].T
    explained_variances = np.square(singular_values[:factor_count])
    residual_variance = max(np.square(normal_scores).sum() - explained_variances.sum(), 0)
    noise_variance = residual_variance / (column_count - factor_count)
    return components * np.sqrt(np.maximum(explained_variances - noise_variance, 0))


@cache
def _compute_normal_quantiles(count: int) -> Floats:
    """Return the medians of `count` equiprobable intervals of the standard normal distribution."""
    return np.array([NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])


def _convert_to_normal_scores(features: Floats, quantiles: Floats) -> Floats:
    """Return the normal score of the midrank in `quantiles` of each value in `features` (n_rows, n_columns).

    A missing value has score 0.
    """
    score_by_doubled_rank = _compute_normal_quantiles(2 * _QUANTILE_COUNT + 1)
    normal_scores = np.zeros(features.shape)
    for column, (values, column_quantiles) in enumerate(zip(features.T, quantiles, strict=False)):
        doubled_ranks = column_quantiles.searchsorted(values, "left") + column_quantiles.searchsorted(values, "right")
        normal_scores[:, column] = score_by_doubled_rank[doubled_ranks]
    return np.where(np.isnan(features), 0, normal_scores)
