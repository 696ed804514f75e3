"""Runs many clients' training and prediction at once: eagerly, one by one, or stacked into one computation."""
