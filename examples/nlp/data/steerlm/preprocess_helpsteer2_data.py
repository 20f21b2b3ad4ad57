"""Make SteerLM's chat records of HelpSteer2. `--help` lists the flags."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("preprocess_helpsteer2_data")
