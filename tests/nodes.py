"""Helpers for tests with real node processes."""

import contextlib
import importlib.util
import signal

import psutil
import pytest
from helpers import ENGINES, TINY_FLAGS, read, started, wait_until

HAS_LAUNCHPAD = importlib.util.find_spec("launchpad") is not None
# Each stack tests the launcher that is meant for it.
LAUNCHERS = ["processes", "launchpad" if HAS_LAUNCHPAD else "ray"]
# The 3.10 stack has two launchers' faults to test, so it leaves out some tests that it would only repeat.
not_on_3_10 = pytest.mark.skipif(HAS_LAUNCHPAD, reason="the 3.11 stack runs this")

# An environment in two files, which does once what a file in its folder asks of it.
FILES = {
    "orders.py": """
import os, time

def obey(folder):
    if os.path.exists(f"{folder}/always"):
        raise KeyError("the simulator broke")
    for order in ("crash", "hang"):
        try:
            os.remove(f"{folder}/{order}")
        except FileNotFoundError:
            continue
        time.sleep(6) if order == "hang" else {}["the simulator broke"]
""",
    "task.py": """
import os
import orders
from acmekit.testing import Match

class Obedient(Match):
    def step(self, action):
        orders.obey(self.folder)
        return super().step(action)

def make(folder, seed):
    gpus = repr(os.environ.get("CUDA_VISIBLE_DEVICES"))
    print("seed", seed, "gpus", gpus, "sees", os.path.exists(folder + "/task.py"))
    task = Obedient()
    task.folder = folder
    return task
""",
}


def task_in(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return ["dqn", f"{folder}/task.py:make", "--env-arg", f"folder={folder}", *TINY_FLAGS, "--eval-every", "0"]


@contextlib.contextmanager
def training(folder, launcher, *flags):
    """A run that would go on for ever, from the moment that it has learned something. It is on Reverb if it can be."""
    out = folder / "run"
    before = read(out, "status").get("learner_steps", 0)
    options = ["--out", out, "--resume", "--launcher", launcher, "--steps", 10**9, "--replay", ENGINES[0], *flags]
    with started("train", *task_in(folder), *options) as process:
        wait_until(lambda: read(out, "status").get("learner_steps", 0) > before + 20 or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        yield process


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


def assert_gone(processes, seconds=15):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)), seconds)
