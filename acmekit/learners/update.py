"""One gradient update, as a pure function of the learner's state."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from acmekit import rewards
from acmekit.compiling import call_once
from acmekit.errors import UsageError, one_line
from acmekit.learners.observations import with_observed
from acmekit.networks.state import has_layer_state, with_observation_statistics_of, with_state_of, without_state
from acmekit.rewards import RewardNormaliser
from acmekit.types import REWARD_STATISTICS, Batch, LossOutput, Nest, Parameters

Loss = Callable[[Parameters, Batch, jax.Array], LossOutput]
"""`loss(parameters, batch, key)`, a pure function."""
PartNames = str | tuple[str, ...]
Losses = Loss | Mapping[str, Loss] | Mapping[PartNames, Loss]
"""One loss for all parts, or losses keyed by the part (or tuple of parts) that each trains, applied in order."""

_MOST_UPDATES = 2**32 - 1  # `Parameters.updates` has 32 bits.
_OBSERVING_PERIOD = 32  # Updates between samples of the observations, which are sorted and so cost more than rewards.
_REWARDS_FORGOTTEN = 1 / 3200  # In each update. The observations' statistics forget as fast.
_LARGE = 4096  # The elements of an array whose optimiser step is worth tuning.


class Part(NamedTuple):
    """Weights that the learner holds and checkpoints. Periods count gradient updates."""

    params: Nest
    """They may include a network's state, which the optimiser leaves alone. See `Network.train`."""
    optimizer: optax.GradientTransformation | None = None
    """Without one, it is a frozen network or a running statistic, which losses find in `statistics`."""
    acts: bool = False
    """Whether actors are sent it."""
    target_period: int | None = None
    """When set, the part has a target copy, which moves this often."""
    target_rate: float = 1.0
    """The online weights' share in each such move."""
    period: int = 1
    """How often its loss is applied. The parts that one loss trains must agree on it."""
    reward_normaliser: RewardNormaliser | None = None
    """When any part has one, every loss is given normalised rewards."""


class LossGroup(NamedTuple):
    """A loss, the names of the parts that it trains, and how often it does."""

    loss: Loss
    names: tuple[str, ...]
    period: int


class State(NamedTuple):
    """All that changes as the learner trains, and so all that a checkpoint holds of it."""

    parameters: Parameters
    optimizers: dict[str, Nest]
    key: jax.Array


class UpdateOutput(NamedTuple):
    """What one loss reports of an update: scalar metrics by name, and the items' new priorities if it gave any."""

    metrics: dict[str, jax.Array]
    priorities: jax.Array | None


def adam(
    learning_rate: optax.ScalarOrSchedule, max_gradient_norm: float | None = None, **options: Any
) -> optax.GradientTransformation:
    """The Adam optimiser, after an optional limit on the gradients' global norm.

    Args:
        learning_rate: A number, or an optax schedule over gradient updates.
        max_gradient_norm: Larger gradients are scaled down to this norm.
        **options: Passed to `optax.adam`, such as `b1` or `eps`. With a `weight_decay`, passed to `optax.adamw`.
    """
    clip = optax.clip_by_global_norm(max_gradient_norm) if max_gradient_norm else optax.identity()
    descent = optax.adamw if "weight_decay" in options else optax.adam
    return optax.chain(clip, descent(learning_rate, **options))


def with_reward_statistics(parts: Mapping[str, Part]) -> dict[str, Part]:
    """The parts and, if one of them has a reward normaliser, another that holds its statistics."""
    for part in parts.values():
        if normaliser := part.reward_normaliser:
            statistics = Part(normaliser.initial_statistics(), acts=True, reward_normaliser=normaliser)
            return {**parts, REWARD_STATISTICS: statistics}
    return dict(parts)


def initial_state(parts: Mapping[str, Part], key: jax.Array) -> State:
    """The state before the first update, in which each target equals its part's weights."""
    parameters = Parameters(
        online={name: part.params for name, part in parts.items() if part.optimizer},
        target={name: part.params for name, part in parts.items() if part.target_period},
        statistics={name: part.params for name, part in parts.items() if not part.optimizer},
        updates=np.zeros((), np.uint32),  # type: ignore[arg-type]
    )
    inits = {name: part.optimizer.init for name, part in parts.items() if part.optimizer}
    optimizers = call_once(
        lambda online: {name: init(without_state(online[name])) for name, init in inits.items()}, parameters.online
    )
    return State(parameters, optimizers, _as_raw_key(key))


def _as_raw_key(key: jax.Array) -> jax.Array:
    """A key as `jax.random.PRNGKey` makes them. NumPy cannot hold the typed ones of `jax.random.key`."""
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if key.dtype == jax.random.key(0).dtype:
        return jax.random.key_data(key)
    return jax.random.PRNGKey(jax.random.bits(key))  # It belongs to another generator than the default one.


