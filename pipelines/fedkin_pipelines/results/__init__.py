"""Writes and reads the results folder, and exports predictors from it."""
