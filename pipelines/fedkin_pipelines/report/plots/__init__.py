"""The report's plots, for the page and for a paper."""
