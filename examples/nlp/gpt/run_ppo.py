"""Start the critic server and the actor, and stop both. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("run_ppo")
