"""Deals a data set to clients: the public pool, the partition, and each client's split."""
