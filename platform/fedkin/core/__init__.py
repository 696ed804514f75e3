"""What everything else is made of: weights, rows, settings, errors and random streams."""

import time

IMPORTED_AT = time.time()
"""A file of fedkin's that has changed since then may differ from the code that is running."""
