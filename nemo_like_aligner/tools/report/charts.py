"""Renders SVG charts with matplotlib."""

import io
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from matplotlib import colormaps, colors, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nemo_like_aligner.common import UserError
from nemo_like_aligner.tools.report.metrics import LEARNING, Line, select_lines
from nemo_like_aligner.tools.report.runs import Curve, read_runs

MAX_POINTS, MAX_MARKERS = 300, 40  # per line
FIGURE_SIZE = (4.2, 2.5)  # inches
PALETTE = ["#2563eb", "#e8710a", "#15935a", "#d62f4b", "#8b4fd6", "#0e9fb5", "#8c5a2b", "#d9539f", "#5b6472", "#9a9a12"]
AXIS_COLOR, LABEL_COLOR = "#c5cad3", "#5b6472"
STYLE = {
    **dict.fromkeys(["axes.edgecolor", "xtick.color"], AXIS_COLOR),
    **dict.fromkeys(["axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], LABEL_COLOR),
    **dict.fromkeys(["axes.spines.left", "axes.spines.right", "axes.spines.top", "ytick.left"], False),
    "axes.formatter.limits": (-3, 5),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "font.size": 9,
    "grid.color": "#e8eaee",
    "legend.frameon": False,
    "text.parse_math": False,
}


def create_palette(count: int) -> list[str]:
    if count <= len(PALETTE):
        return PALETTE[:count]
    return [colors.to_hex(colormaps["turbo"](fraction)) for fraction in np.linspace(0.05, 0.95, count)]


def get_line_style(split: str) -> str:
    """Returns a name that is valid in both matplotlib and CSS."""
    return {"train": "solid", "val": "dashed"}.get(split, "dotted")


def render_line_chart(lines: Sequence[Line], color_by_run: Mapping[str, str], salt: str) -> str:
    """Returns an <svg> element. `salt` must be unique on the page, since it determines the element ids."""
    with _apply_style(salt):
        figure = Figure(FIGURE_SIZE)
        axes = figure.add_axes((0.145, 0.17, 0.825, 0.76))  # fixed, so that the charts of a page are aligned
        for line in lines:
            _draw_line(axes, line, color_by_run[line.run.label])
        return _render_svg_element(figure)


def render_phase_chart(seconds: Mapping[str, float], color: str, salt: str) -> str:
    with _apply_style(salt):
        figure = Figure(FIGURE_SIZE)
        axes = figure.add_axes((0.25, 0.17, 0.72, 0.8))
        total, middle = sum(seconds.values()) or 1, (len(seconds) - 1) / 2
        bars = axes.barh(list(seconds), list(seconds.values()), height=0.65, color=color)
        axes.bar_label(bars, [f"{value / total:.0%}" for value in seconds.values()], padding=3, color=LABEL_COLOR)
        half_height = max(middle, 2) + 0.6  # limits the bar thickness if there are few bars
        axes.set(xlabel="mean seconds per step", ylim=(middle + half_height, middle - half_height), xmargin=0.15)
        axes.locator_params("x", nbins=5)
        axes.grid(False)
        return _render_svg_element(figure)


def save_reward_and_kl(log_dir: Path, output_path: Path) -> None:
    """Writes two charts side by side, as an SVG file that needs no fonts. The output is deterministic."""
    runs = read_runs([log_dir])
    with _apply_style("reward and KL", "path"):
        figure = Figure((2 * FIGURE_SIZE[0], 1.1 * FIGURE_SIZE[1]), layout="constrained")
        for title, axes in zip(["Reward", "KL from the reference"], figure.subplots(1, 2), strict=True):
            if not (lines := select_lines(runs, LEARNING[title])):
                raise UserError(f"{log_dir} has no metric for the chart {title!r}")
            for line in lines:
                _draw_line(axes, line, PALETTE[line.split != "train"])
            axes.set_title(title, loc="left", fontweight="bold")
            if len(lines) > 1:
                axes.legend()
        output_path.write_text(_render_svg(figure), encoding="utf-8")


def downsample_curve(curve: Curve) -> tuple[np.ndarray, ...]:
    """Returns the step, mean, minimum and maximum of up to MAX_POINTS bins; NaN if a bin has no finite value."""
    values = np.where(np.isfinite(curve.values), curve.values, np.nan)
    starts = np.linspace(0, len(values), min(len(values), MAX_POINTS), endpoint=False).astype(int)
    steps = np.add.reduceat(curve.steps, starts) / np.diff(starts, append=len(values))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(np.isfinite(values), starts)
    return steps, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _draw_line(axes: Axes, line: Line, color: str) -> None:
    steps, means, minima, maxima = downsample_curve(line.curve)
    if len(steps) < len(line.curve.steps):
        axes.fill_between(steps, minima, maxima, color=color, alpha=0.15, linewidth=0)
    is_finite = np.pad(np.isfinite(means), 1)
    is_isolated = ~is_finite[:-2] & ~is_finite[2:]  # no segment ends at these points
    has_marker = is_isolated | (line.split != "train" and len(steps) <= MAX_MARKERS)
    options = {"color": color, "linestyle": get_line_style(line.split), "linewidth": 1.4, "markersize": 3.5}
    axes.plot(steps, means, marker="o", markevery=has_marker.tolist(), label=line.split, **options)  # type: ignore[arg-type]
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params("y", nbins=5)


def _apply_style(salt: str, font_type: str = "none") -> AbstractContextManager:
    """Overrides the user's matplotlibrc."""
    return style.context({**STYLE, "svg.hashsalt": salt, "svg.fonttype": font_type}, after_reset=True)


def _render_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()


def _render_svg_element(figure: Figure) -> str:
    svg = _render_svg(figure)
    return re.sub('<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # group ids are unsalted and unused
