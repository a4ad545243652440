"""Builders around other builders."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from acmekit import references, replay, specs
from acmekit.adders import BatchAdder
from acmekit.builders.base import Builder
from acmekit.errors import UsageError
from acmekit.specs import EnvironmentSpec


class WrapperBuilder(Builder):
    """Passes every method on to `builder`, and has its config. Override those that you change."""

    def __init__(self, builder: Any) -> None:
        if isinstance(builder, type) or not hasattr(builder, "make_replay_tables"):
            raise UsageError(f"a wrapper takes a builder instance, such as DQNBuilder(), not {builder!r:.80}.")
        self.builder, self.config = builder, getattr(builder, "config", None)
        for name in ("action_kinds", "default_num_envs", "uses_state"):
            setattr(self, name, getattr(builder, name, getattr(Builder, name)))

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        if hasattr(self.builder, "check_environment"):
            self.builder.check_environment(environment_spec)

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        return list(references.call_with_as_many(self.builder.make_replay_tables, environment_spec, policy))

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> Any:
        return references.call_with_as_many(self.builder.make_adder, replay_client, environment_spec, policy)

    def make_networks(self, environment_spec: EnvironmentSpec) -> Any:
        return self.builder.make_networks(environment_spec) if hasattr(self.builder, "make_networks") else None

    def make_policy(self, networks: Any, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Any:
        return self.builder.make_policy(networks, environment_spec, evaluation=evaluation)

    def make_parts(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> Any:
        return self.builder.make_parts(random_key, networks, environment_spec)

    def make_loss(self, networks: Any, environment_spec: EnvironmentSpec) -> Any:
        return self.builder.make_loss(networks, environment_spec)

    def make_dataset_iterator(self, replay_client: Any) -> Iterator[Any]:
        return self.builder.make_dataset_iterator(replay_client)

    def make_actor(
        self,
        random_key: jax.Array,
        policy: Any,
        environment_spec: EnvironmentSpec,
        variable_source: Any = None,
        adder: Any = None,
    ) -> Any:
        return self.builder.make_actor(random_key, policy, environment_spec, variable_source, adder)

    def make_learner(
        self,
        random_key: jax.Array,
        networks: Any,
        dataset: Iterator[Any],
        logger_fn: Callable[..., Any] | None,
        environment_spec: EnvironmentSpec,
        replay_client: Any = None,
        counter: Any = None,
    ) -> Any:
        """The shared learner runs this wrapper's parts and losses, so that overriding them has an effect."""
        arguments = (random_key, networks, dataset, logger_fn, environment_spec, replay_client, counter)
        if type(self.builder).make_learner is Builder.make_learner:
            return super().make_learner(*arguments)
        for name in ("make_parts", "make_loss"):
            if getattr(type(self), name) is not getattr(WrapperBuilder, name):
                raise UsageError(
                    f"{type(self).__name__}.{name} would be ignored, as {type(self.builder).__name__} makes its own "
                    "learner.\nOverride make_learner instead."
                )
        return self.builder.make_learner(*arguments)


