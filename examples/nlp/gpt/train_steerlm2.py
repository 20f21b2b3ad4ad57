"""Train by SteerLM 2.0. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_steerlm2")
