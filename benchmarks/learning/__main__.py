"""Trains every row of docs/results.md on five seeds, and writes that page. Repeat the command to resume."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

import page
from rows import ROWS, Row

from acmekit import cli
from acmekit.cli import sweep_pool
from acmekit.reports import find_runs, group_runs
from acmekit.runs import RunDirectory

SEEDS = range(5)


def score(row: Row, out: Path) -> float:
    directory = RunDirectory(out)
    summary, saved = (out / f"{name}.json" for name in ("summary", "score"))
    if directory.read("score").get("episodes") != row.episodes or saved.stat().st_mtime < summary.stat().st_mtime:
        flags = ["--episodes", str(row.episodes), "--seed", str(page.EVALUATION_SEED), "--json"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if cli.main(["eval", str(out), *flags]):
                sys.exit(f"{out} cannot be evaluated")
        directory.write("score", json.loads(output.getvalue()))
    return directory.read("score")["return_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=[row.name for row in ROWS], help="train these, and write no page")
    arguments = parser.parse_args()

    rows = [row for row in ROWS if row.name in (arguments.only or [row.name])]
    runs = {arguments.out / row.name / f"seed{seed}": (row, seed) for row in rows for seed in SEEDS}
    points = {row: row.point() for row in rows}
    commands = {
        out: [*row.arguments, "--seed", str(seed)]
        for out, (row, seed) in runs.items()
        if points[row].has_work_left(out)
    }
    with contextlib.closing(sweep_pool.train_all(commands, arguments.jobs)) as ending:
        for out, status in ending:
            if status:
                sys.exit(f"{out} failed; see {sweep_pool.log_of(out)}")
            print(f"{out}: {score(runs[out][0], out):,.2f}", flush=True)
    if not arguments.only:
        results = {}
        for row in rows:
            ((group,),) = group_runs(find_runs([arguments.out / row.name])).values()
            results[row] = group, [score(row, run.path) for run in group.runs]
        page.write(results, arguments.docs)


if __name__ == "__main__":
    main()
