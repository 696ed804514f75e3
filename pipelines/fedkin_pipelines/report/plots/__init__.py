"""The report's plots. A module's `pictures` go into the page, and its `figures` into a paper."""
