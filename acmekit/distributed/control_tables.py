"""The tables that the launcher adds, through which nodes talk. Each item is safetensors bytes with a JSON note."""

from typing import Any

from acmekit import replay
from acmekit.launch.experiment import Job
from acmekit.replay.signatures import message_signature
from acmekit.runs import packing
from acmekit.types import Nest

PREFIX = "acmekit/"
VARIABLES = PREFIX + "variables"
"""The newest weights, with the learner step behind them."""
STATUS = PREFIX + "status"
"""The run's counts and settings, and how many of each actor's steps the learner has heard of."""
EVALUATION = PREFIX + "evaluation"
"""The weights that the evaluator should try next."""
STATISTICS = PREFIX + "statistics"
"""A queue of reports from the actors and the evaluator."""

_QUEUE_SIZE = 10_000


def lockstep_queue(index: int) -> str:
    """Reverb does not know who samples, so each actor needs a queue of its own to see each version once."""
    return f"{VARIABLES}/{index}"


def names(job: Job) -> list[str]:
    queues = range(job.options.num_actors if job.options.lockstep else 0)
    return [VARIABLES, STATUS, EVALUATION, STATISTICS, *map(lockstep_queue, queues)]


def make_table(name: str) -> Any:
    if name not in (VARIABLES, STATUS, EVALUATION):
        return replay.Table.queue(name, _QUEUE_SIZE if name == STATISTICS else 1, signature=message_signature())
    return replay.Table(
        name=name,
        sampler=replay.selectors.Lifo(),
        remover=replay.selectors.Fifo(),
        max_size=1,
        rate_limiter=replay.rate_limiters.MinSize(1),
        max_times_sampled=int(name == EVALUATION),
        signature=message_signature(),
    )


def send(client: Any, table: str, note: dict[str, Any], weights: Nest = None) -> None:
    client.send(table, packing.pack_with_structure(weights, note))


def receive(client: Any, table: str, count: int = 1) -> list[tuple[Nest, dict[str, Any]]]:
    """Pairs of weights and note."""
    return [packing.unpack_with_structure(message) for message in client.receive(table, count)]
