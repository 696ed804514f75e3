"""Serves many clients' requests as stacks, on paths that have matched the eager one.

A stack holds several clients' tensors side by side along a first axis. A client's position on that
axis is its slot, and the number of clients is the stack's width.
"""
