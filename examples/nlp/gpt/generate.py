"""Sample from a checkpoint. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("generate")
