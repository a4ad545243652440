"""An experiment's builder, applied to its environment's spec."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import acme
import jax
import numpy as np

from acmekit import acme_compat, replay
from acmekit.envs import Spaces
from acmekit.errors import UsageError
from acmekit.launch.experiment import MAX_ENVS, Experiment
from acmekit.types import ActorContext, Counts, Nest

# Actors use their index as their stream of seeds.
EVALUATOR, FINAL_EVALUATOR, LEARNER, PROBE, SAMPLER = -1, -2, -3, -4, -6


def seeds(seed: int, stream: int, count: int = 1, start: int = 0) -> list[int]:
    """Seeds that no other stream shares. They change with the `start` step, so a resumed run replays no episode."""
    base = int(np.random.SeedSequence([seed, start]).generate_state(1)[0])
    return [(base + stream * MAX_ENVS + index) % 2**31 for index in range(count)]


class Agent:
    def __init__(self, experiment: Experiment, spaces: Spaces) -> None:
        # Every call's result is needed at once, and handing a policy call to another thread costs half as much again.
        # JAX reads this when it first computes something, so a process that already has is left as it is.
        if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.builder, self.spec = experiment.builder, spaces.environment_spec()
        make_networks = experiment.network_factory or getattr(self.builder, "make_networks", None)
        self.networks = make_networks(self.spec) if make_networks else None
        self.policy = self.builder.make_policy(self.networks, self.spec, evaluation=False)

    def make_tables(self, engine: str = "reverb") -> list[Any]:
        tables = acme_compat.AdaptedBuilder(self.builder).make_replay_tables(self.spec, self.policy)
        if not isinstance(tables, Sequence) or not all(isinstance(table, replay.Table) for table in tables):
            raise UsageError(f"make_replay_tables must return a list of tables, but it returned {tables!r:.80}.")
        replay.check_tables([replay.describe(table) for table in tables], engine)
        return list(tables)

    def make_adder(self, client: Any) -> Any:
        return acme_compat.AdaptedBuilder(self.builder).make_adder(client, self.spec, self.policy)

    def make_actor(
        self, seed: int, context: ActorContext, source: Any, make_adder: Callable[[], Any] | None = None
    ) -> Any:
        """An actor with batched methods. Without `make_adder`, it evaluates."""
        policy = self.policy if make_adder else self.builder.make_policy(self.networks, self.spec, evaluation=True)

        def make(number: int) -> tuple[Any, Any]:
            # Not the environment's seed itself, lest the two draw the same numbers.
            key, adder = jax.random.fold_in(jax.random.PRNGKey(seed), number), make_adder() if make_adder else None
            return self.builder.make_actor(key, policy, self.spec, source, adder), adder

        return acme_compat.batched_actor(make, context)


class HeldVariables(acme.VariableSource):
    """Policy weights with no learner behind them."""

    def __init__(self, policy: Nest = None, counts: Counts | None = None) -> None:
        self.policy, self.taken_at = policy, counts or Counts()

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        return [self.policy] * max(1, len(names))

    def counts(self) -> Counts:
        return self.taken_at
