"""Reward sources, and the built-in reward functions, one file each."""
