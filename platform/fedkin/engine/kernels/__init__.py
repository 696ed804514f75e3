"""Hand-written operations for stacks.

Each C file lies beside its caller, which can compute the same in torch where no kernel serves.
`compile/rules.py` describes the two forms of a stacked value, ROWS and MAPS.
"""
