"""Supervised learners on NumPy arrays: boosting, kernel ridge regression, logistic regression, an MLP and stacking."""
