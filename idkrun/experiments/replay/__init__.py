"""`idkrun replay`: fits a policy to a trace, and compares it with baselines."""
