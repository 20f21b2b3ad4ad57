"""One file for each algorithm, with its config; and the base classes and losses that they share."""
