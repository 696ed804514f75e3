"""Mirrors results to MLflow, in the background. The results folder remains the truth."""
