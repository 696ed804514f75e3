"""A config: its sections, its YAML and its checks."""
