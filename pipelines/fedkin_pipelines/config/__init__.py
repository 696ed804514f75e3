"""Reads a config from YAML and the command line, and checks it against its declared sections."""
