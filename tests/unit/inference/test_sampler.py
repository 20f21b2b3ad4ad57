import pytest
import torch
from torch.testing import assert_close
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.inference import GenerateRequest, SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.inference import sampler
from nemo_like_aligner.inference.scheduler import SequenceState
from tests.models import EOS, VOCAB


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 20},
        {"top_p": 0.6},
        {"top_p": 0.95, "temperature": 3.0},
        {"top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5},
    ],
)
def test_samples_follow_the_distribution_that_transformers_would_sample(settings, policy):
    torch.manual_seed(0)
    logits, sample_count = 2 * torch.randn(1, VOCAB), 20_000
    logits[0, EOS] = 9  # likely, but masked by min_new_tokens
    history = logits.topk(4).indices[:, 1:]
    sampling = SamplingParams(
        StopCriteria(Tokenizer(open_checkpoint(str(policy)))), 9, 99, min_new_tokens=2, **settings
    )
    prompt = history[0].tolist()
    sequences = [SequenceState(GenerateRequest(row, prompt, sampling, (0, row))) for row in range(sample_count)]
    tokens, logprobs = sampler.Sampler(sequences, logits.device)(logits.repeat(sample_count, 1))

    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, logits) / sampling.temperature
    scores[0, EOS] = -torch.inf
    expected = TopPLogitsWarper(sampling.top_p)(history, TopKLogitsWarper(sampling.top_k or VOCAB)(history, scores))
    expected, counts = expected.softmax(1)[0], torch.bincount(tokens, minlength=VOCAB)
    assert counts[expected == 0].sum() == 0
    assert ((counts - sample_count * expected).abs() <= 4.5 * (sample_count * expected).sqrt() + 2).all()
    assert_close(logprobs, (logits[0] / sampling.temperature).log_softmax(0)[tokens])


def test_the_noise_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    actual = sampler.generate_uniform(torch.tensor(1234567), torch.arange(1, 4))
    assert actual.tolist() == [((x >> 12) + 0.5) / 2**52 for x in published]