def loss_groups(parts: Mapping[str, Part], losses: Losses) -> list[LossGroup]:
    """Each loss with its parts, in the order in which they are applied."""
    trained = [name for name, part in parts.items() if part.optimizer]
    if not trained:
        raise UsageError("no part of make_parts has an optimiser, so nothing would be learned.\nGive one to a Part.")
    keyed: Mapping[Any, Loss] = losses if isinstance(losses, Mapping) else {tuple(trained): losses}
    by_names = {(key,) if isinstance(key, str) else tuple(key): loss for key, loss in keyed.items()}
    named = {name for names in by_names for name in names}
    if named != set(trained):
        raise UsageError(
            f"make_loss has losses for {sorted(named)}, but the parts of make_parts with an optimiser are "
            f"{sorted(trained)}.\nGive each such part a loss."
        )
    return [LossGroup(loss, names, _shared_period(parts, names)) for names, loss in by_names.items()]


def _shared_period(parts: Mapping[str, Part], names: tuple[str, ...]) -> int:
    periods = {name: parts[name].period for name in names}
    in_words = ", ".join(f"{name} has period {period}" for name, period in periods.items())
    if len(set(periods.values())) > 1:
        raise UsageError(
            f"the parts that one loss trains need the same period, but {in_words}.\n"
            "Change make_parts, or have make_loss return a loss for each, as in {part: loss}."
        )
    period = periods[names[0]]
    if period < 1 or period % 1:
        raise UsageError(f"a period must be a whole number from 1 up, but {in_words}.\nChange make_parts.")
    return int(period)


def update(
    parts: Mapping[str, Part], groups: Sequence[LossGroup], observes: bool, state: State, batch: Batch
) -> tuple[State, list[UpdateOutput]]:
    """One gradient update, which updates the normalisers, applies each loss in turn and then moves the targets.

    Args:
        parts: The learner's parts, by name.
        groups: The losses, as `loss_groups` gives them.
        observes: Whether the networks' statistics of observations follow the experience.
        state: The state before the update.
        batch: The items of this update, `[batch, ...]`.

    Returns:
        The new state and what each loss reports, as `jax.lax.scan` takes them. A loss that was not due reports zeros.
    """
    parameters, batch = with_normalised_rewards(parts, state.parameters, batch, _REWARDS_FORGOTTEN)
    if observes:
        is_due = (parameters.updates < _OBSERVING_PERIOD) | _is_due(parameters.updates, _OBSERVING_PERIOD)
        parameters = with_observations(parameters, batch, is_due)
    return apply_losses(parts, groups, state._replace(parameters=parameters), batch)


def apply_losses(
    parts: Mapping[str, Part], groups: Sequence[LossGroup], state: State, batch: Batch
) -> tuple[State, list[UpdateOutput]]:
    """`update`, for a batch that the normalisers have seen."""
    key, *keys = jax.random.split(state.key, 1 + len(groups))
    parameters = state.parameters
    count = parameters.updates + 1
    outputs = []
    for group, loss_key in zip(groups, keys, strict=True):
        descend = functools.partial(_descend, parts, group.names, group.loss, batch, loss_key)
        state, output = _every(group.period, count, descend, state)
        outputs.append(output)
    if REWARD_STATISTICS in parameters.statistics:
        outputs[0].metrics["reward_unit"] = rewards.unit_of(parameters.statistics[REWARD_STATISTICS])
    online = state.parameters.online
    target = {name: _follow(parts[name], count, online[name], old) for name, old in state.parameters.target.items()}
    parameters = state.parameters._replace(target=target, updates=count)
    return State(parameters, state.optimizers, key), outputs


def with_observations(parameters: Parameters, batch: Batch, is_due: jax.Array | bool) -> Parameters:
    """The parameters with statistics that have taken in the batch's observations, if that is due."""
    online, statistics = with_observed((parameters.online, parameters.statistics), batch, is_due)
    # A target with older statistics would see other inputs than the online network, and at first raw ones.
    held = online | statistics
    target = {name: with_observation_statistics_of(held[name], old) for name, old in parameters.target.items()}
    return Parameters(online, target, statistics, parameters.updates)


def with_normalised_rewards(
    parts: Mapping[str, Part], parameters: Parameters, batch: Batch, forgetting: float
) -> tuple[Parameters, Batch]:
    """The parameters with statistics that have taken in the batch's rewards, and the batch with those normalised."""
    normaliser = parts[REWARD_STATISTICS].reward_normaliser if REWARD_STATISTICS in parts else None
    if not (normaliser and rewards.has_rewards(batch.data)):
        return parameters, batch
    statistics = normaliser.updated(parameters.statistics[REWARD_STATISTICS], batch, forgetting)
    parameters = parameters._replace(statistics=parameters.statistics | {REWARD_STATISTICS: statistics})
    return parameters, batch._replace(data=normaliser.normalised(statistics, batch.data))


