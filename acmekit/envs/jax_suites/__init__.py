"""Suites of environments written in JAX, each behind a thin `JaxEnvironment`. None is imported until it is named.

A suite's module has `TASKS`, and `make(task, arguments, limit)`, where `limit` replaces the task's time limit unless
it is None. It calls the suite's raw step, and reports as terminal only what the time limit did not cause.
"""

import contextlib
import importlib
import io
import sys
from collections.abc import Mapping
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from acmekit.envs.time_limits import check_time_limit
from acmekit.errors import UsageError, suggest

if TYPE_CHECKING:  # Environment workers import this module, and do without JAX.
    from acmekit.envs.pure import JaxEnvironment


class Packages(NamedTuple):
    """What to install for a suite."""

    with_dependencies: str
    without_dependencies: str = ""
    """One whose requirements would replace JAX, Gymnasium or pygame-ce, though it runs with them."""


PACKAGES = {
    "craftax": Packages("flax", "'craftax>=1.6'"),
    "gymnax": Packages("flax seaborn", "gymnax"),
    "jaxmarl": Packages("flax jaxtyping", "'jaxmarl>=0.2'"),
    "jumanji": Packages("'jumanji>=1.1'"),
    "playground": Packages("'playground>=0.2'"),
}


def make(name: str, seed: int | None, arguments: Mapping[str, object]) -> "JaxEnvironment":
    """Builds `SUITE/TASK`. The seed is not used, since such an environment is given its keys."""
    suite, _, task = name.partition("/")
    adapter = _import_adapter(suite, name)
    if task not in adapter.TASKS:
        known = [f"{suite}/{each}" for each in sorted(adapter.TASKS)]
        hint = suggest(task, adapter.TASKS).replace("mean ", f"mean {suite}/") or f"There are {', '.join(known)}."
        raise UsageError(f"unknown environment {name!r}. {hint}")
    own_arguments = dict(arguments)
    own_arguments.pop("render_mode", None)  # Frames are drawn only when they are asked for.
    limit = own_arguments.pop("max_episode_steps", None)
    check_time_limit(limit)
    with contextlib.redirect_stdout(sys.stderr):  # A download reports its progress, and `--json` needs stdout.
        return adapter.make(task, own_arguments, limit)


def install_command(suite: str) -> str:
    """The command that installs a suite, and leaves JAX, NumPy and their dtypes at their versions."""
    packages = PACKAGES[suite]
    kept = " ".join(f"{name}=={metadata.version(name)}" for name in ("jax", "numpy", "ml-dtypes"))
    command = f"pip install {packages.with_dependencies} {kept}"
    if packages.without_dependencies:
        command += f" && pip install --no-deps {packages.without_dependencies}"
    return command


def _import_adapter(suite: str, name: str) -> ModuleType:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # JaxMARL and MJX print which optional parts they lack.
            return importlib.import_module(f"{__name__}.{suite}")
    except ModuleNotFoundError as error:
        raise UsageError(f"{name} needs {error.name}, which is not installed.\nRun: {install_command(suite)}") from None
