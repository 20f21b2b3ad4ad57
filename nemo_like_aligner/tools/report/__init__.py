"""Renders log directories as charts and one HTML page. It does not import torch."""
