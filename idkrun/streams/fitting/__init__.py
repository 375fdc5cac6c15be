"""Fitting a policy to a trace under a risk constraint. `fit.py` is the entry point, and `search.py` the main loop."""
