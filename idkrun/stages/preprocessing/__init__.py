"""Conversion of a user table, with its stages and feature costs, into validated arrays."""
