"""The checks of `nemo-like-aligner doctor`. They import lazily, so a broken library fails only those that use it."""
