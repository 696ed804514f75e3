"""What `fedkin_pipelines` offers to Python: `run`, `Results` and `check_method`."""
