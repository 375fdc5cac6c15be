"""Traces: tables of each model's prediction, confidence and cost on each input, and their recording and reading.

A trace's inputs belong to one or more sequences. A sequence is a run of inputs in time order, such as one session
of a sensor, and the column `stream` identifies it.
"""
