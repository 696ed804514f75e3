"""Loads users' code, keeps it from touching what is not its own, and finds what its results depend on."""
