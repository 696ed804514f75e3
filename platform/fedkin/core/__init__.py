"""What everything else is made of: weights, rows, settings, errors, random streams and users' code."""

import time

IMPORTED_AT = time.time()
"""A file of fedkin's that has changed since then may differ from the code that this process runs."""
