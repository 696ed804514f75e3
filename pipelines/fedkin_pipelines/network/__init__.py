"""Carries bytes to real sites over NVIDIA FLARE: its keys, its processes, and a job that relays."""
