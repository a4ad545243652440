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
Losses = Loss | Mapping[Any, Loss]
"""One loss for all parts, or losses keyed by the part (or tuple of parts) that each trains, applied in order."""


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
    parameters: Parameters
    optimizers: dict[str, Nest]
    key: jax.Array


def adam(learning_rate: Any, max_gradient_norm: float | None = None, **options: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(max_gradient_norm) if max_gradient_norm else optax.identity()
    return optax.chain(clip, optax.adam(learning_rate, **options))


def initial_state(parts: Mapping[str, Part], key: jax.Array) -> State:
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
    groups = {(names,) if isinstance(names, str) else tuple(names): loss for names, loss in losses.items()}
    if (named := {name for names in groups for name in names}) != set(trained):
        raise UsageError(
            f"make_loss has losses for {sorted(named)}, but the parts of make_parts with an optimiser are "
            f"{sorted(trained)}.\nGive each such part a loss."
        )
    return groups


def update(
    parts: Mapping[str, Part], groups: Mapping[tuple[str, ...], Loss], state: State, batch: Batch
) -> tuple[State, tuple[dict[str, jax.Array], jax.Array | None]]:
    """Applies each loss in turn and moves the targets. Returns the new state, the metrics and the priorities."""
    key, *keys = jax.random.split(state.key, 1 + len(groups))
    count = state.parameters.updates + 1
    metrics: dict[str, jax.Array] = {}
    priorities = None
    for (names, loss), loss_key in zip(groups.items(), keys, strict=True):
        descend = functools.partial(_descend, parts, names, loss, batch, loss_key)
        state, output = _every(max(parts[name].period for name in names), count, descend, state)
        prefix = f"{names[0]}_" if len(groups) > 1 else ""
        metrics |= {prefix * (name in ("loss", "gradient_norm")) + name: value for name, value in output[0].items()}
        priorities = priorities if output[1] is None else output[1]
    online = state.parameters.online
    target = {name: _follow(parts[name], count, online[name], old) for name, old in state.parameters.target.items()}
    return State(state.parameters._replace(target=target, updates=count), state.optimizers, key), (metrics, priorities)


def _descend(
    parts: Mapping[str, Part], names: tuple[str, ...], loss: Loss, batch: Batch, key: jax.Array, state: State
) -> tuple[State, Any]:
    parameters = state.parameters

    def objective(own: dict[str, Nest]) -> tuple[jax.Array, LossOutput]:
        output = loss(parameters._replace(online=parameters.online | own), batch, key)
        if not isinstance(output, LossOutput) or jnp.shape(output.loss):
            raise UsageError("a loss from make_loss must return a LossOutput whose first field is one number.")
        return output.loss, output

    gradients, output = jax.grad(objective, has_aux=True)({name: parameters.online[name] for name in names})
    online, optimizers = dict(parameters.online), dict(state.optimizers)
    for name in names:
        optimizer: Any = parts[name].optimizer
        steps, optimizers[name] = optimizer.update(gradients[name], optimizers[name], online[name])
        online[name] = optax.apply_updates(online[name], steps)
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    metrics = {"loss": output.loss, "gradient_norm": norm, **output.metrics}
    parameters = parameters._replace(online=online, statistics={**parameters.statistics, **output.statistics})
    means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
    return State(parameters, optimizers, state.key), (means, output.priorities)


def _every(period: int, count: jax.Array, descend: Callable[[State], tuple[State, Any]], state: State) -> Any:
    if period == 1:
        return descend(state)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(descend, state)[1])
    state, (metrics, priorities) = jax.lax.cond(count % period == 0, descend, lambda same: (same, blank), state)
    # Skipped updates report zero, so this keeps the mean over updates equal to the mean over those applied.
    return state, ({name: value * period for name, value in metrics.items()}, priorities)


def _follow(part: Part, count: jax.Array, online: Nest, target: Nest) -> Nest:
    def moved() -> Nest:
        return online if part.target_rate == 1 else optax.incremental_update(online, target, part.target_rate)

    if part.target_period == 1:
        return moved()
    return jax.lax.cond(count % (part.target_period or 1) == 0, moved, lambda: target)
