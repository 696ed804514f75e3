delta: 1e-05
epsilon: null
format: 1
keep_days: 30
methods: all
min_rows: 10
