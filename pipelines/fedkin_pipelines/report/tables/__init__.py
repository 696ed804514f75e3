"""The report's tables, for the terminal, the page and a paper."""
