"""`lookahead`, the default method for a fixed stage order, and `threshold`, its baseline. Start with `method.py`."""
