"""All tolerance of plain Acme objects.

A user's builder, learner, actor, adder or logger needs to meet only Acme's current contract; `make_replay_tables` and
`make_adder` may also have their older, shorter forms. This module supplies whatever else acmekit makes use of.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import dm_env
import jax
import numpy as np

from acmekit import protocols, references, replay
from acmekit.errors import UsageError
from acmekit.specs import EnvironmentSpec, action_kind
from acmekit.types import ActorContext, BatchStep, Nest, Parameters, row, stack

__all__: list[str] = []

Result = TypeVar("Result")

_ACTING = ("select_action", "observe_first", "observe")
_ADDING = ("add_first", "add")
_CHOOSING = ("select_action", "select_action_batch")


def is_builder(thing: object) -> bool:
    """Whether this is a builder instance, whatever its base class."""
    return not isinstance(thing, type) and hasattr(thing, "make_replay_tables")


def is_builder_class(thing: object) -> TypeGuard[type]:
    """Whether this is a builder class, whatever its base class."""
    return inspect.isclass(thing) and hasattr(thing, "make_replay_tables")


class Traits(NamedTuple):
    """A builder's class attributes, as `builders.Builder` documents them, with the defaults for one that has none."""

    action_kinds: tuple[str, ...] | None = None
    default_num_envs: int = 1
    uses_state: bool = False
    obeys_action_masks: bool = False
    on_policy: bool = False
    offline: bool = False
    uses_goals: bool = False
    needs_reverb: bool = False
    stochastic_policy: bool | tuple[str, ...] = False

    def has_stochastic_policy(self, spec: EnvironmentSpec) -> bool:
        """Whether the builder learns a policy that can be sampled, for this spec's actions."""
        if isinstance(self.stochastic_policy, tuple):
            return action_kind(spec.actions) in self.stochastic_policy
        return self.stochastic_policy


def traits_of(builder: protocols.Builder | type) -> Traits:
    """What a builder, or its class, declares. A property has no value on a class, so there it gives the default."""
    declared = {name: getattr(builder, name) for name in Traits._fields if hasattr(builder, name)}
    return Traits(**{name: value for name, value in declared.items() if not hasattr(value, "__get__")})


def action_kinds_of(builder: protocols.Builder | type) -> tuple[str, ...] | None:
    """The kinds of action space that a builder, or its class, handles. None accepts any."""
    return getattr(builder, "action_kinds", None)


def config_of(builder: protocols.Builder) -> object:
    """A builder's config, or None if it keeps none."""
    return getattr(builder, "config", None)


def default_num_envs_of(builder: protocols.Builder) -> int:
    """The environments that each actor steps together, unless the run chooses."""
    return getattr(builder, "default_num_envs", 1)


def obeys_action_masks(builder: protocols.Builder) -> bool:
    """Whether a builder takes observations with an action mask added beside them."""
    return getattr(builder, "obeys_action_masks", False)


def uses_state(builder: protocols.Builder) -> bool:
    """Whether a builder reads a multi-agent environment's global state."""
    return getattr(builder, "uses_state", False)


def is_on_policy(builder: protocols.Builder) -> bool:
    """Whether a builder's data must come from the current weights."""
    return getattr(builder, "on_policy", False) is True


def is_offline(builder: protocols.Builder | type) -> bool:
    """Whether a builder, or its class, learns from fixed data alone."""
    return getattr(builder, "offline", False) is True


def uses_goals(builder: protocols.Builder) -> bool:
    """Whether a builder needs a goal environment."""
    return getattr(builder, "uses_goals", False) is True


def needs_reverb(builder: protocols.Builder | type) -> bool:
    """Whether a builder, or its class, runs only on the Reverb engine."""
    return getattr(builder, "needs_reverb", False) is True


def has_stochastic_policy(builder: protocols.Builder, spec: EnvironmentSpec) -> bool:
    """Whether a builder learns a policy that can be sampled, for this spec's actions."""
    declared = getattr(builder, "stochastic_policy", False)
    return action_kind(spec.actions) in declared if isinstance(declared, tuple) else declared is True


def with_settings(builder: protocols.Builder, changes: Mapping[str, object]) -> protocols.Builder:
    """A builder of the same class, whose config has these changes."""
    builder_class: type = type(builder)
    config = config_of(builder)
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        raise UsageError(f"{builder_class.__name__} keeps no config, so {', '.join(changes)} cannot be set.")
    return builder_class(dataclasses.replace(config, **changes))


