"""Label chat records with a regression reward server. `--help` lists the flags."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("attribute_annotate")