class SecondTableBuilder(WrapperBuilder):
    """Adds a table with the first one's signature, and by default mixes its items into every batch.

    The agent's adder feeds it too, unless `demonstrations(environment_spec)` is given. That returns episodes, each
    a list of `(action, timestep)` pairs whose first action is None. `sampler` and `rate_limiter` are functions, as
    Reverb's objects cannot be pickled or shared. `share` is the second table's part of a batch. Without
    `share_iterator` it has an iterator of its own, with batches of that size, which `wrap_learner` is given.
    """

    def __init__(
        self,
        builder: Any,
        *,
        name: str = "second_table",
        max_size: int = 100_000,
        sampler: Callable[[], Any] | None = None,
        rate_limiter: Callable[[], Any] | None = None,
        demonstrations: Callable[[EnvironmentSpec], Iterable[Iterable[tuple[Any, Any]]]] | None = None,
        share: float = 0.25,
        share_iterator: bool = True,
    ) -> None:
        super().__init__(builder)
        functions = {"sampler": sampler, "rate_limiter": rate_limiter, "demonstrations": demonstrations}
        if wrong := [key for key, value in functions.items() if not (value is None or callable(value))]:
            raise UsageError(f"{wrong[0]} must be a function that returns it.\nPut `lambda:` before it.")
        if not 0 < share <= 1:
            raise UsageError(f"share must be above 0 and at most 1, but it is {share}.")
        self.name, self.max_size, self.sampler, self.rate_limiter = name, max_size, sampler, rate_limiter
        self.demonstrations, self.share, self.share_iterator = demonstrations, share, share_iterator

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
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
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> Any:
        adder = super().make_adder(replay_client, environment_spec, policy)
        if not self.demonstrations:
            self._ours(adder).more_tables.append(self.name)
        return adder

    def _ours(self, adder: Any) -> BatchAdder:
        if not isinstance(adder, BatchAdder):
            raise UsageError(f"a {type(adder).__name__} cannot feed a second table.\nUse an adder of acmekit.adders.")
        return adder

    def _per_update(self) -> tuple[int, int]:
        """The second table's items in each update, and the updates in each element."""
        if not hasattr(self.config, "batch_size"):
            raise UsageError(f"the config of {type(self.builder).__name__} needs a batch_size, to share it out.")
        return max(1, round(self.share * self.config.batch_size)), getattr(self.config, "num_sgd_steps_per_step", 1)

    def make_second_iterator(self, replay_client: Any) -> Iterator[replay.ReplaySample]:
        count, updates = self._per_update()
        return replay.as_client(replay_client).dataset(self.name, count * updates)

    def make_dataset_iterator(self, replay_client: Any) -> Iterator[Any]:
        first = super().make_dataset_iterator(replay_client)
        return map(self.combine, first, self.make_second_iterator(replay_client)) if self.share_iterator else first

    def combine(self, first: Any, second: replay.ReplaySample) -> replay.ReplaySample:
        """Puts the second table's items at the start of each update's batch, with an average importance weight."""
        count, updates = self._per_update()
        rows = (np.arange(updates)[:, None] * self.config.batch_size + np.arange(count)).ravel()

        def replaced(old: Any, new: Any) -> np.ndarray:
            mixed = np.array(old)
            mixed[rows] = new
            return mixed

        own = second.info._replace(probability=np.mean(first.info.probability))
        info = replay.SampleInfo(*(replaced(getattr(first.info, name), getattr(own, name)) for name in own._fields))
        leaves, structure = jax.tree.flatten(first.data)
        return replay.ReplaySample(info, structure.unflatten(map(replaced, leaves, jax.tree.leaves(second.data))))

    def wrap_learner(self, learner: Any, second_iterator: Iterator[replay.ReplaySample], networks: Any) -> Any:
        """Without `share_iterator`: a learner that steps this one and reads the iterator. See `LearnerWrapper`."""
        raise UsageError(f"nothing reads table {self.name!r}.\nOverride wrap_learner, or leave share_iterator on.")

    def make_learner(
        self,
        random_key: jax.Array,
        networks: Any,
        dataset: Iterator[Any],
        logger_fn: Callable[..., Any] | None,
        environment_spec: EnvironmentSpec,
        replay_client: Any = None,
        counter: Any = None,
    ) -> Any:
        if self.demonstrations:
            self._fill(replay.as_client(replay_client), self.demonstrations, networks, environment_spec)
        learner = super().make_learner(
            random_key, networks, dataset, logger_fn, environment_spec, replay_client, counter
        )
        if self.share_iterator:
            return learner
        return self.wrap_learner(learner, self.make_second_iterator(replay_client), networks)

    def _fill(self, client: Any, demonstrations: Any, networks: Any, spec: EnvironmentSpec) -> None:
        """Through the agent's own adder, so that they become the same kind of item. Their extras are zeros."""
        table = client.tables()[self.name]
        if table.size or client.written[self.name]:  # Replay has kept them from before a restart.
            return
        policy = self.make_policy(networks, spec)
        adder, extras = (
            self._ours(super().make_adder(client, spec, policy)),
            specs.zeros(self.extras_spec(spec, policy)),
        )
        adder.table, adder.more_tables = self.name, []
        for episode in demonstrations(spec):
            for number, (action, timestep) in zip(itertools.count(), episode):
                adder.add(action, timestep, extras) if number else adder.add_first(timestep)
        adder.reset()
        if client.written[self.name] < table.min_size:
            raise UsageError(
                f"the demonstrations gave {client.written[self.name]:,} items, but table {self.name!r} needs "
                f"{table.min_size:,}.\nGive more episodes."
            )
