"""Runs any builder, and loads what it learned. Nothing here knows an algorithm."""

from acmekit.launch.experiment import Experiment, RunOptions, RunResult
from acmekit.launch.exporting import export_policy
from acmekit.launch.launchpad import make_launchpad_program
from acmekit.launch.loading import LoadedPolicy, load_policy
from acmekit.launch.runner import run

__all__ = [
    "Experiment",
    "LoadedPolicy",
    "RunOptions",
    "RunResult",
    "export_policy",
    "load_policy",
    "make_launchpad_program",
    "run",
]
