"""The speed table. docs/performance.md describes the method."""
