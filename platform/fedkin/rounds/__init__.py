"""A run's rounds: the messages to hosts, where each client is placed, and the ledger of bytes and steps."""
