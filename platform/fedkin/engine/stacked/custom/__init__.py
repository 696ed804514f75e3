"""Runs a method's own loss or step on a stack of clients."""
