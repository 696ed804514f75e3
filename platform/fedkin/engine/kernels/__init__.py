"""Hand-written operations. Each C file lies beside its caller, which has a twin of it in torch."""
