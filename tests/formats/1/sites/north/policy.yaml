# This site's rules. They are read anew for every order.

# The version of this file's format.
format: 1

# The methods that may run here, or `all` that are installed.
methods: [local, fedavg, fedprox, fedavg-ft, fedper, fedrep, ditto, playerfl, fedref, fedprism, cosmos]

# The fewest training rows; with split.by, the fewest people.
min_rows: 20

# ε for one row over all studies. With a number, only runs with privacy.unit=row are served.
epsilon: null

# δ for that budget.
delta: 1e-05

# For how long a run that has stopped can still be continued.
keep_days: 30
