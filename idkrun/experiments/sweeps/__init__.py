"""The parameter sweeps of the streams paper, which compare cascade policies on randomly generated classifiers.

A scenario is one random collection of classifiers with its input stream. Response time is the time until a classifier
returns a class. Total execution time also includes the exploration that follows.
"""
