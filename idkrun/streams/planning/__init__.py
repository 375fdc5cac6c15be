"""The back end of `idkrun plan`: builds a policy from a file that describes IDK classifiers."""
