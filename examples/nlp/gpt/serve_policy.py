"""Serve a policy that scores, generates and trains. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("serve_policy")
