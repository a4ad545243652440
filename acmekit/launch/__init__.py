"""Runs any builder, and loads what it learned. Nothing here knows an algorithm."""

from acmekit.inference.evaluation import evaluate
from acmekit.inference.exporting import export_policy
from acmekit.inference.loaded_policy import LoadedPolicy
from acmekit.inference.loading import load_policy
from acmekit.inference.recording import record
from acmekit.launch.launchpad import make_launchpad_program
from acmekit.launch.runner import run
from acmekit.runs.options import RunOptions
from acmekit.runs.summary import RunResult, load_result
from acmekit.training.experiment import Experiment
from acmekit.training.run_state import RunState

__all__ = [
    "Experiment",
    "LoadedPolicy",
    "RunOptions",
    "RunResult",
    "RunState",
    "evaluate",
    "export_policy",
    "load_policy",
    "load_result",
    "make_launchpad_program",
    "record",
    "run",
]
