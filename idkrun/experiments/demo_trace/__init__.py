"""`idkrun trace`: fit a suite of tree models on a table, and record their outputs as a trace."""
