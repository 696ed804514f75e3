"""Starts the embedded Ray quickly, with only the parts that a run uses."""
