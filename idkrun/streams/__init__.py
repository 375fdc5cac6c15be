"""Model cascades for input streams: traces, policy fitting under a risk constraint, and the serving runtime."""
