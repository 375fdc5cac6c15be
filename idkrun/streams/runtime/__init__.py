"""The serving runtime: `StreamCascade` runs a saved policy on the user's models."""
