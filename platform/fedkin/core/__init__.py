"""What everything else is made of: weights, rows, settings, errors, random streams and users' code."""
