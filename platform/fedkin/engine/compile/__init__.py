"""Turns a module into a plan that runs a stack of clients: it is screened, traced and rewritten."""
