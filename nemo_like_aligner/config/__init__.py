"""Composition of Hydra overrides into typed configs."""
