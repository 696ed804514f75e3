"""The results folder, and exports from it."""
