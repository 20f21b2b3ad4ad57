"""Convert OpenAssistant to SteerLM's chat records. `--help` lists the flags."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("preprocess_openassistant_data")
