"""From a typed config to running objects: one module for each kind of command."""
