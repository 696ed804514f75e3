"""The version of fedkin's numbers, which is part of every run's id."""

NUMERICS = 3
"""Raise it with any change that moves a default, or a figure beyond rounding.

test_numerics.py fails when that is due.
"""
