"""Writes docs/results.md and its picture from finished runs."""

import platform
import statistics
from collections.abc import Mapping
from pathlib import Path

import jax
import matplotlib
from matplotlib.figure import Figure
from rows import Row

from acmekit.reports import Group, estimate, plots
from acmekit.reports.curves import EVALUATION, STEPS

EVALUATION_SEED = 1000
_PAGE = """# Results

`python benchmarks/learning` trains each preset on seeds 0 to 4 and writes this page; repeat it to resume. These runs
used the memory engine, Python {python} and JAX {jax}, several at a time on two cores, so the seconds are
rough. The presets were tuned on seeds from 10 up, except for the length of Pendulum's: 10,000 steps is too few for
seed 2.

![Evaluation return against environment steps, for each row of the table](results.png)

A line is the interquartile mean (IQM) of the periodic evaluations, its band is the 95% bootstrap interval, and a star
is the published score. In the table a score is the mean return of the final weights over fresh episodes
(`acmekit eval DIR --episodes N --seed {seed}`); with several agents, it is also their mean.

| Agent | Task | Steps | Seconds | N | Seeds from 0 | IQM (95% interval) | Published | Reached |
|---|---|---|---|---|---|---|---|---|
{rows}

Each RL Zoo score is one training run. RLlib's figures are the returns at which its examples stop and their step limits,
not measurements. Published MPE scores take millions of steps and differ in scale between versions, so those rows name
scripted policies on mpe2 1.2. The `ALE/*` presets follow their papers and are untested: no Atari score is claimed.
"""


def _shown(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 2 else 1}f}".removesuffix(".0").replace("-", "−")


def _line(row: Row, group: Group, scores: list[float]) -> str:
    (iqm, low, high), steps = estimate(scores), group.settings["steps"]
    published, reached = row.source, ""
    if row.published is not None and row.published_steps:
        published = f"{_shown(row.published)} at {row.published_steps:,} ({row.source})"
        reached = "yes" if iqm >= row.published and steps <= row.published_steps else "**no**"
    seconds = statistics.median(run.summary["train_seconds"] for run in group.runs)
    cells = [group.settings["agent"], row.environment, f"{steps:,}", f"{seconds:,.0f}", str(row.episodes)]
    cells += [", ".join(map(_shown, scores)), f"{_shown(iqm)} ({_shown(low)} to {_shown(high)})", published, reached]
    return f"| {' | '.join(cells)} |"


def write(results: Mapping[Row, tuple[Group, list[float]]], docs: Path) -> None:
    rows = "\n".join(_line(row, *result) for row, result in results.items())
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    (docs / "results.md").write_text(_PAGE.format(rows=rows, seed=EVALUATION_SEED, **versions), encoding="utf-8")
    with matplotlib.rc_context(plots.STYLE):
        lines = -(-len(results) // 4)
        figure = Figure((12, 2.3 * lines), layout="constrained")
        for place, (row, (group, _)) in enumerate(results.items(), 1):
            plots.draw(axes := figure.add_subplot(lines, 4, place), [group], (EVALUATION, STEPS), legend=False)
            task = row.environment.removeprefix("acmekit/").removeprefix("mpe2/simple_")
            axes.set(title=f"{group.settings['agent']}, {task}", xlim=(0, None))
            if row.source == "RL Zoo":
                axes.plot(row.published_steps, row.published, "k*", clip_on=False)
                axes.set_xlim(0, max(row.published_steps or 0, group.settings["steps"]) * 1.03)
        figure.savefig(docs / "results.png", dpi=100)
