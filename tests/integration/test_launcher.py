"""The launcher, with functions instead of commands."""

import os
import time

import pytest

from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.launch.processes import launch_jobs
from nemo_like_aligner.launch.rank import Job


def gather_with_an_unresponsive_rank(_, distributed):
    time.sleep(99 * distributed.rank)
    distributed.all_gather_objects(None)


def test_an_unresponsive_rank_causes_a_timeout():
    job = Job("test", f"{__name__}:gather_with_an_unresponsive_rank", None, ["cpu"] * 2, collective_timeout_s=5)
    with pytest.raises(UserError, match="Timed out"):
        launch_jobs([job])


def assert_no_visible_gpu(_, distributed):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("visible_devices", [None, "0,1"])
def test_gpus_are_hidden_from_a_cpu_rank_but_not_from_the_launcher(visible_devices, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    launch_jobs([Job("test", f"{__name__}:assert_no_visible_gpu", None, ["cpu"])])
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible_devices
