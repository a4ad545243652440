"""One actor's environments, policy and adders."""

import copy
from typing import Any

from acme.adders import Adder

from acmekit.actors import EnvironmentLoop
from acmekit.adders import BatchAdder
from acmekit.launch.agent import Agent, seeds
from acmekit.launch.experiment import Job, make_environments
from acmekit.replay.worker import Worker
from acmekit.types import ActorContext


class Acting:
    """`source` gives the weights and the run's `counts()`."""

    def __init__(self, job: Job, agent: Agent, client: Any, source: Any, index: int = 0) -> None:
        self.writing = Worker(inline=client.is_local)
        """Runs the adders that could block on a rate limiter."""
        self.has_own_adder = True
        """Whether every write goes through `client`, which then knows how many there were."""
        self._agent, self._client = agent, client
        self._adders: list[Any] = []
        streams = seeds(job.experiment.seed, index, job.num_envs, source.counts().actor_steps)
        environments = make_environments(job.experiment, streams)
        context = ActorContext(index, job.options.num_actors, environments.size)
        actor = agent.make_actor(streams[0], context, source, self._make_adder)
        self.loop = EnvironmentLoop(environments, actor, lambda: f"at step {source.counts().actor_steps + 1:,}")

    def _make_adder(self) -> Any:
        adder = self._agent.make_adder(self._client)
        if isinstance(adder, BatchAdder) and adder.client is self._client:
            self._adders.append(adder)
            return adder
        if self._client.is_local:
            return adder
        self.has_own_adder = False
        return None if adder is None else _InBackground(adder, self.writing)

    def write_the_rest(self) -> None:
        """Writes the steps of unfinished episodes that the adders still hold."""
        for adder in self._adders:
            adder.reset()

    def close(self) -> None:
        self.writing.close()
        self.loop.environments.close()


class _InBackground(Adder):
    def __init__(self, adder: Adder, worker: Worker) -> None:
        self._adder, self._worker = adder, worker

    def add_first(self, timestep: Any) -> None:
        self._worker.submit(self._adder.add_first, timestep)

    def add(self, *arguments: Any, **options: Any) -> None:
        self._worker.submit(self._adder.add, *copy.deepcopy(arguments), **copy.deepcopy(options))

    def reset(self) -> None:
        self._worker.submit(self._adder.reset)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_batch"):  # They would run in the caller's thread.
            raise AttributeError(name)
        return getattr(self._adder, name)
