"""The losses over sequences, on what the agents' own actors and adders wrote."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Sampled, collect, parameters_of, spec_of

from acmekit.builders import IMPALABuilder, IMPALAConfig, R2D2Builder, R2D2Config
from acmekit.builders.r2d2.loss import burn_in_and_unroll
from acmekit.losses.sequences import replayed_inputs
from acmekit.types import Batch

KEY = jax.random.PRNGKey(0)
SMALL = {"hidden_sizes": (8,), "lstm_size": 4}
GREEDY = {"epsilon_per_actor": False, "epsilon_start": 0, "epsilon_end": 0}
CASES = {
    "r2d2": (R2D2Builder(R2D2Config(burn_in_length=2, trace_length=4, **SMALL, **GREEDY)), spaces.Discrete(5)),
    "impala": (IMPALABuilder(IMPALAConfig(sequence_length=5, recurrent=True, **SMALL)), spaces.MultiDiscrete([2, 3])),
    "impala box": (IMPALABuilder(IMPALAConfig(sequence_length=5, recurrent=True, **SMALL)), spaces.Box(0, 1, (2,))),
}


@functools.cache
def case(name):
    builder, actions = CASES[name]
    environment = Sampled(spaces.Box(-3, 3, (2,)), actions, length=9, truncates=True)
    networks, parameters = parameters_of(builder, spec := spec_of(environment))
    loss = builder.make_loss(networks, spec)

    def objective(online, items):
        output = loss(parameters._replace(online=online), Batch(items, np.ones(len(items.mask))), KEY)
        return output.loss, output

    items = collect(builder, environment, networks, parameters)
    return networks, parameters, items, functools.partial(jax.jit(jax.grad(objective, has_aux=True)), parameters.online)


@pytest.mark.parametrize("name", CASES)
def test_padding_changes_no_loss_gradient_or_priority_and_the_unroll_is_the_actors(name):
    networks, parameters, items, differentiate = case(name)
    gradient, output = differentiate(items)

    def spoil(padding, nest):
        def fill(leaf):
            return np.where(
                padding.reshape(padding.shape + (1,) * (leaf.ndim - 2)), np.nan if leaf.dtype == "f" else 1, leaf
            )

        return jax.tree.map(lambda leaf: fill(leaf).astype(leaf.dtype), nest)

    extras = {key: value if key == "core_state" else spoil(~items.mask, value) for key, value in items.extras.items()}
    unseen = ~(items.mask | np.roll(items.mask, 1, axis=1))
    spoiled = type(items)(spoil(unseen, items.observation), *spoil(~items.mask, items[1:4]), items.mask, extras)
    assert unseen.any() and np.isfinite(output.loss)
    jax.tree.map(np.testing.assert_array_equal, differentiate(spoiled), (gradient, output))

    final = ~items.mask & ~unseen
    moved = items._replace(observation=items.observation + final[..., None])
    assert differentiate(moved)[1].loss != output.loss, "a time limit must bootstrap from the final observation"

    steps, inputs, memory = replayed_inputs(items)
    outputs, _ = networks.unroll.apply(next(iter(parameters.online.values())), inputs, memory)
    if name == "r2d2":
        assert (outputs.argmax(-1) == steps.action)[steps.mask].all()
        # Sequences are two steps apart, so two steps of one must lead to the state that the next has stored.
        _, reached = networks.unroll.apply(parameters.online["q"], jax.tree.map(lambda leaf: leaf[:2], inputs), memory)
        follows = items.mask[:-1, 0] & items.mask[1:, 0]
        assert follows.any() and memory[1:][follows].all()
        np.testing.assert_allclose(reached[:-1][follows], memory[1:][follows], atol=1e-5)
    else:
        np.testing.assert_allclose(outputs[0][steps.mask], steps.extras["logits"][steps.mask], atol=1e-5)
        assert output.metrics["log_rho"] < 1e-5


def test_the_burn_in_warms_the_memory_without_a_gradient():
    networks, parameters, items, _ = case("r2d2")
    _, inputs, memory = replayed_inputs(items)
    weights = parameters.online["q"]
    head, tail = (jax.tree.map(lambda leaf, rows=rows: leaf[rows], inputs) for rows in (slice(2), slice(2, None)))
    warm = networks.unroll.apply(weights, head, memory)[1]
    expected = jax.jit(jax.grad(lambda each: networks.unroll.apply(each, tail, warm)[0].sum()))(weights)
    unroll = functools.partial(burn_in_and_unroll, key=KEY, inputs=inputs, memory=memory, burn_in=2, is_training=True)
    actual = jax.jit(jax.grad(lambda each: unroll(networks, each)[0].sum()))(weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)