def measuring_rewards_anew(parts: Mapping[str, Part], state: State) -> State:
    """A state that has made no update yet, without the rewards of the run that its weights may have come from."""
    normaliser = parts[REWARD_STATISTICS].reward_normaliser if REWARD_STATISTICS in parts else None
    if not normaliser or state.parameters.updates:
        return state
    statistics = state.parameters.statistics
    fresh = normaliser.initial_statistics(float(rewards.unit_of(statistics[REWARD_STATISTICS])))
    return state._replace(parameters=state.parameters._replace(statistics=statistics | {REWARD_STATISTICS: fresh}))


def _descend(
    parts: Mapping[str, Part], names: tuple[str, ...], loss: Loss, batch: Batch, key: jax.Array, state: State
) -> tuple[State, UpdateOutput]:
    """One step of the named parts' optimisers, down the gradient of one loss."""
    parameters = state.parameters

    own = {name: parameters.online[name] for name in names}

    def objective(trained: dict[str, Nest]) -> tuple[jax.Array, LossOutput]:
        try:
            output = loss(parameters._replace(online=parameters.online | with_state_of(own, trained)), batch, key)
        except KeyError as error:
            raise UsageError(f"a loss raised {one_line(error)}\n{_part_names(parameters)}") from error
        if not isinstance(output, LossOutput) or jnp.shape(output.loss):
            raise UsageError("a loss from make_loss must return a LossOutput whose first field is one number.")
        for name, value in output.statistics.items():
            _require_statistic(parameters, name, value)
        return output.loss, output

    gradients, output = jax.grad(objective, has_aux=True)(without_state(own))
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    online = dict(parameters.online)
    optimizers = dict(state.optimizers)
    for name in names:
        optimizer = parts[name].optimizer
        assert optimizer is not None
        weights, optimizer_state = _not_overwritten((without_state(online[name]), optimizers[name]), never=norm < 0)
        steps, optimizers[name] = optimizer.update(gradients[name], optimizer_state, weights)
        online[name] = with_state_of(online[name], optax.apply_updates(weights, steps))
    statistics = dict(parameters.statistics)
    for name, value in output.statistics.items():
        if name in statistics:
            statistics[name] = value
        else:
            online[name] = with_state_of(value, online[name])
    metrics = {"loss": output.loss, "gradient_norm": norm, **output.metrics}
    parameters = parameters._replace(online=online, statistics=statistics)
    means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
    return State(parameters, optimizers, state.key), UpdateOutput(means, output.priorities)


def _require_statistic(parameters: Parameters, name: str, value: Nest) -> None:
    """Refuses an entry of a loss's `statistics` that is neither a running statistic nor a trained part's weights."""
    if name in parameters.statistics:
        return
    weights = parameters.online.get(name)
    if weights is None or jax.tree.structure(value) != jax.tree.structure(weights):
        raise UsageError(
            f"a loss from make_loss returns the statistic {name!r}, which is no part without an optimiser, nor a "
            f"part's whole weights as Network.train gives them.\n{_part_names(parameters)}"
        )


def _not_overwritten(nest: Nest, never: jax.Array) -> Nest:
    """The same numbers, in a form that keeps JAX 0.4 from overwriting the large arrays with what is computed from them.

    Its CPU code handles one number at a time in a loop that writes where it reads, which makes Adam three times slower.
    A loop that might read the first row again needs a new buffer. `never` is false, in a way that XLA cannot tell.
    """
    if jax.__version_info__ >= (0, 5) or jax.default_backend() != "cpu":
        return nest
    return jax.tree.map(lambda leaf: jnp.where(never, leaf[:1], leaf) if jnp.size(leaf) >= _LARGE else leaf, nest)


def _part_names(parameters: Parameters) -> str:
    """A sentence that lists the parts which a loss can read."""
    held = {"online": parameters.online, "target": parameters.target, "statistics": parameters.statistics}
    lists = [f"parameters.{field} has {', '.join(map(repr, parts)) or 'none'}" for field, parts in held.items()]
    return f"Of the parts, {'; '.join(lists)}."


def _is_due(count: jax.Array, period: int) -> jax.Array:
    return count % np.uint32(min(period, _MOST_UPDATES)) == 0


def _every(
    period: int, count: jax.Array, descend: Callable[[State], tuple[State, UpdateOutput]], state: State
) -> tuple[State, UpdateOutput]:
    """Descends only when `count` is a multiple of `period`."""
    if period == 1:
        return descend(state)
    _, shapes = jax.eval_shape(descend, state)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.lax.cond(_is_due(count, period), descend, lambda same: (same, blank), state)


def _follow(part: Part, count: jax.Array, online: Nest, target: Nest) -> Nest:
    """A part's target after update number `count`. Its state is copied, not averaged, at each move."""

    def moved() -> Nest:
        if part.target_rate == 1:
            return online
        weights = optax.incremental_update(without_state(online), without_state(target), part.target_rate)
        return with_state_of(online, weights)

    if part.target_period == 1:
        return moved()
    if has_layer_state(online):  # The averages of Haiku's batch norm start at zero, with which no network works.
        target = jax.lax.cond(count == 1, lambda: with_state_of(online, target), lambda: target)
    return jax.lax.cond(_is_due(count, part.target_period or 1), moved, lambda: target)
