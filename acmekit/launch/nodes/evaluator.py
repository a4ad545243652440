"""The evaluator node."""

import contextlib

from acmekit.launch import control
from acmekit.launch.control.connection import Connection
from acmekit.launch.control.messages import EvaluationReport
from acmekit.runs.status import Progress
from acmekit.training import seeds
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.evaluator import Evaluator

_WAIT_SECONDS = 0.1


def evaluate(context: RunContext, connection: Connection) -> None:
    """Tries the weights that the learner asks it to, skipping those that newer ones replace meanwhile."""
    plane = connection.control_plane()
    agent = BoundBuilder(context.experiment, context.spaces)
    progress = Progress.read(context.directory) or Progress()
    with contextlib.closing(Evaluator.of(context, agent, seeds.EVALUATOR, progress.actor_steps)) as evaluator:
        while True:
            connection.check()
            for weights in plane.poll([control.EVALUATION], _WAIT_SECONDS).values():
                result = evaluator.evaluate(weights, context.options.eval_episodes, connection.check)
                plane.send(control.REPORTS, EvaluationReport(result, weights))
