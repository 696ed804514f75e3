"""What `fedkin_pipelines` offers to Python."""
