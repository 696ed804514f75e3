"""Everything between a config's `data` section and the `Population` that a run trains on.

`loading.load` turns any source into a `Dataset`: labelled rows that are not yet dealt to clients.
It hands over to `sources/` for built-in names, and to `tables`, `arrays`, `images/` or `objects`
for a user's own data. `federating/` then deals the rows, splits them and fits the preprocessing.
"""
