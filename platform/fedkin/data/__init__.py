"""Sources, users' files, preprocessing and partitions: everything between a config's `data` and a `Population`."""
