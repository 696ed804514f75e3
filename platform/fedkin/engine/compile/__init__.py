"""From a module to a plan that runs a stack of clients: screen, trace and rewrite."""
