"""The HTML report, checked with an HTML parser."""

import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.tools.report import charts
from nemo_like_aligner.tools.report.runs import Curve

MARKUP = '\n  </div><script>alert("x")</script>\t<img src=x> &amp; $a_{$'


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and data != "\n":
            tag, attributes = self.tags[-1]
            self._texts.append(([tag, *attributes.get("class", "").split()], data))

    def get_texts(self, tag_or_class):
        return [text for names, text in self._texts if tag_or_class in names]


def write_log_directory(directory, metrics, samples=(), partial_line=""):
    directory.mkdir(parents=True)
    rows = [{"step": step, **row} for step, row in enumerate(metrics, 1)]
    samples = [dict(zip(["step", "split", "prompt", "response", "reward"], row, strict=True)) for row in samples]
    for name, records in {"metrics": rows, "samples": samples}.items():
        (directory / f"{name}.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records) + partial_line
        )
    return directory


def run_report(output_path, *arguments):
    cli.run("report", [*map(str, arguments), "-o", str(output_path)])
    return ReportPage(output_path)


def test_running_jobs_of_different_kinds_are_overlaid(tmp_path):
    rewards = [{"train_rollouts/rewards": x} for x in (0.1, math.nan, math.inf, 0.25)]
    losses = [{"train/loss": 2.0}, {"train/loss": 1.0, "val/loss": 1.5, "val_x/loss": 1.7}]
    directories = [
        write_log_directory(tmp_path / "a/run", rewards, partial_line='{"step": 5, "trai'),
        write_log_directory(tmp_path / "b/run", losses),
        write_log_directory(tmp_path / "just started", []),
    ]
    page = run_report(tmp_path / "report.html", *directories, directories[0])
    assert page.get_texts("b") == ["a/run", "b/run", "just started"]
    assert page.get_texts("dd") == ["4", "0.25", "2", "1", "1.5", "0"]
    assert page.get_texts("figcaption") == ["Reward", "Loss"]
    assert page.get_texts("key") == ["a/run", "b/run", "b/run (val)", "b/run (val_x)"]
    assert page.get_texts("warning") == ["a/run (train): not finite at step 2 and 1 more"]


def test_samples_are_paired_by_prompt_and_escaped(tmp_path):
    samples = [(1, "train", "p", "train 1", 0), (2, "val", "q", "q 2", 0), (2, "val", MARKUP, MARKUP, 0)]
    samples += [(3, "val", "q", "q 3", 0), (3, "train", "r", "train 3", 0), (4, "val", MARKUP, "\ud83d", math.nan)]
    samples += [(4, "val", "q", "q 4", 1), (4, "train", "s", "start" + "x" * 10**6 + "end", 1)]
    name, source = "_<img src=x>$a_{$", "train_rollouts/rewards/"
    directory = write_log_directory(tmp_path / name, [{source + MARKUP: math.nan, source + "b": 1}], samples)

    page = run_report(tmp_path / "report.html", directory)
    *short_responses, long_response = page.get_texts("response")
    assert short_responses == ["q 2", "q 4", MARKUP, "?", "train 1"] and page.get_texts("prompt") == [
        "q",
        MARKUP,
        "p",
        "s",
    ]
    assert (
        long_response.startswith("start") and page.get_texts("mark")[1].endswith("end") and len(long_response) < 10**4
    )
    assert name in page.get_texts("key")
    assert f"Reward: {MARKUP}" in page.get_texts("figcaption")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert any(attributes.get("content", "").startswith("default-src 'none'") for _, attributes in page.tags)


def test_downsampling_preserves_the_mean_spikes_and_gaps():
    values = np.ones(100_000)
    values[12_345], values[50_000:51_000], values[70_000] = 9, np.nan, np.inf
    steps, means, minima, maxima = charts.downsample_curve(Curve(np.arange(1.0, 100_001), values))
    assert len(steps) == charts.MAX_POINTS and np.isnan(means).sum() == 3
    assert np.nanmedian(means) == np.nanmax(minima) == 1 and np.nanmax(means) < 1.1
    assert np.nanmax(maxima) == 9 and steps[np.nanargmax(maxima)] == pytest.approx(12_345, abs=200)


def test_invalid_input_is_reported_and_overwrites_nothing(tmp_path):
    directory, output_path = write_log_directory(tmp_path / "run", []), tmp_path / "notes.html"
    output_path.write_text("user notes")
    with pytest.raises(UserError, match="is not a report"):
        run_report(output_path, directory)
    with pytest.raises(UserError, match="is not a file"):
        run_report(directory, directory, "--force")
    assert output_path.read_text() == "user notes" and (directory / "metrics.jsonl").exists()
    run_report(output_path, directory, "--force")
    assert run_report(output_path, directory).get_texts("b") == ["run"]

    with pytest.raises(UserError, match=f"{tmp_path}/metrics.jsonl does not exist: try {directory}"):
        run_report(output_path, tmp_path)
    for line in ['{"step": 2, "trai', "[2]", '{"train/loss": 1}', '{"step": 2, "train/loss": "low"}']:
        (directory / "metrics.jsonl").write_text(f'{{"step": 1}}\n{line}\n')
        with pytest.raises(UserError, match=r"metrics\.jsonl, line 2"):
            run_report(output_path, directory)
    assert ReportPage(output_path).get_texts("b") == ["run"]


def test_the_command_does_not_import_torch(tmp_path):
    code = "import sys; from nemo_like_aligner import cli; assert 'matplotlib' not in sys.modules; "
    code += "cli.main('report'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_log_directory(tmp_path / "run", [])], cwd=tmp_path, check=True)
    assert ReportPage(tmp_path / "report.html").get_texts("b") == ["run"]
