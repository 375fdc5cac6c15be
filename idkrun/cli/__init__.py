"""The command-line interface: each command parses its options, calls the library and prints the result.

Numerical libraries are imported lazily, so that `--help` and usage errors do not wait for them.
"""
