"""Train a policy by PPO against a critic server. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_gpt_ppo_actor")
