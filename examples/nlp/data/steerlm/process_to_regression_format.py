"""Convert labelled chat records to a regression model's records. `--help` lists the flags."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("process_to_regression_format")
