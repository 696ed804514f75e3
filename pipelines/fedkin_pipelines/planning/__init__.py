"""From a config to its runs: sweeps, tuning, checks and ids."""
