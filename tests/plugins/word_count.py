"""A reward function outside the package."""

from nemo_like_aligner.rewards.functions import register_reward


@register_reward("word_count")
def count_words(prompt, response, scale=1.0):
    return scale * len(response.split())
