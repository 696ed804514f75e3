"""The version of fedkin's numbers, which is part of every run's id."""

NUMERICS = 3
"""Raise it with any change that moves a figure beyond rounding, or a default. test_numerics.py says when."""
