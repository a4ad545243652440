"""One gradient update, as a pure function of the learner's state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.types import Batch, LossOutput, Nest, Parameters

Loss = Callable[[Parameters, Batch, jax.Array], LossOutput]
"""`loss(parameters, batch, key)`, a pure function."""
PartNames = str | tuple[str, ...]
Losses = Loss | Mapping[str, Loss] | Mapping[PartNames, Loss]
"""One loss for all parts, or losses keyed by the part (or tuple of parts) that each trains, applied in order."""

PER_LOSS_METRICS = ("loss", "gradient_norm")
"""Every loss reports these. Where there are several losses, the name of each one's first part goes in front."""


class Part(NamedTuple):
    """Weights that the learner holds and checkpoints. Periods count gradient updates."""

    params: Nest
    optimizer: optax.GradientTransformation | None = None
    """Without one, the part is a running statistic, which losses read and return through `statistics`."""
    acts: bool = False
    """Whether actors are sent it."""
    target_period: int | None = None
    """When set, the part has a target copy, which moves this often."""
    target_rate: float = 1.0
    """The online weights' share in each such move."""
    period: int = 1
    """How often its loss is applied."""


class State(NamedTuple):
    """All that changes as the learner trains, and so all that a checkpoint holds of it."""

    parameters: Parameters
    optimizers: dict[str, Nest]
    key: jax.Array


class UpdateOutput(NamedTuple):
    """What an update reports: scalar metrics by name, and the items' new priorities if a loss gave any."""

    metrics: dict[str, jax.Array]
    priorities: jax.Array | None


def adam(
    learning_rate: optax.ScalarOrSchedule, max_gradient_norm: float | None = None, **options: Any
) -> optax.GradientTransformation:
    """The Adam optimiser, after an optional limit on the gradients' global norm.

    Args:
        learning_rate: A number, or an optax schedule over gradient updates.
        max_gradient_norm: Larger gradients are scaled down to this norm.
        **options: Passed to `optax.adam`, such as `b1` or `eps`.
    """
    clip = optax.clip_by_global_norm(max_gradient_norm) if max_gradient_norm else optax.identity()
    return optax.chain(clip, optax.adam(learning_rate, **options))


def initial_state(parts: Mapping[str, Part], key: jax.Array) -> State:
    """The state before the first update, in which each target equals its part's weights."""
    parameters = Parameters(
        online={name: part.params for name, part in parts.items() if part.optimizer},
        target={name: part.params for name, part in parts.items() if part.target_period},
        statistics={name: part.params for name, part in parts.items() if not part.optimizer},
        updates=np.zeros((), np.uint32),  # type: ignore[arg-type]
    )
    inits = {name: part.optimizer.init for name, part in parts.items() if part.optimizer}
    optimizers = call_once(lambda online: {name: init(online[name]) for name, init in inits.items()}, parameters.online)
    return State(parameters, optimizers, key)


def loss_groups(parts: Mapping[str, Part], losses: Losses) -> dict[tuple[str, ...], Loss]:
    """Each loss, by the names of the parts that it trains."""
    trained = [name for name, part in parts.items() if part.optimizer]
    if not isinstance(losses, Mapping):
        return {tuple(trained): losses}
    groups = {}
    named: set[str] = set()
    for names, loss in losses.items():
        group = (names,) if isinstance(names, str) else tuple(names)
        groups[group] = loss
        named.update(group)
    if named != set(trained):
        raise UsageError(
            f"make_loss has losses for {sorted(named)}, but the parts of make_parts with an optimiser are "
            f"{sorted(trained)}.\nGive each such part a loss."
        )
    return groups


def update(
    parts: Mapping[str, Part], groups: Mapping[tuple[str, ...], Loss], state: State, batch: Batch
) -> tuple[State, UpdateOutput]:
    """One gradient update, which applies each loss in turn and then moves the targets.

    Args:
        parts: The learner's parts, by name.
        groups: Each loss, by the names of the parts that it trains, as `loss_groups` gives them.
        state: The state before the update.
        batch: The items of this update, `[batch, ...]`.

    Returns:
        The new state and what the update reports, as `jax.lax.scan` takes them.
    """
    key, *keys = jax.random.split(state.key, 1 + len(groups))
    count = state.parameters.updates + 1
    metrics: dict[str, jax.Array] = {}
    priorities = None
    for (names, loss), loss_key in zip(groups.items(), keys, strict=True):
        descend = functools.partial(_descend, parts, names, loss, batch, loss_key)
        period = max(parts[name].period for name in names)
        state, output = _every(period, count, descend, state)
        prefix = f"{names[0]}_" if len(groups) > 1 else ""
        for name, value in output.metrics.items():
            metrics[prefix + name if name in PER_LOSS_METRICS else name] = value
        if output.priorities is not None:
            priorities = output.priorities
    online = state.parameters.online
    target = {name: _follow(parts[name], count, online[name], old) for name, old in state.parameters.target.items()}
    parameters = state.parameters._replace(target=target, updates=count)
    return State(parameters, state.optimizers, key), UpdateOutput(metrics, priorities)


def _descend(
    parts: Mapping[str, Part], names: tuple[str, ...], loss: Loss, batch: Batch, key: jax.Array, state: State
) -> tuple[State, UpdateOutput]:
    """One step of the named parts' optimisers, down the gradient of one loss."""
    parameters = state.parameters

    def objective(own: dict[str, Nest]) -> tuple[jax.Array, LossOutput]:
        output = loss(parameters._replace(online=parameters.online | own), batch, key)
        if not isinstance(output, LossOutput) or jnp.shape(output.loss):
            raise UsageError("a loss from make_loss must return a LossOutput whose first field is one number.")
        return output.loss, output

    gradients, output = jax.grad(objective, has_aux=True)({name: parameters.online[name] for name in names})
    online = dict(parameters.online)
    optimizers = dict(state.optimizers)
    for name in names:
        optimizer = parts[name].optimizer
        assert optimizer is not None
        steps, optimizers[name] = optimizer.update(gradients[name], optimizers[name], online[name])
        online[name] = optax.apply_updates(online[name], steps)
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    metrics = {"loss": output.loss, "gradient_norm": norm, **output.metrics}
    parameters = parameters._replace(online=online, statistics={**parameters.statistics, **output.statistics})
    means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
    return State(parameters, optimizers, state.key), UpdateOutput(means, output.priorities)


def _every(
    period: int, count: jax.Array, descend: Callable[[State], tuple[State, UpdateOutput]], state: State
) -> tuple[State, UpdateOutput]:
    """Descends only when `count` is a multiple of `period`."""
    if period == 1:
        return descend(state)
    _, shapes = jax.eval_shape(descend, state)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    state, output = jax.lax.cond(count % period == 0, descend, lambda same: (same, blank), state)
    # Skipped updates report zero, so this keeps the mean over updates equal to the mean over those applied.
    metrics = {name: value * period for name, value in output.metrics.items()}
    return state, UpdateOutput(metrics, output.priorities)


def _follow(part: Part, count: jax.Array, online: Nest, target: Nest) -> Nest:
    """A part's target after update number `count`."""

    def moved() -> Nest:
        return online if part.target_rate == 1 else optax.incremental_update(online, target, part.target_rate)

    if part.target_period == 1:
        return moved()
    return jax.lax.cond(count % (part.target_period or 1) == 0, moved, lambda: target)
