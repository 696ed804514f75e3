"""A federation whose clients are real sites: what crosses to them, and what never leaves them."""
