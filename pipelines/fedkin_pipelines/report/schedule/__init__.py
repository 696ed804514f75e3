"""The report over the firings of a schedule."""
