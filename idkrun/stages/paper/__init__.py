"""The methods that the paper "Multi-stage classifier design" compares, and its synthetic datasets.

- `surrogate.py`: `global`, the paper's multi-stage reject classifier (Algorithm 1).
- `myopic.py`, `utility.py`, `centralized.py`: its baselines.
- `boosted_stages.py`, `quantile_threshold.py`: the stage classifiers and the reject threshold that they share.
- `synthetic.py`: Gaussian mixtures, and their Bayes-optimal error curve (Theorem 1).

Equation and theorem numbers are the paper's. Stump boosting itself is in `idkrun.learners.stumps`.
"""
