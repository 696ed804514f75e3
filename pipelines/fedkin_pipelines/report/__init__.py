"""The comparison of a results folder: as tables, and as one offline page."""