def copy_with_settings(builder: protocols.Builder, changes: Mapping[str, object]) -> protocols.Builder:
    """A copy of a builder, and of any that it wraps, with a changed config. It keeps what its constructor was given."""
    config: Any = config_of(builder)
    changed: Any = copy.copy(builder)
    changed.config = dataclasses.replace(config, **changes)
    for name, held in vars(builder).items():
        if is_builder(held) and config_of(held) is config:
            setattr(changed, name, copy_with_settings(held, changes))
    return changed


def check_environment(builder: protocols.Builder, environment_spec: EnvironmentSpec) -> None:
    """Runs the builder's own check, if it has one."""
    if hasattr(builder, "check_environment"):
        builder.check_environment(environment_spec)


def make_networks(builder: protocols.Builder, environment_spec: EnvironmentSpec) -> object:
    """The builder's default networks, or None if it makes none."""
    make = getattr(builder, "make_networks", None)
    return make(environment_spec) if make else None


def make_replay_tables(
    builder: protocols.Builder, environment_spec: EnvironmentSpec, policy: object
) -> Sequence["replay.Table"]:
    """The builder's tables, whether or not its method takes the policy."""
    return _call_with_as_many(builder.make_replay_tables, environment_spec, policy)


def make_adder(
    builder: protocols.Builder,
    replay_client: replay.ReplayClient,
    environment_spec: EnvironmentSpec | None,
    policy: object,
) -> protocols.Adder | None:
    """The builder's adder, whether or not its method takes the spec and the policy."""
    adder = _call_with_as_many(builder.make_adder, replay_client, environment_spec, policy)
    if hasattr(adder, "_get_signature_timeout_ms"):
        _open_acmes_writer(adder)
    return adder


def write_fixed_data(
    builder: protocols.Builder, replay_client: replay.ReplayClient, environment_spec: EnvironmentSpec, policy: object
) -> None:
    """Has the builder write its fixed data, if it has any."""
    if hasattr(builder, "write_fixed_data"):
        builder.write_fixed_data(replay_client, environment_spec, policy)


def set_goals(adder: protocols.Adder | None, goals: Sequence[protocols.Goal], seed: int) -> None:
    """Gives an adder the goals of its environments, and refuses one that has no use for them."""
    if adder is None or not hasattr(adder, "set_goals"):
        raise UsageError(
            f"hindsight would be ignored by the {type(adder).__name__} of this agent's own make_adder.\n"
            "Return a HindsightAdder there, or leave out --hindsight."
        )
    adder.set_goals(goals, seed)


def _open_acmes_writer(adder: object) -> None:
    """Has one of Acme's Reverb adders open its writer now. It passes an argument that Reverb 0.8 removed."""
    try:
        getattr(adder, "_writer", None)
    except TypeError as error:
        if "get_signature_timeout_ms" not in str(error):
            raise
        raise UsageError(
            f"Acme's {type(adder).__name__} needs Reverb 0.7, which acmekit has only on Python 3.10.\n"
            "Use NStepAdder, SequenceAdder or EpisodeAdder from acmekit.adders, with its signature()."
        ) from error


def updates_per_element(config: object) -> int:
    """The gradient updates that a learner with this config makes on one dataset element."""
    return getattr(config, "num_sgd_steps_per_step", 1)


def variable_update_period_of(config: object) -> int:
    """The gradient updates between two versions of the weights that actors are sent."""
    return getattr(config, "variable_update_period", 1)


def sequence_period_of(config: object) -> int | None:
    """The steps between the starts of two sequences, or None for a config that does not say."""
    return getattr(config, "steps_between_sequences", None) or getattr(config, "sequence_period", None)


def batch_size_of(config: object) -> int | None:
    """The items in each gradient update, or None for a config that does not say."""
    return getattr(config, "batch_size", None)


def extras_spec_of(policy: object) -> Nest:
    """The spec of what a policy records at each step. One that declares none records nothing."""
    return getattr(policy, "extras_spec", ())


def imputes_reward(policy: object) -> bool:
    """Whether a policy takes a NaN reward to mean that its caller does not know it."""
    return bool(getattr(policy, "imputes_reward", False))


def updates_of(learner: protocols.Learner) -> int | None:
    """A learner's `updates`, or None if it has no such count."""
    updates = getattr(learner, "updates", None)
    return updates if isinstance(updates, int) else None


