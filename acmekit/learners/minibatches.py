"""Many updates on one dataset element, for agents that go over their data more than once."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from acmekit.errors import UsageError
from acmekit.learners.update import (
    LossGroup,
    Part,
    State,
    UpdateOutput,
    apply_losses,
    with_normalised_rewards,
    with_observations,
)
from acmekit.types import Batch, Nest, Parameters

_REWARDS_FORGOTTEN = 0.01  # With each element, which is far more experience than a batch.


class Minibatches(NamedTuple):
    """What the updates on one dataset element learn from."""

    items: Nest
    """`[item, ...]`. They need not be the element's own: each may be a step of one, with its advantage."""
    rows: jax.Array
    """`[update, batch]`: the items that each update takes."""
    statistics: Mapping[str, Nest] = {}
    """New values for entries of `Parameters.statistics`."""
    metrics: Mapping[str, ArrayLike] = {}
    """Values to log. An array is logged as its mean."""


Minibatcher = Callable[[Parameters, Nest, jax.Array], Minibatches]
"""`(parameters, the element's items, key)`, a pure function."""


def shuffled_epochs(key: jax.Array, count: int, batch_size: int, epochs: int) -> jax.Array:
    """The rows, `[update, batch]`, of passes over `count` items. Each pass leaves out what would not fill a batch."""
    if batch_size >= count:
        return jnp.tile(jnp.arange(count), (epochs, 1))
    orders = jax.vmap(lambda each: jax.random.permutation(each, count))(jax.random.split(key, epochs))
    return orders[:, : count - count % batch_size].reshape(-1, batch_size)


def update_on_minibatches(
    parts: Mapping[str, Part],
    groups: Sequence[LossGroup],
    make: Minibatcher,
    observes: bool,
    state: State,
    element: Batch,
) -> tuple[State, list[UpdateOutput]]:
    """Makes a gradient update on each of an element's minibatches, and updates the normalisers once.

    The statistics of observations move after the updates, so that those see the policy that acted. Only a run's first
    element moves them before too, as the networks would otherwise learn from inputs in raw units.

    Returns:
        The new state, and what each loss reports, `[update]`.
    """
    key, own_key = jax.random.split(state.key)
    parameters, element = with_normalised_rewards(parts, state.parameters, element, _REWARDS_FORGOTTEN)
    if observes:
        parameters = with_observations(parameters, element, is_due=parameters.updates == 0)
    made = make(parameters, element.data, own_key)
    if not isinstance(made, Minibatches) or jnp.ndim(made.rows) != 2 or not made.rows.size:
        raise UsageError("the function from make_minibatcher must return Minibatches whose rows are [update, batch].")
    if unknown := made.statistics.keys() - parameters.statistics.keys():
        raise UsageError(f"make_minibatcher gives the statistics {sorted(unknown)}, which make_parts has no Part for.")
    parameters = parameters._replace(statistics=parameters.statistics | dict(made.statistics))

    def update(state: State, rows: jax.Array) -> tuple[State, list[UpdateOutput]]:
        items = jax.tree.map(lambda leaf: leaf[rows], made.items)
        state, outputs = apply_losses(parts, groups, state, Batch(items, jnp.ones(len(rows))))
        outputs[0].metrics.update({name: jnp.mean(value, dtype=jnp.float32) for name, value in made.metrics.items()})
        return state, [output._replace(priorities=None) for output in outputs]

    state, outputs = jax.lax.scan(update, State(parameters, state.optimizers, key), made.rows)
    if observes:
        state = state._replace(parameters=with_observations(state.parameters, element, is_due=True))
    return state, outputs
