"""Renders the HTML page. All text from a log directory, including its name, goes through `escape`.

config.yaml is omitted: reports are shared, and a reward function's options may contain secrets.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from html import escape
from itertools import zip_longest
from pathlib import Path

import numpy as np

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_read_errors, write_atomically
from nemo_like_aligner.tools.report import charts, metrics
from nemo_like_aligner.tools.report.metrics import Line
from nemo_like_aligner.tools.report.runs import Run, Sample, read_runs, read_samples

SIGNATURE = "<!DOCTYPE html>\n<!-- nemo-like-aligner report -->\n"
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
CSS = Path(__file__).with_name("style.css").read_text()
MAX_PAIRS = 4  # per run and split
MAX_CHARACTERS = 8000  # per prompt or response
SUMMARY_METRICS = {"reward": "train_rollouts/rewards", "val reward": "val_rollouts/rewards"}
SUMMARY_METRICS |= {"KL": "train_rollouts/init_policy_kl"}
SUMMARY_METRICS |= {"loss": "train/loss", "val loss": "val/loss", "val accuracy": "val/acc"}
Colors = Mapping[str, str]  # run label -> color


def write_report(directories: Sequence[Path], output_path: Path, *, force: bool = False) -> None:
    if os.path.exists(output_path):
        if not output_path.is_file():
            raise UserError(f"{output_path} is not a file: pass -o a file name such as report.html")
        with translate_read_errors(output_path, "a report"), output_path.open("rb") as file:
            if not force and file.read(len(SIGNATURE)) not in (b"", SIGNATURE.encode()):
                raise UserError(f"{output_path} exists and is not a report: choose another with -o, or add --force")
    page = render_page(read_runs(directories))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")  # JSON can hold an unpaired surrogate


def render_page(runs: Sequence[Run]) -> str:
    colors = dict(zip([run.label for run in runs], charts.create_palette(len(runs)), strict=True))
    figures = {
        "Learning": [*_render_curves(runs, metrics.LEARNING | metrics.get_reward_source_patterns(runs), colors)],
        "Lengths": [*_render_curves(runs, metrics.LENGTHS, colors)],
        "Optimizer": [*_render_curves(runs, metrics.OPTIMIZER, colors)],
        "Time": [*_render_curves(runs, metrics.SPEED, colors), *_render_phases(runs, colors)],
    }
    sections = {title: f'<div class="grid">{"".join(cards)}</div>' for title, cards in figures.items() if cards}
    sections["Samples, first and last step"] = "".join(html for run in runs for html in _render_samples(run, colors))
    body = "\n".join(f"<h2>{title}</h2>\n{content}" for title, content in sections.items() if content)
    return f"""{SIGNATURE}<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(", ".join(colors))}: training report</title>
<style>{CSS}</style>
</head>
<body>
<h1>Training report</h1>
<div class="grid runs">{"".join(_render_summary(run, colors) for run in runs)}</div>
<p class="note">The latest values, as of {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}.
A curve of more than {charts.MAX_POINTS} points shows bin means, with a band from minimum to maximum.</p>
{body}
</body>
</html>
"""


def _render_legend_entry(run: Run, colors: Colors, split: str = "train") -> str:
    key = f'<i class="key" style="--run: {colors[run.label]}; border-top-style: {charts.get_line_style(split)}"></i>'
    return f"<span>{key}{escape(run.label if split == 'train' else f'{run.label} ({split})')}</span>"


def _render_summary(run: Run, colors: Colors) -> str:
    curves = {title: run.curves[name] for title, name in SUMMARY_METRICS.items() if name in run.curves}
    last_step = int(max((curve.steps[-1] for curve in run.curves.values()), default=0))
    values = {"step": f"{last_step:,}"} | {title: f"{curve.values[-1]:.3g}" for title, curve in curves.items()}
    entries = "".join(f"<div><dt>{title}</dt><dd>{value}</dd></div>" for title, value in values.items())
    return f'<div class="card" style="--run: {colors[run.label]}"><b>{escape(run.label)}</b><dl>{entries}</dl></div>'


def _render_figure(title: str, svg: str, legend: str, footer: str = "") -> str:
    caption = f"<figcaption>{escape(title)}</figcaption>"
    return f'<figure class="card">{caption}{svg}<div class="legend">{legend}</div>{footer}</figure>'


def _render_curves(runs: Sequence[Run], patterns: Mapping[str, str], colors: Colors) -> Iterator[str]:
    for title, pattern in patterns.items():
        if lines := metrics.select_lines(runs, pattern):
            legend = "".join(_render_legend_entry(line.run, colors, line.split) for line in lines)
            svg = charts.render_line_chart(lines, colors, salt=ascii(title))
            yield _render_figure(title, svg, legend, "".join(map(_render_nonfinite_warning, lines)))


def _render_nonfinite_warning(line: Line) -> str:
    """Non-finite values appear only as gaps in the chart, which are easy to miss."""
    steps = line.curve.steps[~np.isfinite(line.curve.values)]
    if not len(steps):
        return ""
    location = f"step {steps[0]:,.0f}" + (f" and {len(steps) - 1:,} more" if len(steps) > 1 else "")
    return f'<p class="warning">{escape(f"{line.run.label} ({line.split})")}: not finite at {location}</p>'


def _render_phases(runs: Sequence[Run], colors: Colors) -> Iterator[str]:
    for index, run in enumerate(runs):
        if len(seconds := metrics.compute_phase_seconds(run)) > 1:
            svg = charts.render_phase_chart(seconds, colors[run.label], salt=f"phases {index}")
            yield _render_figure("Time per phase", svg, _render_legend_entry(run, colors))


def _render_samples(run: Run, colors: Colors) -> Iterator[str]:
    for split, (first, last) in sorted(read_samples(run.directory).items(), reverse=True):  # val first
        yield f"<h3>{_render_legend_entry(run, colors, split)}</h3>"
        for pair in _pair_samples(first, last)[:MAX_PAIRS]:
            is_shared = len({sample.prompt for sample in pair}) == 1
            prompt = f'<div class="shared"><small>prompt</small>{_render_text(pair[0].prompt, "prompt")}</div>'
            columns = "".join(_render_sample(sample, with_prompt=not is_shared) for sample in pair)
            yield f'<div class="card pair">{prompt if is_shared else ""}{columns}</div>\n'


def _pair_samples(first: Sequence[Sample], last: Sequence[Sample]) -> list[list[Sample]]:
    """Takes one sample per prompt from each step. Prompts that occur in both steps come first."""
    before, after = ({sample.prompt: sample for sample in samples} for samples in (first, last))
    matched = [[before.pop(prompt), after.pop(prompt)] for prompt in list(before) if prompt in after]
    return matched + [list(filter(None, pair)) for pair in zip_longest(before.values(), after.values())]


def _render_sample(sample: Sample, *, with_prompt: bool) -> str:
    heading = f"<small>step {sample.step:,} · reward <b>{sample.reward:.3g}</b></small>"
    prompt = _render_text(sample.prompt, "prompt") if with_prompt else ""
    return f"<div>{heading}{prompt}{_render_text(sample.response, 'response')}</div>"


def _render_text(text: str, css_class: str) -> str:
    html, half = escape(text), MAX_CHARACTERS // 2
    if len(text) > MAX_CHARACTERS:  # the end is retained, since it often has the answer
        notice = f"\n<mark>{len(text) - MAX_CHARACTERS:,} characters omitted</mark>\n"
        html = escape(text[:half]) + notice + escape(text[-half:])
    return f'<div class="text {css_class}">{html}</div>'
