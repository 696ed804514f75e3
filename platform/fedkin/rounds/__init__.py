"""A run's rounds: the orders to hosts, the placement of clients, and the ledger of their costs."""
