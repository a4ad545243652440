import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import Weights, collect, parameters_of, spec_of
from teams import Leavers

from acmekit import specs
from acmekit.builders import MADDPGBuilder, MADDPGConfig
from acmekit.builders.maddpg.loss import MADDPGLosses
from acmekit.envs import adapt
from acmekit.types import Batch

KEY, SPEC = jax.random.PRNGKey(0), spec_of(Leavers())
CONFIGS = {
    "plain": {"n_step": 3},
    "recurrent": {
        "recurrent": True,
        "lstm_size": 4,
        "trace_length": 3,
        "burn_in_length": 1,
        "fingerprint": True,
        "share_weights": True,
    },
}


@functools.cache
def case(name):
    builder = MADDPGBuilder(MADDPGConfig(hidden_sizes=(8,), discount=0.5, **CONFIGS[name]))
    networks, parameters = parameters_of(builder, SPEC)
    losses = MADDPGLosses(networks, builder.config, SPEC)
    return builder, networks, parameters, losses, collect(builder, Leavers(), networks, parameters, episodes=2)


def test_each_agent_has_its_own_return_and_discount_and_a_time_limit_bootstraps():
    items = case("plain")[-1]
    # Slots: chooser, walker_0, walker_1, walker_2. No window passes the step in which walker_1 leaves.
    assert items.reward[:4].tolist() == [[1.5, 1, 1.5, 1.5], [1, 0, 1, 1], [1.5, 0, 0, 1.5], [1, 0, 0, 1]]
    assert items.discount[:4].tolist() == [[0.5, 0, 0.5, 0.5], [1, 0, 1, 1], [0.5, 0, 0, 0.5], [1, 0, 0, 1]]
    assert items.next_observation["agents"]["walker"][0, 1].all()


def test_the_critic_loss_is_that_of_the_paper():
    _, networks, parameters, losses, items = case("plain")
    # A mask with one legal action makes the discrete target action certain.
    after = jax.tree.map(np.copy, items.next_observation)
    after["agents"]["chooser"]["action_mask"][:] = [0, 0, 1]
    context, active = np.zeros((1, 8, 0)), np.ones((1, 8), bool)

    def own(weights, index):
        return jax.tree.map(lambda leaf: leaf[index], weights)

    def values(weights, seen, choice, walks):
        actions = np.concatenate([choice, walks.reshape(8, -1)], -1)[None]
        view, agents = (
            jax.tree.map(lambda leaf: leaf[None], seen["agents"]),
            [("chooser", 0), *(("walker", i) for i in range(3))],
        )
        return np.stack(
            [
                networks.critics[g].apply(own(weights["critics"][g][0], i), view, actions, context, active)[0]
                for g, i in agents
            ],
            -1,
        )

    policy, targets = networks.policies["walker"].apply, parameters.target["policies"]["walker"]
    walks = [
        np.tanh(policy(own(targets, i), after["agents"]["walker"][None, :, i], context, active, ())[0][0])
        for i in range(3)
    ]
    v_t = values(
        parameters.target, after, np.eye(3)[[2] * 8], np.stack(walks, 1) * (after["presence"][:, 1:, None] > 0)
    )
    acted = items.observation["presence"] == specs.ACTING
    taken = np.eye(3)[items.action["chooser"][:, 0]], (2 * items.action["walker"] - 5) * acted[:, 1:, None]
    errors = items.reward + 0.5 * items.discount * v_t - values(parameters.online, items.observation, *taken)
    output = jax.jit(losses.critic_loss)(parameters, Batch(items._replace(next_observation=after), None), KEY)
    assert output.loss == pytest.approx(0.5 * np.mean(errors[acted] ** 2), rel=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_an_action_depends_on_its_agents_own_observation_alone(name):
    builder, networks, parameters, _, _ = case(name)
    policy, first = builder.make_policy(networks, SPEC, evaluation=True), adapt(Leavers()).reset().observation
    changed = jax.tree.map(np.copy, first)
    changed["agents"]["walker"][0] += 1
    changed["agents"]["chooser"]["x"] += 1
    changed["state"] += 1
    before, after = (
        builder.make_actor(KEY, policy, SPEC, Weights(parameters)).select_action(each) for each in (first, changed)
    )
    assert (before["walker"] != after["walker"]).any(-1).tolist() == [True, False, False]


def test_an_agents_policy_loss_moves_only_its_own_policy():
    _, _, parameters, losses, items = case("plain")

    def each_loss(policies):
        changed = parameters._replace(online=parameters.online | {"policies": policies})
        by_agent, _ = losses.agent_losses(changed, Batch(items, None), KEY)
        return by_agent

    slopes = jax.jit(jax.jacrev(each_loss))(parameters.online["policies"])
    moved = [
        sum(abs(leaf).reshape(*leaf.shape[:2], -1).sum(-1) for leaf in jax.tree.leaves(slopes[g]))
        for g in sorted(slopes)
    ]
    assert (np.concatenate(moved, axis=1) > 0).tolist() == np.eye(4, dtype=bool).tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_departed_agent_adds_nothing_to_any_loss_or_gradient(name):
    _, _, parameters, losses, items = case(name)

    @jax.jit
    def both(items):
        def total(online):
            return sum(
                loss(parameters._replace(online=online), Batch(items, None), KEY).loss
                for loss in (losses.critic_loss, losses.policy_loss)
            )

        return jax.value_and_grad(total)(parameters.online)

    spoiled = jax.tree.map(np.copy, items)
    for observation in (spoiled.observation, getattr(spoiled, "next_observation", spoiled.observation)):
        observation["agents"]["walker"][observation["presence"][..., 1:] == specs.ABSENT] = np.nan
    idle = spoiled.observation["presence"] != specs.ACTING
    spoiled.action["walker"][idle[..., 1:]] = spoiled.reward[idle] = spoiled.discount[idle] = np.nan
    assert np.isfinite(both(items)[0])
    jax.tree.map(np.testing.assert_array_equal, both(spoiled), both(items))


def test_weights_are_shared_only_within_a_group_and_the_fingerprint_is_stored():
    _, _, parameters, _, items = case("recurrent")
    heads = {group: weights["action"]["w"].shape for group, weights in parameters.online["policies"].items()}
    assert heads == {"chooser": (8, 3), "walker": (8, 2)}
    assert items.extras["fingerprint"].shape[1:] == (5, 2) and items.extras["core_state"]["walker"].shape[1:] == (3, 8)


def test_a_critic_can_be_shown_its_own_agent_first():
    builder, networks, parameters, _, items = case("plain")

    def first_walker(view, actions, context, active):
        return view["walker"][:, :, 0].sum(-1) + actions[..., 3]  # The chooser's action takes three places.

    critics = {"chooser": lambda view, actions, *_: 0 * actions[..., 0], "walker": first_walker}
    config = dataclasses.replace(builder.config, own_agent_first=True)
    losses = MADDPGLosses(dataclasses.replace(networks, critics=critics), config, SPEC)
    acted = items.observation["presence"] == specs.ACTING
    own = items.observation["agents"]["walker"].sum(-1) + 2 * (items.action["walker"][..., 0] - 2.5)
    q = losses.critic_loss(parameters, Batch(items, None), KEY).metrics["q"]
    assert q == pytest.approx(own[acted[:, 1:]].sum() / acted.sum(), rel=1e-5)
