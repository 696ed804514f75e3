"""Presents the comparison of a results folder as tables, as figures, and as one offline page."""
