"""DP-SGD for a stack of clients."""
