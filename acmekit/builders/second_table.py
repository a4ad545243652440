"""A wrapper that gives any agent a second table, of demonstrations or of its own experience."""

from collections.abc import Callable, Iterable, Iterator

import dm_env
import jax
import numpy as np

from acmekit import acme_compat, protocols, replay, specs
from acmekit.adders import BatchAdder
from acmekit.builders.base import NetworksT, PolicyT
from acmekit.builders.off_policy import mix_samples
from acmekit.builders.wrappers import WrapperBuilder
from acmekit.errors import UsageError
from acmekit.replay.spec import RateLimiter, Selector
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest

Demonstrations = Callable[[EnvironmentSpec], Iterable[Iterable[tuple[Nest, dm_env.TimeStep]]]]
"""A function that returns episodes, each a list of `(action, timestep)` pairs whose first action is None."""


class SecondTableBuilder(WrapperBuilder[NetworksT, PolicyT]):
    """A wrapper that adds a table with the first one's signature, and by default mixes its items into every batch.

    Args:
        builder: The agent.
        name: The second table's name.
        max_size: The items that it holds.
        sampler: Returns its sampler, by default a uniform one. This and `rate_limiter` are functions, as Reverb's
            objects cannot be pickled or shared.
        rate_limiter: Returns its rate limiter, by default `MinSize(1)`.
        demonstrations: Given the environment's spec, returns the episodes that fill the table, each a list of
            `(action, timestep)` pairs whose first action is None. Without it, the agent's adder feeds both tables.
        share: The second table's part of a batch.
        share_iterator: Whether its items replace that part of the agent's batches. Otherwise it has an iterator of
            its own, with batches of that size, which `wrap_learner` is given.
    """

    def __init__(
        self,
        builder: protocols.Builder,
        *,
        name: str = "second_table",
        max_size: int = 100_000,
        sampler: Callable[[], Selector] | None = None,
        rate_limiter: Callable[[], RateLimiter] | None = None,
        demonstrations: Demonstrations | None = None,
        share: float = 0.25,
        share_iterator: bool = True,
    ) -> None:
        super().__init__(builder)
        functions = {"sampler": sampler, "rate_limiter": rate_limiter, "demonstrations": demonstrations}
        for argument, function in functions.items():
            if function is not None and not callable(function):
                raise UsageError(f"{argument} must be a function that returns it.\nPut `lambda:` before it.")
        if not 0 < share <= 1:
            raise UsageError(f"share must be above 0 and at most 1, but it is {share}.")
        if share_iterator and self.on_policy:
            raise UsageError(
                f"{type(builder).__name__} is on-policy, so older items cannot be mixed into its batches.\n"
                "Give share_iterator=False, and read the second table in wrap_learner."
            )
        self.name = name
        self.max_size = max_size
        self.sampler = sampler
        self.rate_limiter = rate_limiter
        self.demonstrations = demonstrations
        self.share = share
        self.share_iterator = share_iterator

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: PolicyT | None = None
    ) -> list["replay.Table"]:
        tables = super().make_replay_tables(environment_spec, policy)
        second = replay.Table(
            name=self.name,
            sampler=self.sampler() if self.sampler else replay.selectors.Uniform(),
            remover=replay.selectors.Fifo(),
            max_size=self.max_size,
            rate_limiter=self.rate_limiter() if self.rate_limiter else replay.rate_limiters.MinSize(1),
            signature=tables[0].info.signature,
        )
        if self.demonstrations and replay.describe(second).has_ratio:
            raise UsageError("a fixed set of demonstrations cannot keep a ratio.\nGive it a MinSize rate_limiter.")
        return [*tables, second]

    def make_adder(
        self,
        replay_client: replay.ReplayClient,
        environment_spec: EnvironmentSpec | None = None,
        policy: PolicyT | None = None,
    ) -> protocols.Adder | None:
        """The wrapped builder's adder, which also feeds the second table unless that holds demonstrations."""
        adder = super().make_adder(replay_client, environment_spec, policy)
        if not self.demonstrations:
            _require_batch_adder(adder).more_tables.append(self.name)
        return adder

    def make_second_iterator(self, replay_client: replay.ReplayClient | None) -> Iterator[replay.ReplaySample]:
        """Samples of the second table, each with its share of the batches of one super-batch.

        `replay_client` is None if `make_learner` was given none, which only an override can do without.
        """
        if acme_compat.batch_size_of(self.config) is None:
            raise UsageError(f"the config of {type(self.builder).__name__} needs a batch_size, to share it out.")
        assert replay_client is not None, "the second table is read through the replay client"
        per_batch = max(1, round(self.share * self.config.batch_size))
        size = per_batch * acme_compat.updates_per_super_batch(self.config)
        return replay.as_client(replay_client).dataset(self.name, size)

    def make_dataset_iterator(self, replay_client: replay.ReplayClient) -> Iterator[replay.ReplaySample]:
        """The wrapped builder's dataset, with the second table's items mixed in if `share_iterator` is on."""
        first = super().make_dataset_iterator(replay_client)
        return map(self.combine, first, self.make_second_iterator(replay_client)) if self.share_iterator else first

    def combine(self, first: replay.ReplaySample, second: replay.ReplaySample) -> replay.ReplaySample:
        """Puts the second table's items at the start of each update's batch, with an average importance weight."""
        return mix_samples(first, second, self.config.batch_size)

    def wrap_learner(
        self, learner: protocols.Learner, second_iterator: Iterator[replay.ReplaySample], networks: NetworksT
    ) -> protocols.Learner:
        """A learner that steps `learner` and reads the second table's iterator. See `LearnerWrapper`.

        A subclass that turns `share_iterator` off must override this.
        """
        raise UsageError(f"nothing reads table {self.name!r}.\nOverride wrap_learner, or leave share_iterator on.")

    def make_learner(
        self,
        random_key: jax.Array,
        networks: NetworksT,
        dataset: Iterator[replay.ReplaySample],
        logger_fn: protocols.LoggerFactory | None,
        environment_spec: EnvironmentSpec,
        replay_client: replay.ReplayClient | None = None,
        counter: protocols.Counter | None = None,
    ) -> protocols.Learner:
        """Writes any demonstrations, then makes the learner. Without `share_iterator`, `wrap_learner` wraps it."""
        if self.demonstrations:
            assert replay_client is not None, "the demonstrations are written through the replay client"
            self._write_demonstrations(replay.as_client(replay_client), self.demonstrations, networks, environment_spec)
        learner = super().make_learner(
            random_key, networks, dataset, logger_fn, environment_spec, replay_client, counter
        )
        if self.share_iterator:
            return learner
        return self.wrap_learner(learner, self.make_second_iterator(replay_client), networks)

    def _write_demonstrations(
        self, client: replay.ReplayClient, demonstrations: Demonstrations, networks: NetworksT, spec: EnvironmentSpec
    ) -> None:
        """Writes the demonstrations through the agent's own adder, so that they become its items, with zero extras."""
        table = client.tables()[self.name]
        if table.size or client.written[self.name]:  # Replay has kept them from before a restart.
            return
        policy = self.make_policy(networks, spec)
        adder = _require_batch_adder(super().make_adder(client, spec, policy))
        extras = specs.zeros(self.extras_spec(spec, policy))
        adder.table = self.name
        adder.more_tables = []
        for episode in demonstrations(specs.without_masks(spec)):
            for number, (action, timestep) in enumerate(episode):
                timestep = timestep._replace(observation=_with_masks(spec.observations, timestep.observation))
                if number == 0:
                    adder.add_first(timestep)
                else:
                    adder.add(action, timestep, extras)
        adder.reset()
        if client.written[self.name] < table.min_size:
            raise UsageError(
                f"the demonstrations gave {client.written[self.name]:,} items, but table {self.name!r} needs "
                f"{table.min_size:,}.\nGive more episodes."
            )


def _require_batch_adder(adder: protocols.Adder | None) -> BatchAdder:
    if not isinstance(adder, BatchAdder):
        raise UsageError(f"a {type(adder).__name__} cannot feed a second table.\nUse an adder of acmekit.adders.")
    return adder


def _with_masks(spec: Nest, observation: Nest) -> Nest:
    """An observation with a mask wherever the spec has one beside it. Where it has none, every action is legal."""

    def masked(node_spec: Nest, node: Nest) -> Nest:
        if not specs.is_masked(node_spec) or specs.is_masked(node):
            return node
        return {specs.MASK: np.ones(node_spec[specs.MASK].shape, np.int8), specs.UNMASKED: node}

    has_masks = specs.without_masks(spec) is not spec
    return jax.tree.map(masked, spec, observation, is_leaf=specs.is_masked) if has_masks else observation
