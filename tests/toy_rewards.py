"""Reward functions, as a user would write them."""

import os
import signal
import sys
import time

import numpy as np

from nemo_like_aligner.serving.http import HttpClient


def score_letter_fraction(prompt, response, power=1):
    return (sum(character.isalpha() and character.isascii() for character in response) / max(len(response), 1)) ** power


def score_with_secret(prompt, response, key):
    """Takes a secret option, which the logs must redact."""
    return score_letter_fraction(prompt, response)


def score_length(prompt, response, **fields):
    return fields["scale"] * len(response)


def score_or_fail(prompt, response, failure=None):
    return {
        None: lambda: 0.0,
        "nan": lambda: float("nan"),
        "none": lambda: None,
        "raise": lambda: 1 / 0,
        "exit": sys.exit,
    }[failure]()


def score_after_delay(prompt, response, seconds=600):
    print("thinking", flush=True)
    time.sleep(seconds)
    return 0


def send_critic_update(prompt, response, port):
    """Sends the critic an update that the actor did not request."""
    ones = np.ones((1, 1), np.float32)
    update = {"tokens": np.array([[5, 6]]), "returns": ones, "prev_values": ones, "mask": ones}
    HttpClient("127.0.0.1", port, 60).infer("critic_train", update, "loss_mean")
    return 0


def signal_launcher(prompt, response, launcher):
    """Sends SIGUSR1 to the process id `launcher`."""
    os.kill(launcher, signal.SIGUSR1)
    time.sleep(0.05)
    return 0
