"""A run may be killed between any two changes to its files, and again while it resumes."""

import contextlib
import itertools
import shutil
from pathlib import Path

import pytest
from helpers import read, rows, tiny

import acmekit
from acmekit.runs import RunDirectory

STEPS = 60


class Killed(BaseException):
    pass


def left_by_a_kill(out, point, **options):
    """A copy of the run's files as they are just before its change number `point`."""
    left, changes = out.with_name(out.name + "k"), itertools.count()

    def watched(change):
        def method(path, *arguments, **keywords):
            # The status is written by the clock, so counting it would move the other points.
            if path.is_relative_to(out) and "status" not in path.name and next(changes) == point:
                shutil.copytree(out, left)
                raise Killed
            return change(path, *arguments, **keywords)

        return method

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "replace", "unlink", "touch"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        acmekit.run(tiny(steps=STEPS), out, resume=True, **options)
    assert left.exists(), f"the run ended before change {point}"
    return left


@pytest.mark.parametrize(
    ("points", "save_replay"), [([4], False), ([13, 22], True), ([37, 9], False), ([61], True), ([90, 5], True)]
)
def test_a_killed_run_resumes_with_its_options_and_loses_or_repeats_no_saved_episode(points, save_replay, tmp_path):
    out, saved = tmp_path / "run", []
    given = {"replay": "memory", "num_envs": 4, "eval_episodes": 0, "checkpoint_minutes": 1e-9}
    given["save_replay"] = save_replay
    options, step = given, 0
    for point in points:
        out = left_by_a_kill(out, point, **options)
        assert rows(out, "episodes")[: len(saved)] == saved
        checkpoint = RunDirectory(out).checkpoints.latest()
        step, earlier_step = checkpoint.progress["actor_steps"] if checkpoint else 0, step
        assert step >= earlier_step
        saved = [row for row in rows(out, "episodes") if int(row["actor_steps"]) <= step]
        options = {} if RunDirectory(out).holds_run() else given

    result = acmekit.run(tiny(steps=STEPS), out, resume=True, **options)
    assert (result.status, result.actor_steps) == ("finished", STEPS)
    assert read(out, "config")["options"].items() >= given.items() and read(out, "config")["changes"] == []
    episodes = rows(out, "episodes")
    assert episodes[: len(saved)] == saved and all(int(row["actor_steps"]) > step for row in episodes[len(saved) :])
    assert 0 < sum(float(row["episode_length"]) for row in episodes) <= STEPS
    assert not list(out.glob("checkpoints/damaged-*"))
