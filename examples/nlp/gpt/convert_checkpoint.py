"""Write a checkpoint in another format, or merge an adapter. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("convert_checkpoint")
