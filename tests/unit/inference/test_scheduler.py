import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.core.inference import GenerateRequest, SamplingParams
from nemo_like_aligner.inference.scheduler import Scheduler, SequenceState
from nemo_like_aligner.kernels.kv_cache import count_pages

# The lengths of the common prefix, the rest of the prompt, and the response.
LENGTHS = st.tuples(st.integers(0, 80), st.integers(1, 20), st.integers(1, 60))


def create_sequence(request_id, prompt, max_new_tokens):
    return SequenceState(GenerateRequest(request_id, prompt, SamplingParams(None, max_new_tokens, 999), ()))


@given(st.lists(LENGTHS, max_size=9), st.integers(5, 20), st.integers(1, 5))
def test_the_scheduler_finishes_every_sequence_and_a_slot_holds_one_prefix(lengths, page_count, max_running):
    sequences = [
        create_sequence(row, [-1] * prefix_length + [row % 2] * suffix_length, response_length)
        for row, (prefix_length, suffix_length, response_length) in enumerate(lengths)
    ]
    scheduler, cache = Scheduler(page_count, max_running), {}
    scheduler.waiting.extend(sequences)
    while running := [sequence for scheduled in scheduler.schedule_step() for sequence in scheduled]:
        assert len(running) <= max_running and scheduler.touched_page_count <= page_count
        for sequence in running:
            assert len(sequence.pages) == count_pages(len(sequence.tokens))
            for position in range(max(sequence.cached_length, sequence.shared_prefix_length), len(sequence.tokens)):
                cache[sequence.get_slot(position)] = sequence.tokens[: position + 1]
            sequence.cached_length = len(sequence.tokens)
        for sequence in running:
            positions = range(0, sequence.cached_length, 8)
            assert all(cache[sequence.get_slot(x)] == sequence.tokens[: x + 1] for x in positions)
            sequence.tokens.append(2 + sequence.id)
    assert all(sequence.is_finished for sequence in sequences)
    assert sorted(scheduler._free_pages) == list(range(page_count))


def test_samples_of_one_prompt_hold_its_pages_once():
    scheduler = Scheduler(page_count=3 + 8, max_running=8)
    scheduler.waiting.extend(create_sequence(row, [0] * 100, 20) for row in range(8))
    assert [sequence.pages for sequence in scheduler.schedule_step()[1]] == [[0, 1, 2, 3 + row] for row in range(8)]


@pytest.mark.parametrize("prompt_length", [0, 999])
def test_a_request_needs_a_prompt_that_is_shorter_than_the_context(prompt_length):
    with pytest.raises(UserError, match=f"prompt_length={prompt_length} must be positive and below max_length"):
        create_sequence(0, [0] * prompt_length, 5)
