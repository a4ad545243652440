"""Helpers for tests with real node processes.

No test may count on a run lasting long enough for it to step in. A run either has no end, or its environment waits at
a gate that the test opens.
"""

import contextlib
import importlib.util
import signal

import psutil
import pytest
from helpers import TINY_FLAGS, needs_reverb, read, started, wait_until

from acmekit import UsageError
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import Endpoint

HAS_LAUNCHPAD = importlib.util.find_spec("launchpad") is not None
LAUNCHERS = ["processes", "launchpad" if HAS_LAUNCHPAD else "ray"]
LAUNCHPAD_MARKS = [pytest.mark.stack, pytest.mark.skipif(not HAS_LAUNCHPAD, reason="this stack has no Launchpad")]
REVERB_MARKS = [pytest.mark.long, needs_reverb]
"""For a run on Reverb, whose every node imports TensorFlow."""

# An environment in two files, which obeys the files that a test puts into its folder.
FILES = {
    "orders.py": """
import os, time

def obey(folder, steps):
    if os.path.exists(f"{folder}/crash"):
        raise KeyError("the simulator broke")
    if os.path.exists(f"{folder}/hang"):
        os.remove(f"{folder}/hang")
        time.sleep(10**6)
    while steps > 200 and os.path.exists(f"{folder}/gate"):
        time.sleep(0.05)
""",
    "task.py": """
import os
import orders
from acmekit.testing import Match

class Obedient(Match):
    steps = 0

    def step(self, action):
        self.steps += 1
        orders.obey(self.folder, self.steps)
        return super().step(action)

def make(folder, seed, length=5):
    gpus = repr(os.environ.get("CUDA_VISIBLE_DEVICES"))
    print("seed", seed, "gpus", gpus, "sees", os.path.exists(folder + "/task.py"))
    task = Obedient()
    task.folder, task.length = folder, length
    return task
""",
}


def task_in(folder):
    """Writes the environment's files, and returns the arguments of a command that trains on it."""
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return ["dqn", f"{folder}/task.py:make", "--env-arg", f"folder={folder}", *TINY_FLAGS, "--eval-every", "0"]


@contextlib.contextmanager
def training(folder, launcher, *flags):
    """A run that would go on for ever, from the moment that it has learned something."""
    out = folder / "run"
    before = read(out, "status").get("learner_steps", 0)
    options = ["--out", out, "--resume", "--launcher", launcher, "--steps", 10**9, *flags]
    with started("train", *task_in(folder), *options) as process:
        wait_while_running(lambda: read(out, "status").get("learner_steps", 0) > before + 20, process)
        yield process


def wait_while_running(condition, *processes):
    """Waits for a condition, and fails at once with the output of a process that ends first."""
    wait_until(lambda: condition() or any(process.poll() is not None for process in processes))
    for process in processes:
        assert process.poll() is None, process.communicate()


def steps_of(out):
    return read(out, "status").get("actor_steps", 0)


def log_of(out, name):
    return (out / f"logs/{name}.log").read_text()


def errors_once_ended(out, *processes):
    """What each node printed. They wait minutes for one that has died, so its death fails the test at once."""

    def is_over():
        statuses = [process.poll() for process in processes]
        return any(statuses) or None not in statuses

    with contextlib.suppress(AssertionError):
        wait_until(is_over)
    statuses = [process.poll() for process in processes]
    for process in processes:
        process.send_signal(signal.SIGABRT)  # One that still runs prints where it is.
    errors = [process.communicate()[1] for process in processes]
    logs = [f"{path.name}: {path.read_text()[-2000:]}" for path in sorted(out.glob("logs/*"))]
    assert statuses == [0] * len(processes), "\n\n".join(errors + logs)
    return errors


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def pid_of(out, name):
    return read(out, f"nodes/{name}").get("pid")


def kill(out, name):
    psutil.Process(pid := pid_of(out, name)).send_signal(signal.SIGKILL)
    return pid


def of_each(processes, question):
    """The answers about those of the processes that still exist. Ray's come and go."""
    answers = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers.append(question(process))
    return answers


def assert_gone(processes):
    def is_alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(of_each(processes, is_alive)))


def assert_refuses_a_client_without_the_token(out):
    (address,) = read(out, "nodes/address")["addresses"]
    with contextlib.closing(ServedClient(Endpoint(address))) as stranger, pytest.raises(UsageError, match="a token"):
        stranger.reset("priority_table")


def assert_is_in_no_file(token, out):
    assert not [path for path in out.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
