"""Train on desirable and undesirable answers, by KTO. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_gpt_kto")
