"""Starts the embedded Ray quickly, with only the parts that a run uses.

The fast start serves on Linux, with the release of Ray that fedkin is tested on. Everywhere else
`fedkin_actors.startup` calls a plain `ray.init`, which gives the same results some seconds later.
"""
