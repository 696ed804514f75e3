"""A command's flow: its stages, and the driver of each run."""