def longest_period_of(learner: protocols.Learner) -> int:
    """The number of updates within which a learner trains every part."""
    return getattr(learner, "longest_period", 1)


def threaded_learner_in(learner: protocols.Learner) -> protocols.ThreadedLearner | None:
    """The shared learner that this one is, or that it wraps."""
    return getattr(learner, "threaded", None)


def saved_state(learner: protocols.Learner) -> Nest:
    """A learner's state, or None if it has no `save` of its own. That of Acme's base class only raises."""
    try:
        return learner.save()
    except NotImplementedError:
        return None


def warm_start(learner: protocols.Learner, restore: Callable[[Nest], Nest]) -> None:
    """Starts a learner from another run's weights, by its own `warm_start` if it has one.

    Args:
        learner: A new learner.
        restore: Fills in a pytree from the other run's checkpoint.
    """
    if hasattr(learner, "warm_start"):
        learner.warm_start(restore)
    else:
        fresh = saved_state(learner)
        learner.restore(with_fresh_progress(restore(fresh), fresh))


def with_fresh_progress(state: Nest, fresh: Nest) -> Nest:
    """Another run's state, in which any shared learner has the optimisers, count and key that it has in `fresh`."""

    def is_shared_learner(node: Nest) -> bool:
        return isinstance(getattr(node, "parameters", None), Parameters) and hasattr(node, "_replace")

    def merged(own: Nest, other: Nest) -> Nest:
        if not is_shared_learner(own):
            return other
        return own._replace(parameters=other.parameters._replace(updates=own.parameters.updates))

    return jax.tree.map(merged, fresh, state, is_leaf=is_shared_learner)


class AdaptedLearner:
    """A learner's optional attributes and methods, with defaults for those that it lacks."""

    def __init__(self, learner: protocols.Learner) -> None:
        self.original = learner
        self.name = type(learner).__name__

    @property
    def updates(self) -> int | None:
        """The gradient updates so far, or None if the learner does not count them."""
        updates = updates_of(self.original)
        return updates if isinstance(updates, int) else None

    @property
    def longest_period(self) -> int:
        """The number of updates within which every part is trained."""
        return longest_period_of(self.original)

    def policy(self) -> Nest:
        """The weights that actors are sent."""
        return self.original.get_variables(["policy"])[0]

    def can_save(self) -> bool:
        """Whether the learner has a `save` of its own. That of Acme's base class only raises."""
        try:
            self.original.save()
        except NotImplementedError:
            return False
        return True

    def save(self) -> Nest:
        """The learner's state, or None if it has no `save` of its own."""
        with contextlib.suppress(NotImplementedError):
            return self.original.save()
        return None

    def warm_start(self, restore: Callable[[Nest], Nest]) -> None:
        """Starts from another run's weights or, if the learner cannot take those alone, from its whole state.

        Args:
            restore: Fills in a nest from the other run's checkpoint.
        """
        warm_start(self.original, restore)


def element_size(element: object) -> int:
    """The number of items in a dataset element, or 0 for an element without a sample's `info`."""
    try:
        return len(element.info.key) if hasattr(element, "info") else 0
    except (AttributeError, TypeError):
        return 0


def batched_actor(
    make_actor: Callable[[int], tuple[protocols.Actor, protocols.Adder | None]], context: ActorContext
) -> protocols.BatchedActor:
    """An actor for all of the context's environments: the builder's own if it is batched, or else one for each.

    Args:
        make_actor: Given a number from 0, makes a new actor and returns it with its adder.
        context: Which actor this is, and how many environments it steps.
    """
    first, adder = make_actor(0)
    pair = (first,) if adder is None else (first, adder)
    if all(map(_is_batched, pair)):
        refusals = [refusal for each in pair if (refusal := _bypassed_by_batches(each))]
        if not refusals:
            _set_context(first, context)
            return cast(protocols.BatchedActor, first)
        # With one environment, or with nothing to write, calling it for each environment trains the same weights.
        if adder is not None and context.num_envs > 1:
            raise UsageError(refusals[0])
    actors = [first]
    for number in range(1, context.num_envs):
        actors.append(make_actor(number)[0])
    for number, actor in enumerate(actors):
        index = number * context.num_actors + context.index
        _set_context(actor, ActorContext(index, context.num_actors * context.num_envs, num_envs=1))
    return _OnePerEnvironment(actors)


