"""The tokens that a reward model receives, and the position at which its head is evaluated."""

from dataclasses import replace

import torch

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.protocols import Deferred
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.rewards.scorer import create_reward_head
from nemo_like_aligner.rewards.sources import TokenRewards
from tests.models import BOS, EOS


class RecordingScorer:
    def compute_rewards(self, batch):
        self.rows = [row.tolist() for row in batch.get_rows()]
        return Deferred.from_value(torch.zeros(len(batch), 1))


def test_the_reward_is_read_at_the_last_token_that_is_not_the_pad_id():
    batch = Batch.from_rows([[5, 9, 6, 9, 9], [9, 9], [7]])
    assert batch.positions[create_reward_head(pad_id=9).get_positions(batch)].tolist() == [2, 0, 0]
    assert batch.positions[create_reward_head(pad_id=None).get_positions(batch)].tolist() == [4, 1, 0]


def test_a_sample_gets_the_special_tokens_that_the_reward_model_was_trained_with(policy):
    text_record, create_chat_record, scorer = {"messages": None}, {"messages": [{}]}, RecordingScorer()
    batch = Batch.from_rows([[BOS, 5], [BOS, 5], [BOS, 5, EOS], [BOS, 5, 6, 7]])
    source = TokenRewards(scorer, Tokenizer(open_checkpoint(str(policy))), special_tokens=[[], []], context_length=4)
    source(replace(batch, records=[text_record, create_chat_record, create_chat_record, create_chat_record]))
    assert scorer.rows == [[5], [BOS, 5, EOS], [BOS, 5, EOS], [BOS, 5, 6, 7]]
