"""Environments, as a user would write them."""

import random

from tests.models import WORDS


class MixedActionEnvironment:
    """Each turn is a discrete action or free text, at random, and has a reward. `failure` makes `step` invalid."""

    def __init__(self, failure=None):
        self.failure = failure

    def reset(self, *, seed, options):
        self.rng = random.Random(seed)
        return options["prompt"] if options else "the cat", self._sample_info()

    def step(self, action):
        if self.failure == "raise":
            return 1 / 0
        if self.failure == "gym":  # Gym's API has four values, and Gymnasium's has five
            return "the", 0.0, False, {}
        observation = " ".join(["", *self.rng.choices(WORDS, k=self.rng.randint(0, 20))])
        terminated = self.rng.random() < 0.2
        return observation, len(action) / 10, terminated, False, self._sample_info() | {"is_success": "a" in action}

    def _sample_info(self):
        candidates = self.rng.sample([" cat", " dog ran", " dog ran over", " ok?"], self.rng.randint(1, 4))
        return {"candidates": candidates} if self.rng.random() < 0.6 else {}


class DelayedRewardEnvironment:
    """Two turns, in which the observation determines the correct action. Only the last turn has a reward."""

    def reset(self, *, seed, options):
        self.observations, self.is_correct = random.Random(seed).choices([" cat", " dog"], k=2), True
        return self.observations[-1], {"candidates": [" good", " bad"]}

    def step(self, action):
        self.is_correct &= (action == " good") == (self.observations.pop() == " cat")
        terminated, info = not self.observations, {"candidates": [" good", " bad"], "is_success": self.is_correct}
        return "".join(self.observations), self.is_correct and terminated, terminated, False, info
