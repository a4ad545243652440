"""The Builder interface, with the dataset, actor and learner that most agents can share."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import acme
import jax
from acme.adders import Adder

from acmekit import replay
from acmekit.actors import Actor
from acmekit.errors import UsageError
from acmekit.learners import Learner, Losses, Part
from acmekit.specs import EnvironmentSpec


class Builder(abc.ABC):
    """The methods, argument names and order are those of Acme's `ActorLearnerBuilder`.

    An agent supplies its tables, adder, networks and policy, and either `make_parts` and `make_loss` or a whole
    `make_learner`.
    """

    config_class: ClassVar[Any] = None
    """The frozen dataclass of settings. Its fields become command-line flags."""
    action_kinds: ClassVar[tuple[str, ...] | None] = None
    """The kinds of action space that it handles, as `specs.action_kind` names them. None accepts any."""
    default_num_envs: ClassVar[int] = 1
    """Environments for each actor when the run does not say."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Settings that the command line applies, by environment name or pattern."""
    uses_state: ClassVar[bool] = False
    """Whether a multi-agent environment's `state()` should be part of its observations."""

    def __init__(self, config: Any = None) -> None:
        if config is None and self.config_class:
            config = self.config_class()
        elif self.config_class and not isinstance(config, self.config_class):
            raise UsageError(f"{type(self).__name__} takes a {self.config_class.__name__}, not {config!r:.80}.")
        self.config = config

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        """Raises `UsageError` for an environment with the right kind of action that still does not fit."""

    @abc.abstractmethod
    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """The tables, with the experience table first."""

    @abc.abstractmethod
    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> Adder:
        """Writes an actor's experience to the tables."""

    def make_networks(self, environment_spec: EnvironmentSpec) -> Any:
        """The networks to use when the experiment has no `network_factory`."""
        return None

    @abc.abstractmethod
    def make_policy(self, networks: Any, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Any:
        """What `make_actor` runs: for the shared actor, a `Policy`."""

    def make_parts(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> dict[str, Part]:
        """The learner's weights by name, each with its optimiser and target."""
        raise UsageError(f"{type(self).__name__} must define make_parts and make_loss, or else make_learner.")

    def make_loss(self, networks: Any, environment_spec: EnvironmentSpec) -> Losses:
        """`loss(parameters, batch, key) -> LossOutput`, or such functions by the name of the part that each trains."""
        raise UsageError(f"{type(self).__name__} must define make_parts and make_loss, or else make_learner.")

    def make_dataset_iterator(self, replay_client: Any) -> Iterator[replay.ReplaySample]:
        """Elements of `batch_size × num_sgd_steps_per_step` items, on one flat axis."""
        size = self.config.batch_size * getattr(self.config, "num_sgd_steps_per_step", 1)
        return replay.as_client(replay_client).dataset(self.config.replay_table_name, size)

    def make_actor(
        self,
        random_key: jax.Array,
        policy: Any,
        environment_spec: EnvironmentSpec,
        variable_source: acme.VariableSource | None = None,
        adder: Adder | None = None,
    ) -> acme.Actor:
        return Actor(random_key, policy, environment_spec, variable_source, adder)

    def make_learner(
        self,
        random_key: jax.Array,
        networks: Any,
        dataset: Iterator[replay.ReplaySample],
        logger_fn: Callable[..., Any] | None,
        environment_spec: EnvironmentSpec,
        replay_client: Any = None,
        counter: Any = None,
    ) -> acme.Learner:
        parts_key, learner_key = jax.random.split(random_key)
        return Learner(
            learner_key,
            self.make_parts(parts_key, networks, environment_spec),
            self.make_loss(networks, environment_spec),
            dataset,
            self.config.batch_size,
            update_priorities=self._priority_updater(replay_client),
            logger=logger_fn("learner") if logger_fn else None,
            counter=counter,
        )

    def _priority_updater(self, replay_client: Any) -> Callable[..., None] | None:
        if replay_client is None:
            return None
        client, table = replay.as_client(replay_client), self.config.replay_table_name
        info = client.tables().get(table)
        return functools.partial(client.update_priorities, table) if info and info.uses_priorities else None

    def extras_spec(self, environment_spec: EnvironmentSpec, policy: Any = None) -> Any:
        """What the policy records at each step. Without a policy, that of the default networks."""
        if policy is None:
            policy = self.make_policy(self.make_networks(environment_spec), environment_spec)
        return getattr(policy, "extras_spec", ())
