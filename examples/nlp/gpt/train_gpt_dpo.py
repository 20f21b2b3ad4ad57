"""Train on chosen and rejected answers, by DPO, IPO or RPO. `--help` lists the keys."""

from nemo_like_aligner.cli import main

if __name__ == "__main__":
    main("train_gpt_dpo")
