"""Boosted decision stumps, the base learner of the multi-stage classifier paper's methods."""
