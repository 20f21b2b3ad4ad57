"""Serve a reward model over HTTP. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("serve_reward_model")