def restart_adders(adders: Sequence[protocols.Adder], observation: Nest, size: int) -> None:
    """Starts an episode from these observations, in the one batched adder or in that of each environment."""
    first: Any = adders[0]
    if size > len(adders):
        first.add_first_batch(observation, np.ones(size, bool))
        return
    for index, adder in enumerate(adders):
        adder.add_first(dm_env.restart(row(observation, index)))


def _set_context(actor: object, context: ActorContext) -> None:
    if hasattr(actor, "set_context"):
        actor.set_context(context)


def _is_batched(thing: object) -> bool:
    """Whether an actor or an adder has the methods that end in `_batch`, and does not set `batched = False`."""
    has_methods = any(all(hasattr(type(thing), f"{name}_batch") for name in names) for names in (_ACTING, _ADDING))
    return has_methods and getattr(thing, "batched", True)


def _bypassed_by_batches(thing: object) -> str | None:
    """The refusal for an actor or an adder whose own one-environment method a batch would never reach, or None."""
    for name in (*_ACTING, *_ADDING):
        if _defined_after(thing, name, f"{name}_batch"):
            return (
                f"{type(thing).__name__} overrides {name}, which is not called for a batch of environments.\n"
                f"Set batched = False on the class, to get one for each environment, or override {name}_batch."
            )
    return None


def require_follows_policy(actor: object, policy: object, purpose: str) -> None:
    """Refuses an actor whose choices its compiled policy may not give. `purpose` follows "it cannot" in the message."""
    follows = hasattr(policy, "compiled_step") and getattr(actor, "follows_policy", False)
    if not follows or any(_defined_after(actor, name, "follows_policy") for name in _CHOOSING):
        raise UsageError(
            f"a {type(actor).__name__} chooses its actions in Python, so it cannot {purpose}.\n"
            "Put the choice into a Policy. An Actor that leaves it to its Policy says so with follows_policy = True."
        )


def _defined_after(thing: object, name: str, other: str) -> bool:
    """Whether `name` was overridden, and `other` was not. It serves to refuse what would be bypassed in silence."""
    for holder in (thing, *type(thing).__mro__):
        members = getattr(holder, "__dict__", ())
        if other in members:
            return False
        if name in members:
            return hasattr(thing, other)
    return False


class _OnePerEnvironment:
    """A batched actor that is made of one plain actor for each environment."""

    def __init__(self, actors: Sequence[protocols.Actor]) -> None:
        self._actors = actors
        self._running = np.zeros(len(actors), bool)
        self._actions: list[Nest] = [None] * len(actors)

    def observe_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        """Starts an episode in the environments where `first` is true."""
        for index in np.flatnonzero(first):
            self._actors[index].observe_first(dm_env.restart(row(observation, index)))
        self._running |= first

    def select_action_batch(self, observation: Nest) -> Nest:
        """Each actor's action. An environment that is resetting gets its last one again, and ignores it."""
        for index in np.flatnonzero(self._running):
            self._actions[index] = self._actors[index].select_action(row(observation, index))
        return stack(self._actions)

    def observe_batch(self, action: Nest, step: BatchStep) -> None:
        """Shows each actor its own row of the step."""
        for index in np.flatnonzero(step.valid):
            self._actors[index].observe(self._actions[index], next_timestep=step.timestep(index))
        self._running &= ~step.last

    def update(self) -> None:
        """Has every actor fetch its weights."""
        for actor in self._actors:
            actor.update()


def make_logger(factory: Callable[..., protocols.Logger], label: str) -> protocols.Logger:
    """Calls a user's `logger_factory` with the arguments that it takes.

    Acme's own factories and loggers take other things after the label, such as `save_data` or `time_delta`.
    """
    parameters = list(inspect.signature(factory).parameters.values())
    if len(parameters) > 1 and parameters[1].name != "steps_key":
        if any(parameter.name == "steps_key" for parameter in parameters):
            return factory(label, steps_key="actor_steps")
        if parameters[1].default not in (None, inspect.Parameter.empty):
            return factory(label)
    return _call_with_as_many(factory, label, "actor_steps", 0)


def close_logger(logger: protocols.Logger) -> None:
    """Closes a logger that has a `close`."""
    if hasattr(logger, "close"):
        logger.close()


def _call_with_as_many(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a function with as many leading arguments as it takes, and at least one."""
    for count in range(len(arguments), 1, -1):
        if references.accepts(function, *arguments[:count]):
            return function(*arguments[:count])
    return function(arguments[0])
