"""Train by self-play. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_gpt_spin")
