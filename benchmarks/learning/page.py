"""Writes docs/results.md, its picture and the README's from the rows' results."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from results import EVALUATION_SEED, Result
from rows import ROWS, Row

from acmekit.reports import plots

_COLUMNS = 4
_IN_THE_README = ("dqn-CartPole-v1", "ppo-LunarLander-v3", "crossq-HalfCheetah-v4")
_PAGE = """# Results

Each row is a preset, so `acmekit train AGENT TASK --seed 0` trains one of its runs again. Rounding differs between
versions and machines, so expect the spread of the seeds and not their digits.
`python benchmarks/learning --only crossq-Hopper-v4` trains and scores all seeds of one row, and rewrites that row of
this page. Without `--only` it does every row; repeat it to resume. Some rows need the `envs` extra, `minatar`,
[a JAX suite](jax-environments.md), or Python 3.12 or older.

These runs used {stacks}.
Unless a note says otherwise, they ran two at a time on two cores. The `gymnax/`, `jaxmarl/` and `playground/` rows
ran [compiled](compiled.md), and the others on the memory engine. Seconds are the median run's, with compilation and
periodic evaluation, and are left out where other work shared the machine (`--busy`). The seeds shown took no part in
choosing the presets, except in these rows that are not compiled: Pendulum, InvertedPendulum, MountainCar, Breakout,
PPO, and MuJoCo with SAC or CrossQ. They also helped to choose the number of steps for MAPPO and for tic-tac-toe.

![Evaluation return against environment steps, for each seed of each row of the table](results.png)

Each line is one seed's periodic evaluations, and the dashes mark the published score. In the table a score is the mean
return of the final weights over N fresh episodes (`acmekit eval DIR --episodes N --seed {seed}`); with several agents,
it is also their mean, unless the last column names another figure.

| Agent | Task | Steps | Seconds | N | Seeds from 0 | Mean | Published |
|---|---|---|---|---|---|---|---|
{rows}

- [CrossQ](agents/sac.md#variants) has critics 256 wide here, where its paper's are 2,048.
- FlashSAC's rows for MuJoCo and DM Control were trained on one H100, with the authors' settings and no tuning. They
  have only one or two seeds, as the others were stopped for lack of time, and seeds differ widely. On Ant, seed 1 had
  552 at 60,000 steps, where seed 0 had 2,052.
- On Hopper, seed 2 stays at a low score. Two further seeds, 3 and 4, score 3,144 and 3,065.
- In CrossQ's rows a step of DM Control repeats its action twice, so 50,000 of them are the 100,000 that papers count.
- On `MinAtar/` tasks, the published returns include ε = 0.1, and so do ours. They are read from a plot.
- gymnax's MinAtar has no sticky actions, so its scores do not compare with those. A greedy policy would play only one
  or two distinct episodes of Breakout and Space Invaders, so ours include ε = 0.01. They use a 64×64 MLP.
- `memory_len/14` has length 25. As in bsuite, its score is the mean of the first 10,000 *training* episodes, and a
  length is passed above 0.25, which is 62.5% correct.
- Each RL Zoo score is one training run. RLlib's figures are the returns at which its examples stop and their step
  limits, not measurements.
- Published MPE scores take millions of steps and differ in scale between versions, so those rows name scripted
  policies on mpe2 1.2.
- No score is claimed for a preset without a measured row. The `ALE/*` ones follow their papers.

Further scores are with [hindsight](hindsight.md#scores), [offline agents](offline.md#scores),
[competing agents](agents/maddpg.md#scores) and [the launchers](reliability.md#learning-under-every-launcher).
"""


def _shown(value: float) -> str:
    decimals = 2 if abs(value) < 2 else 1 if abs(value) < 1_000 else 0
    return f"{value:,.{decimals}f}".removesuffix(".0").replace("-", "−")


def _line(row: Row, result: Result | None) -> str:
    published = row.source
    if row.published is not None:
        published = f"{_shown(row.published)} at {row.published_steps:,} ({row.source})"
    if result is None:
        return f"| {row.label()} | {row.environment} | | | {row.episodes:,} | not measured yet | | {published} |"
    cells = [
        result.agent,
        row.environment,
        f"{result.steps:,}",
        f"{statistics.median(result.seconds):,.0f}" if result.seconds else "",
        f"{row.episodes:,}",
        "; ".join(map(_shown, result.scores)),
        _shown(statistics.mean(result.scores)),
        published,
    ]
    return f"| {' | '.join(cells)} |"


def _draw(axes: Axes, row: Row, result: Result) -> None:
    for seed, (steps, returns) in enumerate(result.curves):
        axes.plot(steps, returns, color=plots.line_style(seed).colour, linewidth=1.2)
    if row.published is not None and not row.scores_training:
        axes.axhline(row.published, color="black", linestyle="dashed", linewidth=0.8)
    task = row.environment.removeprefix("acmekit/").removeprefix("mpe2/simple_")
    axes.set(title=f"{result.agent}, {task}", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def write(results: Mapping[Row, Result], docs: Path) -> None:
    rows = "\n".join(_line(row, results.get(row)) for row in ROWS)
    stacks = ", or ".join(sorted({result.stack for result in results.values()}))
    (docs / "results.md").write_text(_PAGE.format(rows=rows, seed=EVALUATION_SEED, stacks=stacks), encoding="utf-8")
    _save_picture(results, _COLUMNS, docs / "results.png")
    headline = {row: result for name in _IN_THE_README for row, result in results.items() if row.name == name}
    _save_picture(headline, len(_IN_THE_README), docs / "curves.png")


def _save_picture(results: Mapping[Row, Result], columns: int, path: Path) -> None:
    with matplotlib.rc_context(plots.STYLE):
        lines = math.ceil(len(results) / columns)
        figure = Figure((3 * columns, 2.1 * lines), layout="constrained")
        for place, (row, result) in enumerate(results.items(), 1):
            _draw(figure.add_subplot(lines, columns, place), row, result)
        figure.supxlabel("environment steps")
        figure.savefig(path, dpi=100)
