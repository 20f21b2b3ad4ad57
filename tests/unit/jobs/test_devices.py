"""The division of GPUs between the actor and the critic."""

import pytest

from nemo_like_aligner import UserError
from nemo_like_aligner.jobs.devices import divide_gpus


@pytest.mark.parametrize(
    ("total", "actor", "critic", "expected"),
    [
        (1, (None, 1), (None, 1), ([0], [0])),
        (3, (None, 1), (None, 1), ([0, 1], [2])),
        (8, (None, 4), (None, 2), ([0, 1, 2, 3], [4, 5, 6, 7])),
        (8, (None, 6), (None, 1), ([0, 1, 2, 3, 4, 5], [6, 7])),
        (4, (1, 1), (None, 1), ([0], [1, 2, 3])),
        (4, (None, 1), (1, 1), ([0, 1, 2], [3])),
    ],
)
def test_gpus_are_divided(total, actor, critic, expected):
    assert tuple(map(list, divide_gpus(total, actor, critic))) == expected


def test_too_few_gpus_suggest_an_in_process_critic():
    with pytest.raises(UserError, match="in_process"):
        divide_gpus(4, (None, 4), (None, 1))
