"""Train a reward model on ranked pairs or rated attributes. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_reward_model")
