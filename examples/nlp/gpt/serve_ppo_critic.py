"""Serve a critic, with or without the reward model. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("serve_ppo_critic")
