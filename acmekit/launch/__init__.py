"""Runs any builder, and loads what it learned. Nothing here knows an algorithm."""

from acmekit.inference.exporting import export_policy
from acmekit.inference.loading import LoadedPolicy, load_policy
from acmekit.launch.launchpad import make_launchpad_program
from acmekit.launch.runner import run
from acmekit.runs.options import RunOptions
from acmekit.runs.summary import RunResult
from acmekit.training.experiment import Experiment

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
