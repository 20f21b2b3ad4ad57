"""The version check and the error format of `doctor`."""

from importlib import metadata

from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.tools.doctor import node
from nemo_like_aligner.tools.doctor.results import format_failure


def test_a_version_outside_the_requirements_is_named(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.16.1" if name == "megatron-core" else version(name))
    status, text = node.check_versions()
    assert status == "FAILED" and text.startswith("megatron-core is 0.16.1, not ==0.21.*")


def test_a_rank_traceback_becomes_one_line():
    report = (
        'rank 1 failed:\nTraceback (most recent call last):\n  File "x.py", line 1\n    f()\nOSError: no\nlibcuda\n'
    )
    assert format_failure(UserError(report), "Reinstall.") == "rank 1 failed: OSError: no libcuda. Reinstall."
