"""Evaluation of a policy on a trace: simulation, error statistics and risk constraints. Used by fit and check."""
