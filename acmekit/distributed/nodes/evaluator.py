"""The evaluator node."""

import contextlib
import time

from acmekit.launch import channels
from acmekit.launch.agent import EVALUATOR, Agent
from acmekit.launch.evaluation import Evaluator
from acmekit.launch.experiment import Job
from acmekit.launch.nodes.link import Link
from acmekit.types import Counts


def evaluate(job: Job, link: Link) -> None:
    """Tries the weights that the learner asks it to, skipping those that newer ones replace meanwhile."""
    client, agent = link.client(), Agent(job.experiment, job.spaces)
    start = job.directory.read("status").get("actor_steps", 0)
    with contextlib.closing(Evaluator.of(job, agent, EVALUATOR, start)) as evaluator:
        while True:
            link.check()
            if not client.tables()[channels.EVALUATION].size:
                time.sleep(0.1)
                continue
            ((weights, counts),) = channels.receive(client, channels.EVALUATION)
            result = evaluator.evaluate(weights, Counts(**counts), job.options.eval_episodes, link.check)
            channels.send(client, channels.STATISTICS, {"evaluation": result, "counts": counts}, weights)
