"""The progress bar on a terminal, and the log lines elsewhere."""

import fcntl
import logging
import os
import pty
import re
import struct
import sys
import termios

import pytest

from nemo_like_aligner.training.loop import track_progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_or_log_lines(is_terminal, monkeypatch):
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with open(writer, "w", closefd=False) as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        logger = logging.getLogger("nemo_like_aligner")
        monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
        logger.setLevel(logging.INFO)
        with track_progress(1, 12, {"reward": "r", "KL": "k", "val": "v"}, visible=True) as report_step:
            report_step(2, {"r": 0.5, "k": 0.25, "timers/step_time": 30, "timers/tokens_per_second": 1234.2})
        stream.write("\0")
    output = b""
    while not output.endswith(b"\0"):  # a terminal delivers writes asynchronously
        output += os.read(reader, 9999)
    os.close(reader)
    os.close(writer)
    text, summary = output[:-1].decode(), "reward 0.500, KL 0.250, 1,234 tokens/s"
    if is_terminal:
        assert re.search(rf"\r2/12 \|.*\| \d\d:\d\d left, {summary}", text)
    else:
        assert text == f"step 2/12: {summary}, 30.0 s, 05:00 left\n"
