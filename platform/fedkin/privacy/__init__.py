"""Differential privacy: the rules for methods, clipping, the account of ε, and secure noise."""
