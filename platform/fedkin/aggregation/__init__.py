"""What becomes of clients' uploads: compression, simulated faults, clipping and the rules that combine them."""
