"""Group detection, cross-validation folds, confidence bounds, risk constraints and fixed-sequence testing."""
