"""Serves requests as stacks, on paths that have matched the eager one."""
