"""Differential privacy: the account of ε, what a method may not look into, and the source of noise."""
