"""Loads users' code, keeps it to its own state, and finds what its results depend on."""
