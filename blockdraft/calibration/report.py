"""Findings as one self-contained HTML page."""

import io
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from blockdraft.calibration import tables
from blockdraft.calibration.findings import Drafting, Findings, Search

_DRAFTED, _CORRECTED = "#1565c0", "#b45309"


def render_report(findings: Findings) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    plots = (_speed_by_block, _accepted_lengths, _quality_by_precision, _quality_by_relaxation)
    charts = {plot.__name__.strip("_"): partial(_chart, plot) for plot in plots}
    return template.render(findings=findings, tables=tables, **charts)


def _chart(plot: Callable[..., None], subject: object) -> Markup:
    """Charts hold none of the user's text, so their SVG can stand unescaped."""
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(4.8, 3.2), layout="constrained")
        plot(figure.subplots(), subject)
        figure.savefig(
            stream := io.StringIO(),
            format="svg",
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    return Markup("<svg" + stream.getvalue().partition("<svg")[2])


def _speed_by_block(axes: Axes, drafting: Drafting) -> None:
    fixed = [(trial.block_size, trial.speed_up) for trial in drafting.trials if trial.block_size]
    axes.plot(*zip((0, 1.0), *fixed, strict=True), marker="o", color=_CORRECTED, label="fixed block")
    axes.axhline(drafting.trials[1].speed_up, color=_DRAFTED, label="adaptive")
    axes.set(
        title="Speed against block size", xlabel="Drafted tokens a pass", ylabel="Speed over plain decoding"
    )
    axes.set_ylim(0, 1.15 * max(trial.speed_up for trial in drafting.trials))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, loc="lower right")


def _accepted_lengths(axes: Axes, drafting: Drafting) -> None:
    axes.bar(range(len(drafting.accepted_lengths)), drafting.accepted_lengths, color=_DRAFTED)
    axes.set(title="Accepted lengths", xlabel="Drafted tokens accepted", ylabel="Passes")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _quality_by_precision(axes: Axes, findings: Findings) -> None:
    metric = next(iter(findings.precisions[0].scores))
    scores = {fidelity.precision: fidelity.scores[metric] for fidelity in findings.precisions}
    points = {
        drafting.setup.precision: (drafting.trials[1].tokens_per_second, scores[drafting.setup.precision])
        for drafting in findings.drafting
        if drafting.setup.precision in scores
    }
    _scatter(axes, points)
    axes.set(title="Quality against speed", xlabel="Tokens a second", ylabel=tables.METRIC_NAMES[metric])
    axes.set(xlim=(0, None), ylim=(min(scores.values()) - 3, max(scores.values()) + 3))


def _quality_by_relaxation(axes: Axes, search: Search) -> None:
    _scatter(
        axes,
        {"exact": (1, 0)}
        | {f"{trial.beta}, {trial.tau:g}": (trial.speed_up, trial.loss) for trial in search.searched},
    )
    axes.axhline(search.budget, color=_CORRECTED, linestyle="--", label="budget")
    loss = f"{tables.METRIC_NAMES[search.metric]} loss"
    axes.set(title="Quality against speed, by beta and tau", xlabel="Speed over exact", ylabel=loss)
    axes.legend(frameon=False)


def _scatter(axes: Axes, points: dict[str, tuple[float, float]]) -> None:
    for label, point in points.items():
        axes.plot(*point, "o", color=_DRAFTED)
        axes.annotate(label, point, xytext=(5, 5), textcoords="offset points")
    axes.margins(0.2)
