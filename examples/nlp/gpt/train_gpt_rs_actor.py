"""Train a policy on its highest-reward samples (rejection sampling). `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_gpt_rs_actor")
