"""Stopping the processes of a sweep."""

import contextlib

import pytest
from helpers import MATCH, TINY_FLAGS, read, wait_until

from acmekit.cli import sweep_pool

SLOW_TO_EXIT = """
import atexit, pathlib, time
from acmekit.testing import Match

@atexit.register
def clean_up():
    time.sleep(3)
    pathlib.Path(__file__).with_name("cleaned up").touch()

def make():
    return Match()
"""


@pytest.mark.long
def test_a_run_that_outlasts_the_others_is_not_interrupted_again(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TO_EXIT)
    flags = [*TINY_FLAGS, "--replay", "memory", "--steps", "1e9"]
    slow, quick, refused = (tmp_path / name for name in ("slow", "quick", "refused"))
    commands = {slow: ["dqn", f"{tmp_path}/slow.py:make", *flags], quick: ["dqn", MATCH, *flags], refused: ["--wrong"]}
    with contextlib.closing(sweep_pool.train_all(commands, at_once=3)) as ending:
        assert next(ending) == (refused, 2)
        wait_until(lambda: all(read(out, "status").get("learner_steps") for out in (slow, quick)))
    assert read(slow, "summary")["status"] == read(quick, "summary")["status"] == "stopped"
    assert (tmp_path / "cleaned up").exists() and "Traceback" not in sweep_pool.log_of(slow).read_text()
